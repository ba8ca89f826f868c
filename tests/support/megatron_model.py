"""Megatron's order in plain Python, and random cases for it."""

import itertools
import math
import random

import numpy as np

from support import shards
from support.helpers import plain
from tokenfeed.compat.megatron import build_loaders

# Five sequences, whose ids show where they came from.
FIVE = [list(range(first, first + n)) for first, n in [(10, 3), (20, 5), (30, 2), (40, 7), (50, 4)]]


def samples(sequences, wanted, seq_len, seed):
    tokens, epochs = sum(map(len, sequences)), 1
    while epochs * tokens < (wanted or 0) * seq_len + 1:
        epochs += 1
    early, total = ((epochs - 1) * tokens - 1) // seq_len, (epochs * tokens - 1) // seq_len
    apart = epochs > 1 and wanted - early < int(0.8 * ((tokens - 1) // seq_len))
    generator = np.random.RandomState(seed)

    def shuffled(*parts):
        return [item for part in parts for item in generator.permutation(list(part)).tolist()]

    once = list(range(len(sequences)))
    order = shuffled(once * (epochs - 1), once) if apart else shuffled(once * epochs)
    stream = [token for i in order for token in sequences[i]]
    items = shuffled(range(early), range(early, total)) if apart else shuffled(range(total))
    return [stream[i * seq_len : (i + 1) * seq_len + 1] for i in items]


def normalised(weights):
    return (np.array(weights, float) / np.sum(np.array(weights, float))).tolist()


def blend(sources, weights, size):
    """Pairs of a source's number and a sample."""
    counts = [0] * len(sources)
    for time in range(size):
        lags = [
            weight * max(time, 1) - count for weight, count in zip(weights, counts, strict=True)
        ]
        chosen = lags.index(max(lags))
        yield chosen, sources[chosen][counts[chosen] % len(sources[chosen])]
        counts[chosen] += 1


def splits(data, weights, *, seq_len, num_samples, split, seed, **_):
    """Each split's samples, for one source or a weighted blend."""
    edges = itertools.accumulate(normalised(list(map(float, split.split(",")))), initial=0)
    for (low, high), size in zip(itertools.pairwise(edges), num_samples, strict=True):
        parts = [source[round(low * len(source)) : round(high * len(source))] for source in data]
        if low == high:
            yield None
        elif weights is None:
            yield samples(parts[0], size, seq_len, seed)
        else:
            targets = [math.ceil(size * weight) for weight in normalised(weights)]
            sources = [
                samples(part, math.ceil(target * 1.005), seq_len, seed)
                for part, target in zip(parts, targets, strict=True)
            ]
            yield [row for _, row in blend(sources, normalised(normalised(weights)), sum(targets))]


def fields(row, *, eod_id, reset_position_ids, eod_mask_loss, **_):
    positions = [0]
    for token in row[:-2]:
        positions.append(0 if reset_position_ids and token == eod_id else positions[-1] + 1)
    mask = [float(not (eod_mask_loss and token == eod_id)) for token in row[:-1]]
    return {"tokens": row[:-1], "labels": row[1:], "loss_mask": mask, "position_ids": positions}


def random_case(seed, folder, unweighted=False):
    """The sequences, weights, data_path and options of build_loaders."""
    chance = random.Random(seed)
    data = [
        [
            [chance.randrange(1, 30000) for _ in range(chance.choice([0, 1, 3, 9, 40]))]
            + [0] * (i % 2 or chance.random() < 0.7)
            for i in range(chance.randint(40, 70))
        ]
        for _ in range(chance.choice([1, 1, 2, 3, 9]))
    ]
    dtype = chance.choice(["uint16", "int32"])
    path = [str(shards.megatron(folder / str(i), source, dtype)) for i, source in enumerate(data)]
    weights = None
    if not unweighted and (len(data) > 1 or chance.random() < 0.2):
        weights = [chance.choice([1, 0.1, 0.3, chance.uniform(0.2, 9)]) for _ in data]
        path = [part for pair in zip(weights, path, strict=True) for part in pair]
    sizes = [chance.choice([20, 100, 700]) + chance.randrange(60) for _ in range(3)]
    options = {
        "seq_len": chance.choice([1, 2, 5, 8] if unweighted else [1, 4, 7, 32]),
        "batch_size": chance.randint(1, 3),
        "num_samples": [None if weights is None and chance.random() < 0.2 else n for n in sizes],
        "split": chance.choice(["100,0,0", "1,1,1", "50,25,25", "0.7,0,0.3", "3,2,0"]),
        "seed": chance.choice([0, 1234, chance.randrange(2**32)]),
        "consumed_samples": chance.choice([0, 1, 3]),
        "eod_id": 0,
        "reset_position_ids": chance.random() < 0.5,
        "eod_mask_loss": chance.random() < 0.5,
        "world_size": chance.randint(1, 3),
    }
    return data, weights, path, options


def check_loaders(path, options, expected):
    """`expected` has, for each split, None or its samples' fields."""
    rows, world_size = options["batch_size"], options["world_size"]
    for rank in range(world_size):
        loaders = build_loaders(path, rank=rank, **options)
        for loader, items, first in zip(
            loaders, expected, (options["consumed_samples"], 0, 0), strict=True
        ):
            assert (loader is None) == (items is None)
            if items is not None:
                steps = range(first, len(items) - rows * world_size + 1, rows * world_size)
                own = [items[step + rank * rows :][:rows] for step in steps]
                assert len(loader) == len(own)
                assert list(map(plain, loader)) == [
                    {key: [item[key] for item in batch] for key in batch[0]} for batch in own
                ]
