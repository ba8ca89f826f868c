"""Writes what `convert` reads."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from tokenfeed._base import ShardError, check
from tokenfeed._formats.manifest import Manifest
from tokenfeed._storage.paths import absolute
from tokenfeed._tools.convert.inputs import Input
from tokenfeed._write import series


class _TooNarrowError(Exception):
    """uint16 was a guess, and an id doesn't fit it."""


def checked_template(
    format: str, shard_tokens: int, eos_id: int | None, bos_id: int | None, vocab_size: int | None
) -> Manifest:
    """A manifest of the user's options. Its dtype is a placeholder, which `write` replaces."""
    series.checked_shard_tokens(shard_tokens, format, "uint16")
    vocab_size = check.optional_integer("vocab_size", vocab_size, 1, 2**32)
    eos_id = check.optional_integer("eos_id", eos_id, 0, (vocab_size or 2**32) - 1)
    bos_id = check.optional_integer("bos_id", bos_id, 0, (vocab_size or 2**32) - 1)
    return Manifest(format, "uint16", eos_id, vocab_size, bos_id=bos_id)


def write(
    source: Input, out: str, template: Manifest, shard_tokens: int, advance: Callable[[int], None]
) -> Manifest:
    """Writes the dataset, or nothing at all. `advance` is told how many tokens are done."""
    known = source.known
    template = replace(
        template,
        eos_id=known.eos_id if template.eos_id is None else template.eos_id,
        bos_id=known.bos_id if template.bos_id is None else template.bos_id,
        vocab_size=template.vocab_size or known.vocab_size,
        tokenizer=known.tokenizer,
        scatters_records=source.scatters_records,
        has_documents=source.has_documents,
    )
    # It is uint8 only if the source is, because other tools' readers expect at least uint16.
    dtype = series.narrowest_dtype(max(template.vocab_size or 0, 2**16))
    if source.dtype in ("uint8", "uint16"):
        dtype = source.dtype
    manifest = replace(template, dtype=dtype)
    # Looking for the highest id first would read, and perhaps download, everything twice.
    with contextlib.suppress(_TooNarrowError):
        return _write(source, out, manifest, shard_tokens, advance)
    return _write(source, out, replace(manifest, dtype="uint32"), shard_tokens, advance)


def _write(
    source: Input, out: str, manifest: Manifest, shard_tokens: int, advance: Callable[[int], None]
) -> Manifest:
    shard_tokens = series.checked_shard_tokens(shard_tokens, manifest.format, manifest.dtype)
    dataset = series.NewDataset(absolute(out), manifest, shard_tokens)
    done = 0
    try:
        for batch in source.read():
            if cause := series.misfit(batch.tokens, manifest, done):
                is_guess = manifest.dtype == "uint16" and manifest.vocab_size is None
                if is_guess and int(batch.tokens.max()) >= 2**16:
                    raise _TooNarrowError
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
