"""Which keys of a record make which shape."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from tokenfeed._base import ConfigError
from tokenfeed._tools.prepare import columns
from tokenfeed._tools.prepare.records import ShapeError, listed

# Where a pair that has no "prompt" may have its prompt.
OTHER_PROMPTS = ("question", "instruction", "conversations", "conversation", "messages", "input")
_OPTIONAL = {"prompt", "chat_template_kwargs", *OTHER_PROMPTS, *columns.SYSTEM, *columns.INPUT}
_OPTIONAL |= {*columns.HISTORY, *columns.TOOLS, *columns.VARIABLES, *columns.KTO_LABELS}
_OPTIONAL |= {*columns.ANSWERS}
_OPTIONAL |= {key for both in columns.LOGPS for key in both}


class Shape(NamedTuple):
    kind: Literal["text", "completion", "chat", "pair"]
    keys: tuple[str, ...]  # Those that a record must have.


@dataclass(frozen=True)
class Keys:
    """The names that the user gave for columns, and the other rules for reading a record."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    id: str | None = None
    chat: bool = False  # Whether strings are turns of a chat.
    ignored: frozenset[str] = frozenset()
    allowed: frozenset[str] = frozenset()
    kept: tuple[str, ...] = ()  # The columns to store. They have no bearing on the tokens.
    labels_are_flags: bool = False  # Whether a "label" of 0 or -1 means false.

    def __post_init__(self) -> None:
        # The keys of a pair can go with either key of a prompt.
        pair = self.chosen or self.rejected
        kinds = [self.text, self.completion, pair or self.messages]
        if sum(map(bool, kinds)) > 1 or (self.prompt and (self.text or self.messages)):
            raise ConfigError(
                "give either --text-key, or --prompt-key and --completion-key, or --messages-key, "
                "or --prompt-key, --chosen-key and --rejected-key."
            )

    @cached_property
    def named(self) -> set[str]:
        sides = (self.chosen, self.rejected)
        given = (self.text, self.prompt, self.completion, self.messages, *sides, self.id)
        return set(filter(None, given))

    @cached_property
    def shapes(self) -> list[Shape]:
        """The shapes that a record may have, in the order in which they are tried."""
        prompt = self.prompt or "prompt"
        sides = (self.chosen or "chosen", self.rejected or "rejected")
        pair = Shape("pair", (*filter(None, [self.prompt or self.messages]), *sides))
        completion = Shape("completion", (prompt, self.completion or "completion"))
        if self.text:
            return [Shape("text", (self.text,))]
        if self.completion:
            return [completion]
        if self.chosen or self.rejected:
            return [pair]
        if self.messages:
            return [Shape("chat", (self.messages,))]
        if self.prompt:
            return [pair, completion]
        text = Shape("text", ("text",))
        later = [Shape("chat", (key,)) for key in ("conversations", "conversation")]
        answered = [("instruction", "output"), ("instruction", "response"), ("prompt", "response")]
        if self.chat:  # Otherwise the answer would be glued to the question.
            answered += [("question", "answer"), ("question", "response"), ("query", "response")]
            answered += [("input", "output")]
        later += [Shape("completion", keys) for keys in answered]
        # Alpaca's "text" is the other columns in a template of its own.
        later.insert(len(later) if self.chat else 0, text)
        return [pair, Shape("chat", ("messages",)), completion, *later]

    @cached_property
    def names(self) -> set[str]:
        """The keys that may be applied."""
        needed = {key for shape in self.shapes for key in shape.keys}
        return (
            needed | self.named | {"split"} | (set() if self.text else _OPTIONAL)
        ) - self.ignored

    def wanted_among(self, present: Collection[str]) -> set[str]:
        """The columns whose values must be read."""
        is_text = all(shape.kind == "text" for shape in self._fitting(present))
        watched = () if is_text else filter(columns.is_watched, present)
        return self.names.union(watched) - self.ignored

    def shape_for(self, present: Collection[str]) -> Shape | None:
        fitting = self._fitting(present)
        return next((shape for shape in fitting if self.ignored.isdisjoint(shape.keys)), None)

    def _fitting(self, present: Collection[str]) -> Iterator[Shape]:
        return (shape for shape in self.shapes if all(key in present for key in shape.keys))

    def misfit(self, present: Collection[Any]) -> ShapeError:
        wanted = "; or ".join(" and ".join(map(repr, shape.keys)) for shape in self.shapes)
        return ShapeError(
            f"the keys found are {listed(present)}, but a record needs {wanted}. Name other keys "
            "with --text-key; --prompt-key and --completion-key, with --chat if they are turns; "
            "--messages-key; or --chosen-key and --rejected-key"
        )
