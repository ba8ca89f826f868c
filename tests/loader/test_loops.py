"""Epochs, loops and the position."""

import time

import pytest

from support import shards
from support.helpers import firsts, plain, rows_of, take
from tokenfeed import Blend, ConfigError, Corpus, Loader, StateError
from tokenfeed._base import slow
from tokenfeed._position.position import Position


@pytest.fixture
def make(counting):
    """Loaders over ten rows, which hold one of the ids 10 to 19 each."""
    corpus = counting(10, 10)
    return lambda **options: Loader(corpus, **{"seq_len": 1, "batch_size": 2, **options})


def test_running_out_moves_to_the_next_epoch_reshuffled(make):
    loader = make(shuffle=True)
    first, second = firsts(loader), firsts(loader)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(10, 20))
    assert (loader.epoch, loader.step, len(loader)) == (2, 0, 5)
    loader.set_epoch(1)
    assert firsts(loader) == second


def test_next_continues_the_loop_under_way(make):
    loader = make()
    loop = iter(loader)
    assert firsts([next(loop), next(loader), next(loop)]) == [10, 11, 12, 13, 14, 15]


def test_a_loops_position_is_fixed_at_its_first_next(make):
    loader = make()
    loop = iter(loader)
    loader.seek(3)
    assert firsts(loop) == [16, 17, 18, 19]
    assert (list(loop), loader.epoch) == ([], 1)


def test_a_restored_position_is_used_once_and_survives_naming_its_epoch(make):
    loader = make()
    loader.seek(2)
    loader.set_epoch(0)
    assert firsts(take(iter(loader), 2)) == [14, 15, 16, 17]
    assert firsts(take(iter(loader), 2)) == [10, 11, 12, 13]


def test_a_state_saved_after_the_last_batch_resumes_as_one_empty_loop(make):
    saver, loader = make(shuffle=True), make(shuffle=True)
    take(saver, 5)
    loader.load_state_dict(saver.state_dict())
    assert (list(loader), loader.epoch) == ([], 1)
    with pytest.raises(StopIteration):
        next(saver)
    (second_epoch := make(shuffle=True)).set_epoch(1)
    assert firsts(loader) == firsts(saver) == firsts(second_epoch)


@pytest.mark.parametrize(("num_batches", "length"), [(2, 2), (5, 5), (9, 5)])
def test_num_batches_cuts_each_loop_and_never_advances_the_epoch(make, num_batches, length):
    loader = make(shuffle=True, num_batches=num_batches)
    assert firsts(loader) == firsts(loader) == firsts(make(shuffle=True))[: 2 * length]
    assert (len(loader), loader.epoch) == (length, 0)


def test_an_endless_loader_runs_its_epochs_together_and_never_rewinds(make):
    finite, loader = make(shuffle=True), make(shuffle=True, repeat=True, batch_size=3)
    batches = take(loader, 2)
    loader.set_epoch(7)
    batches += take(iter(loader), 8)
    assert firsts(batches) == firsts(finite) + firsts(finite) + firsts(finite)
    assert (loader.step, loader.epoch) == (10, 2)
    assert loader
    with pytest.raises(TypeError, match="num_batches"):
        len(loader)


def test_an_endless_loader_stops_at_step_num_batches(make):
    loader = make(repeat=True, num_batches=7)
    loader.seek(4)
    assert (len(loader), firsts(loader)) == (7, [18, 19, 10, 11, 12, 13])


def test_drop_last(make):
    loader = make(batch_size=4, drop_last=True)
    assert (len(loader), firsts(loader)) == (2, list(range(10, 18)))
    for use in (len, next):
        with pytest.raises(ConfigError, match=r"leaves no batch: .* 10 rows"):
            use(make(batch_size=11, drop_last=True))


def test_stats_count_what_was_handed_out(counting):
    loader = Loader(counting(10), seq_len=4, batch_size=2)
    list(loader), next(loader), loader.batch_at(1)
    stats = loader.stats()
    del stats["wait_seconds"]
    assert stats == {"batches": 3, "rows": 5, "tokens": 18, "padding": 6}


def test_stats_count_the_wait_for_batches_that_are_not_ready(make):
    loader, start = make(seq_len=2**19, repeat=True, num_batches=20, prefetch=1), time.monotonic()
    assert sum(1 for _ in loader) == 20
    assert 0 < loader.stats()["wait_seconds"] < time.monotonic() - start


def test_a_closed_loader_keeps_its_state_and_refuses_batches(make):
    with make() as loader:
        loop = iter(loader)
        batch = next(loop)
    loader.close()
    assert (firsts([batch]), loader.state_dict()["step"]) == ([10, 11], 1)
    with pytest.raises(ConfigError, match="closed"):
        next(loop)


def test_set_batch_size_skips_and_repeats_nothing_and_sets_an_anchor(make):
    loader = make()
    loop = iter(loader)
    batches = take(loop, 2)
    loader.set_batch_size(3)
    assert (len(loader), loader.batch_size) == (4, 3)
    batches += take(loop, 1)
    with pytest.raises(StateError, match="step 1 lies before step 2"):
        loader.seek(1)
    assert rows_of([loader.batch_at(2)]) == [[14], [15], [16]]
    assert firsts([*batches, *loop]) == list(range(10, 20))
    assert firsts([loader.batch_at(1)]) == [13, 14, 15]


def test_another_global_batch_at_resume_sets_an_anchor_that_is_saved(make):
    saver = make(repeat=True)
    take(saver, 3)
    same, larger = (
        make(repeat=True, batch_size=1, rank=1, world_size=2),
        make(repeat=True, batch_size=4),
    )
    for loader in (same, larger):
        loader.load_state_dict(saver.state_dict())
    assert firsts([same.batch_at(0)]) == [11]
    take(larger, 2)
    resumed = make(repeat=True, batch_size=4)
    resumed.load_state_dict(larger.state_dict())
    assert (resumed.step, firsts([resumed.batch_at(3)])) == (5, [16, 17, 18, 19])
    assert [row[0].offset for row in resumed.explain(2)] == [4, 5]
    with pytest.raises(StateError, match="before step 3"):
        resumed.seek(2)


def test_steps_beyond_the_end_are_refused(make):
    loader = make()
    for use, step in [(loader.seek, 6), (loader.batch_at, 5), (loader.explain, 5)]:
        with pytest.raises(ConfigError, match="only 5 batches"):
            use(step)
    loader.seek(5)
    assert list(loader) == []


def test_a_late_step_of_an_endless_stream_is_reached_at_once(make):
    assert firsts([make(repeat=True).batch_at(5 * 10**15 + 1)]) == [12, 13]


@pytest.mark.parametrize("packing", ["concat", "greedy", "best_fit", "single"])
@pytest.mark.parametrize("blend", [False, True])
def test_batch_at_and_explain_lead_to_the_very_tokens(tmp_path, packing, blend):
    tokens = [
        id for document in shards.counting_documents([3, 9, 1, 5, 4, 7] * 3) for id in document
    ]
    files = {shards.llmc(tmp_path / f"{i}.bin", tokens[i : i + 11]): i for i in range(0, 87, 11)}
    corpus = Corpus(tmp_path, eos_id=2)
    data = (
        Blend(dict(zip("ab", [(part, 1) for part in corpus.split(1, 2)], strict=True)))
        if blend
        else corpus
    )
    loader = Loader(
        data,
        seq_len=6,
        batch_size=2,
        packing=packing,
        overflow="split",
        shuffle=True,
        rank=1,
        world_size=2,
        num_batches=12,
        pad_id=-1,
    )
    for step, batch in enumerate(loader):
        assert plain(loader.batch_at(step)) == plain(batch)
        for row, pieces in zip(rows_of([batch]), loader.explain(step), strict=True):
            assert all(offset + length <= 11 for _, offset, length in pieces)
            found = [
                tokens[files[piece.path] + piece.offset + i]
                for piece in pieces
                for i in range(piece.length)
            ]
            assert row == found + [-1] * (6 - len(found))
        assert loader.step == step + 1
    assert loader.stats()["batches"] == len(loader) >= 4


def test_a_slow_pass_is_logged(corpus_of, monkeypatch, caplog):
    def make():
        return Loader(corpus_of(*[[5, 2]] * 5), seq_len=2, batch_size=1, packing="greedy")

    def slowly(*arguments, real=Position.end_step):
        deadline = time.monotonic() + 20
        while not caplog.records and time.monotonic() < deadline:
            time.sleep(0.001)
        return real(*arguments)

    assert (len(make()), caplog.text) == (5, "")
    monkeypatch.setattr(slow, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(Position, "end_step", slowly)
    assert len(make()) == 5
    assert "len(loader) takes one pass" in caplog.text


def test_a_jump_from_a_signal_handler_stands_though_a_state_was_being_saved(counting, monkeypatch):
    loader = Loader(counting(40), seq_len=4, batch_size=1, repeat=True)
    take(loader, 5)

    def interrupted(mark, steps):
        monkeypatch.undo()
        loader.seek(2)
        return mark.after(steps)

    monkeypatch.setattr(Position, "after", interrupted)
    assert loader.state_dict()["step"] == 2
    assert firsts(take(loader, 2)) == [8, 12]


def test_a_loop_left_empty_by_dropped_documents_warns_of_them(corpus_of):
    options = dict(seq_len=2, batch_size=2, packing="single", overflow="drop", drop_last=True)
    loader = Loader(corpus_of([5, 2], [6, 7, 2]), **options)
    with (
        pytest.warns(UserWarning, match="is dropped"),
        pytest.raises(ConfigError, match="no batch"),
    ):
        next(loader)
