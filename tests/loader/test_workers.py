"""A Loader inside torch's DataLoader."""

import gc

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from support.helpers import firsts
from tokenfeed import ConfigError, Loader

ROWS = dict(seq_len=2, batch_size=1, fields="input_ids")


class Wrapper(IterableDataset):
    """Yields each row's first token."""

    def __init__(self, make):
        self.make = make

    def __iter__(self):
        yield from firsts(iter(self.make(get_worker_info()).__next__, None))


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_a_loader_in_a_dataloaders_workers(counting, monkeypatch):
    # After an error, torch waits this long for each worker, as the collector frees its iterator.
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.2)

    def through(make, workers):
        context = "fork" if workers else None  # No longer the default in Python 3.14.
        options = dict(num_workers=workers, multiprocessing_context=context)
        return list(DataLoader(Wrapper(make), batch_size=None, **options))

    corpus = counting(8)
    outer, begun = (Loader(corpus, rank=0, world_size=1, **ROWS) for _ in range(2))
    next(begun)
    for make, workers, harm in [
        (lambda _: outer, 2, "each batch would come 2 times"),
        (lambda _: begun, 2, "each batch would come 2 times"),
        (lambda _: Loader(corpus, **ROWS), 2, "each batch would come 2 times"),
        (lambda _: outer, 1, "the same order"),
    ]:
        with pytest.raises(ConfigError, match=f"{harm}.*as_dataloader"):
            through(make, workers)
        gc.collect()
    assert through(lambda _: outer, 0) == [0, 2, 4, 6]
    assert through(lambda w: Loader(corpus, rank=w.id, world_size=2, **ROWS), 2) == [0, 2, 4, 6]


@pytest.mark.parametrize("repeat", [False, True])
@pytest.mark.parametrize("batch_size", [1, None])
def test_a_loader_is_no_dataset(counting, repeat, batch_size):
    loader = Loader(counting(8), repeat=repeat, **ROWS)
    with pytest.raises(TypeError, match=r"as_dataloader\(\)"):
        next(iter(DataLoader(loader, batch_size=batch_size)))
