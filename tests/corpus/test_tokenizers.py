"""Sources that were prepared with different tokenizers."""

import copy

import pytest

from support.preparing import byte_tokenizer
from tokenfeed import Blend, ConfigError, Corpus, Loader, ShardError, prepare


def test_they_are_not_mixed_unasked(tmp_path):
    one, other = (prepare(iter(["MK"]), tmp_path / t, tokenizer=t) for t in ("bytes", "esm2"))
    conflict = r"different tokenizers \(bytes, esm2\).*check_tokenizers=False"
    for sources in ({"a": (one, 1), "b": (other, 1)}, {"a": one, "b": other}):
        with pytest.raises(ConfigError, match=conflict):
            Blend(sources)
        assert next(Loader(Blend(sources, check_tokenizers=False), seq_len=2, batch_size=1))
    paused = Loader(Blend({"a": (one, 1), "b": (other, 0)}), seq_len=2, batch_size=1)
    with pytest.raises(ConfigError, match=conflict):
        paused.set_weights({"b": 1})
    with pytest.raises(ShardError, match=conflict):
        Corpus([tmp_path / "bytes", tmp_path / "esm2"])
    assert (
        Corpus([tmp_path / "bytes", tmp_path / "esm2"], check_tokenizers=False).num_documents == 2
    )


def test_added_tokens_conflict_only_if_they_give_an_id_two_meanings(tmp_path):
    def prepared(*added):
        (tokenizer := copy.deepcopy(byte_tokenizer())).add_tokens(list(added))
        tokenizer.save_pretrained(folder := tmp_path / f"tokenizer_{added}")
        return prepare(iter(["a b"]), tmp_path / f"data_{added}", tokenizer=str(folder))

    bare, padded, longer, other = prepared(), prepared("PP"), prepared("PP", "QQ"), prepared("QQ")
    assert repr(Blend({"a": bare, "b": padded, "c": longer}))
    with pytest.raises(ConfigError, match="different tokenizers"):
        Blend({"a": bare, "b": padded, "c": other})
