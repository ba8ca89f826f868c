"""A tiny batch of made-up documents, from a real Loader, on which to try a model."""

import itertools
import random
import tempfile
from typing import Any, NamedTuple, TypeAlias

import torch

from tokenfeed._base import ConfigError
from tokenfeed._corpus import Corpus
from tokenfeed._loader import Loader
from tokenfeed._settings.fields import NUM_ITEMS
from tokenfeed._write.writer import Writer
from tokenfeed.integrations._transformers.borrowing import Borrowed

# For each row, the lengths of its documents in twelfths of the row. The rest is padding.
Layout: TypeAlias = tuple[tuple[int, ...], ...]
PACKED: Layout = ((2, 2, 7), (3, 2, 7))
PADDED: Layout = ((7,), (6,))
FULL: Layout = ((12,), (12,))


class Trial(NamedTuple):
    """The kind of batch on which to try a model. The last two are arguments for a Loader."""

    layout: Layout
    fields: Any
    first_position: int


class Sample(NamedTuple):
    batch: dict[str, Any]  # Without labels, so that the model's first output is its logits.
    documents: list[tuple[int, slice]]  # The row and the slots of each.


def max_positions(config: Any) -> int:
    """How many positions the model has, or a number that any model has if it doesn't say."""
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", 0)
    return limit if isinstance(limit, int) and limit > 0 else 64


def sample_for(model: Borrowed, trial: Trial) -> Sample:
    config, vocab_size = model.config, len(model.embeddings.weight)
    twelfth = min(4, max_positions(config) // 14)  # Some models leave the first positions unused.
    if not twelfth:
        raise ConfigError(
            f"model has only {max_positions(config)} positions, and the check needs 14. Check a "
            "model of the same kind with more."
        )
    documents = [
        (row, slice(twelfth * start, twelfth * stop))
        for row, lengths in enumerate(trial.layout)
        for start, stop in itertools.pairwise(itertools.accumulate(lengths, initial=0))
    ]
    ordinary, generator = _ordinary_ids(config, vocab_size), random.Random(0)
    tokens = [generator.choices(ordinary, k=slots.stop - slots.start) for _, slots in documents]
    # ESM scales a whole row by its share of mask tokens, which only shows if there are many.
    mask_id = getattr(config, "mask_token_id", None)
    if isinstance(mask_id, int) and 0 <= mask_id < vocab_size:
        tokens[-1][1:] = [mask_id] * (len(tokens[-1]) - 1)
    with tempfile.TemporaryDirectory() as folder:
        with Writer(folder, dtype="int32") as writer:
            for ids in tokens:
                writer.add(ids)
        with Loader(
            Corpus(folder),
            seq_len=12 * twelfth,
            batch_size=len(trial.layout),
            packing="greedy",
            fields=trial.fields,
            first_position=trial.first_position,
            rank=0,
            world_size=1,
        ) as loader:
            batch = loader.batch_at(0)
    if "input_ids" not in batch:
        raise ConfigError(f"fields is {trial.fields!r}, without 'input_ids'. Add it.")
    inputs = {
        key: value.to(model.embeddings.weight.device) if isinstance(value, torch.Tensor) else value
        for key, value in batch.items()
        if key not in ("labels", NUM_ITEMS)
    }
    return Sample(inputs, documents)


def _ordinary_ids(config: Any, vocab_size: int) -> list[int]:
    """Some ids that mean nothing special to the model, as those of padding or an image do."""
    special = [value for key, value in vars(config).items() if key.endswith("_token_id")]
    return [
        id for id in range(vocab_size // 4, min(vocab_size, 2**20) // 2 + 1) if id not in special
    ]
