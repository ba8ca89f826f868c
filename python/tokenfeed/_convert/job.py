"""One run of `tokenfeed convert`."""

import functools
import glob
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from tokenfeed import _files, _scan, _tables
from tokenfeed._companions import folders, litdata
from tokenfeed._convert import chunks, rows, tables
from tokenfeed._corpus import Corpus
from tokenfeed._documents import Documents
from tokenfeed._errors import ConfigError, ShardError
from tokenfeed._manifest import Manifest
from tokenfeed._paths import SHARD_SUFFIXES, as_path, matches_of
from tokenfeed._write import series

Reader: TypeAlias = Callable[[], Iterator[Documents]]


@dataclass(frozen=True)
class Source:
    """Documents that can be read more than once."""

    name: str
    read: Reader
    has_documents: bool = True
    dtype: str | None = None
    num_tokens: int | None = None
    manifest: Manifest | None = None


def corpus_source(corpus: Corpus) -> Source:
    native = corpus._native
    if native.has_documents and corpus.num_tokens:
        native.require_documents("convert")
    manifests = [files.manifest for files in corpus._files]
    first = manifests[0]
    alike = first and all(
        m
        and (m.tokenizer, m.vocab_size, m.eos_id)
        == (first.tokenizer, first.vocab_size, first.eos_id)
        for m in manifests
    )
    read = functools.partial(_scan.documents, native)
    return Source(
        corpus._paths[0],
        read,
        native.has_documents,
        native.dtype,
        native.num_tokens,
        first if alike else None,
    )


def row_source(paths: list[str], key: str | None, dtype: str | None) -> Source | None:
    """For formats that can't be read in place; None if the paths are of one that can."""
    columns = rows.Columns(key)
    entries = [as_path("each of paths", path) for path in paths]
    matches = [match for entry in entries for match in matches_of(entry) or [entry]]
    found = [_row_readers(match, columns, dtype) for match in matches]
    if not any(found):
        return None
    for match, readers in zip(matches, found, strict=True):
        if not readers and not match.endswith((".json", ".md")):
            raise ConfigError(
                f"{match} is not a table or a folder of chunks, as other paths are. Leave it out, "
                "or convert it on its own."
            )
    readers = list(itertools.chain.from_iterable(found))
    return Source(paths[0], lambda: (batch for read in readers for batch in read()))


def _row_readers(path: str, columns: rows.Columns, dtype: str | None) -> list[Reader]:
    kind = folders.kind_of(path) if os.path.isdir(path) else None
    if kind == "MDS":
        return [functools.partial(chunks.read_mds, path, columns, dtype)]
    if kind == "litdata":
        listed = litdata.Chunks(path)
        return [functools.partial(chunks.read_litdata, listed, columns)] if listed.obstacle else []
    if kind is not None:
        files = folders.hugging_face_tables(path)
    else:
        inside = matches_of(os.path.join(glob.escape(path), "*")) if os.path.isdir(path) else [path]
        files = list(filter(_is_table, inside))
        if files and (shard := next((f for f in inside if f.endswith(SHARD_SUFFIXES)), None)):
            raise ConfigError(
                f"{path} holds both {files[0]} and {shard}. Name one kind, by a glob."
            )
    return [functools.partial(tables.read, file, columns) for file in files]


def _is_table(path: str) -> bool:
    """By name too, so that a damaged table is an error and not a gap."""
    if path.endswith((".parquet", ".arrow")):
        return True
    return os.path.isfile(path) and _files.head_of(path, 6).startswith(_tables.MAGICS[:2])


def recut(source: Source, eos_id: int | None, bos_id: int | None) -> Source:
    delimiter = bos_id if eos_id is None else eos_id
    if delimiter is None:
        raise ConfigError("--recut needs --eos-id or --bos-id, at which to cut.")

    def read() -> Iterator[Documents]:
        for batch in source.read():
            if batch.pairs is not None:
                raise ConfigError("--recut would take preference pairs apart. Leave it out.")
            yield batch

    ends = eos_id is not None
    return replace(
        source, read=lambda: rows.recut(read(), delimiter, ends_document=ends), has_documents=True
    )


def convert(
    source: Source, out: str, template: Manifest, shard_tokens: int, advance: Callable[[int], None]
) -> Manifest:
    """`template` has the format, and whatever the user said of the vocabulary."""
    if known := source.manifest:
        eos_id = known.eos_id if template.eos_id is None else template.eos_id
        vocab_size = template.vocab_size or known.vocab_size
        template = replace(
            template, eos_id=eos_id, vocab_size=vocab_size, tokenizer=known.tokenizer
        )
    manifest = replace(
        template, dtype=_dtype_for(source, template), has_documents=source.has_documents
    )
    shard_tokens = series.checked_shard_tokens(shard_tokens, manifest.format, manifest.dtype)
    dataset = series.NewDataset(out, manifest, shard_tokens)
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


def _dtype_for(source: Source, template: Manifest) -> str:
    """Never narrower than uint16 unless the source is, as other tools' readers expect that."""
    if source.dtype in ("uint8", "uint16"):
        return source.dtype
    size = template.vocab_size
    if size is None:
        size = 1
        for batch in source.read():
            if (size := max(size, int(batch.tokens.max(initial=0)) + 1)) > 2**16:
                return "uint32"
    return series.narrowest_dtype(max(size, 2**16))
