"""`trim`. Its batches are the model's, with rows as wide as the global batch needs."""

import itertools
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import model
from support.cases import ALL_FIELDS, cases, clusters, fewer_cases, masked_lm, storages
from support.helpers import plain, rows, rows_of, take, written
from tokenfeed import Loader, StateError

pytestmark = pytest.mark.filterwarnings("ignore:.*is (dropped|truncated|cropped)")
SINGLE = dict(seq_len=10, batch_size=2, packing="single")


@given(cases(blends=True), storages(), clusters, st.integers(1, 5), st.none() | st.integers(1, 3))
def test_the_batches_are_the_models_also_after_a_resume(case, storage, cluster, trim, balance):
    case.order |= dict(packing="single", random_offset=False)
    case.isolate |= bool(balance)
    size, seq_len = cluster.global_batch, case.order["seq_len"]
    due = list(itertools.islice(case.endless_rows(), 6 * size))
    if not case.is_blend:
        due = due[: len(case.epoch_rows("data", 0))]
    steps = [due[i : i + size] for i in range(0, len(due), size)]
    if balance:
        updates = (steps[i : i + balance] for i in range(0, len(steps), balance))
        dealt = (
            model.balanced(u, cluster.world_size, lambda r: model.size(*r[2])) for u in updates
        )
        steps = [list(itertools.chain(*step)) for update in dealt for step in update]
    expected, multiple = [], math.lcm(trim, case.layout["multiple"])
    for step in steps:
        longest = max(model.size(*pieces) for *_, pieces in step)
        layout = case.layout | dict(seq_len=min(longest + -longest % multiple, seq_len))
        sizes = cluster.batch_size, cluster.world_size
        expected.append(model.global_batch(step, *sizes, pad_id=0, **layout))

    with storage.open(case) as data:
        loaders = cluster.loaders(case, data, fields=ALL_FIELDS, trim=trim, balance=balance)
        for step, wanted in enumerate(expected):
            found = [plain(next(loader)) for loader in loaders]
            # The last lap of a balanced step decides which ranks have one row more.
            if not balance or len(steps[step]) == size:
                assert found == wanted
            assert sorted(row for batch in found for row in batch["input_ids"]) == sorted(
                row for batch in wanted for row in batch["input_ids"]
            )
            if step == 1:
                state = loaders[0].state_dict()
                loaders = cluster.loaders(case, data, fields=ALL_FIELDS, trim=trim, balance=balance)
                for loader in loaders:
                    loader.load_state_dict(state)


@fewer_cases
@given(cases(), storages(), st.integers(1, 5))
def test_masks_and_crops_are_those_of_untrimmed_batches(case, storage, trim):
    case.order |= dict(packing="single", overflow="crop", random_offset=False)
    options = dict(batch_size=3, transform=masked_lm(0.5))
    options["fields"] = ("input_ids", "labels", "attention_mask", "document_numbers")
    with storage.open(case) as corpus:
        loaders = case.loader(corpus, trim=trim, **options), case.loader(corpus, **options)
        for narrow, wide in zip(*loaders, strict=True):
            width = narrow["labels"].shape[1]
            assert not wide["attention_mask"][:, width:].any()
            assert plain(narrow) == {key: value[:, :width].tolist() for key, value in wide.items()}


@pytest.fixture
def corpus(tmp_path):
    return written(tmp_path / "a", *([n] * n for n in (1, 3, 9, 2, 5)))


@pytest.mark.parametrize("pinned", [False, True])
def test_shapes_and_stats(corpus, pinned, lent):
    loader = Loader(corpus, trim=4, fields=ALL_FIELDS, pin_memory=pinned, **SINGLE)
    batches = list(pickle.loads(pickle.dumps(loader)))
    assert list(map(plain, loader)) == list(map(plain, batches))
    assert [batch["input_ids"].shape for batch in batches] == [(2, 4), (2, 10), (2, 8)]
    assert rows_of(batches[:1]) == [[1, 0, 0, 0], [3, 3, 3, 0]]
    assert batches[2]["cu_seqlens"].tolist() == [0, 5, 8, 16]
    assert all(v.is_contiguous() for batch in batches for v in batch.values() if torch.is_tensor(v))
    assert (loader.stats()["tokens"], loader.stats()["padding"]) == (20, 24)


def test_both_sides_of_a_pair_have_one_shape(tmp_path):
    pairs = written(tmp_path, ([1, 2], [1, 3, 4], 1), ([5, 6], [5, 7], 1), ([8] * 5, [8, 9], 1))
    loader = Loader(pairs, trim=1, fields="input_ids", balance=3, **SINGLE | dict(batch_size=1))
    assert [list(plain(batch).values()) for batch in loader] == [
        [[[8] * 5], [[8, 9, 0, 0, 0]]],
        [[[1, 2, 0]], [[1, 3, 4]]],
        [[[5, 6]], [[5, 7]]],
    ]


def test_trim_may_change_at_a_resume_unless_an_update_is_under_way(corpus):
    for saved_trim, trim in (None, 1), (1, None):
        saved, other = (Loader(corpus, trim=n, balance=2, **SINGLE) for n in (saved_trim, trim))
        next(saved)
        with pytest.raises(StateError, match=r"within an update.* trim"):
            other.load_state_dict(saved.state_dict())
        next(saved)
        other.load_state_dict(saved.state_dict())
        assert rows_of(take(other, 1))[0][:5] == [5] * 5
    assert rows(corpus, trim=99, **SINGLE) == rows(corpus, **SINGLE)
