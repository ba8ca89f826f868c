"""overflow="crop" gives one window of a long document, at a new place in each epoch."""

import collections
import json

import pytest

from support import model
from support.helpers import cli, geometry, loaded, plain, rows_of, take, written
from support.shards import FIXTURES, counting_documents
from tokenfeed import Corpus, Loader, MaskedLM, StateError

BOS, EOS, NO = 1, 2, -100
LONG = [BOS, *range(10, 18), EOS]


def loader_of(corpus, **options):
    usual = dict(seq_len=5, batch_size=1, packing="single", overflow="crop", repeat=True)
    return Loader(corpus, predict_bos=False, **usual | options)


def opened(folder, *documents, **options):
    written(folder, *documents)
    return Corpus(folder, **options)


def test_the_ends_are_kept_and_no_target_crosses_a_join(tmp_path):
    corpus = opened(tmp_path, LONG, bos_id=BOS, eos_id=EOS)
    loader = loader_of(corpus, fields=("input_ids", "targets", "labels", "position_ids"))
    found = {str(batch["input_ids"][0]): batch for batch in map(plain, take(loader, 100))}
    assert len(found) == 6
    for ids, targets, labels in [
        ([1, 10, 11, 12, 2], [10, 11, 12, NO, NO], [NO, 10, 11, 12, NO]),
        ([1, 12, 13, 14, 2], [NO, 13, 14, NO, NO], [NO, NO, 13, 14, NO]),
        ([1, 15, 16, 17, 2], [NO, 16, 17, 2, NO], [NO, NO, 16, 17, 2]),
    ]:
        assert found[str(ids)] == dict(
            input_ids=[ids], targets=[targets], labels=[labels], position_ids=[[0, 1, 2, 3, 4]]
        )


@pytest.mark.parametrize("ends", [{}, {"bos_id": BOS}, {"eos_id": EOS}, {"eos_id": 9, "bos_id": 8}])
def test_an_end_is_kept_only_if_it_has_the_known_id(tmp_path, ends):
    first, last = (int(ends.get(name) == id) for name, id in [("bos_id", BOS), ("eos_id", EOS)])
    expected = {
        (*LONG[:first], *LONG[at + first : at + 5 - last], *LONG[10 - last :]) for at in range(6)
    }
    found = rows_of(take(loader_of(opened(tmp_path, LONG, **ends)), 100))
    assert set(map(tuple, found)) == expected


def test_prepare_records_the_ends_of_proteins(tmp_path):
    (tmp_path / "in.fasta").write_text(">a\nMKTAYIAKQRQISFVK\n")
    cli("prepare", tmp_path / "in.fasta", "--out", tmp_path / "out", "--tokenizer", "esm2")
    masking = MaskedLM(32, (4, 24), (0, 1, 2), rate=0.5)
    loader = loader_of(Corpus(tmp_path / "out"), transform=masking, fields="input_ids")
    assert {(row[0], row[-1]) for row in rows_of(take(loader, 20))} == {(0, 2)}


def test_places_are_uniform_and_independent_from_epoch_to_epoch_and_among_documents(tmp_path):
    corpus = written(tmp_path, range(14), range(100, 114))
    found = [row[0] % 100 for row in rows_of(take(loader_of(corpus, batch_size=100), 200))]
    for others in (found[1:], found[2:]):
        counts = collections.Counter(zip(found[::2], others[::2], strict=False))
        # The chi-squared statistic of 100 equally likely cases is above 149 once in 1,000 times.
        assert len(counts) == 100
        assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 149


@pytest.mark.parametrize("packing", ["single", "greedy", "best_fit"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_rows_are_those_of_truncate_moved_by_the_key(corpus_of, packing, shuffle):
    documents = counting_documents([1 + model.below(3, i, 14) for i in range(80)])
    data = model.Data.of(documents)
    order = dict(seq_len=6, packing=packing, shuffle=shuffle, seed=11)
    expected = []
    for epoch in range(3):
        for pieces in model.epoch_rows(data, epoch, overflow="truncate", geometry=(8, 90), **order):
            row = [id for start, stop in pieces for id in data.tokens[start:stop]]
            start = pieces[0][0]
            if (spare := dict(data.documents)[start] - start - 6) > 0:
                at = start + model.below(
                    model.derive(0, 11, "data", "crops", epoch), start, spare + 1
                )
                row = [*data.tokens[at : at + 5], EOS]
            expected.append(row + [0] * (6 - len(row)))
    with geometry(8, 90):
        loader, resumed = (loader_of(corpus_of(*documents), **order) for _ in "12")
    start = take(loader, 70)
    resumed.load_state_dict(loader.state_dict())
    assert rows_of([*start, *take(resumed, len(expected) - 70)]) == expected
    lost = sum(max(len(document) - 6, 0) for document in documents)
    assert loader.audit()["data"]["truncated_tokens"] == lost


def test_explain_names_the_pieces_of_a_crop(tmp_path):
    loader = loader_of(opened(tmp_path, LONG, bos_id=BOS, eos_id=EOS))
    for step, [row] in enumerate(batch["input_ids"].tolist() for batch in take(loader, 10)):
        [pieces] = loader.explain(step)
        assert [id for _, at, length in pieces for id in LONG[at : at + length]] == row


@pytest.mark.filterwarnings("ignore:.*every rank downloads")
def test_counts_and_weights_follow_the_crop_on_disk_and_from_a_url(tmp_path, server):
    written(tmp_path / "a", *[(LONG, [id / 4 for id in LONG])] * 30, shard_tokens=50)
    options = dict(fields=("targets", "loss_weights", "num_targets"), world_size=2, repeat=False)
    local, remote = (
        [
            list(map(plain, loader_of(Corpus(at, bos_id=BOS, eos_id=EOS), rank=rank, **options)))
            for rank in range(2)
        ]
        for at in (tmp_path / "a", server.url("/a", "http"))
    )
    assert local == remote
    for step in zip(*local, strict=True):
        targets, weights = ([x for b in step for x in b[key][0]] for key in options["fields"][:2])
        assert weights == [max(id, 0) / 4 for id in targets]
        assert {batch["num_targets"] for batch in step} == {10 - targets.count(NO)}


def test_a_state_holds_the_kept_ids(tmp_path):
    state = loader_of(opened(tmp_path, LONG, bos_id=BOS)).state_dict()
    with pytest.raises(StateError, match=r"for crops was \[1, None\] and is now \[None, None\]"):
        loader_of(Corpus(tmp_path)).load_state_dict(state)


def test_a_saved_state_resumes_to_the_same_crops(tmp_path):
    saved = json.loads((FIXTURES / "state_of_crops.json").read_text())
    loader = loader_of(opened(tmp_path, LONG, LONG[::-1], bos_id=BOS, eos_id=EOS), shuffle=True)
    assert rows_of(take(loaded(loader, saved["state"]), 6)) == saved["rows"]
