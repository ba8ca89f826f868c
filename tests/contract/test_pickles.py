"""Pickles and checkpoint folders that a release made keep loading.

The fixtures' corpora name their file as /proc/self/cwd/tokens.bin, so that they open from any
checkout. The expected values are what the first release gave.
"""

import copy
import inspect
import pickle
import pickletools
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from support.helpers import firsts, plain, run_python, take
from support.shards import FIXTURES
from tokenfeed import Blend, Corpus, Loader, MaskedLM

NEXT_BATCHES = [
    {
        "input_ids": [[65, 66, 3, 2, 2, 0, 0, 0], [1, 1, 1, 26, 2, 10, 11, 2]],
        "labels": [[-100, -100, 67, *[-100] * 5], [23, 24, 25, *[-100] * 5]],
    },
    {
        "input_ids": [[4, 42, 43, 44, 45, 2, 39, 2], [1, 14, 15, 1, 17, 1, 1, 1]],
        "labels": [[41, *[-100] * 3, 45, *[-100] * 3], [13, -100, -100, 16, 17, 18, 19, 20]],
    },
]


@pytest.fixture(autouse=True)
def _beside_the_tokens(monkeypatch):
    monkeypatch.chdir(FIXTURES / "pickles_v1")


@pytest.fixture(params=["pickles_v1", "pickles_v1/protocol_0", "pickles_v2"])
def stored(request):
    return lambda name: pickle.loads((FIXTURES / request.param / f"{name}.pickle").read_bytes())


def test_a_part_of_a_corpus(stored):
    corpus = stored("corpus")
    assert (type(corpus), corpus.num_tokens) == (Corpus, 37)
    assert corpus.document(0).tolist() == [47, 48, 2]


def test_a_blend_and_a_transform(stored):
    options = dict(seq_len=8, batch_size=2, fields="input_ids", transform=stored("masked_lm"))
    assert repr(blend := stored("blend")) == "<Blend of 'a': 0.75, 'b': 0.25>"
    assert plain(next(Loader(blend, **options))) == {
        "input_ids": [[1, 11, 2, 13, 1, 1, 1, 17], [1, 1, 7, 2, 2, 23, 24, 25]]
    }


def test_an_endless_loader_after_a_change_of_batch_size(stored):
    loader = stored("loader")
    assert (loader.step, loader.batch_size) == (2, 2)
    assert [plain(batch) for batch in take(loader, 2)] == NEXT_BATCHES
    assert next(loader)["input_ids"].dtype == torch.int32


def test_a_finite_loader_in_the_middle_of_a_loop(stored):
    loader = stored("finite_loader")
    rest = [batch["input_ids"][:, 0].tolist() for batch in iter(loader.__next__, None)]
    assert (rest, loader.epoch) == ([[66, 26], [2, 42], [74, 10], [34, 50]], 2)


def test_an_old_blend_takes_new_weights(stored):
    loader = Loader(stored("blend"), seq_len=8, batch_size=8, fields="source_ids")
    loader.set_weights({"b": 0})
    assert next(loader)["source_ids"].tolist() == [0] * 8


@pytest.mark.skipif(np.__version__ < "1.26.1", reason="it can't read the pickles of NumPy 2")
def test_exclusions_a_finite_blend_and_changed_weights():
    def stored(name):
        return pickle.loads((FIXTURES / "pickles_v2" / f"{name}.pickle").read_bytes())

    loader = Loader(stored("finite_blend"), seq_len=8, batch_size=1)
    assert firsts(loader) == [0, 10, 18, 55, 63, 26, 71, 34, 42, 79]
    assert firsts(take(stored("reweighted_loader"), 1)) == [47, 55]


@pytest.mark.skipif(torch.__version__ < "2.5", reason="safe_globals came with torch 2.5")
def test_exclusions_need_no_class_of_numpys(tmp_path):
    corpus = pickle.loads((FIXTURES / "pickles_v2" / "corpus_without.pickle").read_bytes())
    torch.save(corpus, tmp_path / "a.pt")
    with torch.serialization.safe_globals([Corpus]):
        saved = torch.load(tmp_path / "a.pt", weights_only=True)
    for each in (corpus, saved):
        batch = next(Loader(each, seq_len=5, batch_size=1))
        assert batch["input_ids"].tolist() == [[0, 0, 0, 13, 14]]


def test_a_corpus_of_urls(server, tmp_path, monkeypatch):
    shutil.copy("tokens.bin", tmp_path)
    monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
    corpus = pickle.loads((FIXTURES / "pickles_v2" / "corpus_of_urls.pickle").read_bytes())
    assert corpus.shards == [("hf://datasets/org/repo/tokens.bin", "raw", 74)]
    assert corpus.document(0).tolist() == [10, 11, 2]
    assert "commit" not in [request.kind for request in server.requests]


def test_context_parallel():
    stored = pickle.loads((FIXTURES / "pickles_v2" / "context_parallel.pickle").read_bytes())
    assert repr(stored) == "ContextParallel(rank=1, size=4, layout='zigzag_segments')"


def test_a_drop_ins_loader():
    loader = pickle.loads((FIXTURES / "pickles_v2" / "gigagpt_loader.pickle").read_bytes())
    assert next(iter(loader))[0].tolist() == [[42, 43, 44, 45], [26, 2, 28, 29]]


def test_results_and_the_drop_ins_datasets():
    def stored(name):
        return pickle.loads((FIXTURES / "pickles_v1" / f"{name}.pickle").read_bytes())

    [shard], [piece] = stored("shards"), stored("pieces")
    assert (shard.path.name, shard.format, shard.num_tokens) == ("tokens.bin", "raw", 74)
    assert (piece.path.name, piece.offset, piece.length) == ("tokens.bin", 8, 8)
    view = stored("dataloader")
    assert (len(view), next(iter(view))["input_ids"][:, 0].tolist()) == (5, [18, 82])
    assert stored("gigagpt")[1][0].tolist() == [14, 15, 16, 17]
    assert stored("higgsfield")[0]["completion"] == "Ho"


@pytest.mark.parametrize("name", ["corpus", "blend", "masked_lm"])
def test_an_old_pickle_loads_before_anything_is_imported_and_without_torch(name):
    code = """
        import pickle, sys
        print(type(pickle.load(open(sys.argv[1], "rb"))).__name__, "torch" in sys.modules)
    """
    expected = {"corpus": "Corpus", "blend": "Blend", "masked_lm": "MaskedLM"}[name]
    assert run_python(code, f"{name}.pickle").split() == [expected, "False"]


def test_new_pickles_name_only_public_classes(stored):
    # Protocol 2 writes each class as one "module name" argument.
    steps = pickletools.genops(pickle.dumps(stored("loader"), protocol=2))
    named = {argument for step, argument, _ in steps if step.name == "GLOBAL"}
    assert {name for name in named if name.startswith("tokenfeed")} == {
        f"tokenfeed {name}" for name in ("Blend", "Corpus", "Loader", "MaskedLM")
    }


def test_an_iterator_can_be_copied_before_its_loop_begins(stored):
    loop = iter(stored("finite_loader"))
    assert firsts(copy.deepcopy(loop)) == firsts(loop) == [18, 82, 66, 26, 2, 42, 74, 10, 34, 50]


def test_a_pickle_keeps_every_argument_of_a_loader(stored):
    arguments = stored("finite_loader").__getstate__()[0]
    assert arguments.keys() == inspect.signature(Loader).parameters.keys()


@pytest.mark.filterwarnings("ignore:.*in a single process")
def test_a_folder_of_torch_distributed_checkpoint():
    a, b = Corpus("tokens.bin", dtype="uint16", eos_id=2).split(1, 1)
    loader = Loader(
        Blend({"a": (a, 3), "b": (b, 1)}),
        seq_len=8,
        batch_size=2,
        packing="best_fit",
        shuffle=True,
        seed=7,
        fields=["input_ids", "labels"],
        transform=MaskedLM(1, (3, 9), [2], rate=0.5),
    )
    dcp.load({"loader": loader}, checkpoint_id=FIXTURES / "checkpoint_v1")
    assert [plain(batch) for batch in take(loader, 2)] == NEXT_BATCHES
