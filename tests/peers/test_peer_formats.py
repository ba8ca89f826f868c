"""Files from the other tools' own writers, and ours in Megatron's own reader."""

import numpy as np
import pytest
import torch

from support.helpers import cli, documents, weights, written
from support.shards import GPT2
from tokenfeed import Corpus, ShardError

_random = np.random.default_rng(0)
DOCUMENTS = [_random.integers(0, 30000, n).tolist() for n in _random.integers(1, 90, 300)]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "uint32", "int64"])
def test_megatron_reads_what_we_write(tmp_path, dtype):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    given = [[id % 256 for id in document] for document in DOCUMENTS]
    found = []
    for shard in written(tmp_path, *given, dtype=dtype, shard_tokens=5000).shards:
        dataset = IndexedDataset(str(shard.path.with_suffix("")))
        assert dataset.document_indices.tolist() == list(range(len(dataset) + 1))
        found += [dataset[i].tolist() for i in range(len(dataset))]
    assert found == given


def test_megatron_sees_a_pair_as_a_document_of_two_sequences(tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    [shard] = written(tmp_path, ([1, 2], [1, 3, 4], 1), ([5, 6], [5, 7], 1)).shards
    dataset = IndexedDataset(str(shard.path.with_suffix("")))
    assert [sequence.tolist() for sequence in dataset[:]] == [[1, 2], [1, 3, 4], [5, 6], [5, 7]]
    assert dataset.document_indices.tolist() == [0, 2, 4]


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_we_read_what_megatron_writes(tmp_path, dtype):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{tmp_path}/a.bin", dtype=dtype)
    for document in DOCUMENTS:
        builder.add_document(document, [len(document) // 2, len(document) - len(document) // 2])
    builder.finalize(f"{tmp_path}/a.idx")
    assert documents(Corpus(tmp_path / "a")) == DOCUMENTS


def litdata_folder(folder, items, bare=True, **options):
    from litdata.streaming import Cache, TokensLoader

    cache = Cache(
        str(folder),
        chunk_size=2000 if bare else 70,
        item_loader=TokensLoader() if bare else None,
        **options,
    )
    for i, item in enumerate(items):
        cache[i] = item
    cache.done()
    cache.merge()
    return folder


@pytest.mark.parametrize(
    "dtype",
    [
        torch.int16,
        torch.uint16,
        torch.int32,
        torch.int64,
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
    ],
    ids=repr,
)
def test_litdata(tmp_path, dtype):
    make = np.array if isinstance(dtype, str) else torch.tensor
    corpus = Corpus(litdata_folder(tmp_path, [make(d, dtype=dtype) for d in DOCUMENTS]))
    assert (corpus.dtype, documents(corpus)) == (str(dtype).removeprefix("torch."), DOCUMENTS)
    assert len(corpus.shards) > 1


@pytest.mark.parametrize(
    ("item", "options"),
    [
        (torch.tensor, {"compression": "zstd", "compression_level": "chunk"}),
        (torch.tensor, {"bare": False}),
        (lambda ids: {"name": "x", "input_ids": np.array(ids)}, {"bare": False}),
    ],
)
def test_litdata_that_needs_converting(tmp_path, item, options):
    folder = litdata_folder(tmp_path / "in", map(item, DOCUMENTS), **options)
    with pytest.raises(ShardError, match="tokenfeed convert"):
        Corpus(folder)
    cli("convert", folder, "--out", tmp_path / "out")
    assert documents(Corpus(tmp_path / "out")) == DOCUMENTS


def test_datatrove_and_its_merger(tmp_path, tokenizers):
    from datatrove.data import Document
    from datatrove.pipeline.tokens import DocumentTokenizer, DocumentTokenizerMerger

    gpt2, folder = tokenizers(GPT2)
    texts = [f"Number {i} is" + " long" * (i % 9) for i in range(200)]
    records = (
        Document(text, str(i), metadata={"no_loss_ranges": [(0, 8)]})
        for i, text in enumerate(texts)
    )
    DocumentTokenizer(
        str(tmp_path / "in"),
        tokenizer_name_or_path=str(folder / "tokenizer.json"),
        eos_token=gpt2.eos_token,
        save_loss_metadata=True,
        shuffle_documents=False,
    ).run(records)
    DocumentTokenizerMerger(
        str(tmp_path / "in"),
        str(tmp_path / "merged"),
        "all",
        max_tokens_per_file=500,
        shuffle=False,
        save_loss_metadata=True,
    ).run()
    for name in ("in", "merged"):
        corpus = Corpus(tmp_path / name)
        stored = np.concatenate(
            [np.fromfile(f"{shard.path}.loss", bool) for shard in corpus.shards]
        )
        assert documents(corpus) == [gpt2.encode(text + gpt2.eos_token) for text in texts]
        masks = np.split(stored, np.cumsum(list(map(len, documents(corpus))))[:-1])
        assert weights(corpus) == [mask[1:].tolist() for mask in masks]
        assert 0 < stored.mean() < 1


@pytest.mark.parametrize("save", ["save_to_disk", "to_parquet"])
def test_datasets(tmp_path, save):
    import datasets

    labels = [[id if id % 3 else -100 for id in document] for document in DOCUMENTS]
    dataset = datasets.Dataset.from_dict({"input_ids": DOCUMENTS, "labels": labels}).shuffle(0)
    getattr(dataset, save)(tmp_path / "in", **({"num_shards": 3} if save == "save_to_disk" else {}))
    for path in [tmp_path / "in", *tmp_path.glob("in/*.arrow")]:
        with pytest.raises(ShardError, match="tokenfeed convert"):
            Corpus(path, dtype="uint16")
    cli("convert", tmp_path / "in", "--out", tmp_path / "out")
    corpus = Corpus(tmp_path / "out")
    assert documents(corpus) == list(dataset["input_ids"])
    assert weights(corpus) == [[label != -100 for label in row[1:]] for row in dataset["labels"]]
