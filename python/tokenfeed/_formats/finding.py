"""From the paths that a user gives to the list of shards."""

import os
import re
from collections.abc import Callable, Iterator

from tokenfeed._base import ShardError, warn
from tokenfeed._formats import index, masks, neox, registry
from tokenfeed._formats.hugging_face import HuggingFace, matches_of
from tokenfeed._storage import disk
from tokenfeed._storage.paths import (
    Paths,
    absolute,
    entries_of,
    exists,
    glob_matches,
    in_natural_order,
    is_file,
    is_folder,
    is_url,
    list_folders_of,
    names_in,
    real_path,
    series_of,
    twins_among,
)

# Files that people keep beside any kind of data.
_CLUTTER = re.compile(r"(readme|licen[cs]e|manifest|md5sums?|sha\d+sums?|_success)(\.\w+)?")
# That clutter, and also the metadata, scripts and logs that lie beside shards.
_NEVER_TOKENS = re.compile(
    rf"{_CLUTTER.pattern}|tokenfeed\.skipped-.*|.*\{index.SUFFIX}"
    r"|.*\.(json|ya?ml|toml|log|pkl|py|sh|model|lock|md5|sha\d+|metadata)"
)
# Files that are not tokens either, unless a token is a byte.
_TEXT = (".txt", ".md", ".jsonl", ".csv")
_MASK_WORD = re.compile("(?<!un)mask")


def find_shards(
    paths: Paths, label_masks: list[str] | None, on_fault: Callable[[str], None], *, are_bytes: bool
) -> list[str]:
    """The shards in reading order, as absolute paths.

    `on_fault` is told of what would make the batches wrong.
    `are_bytes` says that the user has declared each byte a token, so that text files are shards.
    """
    search = _Search(entries := entries_of("paths", paths), label_masks or [], on_fault, are_bytes)
    if not (shards := [path for entry in entries for path in search.shards_of(entry)]):
        raise ShardError(
            f"{entries[0]}: this is a companion file, not a shard. Name the file that holds the "
            "tokens."
        )
    neox.refuse_as_tokens(shards)
    if label_masks is None:
        search.check_masks(shards)
    search.warn_of_files_left_out(shards)
    return list(map(absolute, shards))


def find_files(name: str, paths: Paths, *, may_repeat: bool = False) -> list[str]:
    """The absolute paths of the files that `paths` names, as files, globs or whole folder trees.

    Errors call the argument `name`.
    """
    found: list[str] = []
    for entry in entries_of(name, paths):
        files = [path for match in matches_of(entry) for path in _files_under(match)]
        if not files:
            raise ShardError(f"{entry}: there is no such file, and none matches. Check {name}.")
        found += (files := list(dict.fromkeys(files)))
        if not may_repeat and (twins := twins_among(entry, files)):
            raise ShardError(twins)
    return list(map(absolute, found))


def _files_under(path: str) -> list[str]:
    if not is_folder(path):
        return [path]
    if HuggingFace.owns(path):
        return HuggingFace.tables_in(path)
    files = []
    for name in in_natural_order(names_in(path)):
        if not _CLUTTER.fullmatch(name.lower()):
            files += _files_under(os.path.join(path, name))
        elif not name.lower().startswith(("readme", "_success")):
            warn(f"{os.path.join(path, name)}: left out for its name. To read it, list it.")
    return files


class _Search:
    """Finds the shards of each of `entries`, and remembers the files that it passes over."""

    def __init__(
        self,
        entries: list[str],
        label_masks: list[str],
        on_fault: Callable[[str], None],
        are_bytes: bool,
    ) -> None:
        self._named, self._on_fault = set(entries), on_fault
        self._given_masks = set(map(real_path, label_masks))
        self._text_is_tokens = are_bytes
        self._masks: list[str] = []
        self._others: list[str] = []
        self._flags_in_series: dict[str, bool] = {}

    def shards_of(self, entry: str) -> list[str]:
        """Tries `entry` as a file, a Megatron prefix, a folder and a glob.

        If a shell has expanded `*`, the entries may name one Megatron shard three times: as X.bin,
        as X.idx, and as X, the folder in which Megatron keeps its cache. It is listed only once.
        """
        names_file = is_file(entry)
        names_folder = not names_file and is_folder(entry)
        if names_file or (not names_folder and exists(entry)):
            if entry.endswith(".idx"):
                return [] if (shard := registry.shard_of(entry)) in self._named else [shard]
            return [entry] if self._holds_tokens(entry) else []
        if exists(entry + ".idx") or (not names_folder and exists(entry + ".bin")):
            return [] if names_folder and entry + ".bin" in self._named else [entry + ".bin"]

        if names_folder:
            names = names_in(entry)
            if listed := registry.shards_listed_in(entry, names):
                return listed
            matches = [os.path.join(entry, name) for name in names]
        else:
            matches = glob_matches(entry) or glob_matches(entry + ".idx")
        list_folders_of(matches)
        if not (shards := in_natural_order(self._choose(entry, matches))):
            raise ShardError(f"{entry}: {_why_none(entry, names_folder, matches)}")
        if twins := twins_among(entry, shards):
            self._on_fault(twins)
        return shards

    def check_masks(self, shards: list[str]) -> None:
        owned = set(map(masks.beside, shards)) if self._masks else set()
        if strays := sorted(set(self._masks) - owned):
            self._on_fault(
                f"{strays[0]}: this looks like a loss mask, but its name fits no shard. To apply "
                "it, pass it as label_masks; or label_masks=(), to give every token loss."
            )

    def warn_of_files_left_out(self, shards: list[str]) -> None:
        """Warns of those that belong to none of the `shards`."""
        stems = {os.path.splitext(shard)[0] for shard in shards} if self._others else set()
        if strays := sorted(path for path in self._others if stems.isdisjoint(_stems_of(path))):
            warn(
                f"{strays[0]}: left out for its name, though it belongs to none of the shards. If "
                "it holds tokens, give it a name that ends in .bin; if not, leave it out of paths."
            )

    def _holds_tokens(self, path: str) -> bool:
        name, is_named = path.rpartition("/")[2].lower(), path in self._named
        if self._given_masks and real_path(path) in self._given_masks:
            return False
        if _MASK_WORD.search(name) and self._holds_only_flags(path):
            self._masks.append(path)
            return False
        if _is_named_as_shard(name):
            return not registry.COMPANION.fullmatch(name)
        if _NEVER_TOKENS.fullmatch(name):
            self._others += [path] * (is_named and self._text_is_tokens)
            return False
        if name.endswith(_TEXT):
            if self._text_is_tokens:
                return True
            self._others += [path] * is_named
            return False
        if name.endswith(".mask") or registry.COMPANION.fullmatch(name):
            self._others.append(path)
            return False
        return True

    def _holds_only_flags(self, path: str) -> bool:
        """Of numbered files behind URLs, only the first that is not empty is read."""
        series = series_of(path) if is_url(path) and disk.size_of(path) else path
        if series not in self._flags_in_series:
            self._flags_in_series[series] = masks.holds_only_flags(path)
        return self._flags_in_series[series]

    def _choose(self, entry: str, matches: list[str]) -> list[str]:
        """The shards among `matches`. If any has a shard's suffix, those without are left out."""
        files = [
            path
            for path in dict.fromkeys(sorted(map(registry.shard_of, matches)))
            if not is_folder(path) and self._holds_tokens(path)
        ]
        shards = [path for path in files if _is_named_as_shard(path.lower())] or files
        if len(shards) < len(files):
            others = sorted(set(files) - set(shards))
            warn(
                f"{entry}: left out {len(others)} file(s) not named like the shards, such as "
                f"{others[0]}. If they hold tokens, list them in paths."
            )
        return shards


def _is_named_as_shard(name: str) -> bool:
    return name.endswith(registry.SUFFIXES)


def _stems_of(path: str) -> Iterator[str]:
    """The names, without a suffix, that a companion's shard may have: a.csv and a, for a.csv.gz."""
    while (stem := os.path.splitext(path)[0]) != path:
        yield (path := stem)


def _why_none(entry: str, names_folder: bool, matches: list[str]) -> str:
    if any(map(is_folder, matches)):
        pattern = os.path.join(entry, "**", "*.bin")
        return f"there are folders here, but no shards. To look inside them, use {pattern!r}."
    if matches:
        return "there are only companion files here, and no shards. Check the path."
    if names_folder:
        return "the folder is empty. Check the path."
    where = "" if absolute(entry) == entry else f" in {os.getcwd()}"
    return f"no file, folder, Megatron prefix or glob match{where}. Check the path."
