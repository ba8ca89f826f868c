"""Counts what became of the records, and puts that into words."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeAlias

import numpy as np

from tokenfeed._formats.documents import Documents
from tokenfeed._formats.manifest import Manifest

# Something that is true of a record, such as ("unused", "url") or ("changed", "divided").
Note: TypeAlias = tuple[Literal["shape", "unused", "changed", "left out", "rendered", "split"], str]

# What was done to a record that was kept, by its label in the summary.
_CHANGES = {
    "divided": "chat(s) became several documents, as the chat template rewrites earlier turns",
    "blank": "chat(s) have an empty answer, which has no loss",
    "quoted": "record(s) spell a special token, which stays text",
    "mended": "record(s) had half of a character, which became U+FFFD",
}
# Why a record that is not bad or empty was left out.
LEFT_OUT = {"equal": "pairs with equal sides", "annotation": "annotations"}
RENDERED: Note = ("rendered", "by the chat template")
_MOST_NAMES = 50  # Keys can be data themselves, and then there is no end of them.
_MUCH_UNKNOWN = 0.1
_FEW_UNKNOWN = 2  # So few say nothing of the tokenizer, whatever their share.


@dataclass
class Tally:
    """It is stored as JSON, in the journal and in the manifest."""

    records: int = 0
    tokens: int = 0
    loss_tokens: int = 0
    unknown_tokens: int = 0
    # For each kind of note and each name, the number of records.
    notes: dict[str, dict[str, int]] = field(default_factory=dict)

    @staticmethod
    def of_stored(stored: dict[str, Any]) -> "Tally":
        """An earlier release's tally has more keys."""
        return Tally(**{each.name: stored[each.name] for each in fields(Tally)})

    @staticmethod
    def of(manifest: Manifest) -> "Tally":
        stored = manifest.prepare or {}
        if "tally" in stored:
            return Tally.of_stored(stored["tally"])
        # The first release kept only these two counts.
        return Tally(notes={"left out": {"bad": stored["skipped"], "empty": stored["empty"]}})

    def add_records(self, counts: Sequence[tuple[tuple[Note, ...], int]]) -> None:
        """Takes how many records have each set of notes."""
        for same, count in counts:
            self.records += count
            for kind, name in same:
                self._add(kind, name, count)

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

    def facts(self) -> dict[str, str]:
        shapes = sorted(self.notes.get("shape", {}).items(), key=lambda item: -item[1])
        skipped = f"{self.left_out('bad'):,} bad records, {self.left_out('empty'):,} empty ones"
        for why in filter(self.left_out, LEFT_OUT):
            skipped += f", {self.left_out(why):,} {LEFT_OUT[why]}"
        facts = {
            "shape": "; ".join(f"{count:,} as {name}" for name, count in shapes),
            "not used": ", ".join(self.notes.get("unused", ())),
            "skipped": skipped,
        }
        facts |= {
            key: f"{n:,} {words}" for key, words in _CHANGES.items() if (n := self.changed(key))
        }
        for label, count in (("with loss", self.loss_tokens), ("unknown", self.unknown_tokens)):
            facts[label] = f"{count / self.tokens:.1%} of the tokens" if self.tokens else ""
        return {label: text for label, text in facts.items() if text}

    def changed(self, how: str) -> int:
        return self.notes.get("changed", {}).get(how, 0)

    def left_out(self, why: str) -> int:
        return self.notes.get("left out", {}).get(why, 0)

    @property
    def is_mostly_known(self) -> bool:
        return self.unknown_tokens <= max(_MUCH_UNKNOWN * self.tokens, _FEW_UNKNOWN)

    @property
    def is_all_plain(self) -> bool:
        """Whether every record was plain text or a sequence, and none gave any trouble."""
        shapes = self.notes.get("shape", ())
        has_trouble = self.unknown_tokens or self.left_out("bad") or "doubt" in self.notes
        return not has_trouble and all(shape.startswith(("text", "FASTA")) for shape in shapes)

    def _add(self, kind: str, name: str, count: int) -> None:
        names = self.notes.setdefault(kind, {})
        if name in names or len(names) < _MOST_NAMES:
            names[name] = names.get(name, 0) + count
