"""`tokenfeed convert`: from other tools' tokens to a dataset of ours."""

import functools
import glob
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from tokenfeed._base import ConfigError, ShardError, check
from tokenfeed._corpus import Corpus, scan
from tokenfeed._formats import ids, names, registry
from tokenfeed._formats.documents import Documents
from tokenfeed._formats.format import Reader
from tokenfeed._formats.hugging_face import is_beside_tables, matches_of
from tokenfeed._formats.joins import joins_between
from tokenfeed._formats.manifest import Manifest
from tokenfeed._formats.rows import Columns
from tokenfeed._storage.paths import absolute, as_path, is_url
from tokenfeed._storage.storage import LOCAL
from tokenfeed._write import series


@dataclass(frozen=True)
class Input:
    """Documents that can be read more than once."""

    name: str
    read: Reader
    has_documents: bool = True
    dtype: str | None = None
    num_tokens: int | None = None
    manifest: Manifest | None = None  # Set if tokenfeed wrote all the shards, with one vocabulary.


def _from_corpus(corpus: Corpus) -> Input:
    native = corpus._native
    scan.check_delimiter(native, "convert")
    manifests = [files.manifest for files in corpus._files]
    vocabularies = [m and (m.tokenizer, m.vocab_size, m.eos_id, m.bos_id) for m in manifests]
    shared = manifests[0] if vocabularies.count(vocabularies[0]) == len(manifests) else None

    def read() -> Iterator[Documents]:
        files, storage, start = corpus._files, corpus._options.storage, 0
        has_ids = native.has_documents and all(manifests) and any(f.ids for f in files)
        known = (id for shard in files for id in ids.ids_of(storage, shard))
        has_joins = any(f.joins for f in files)
        for batch in scan.documents(native):
            if has_ids:
                batch = replace(batch, ids=list(itertools.islice(known, len(batch))))
            stop = start + len(batch.tokens)
            if has_joins:
                inner = joins_between(storage, files, start, stop)
                batch = replace(batch, joins=np.isin(start + batch.edges[:-1], inner))
            yield batch
            start = stop

    return Input(
        corpus._paths[0], read, native.has_documents, native.dtype, native.num_tokens, shared
    )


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


def open_input(
    paths: list[str], template: Manifest, key: str | None, recut: bool, **options: Any
) -> Input:
    """Opens the data to convert. `key` names a table's column of ids; `options` go to Corpus."""
    eos_id, bos_id = template.eos_id, options["bos_id"]
    dtype = options["dtype"] and check.token_dtype(options["dtype"])
    is_in_place = options["format"] or options["label_masks"] or any(map(is_url, paths))
    source = None if is_in_place else _from_rows(paths, Columns(key, dtype))
    if source is None:
        source = _from_corpus(_opened(paths, eos_id=eos_id, **options))
    if not recut:
        return source
    if (delimiter := bos_id if eos_id is None else eos_id) is None:
        raise ConfigError("--recut needs --eos-id or --bos-id, at which to cut.")
    read = functools.partial(_recut, source.read, delimiter, ends_document=eos_id is not None)
    if eos_id == bos_id:
        read = functools.partial(_with_their_bos, read)
    return replace(source, read=read, has_documents=True)


def _joined(parts: list[Documents]) -> Documents:
    return Documents.of([part.tokens for part in parts], [part.weights for part in parts])


def _with_their_bos(read: Reader) -> Iterator[Documents]:
    """For one id that is both BOS and EOS. Cut after each 9, `9 5 9` has become `9` and `5 9`."""
    held: list[Documents] = []  # A BOS whose document is in the next batch.
    for batch in read():
        parts = [*held, batch]
        lengths: list[int] = []
        is_open = False
        for length in np.concatenate([part.lengths for part in parts]).tolist():
            if is_open:
                lengths[-1] += length
            else:
                lengths.append(length)
            is_open = length == 1 and not is_open
        joined = replace(_joined(parts), lengths=np.array(lengths, np.int64))
        yield joined.part(0, len(joined) - is_open)
        held = [joined.part(len(joined) - 1, len(joined))] * is_open
    yield from held


def _recut(read: Reader, delimiter: int, *, ends_document: bool) -> Iterator[Documents]:
    """Joins the rows, and cuts them again at each delimiter."""
    held: list[Documents] = []  # What follows the last delimiter so far.

    def cut(whole: Documents, ends: npt.NDArray[np.int64]) -> Documents:
        lengths = np.diff(ends, prepend=0, append=len(whole.tokens))
        return Documents(whole.tokens, lengths, whole.weights)

    for batch in read():
        if batch.pairs is not None:
            raise ConfigError("--recut would take preference pairs apart. Leave it out.")
        held.append(batch)
        if (batch.tokens == delimiter).any():
            whole = _joined(held)
            ends = np.flatnonzero(whole.tokens == delimiter) + ends_document
            parts = cut(whole, ends[ends > 0])
            yield parts.part(0, len(parts) - 1)
            held = [parts.part(len(parts) - 1, len(parts))]
    if len((rest := _joined(held)).tokens):
        yield cut(rest, np.zeros(0, np.int64))


def checked_template(
    format: str, shard_tokens: int, eos_id: int | None, bos_id: int | None, vocab_size: int | None
) -> Manifest:
    """A manifest of the user's options. Its dtype is a placeholder, which `convert` replaces."""
    series.checked_shard_tokens(shard_tokens, format, "uint16")
    vocab_size = check.optional_integer("vocab_size", vocab_size, 1, 2**32)
    eos_id = check.optional_integer("eos_id", eos_id, 0, (vocab_size or 2**32) - 1)
    bos_id = check.optional_integer("bos_id", bos_id, 0, (vocab_size or 2**32) - 1)
    return Manifest(format, "uint16", eos_id, vocab_size, bos_id=bos_id)


def convert(
    source: Input, out: str, template: Manifest, shard_tokens: int, advance: Callable[[int], None]
) -> Manifest:
    """Writes the dataset, or nothing at all. `advance` is told how many tokens are done."""
    if known := source.manifest:
        eos_id = known.eos_id if template.eos_id is None else template.eos_id
        bos_id = known.bos_id if template.bos_id is None else template.bos_id
        vocab_size = template.vocab_size or known.vocab_size
        template = replace(
            template, eos_id=eos_id, bos_id=bos_id, vocab_size=vocab_size, tokenizer=known.tokenizer
        )
    manifest = replace(
        template, dtype=_dtype_for(source, template), has_documents=source.has_documents
    )
    shard_tokens = series.checked_shard_tokens(shard_tokens, manifest.format, manifest.dtype)
    dataset = series.NewDataset(absolute(as_path("--out", out)), manifest, shard_tokens)
    done = 0
    try:
        for batch in source.read():
            if cause := series.misfit(batch.tokens, manifest, done):
                raise ShardError(f"{source.name}: {cause}. Check --dtype and --vocab-size.")
            if batch.lengths.max(initial=0) > series.MAX_INT32:
                raise ShardError(
                    f"{source.name}: a document has 2^31 tokens or more. Pass --recut."
                )
            dataset.add(batch)
            done += len(batch.tokens)
            advance(done)
        if not done:
            raise ShardError(f"{source.name}: there are no tokens here. Check the paths.")
        return dataset.publish()
    except BaseException:
        dataset.remove()
        raise


def _dtype_for(source: Input, template: Manifest) -> str:
    """The new dataset's dtype.

    It is uint8 only if the source is, because other tools' readers expect at least uint16.
    """
    if source.dtype in ("uint8", "uint16"):
        return source.dtype
    size = template.vocab_size
    if size is None:
        size = 1
        for batch in source.read():
            if (size := max(size, int(batch.tokens.max(initial=0)) + 1)) > 2**16:
                return "uint32"
    return series.narrowest_dtype(max(size, 2**16))
