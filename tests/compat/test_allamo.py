import os
import pickle
from types import SimpleNamespace

import joblib
import numpy as np
import pytest
import torch

from support import shards
from support.helpers import plain, rows_of
from tokenfeed import ConfigError, ShardError
from tokenfeed.compat.allamo import AllamoDataLoader


@pytest.fixture
def loader_of(tmp_path):
    def make(files, rank=None, world_size=None, **fields):
        for name, content in files.items():
            save = {".pt": torch.save, ".alm": joblib.dump}.get(os.path.splitext(name)[1])
            save(content, tmp_path / name) if save else shards.raw(tmp_path / name, content)
        defaults = dict(data_dir=tmp_path.parent, dataset=tmp_path.name, block_size=3, batch_size=1)
        return AllamoDataLoader(
            SimpleNamespace(**defaults | fields, device="cpu"), rank, world_size
        )

    return make


def firsts(loader, count, *arguments):
    return [row[0] for row in rows_of(loader.get_batch(*arguments) for _ in range(count))]


def arrays(**columns):
    return {
        key: np.array(value, "f2" if "weights" in key else "i2") for key, value in columns.items()
    }


def used(batch):
    return {key: value for key, value in plain(batch).items() if value is not None}


@pytest.mark.parametrize("files", [{"train.bin": range(10)}, {"train.pt": torch.arange(10)}])
def test_the_reference_windows(loader_of, files):
    for rank, windows in enumerate([[[0, 1, 2, 3], [8, 9, 0, 1]], [[4, 5, 6, 7], [2, 3, 4, 5]]]):
        batch = loader_of(files, rank, 2, batch_size=2).get_batch()
        assert plain(batch) == {
            "input_ids": [window[:-1] for window in windows],
            "target_ids": [window[1:] for window in windows],
            **dict.fromkeys(("target_weights", "attn_mask", "input_pos")),
        }
        assert batch["input_ids"].dtype == batch["target_ids"].dtype == torch.int64


@pytest.mark.parametrize("count", [5, 6, 7])
def test_the_last_window_runs_on_into_the_start(loader_of, count):
    batch = used(loader_of({"train.bin": range(count)}, batch_size=2).get_batch())
    assert batch["target_ids"][1] == [i % count for i in (5, 6, 7)]


def test_large_ids_stay_positive(loader_of):
    assert firsts(loader := loader_of({"train.bin": [1, 40000, 50256, 2]}), 1) == [1]
    assert used(loader.get_batch())["input_ids"] == [[1, 40000, 50256]]


@pytest.mark.parametrize("buffer", [False, True])
def test_the_order_does_not_depend_on_timing(loader_of, buffer):
    loader = loader_of({"train.bin": range(12)}, dataset_buffer=buffer)
    assert (firsts(loader, 6), loader.epoch, loader.dataset_offset) == ([0, 4, 8, 0, 4, 8], 1, 3)


TWO = {"train.10.bin": range(12), "train.9.alm": [np.arange(i, i + 4) for i in (100, 104)]}


def test_batches_run_across_files_and_epochs(loader_of):
    loader = loader_of(TWO, batch_size=2)
    loader.load_datasets()
    states = [
        (firsts(loader, 1), loader.get_num_loaded_files(), loader.dataset_offset, loader.epoch)
        for _ in range(4)
    ]
    assert states == [
        ([0, 4], 1, 2, 0),
        ([8, 100], 2, 1, 0),
        ([104, 0], 1, 1, 1),
        ([4, 8], 1, 3, 1),
    ]
    assert (loader.get_splits(), loader.val_dataset) == (["train"], None)


@pytest.mark.parametrize("steps", range(1, 7))
def test_resuming_as_the_trainer_does(loader_of, steps):
    first, second = loader_of(TWO, batch_size=2), loader_of(TWO, batch_size=2)
    firsts(first, steps)
    second.train_dataset.processed_files = first.train_dataset.processed_files[:-1]
    second.dataset_offset, second.epoch = first.dataset_offset, first.epoch
    second.load_datasets()
    assert (firsts(second, 5), second.epoch) == (firsts(first, 5), first.epoch)


def test_the_start_and_the_count_of_processed_files_apply_to_training_only(loader_of):
    files = {**TWO, "val.bin": range(50, 54)}
    loader = loader_of(files, dataset_train_processed_files_count=1, dataset_seq_train_start=1)
    assert (firsts(loader, 2), firsts(loader, 1, "val"), loader.splits) == (
        [104, 0],
        [50],
        ["train", "val"],
    )


def test_listed_files_are_sorted(loader_of, tmp_path):
    listed = f"{tmp_path}/b.bin,{tmp_path}/a.bin"
    assert firsts(
        loader_of({"a.bin": range(4), "b.bin": range(7, 11)}, dataset_train_files=listed), 2
    ) == [0, 7]


@pytest.mark.parametrize(
    ("arguments", "fields"),
    [(("val",), {}), (("train", True), {}), ((), {"dataset_seq_train": False})],
)
def test_random_samples_come_from_torchs_global_generator(loader_of, arguments, fields):
    loader = loader_of({"train.bin": range(400)}, batch_size=5, **fields)
    torch.manual_seed(3)
    expected = (4 * torch.cat([torch.randint(100, (5,)) for _ in range(3)])).tolist()
    torch.manual_seed(3)
    assert (firsts(loader, 3, *arguments), loader.dataset_offset) == (expected, 0)


def test_random_samples_reach_every_file(loader_of):
    files = TWO | {name.replace("train", "val"): content for name, content in TWO.items()}
    loader = loader_of(files, batch_size=2, dataset_seq_train=False)
    torch.manual_seed(0)
    assert set(firsts(loader, 40, "val")) == set(firsts(loader, 40)) == {0, 4, 8, 100, 104}


def test_the_reference_ramp(loader_of):
    loader = loader_of({"train.bin": range(400)}, batch_size=64, batch_size_schedule=True)
    sizes = list(map(loader.update_batch_size, range(1300)))
    assert (sizes[0], sizes.index(4), sizes.index(64), sizes[-1]) == (3, 20, 1220, 64)


@pytest.mark.parametrize(("max_iter", "reached"), [(110, 22), (10, 2), (150, 6)])
def test_the_ramp_always_climbs_and_applies_at_once(loader_of, max_iter, reached):
    ramp = dict(batch_size_schedule=True, batch_size_initial=1, batch_size_max_iter=max_iter)
    loader = loader_of({"train.bin": range(400)}, batch_size=4, dataset_buffer=True, **ramp)
    assert (firsts(loader, 1), loader.update_batch_size(0), firsts(loader, 1)) == ([0], 2, [4, 8])
    assert next(i for i in range(1, 99) if loader.update_batch_size(i) == 4) == reached


@pytest.mark.parametrize(
    ("sample", "fields", "expected"),
    [
        (torch.tensor([5, 6]), {"pad_token_id": 0}, ([5, 6, 0], [6, -100, -100], [1, 0, 0])),
        (torch.arange(5, 11), {}, ([5, 6, 7], [6, 7, 8])),
        ({"input_ids": torch.tensor([5, 6])}, {"pad_token_id": 0}, ([5, 6, 0], [6, -100, -100])),
        ({"input_ids": torch.tensor([5, 6, 7])}, {}, ([5, 6, 7], [6, 7, -100])),
        (
            {"input_ids": torch.arange(5, 11)},
            {"weighted_loss": True},
            ([5, 6, 7], [6, 7, 8], [1, 1, 1]),
        ),
        (
            {
                "input_ids": torch.tensor([5]),
                "target_ids": torch.tensor([9]),
                "target_weights": torch.tensor([0.5]),
            },
            {"pad_token_id": 4, "weighted_loss": True, "ignore_index": -1},
            ([5, 4, 4], [9, -1, -1], [0.5, 0, 0]),
        ),
    ],
)
def test_samples_of_pt_files(loader_of, sample, fields, expected):
    batch = used(loader_of({"train.pt": [sample]}, training_type="sft", **fields).get_batch())
    assert tuple(rows[0] for rows in batch.values()) == expected


def test_the_reference_mask_and_a_sample_without_one(loader_of):
    packed = arrays(input_ids=[5, 6, 7], target_ids=[6, -100, 8], target_weights=[0.5, 0, 2])
    samples = [arrays(input_ids=[8, 9], target_ids=[-100, 2]), packed | {"seq_lens": [2, 1]}]
    fields = dict(training_type="sft", block_size=5, pad_token_id=0, weighted_loss=True)
    batch = loader_of({"train.alm": samples}, batch_size=2, **fields).get_batch()
    masks = [
        ["".join(str(int(bit)) for bit in row) for row in mask] for mask in batch.pop("attn_mask")
    ]
    assert masks == [["10000", "11000", "00100", "00010", "00001"]] * 2
    assert plain(batch) == {
        "input_ids": [[8, 9, 0, 0, 0], [5, 6, 7, 0, 0]],
        "target_ids": [[-100, 2, -100, -100, -100], [6, -100, 8, -100, -100]],
        "target_weights": [[0, 1, 0, 0, 0], [0.5, 0, 2, 0, 0]],
        "input_pos": [[0, 1, 2, 3, 4], [0, 1, 0, 1, 2]],
    }
    assert loader_of({}, **fields).get_batch()["attn_mask"] is None


def test_lists_are_lengthened_for_the_ranks_and_rows_keep_their_width(loader_of):
    samples = [arrays(input_ids=[i] * n, target_ids=[i] * n) for i, n in enumerate([2, 5, 2])]
    loader = loader_of({"train.alm": samples}, 1, 2, training_type="sft")
    assert rows_of(loader.get_batch() for _ in range(2)) == [[1] * 5, [0] * 2]


@pytest.mark.parametrize(
    "logps", [{}, {"reference_chosen_logps": -1.5, "reference_rejected_logps": np.float32(-2)}]
)
def test_dpo(loader_of, logps):
    pair = arrays(
        chosen_input_ids=[5],
        chosen_target_ids=[6],
        rejected_input_ids=[5, 7],
        rejected_target_ids=[7, 8],
    )
    batch = loader_of(
        {"train.alm": [pair | logps]}, training_type="dpo", pad_token_id=0, batch_size=2
    ).get_batch()
    assert plain(batch) == {
        "chosen_input_ids": [[5, 0, 0]] * 2,
        "chosen_target_ids": [[6, -100, -100]] * 2,
        "rejected_input_ids": [[5, 7, 0]] * 2,
        "rejected_target_ids": [[7, 8, -100]] * 2,
        "reference_chosen_logps": [-1.5] * 2 if logps else None,
        "reference_rejected_logps": [-2] * 2 if logps else None,
    }


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize("dump", [joblib.dump, pickle.dump])
def test_arrays_of_any_pickle(loader_of, tmp_path, dump, protocol):
    repeated = np.array([5, 6, 7, 70000], ">i4")
    with (tmp_path / "train.alm").open("wb") as file:
        dump([repeated, {"input_ids": np.arange(8)[::2]}, repeated], file, protocol=protocol)
    assert rows_of([loader_of({}, batch_size=3).get_batch()], "target_ids") == [
        [6, 7, 70000],
        [2, 4, 6],
        [6, 7, 70000],
    ]


def test_an_alm_file_cannot_run_code(loader_of, tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for content in (
        [Maker()],
        [np.array([Maker()], object)],
        [np.zeros(1, "i4,O")],
        [torch.ones(4)],
    ):
        with pytest.raises(ShardError, match=r"train\.alm: the file would build"):
            loader_of({"train.alm": content}).load_datasets()
    assert not (tmp_path / "made").exists()


def test_an_alm_file_cut_anywhere_is_refused(loader_of, tmp_path):
    loader = loader_of({"train.alm": [np.arange(4)]})
    for size in reversed(range(os.path.getsize(tmp_path / "train.alm"))):
        os.truncate(tmp_path / "train.alm", size)
        with pytest.raises(ShardError, match=r"train\.alm"):
            loader.load_datasets()


@pytest.mark.filterwarnings("ignore:.*it is skipped")
@pytest.mark.parametrize(
    ("files", "fields", "error", "cause"),
    [
        ({}, {}, ConfigError, "no training file"),
        ({"train.bin": range(3)}, {}, ShardError, "no file of this split has a sample"),
        ({"train.bin": range(9)}, {"training_type": "sft"}, ConfigError, r"\.pt or \.alm"),
        ({"train.alm": [np.arange(3)]}, {}, ShardError, "sample 0 .*block_size"),
        ({"train.alm": [{"x": 1}]}, {"training_type": "dpo"}, ShardError, "no 'chosen_input_ids'"),
        ({"train.pt": {"x": 1}}, {}, ShardError, "holds a dict"),
    ],
)
def test_bad_data(loader_of, files, fields, error, cause):
    with pytest.raises(error, match=cause):
        loader_of(files, **fields).get_batch()


def test_a_short_file_is_skipped_with_a_warning(loader_of):
    with pytest.warns(UserWarning, match=r"train\.0\.bin: it is skipped"):
        assert firsts(loader_of({"train.0.bin": range(3), "train.1.bin": range(5, 9)}), 1) == [5]


def test_pt_files_may_hold_arrays_and_alm_files_may_be_compressed(loader_of, tmp_path):
    joblib.dump([np.arange(5, 9)], tmp_path / "train.1.alm", compress=3)
    loader = loader_of({"train.0.pt": [arrays(input_ids=[1, 2, 3], target_ids=[2, 3, 4])]})
    assert firsts(loader, 2) == [1, 5]


def test_a_bad_sample_stops_every_rank(loader_of):
    with pytest.raises(ShardError, match="sample 1"):
        loader_of({"train.alm": [np.arange(4), np.arange(3)]}, 0, 2).load_datasets()
