"""Finding a piece's document, and turning documents or pieces into padding."""

import json
import pickle

import numpy as np
import pytest
import torch

from support import shards
from support.helpers import plain, rows, written
from tokenfeed import ConfigError, Corpus, Loader, MaskedLM, ShardError

NO = -100


@pytest.fixture
def corpus(corpus_of):
    return corpus_of([11, 2], [21, 22, 2], [31, 2])


def only_row(corpus, *fields, **options):
    [batch] = Loader(corpus, **dict(seq_len=8, batch_size=1, fields=fields) | options)
    return [batch[field].flatten().tolist() for field in fields]


def test_an_isolated_document_becomes_a_segment_of_padding(corpus):
    fields = "input_ids", "targets", "labels", "attention_mask", "position_ids", "cu_seqlens"
    assert only_row(corpus.without([1]), *fields, packing="greedy", pad_id=9) == [
        [11, 2, 9, 9, 9, 31, 2, 9],
        [2, NO, NO, NO, NO, 2, NO, NO],
        [NO, 2, NO, NO, NO, NO, 2, NO],
        [1, 1, 0, 0, 0, 1, 1, 0],
        [0, 1, 0, 1, 2, 0, 1, 0],
        [0, 2, 5, 7, 8],
    ]


def test_without_isolate_the_row_stays_one_segment(corpus):
    assert only_row(corpus.without([1]), "input_ids", "targets", "labels", "cu_seqlens") == [
        [11, 2, 0, 0, 0, 31, 2, 0],
        [2, NO, NO, NO, NO, 2, NO, NO],
        [NO, 2, NO, NO, NO, NO, 2, NO],
        [0, 7, 8],
    ]


def test_an_excluded_token_is_no_target_for_the_row_before(corpus):
    assert rows(corpus.without([1]), "targets", seq_len=2)[0] == [2, NO]


def test_the_original_and_the_stored_tokens_stay(corpus):
    rest = corpus.without([0]).without(np.array([-1]))
    assert rows(rest, seq_len=7) == [[0, 0, 21, 22, 2, 0, 0]]
    assert rows(corpus, seq_len=7) == rows(corpus.without([]), seq_len=7)
    assert (rest.num_tokens, rest.num_documents, rest.document(0).tolist()) == (7, 3, [11, 2])


def test_pieces_may_come_from_json_and_need_no_documents(counting):
    corpus = counting(6, 10)
    [pieces] = Loader(corpus, seq_len=2, batch_size=1).explain(1)
    stored = json.loads(json.dumps(pieces, default=str))
    assert rows(corpus.without(stored), seq_len=6) == [[10, 11, 0, 0, 14, 15]]


def test_a_file_that_is_listed_twice_loses_the_piece_twice(tmp_path):
    path = shards.llmc(tmp_path / "a.bin", [10, 11, 12])
    assert rows(Corpus([path, path]).without([(path, 1, 1)]), seq_len=6) == [[10, 0, 12] * 2]


def test_a_part_has_its_own_numbers_and_keeps_its_exclusions(corpus):
    first, second = corpus.without([2]).split(2, 5)
    [[piece]] = Loader(second, seq_len=5, batch_size=1).explain(0)
    assert (corpus.find(piece), second.find(piece)) == (1, 0)
    assert rows(second, seq_len=5) == [[21, 22, 2, 0, 0]]
    assert rows(pickle.loads(pickle.dumps(second.without([0]))), seq_len=5) == [[0] * 5]
    with pytest.raises(ConfigError, match="not in this corpus"):
        first.find(piece)


def test_stored_weights_and_masking_leave_it_out(tmp_path):
    corpus = written(tmp_path / "a", ([11, 12, 13], [1, 0.5, 2]), ([21, 22], [1, 3])).without([0])
    assert only_row(corpus, "loss_weights", seq_len=5) == [[0, 0, 0, 3, 0]]
    masking = dict(seq_len=5, transform=MaskedLM(1, (3, 9), [], 1, 1, 0))
    assert only_row(corpus, "input_ids", "labels", **masking) == [
        [0, 0, 0, 1, 1],
        [NO, NO, NO, 21, 22],
    ]


def test_a_pair_goes_whole(tmp_path):
    pairs = ([5, 11], [5, 12, 13], 1, (-1, -2)), ([6, 21], [6, 22], 1, (-3, -4))
    corpus = written(tmp_path / "a", *pairs)
    for item in (0, (corpus.shards[0].path, 3, 1)):
        batch = plain(
            next(Loader(corpus.without([item]), seq_len=3, batch_size=2, packing="single"))
        )
        assert batch["chosen_input_ids"] == [[0, 0, 0], [6, 21, 0]]
        assert batch["rejected_targets"] == [[NO, NO, NO], [22, NO, NO]]
        assert batch["reference_rejected_logps"] == [0, -4]


@pytest.mark.parametrize("packing", ["concat", "dense", "best_fit"])
def test_a_document_with_ids_outside_the_vocabulary_can_be_excluded(corpus_of, packing, io):
    corpus = corpus_of([11, 2], [999, 2], eos_id=2, vocab_size=50, io=io)
    with pytest.raises(ShardError, match="999"):
        rows(corpus, "targets", seq_len=2, packing=packing)
    found = rows(corpus.without([1]), "targets", seq_len=2, packing=packing)
    assert sorted(found) == [[NO, NO], [2, NO]]


@pytest.mark.parametrize("packing", ["concat", "dense", "greedy", "best_fit", "single"])
def test_the_counts_agree(corpus, packing):
    loader = Loader(corpus.without([1]), seq_len=4, batch_size=1, packing=packing)
    tally, slots = loader.audit()["data"], 4 * len(list(loader))
    assert (tally["tokens"], tally["excluded_tokens"], tally["padding"]) == (4, 3, slots - 4)
    assert (loader.stats()["tokens"], loader.stats()["padding"]) == (4, slots - 4)


def test_the_global_count_of_targets_leaves_it_out(corpus):
    options = dict(seq_len=4, batch_size=1, fields="num_targets", rank=0, world_size=2)
    assert next(Loader(corpus.without([2]), **options))["num_targets"] == 4
    options |= dict(shuffle="blocks", batch_size=9)
    counts = [next(Loader(corpus.without(gone), **options))["num_targets"] for gone in ([], [2])]
    assert counts == [6, 4]


def test_senseless_items(corpus, counting):
    path = corpus.shards[0].path
    for items, message in [
        (1, "must be a list"),
        ("12", "must be a list"),
        ((path, 0, 1), "must be a list"),
        ([3], "from -3 to 2"),
        (["1"], "number in items"),
        ([1.0], "number in items"),
        ([True], "number in items"),
        (np.array([True]), "number in items"),
        (torch.tensor([True]), "number in items"),
        (torch.tensor(1), "must be a list"),
        ([[(path, 0, 1)]], "pass one row's list"),
        ([(path, 7, 1)], "a piece's offset"),
        ([(path, 6, 2)], "a piece's length"),
        ([(path.with_name("other.bin"), 0, 1)], "other.bin.*not in this corpus"),
    ]:
        with pytest.raises(ConfigError, match=message):
            corpus.without(items)
    with pytest.raises(ConfigError, match="piece must be a path, an offset and a length"):
        corpus.find(3)
    with pytest.raises(ConfigError, match="eos_id"):
        counting(5).without([0])
