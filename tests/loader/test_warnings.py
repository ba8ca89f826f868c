"""Uses of a loader that are allowed, but would silently cost a run."""

import gc
import pickle
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from support import shards
from support.helpers import cli, documents, firsts, plain, rows, rows_of, take, written
from tokenfeed import Blend, ConfigError, Corpus, Loader, MaskedLM, prepare

ROWS = dict(seq_len=2, batch_size=1, fields="input_ids")


@pytest.mark.parametrize(
    "names",
    [
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
    ],
)
def test_a_launcher_without_ranks(counting, monkeypatch, names):
    def first_row(number, total, **ranks):
        monkeypatch.setenv(names[0], number)
        monkeypatch.setenv(names[1], total)
        return firsts([next(Loader(counting(16), **ROWS, **ranks))])

    with pytest.warns(UserWarning, match=f"{names[0]}.*task 3 of 8.*rank and world_size"):
        assert first_row("3", "8") == [0]
    assert first_row("3", "8", rank=3, world_size=8) == [6]
    assert first_row("0", "1") == first_row("x", "8") == [0]
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert first_row("3", "8") == [2]


def test_a_batch_script_is_no_launcher(counting, monkeypatch):
    for name, value in dict(SLURM_PROCID="0", SLURM_NTASKS="8", ENVIRONMENT="BATCH").items():
        monkeypatch.setenv(name, value)
    assert Loader(counting(16), **ROWS).world_size == 1


class Wrapper(IterableDataset):
    """Yields each row's first token, and then the warnings that its worker got."""

    def __init__(self, make):
        self.make = make

    def __iter__(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = firsts(iter(self.make(get_worker_info()).__next__, None))
        yield from found + [str(warning.message) for warning in caught]


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_a_loader_in_a_dataloaders_workers(counting, monkeypatch):
    # After an error, torch waits this long for each worker, as the collector frees its iterator.
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.2)

    def through(make, workers):
        return list(DataLoader(Wrapper(make), batch_size=None, num_workers=workers))

    corpus = counting(8)
    outer, begun = (Loader(corpus, rank=0, world_size=1, **ROWS) for _ in range(2))
    next(begun)
    for make in (lambda _: outer, lambda _: begun):
        with pytest.raises(ConfigError, match=r"each batch would come 2 times.*as_dataloader"):
            through(make, 2)
        gc.collect()
    assert "each batch comes 2 times" in through(lambda _: Loader(corpus, **ROWS), 2)[-1]
    *found, warning = through(lambda _: outer, 1)
    assert (found, "the same order" in warning) == ([0, 2, 4, 6], True)
    assert through(lambda _: outer, 0) == [0, 2, 4, 6]
    assert through(lambda w: Loader(corpus, rank=w.id, world_size=2, **ROWS), 2) == [0, 2, 4, 6]


@pytest.mark.parametrize("repeat", [False, True])
@pytest.mark.parametrize("batch_size", [1, None])
def test_a_loader_is_no_dataset(counting, repeat, batch_size):
    loader = Loader(counting(8), repeat=repeat, **ROWS)
    with pytest.raises(TypeError, match=r"as_dataloader\(\)"):
        next(iter(DataLoader(loader, batch_size=batch_size)))


def test_a_shuffled_epoch_that_starts_again(counting):
    def epoch(loader):
        return firsts(batch for _, batch in zip(range(len(loader)), loader, strict=False))

    loader = Loader(counting(40), shuffle=True, **ROWS)
    first = epoch(loader)
    with pytest.warns(UserWarning, match="epoch 0 starts again in the same order.*set_epoch"):
        assert epoch(loader) == first
    loader.seek(0)
    assert epoch(loader) == first
    loader.set_epoch(1)
    assert epoch(loader) != first
    for same in (
        Loader(counting(40), **ROWS),
        Loader(counting(40), shuffle=True, num_batches=3, **ROWS),
    ):
        assert epoch(same) == epoch(same)


def test_a_loop_that_another_ends(counting):
    loader = Loader(counting(8), **ROWS)
    with pytest.warns(UserWarning, match=r"this loop ends early.*next\(iter\(loader\)\)") as caught:
        assert len([next(iter(loader)) for _ in loader]) == 1
    assert len(caught) == 1
    assert len([next(loader, None) for _ in loader]) == 2
    ended = iter(loader)
    assert len([*ended, *loader, *ended]) == 8


def test_a_second_loop_over_a_blend_with_an_end(counting):
    def make():
        return Loader(Blend({"a": (counting(8), 1)}), num_batches=5, **ROWS)

    first = firsts(loader := make())
    (resumed := make()).load_state_dict(loader.state_dict())
    assert list(resumed) == []
    for ended in (loader, resumed):
        with pytest.warns(UserWarning, match=r"no batches: num_batches=5 .* finite.*seek\(0\)"):
            assert list(ended) == []
    loader.seek(0)
    assert firsts(loader) == first


@pytest.mark.filterwarnings("ignore:.*and is (truncated|dropped)")
@pytest.mark.parametrize("overflow", ["split", "truncate"])
def test_a_prompt_that_is_longer_than_a_row(tmp_path, overflow):
    long, short = ([5, 6, 7, 8, 2], [0, 0, 0, 0, 1]), ([5, 6, 2], [0, 1, 1])
    corpus = written(tmp_path / "a", short, long, long)
    options = dict(seq_len=3, packing="single", field="labels")
    with pytest.warns(UserWarning, match="before any of its tokens has loss.*'drop'") as caught:
        found = rows(corpus, overflow=overflow, **options)
    assert sum("NaN" in str(warning.message) for warning in caught) == 1
    assert found[:2] == [[-100, 6, 2], [-100] * 3]
    assert rows(corpus, overflow="drop", **options) == found[:1]
    assert rows(written(tmp_path / "b", ([5, 6, 7, 2], [0, 1, 1, 1])), overflow=overflow, **options)


def test_one_id_that_starts_and_ends_each_document(tmp_path):
    whole = [[9, 5, 6, 9], [9, 9], [9, 7, 8, 9]]
    path = shards.llmc(tmp_path / "a.bin", [9, 5, 6, 9, 9, 7, 8, 9])
    with pytest.warns(UserWarning, match="both start and end with 9.*--bos-id 9 --eos-id 9"):
        assert documents(Corpus(path, bos_id=9, eos_id=9)) == [[9], [5, 6, 9], [9], [7, 8, 9]]
    shards.llmc(path, [id for document in whole for id in document])
    cli("convert", path, "--out", tmp_path / "out", "--bos-id", 9, "--eos-id", 9)
    assert documents(Corpus(tmp_path / "out")) == whole

    with pytest.warns(UserWarning, match="both start and end"):
        Loader(Corpus(shards.llmc(path, whole[0] * 9), eos_id=9), packing="greedy", **ROWS)
    for tokens in ([9, 5, 6, 9, 7, 8], [5, 9, 9, 9, 6, 9, 9, 7, 9, 8] * 3):
        assert Corpus(shards.llmc(path, tokens), bos_id=9, eos_id=9).num_documents > 2


def test_a_delimiter_that_is_too_rare(corpus_of):
    tokens = [*[5] * 999, 2] * 600
    tokens[400_000] = 7
    wrong = corpus_of(tokens, eos_id=7)
    Loader(wrong, **ROWS)
    with pytest.warns(UserWarning, match="eos_id=7 occurs only 1 time.* first 600,000") as caught:
        Loader(wrong.split(1, 1)[0], packing="greedy", **ROWS)
    assert len(caught) == 1
    assert corpus_of(tokens).num_documents == 600


def test_a_blend_of_two_tokenizers(tmp_path):
    one, other = (prepare(iter(["MK"]), tmp_path / t, tokenizer=t) for t in ("bytes", "esm2"))
    with pytest.warns(UserWarning, match=r"different tokenizers \(bytes, esm2\)"):
        Blend({"a": (one, 1), "b": (other, 1)})
    assert repr(Blend({"a": (one, 1), "b": (one, 1), "c": (other, 0)}))


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64"])
def test_a_negative_id(tmp_path, dtype):
    corpus = Corpus(shards.raw(tmp_path / "a.bin", [5, 6, -100, 7, -100, 8], dtype), dtype=dtype)
    loader = Loader(corpus, **ROWS)
    next(loader)
    with pytest.warns(UserWarning, match="a negative id") as caught:
        assert rows_of(take(loader, 2)) == [[-100, 7], [-100, 8]]
    assert len(caught) == 1


def masking(rate):
    return MaskedLM(32, (4, 24), [2], rate)


def test_a_batch_in_which_nothing_is_masked(corpus_of):
    corpus = corpus_of(*[[5, 6, 7, 2]] * 100)
    options = dict(seq_len=4, batch_size=2, packing="single", transform=masking(0.15))
    labels = rows_of(Loader(corpus, fields=("labels", "num_labels"), **options), "labels")
    first = next(i for i in range(50) if labels[2 * i] + labels[2 * i + 1] == [-100] * 8)
    take(loader := Loader(corpus, fields="labels", **options), first)
    with pytest.warns(UserWarning, match="selected no token.*NaN.*num_labels"):
        next(loader)
    assert len(take(loader, 49 - first)) > 40


def test_the_mask_rate_changes_only_by_set_transform(corpus_of):
    def make(transform):
        corpus = corpus_of([5] * 999)
        return Loader(corpus, seq_len=100, batch_size=1, fields="labels", transform=transform)

    loader = make(transform := masking(0.5))
    next(loader)
    with pytest.warns(UserWarning, match=r"rate .* has no effect.*set_transform"):
        transform.rate = 0.9
    assert plain(next(loader)) == plain(make(masking(0.5)).batch_at(1))
    loader.set_transform(masking(0.9))
    copy = pickle.loads(pickle.dumps(loader))
    assert plain(next(loader)) == plain(next(copy)) == plain(make(masking(0.9)).batch_at(2))
    for other, new in [(loader, None), (make(None), transform)]:
        with pytest.raises(ConfigError, match="replaces one MaskedLM by another"):
            other.set_transform(new)


def test_pairs_that_differ_only_in_what_is_truncated(tmp_path):
    late, early = ([5, 6, 7, 8, 2], [5, 6, 7, 9, 2], 1), ([5, 6, 7, 8, 2], [5, 9, 7, 8, 2], 1)
    corpus = written(tmp_path, late, early, late, ([5, 6, 2], [5, 6, 2], 1))
    with pytest.warns(UserWarning, match=r"leaves 2 pair\(s\) with two sides that are the same"):
        assert (
            len(
                list(Loader(corpus, seq_len=3, batch_size=1, packing="single", overflow="truncate"))
            )
            == 4
        )


@pytest.mark.parametrize(("seq_len", "are_alike"), [(6, True), (7, False)])
def test_packed_sides_are_alike_only_if_they_keep_equal_lengths(tmp_path, seq_len, are_alike):
    corpus = written(tmp_path, ([5, 6, 7, 8, 2], [5, 6, 7, 9, 2], 1))
    with pytest.warns(UserWarning, match="truncated") as caught:
        next(Loader(corpus, seq_len=seq_len, batch_size=1, packing="greedy", overflow="truncate"))
    assert ("that are the same" in str(caught[0].message)) == are_alike


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_first_position(corpus_of, dtype):
    options = dict(seq_len=6, batch_size=1, packing="greedy", fields="position_ids", dtype=dtype)
    loader = Loader(corpus_of([11, 12, 2], [21, 2]), first_position=2, **options)
    for each in (pickle.loads(pickle.dumps(loader)), loader):
        assert rows_of(each, "position_ids") == [[2, 3, 4, 2, 3, 2]]
