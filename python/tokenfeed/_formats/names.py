"""What the names in a folder say: which files are no data, and whether the rest belong together.

Each check returns the text of an error, or None.
"""

import collections
import fnmatch
import functools
import glob
import operator
import os
import re

# Files that people keep beside any kind of data.
_NOTES = re.compile(
    r"(readme|licen[cs]e)([-_.][\w.-]*\.(txt|md|rst)|[-_]\w+)"
    r"|(readme|licen[cs]e|notice|copying|citation|changelog|datasheet)(\.(txt|md|rst|cff|bib|pdf))?"
    r"|(manifest|md5sums?|sha\d+sums?|checksums?|_success)(\.\w+)?"
)
_STRAYS = (
    _NOTES.pattern,
    # Scripts, their settings and their logs.
    r".*\.(py|pyc|ipynb|r|sh|bat|js|sbatch|slurm|err|ya?ml|toml|cfg|log|lock|md5|sha\d+|crc)",
    r"makefile|dockerfile|requirements(-\w+)?\.txt|slurm-.*\.out|nohup\.out|thumbs\.db|desktop\.ini",
    # What other tools record of a dataset or a tokenizer.
    r"(dataset_(infos?|dict|metadata)|metadata|config|croissant|tokenizer\w*)\.json",
    r".*\.(model|tiktoken)|vocab\.(bpe|txt)|merges\.txt|_(common_)?metadata|_(started|committed)_\d+",
    # The indexes of NeMo, samtools, BLAST, DIAMOND, MMseqs2, HH-suite and BWA.
    r".*\.(idx\.(npy|info)|fai|gzi|fxi|ssi|[pn](hr|in|sq|js|ot|tf|to)|dmnd|dbtype|ffindex)",
    r".*\.(fa|faa|fna|fasta)\.([pn](db|og|os)|dict|amb|ann|bwt|pac|sa|lookup)",
)
_STRAY = re.compile("|".join(_STRAYS))
COMPRESSED = re.compile(r"\.(gz|zstd?|xz|bz2)$")
ENDING = re.compile(rf"\.(\w+)({COMPRESSED.pattern}|$)")  # As in a.csv and a.csv.gz.
_KINDS = {
    **{suffix: suffix for suffix in ("json", "csv", "tsv", "parquet", "arrow", "bin", "npy", "ds")},
    **dict.fromkeys(("jsonl", "ndjson"), "jsonl"),
    **dict.fromkeys(("txt", "text", "md", "rst"), "text"),
    **dict.fromkeys(("fa", "faa", "fas", "fasta"), "fasta"),
    **dict.fromkeys(("a2m", "a3m", "afa"), "alignment"),
}
_SPLITS = {
    "train": r"train(ing)?",
    "validation": r"val|valid|validation|dev|eval|evaluation",
    "test": r"(dev)?test(ing|mini|[abs])?|h[eo]ld[-_]?out",
}
_SPLIT = re.compile(
    "(my)?(" + "|".join(f"(?P<{s}>{words})" for s, words in _SPLITS.items()) + ")(set|data)?"
)
_WORD = re.compile(r"h[eo]ld[-_]out|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PATTERNS_SHOWN = 6
# As in train-00002-of-00004.parquet. The Hub may put a hash after the numbers.
_PART = re.compile(r"(.*?)(\d{1,6})([-_.]of[-_.])(\d{1,6})(?!\d)(-[0-9a-f]{16})?([^/]*)")


def is_stray(path: str) -> bool:
    """Whether the file's name says that it is no data, as a script's or a README's does."""
    return _STRAY.fullmatch(os.path.basename(path).lower()) is not None


def is_note(path: str) -> bool:
    return _NOTES.fullmatch(os.path.basename(path).lower()) is not None


def split_named(text: str) -> str | None:
    """The split that the last such word names: "validation" for "web_Dev", and None for "web"."""
    return next(reversed(_splits_in(text)), None)


def fault_of_folder(folder: str, files: list[str]) -> str | None:
    """`files` are the folder's data. A user who means to mix them can say so with a pattern."""
    return _mixed_splits(folder, files) or _mixed_kinds(folder, files)


def missing_part(entry: str, files: list[str], *, is_pattern: bool) -> str | None:
    """For names such as a-00002-of-00004. A pattern needs only the parts that it would match."""
    series = collections.defaultdict(list)
    for found in filter(None, (_PART.fullmatch(path) for path in files if "of" in path)):
        series[found[1], found[4], COMPRESSED.sub("", found[6])].append(found)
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


def _split_of(word: str) -> str | None:
    found = _SPLIT.fullmatch(word.lower())
    return next((split for split in _SPLITS if found[split]), None) if found else None


def _splits_in(text: str) -> list[str]:
    return list(filter(None, map(_split_of, _WORD.findall(text))))


def _mixed_splits(folder: str, files: list[str]) -> str | None:
    names = [path[len(folder) :].lstrip("/") for path in files]
    # Numbered files have the same words, so one of each series is enough.
    series = list({re.sub(r"\d+", "0", name): name for name in names}.values())
    counts = {name: collections.Counter(_splits_in(name)) for name in series}
    # A word that all the names have, as in dev_run_train and dev_run_test, tells none apart.
    shared = functools.reduce(operator.and_, counts.values()) if counts else collections.Counter()
    splits = {
        name: next((s for s in reversed(_splits_in(name)) if counts[name][s] > shared[s]), "")
        for name in series
    }
    if set(splits.values()) <= {"", "train"} or _are_essays(splits):
        return None
    has_kinds = len(set(map(_kind_of, series))) > 1
    patterns: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for name, split in splits.items():
        patterns[split or "the rest"][_inside(folder, _pattern_for(name, split, has_kinds))] = None
    each = (
        " ".join([*list(found)[:_PATTERNS_SHOWN], *["and more"] * (len(found) > _PATTERNS_SHOWN)])
        + f" for {split}"
        for split, found in patterns.items()
    )
    everything = _inside(folder, "**" if any("/" in name for name in series) else "*")
    return (
        f"{folder}: this folder holds several splits, so a held-out set would be trained on. Name "
        f"one: {'; '.join(each)}. To take them all, use {everything}."
    )


def _are_essays(splits: dict[str, str]) -> bool:
    """Whether the words that name splits are only parts of the titles of texts.

    Beside data.txt, test.txt and data_test.txt are splits, but blood_test.txt is an essay.
    """
    if len(set(splits.values()) - {""}) > 1 or set(map(_kind_of, splits)) != {"text"}:
        return False
    usual = {word for name in splits if not splits[name] for word in _WORD.findall(name)} | {"of"}
    return all(
        any(word not in usual and not _split_of(word) for word in _WORD.findall(part))
        for name in filter(splits.get, splits)
        for part in name.split("/")
        if _splits_in(part)
    )


def _pattern_for(name: str, split: str, with_suffix: bool) -> str:
    """For web_train_07.bin it is *_train_*, and for en/train/a.json it is en/train."""
    words = [word for word in _WORD.finditer(name) if _split_of(word[0]) == split]
    if words and "/" in name[words[-1].end() :]:
        return glob.escape(name[: name.index("/", words[-1].end())])
    cut = name.rfind("/") + 1
    if not words or with_suffix or len(_splits_in(name[cut:])) > 1:
        return re.sub(r"\d+", "*", glob.escape(name))
    start, stop = words[-1].span()
    around = glob.escape(name[max(start - 1, cut) : stop + 1])
    return glob.escape(name[:cut]) + "*" * (start > cut) + around + "*" * (stop < len(name))


def _mixed_kinds(folder: str, files: list[str]) -> str | None:
    examples = list({_kind_of(path): path for path in reversed(files)}.values())[::-1]
    archives = {path[: path.rfind(".")]: path for path in files if COMPRESSED.search(path)}
    if len(examples) > 1:
        cause = f"files of several kinds, such as {' and '.join(sorted(examples[:2]))}"
    elif twice := archives.keys() & files:
        cause, examples = (
            f"{min(twice)} both compressed and not",
            [min(twice), archives[min(twice)]],
        )
    else:
        return None
    depth = "**/" * any("/" in path[len(folder) + 1 :] for path in files)
    endings = (ENDING.search(os.path.basename(path)) for path in examples[:_PATTERNS_SHOWN])
    patterns = " or ".join(_inside(folder, f"{depth}*{found[0]}") for found in endings if found)
    return f"{folder}: this folder holds {cause}. Name the data by a pattern, such as {patterns}."


def _kind_of(path: str) -> str:
    return _KINDS.get(COMPRESSED.sub("", path.lower()).rpartition(".")[2], "")


def _inside(folder: str, pattern: str) -> str:
    return repr(os.path.join(glob.escape(folder), pattern))
