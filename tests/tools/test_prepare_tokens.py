"""The tokens and masks that `prepare` makes, beside the tokenizers' own."""

import csv
import gzip
import json
import shutil

import pytest
import transformers

from support.helpers import cli, documents, plain, weights
from support.preparing import chat_ids
from support.shards import GPT2, SHARED, SMOL, needs_samples
from support.tiny_models import IS_OLD
from tokenfeed import ConfigError, Corpus, Loader, ShardError

DATA = SHARED / "data"
CHAT = [
    {"role": role, "content": content}
    for role, content in [
        ("user", "Hi"),
        ("assistant", "Hello!"),
        ("user", "Hello!"),
        ("assistant", "Bye"),
    ]
]


@pytest.fixture
def prepared(tmp_path):
    def prepare(records, tokenizer, *options):
        path = records
        if isinstance(records, list):
            (path := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
        out = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
        cli("prepare", path, "--out", out, "--tokenizer", tokenizer, *options)
        return Corpus(out)

    return prepare


def records_in(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return list(map(json.loads, file))


def examples(corpus, side=""):
    """Each document's ids and labels, as a loader gives them."""
    fields = ("input_ids", "labels", "attention_mask")
    longest = max(map(len, documents(corpus)))
    for batch in map(
        plain, Loader(corpus, seq_len=longest, batch_size=1, packing="single", fields=fields)
    ):
        ids, labels, real = (batch[side + field][0] for field in fields)
        yield ids[: sum(real)], labels[: sum(real)]


def trained(corpus, tokenizer, side=""):
    return [
        tokenizer.decode([id for id in labels if id >= 0]) for _, labels in examples(corpus, side)
    ]


def completion(tokenizer, prompt, reply):
    """The ids, and how many of them decode to no more than the prompt."""
    ids = tokenizer.encode(prompt + reply)
    count = len(tokenizer.encode(prompt)) + 1
    while not prompt.startswith(tokenizer.decode(ids[:count])):
        count -= 1
    return [*ids, tokenizer.eos_token_id], count


def labelled(ids, prompt_length):
    return ids, [-100] * prompt_length + ids[prompt_length:]


def test_a_token_that_spans_the_join_has_loss(prepared, tokenizers):
    gpt2, folder = tokenizers(GPT2)
    pairs = [
        ("The answer is ", "yes"),
        ("unbeliev", "able"),
        ("a\n\n", "b"),
        ("x", " 日本"),
        ("a", " b<|endoftext|>"),
    ]
    corpus = prepared([{"prompt": p, "completion": c} for p, c in pairs], folder)
    assert [gpt2.decode(ids) for ids in documents(corpus)][:4] == [
        p + c + gpt2.eos_token for p, c in pairs[:4]
    ]
    assert documents(corpus)[4] == gpt2.encode("a b<|endoftext|>")
    assert trained(corpus, gpt2) == [
        text + gpt2.eos_token for text in (" yes", "able", "b", " 日本", " b")
    ]


@pytest.mark.skipif(IS_OLD, reason="its GPT2TokenizerFast ignores add_bos_token")
def test_a_tokenizers_own_special_tokens_are_added_once(prepared, tokenizers, tmp_path):
    gpt2, folder = tokenizers(GPT2)
    with_bos = transformers.AutoTokenizer.from_pretrained(folder, add_bos_token=True, bos_token="!")
    with_bos.backend_tokenizer.enable_truncation(1)
    with_bos.save_pretrained(tmp_path / "bos")
    records = [{"text": "a b"}, {"prompt": "a", "completion": " b"}]
    corpus = prepared(records, tmp_path / "bos")
    assert (documents(corpus), weights(corpus)) == (
        [gpt2.convert_tokens_to_ids(["!", "a", "Ġb", "<|endoftext|>"])] * 2,
        [[1, 1, 1], [0, 1, 1]],
    )


def test_a_tokenizer_may_be_named_as_on_the_hub(prepared, tokenizers, tmp_path, monkeypatch):
    gpt2, folder = tokenizers(GPT2)
    cached, commit = tmp_path / "cache" / "models--org--tiny", "0" * 40
    shutil.copytree(folder, cached / "snapshots" / commit)
    transformers.GPT2Config().save_pretrained(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    # transformers 4 has a setting of its own.
    monkeypatch.setattr(transformers.utils.hub, "TRANSFORMERS_CACHE", cached.parent, raising=False)
    assert documents(prepared([{"text": "a b"}], "org/tiny")) == [gpt2.encode("a b<|endoftext|>")]


def test_a_tokenizer_without_offsets(prepared, tmp_path):
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "byt5")
    corpus = prepared([{"text": "a"}, {"prompt": "é", "completion": "b"}], tmp_path / "byt5")
    assert (documents(corpus), weights(corpus)) == (
        [[100, 1], [198, 172, 101, 1]],
        [[1], [0, 1, 1]],
    )


def test_only_the_assistants_turns_have_loss(prepared, tokenizers):
    smol, folder = tokenizers(SMOL)
    corpus = prepared(
        [{"messages": CHAT, "text": "x"}, {"prompt": CHAT[:3], "completion": CHAT[3:]}], folder
    )
    assert documents(corpus) == [chat_ids(smol, CHAT)] * 2
    assert trained(corpus, smol) == ["Hello!<|im_end|>\nBye<|im_end|>\n", "Bye<|im_end|>\n"]


TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% for m in messages %}" + TURN + "{% endfor %}", "Hello!<|im_end|>Bye<|im_end|>"),
        (
            "{% for m in messages %}" + TURN + "{% endfor %}" + PROMPT + "{% else %}END{% endif %}",
            "Hello!<|im_end|>Bye<|im_end|>",
        ),
        (
            "{% for m in messages %}<|im_start|>{{ m.role }}\n"
            "{% if loop.last and m.role == 'assistant' %}(think){% endif %}"
            "{{ m.content }}<|im_end|>{% endfor %}" + PROMPT + "{% endif %}",
            "Hello!<|im_end|>(think)Bye<|im_end|>",
        ),
        (
            "{% for m in messages %}{% if m.role == 'user' %}" + TURN + "{% else %}{% generation %}"
            "{{ m.content }}{% endgeneration %}<|im_end|>{% endif %}{% endfor %}",
            "Hello!<|im_end|>Bye<|im_end|>",
        ),
        (
            "{% for m in messages %}{% if loop.last %}{% generation %}{{ m.content }}"
            "{% endgeneration %}<|im_end|>{% else %}" + TURN + "{% endif %}{% endfor %}",
            "Bye<|im_end|>",
        ),
    ],
    ids=["no generation prompt", "a closing mark", "the last turn thinks", "marked", "one marked"],
)
def test_awkward_chat_templates(prepared, tokenizers, tmp_path, template, expected):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizers(SMOL)[1])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(tmp_path / "custom")
    assert trained(prepared([{"messages": CHAT}], tmp_path / "custom"), tokenizer) == [expected]


def test_pairs_of_messages_in_every_usual_shape(prepared, tokenizers):
    smol, folder = tokenizers(SMOL)
    no = [{"role": "assistant", "content": "No"}]
    whole = {"chosen": CHAT[:2], "rejected": CHAT[:1] + no}
    records = [whole, {**whole, "prompt": "Hi"}, {**whole, "prompt": CHAT[:1]},
               {"prompt": CHAT[:1], "chosen": CHAT[1:2], "rejected": no},
               {"prompt": CHAT[:1], "chosen": "Hello!", "rejected": "No"}]  # fmt: skip
    corpus = prepared(records, folder)
    for side, reply in [("chosen", "Hello!"), ("rejected", "No")]:
        expected = chat_ids(smol, whole[side])
        assert [ids for ids, _ in examples(corpus, f"{side}_")] == [expected] * 5
        assert trained(corpus, smol, f"{side}_") == [f"{reply}<|im_end|>\n"] * 5


def test_bad_chats_and_tokenizers(prepared, tokenizers, tmp_path):
    _, folder = tokenizers(SMOL)
    for messages, cause in [(CHAT[:1], "role 'assistant'"), ([{"who": "gpt"}], "no 'role'")]:
        with pytest.raises(ShardError, match=f"line 1: .*{cause}"):
            prepared([{"messages": messages}], folder)
    with pytest.raises(ConfigError, match="'bytes' has no chat template"):
        prepared([{"messages": CHAT}], "bytes", "--skip-bad")
    with pytest.raises(ConfigError, match="can't be loaded"):
        prepared([{"text": "a"}], tmp_path)


@needs_samples
@pytest.mark.parametrize("name", [GPT2, SMOL])
class TestRealData:
    def test_text(self, prepared, tokenizers, name):
        (tokenizer, folder), path = tokenizers(name), DATA / "text" / "c4-sample.json.gz"
        corpus = prepared(path, folder)
        expected = tokenizer([record["text"] for record in records_in(path)], verbose=False)
        assert corpus.dtype == "uint16"
        assert documents(corpus) == [
            [*ids, tokenizer.eos_token_id] for ids in expected["input_ids"]
        ]

    def test_prompts_and_completions(self, prepared, tokenizers, name):
        (tokenizer, folder), path = tokenizers(name), DATA / "sft" / "gsm8k_test.jsonl"
        corpus = prepared(path, folder, "--prompt-key", "question", "--completion-key", "answer")
        expected = [completion(tokenizer, *record.values()) for record in records_in(path)]
        assert list(examples(corpus)) == [labelled(*each) for each in expected]

    def test_pairs(self, prepared, tokenizers, name):
        (tokenizer, folder), path = tokenizers(name), DATA / "dpo" / "preferences.jsonl"
        corpus = prepared(path, folder)
        found = zip(examples(corpus, "chosen_"), examples(corpus, "rejected_"), strict=True)
        records = [record for record in records_in(path) if record["chosen"] != record["rejected"]]
        for record, sides in zip(records, found, strict=True):
            both = [
                completion(tokenizer, record["prompt"], record[k]) for k in ("chosen", "rejected")
            ]
            start = min(n for _, n in both)
            while both[0][0][:start] != both[1][0][:start]:
                start -= 1
            assert list(sides) == [labelled(ids, start) for ids, _ in both]


@needs_samples
def test_real_chats(prepared, tokenizers):
    (smol, folder), path = tokenizers(SMOL), DATA / "sft" / "oasst1_messages.jsonl"
    marked = smol.chat_template.replace(
        "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}",
        "{% set said = message['content'] + '<|im_end|>\n' %}"
        "{{ '<|im_start|>' + message['role'] + '\n' }}{% if message['role'] == 'assistant' %}"
        "{% generation %}{{ said }}{% endgeneration %}{% else %}{{ said }}{% endif %}",
    )
    for record, (ids, labels) in zip(
        records_in(path), examples(prepared(path, folder)), strict=True
    ):
        messages = record["messages"]
        assert ids == chat_ids(smol, messages)
        masks = smol.apply_chat_template(
            messages, chat_template=marked, return_dict=True, return_assistant_tokens_mask=True
        )
        assert [int(label >= 0) for label in labels] == masks["assistant_masks"]


@needs_samples
def test_real_proteins(prepared):
    corpus = prepared(DATA / "protein" / "ecoli_UP000000625.fasta", "esm2")
    assert documents(corpus) == documents(Corpus(DATA / "shards" / "ecoli_train_*.bin", eos_id=2))


def test_only_chosen_turns_of_a_longer_reply_have_loss(prepared, tokenizers, tmp_path):
    smol, folder = tokenizers(SMOL)
    both = "Hello!<|im_end|>\nBye<|im_end|>\n"
    pairs = prepared([{"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": "No"}], folder)
    assert trained(pairs, smol, "chosen_") == [both]
    unweighted = [CHAT[0], {**CHAT[1], "weight": 0}, *CHAT[2:]]
    corpus = prepared([{"prompt": "Hi", "completion": CHAT}, {"messages": unweighted}], folder)
    assert documents(corpus) == [chat_ids(smol, CHAT)] * 2
    assert trained(corpus, smol) == [both, "Bye<|im_end|>\n"]
    with (table := tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows(
            [("prompt", "completion"), map(json.dumps, (CHAT[:1], CHAT[1:]))]
        )
    assert trained(prepared(table, folder), smol) == [both]


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_a_file_is_recorded_as_the_same_vocabulary_as_its_folder(prepared, tokenizers, name):
    tokenizer, folder = tokenizers(name)
    records = [{"text": "a b 12"}]
    both = [
        prepared(records, given, "--eos-token", tokenizer.eos_token)
        for given in (folder, folder / "tokenizer.json")
    ]
    ours, theirs = (corpus._files[0].manifest.tokenizer for corpus in both)
    assert all(ours[key] == theirs[key] for key in ("fingerprint", "size", "checksums"))
    assert documents(both[0]) == documents(both[1])
