"""Judges from the start of a text file how its records are written."""

import csv
import io
import itertools
import json
import re

from tokenfeed._base import ShardError
from tokenfeed._formats.names import ENDING
from tokenfeed._tools.prepare import cells, json_values
from tokenfeed._tools.prepare.keys import Keys
from tokenfeed._tools.prepare.records import ENCODING_ADVICE

_FASTA_SUFFIXES = ("a2m", "a3m", "afa", "fa", "faa", "fas", "fasta", "fna")
_BINARY = re.compile(r"[\0-\x08\x0e-\x1a\udc80-\udcff\ufffd]")
_RESIDUES = re.compile(r"[*.-]*[A-Za-z][A-Za-z*.-]*|\*|([A-Za-z*.-]{10} )+[A-Za-z*.-]+")
_COMMENT = re.compile(r";|#(\d|A3M)")  # The second kind starts an alignment.
_LONGEST_WORD = 20
# Files of sequences that are not read, and that would otherwise pass for plain text.
_UNREAD_KINDS = {
    "FASTQ": r"@(.*)\n([A-Za-z.*-]+\n)+\+(\1)?\n[!-~]+(\n|$)",
    "SAM": r"@(HD|SQ)\t",
    "a Stockholm alignment": r"# STOCKHOLM 1",
    "a Clustal alignment": r"CLUSTAL .*alignment",
    "GenBank": r"LOCUS {4,}\S+ +\d+ (bp|aa)",
    "a UniProt or EMBL flat file": r"ID {3}\S+.*\d+ (AA|BP)\.\n",
    "a PDB structure": r"HEADER {4}.*\d\d-[A-Z]{3}-\d\d|ATOM {2}[ \d]{5} ",
}


def format_of(path: str, start: str, keys: Keys) -> str:
    """The format of the file whose text begins with `start`.

    The file's name only settles what would otherwise pass for plain text.
    """
    _refuse_other_kinds(path, start := start.lstrip("\ufeff \t\n"))
    suffix = found[1] if (found := ENDING.search(path.lower())) else ""
    lines = [line.strip() for line in start.split("\n") if line.strip()][:20]
    if json_values.is_chat(start, keys) and lines[0].endswith("]"):
        return "jsonl"
    if json_values.wrapper_in(start, keys) or re.match(r'\[\s*\[\s*\{\s*"', start):
        return "json"
    if re.match(r'\[\s*(\{\s*"|\]|"([^"\\]|\\.)*"\s*[,\]])|\{\s*\n\s*"', start):
        return "json"
    objects = sum(re.match(r'\{\s*"', line) is not None for line in lines)
    if start.startswith("{") and objects and _spans_lines(start):
        return "json"
    if suffix in ("json", "jsonl", "ndjson"):
        return "json" if start.startswith("[") else "jsonl"
    if 2 * objects >= len(lines) > 0:
        return "jsonl"
    if suffix in _FASTA_SUFFIXES or _is_fasta(path, lines, suffix in ("txt", "md", "text")):
        return "fasta"
    if suffix in ("csv", "tsv") or (lines and _is_csv(start, keys, suffix == "txt")):
        return "csv"
    # The user named columns, so try CSV: its error shows the header that it found.
    return "csv" if keys.named and lines else "text"


def _refuse_other_kinds(path: str, start: str) -> None:
    if len(_BINARY.findall(start)) > max(len(start) // 8, 2):
        raise ShardError(
            f"{path}: this is not UTF-8 or UTF-16 text, nor Parquet. Leave it out; "
            f"{ENCODING_ADVICE}. For files of tokens there is `tokenfeed convert`."
        )
    if start.startswith("version https://git-lfs"):
        raise ShardError(f"{path}: this is a Git LFS pointer. Run `git lfs pull`.")
    for kind, pattern in _UNREAD_KINDS.items():
        if re.match(pattern, start):
            raise ShardError(
                f"{path}: this is {kind}, which is not read. Convert it to FASTA, or pass --from "
                "text to take each line for a document."
            )


def _spans_lines(start: str) -> bool:
    try:
        return "\n" in start[: json.JSONDecoder().raw_decode(start)[1]]
    except (RecursionError, ValueError):
        return False


def _is_fasta(path: str, lines: list[str], named_as_text: bool) -> bool:
    lines = [line for line in lines if not _COMMENT.match(line)]
    body = [line for line in lines if not line.startswith(">")]
    residues = sum(_RESIDUES.fullmatch(line) is not None and not line.istitle() for line in body)
    if not (body and lines[0].startswith(">") and 2 * residues >= len(body)):
        return False
    if max(map(len, body)) >= _LONGEST_WORD:
        return True
    # These may be words below a quotation. Those are in lower case, and "> " has a space.
    signs_of_text = (not "".join(body).isupper()) + lines[0].startswith("> ")
    if signs_of_text == 1 and named_as_text:
        raise ShardError(
            f"{path}: this may be FASTA, or text that starts with a quotation. Say which, with "
            "--from fasta or --from text."
        )
    return signs_of_text < 2


def _is_csv(start: str, keys: Keys, named_as_text: bool) -> bool:
    lines = start.split("\n", cells.MOST_TITLE_LINES)
    if cells.SEPARATOR_HINT.fullmatch(lines[0]):
        return True
    title = cells.title_length(lines[:-1] or lines, keys) or 0
    separator, names = cells.header_of(first := lines[title], keys)
    is_prose = any(len(name) > 40 or name.endswith((".", "!", "?", ":")) for name in names)
    if is_prose or ((named_as_text or title) and (" " in first or len(names) < 2)):
        return False
    if keys.shape_for(names) is not None:
        return True
    if len(names) < 2 or separator + " " in first:
        return False
    try:
        rows = list(itertools.islice(csv.reader(io.StringIO(start), delimiter=separator), 4))
    except csv.Error:
        return False
    return len(rows) > 1 and all(len(row) == len(names) for row in rows[:3])
