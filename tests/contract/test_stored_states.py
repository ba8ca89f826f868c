"""States and pickles that release 0.3 wrote, with each thing that it was the first to record.

The expected batches are those of the run that was saved, as it went on without a stop.
"""

import json
import pickle

import pytest

from support.helpers import documents, loaded, plain, rows, take
from support.shards import FIXTURES
from tokenfeed import Blend, Corpus, Loader, MaskedLM

FOLDER = FIXTURES / "states_v3"


@pytest.fixture(autouse=True)
def _beside_the_tokens(monkeypatch):
    monkeypatch.chdir(FOLDER)


def text(**options):
    return Corpus("/proc/self/cwd/tokens.bin", eos_id=2, **options)


def halves():
    a, b = text().split(1, 1)
    return Blend({"a": (a, 3), "b": (b, 2)})


# For each run: a key that only such a state has, the data, and the loader's arguments.
RUNS = {
    "reweighted twice": ("credit", halves, {}),
    "offset in blocks": ("random_offset", text, dict(shuffle="blocks", random_offset=True)),
    "trimmed, within an update": (
        "update",
        text,
        dict(packing="single", seq_len=12, trim=2, balance=3, rank=1, world_size=2),
    ),
    "balanced, after other ranks": (
        "legs",
        text,
        dict(packing="dense", balance=2, rank=0, world_size=3),
    ),
    "over 64 transforms": (
        "maskings",
        text,
        dict(fields=("input_ids", "labels"), transform=MaskedLM(1, (3, 9), [2], rate=0.5)),
    ),
    "one id for BOS and EOS": ("bos_id=eos_id", lambda: text(bos_id=2), dict(packing="greedy")),
    "after another seq_len": ("skipped_tokens", text, dict(shuffle="blocks", seq_len=8)),
}


def loader_of(name, **changes):
    _, data, options = RUNS[name]
    usual = dict(seq_len=4, batch_size=2, shuffle=True, repeat=True, fields="input_ids")
    return Loader(data(), **usual | options | changes)


def stored(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", RUNS)
def test_a_state_and_a_pickle_resume(name):
    saved = json.loads((FOLDER / "runs.json").read_text())[name]
    assert RUNS[name][0] in saved["state"]["position"]
    for loader in (loaded(loader_of(name), saved["state"]), stored("loaders")[name]):
        assert {source: n["rows"] for source, n in loader.progress().items()} == saved["rows"]
        assert plain(loader.batch_at(loader.step - 1)) == saved["last_batch"]
        assert list(map(plain, take(loader, 4))) == saved["batches"]


def test_the_other_pickles():
    blend, unmasked, masking, context_parallel = stored("others")
    assert repr(blend) == "<Blend of 'a': 0.6, 'b': 0.4>"
    assert rows(Blend({"all": unmasked}), "targets", seq_len=4)[0] == [11, 12, 2, 14]
    assert documents(unmasked)[:2] == [[10, 11, 12, 2], [14, 2]]
    assert vars(masking) == vars(RUNS["over 64 transforms"][2]["transform"])
    assert repr(context_parallel) == "ContextParallel(rank=1, size=2, layout='contiguous')"
