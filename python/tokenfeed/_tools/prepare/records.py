"""What a record of an input file is, and which of its keys matter."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

MAX_CHARACTERS = 1 << 24


class BadRecordError(Exception):
    """Says what is wrong with one record. It may be put in Record.value instead of raised."""


def too_long() -> BadRecordError:
    return BadRecordError(
        f"the record is longer than the limit of {MAX_CHARACTERS:,} characters; cut it into several"
    )


class Record(NamedTuple):
    line: int  # Its line number; in an Arrow or Parquet table, its row number.
    size: int  # Roughly, in characters.
    value: Any  # Text, a dict, a BadRecordError, or a line of JSON.
    is_json: bool = False


@dataclass(frozen=True)
class Keys:
    """The names that the user gave for columns."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None

    @property
    def kinds(self) -> dict[str, tuple[str, ...]]:
        """The keys that each kind of record needs, in the order in which they are tried."""
        prompt = self.prompt or "prompt"
        if self.text:
            return {"text": (self.text,)}
        if self.completion:
            return {"completion": (prompt, self.completion)}
        kinds = {
            "pair": ("chosen", "rejected"),
            "chat": ("messages",),
            "completion": (prompt, "completion"),
            "text": ("text",),
        }
        if self.prompt:
            return {"pair": (prompt, "chosen", "rejected"), "completion": kinds["completion"]}
        return kinds

    @property
    def names(self) -> set[str]:
        return {"tools", *(key for keys in self.kinds.values() for key in keys)}

    def kind_for(self, present: Collection[str]) -> str | None:
        fitting = (kind for kind, keys in self.kinds.items() if all(k in present for k in keys))
        return next(fitting, None)

    def misfit(self, present: Collection[Any]) -> BadRecordError:
        found = ", ".join(repr(key)[:40] for key in list(present)[:30]) or "none"
        wanted = "; or ".join(" and ".join(map(repr, keys)) for keys in self.kinds.values())
        return BadRecordError(
            f"the keys found are {found}, but a record needs {wanted}. Name other keys with "
            "--text-key, or --prompt-key and --completion-key"
        )
