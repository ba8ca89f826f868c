"""What `convert` can read."""

import glob
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tokenfeed._base import ConfigError, ShardError, check
from tokenfeed._corpus import Corpus, scan
from tokenfeed._corpus.metadata import Numbers
from tokenfeed._corpus.view import View
from tokenfeed._formats import names, registry
from tokenfeed._formats.documents import Documents
from tokenfeed._formats.format import Reader
from tokenfeed._formats.hugging_face import is_beside_tables, matches_of
from tokenfeed._formats.rows import Columns
from tokenfeed._storage.paths import as_path, is_url
from tokenfeed._storage.storage import LOCAL


class Known(NamedTuple):
    """What an input says of its ids. The names are those of a manifest."""

    tokenizer: dict[str, Any] | None = None
    vocab_size: int | None = None
    eos_id: int | None = None
    bos_id: int | None = None


@dataclass(frozen=True)
class Input:
    """Documents that can be read more than once."""

    name: str
    read: Reader
    has_documents: bool = True
    dtype: str | None = None
    num_tokens: int | None = None
    known: Known = field(default_factory=Known)
    scatters_records: bool = False  # As in a manifest.


def from_corpus(corpus: Corpus) -> Input:
    view, native = corpus._view, corpus._native
    if len(native.exclusions()):
        raise ConfigError(
            f"{corpus._paths[0]}: `without` has made padding of some of these tokens, and a "
            "dataset holds no padding. Leave their documents out with `select` instead."
        )
    scan.check_delimiter(native, "convert")
    metadata = view.metadata

    def read() -> Iterator[Documents]:
        if not (
            view.may_repeat or metadata.has_ids or metadata.has_joins or metadata.column_names()
        ):
            yield from scan.documents(native)
            return
        # Out of order, every batch would read every shard's ids and columns again.
        whole = None if native.is_in_order else _described(view, view.places(), None)
        first, last_place = 0, None
        for edges in scan.document_edges(native):
            batch, places = scan.documents_between(native, edges), native.in_files(edges[:-1])
            found = whole or _described(view, places, last_place)
            own = slice(first, first + len(batch)) if whole else slice(None)
            yield replace(batch, **{name: values[own] for name, values in found.items()})
            first, last_place = first + len(batch), int(places[-1])

    facts = native.has_documents, native.dtype, native.num_tokens, _known_of(corpus)
    return Input(corpus._paths[0], read, *facts, _scatters_records(view))


def _described(view: View, places: Numbers, before: int | None) -> dict[str, Any]:
    """Members of `Documents`. `before` is the place of the document before these, if any."""
    metadata = view.metadata
    start = [-1] if before is None else metadata.records(np.array([before]))
    found: dict[str, Any] = {"joins": np.diff(metadata.records(places), prepend=start) == 0}
    if metadata.has_ids:
        found["ids"] = metadata.ids(places).tolist()
    if kept := metadata.column_names():
        found["columns"] = metadata.table(places, tuple(kept))
    return found


def _scatters_records(view: View) -> bool:
    if view.metadata.scattering or not view.may_repeat:
        return bool(view.metadata.scattering)
    records = view.metadata.records(view.places())
    return len(np.unique(records)) <= int(np.count_nonzero(np.diff(records)))


def _known_of(corpus: Corpus) -> Known:
    """As the corpus's arguments say, or else its manifests, if those agree."""
    manifests = (files.manifest for files in corpus._files)
    first, *others = (m and Known(m.tokenizer, m.vocab_size, m.eos_id, m.bos_id) for m in manifests)
    known = first if first and all(other == first for other in others) else Known()
    options, native = corpus._options, corpus._native
    # A tokenizer's own BOS is recorded with the tokenizer.
    bos_id = known.bos_id if known.tokenizer and options.bos_id is None else native.first_id
    return Known(known.tokenizer, options.vocab_size or known.vocab_size, native.last_id, bos_id)


def _from_rows(paths: list[str], columns: Columns) -> Input | None:
    """The input for tables, MDS and the like. None if the paths can be read in place instead."""
    entries = [as_path("each of paths", path) for path in paths]
    matched = [matches_of(LOCAL, entry) or [entry] for entry in entries]
    matches = list(itertools.chain.from_iterable(matched))
    found = [registry.readers_of(LOCAL, match, columns) for match in matches]
    if not (readers := list(itertools.chain.from_iterable(found))):
        return None
    for match, own in zip(matches, found, strict=True):
        if not own and not is_beside_tables(match):
            raise ConfigError(
                f"{match} is not a table or a folder of chunks, as other paths are. Leave it out, "
                "or convert it on its own."
            )
    for entry, files in zip(entries, matched, strict=True):
        if fault := names.missing_part(entry, files, is_pattern=True):
            raise ShardError(fault)
    return Input(paths[0], lambda: (batch for read in readers for batch in read()))


def strays_in(paths: list[str]) -> list[str]:
    """The scripts, READMEs and the like that `paths` reach on this machine, for the summary."""
    entries = [as_path("each of paths", path) for path in paths if not is_url(path)]
    globs = (os.path.join(glob.escape(e), "*") if os.path.isdir(e) else e for e in entries)
    return [path for each in globs for path in matches_of(LOCAL, each) if names.is_stray(path)]


def _opened(paths: list[str], **options: Any) -> Corpus:
    try:
        return Corpus(paths, **options)
    except ShardError as error:
        if is_url(str(error)) and "`tokenfeed convert`" in str(error):
            raise ShardError(f"{error} That reads it only from a disk, so download it.") from None
        raise


def from_paths(paths: list[str], key: str | None, **options: Any) -> Input:
    """`key` names a table's column of ids; `options` go to Corpus."""
    dtype = options["dtype"] and check.token_dtype(options["dtype"])
    is_in_place = options["format"] or options["label_masks"] or any(map(is_url, paths))
    source = None if is_in_place else _from_rows(paths, Columns(key, dtype))
    return source or from_corpus(_opened(paths, **options))
