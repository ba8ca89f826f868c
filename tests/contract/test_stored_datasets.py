"""What `prepare`, `convert` and the Megatron drop-in wrote in release 0.3 is still understood."""

import json
import os
import shutil

import pytest

from support.helpers import cli, contents_of, documents, rows_of, take, weights
from support.preparing import byte_tokenizer, shown, texts
from support.shards import FIXTURES
from tokenfeed import Blend, ConfigError, Corpus, ShardError, prepare
from tokenfeed.compat import megatron

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
OPTIONS = dict(tokenizer="bytes", shard_tokens=4, skip_bad=True, id_key="id", keep="n", workers=1)


@pytest.fixture
def prepared(tmp_path, monkeypatch):
    for path in shutil.copytree(FIXTURES / "prepare_v3", folder := tmp_path / "a").glob("*.jsonl"):
        os.utime(path, (10**9, 10**9))  # Git keeps no times.
    monkeypatch.chdir(folder)
    return folder


def test_an_unfinished_dataset_continues(prepared):
    """It has finished two shards, and skipped its second line."""
    with pytest.raises(ShardError, match="unfinished"):
        Corpus("unfinished")
    first = prepared / "unfinished" / "tokenfeed-00000-00000.bin"
    written_at = first.stat().st_mtime_ns
    corpus = prepare(["one.jsonl", "two.jsonl"], "unfinished", **OPTIONS)
    assert first.stat().st_mtime_ns == written_at
    assert texts(corpus) == ["abc$", "def$", "ghi$", "jkl$"]
    assert corpus.column("id").tolist() == ["a", "d", "g", "j"]
    assert corpus.column("n").tolist() == [1, 2, 3, 4.5]
    skipped = (prepared / "unfinished" / "tokenfeed.skipped-00000.jsonl").read_text().splitlines()
    assert [json.loads(line)["line"] for line in skipped] == [2, 3]
    assert "no damage" in cli("verify", "unfinished")


def test_an_unfinished_dataset_names_the_input_that_has_changed(prepared):
    os.utime("two.jsonl")
    with pytest.raises(ShardError, match=r"two\.jsonl is new, or has changed"):
        prepare(["one.jsonl", "two.jsonl"], "unfinished", **OPTIONS)


def test_a_finished_dataset_is_recognised_and_so_is_its_tokenizer(prepared):
    before, tokenizer = contents_of("chats"), byte_tokenizer(TEMPLATE)
    corpus = prepare("chats.jsonl", "chats", tokenizer=tokenizer)
    assert contents_of("chats") == before
    assert shown(corpus, tokenizer) == ["user:Hi<|end|>assistant:«Ho<|end|>»"]

    def beside(name, source):
        other = prepare([{"text": "a"}], name, tokenizer=byte_tokenizer(source), workers=1)
        return Blend({"old": corpus, "new": other})

    beside("more_added_tokens", TEMPLATE + "<|more|>")
    with pytest.raises(ConfigError, match="different tokenizers"):
        beside("other_added_tokens", "<|other|>")


def test_a_dataset_that_scatters_records():
    corpus = Corpus(folder := FIXTURES / "scattered_v3")
    assert documents(corpus) == [[5, 6, 2], [7, 2], [5, 6, 2]]
    assert weights(corpus) == [[0.5, 1], [1], [0.5, 1]]
    with pytest.raises(ConfigError, match="pass groups"):
        corpus.split(1, 1)
    parts = corpus.split(1, 1, seed=0, groups=corpus.column("id"))
    assert sorted(part.column("id").tolist() for part in parts) == [["a", "a"], ["b"]]
    assert "no damage" in cli("verify", folder)


def test_a_cached_order_of_the_megatron_drop_in(tmp_path):
    folder = shutil.copytree(FIXTURES / "megatron_order_v1", tmp_path / "a")
    [path] = (folder / "cache").iterdir()
    written_at = path.stat().st_mtime_ns
    options = dict(seq_len=3, batch_size=1, num_samples=(6, 0, 0), split="1,0,0", seed=5)
    train, _, _ = megatron.build_loaders(folder / "text", cache_dir=path.parent, **options)
    expected = [[19, 20, 21], [16, 17, 18], [22, 23, 2], [2, 14, 2], [10, 11, 12], [21, 22, 23]]
    assert rows_of(take(train, 6), "tokens") == expected
    assert (list(path.parent.iterdir()), path.stat().st_mtime_ns) == ([path], written_at)
