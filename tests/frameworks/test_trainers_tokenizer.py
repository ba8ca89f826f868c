"""The tokenizer that a trainer saves must be the one that prepared its data."""

import copy

import pytest

from support import trainer_runs as runs
from support.preparing import byte_tokenizer
from support.tiny_models import tiny_model
from tokenfeed import ConfigError, Corpus, Loader, prepare

TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|assistant|>{% endif %}"
CHAT = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}


def train(folder, tokenizer, **options):
    corpus = Corpus(folder / "data", **options)
    loader = Loader(corpus, seq_len=32, batch_size=1, packing="single", fields="transformers")
    model = tiny_model("Llama", vocab_size=300)
    trainer = runs.trainer_of(folder, model, loader, max_steps=1, save_strategy="no")
    trainer.processing_class = tokenizer
    return trainer.train().global_step


@pytest.fixture
def tokenizer():
    return copy.deepcopy(byte_tokenizer(TEMPLATE))


def test_an_added_pad_token_is_no_conflict(tmp_path, tokenizer):
    prepare([CHAT], tmp_path / "data", tokenizer=tokenizer)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    assert train(tmp_path, tokenizer) == 1


def test_an_id_with_another_meaning(tmp_path, tokenizer):
    prepare([CHAT], tmp_path / "data", tokenizer=tokenizer)
    other = copy.deepcopy(byte_tokenizer("<|other|>"))
    with pytest.raises(ConfigError, match=r"ids mean other tokens.*check_tokenizers=False"):
        train(tmp_path, other)
    assert train(tmp_path, other, check_tokenizers=False) == 1


def test_another_template_matters_only_for_chats(tmp_path, tokenizer):
    prepare([CHAT], tmp_path / "chats" / "data", tokenizer=tokenizer)
    prepare([{"text": "a"}], tmp_path / "text" / "data", tokenizer=tokenizer)
    tokenizer.chat_template = TEMPLATE.replace("</s>", "</s> ")
    assert train(tmp_path / "text", tokenizer) == 1
    with pytest.raises(ConfigError, match="another chat template"):
        train(tmp_path / "chats", tokenizer)
