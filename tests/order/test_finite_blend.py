import pytest

from support.helpers import firsts, take
from tokenfeed import Blend, ConfigError, Loader, StateError


@pytest.fixture
def sources(counting):
    return {"a": counting(6, 10), "b": counting(3, 20)}


def make(data, **options):
    return Loader(data, **dict(seq_len=1, batch_size=3) | options)


def test_an_epoch_has_each_row_once_evenly_mixed(sources):
    loader = make(Blend(sources))
    for epoch in range(2):
        assert (loader.epoch, len(loader)) == (epoch, 3)
        found = [sorted(firsts([batch])) for batch in loader]
        assert found == [[10, 11, 20], [12, 13, 21], [14, 15, 22]]


def test_its_last_batch_has_filler_or_is_dropped(sources):
    *_, last = make(Blend(sources), batch_size=4, fields="source_ids")
    assert last["source_ids"].tolist()[1:] == [-1, -1, -1]
    assert len(list(make(Blend(sources), batch_size=4, drop_last=True))) == 2


def test_with_repeat_the_epochs_run_together(sources):
    rows = firsts(take(make(Blend(sources), batch_size=2, repeat=True, shuffle=True), 9))
    assert sorted(rows[:9]) == sorted(rows[9:]) == [10, 11, 12, 13, 14, 15, 20, 21, 22]
    assert rows[:9] != rows[9:]


@pytest.mark.filterwarnings("ignore:.*is dropped")
def test_a_source_whose_documents_are_all_dropped_gives_no_row(corpus_of):
    long, short = corpus_of([11, 12, 13, 2]), corpus_of([21, 2], [22, 2])
    options = dict(seq_len=2, batch_size=1, packing="single", overflow="drop")
    loader = make(Blend({"long": long, "short": short}), **options)
    assert [(loader.epoch, firsts(loader)) for _ in range(2)] == [(0, [21, 22]), (1, [21, 22])]
    assert loader.audit()["long"]["dropped_tokens"] == 4
    with pytest.raises(ConfigError, match="drops every document"):
        make(Blend({"long": long}), **options)


def test_it_has_no_weights_to_set(sources):
    with pytest.raises(ConfigError, match=r"needs a blend with weights.*finite Blend of 'a', 'b'"):
        make(Blend(sources)).set_weights({"a": 1})


def test_it_resumes_only_as_it_was(sources):
    options = dict(repeat=True, shuffle="blocks")
    finite = make(Blend(sources), **options)
    for other in [
        make(Blend({"a": sources["a"]}), **options),
        make(Blend({name: (corpus, 1) for name, corpus in sources.items()}), **options),
        make(Blend(sources), seq_len=2, **options),
    ]:
        for saver, loader in [(finite, other), (other, finite)]:
            with pytest.raises(StateError, match="A finite blend resumes only as it was"):
                loader.load_state_dict(saver.state_dict())
