import pickle
import sys

import numpy as np
import pytest
import torch

import tokenfeed
from support.helpers import rows
from tokenfeed import ConfigError, Corpus, Loader

SENSELESS = {
    "data": ["train.bin", None],
    "seq_len": [0, -1, 2.0, "8", True, None, 2**24 + 1, 10**30],
    "batch_size": [0, 1.5, 2**28],
    "packing": ["bestfit", None, ["greedy"]],
    "overflow": ["wrap"],
    "isolate": ["yes"],
    "pad_id": [None, 2**63],
    "lanes": [0, 2**20 + 1],
    "balance": [0, True],
    "pad_segments_to": [0],
    "context_parallel": [2],
    "predict_bos": ["yes"],
    "shuffle": ["false", "block", None, 2],
    "seed": [-1, 2**64, None, 0.5],
    "drop_last": ["no"],
    "repeat": [3],
    "num_batches": [0, -1],
    "fields": [(), "tokens", ["input_ids", 3], None, ["transformers", "attention_mask"]],
    "dtype": [torch.float32, torch.uint8, None, "nonsense"],
    "max_segments": [0, 1, 2**40],
    "transform": [print],
    "rank": [0],
    "world_size": [2],
    "process_group": ["dp", -100],
    "device": ["gpu", "cuda:99", "mps", 1.5],
    "pin_memory": ["yes"],
    "num_threads": [0, 10**6],
    "prefetch": [0, 10**9],
}


@pytest.mark.parametrize(("name", "value"), [(n, v) for n, vs in SENSELESS.items() for v in vs])
def test_a_senseless_loader_argument_is_named(corpus_of, name, value):
    options = {"data": corpus_of([5, 2]), "seq_len": 4, "batch_size": 2, "packing": "greedy"}
    options["fields"] = "transformers"
    with pytest.raises(ConfigError, match=rf"\b{name}(=| is | must | has )"):
        Loader(**options | {name: value})


@pytest.mark.parametrize(
    ("rank", "world_size", "name"),
    [(2, 2, "rank"), (-1, 2, "rank"), (0, 0, "world_size"), (0, 2**40, "world_size")],
)
def test_senseless_ranks(counting, rank, world_size, name):
    with pytest.raises(ConfigError, match=f"^{name} must be"):
        Loader(counting(4), seq_len=1, batch_size=1, rank=rank, world_size=world_size)


@pytest.mark.parametrize(
    "options",
    [
        {"format": "parquet"},
        {"format": 3},
        {"dtype": "float32"},
        {"dtype": ">u2"},
        {"dtype": "tokens"},
        {"eos_id": -1},
        {"eos_id": 65536},
        {"eos_id": [1, 2]},
        {"bos_id": 65536},
        {"vocab_size": 0},
        {"eos_id": 9, "vocab_size": 9},
        {"io": "direct"},
    ],
)
def test_a_senseless_corpus_argument_is_named(counting, options):
    with pytest.raises(ConfigError, match=f"^{next(iter(options))} "):
        Corpus(counting(4).shards[0].path, **options)


def test_senseless_method_arguments(corpus_of):
    corpus = corpus_of([5, 2])
    loader = Loader(corpus, seq_len=1, batch_size=1)
    for method, *arguments in [
        (corpus.tokens, 0, 3),
        (corpus.tokens, 2, 1),
        (corpus.tokens, -1, 1),
        (corpus.document, 1),
        (loader.seek, -1),
        (loader.seek, 2**70),
        (loader.set_epoch, -1),
        (loader.set_batch_size, 0),
    ]:
        with pytest.raises(ConfigError, match="must be a whole number"):
            method(*arguments)


def test_numpy_and_torch_numbers_are_numbers(counting):
    options = dict(seq_len=np.int64(2), batch_size=torch.tensor(1), shuffle=np.False_)
    assert rows(counting(2), **options) == [[0, 1]]


def test_the_errors_are_one_family():
    errors = (tokenfeed.ShardError, tokenfeed.ConfigError, tokenfeed.StateError)
    assert all(issubclass(error, tokenfeed.TokenfeedError) for error in errors)
    assert [issubclass(error, ValueError) for error in errors] == [False, True, False]


def test_a_debugger_may_step_through_the_constructor(counting):
    def trace(frame, event, argument):
        lines.append(len(frame.f_locals))  # Before Python 3.13, this refills the dict of locals().
        return trace

    lines, corpus, before = [], counting(9), sys.gettrace()
    sys.settrace(trace)
    try:
        loader = Loader(corpus, seq_len=2, batch_size=1)
    finally:
        sys.settrace(before)
    assert len(lines) > 20
    assert next(pickle.loads(pickle.dumps(loader)))["input_ids"].tolist() == [[0, 1]]


def test_python_names_the_loader_for_an_unknown_argument(counting):
    with pytest.raises(TypeError, match=r"^Loader.* 'shufle'"):
        Loader(counting(4), seq_len=1, batch_size=1, shufle=True)
    assert all(f"{name}:" in Loader.__doc__ for name in ("data", "seq_len", "prefetch"))
