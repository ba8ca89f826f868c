"""Writes what `convert` reads."""

from collections.abc import Callable
from dataclasses import replace

from tokenfeed._base import ShardError, check
from tokenfeed._formats.manifest import Manifest
from tokenfeed._storage.paths import absolute
from tokenfeed._tools.convert.inputs import Input
from tokenfeed._write import series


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
    )
    manifest = replace(
        template, dtype=_dtype_for(source, template), has_documents=source.has_documents
    )
    shard_tokens = series.checked_shard_tokens(shard_tokens, manifest.format, manifest.dtype)
    dataset = series.NewDataset(absolute(out), manifest, shard_tokens)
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
