"""Counts what became of the records, and puts that into words."""

import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from tokenfeed._formats.documents import Documents
from tokenfeed._formats.manifest import Manifest

# Something that is true of a record, such as ("unused", "url") or ("doubt", "gaps").
Note: TypeAlias = tuple[Literal["shape", "unused", "doubt", "left out", "rendered"], str]

# What may have gone wrong with a record that was kept. Each becomes one warning.
DOUBTS = {
    "reasoning": "the chat template drops some or all of their reasoning. To train on that, pass "
    "a template that keeps it with --chat-template",
    "tools": "the chat template ignores their 'tools', so the model won't see what it may call. "
    "List them in the system prompt, or pass another template with --chat-template",
    "role": "they have a role that neither tokenfeed nor the chat template knows, and its turns "
    "have no loss. If it means the assistant, rename it",
    "blank": "they train on an empty answer. Remove them, or give that turn the weight 0",
    "repeated": "both replies start with the prompt, which is therefore there twice. Remove it "
    "from the replies, or remove the prompt's column",
    "prompt": "their replies have user turns of their own, but not the prompt, which is left out. "
    "If it belongs in the chat, put it among the messages",
    "listed": "a prompt or a reply is the text of a list of messages, and is trained on as that "
    "text. Save the data with real lists, as JSON Lines or Parquet",
    "special": "their text spells a special token, such as EOS, and it became that token. If it "
    "is meant as text, pass --split-special",
    "gaps": "they have gaps ('-' or '.'), as in an alignment. Pass --gaps remove for the plain "
    "sequences, or --gaps keep for the aligned columns",
    "slow": "they are not plain text, for which alone --fast works, so the tokenizer's usual "
    "engine was used",
}
RENDERED: Note = ("rendered", "by the chat template")
_MOST_NAMES = 50  # Keys can be data themselves, and then there is no end of them.
_MUCH_UNKNOWN = 0.1


@dataclass
class Tally:
    """It is stored as JSON, in the journal and in the manifest."""

    records: int = 0
    tokens: int = 0
    loss_tokens: int = 0
    unknown_tokens: int = 0
    # For each kind of note and each name, the number of records.
    notes: dict[str, dict[str, int]] = field(default_factory=dict)
    # For each doubt, the file and the line of its first record.
    firsts: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def of(manifest: Manifest) -> "Tally":
        stored = manifest.prepare or {}
        if "tally" in stored:
            return Tally(**stored["tally"])
        # The first release kept only these two counts.
        return Tally(notes={"left out": {"bad": stored["skipped"], "empty": stored["empty"]}})

    def stored(self) -> dict[str, Any]:
        """What a manifest's `prepare` holds of it."""
        counts = {"skipped": self._left_out("bad"), "empty": self._left_out("empty")}
        return counts | {"tally": asdict(self)}

    def add_records(self, notes: Sequence[tuple[Note, ...]], place: Callable[[int], str]) -> None:
        self.records += len(notes)
        for same, count in collections.Counter(notes).items():
            for kind, name in same:
                self._add(kind, name, count)
                if kind == "doubt" and name not in self.firsts:
                    self.firsts[name] = place(notes.index(same))

    def add_documents(self, documents: Documents, unknown_id: int | None) -> None:
        self.tokens += len(documents.tokens)
        weights = documents.weights
        self.loss_tokens += len(documents.tokens) if weights is None else int((weights > 0).sum())
        if documents.pairs is not None:
            self.loss_tokens -= 2 * int(documents.pairs["prompt_length"].sum())
        if unknown_id is not None:
            self.unknown_tokens += int(np.count_nonzero(documents.tokens == unknown_id))

    def add(self, other: "Tally") -> None:
        for total in ("records", "tokens", "loss_tokens", "unknown_tokens"):
            setattr(self, total, getattr(self, total) + getattr(other, total))
        for kind, names in other.notes.items():
            for name, count in names.items():
                self._add(kind, name, count)
        self.firsts = other.firsts | self.firsts

    def facts(self) -> dict[str, str]:
        shapes = sorted(self.notes.get("shape", {}).items(), key=lambda item: -item[1])
        skipped = f"{self._left_out('bad'):,} bad records, {self._left_out('empty'):,} empty ones"
        if annotations := self._left_out("annotation"):
            skipped += f", {annotations:,} annotations"
        facts = {
            "shape": "; ".join(f"{count:,} as {name}" for name, count in shapes),
            "not used": ", ".join(self.notes.get("unused", ())),
            "skipped": skipped,
        }
        for label, count in (("with loss", self.loss_tokens), ("unknown", self.unknown_tokens)):
            facts[label] = f"{count / self.tokens:.1%} of the tokens" if self.tokens else ""
        return {label: text for label, text in facts.items() if text}

    def warnings(self) -> Iterator[str]:
        for key, count in self.notes.get("doubt", {}).items():
            yield f"{count:,} record(s), the first at {self.firsts[key]}: {DOUBTS.get(key, key)}."
        if self.unknown_tokens > _MUCH_UNKNOWN * self.tokens:
            yield (
                f"{self.unknown_tokens / self.tokens:.0%} of the tokens are the tokenizer's token "
                "for unknown text. Check that it is made for this data."
            )

    def _left_out(self, why: str) -> int:
        return self.notes.get("left out", {}).get(why, 0)

    def _add(self, kind: str, name: str, count: int) -> None:
        names = self.notes.setdefault(kind, {})
        if name in names or len(names) < _MOST_NAMES:
            names[name] = names.get(name, 0) + count
