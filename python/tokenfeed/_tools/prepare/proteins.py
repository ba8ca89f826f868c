"""Checks a sequence of residues, and spells it in the way that a tokenizer needs."""

import re

from tokenfeed._tools.prepare.records import BadRecordError, OptionError
from tokenfeed._tools.tokenizers import Tokenizer, any_of

GAPS = ("keep", "remove")
# The entries of an A3M alignment that HH-suite uses for annotation, and not for proteins.
ANNOTATION = re.compile(r"(ss|sa|aa)_(pred|conf|dssp)")
_NOT_A_RESIDUE = re.compile(r"[^A-Za-z*.-]")
_SEQUENCE = re.compile(r"\s*[A-Za-z*.-]+\s*")
_AMINO_ACIDS = set("ACDEFGHIKLMNPQRSTVWY")
_NUCLEOTIDES = set("ACGTUNRYKMSWBDHVXI")
_BRACKETED = re.compile(r"<.+>|\[.+\]")  # A token such as <mask>.
_DNA = re.compile(r"(?=.*A)(?=.*C)(?=.*G)(?=.*[TU])[ACGTUNRYKMSWBDHV.-]+", re.IGNORECASE)
_AMBIGUOUS = re.compile(r"[RYKMSWBDHV]", re.IGNORECASE)  # In DNA, these are rare.
_SURELY_DNA = 40  # Letters.
_INSERTIONS = re.compile(r"[a-z.]+")
# A capitalised word, words that no sequence spells, or lower-case words that one hardly does.
_MESSAGE = re.compile(
    r"[A-Z][a-z]+( [A-Za-z]|$)|(?i:.*\b(sequence|unavailable|found|error|null|none|unknown)\b)"
    r"|.*\b(nan|NaN|no data|not available|deleted|obsolete)\b"
)


class Speller:
    """`gaps` is the value of --gaps."""

    def __init__(self, tokenizer: Tokenizer, gaps: str | None, *, allows_dna: bool) -> None:
        def known(text: str) -> list[int]:
            """The text's ids, or none if the tokenizer doesn't know all of it."""
            ids = tokenizer.ids_or_none(text) or []
            return [] if tokenizer.unknown_id in ids else ids

        self._gaps, self._has_lower_case = gaps, tokenizer.has_lower_case
        # A vocabulary for prose has every character, and so says nothing of what is a residue.
        own = () if known("(a, B)") else tokenizer.ids
        bracketed = set(filter(_BRACKETED.fullmatch, own))
        plain = {token.removeprefix("##").lstrip("▁") for token in own if token not in bracketed}
        self._alphabet, self._bracketed = set("".join(plain)), re.compile(f"({any_of(bracketed)})")
        letters = {letter.upper() for letter in self._alphabet if letter.isalpha()}
        is_for_proteins = letters >= _AMINO_ACIDS
        probe = "MKTAYIAK" if is_for_proteins else "GACCAGAC"
        spaced = known(" ".join(probe))
        self._wants_spaces = len(spaced) == len(probe) and not known(probe)
        # A vocabulary with a token for each residue, and none for a word or a space.
        self.is_for_residues = (
            (is_for_proteins or set("ACG") <= letters <= _NUCLEOTIDES)
            and max(map(len, plain)) == 1
            and len(spaced or known(probe)) == len(probe)
        )
        self.may_take_texts = self.is_for_residues or self._wants_spaces or bool(gaps)
        self._refuses_dna = self.is_for_residues and is_for_proteins and not allows_dna

    def takes(self, text: str) -> bool:
        """Whether a text that is no FASTA entry, such as a CSV file's cell, is a sequence too."""
        if self.is_for_residues:
            return True
        return self.may_take_texts and bool(_SEQUENCE.fullmatch(text) or _MESSAGE.match(text[:80]))

    def spelled(self, lines: str) -> str:
        """The text to encode, for a FASTA entry's lines or a cell."""
        # Exporters write such things as "Sequence unavailable", all of whose letters are residues.
        if _MESSAGE.match(first := lines.strip()[:80]):
            raise BadRecordError(f"this holds the message {first!r}, and not a sequence")
        sequence = "".join(lines.split()).rstrip("*")
        self.refuse_dna(sequence, _SURELY_DNA)
        pieces = self._bracketed.split(sequence)
        pieces[::2] = map(self._residues, pieces[::2])
        if not self._wants_spaces:
            return "".join(pieces)
        pieces[::2] = map(" ".join, pieces[::2])
        return " ".join(filter(None, pieces))

    def refuse_dna(self, sequence: str, least: int) -> None:
        if not (self._refuses_dna and _DNA.fullmatch(sequence)):
            return
        letters = len(sequence) - sequence.count("-") - sequence.count(".")
        if letters >= least and len(_AMBIGUOUS.findall(sequence)) <= letters / 20:
            raise BadRecordError(
                f"{sequence[:20]!r} looks like DNA or RNA, but the tokenizer is for proteins. Use "
                "another, or pass --allow dna"
            )

    def _residues(self, sequence: str) -> str:
        if strays := set(_NOT_A_RESIDUE.findall(sequence)) - self._alphabet:
            raise BadRecordError(
                f"this sequence holds {min(strays, key=sequence.index)!r}, which is not a residue"
            )
        has_insertions = not sequence.islower()  # Otherwise its lower case means something else.
        if self._gaps == "remove":
            sequence = sequence.replace("-", "").replace(".", "")
            sequence = sequence.upper() if has_insertions else sequence
        elif self._gaps == "keep":
            sequence = _INSERTIONS.sub("", sequence) if has_insertions else sequence
        elif "-" in sequence or "." in sequence:
            raise OptionError(
                "this sequence has gaps ('-' or '.'), as in an alignment. Pass --gaps remove for "
                "the plain sequences, or --gaps keep for the aligned columns"
            )
        return sequence if self._has_lower_case else sequence.upper()
