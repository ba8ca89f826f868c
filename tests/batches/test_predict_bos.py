"""With predict_bos, the BOS of the next document is the target that ends a document."""

import itertools

import pytest
from hypothesis import given

from support import cases
from support.helpers import plain, rows, rows_of, written
from tokenfeed import Blend, ConfigError, Corpus, Loader

BOS, NO = 2, -100
FIELDS = ("input_ids", "targets", "labels", "loss_weights", "num_targets", "num_labels")


@pytest.fixture
def corpus(corpus_of):
    return corpus_of([BOS, 11, 12], [BOS, 21], [BOS, 31, 32, 33, 34, 35, 36, 37], bos_id=BOS)


def test_a_small_case(corpus):
    options = dict(seq_len=6, batch_size=3, packing="greedy", predict_bos=True)
    assert plain(next(Loader(corpus, fields=FIELDS, **options))) == {
        "input_ids": [[2, 11, 12, 2, 21, 0], [2, 31, 32, 33, 34, 35], [36, 37, 0, 0, 0, 0]],
        "targets": [[11, 12, 2, 21, 2, NO], [31, 32, 33, 34, 35, 36], [37, 2, NO, NO, NO, NO]],
        "labels": [[NO, 11, 12, 2, 21, NO], [NO, 31, 32, 33, 34, 35], [NO, 37, NO, NO, NO, NO]],
        "loss_weights": [[1, 1, 1, 1, 1, 0], [1] * 6, [1, 1, 0, 0, 0, 0]],
        "num_targets": 13,
        "num_labels": 10,
    }


def test_another_ranks_targets_are_counted_without_labels(tmp_path):
    corpus = written(tmp_path, [BOS, 11], [BOS, 21], [BOS, 31], [BOS, 41], bos_id=BOS)
    options = dict(seq_len=4, batch_size=1, isolate=True, predict_bos=True, rank=0, world_size=2)
    batch = next(Loader(corpus, fields=("num_targets", "num_items_in_batch"), **options))
    assert batch == {"num_targets": 8, "num_items_in_batch": 3}


@pytest.mark.filterwarnings("ignore:.*truncated")
@given(cases.cases() | cases.block_cases(), cases.storages(), cases.clusters)
def test_only_the_ends_of_documents_change(case, storage, cluster):
    documents = [[BOS, *(id for id in d if id != BOS)] for d in case.sources["data"][0] if d]
    documents = [document for document in documents if len(document) > 1] or [[BOS, 5]]
    # Each id stands once, so that it tells whether it ends a document.
    ids = itertools.count(10)
    documents = [[BOS, *(next(ids) for _ in document[1:])] for document in documents]
    ends = {document[-1] for document in documents}
    case.sources, case.delimiter, case.isolate = {"data": (documents, 1)}, "bos_id", True
    case.order["overflow"] = "split" if case.order["overflow"] == "drop" else case.order["overflow"]
    storage.format, storage.dtype = "raw", "uint16"
    with storage.open(case) as corpus:
        before, after = (
            zip(*cluster.loaders(case, corpus, fields=FIELDS, predict_bos=on), strict=True)
            for on in (False, True)
        )
        for old, new in zip(before, after, strict=True):
            for batch in old:
                for row, slot in itertools.product(*map(range, batch["input_ids"].shape)):
                    id, *following = batch["input_ids"][row, slot : slot + 2].tolist()
                    if id in ends:
                        batch["targets"][row, slot], batch["loss_weights"][row, slot] = BOS, 1
                        if following == [BOS]:
                            batch["labels"][row, slot + 1] = BOS
            for batch, name in itertools.product(old, FIELDS[4:]):
                batch[name] = sum(int((each[name[4:]] != NO).sum()) for each in old)
            assert list(map(plain, new)) == list(map(plain, old))


def test_an_excluded_document_gives_and_gets_no_target(corpus):
    options = dict(seq_len=13, packing="greedy", predict_bos=True)
    kept = corpus.without([1])
    assert rows(kept, "targets", **options) == [[11, 12, 2, NO, NO, *range(31, 38), 2]]
    assert rows(kept, "labels", **options) == [[NO, 11, 12, NO, NO, NO, *range(31, 38)]]


@pytest.mark.filterwarnings("ignore:.*every rank downloads")
def test_a_url_gives_the_same_batches(corpus, server):
    remote = Corpus(server.url("/corpus_0.bin", "http"), bos_id=BOS)
    options = dict(seq_len=6, batch_size=1, packing="greedy", predict_bos=True, fields=FIELDS)
    found, expected = (Loader(c, rank=1, world_size=2, **options) for c in (remote, corpus))
    assert list(map(plain, found)) == list(map(plain, expected))


def test_it_is_on_for_each_source_that_has_nothing_else_to_end_a_document(corpus_of, tmp_path):
    sources = {
        "scanned": corpus_of([BOS, 11], bos_id=BOS),
        "written": written(tmp_path / "a", [BOS, 11], bos_id=BOS),
        "with an eos": corpus_of([BOS, 11], bos_id=BOS, eos_id=11),
        "weighted": written(tmp_path / "b", ([BOS, 11], [0, 1]), bos_id=BOS),
    }
    options = dict(seq_len=2, batch_size=4, packing="greedy", fields=["source_ids", "targets"])
    found = sorted(zip(*plain(next(Loader(Blend(sources), **options))).values(), strict=True))
    assert found == [(0, [11, BOS]), (1, [11, BOS]), (2, [11, NO]), (3, [11, NO])]
    turned_off = Loader(Blend(sources), predict_bos=False, **options)
    assert rows_of(turned_off, "targets") == [[11, NO]] * 4


@pytest.mark.parametrize("apart", [{"packing": "single"}, {"pad_segments_to": 2}])
def test_labels_alone_have_no_place_for_it(corpus, apart):
    options = dict(seq_len=8, batch_size=3, packing="greedy") | apart
    with pytest.raises(ConfigError, match=r"corpus_0\.bin.*predict_bos=False"):
        Loader(corpus, fields="transformers", **options)
    assert rows_of(Loader(corpus, fields="labels", predict_bos=False, **options), "labels")
    assert BOS in rows_of(Loader(corpus, fields=["labels", "targets"], **options), "targets")[0]
