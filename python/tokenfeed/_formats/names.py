"""What the names in a folder say: which files are no data, and whether the rest belong together.

Each check returns the text of an error, or None.
"""

import collections
import fnmatch
import glob
import os
import re

# Files that people keep beside any kind of data.
NOTES = re.compile(
    r"(readme|licen[cs]e|notice|copying|citation|changelog|manifest|md5sums?|sha\d+sums?"
    r"|checksums?|_success)([.-]\w\w)?(\.\w+)?"
)
_STRAYS = (
    NOTES.pattern,
    # Scripts, their settings and their logs.
    r".*\.(py|pyc|ipynb|r|sh|sbatch|slurm|ya?ml|toml|cfg|log|lock|md5|sha\d+|crc)",
    r"makefile|dockerfile|requirements.*\.txt|slurm-.*\.out|nohup\.out|thumbs\.db|desktop\.ini",
    # What other tools record of a dataset or a tokenizer.
    r"(dataset_(infos?|dict|metadata)|state|metadata|config|croissant|tokenizer\w*)\.json",
    r".*\.(model|tiktoken)|vocab\.bpe|_(common_)?metadata|_(started|committed)_\d+",
    # The indexes of NeMo, samtools, BLAST, DIAMOND, MMseqs2, HH-suite and BWA.
    r".*\.(idx\.(npy|info)|fai|gzi|fxi|ssi|[pn](hr|in|sq|js|ot|tf|to)|dmnd|dbtype|ffindex)",
    r".*\.(fa|faa|fna|fasta)\.([pn](db|og|os)|dict|amb|ann|bwt|pac|sa|lookup)",
)
_STRAY = re.compile("|".join(_STRAYS))
_COMPRESSED = re.compile(r"\.(gz|zstd?|xz|bz2)$")
_KINDS = {
    **{suffix: suffix for suffix in ("json", "csv", "tsv", "parquet", "arrow", "bin", "npy", "ds")},
    **dict.fromkeys(("jsonl", "ndjson"), "jsonl"),
    **dict.fromkeys(("txt", "text", "md", "rst"), "text"),
    **dict.fromkeys(("fa", "faa", "fas", "fasta"), "fasta"),
    **dict.fromkeys(("a2m", "a3m", "afa"), "alignment"),
}
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# As in train-00002-of-00004.parquet. The Hub may put a hash after the numbers.
_PART = re.compile(r"(.*?)(\d{1,6})([-_.]?of[-_.]?)(\d{1,6})(?!\d)(-[0-9a-f]{16})?([^/]*)")


def is_stray(path: str) -> bool:
    """Whether the file's name says that it is no data, as a script's or a README's does."""
    return _STRAY.fullmatch(os.path.basename(path).lower()) is not None


def split_named(word: str) -> str | None:
    """ "validation" for "Dev", "train" for "trainset", and None for "web"."""
    return _SPLITS.get(word.lower().removesuffix("set"))


def fault_of_folder(folder: str, files: list[str]) -> str | None:
    """`files` are the folder's data. A user who means to mix them can say so with a pattern."""
    return _mixed_splits(folder, files) or _mixed_kinds(folder, files)


def missing_part(entry: str, files: list[str], *, is_pattern: bool) -> str | None:
    """For names such as a-00002-of-00004. A pattern needs only the parts that it would match."""
    series = collections.defaultdict(list)
    for found in filter(None, (_PART.fullmatch(path) for path in files if "of" in path)):
        series[found[1], found[4], _COMPRESSED.sub("", found[6])].append(found)
    for first, *others in series.values():
        present, total = {int(found[2]) for found in (first, *others)}, int(first[4])
        start = int(total in present and 0 not in present)  # Some tools count from 1.
        for number in sorted(set(range(start, start + total)) - present):
            path = f"{first[1]}{number:0{len(first[2])}}{first.string[first.end(2) :]}"
            if not is_pattern or would_match(entry, path):
                return (
                    f"{path}: this file is missing; only {len(present):,} of {total:,} are there. "
                    "Copy or download the rest; or to use only these, list them one by one."
                )
    return None


def would_match(pattern: str, path: str) -> bool:
    """For a `path` in a folder that the pattern reaches."""
    return fnmatch.fnmatchcase(os.path.basename(path), os.path.basename(pattern))


def _mixed_splits(folder: str, files: list[str]) -> str | None:
    names = [path[len(folder) :].lstrip("/") for path in files]
    # Numbered files have the same words, so one of each series is enough.
    series = {re.sub(r"\d+", "0", name): name for name in names}.values()
    words = {name: _WORD.findall(_without_suffix(name)) for name in series}
    named = {name: set(filter(None, map(split_named, words[name]))) for name in series}
    # A word that all the names have, as in dev_run_train and dev_run_test, tells none apart.
    shared = set.intersection(*named.values()) if named else set()
    splits = {name: min(found - shared, default="") for name, found in named.items()}
    if not (held_out := [name for name in series if splits[name] not in ("", "train")]):
        return None
    if "train" not in splits.values() and len({splits[name] for name in held_out}) == 1:
        # Beside data.txt, test.txt and data_test.txt are splits, but blood_test.txt is an essay.
        others = {word for name in series if not splits[name] for word in words[name]} | {"of"}
        if not any(set(words[name]) - others <= _splits_in(words[name]) for name in held_out):
            return None
    patterns = collections.defaultdict(list)
    for name, split in splits.items():
        patterns[split or "the rest"].append(_pattern_for(folder, name, split))
    each = (f"{' '.join(list(dict.fromkeys(found))[:3])} for {s}" for s, found in patterns.items())
    return (
        f"{folder}: this folder holds several splits, so a held-out set would be trained on. Name "
        f"one: {'; '.join(each)}. To take them all, use {_inside(folder, '*')}."
    )


def _splits_in(words: list[str]) -> set[str]:
    return set(filter(split_named, words))


def _pattern_for(folder: str, name: str, split: str) -> str:
    """For web_train_07.bin it is *_train_*, and for en/train/a.json it is en/train."""
    words = [word for word in _WORD.finditer(name) if split_named(word[0]) == split]
    if not words:
        return _inside(folder, re.sub(r"\d+", "*", glob.escape(name)))
    start, stop = words[0].span()
    if "/" in name[stop:]:
        return _inside(folder, glob.escape(name[: name.index("/", stop)]))
    cut = name.rfind("/") + 1
    around = glob.escape(name[max(start - 1, cut) : stop + 1])
    before, after = "*" * (start > cut), "*" * (stop < len(name))
    return _inside(folder, glob.escape(name[:cut]) + before + around + after)


def _mixed_kinds(folder: str, files: list[str]) -> str | None:
    firsts: dict[str, str] = {}
    for path in files:
        suffix = _COMPRESSED.sub("", path.lower()).rpartition(".")[2]
        firsts.setdefault(_KINDS.get(suffix, ""), path)
    if len(firsts) > 1:
        one, other, *_ = firsts.values()
        cause = f"files of several kinds, such as {one} and {other}"
    elif twice := {path[: path.rfind(".")] for path in files if _COMPRESSED.search(path)} & {
        *files
    }:
        cause = f"{min(twice)} both compressed and not"
    else:
        return None
    data = max(firsts.values(), key=lambda path: path.rpartition(".")[2] in _KINDS)
    depth = "**/" * any("/" in path[len(folder) + 1 :] for path in files)
    pattern = _inside(folder, f"{depth}*{os.path.splitext(data)[1]}")
    return f"{folder}: this folder holds {cause}. Name the data by a pattern, such as {pattern}."


def _without_suffix(name: str) -> str:
    stem, _, suffix = _COMPRESSED.sub("", name).rpartition(".")
    return stem if suffix.lower() in _KINDS else name


def _inside(folder: str, pattern: str) -> str:
    return repr(os.path.join(glob.escape(folder), pattern))
