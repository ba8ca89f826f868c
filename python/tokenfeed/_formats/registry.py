"""The list of formats. A new one is a subclass of Format in this package, and an entry here."""

import itertools
import re

from tokenfeed._formats import datatrove, dolma, litdata, litpkds, mds, megatron, plain, written
from tokenfeed._formats.format import Format, Reader
from tokenfeed._formats.hugging_face import HuggingFace, loose_tables, table_reader, tables_among
from tokenfeed._formats.rows import Columns
from tokenfeed._storage.storage import Storage

# The formats are asked about a file or folder in this order, and the first with an answer decides.
FORMATS: tuple[type[Format], ...] = (
    written.Written,
    litdata.Litdata,
    megatron.Megatron,
    megatron.Fairseq,
    plain.Llmc,
    plain.Npy,
    litpkds.Litpkds,
    dolma.Dolma,
    datatrove.Datatrove,
    plain.Raw,
    mds.Mds,
    HuggingFace,
)

# The names that users may pass as `format`, each with the core's parser for it.
PARSERS = {format.name: format.parser for format in FORMATS if format.parser}
SUFFIXES = tuple({format.suffix for format in FORMATS})
COMPANION = re.compile("|".join({format.companions for format in FORMATS} - {""}))
_SHARD_SUFFIX_OF = {format.index_suffix: format.suffix for format in FORMATS if format.index_suffix}


def shard_of(path: str) -> str:
    """For a format's index, such as a.idx, the shard that it belongs to. Otherwise `path`."""
    for index_suffix, suffix in _SHARD_SUFFIX_OF.items():
        if path.endswith(index_suffix):
            return path.removesuffix(index_suffix) + suffix
    return path


def shards_listed_in(storage: Storage, folder: str, names: list[str]) -> list[str] | None:
    """The folder's shards in order, if a manifest or the like lists them. `names` are its files."""
    answers = (format.shards_in(storage, folder, names) for format in FORMATS)
    return next((shards for shards in answers if shards is not None), None)


def readers_of(storage: Storage, paths: list[str], columns: Columns) -> dict[str, list[Reader]]:
    """For `convert`: the readers of each path. What is read in place has none, or is left out."""
    found: dict[str, list[Reader]] = {}
    for path in itertools.filterfalse(storage.is_file, paths):
        # Ask the formats first, as a folder that can't be listed is known only by their files.
        if owner := next((format for format in FORMATS if format.owns(storage, path)), None):
            found[path] = owner.readers(storage, path, columns)
        elif storage.is_folder(path):
            found[path] = loose_tables(storage, path, columns)
    tables = tables_among(storage, [path for path in paths if path not in found])
    return found | {path: [table_reader(storage, path, columns)] for path in tables}
