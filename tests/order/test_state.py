import json
import pickle

import pytest
import torch.distributed.checkpoint as dcp

from support import shards
from support.helpers import cli, firsts, plain, run_python, take
from tokenfeed import Blend, Corpus, Loader, MaskedLM, StateError
from tokenfeed._position.seal import seal, unseal

DOCUMENTS = shards.counting_documents([3, 9, 1, 5, 4, 7] * 5)
TOKENS = [token for document in DOCUMENTS for token in document]
ORDER = dict(seq_len=8, packing="best_fit", overflow="split", shuffle=True, seed=3, repeat=False)


def make(data, **options):
    return Loader(data, **{"batch_size": 2, "predict_bos": False, **ORDER, **options})


@pytest.fixture
def corpus(corpus_of):
    return corpus_of(*DOCUMENTS)


@pytest.fixture
def state(corpus):
    loader = make(corpus)
    take(loader, 3)
    return loader.state_dict()


def test_a_state_is_small_and_json_safe(state):
    assert json.loads(json.dumps(state)) == state
    assert len(json.dumps(state)) < 600


def test_a_new_process_continues_the_stream(corpus, tmp_path):
    one, two = corpus.split(1, 1)
    options = dict(ORDER, batch_size=3, fields=["input_ids", "labels"])
    options.update(data=Blend({"a": (one, 2), "b": (two, 1)}), transform=MaskedLM(1, (3, 9), [2]))
    loader = Loader(**options)
    take(loader, 17)
    (tmp_path / "run").write_bytes(pickle.dumps((options, loader.state_dict())))
    printed = run_python(
        """
        import pickle, sys, tokenfeed
        options, state = pickle.load(open(sys.argv[1], "rb"))
        loader = tokenfeed.Loader(**options)
        loader.load_state_dict(state)
        print([{k: v.tolist() for k, v in next(loader).items()} for _ in range(20)])
        """,
        tmp_path / "run",
    )
    assert printed.strip() == str([plain(batch) for batch in take(loader, 20)])


def test_moved_recut_and_widened_files_still_resume(corpus, state, tmp_path):
    paths = [
        shards.raw(tmp_path / "x.bin", TOKENS[:50], "int32"),
        shards.raw(tmp_path / "y.bin", TOKENS[50:], "int32"),
    ]
    loader = make(Corpus(paths, dtype="int32", eos_id=2, io="pread"))
    loader.load_state_dict(state)
    assert firsts(loader) == firsts(make(corpus))[6:]


@pytest.mark.parametrize(
    ("name", "value"),
    dict(seq_len=9, packing="greedy", overflow="drop", shuffle=False, seed=4, repeat=True).items(),
)
def test_a_changed_setting_is_named(corpus, state, name, value):
    with pytest.raises(StateError, match=f"{name} was {ORDER[name]!r} and is now {value!r}"):
        make(corpus, **{name: value}).load_state_dict(state)


def test_changed_data_is_named(corpus_of, state):
    for other, difference in [
        (corpus_of(*DOCUMENTS[1:]), "token count was 145 and is now 142"),
        (corpus_of(*reversed(DOCUMENTS)), "hash of sampled tokens"),
        (corpus_of(*DOCUMENTS, bos_id=2), "boundary rule was eos_id=2 and is now bos_id=2"),
        (corpus_of(*DOCUMENTS * 2).split(1, 1)[1], r"range in its files was \[0, 145\]"),
    ]:
        with pytest.raises(StateError, match=difference):
            make(other).load_state_dict(state)


def test_changed_stored_boundaries_are_noticed(tmp_path):
    state = make(Corpus(shards.megatron(tmp_path / "a", [[1, 2], [3]]))).state_dict()
    with pytest.raises(StateError, match="hash"):
        make(Corpus(shards.megatron(tmp_path / "b", [[1], [2, 3]]))).load_state_dict(state)


@pytest.mark.parametrize("format", ["megatron", "llmc"])
@pytest.mark.parametrize("delimiter", ["eos_id", "bos_id"])
def test_converted_shards_resume(tmp_path, delimiter, format):
    tokens = TOKENS * 900 if delimiter == "eos_id" else [2, *TOKENS * 900][:-1]
    old = Corpus(path := shards.llmc(tmp_path / "a.bin", tokens), **{delimiter: 2})
    options = ("--format", format, "--shard-tokens", 50_000, "--" + delimiter.replace("_", "-"), 2)
    cli("convert", path, "--out", tmp_path / "new", *options)
    new = Corpus(tmp_path / "new", **{delimiter: 2})
    assert len(new.shards) == 3
    for before, after in [(old, new), (old.split(1, 2)[1], new.split(1, 2)[1])]:
        take(saver := make(before), 3)
        (loader := make(after)).load_state_dict(saver.state_dict())
        assert [plain(b) for b in take(loader, 9)] == [plain(b) for b in take(saver, 9)]


def test_the_same_tokens_in_other_documents_do_not_resume(corpus_of, tmp_path):
    long = [[5] * 40_000 + [2], [6] * 40_000 + [2]]  # No hashed sample holds the edge between them.
    for documents, stored, eos_id in [
        (DOCUMENTS, [DOCUMENTS[0] + DOCUMENTS[1], *DOCUMENTS[2:]], 2),
        (DOCUMENTS, [DOCUMENTS[0][:1], DOCUMENTS[0][1:], *DOCUMENTS[1:]], 2),
        (long, long, 3),
    ]:
        scanned = corpus_of(*documents, eos_id=eos_id)
        indexed = Corpus(shards.megatron(tmp_path / "a", stored))
        for before, after in [(scanned, indexed), (indexed, scanned)]:
            with pytest.raises(StateError, match="boundary rule was"):
                make(after, packing="concat").load_state_dict(
                    make(before, packing="concat").state_dict()
                )


def test_a_bad_state_is_refused_and_the_loader_stays_put(corpus, state):
    loader = make(corpus)
    next(loader)
    damaged = [{k: v for k, v in state.items() if k != lost} for lost in state]
    damaged += [{**state, "rows": 7}, {**state, "step": object()}, None, [], {"model": 1}]
    position = json.loads(state["position"])
    for key, value in [("rows", 7), ("steps_behind", 1), ("sources", []), ("checksum", "0")]:
        assert position[key] != value
        damaged.append({**state, "position": json.dumps(position | {key: value})})
    for bad in damaged:
        with pytest.raises(StateError, match=r"damaged|not a loader's state"):
            loader.load_state_dict(bad)
    for key in ("version", "order_version"):
        with pytest.raises(StateError, match=f"has {key} 99.*Upgrade"):
            loader.load_state_dict({**state, key: 99})
    assert loader.step == 1


@pytest.mark.filterwarnings("ignore:.*in a single process")
def test_sources_may_come_and_go_under_torch_distributed_checkpoint(corpus, tmp_path):
    parts = dict(zip("abc", corpus.split(1, 1, 1), strict=True))
    saver = make(Blend({name: (parts[name], 1) for name in "ab"}))
    for names in ("abc", "a", "a", "cb"):
        take(saver, 3)
        dcp.save({"loader": saver}, checkpoint_id=(folder := tmp_path / str(saver.step)))
        direct, loaded = (make(Blend({name: (parts[name], 1) for name in names})) for _ in range(2))
        direct.load_state_dict(saver.state_dict())
        dcp.load({"loader": loaded}, checkpoint_id=folder)
        assert loaded.state_dict() == direct.state_dict()
        saver = loaded


@pytest.mark.parametrize(
    "damage",
    [
        {"rows": 0},
        {"anchor_rows": 0},
        {"origin_rows": 9},
        {"origin_rows": None},
        {"legs": [[3, 6]]},
        {"step": 1},
    ],
    ids=str,
)
def test_a_sealed_state_whose_steps_and_rows_do_not_add_up(corpus, damage):
    loader = make(Blend({"a": (corpus, 1), "b": (corpus, 1)}), packing="dense")
    take(loader, 3)
    loader.set_weights({"a": 3})
    next(loader)
    loader.set_batch_size(3)
    next(loader)
    content = {k: v for k, v in (unseal(loader.state_dict()) | damage).items() if v is not None}
    with pytest.raises(StateError, match="damaged"):
        loader.load_state_dict(seal(content))


def test_a_sealed_state_whose_steps_have_no_rows_is_called_damaged(corpus):
    loader = make(corpus, packing="greedy", balance=2)
    next(loader)
    content = unseal(loader.state_dict()) | {"global_batch": 0}
    with pytest.raises(StateError, match="damaged"):
        loader.load_state_dict(seal(content))
    assert loader.step == 1
