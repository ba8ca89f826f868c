"""From the files, globs and whole folder trees that a user names, to files that are not shards."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from tokenfeed._base import ShardError
from tokenfeed._formats import names
from tokenfeed._formats.hugging_face import HuggingFace, matches_of
from tokenfeed._formats.manifest import OWN_FILE
from tokenfeed._storage.paths import Paths, absolute, in_natural_order
from tokenfeed._storage.storage import Storage

# Beside raw data, these can only be other tools' indexes.
_INDEX = re.compile(r".*\.(idx|index)")
# More scripts than this, and than the other files, may be the data themselves.
_A_FEW_SCRIPTS = 8


class Found(NamedTuple):
    files: list[str]
    strays: list[str]  # Those that were left out for their names.


def find_files(storage: Storage, name: str, paths: Paths) -> list[str]:
    """The absolute paths of all the files, but for READMEs and the like in a folder.

    Errors call the argument `name`.
    """
    return [
        absolute(path)
        for entry in storage.locations(name, paths)
        for match in _matches(storage, name, entry)
        for path in _files_under(storage, match)
        if path == match or not names.is_note(path)
    ]


def find_data(storage: Storage, name: str, paths: Paths) -> Found:
    """The same for raw data: without strays, and only if a folder's files belong together."""
    found = Found([], [])
    for entry in storage.locations(name, paths):
        matches = _matches(storage, name, entry)
        if matches == [entry] and not storage.is_folder(entry):
            found.files.extend([] if _is_ours(entry) else [absolute(entry)])
            continue
        trees = {match: list(_files_under(storage, match)) for match in matches}
        every = [path for tree in trees.values() for path in tree]
        files = _without_strays(storage, entry, every)
        data = set(files)
        faults = [
            storage.twins_among(entry, files),
            *(
                names.fault_of_folder(match, [path for path in tree if path in data])
                for match, tree in trees.items()
                if tree != [match]
            ),
            names.missing_part(entry, files, is_pattern=data.issubset(matches)),
        ]
        if fault := next(filter(None, faults), None):
            raise ShardError(fault)
        found.files.extend(map(absolute, files))
        found.strays.extend(path for path in every if path not in data and not _is_ours(path))
    if not found.files:
        raise ShardError(
            f"{entry}: there is no raw data here, only a dataset or READMEs. Check {name}."
        )
    return found


def _matches(storage: Storage, name: str, entry: str) -> list[str]:
    matches = matches_of(storage, entry)
    if not any(True for match in matches for _ in _files_under(storage, match)):
        raise ShardError(f"{entry}: there is no such file, and none matches. Check {name}.")
    return matches


def _files_under(storage: Storage, path: str) -> Iterator[str]:
    if not storage.is_folder(path):
        yield path
    elif HuggingFace.owns(storage, path):
        yield from HuggingFace.tables_in(storage, path)
    else:
        for name in in_natural_order(storage.names_in(path)):
            yield from _files_under(storage, os.path.join(path, name))


def _without_strays(storage: Storage, entry: str, files: list[str]) -> list[str]:
    """Where there is nothing else, as with *.py, the strays are what the user means."""
    files = [path for path in files if not _is_ours(path)]
    data = [path for path in files if not (names.is_stray(path) or _INDEX.fullmatch(path))]
    if not data:
        return [path for path in files if not (names.is_note(path) and storage.is_folder(entry))]
    code = [path for path in files if path.endswith((".py", ".sh", ".log"))]
    if len(code) > max(len(data), _A_FEW_SCRIPTS):
        raise ShardError(
            f"{entry}: most files here are scripts or logs, such as {code[0]}, but there is also "
            f"{data[0]}. Name each kind that you mean by a pattern, such as '**/*.py'."
        )
    return data


def _is_ours(path: str) -> bool:
    """A dataset may lie among its inputs, and a repeated command must not read its own output."""
    return OWN_FILE.fullmatch(os.path.basename(path)) is not None
