import pytest
import torch

from support.helpers import plain, run_python
from support.shards import GPT2
from tokenfeed.compat import higgsfield as h


class Characters:
    bos_token_id, eos_token_id = 1, 2

    def encode(self, text, add_special_tokens=True):
        return [1] * add_special_tokens + list(map(ord, text))


def loader_of(count, **options):
    items = [{"prompt": "", "completion": chr(i)} for i in range(count)]
    return h.LlamaLoader(items, Characters(), 3, **options)


def order(loader):
    return [id for batch in loader for id in batch["input_ids"][:, 1].tolist()]


def torchs(count, epoch):
    return torch.randperm(count, generator=torch.Generator().manual_seed(epoch)).tolist()


ITEM = {"prompt": "ab", "completion": "cd"}


def test_the_reference_example():
    expected = {
        "input_ids": [1, 97, 98, 99, 100, 2, 0, 0],
        "labels": [-100, -100, -100, 99, 100, 2, -100, -100],
        "attention_mask": [1, 1, 1, 1, 1, 1, 0, 0],
    }
    loader = h.LlamaLoader([ITEM], Characters(), 8)
    assert isinstance(loader, torch.utils.data.DataLoader)
    for batch in (loader.dataset[0], {key: rows[0] for key, rows in next(iter(loader)).items()}):
        assert plain(batch) == expected
        assert [value.dtype for value in batch.values()] == [
            torch.int64,
            torch.int64,
            torch.float32,
        ]


def test_turns_are_joined_and_cut_once():
    found = plain(
        h.TorchMultiTurnDataset([[ITEM, {"prompt": "e", "completion": "fg"}]], Characters(), 9)[0]
    )
    assert found["input_ids"] == [1, 97, 98, 99, 100, 2, 1, 101, 102]
    assert found["labels"] == [-100, -100, -100, 99, 100, 2, -100, -100, 102]


def test_plain_text_has_no_special_tokens_and_id_0_is_not_padding():
    loader = h.LlamaLoader(
        h.TorchLMDataset(["a\0", ""], Characters(), 3), shuffle=False, batch_size=3
    )
    assert plain(next(iter(loader))) == {
        "input_ids": [[97, 0, 0], [0, 0, 0]],
        "labels": [[97, 0, -100], [-100] * 3],
        "attention_mask": [[1, 1, 0], [0, 0, 0]],
    }


def test_chats_give_an_item_for_each_reply_to_a_user():
    roles = ["system", "assistant", "user", "tool", "assistant", "assistant"]
    dataset = h.ChatCompletionDataset(
        [[{"role": role, "content": str(i)} for i, role in enumerate(roles)], []]
    )
    start = "###SYSTEM: 0\n###ASSISTANT: 1\n###USER: 2\n###ASSISTANT: "
    assert list(dataset) == [
        {"prompt": start, "completion": "4"},
        {"prompt": start + "4\n###ASSISTANT: ", "completion": "5"},
    ]


def test_importing_loads_no_tokenizer():
    run_python("import sys, tokenfeed.compat.higgsfield; assert 'transformers' not in sys.modules")


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]
)
def test_epochs_reshuffle_unless_one_is_chosen(options):
    loader = loader_of(5, **options)
    assert [order(loader) for _ in range(3)] == [[4, 0, 1, 3, 2], torchs(5, 1), torchs(5, 2)]
    loader.sampler.set_epoch(1)
    assert order(loader) == torchs(5, 1)


def test_a_peek_does_not_move_the_epoch_and_many_chunks_keep_their_order():
    loader = loader_of(500, batch_size_per_gpu=7)
    next(iter(loader))
    assert (order(loader), len(loader)) == (torchs(500, 0), 72)


@pytest.mark.parametrize(("drop_last", "expected"), [(False, [[0, 2], [1, 0]]), (True, [[0], [1]])])
def test_drop_last_reaches_the_sampler(monkeypatch, drop_last, expected):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        assert order(loader_of(3, shuffle=False, drop_last=drop_last)) == expected[rank]


def test_a_prompt_that_fills_the_row_loses_its_start():
    with pytest.warns(UserWarning, match="no room for its completion"):
        batch = plain(next(iter(h.LlamaLoader([ITEM], Characters(), max_words=3))))
    assert (batch["input_ids"], batch["labels"]) == ([[1, 98, 99]], [[-100, -100, 99]])


def test_a_token_that_spans_the_join_keeps_its_label(tokenizers):
    gpt2, _ = tokenizers(GPT2)
    items = [{"prompt": "Say: ", "completion": "yes sir"}, {"prompt": "Say:", "completion": " no"}]
    [batch] = h.LlamaLoader(items, gpt2, 8, 2, shuffle=False)
    assert [gpt2.decode(row[row >= 0]) for row in batch["labels"]] == [
        " yes sir<|endoftext|>",
        " no<|endoftext|>",
    ]


@pytest.mark.parametrize("bad", [{}, None], ids=["in the thread", "in the dataset"])
def test_an_error_comes_after_the_batches_before_it(bad):
    class Items(h.CompletionDataset):
        def __len__(self):
            return 200

        def __getitem__(self, i):
            return ITEM if i < 128 else bad if bad is not None else {}["prompt"]

    seen = []
    with pytest.raises(KeyError, match="prompt"):
        seen.extend(h.LlamaLoader(Items(), Characters(), 8, 64, shuffle=False))
    assert len(seen) == 2


def test_the_callers_use_of_the_tokenizer_does_not_reach_the_loader(tokenizers):
    gpt2, _ = tokenizers(GPT2)
    items = [{"prompt": "a", "completion": " b" * 30}] * 2000
    tokens = 0
    for batch in h.LlamaLoader(items, gpt2, 32, 8):
        assert len(gpt2("c d e f", truncation=True, max_length=2)["input_ids"]) == 2
        tokens += batch["attention_mask"].sum()
    assert tokens == 2000 * 32


def test_overrides_are_used_and_reused_items_are_read_in_time():
    class Extra(h.TorchCompletionDataset):
        def __getitem__(self, i):
            return {**super().__getitem__(i), "number": i}

    class Reusing:
        def __len__(self):
            return 3

        def __getitem__(self, i, item={"prompt": ""}):  # noqa: B006
            item["completion"] = chr(i)
            return item

    loader = h.LlamaLoader(Reusing(), Characters(), 3, 3, shuffle=False)
    assert order(loader) == [0, 1, 2]
    loader.collate_fn = len
    assert list(loader) == [3]
    assert next(iter(h.LlamaLoader(Extra([ITEM], Characters(), 8))))["number"].tolist() == [0]


def test_a_peek_with_workers_does_not_move_the_epoch():
    next(iter(loader := loader_of(4, num_workers=2)))
    assert order(loader) == torchs(4, 0)
