"""One use of each extra, in a test that is named after it. The library is the oracle."""

import pyarrow.parquet
import pytest

import tokenfeed
from support import tokenizer_files
from support.helpers import documents, rows, weights, written
from support.shards import SENTENCES
from support.tokenizer_files import END


@pytest.fixture
def prepared(tmp_path):
    """Prepares the sentences from Parquet, and gives their ids without the EOS."""
    pyarrow.parquet.write_table(pyarrow.table({"text": SENTENCES}), tmp_path / "a.parquet")
    options = dict(tokenizer=tokenizer_files.saved(tmp_path, "gpt2"), eos_token=END, workers=2)

    def prepare(**more):
        corpus = tokenfeed.prepare(tmp_path / "a.parquet", tmp_path / "out", **options, **more)
        return [document[:-1] for document in documents(corpus)]

    return prepare


def test_text(prepared):
    assert prepared() == tokenizer_files.library_ids("gpt2", SENTENCES)


def test_fast(prepared):
    assert prepared(fast=True) == tokenizer_files.library_ids("gpt2", SENTENCES)


def test_prepare(tmp_path):
    import transformers  # Late, as `text` lacks it.

    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tokenizer_files.saved(tmp_path, "gpt2")),
        eos_token=END,
        chat_template="{% for m in messages %}{{ m.role }}:\n{{ m.content + eos_token }}"
        "{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}",
    )
    tokenizer.save_pretrained(folder := tmp_path / "tokenizer")
    chat = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "Yes."}]
    corpus = tokenfeed.prepare(iter([{"messages": chat}]), tmp_path / "out", tokenizer=folder)
    [ids], [losses] = documents(corpus), weights(corpus)
    assert ids == tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"]
    trained = [id for id, loss in zip(ids[1:], losses, strict=True) if loss]
    assert tokenizer.decode(trained) == f"Yes.{END}"


@pytest.mark.parametrize("scheme", ["s3", "gs", "az", "hf", "http"])
def test_remote(server, tmp_path, scheme):
    written(tmp_path / "data", [5, 6, 2], [7, 8, 2])
    corpus = server.corpus(tmp_path / "data", scheme)
    assert rows(corpus, seq_len=3, packing="dense") == [[5, 6, 2], [7, 8, 2]]
