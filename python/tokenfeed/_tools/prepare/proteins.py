"""Checks a sequence of residues, and spells it in the way that a tokenizer needs."""

import re

from tokenfeed._tools.prepare.records import BadRecordError
from tokenfeed._tools.tokenizers import Tokenizer

GAPS = ("keep", "remove")
# The entries of an A3M alignment that HH-suite uses for annotation, and not for proteins.
ANNOTATION = re.compile(r"(ss|sa|aa)_(pred|conf|dssp)")
_NOT_A_RESIDUE = re.compile(r"[^A-Za-z*.-]")
_SEQUENCE = re.compile(r"\s*[A-Za-z*.-]+\s*")
_INSERTIONS = re.compile(r"[a-z.]+")
# A capitalised word, words that no sequence spells, or lower-case words that one hardly does.
_MESSAGE = re.compile(
    r"[A-Z][a-z]+( [A-Za-z]|$)|(?i:.*\b(sequence|unavailable|found|error|null|none|unknown)\b)"
    r"|.*\b(nan|NaN|no data|not available|deleted|obsolete)\b"
)


def residues_in(lines: str) -> str:
    """The sequence in a FASTA entry's lines, or in a cell."""
    # Exporters write such things as "Sequence unavailable", all of whose letters are residues.
    if _MESSAGE.match(first := lines[:80]):
        raise BadRecordError(f"this holds the message {first!r}, and not a sequence")
    sequence = "".join(lines.split()).rstrip("*")
    if stray := _NOT_A_RESIDUE.search(sequence):
        raise BadRecordError(f"this entry's sequence holds {stray[0]!r}, which is not a residue")
    return sequence


class Speller:
    """`gaps` is the value of --gaps."""

    def __init__(self, tokenizer: Tokenizer, gaps: str | None) -> None:
        def is_one_each(text: str) -> bool:
            ids = tokenizer.encode(text)
            return len(ids) == len(text.replace(" ", "")) and tokenizer.unknown_id not in ids

        self._gaps = gaps
        spaced = is_one_each("M K T A Y I A K")
        self._wants_spaces = spaced and tokenizer.unknown_id in tokenizer.encode("MKTAYIAK")
        # A vocabulary that has the residues, and next to nothing else.
        self._is_for_residues = spaced and tokenizer.vocab_size < 200
        self._has_lower_case = tokenizer.has_lower_case

    def takes(self, text: str) -> bool:
        """Whether a text that is no FASTA entry, such as a CSV file's cell, is a sequence too."""
        is_expected = self._gaps or self._is_for_residues or self._wants_spaces
        return bool(is_expected) and bool(_SEQUENCE.fullmatch(text) or _MESSAGE.match(text[:80]))

    def spelled(self, sequence: str) -> tuple[str, bool]:
        """The text to encode, and whether it has gaps that the user has said nothing of."""
        has_insertions = not sequence.islower()  # Otherwise its lower case means something else.
        if self._gaps == "remove":
            sequence = sequence.replace("-", "").replace(".", "")
            sequence = sequence.upper() if has_insertions else sequence
        elif self._gaps == "keep" and has_insertions:
            sequence = _INSERTIONS.sub("", sequence)
        if not self._has_lower_case:
            sequence = sequence.upper()
        has_gaps = self._gaps is None and ("-" in sequence or "." in sequence)
        return " ".join(sequence) if self._wants_spaces else sequence, has_gaps
