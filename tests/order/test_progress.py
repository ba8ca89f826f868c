import itertools
import json

import pytest

from support import shards
from support.helpers import geometry, sparse, take
from tokenfeed import Blend, ConfigError, Loader
from tokenfeed._tools import synthetic


def counts(rows, tokens, epochs, skipped_tokens=0):
    return dict(rows=rows, tokens=tokens, epochs=epochs, skipped_tokens=skipped_tokens)


def test_it_counts_all_ranks_and_forecasts(counting):
    blend = Blend({"a": (counting(40), 3), "b": (counting(10), 1)})
    loader = Loader(blend, seq_len=4, batch_size=2, rank=1, world_size=2)
    assert loader.progress() == {"a": counts(0, 0, 0), "b": counts(0, 0, 0)}
    take(loader, 4)
    assert loader.progress() == {"a": counts(12, 48, 1.2), "b": counts(4, 14, 1.4)}
    assert json.loads(json.dumps(loader.progress(30)))["b"] == counts(30, 100, 10)
    assert loader.step == 4


def test_a_source_that_has_left_is_still_counted(counting):
    sources = {"a": (counting(40), 1), "b": (counting(10), 1)}
    next(saver := Loader(Blend(sources), seq_len=4, batch_size=2))
    loader = Loader(Blend({"a": sources["a"]}), seq_len=4, batch_size=2)
    loader.load_state_dict(saver.state_dict())
    assert loader.progress(3) == {"a": counts(5, 20, 0.5), "b": counts(1, 4, 0.4)}


@pytest.mark.parametrize(
    ("drop_last", "expected"),
    [(False, counts(12, 44, 44 / 18)), (True, counts(10, 40, 44 / 18, 4))],
)
def test_a_finite_loader_counts_its_earlier_epochs_but_no_filler(counting, drop_last, expected):
    options = dict(seq_len=4, batch_size=2, drop_last=drop_last)
    loader, resumed = (Loader(counting(18), **options) for _ in range(2))
    for _ in range(2):
        list(loader)
    next(loader)
    resumed.load_state_dict(loader.state_dict())
    assert loader.progress() == resumed.progress() == {"data": expected}


@pytest.mark.filterwarnings("ignore:seq_len changes")
@pytest.mark.parametrize("steps", [None, 2], ids=["run out", "broken off"])
def test_a_new_seq_len_keeps_the_earlier_epochs(counting, steps):
    options = dict(batch_size=1, shuffle="blocks", rank=0, world_size=1)
    list(saver := Loader(counting(48), seq_len=4, **options))
    (loader := Loader(counting(48), seq_len=8, **options)).load_state_dict(saver.state_dict())
    assert loader.progress() == {"data": counts(12, 48, 1)}
    list(itertools.islice(loader, steps))
    next(iter(loader))
    assert loader.progress() == {"data": counts(12 + 6 + 1, 104, 104 / 48)}


def test_what_a_seek_jumps_over_counts_as_taken(counting):
    (loader := Loader(counting(40), seq_len=4, batch_size=2)).seek(3)
    assert loader.progress() == {"data": counts(6, 24, 0.6)}


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_the_short_row_of_a_large_shuffled_epoch_is_found(tmp_path, shuffle):
    corpus = sparse(tmp_path / "a.bin", 4 * 5000 + 1)
    loader = Loader(corpus, seq_len=4, batch_size=100, shuffle=shuffle, repeat=True)
    for _ in range(110):
        next(loader)
        assert loader.progress()["data"]["tokens"] == loader.stats()["tokens"]


@pytest.mark.parametrize(
    ("packing", "overflow"), [("best_fit", "split"), ("single", "split"), ("greedy", "drop")]
)
@pytest.mark.filterwarnings("ignore:.*is dropped")
def test_estimates_are_close_and_do_not_depend_on_what_was_read(corpus_of, packing, overflow):
    corpus = corpus_of(synthetic.documents(400_000, mean_length=40, vocab_size=50).tolist())
    options = dict(seq_len=128, batch_size=100, packing=packing, overflow=overflow, repeat=True)
    with geometry(4096, 65_536):
        loader, resumed = (Loader(corpus, shuffle=True, **options) for _ in range(2))
    epoch_rows, forecast = resumed.audit()["data"]["rows"], loader.progress(150)["data"]
    for _ in range(30):
        take(loader, 5)
        resumed.load_state_dict(loader.state_dict())
        found, stats = loader.progress()["data"], loader.stats()
        assert found == resumed.progress()["data"]
        truth = counts(stats["rows"], stats["tokens"], stats["rows"] / epoch_rows)
        assert (found["rows"], found) == (truth["rows"], pytest.approx(truth, rel=0.1))
    assert forecast == pytest.approx(truth, rel=0.05)


def test_whole_epochs_are_exact_with_any_packing(corpus_of):
    corpus = corpus_of(*shards.counting_documents([3, 7, 2, 5, 6, 1]))
    loader = Loader(corpus, seq_len=8, batch_size=4, packing="single", shuffle=True)
    for epoch in (1, 2):
        list(loader)
        assert loader.progress() == {"data": counts(6 * epoch, 24 * epoch, epoch)}


@pytest.mark.parametrize(("num_batches", "rows"), [(None, 5), (2, 4)])
def test_a_forecast_ends_with_the_loop(corpus_of, num_batches, rows):
    corpus = corpus_of(*shards.counting_documents([3] * 5))
    loader = Loader(corpus, seq_len=4, batch_size=2, packing="single", num_batches=num_batches)
    assert loader.progress(num_batches or 3)["data"]["rows"] == rows
    with pytest.raises(ConfigError, match=f"only {num_batches or 3} batches"):
        loader.progress(4)


@pytest.mark.filterwarnings("ignore:.*is dropped")
def test_a_source_that_has_left_has_no_more_tokens_than_its_rows_hold(corpus_of):
    source = corpus_of(*shards.counting_documents([4, 90, 4])), 1
    options = dict(seq_len=4, batch_size=10, packing="best_fit", overflow="drop")
    next(saver := Loader(Blend({"a": source, "b": source}), **options))
    (loader := Loader(Blend({"a": source}), **options)).load_state_dict(saver.state_dict())
    assert loader.progress()["b"]["tokens"] == 20


def test_steps_that_cannot_be_forecast(counting):
    take(loader := Loader(counting(40), seq_len=4, batch_size=2), 2)
    assert loader.progress(5)["data"]["epochs"] == 1
    for step, message in [(1, "only looks ahead"), (2.5, "step must be"), (6, "only 5 batches")]:
        with pytest.raises(ConfigError, match=message):
            loader.progress(step)
