"""What `convert` can read."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tokenfeed._base import ConfigError, ShardError, check
from tokenfeed._corpus import Corpus, scan
from tokenfeed._corpus.view import View
from tokenfeed._formats import names, registry
from tokenfeed._formats.documents import Documents, Numbers
from tokenfeed._formats.format import Reader
from tokenfeed._formats.hugging_face import is_beside_tables, matches_of
from tokenfeed._formats.rows import Columns
from tokenfeed._storage.paths import Paths, entries_of, in_natural_order
from tokenfeed._storage.remote import Remote
from tokenfeed._storage.storage import Storage

_Matched = list[tuple[str, list[str]]]  # Each of the user's paths, with what it names.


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
    strays: list[str] = field(default_factory=list)  # Scripts, READMEs and the like, left out.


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


def _from_rows(storage: Storage, matched: _Matched, columns: Columns) -> Input | None:
    """The input for tables, MDS and the like. None if the paths can be read in place instead."""
    matches = [match for _, own in matched for match in own]
    found = registry.readers_of(storage, matches, columns)
    if not (readers := [reader for match in matches for reader in found.get(match, ())]):
        return None
    for match in matches:
        if not found.get(match) and not is_beside_tables(match):
            if not storage.is_folder(match):
                storage.size_of(match)  # If it is missing or refused, this says so.
            raise ConfigError(
                f"{match} is not a table or a folder of chunks, as other paths are. Leave it out, "
                "or convert it on its own."
            )
    for entry, files in matched:
        if fault := names.missing_part(entry, files, is_pattern=True):
            raise ShardError(fault)
    return Input(matched[0][0], lambda: (batch for read in readers for batch in read()))


def _strays_in(storage: Storage, entry: str, matches: list[str]) -> list[str]:
    if not storage.is_file(entry) and storage.is_folder(entry):
        matches = in_natural_order([os.path.join(entry, name) for name in storage.names_in(entry)])
    return list(filter(names.is_stray, matches))


def from_paths(paths: Paths, key: str | None, **options: Any) -> Input:
    """`key` names a table's column of ids; `options` go to Corpus."""
    given = entries_of("source", paths)  # Here, URLs still have their secrets.
    storage = Storage(Remote(options["storage_options"]))
    matched = [
        (entry, (glob.has_magic(entry) and matches_of(storage, entry)) or [entry])
        for entry in [storage.location(name, entry) for name, entry in given]
    ]
    columns = Columns(key, options["dtype"] and check.token_dtype(options["dtype"]))
    is_in_place = options["format"] or options["label_masks"]
    source = None if is_in_place else _from_rows(storage, matched, columns)
    source = source or from_corpus(Corpus([entry for _, entry in given], **options))
    return replace(source, strays=[path for each in matched for path in _strays_in(storage, *each)])
