"""What release 0.2 stored under each default that has changed since, and the formats of 0.3.

For each case, `changed_defaults_v2` has a loader's pickle, and in `runs.json` its state and its
next batches. Release 0.2 made them after two batches, a change if the case has one, and one more.
The corpora name their files under /proc/self/cwd, so that they open from any checkout.
"""

import json
import pickle

import pytest
import torch

from support.helpers import documents, loaded, plain, rows, take
from support.shards import FIXTURES
from tokenfeed import Blend, Corpus, Loader, MaskedLM, TokenfeedError

FOLDER = FIXTURES / "changed_defaults_v2"
pytestmark = pytest.mark.filterwarnings("ignore:a row is full before", "ignore:.*comes twice")


def corpus(*names, **options):
    return Corpus([f"/proc/self/cwd/{name}" for name in names], **options)


def text(**options):
    return corpus("text.bin", **options or {"eos_id": 2})


def halves():
    return Blend(dict(zip("ab", zip(text().split(1, 1), (3, 1), strict=True), strict=True)))


def two_tokenizers(**options):
    return Blend({"a": (corpus("bytes"), 1), "b": (corpus("esm2"), 1)}, **options)


def masking(mask_id):
    return MaskedLM(mask_id, (3, 9), [], rate=0.9)


SPLIT, FIT, OUT = dict(overflow="split"), dict(packing="best_fit"), object()
NO_BOS, LABELS = dict(predict_bos=False), dict(fields=("input_ids", "labels"))
# The data, the arguments, and the changelog's step: other arguments, or OUT to leave one out.
CASES = {
    "chats_concat": (lambda: corpus("chats"), {}, SPLIT),
    "chats_dense": (lambda: corpus("chats"), dict(packing="dense", shuffle=True), SPLIT),
    "chats_best_fit": (lambda: corpus("chats"), FIT, SPLIT),
    "single": (text, dict(packing="single"), SPLIT),
    "concat_truncate": (text, dict(overflow="truncate"), dict(overflow=OUT)),
    "endless_drop_last": (text, dict(drop_last=True), dict(drop_last=OUT)),
    "idle_arguments": (
        text,
        dict(fields="labels", dtype=torch.int32, first_position=2, max_segments=9),
        dict(dtype=OUT, first_position=OUT, max_segments=OUT),
    ),
    "bos_only": (lambda: text(bos_id=2), FIT, NO_BOS),
    "bos_single": (lambda: text(bos_id=2), dict(packing="single", **LABELS), NO_BOS | SPLIT),
    "bos_is_eos": (
        lambda: corpus("both.bin", bos_id=2, eos_id=2),
        FIT,
        dict(data=lambda: corpus("both.bin", eos_id=2)),
    ),
    "two_tokenizers": (
        two_tokenizers,
        {},
        dict(data=lambda: two_tokenizers(check_tokenizers=False)),
    ),
    "two_tokenizers_in_a_corpus": (
        lambda: corpus("bytes", "esm2"),
        {},
        dict(data=lambda: corpus("bytes", "esm2", check_tokenizers=False)),
    ),
    "stray_mask": (
        lambda: corpus("text.bin", "stray_mask.bin"),
        {},
        dict(data=lambda: corpus("text.bin", "stray_mask.bin", label_masks=())),
    ),
    "cut_joins": (text, dict(packing="dense", isolate=False, fields="input_ids"), {}),
    "new_weights": (halves, {}, {}),
    # A state of release 0.2 restores neither of these, so its scripts set them again.
    "new_batch_size": (text, {}, dict(batch_size=3)),
    "new_transform": (text, dict(transform=masking(0), **LABELS), dict(transform=masking(1))),
}
# These load as they are, and give the same rows, though perhaps other targets or batches.
NOT_REFUSED = {"bos_only", "cut_joins", "new_weights", "new_batch_size", "new_transform"}


def loader_of(data, **options):
    options = dict(seq_len=8, batch_size=2, shuffle=True, repeat=True) | options
    return Loader(data(), **{name: value for name, value in options.items() if value is not OUT})


@pytest.fixture(autouse=True)
def _beside_the_files(monkeypatch):
    monkeypatch.chdir(FOLDER)


def next_batches(loader):
    return list(map(plain, take(loader, 4)))


@pytest.mark.parametrize("name", CASES)
def test_a_pickle_gives_the_batches_that_it_gave(name):
    expected = json.loads((FOLDER / "runs.json").read_text())[name]["batches"]
    loader = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    assert next_batches(pickle.loads(pickle.dumps(loader))) == next_batches(loader) == expected


@pytest.mark.parametrize("name", CASES)
def test_a_state_resumes_after_the_upgrade_step(name):
    data, arguments, step = CASES[name]
    saved = json.loads((FOLDER / "runs.json").read_text())[name]
    loader = loader_of(**dict(data=data) | arguments | step)
    loader.load_state_dict(saved["state"])
    assert next_batches(loader) == saved["batches"]
    if name not in NOT_REFUSED:
        with pytest.raises(TokenfeedError):
            loader_of(data, **arguments).load_state_dict(saved["state"])


def loader_of_version_3():
    """Its run changed its weights, batch size and transform after two steps, and took two more."""
    options = dict(packing="dense", balance=2, rank=1, world_size=2, transform=masking(0))
    return loader_of(halves, **options, **LABELS)


def test_a_state_and_a_pickle_of_version_3():
    saved = json.loads((FIXTURES / "state_v3.json").read_text())
    loader = loaded(loader_of_version_3(), saved["state"])
    for each in (loader, pickle.loads((FIXTURES / "pickles_v3" / "loader.pickle").read_bytes())):
        assert plain(each.batch_at(3)) == saved["last_batch"]
        assert next_batches(each) == saved["batches"]


def test_a_dataset_of_version_3_with_joins():
    """It has two chats, of one document and of two."""
    stored = Corpus(FIXTURES / "joins_v3")
    assert documents(stored) == [[97, 256], [98, 256, 99, 256], [98, 256, 99, 256, 100, 256]]
    assert [part.num_documents for part in stored.split(1, 1)] == [1, 2]


def test_a_dataset_of_version_3_with_columns():
    """Each document has a shard, and the score of the first is a whole number."""
    stored = Corpus(FIXTURES / "columns_v3")
    assert documents(stored) == [[97, 255], [98, 255], [99, 255]]
    assert {name: stored.column(name).tolist() for name in ("good", "name", "score")} == {
        "good": [True, None, False],
        "name": ["007", "22", None],
        "score": pytest.approx([3.0, 3.5, float("nan")], nan_ok=True),
    }


def test_a_dataset_of_version_3():
    stored = Corpus(FIXTURES / "datasets_v3")
    assert documents(stored) == [[1, 5, 6], [1, 7]]
    assert rows(stored, "targets", seq_len=5, packing="greedy") == [[5, 6, 1, 7, 1]]
