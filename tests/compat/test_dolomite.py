import json
import re
import shutil

import pytest
import torch
import transformers

from support import megatron_model as model
from support import shards
from support.helpers import rows_of, run_python
from support.megatron_model import FIVE
from support.shards import GPT2, SHARED, needs_samples
from tokenfeed import ConfigError
from tokenfeed.compat import dolomite

SENTINELS = ["<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>"]


def loaders(
    steps=4, rows=1, consumed=0, tokenizer=None, ranks=None, parameters=None, tp=1, **class_args
):
    class Args:
        random_args = dolomite.RandomArgs()
        datasets = (dolomite.DatasetArgs(class_args={"sequence_length": 4, **class_args}),)
        training_parameters = dolomite.TrainingParameters(
            num_training_steps=steps, micro_batch_size=rows, **(parameters or {})
        )
        distributed_args = dolomite.DistributedArgs(tensor_parallel_size=tp)

    return dolomite.get_megatron_gpt_dataloaders(Args(), tokenizer, consumed, **(ranks or {}))


def texts(loader):
    return rows_of(loader, "text")


@pytest.fixture
def three(tmp_path):
    data = [[[100 * source + id for id in sequence] for sequence in FIVE] for source in range(3)]
    return data, [str(shards.megatron(tmp_path / str(i), source)) for i, source in enumerate(data)]


def test_one_source_needs_no_process_group_and_no_evaluation_settings(three):
    train, val, test = loaders(7, data_path=three[1][:1], split="100,0,0")
    batch = next(train)
    assert (list(batch), batch["text"].dtype, val, test) == (["text"], torch.int64, [None], [None])
    assert texts([batch, *train]) == texts(train) == model.samples(FIVE, 7, 4, 42)
    assert len(loaders(2, 3, data_path=three[1][:1], split="1")[0]) == 3


def test_the_reference_blend(three):
    data, (a, b, c) = three
    batches = list(loaders(10, data_path=[0.2, a, 0.5, b, 0.3, c], split="1", seed=7)[0])
    each = [model.samples(source, n, 4, 7) for source, n in zip(data, (3, 6, 4), strict=True)]
    sources = [1, 2, 0, 1, 2, 1, 0, 1, 2, 1, 0, 1, 2]
    items = [0, 0, 0, 1, 1, 2, 1, 3, 2, 4, 2, 5, 3]
    assert (rows_of(batches, "dataset_id"), batches[0]["dataset_id"].dtype) == (
        sources,
        torch.int16,
    )
    assert texts(batches) == [
        each[source][item] for source, item in zip(sources, items, strict=True)
    ]


def test_a_blend_that_overdraws_a_source_repeats_it(tmp_path):
    a, b, c = (shards.megatron(tmp_path / str(i), [[i] * 5]) for i in range(3))
    assert rows_of(loaders(1, data_path=[0.1, a, 0.1, b, 0.8, c], split="1")[0], "dataset_id") == [
        2,
        0,
        2,
    ]


@pytest.mark.filterwarnings("ignore:.*test split has no tokens")
@pytest.mark.parametrize(
    ("split", "count", "edges"), [("1,1,1", 10, [0, 4, 7, 10]), ("969,30,1", 150, [0, 146, 150])]
)
def test_the_reference_splits(tmp_path, split, count, edges):
    prefix = shards.megatron(tmp_path / "a", [[i] * 9 for i in range(count)])
    train, [val], [test] = loaders(1, data_path=[prefix], split=split)
    assert [0, *(max(map(max, texts(part))) + 1 for part in (train, val, test) if part)] == edges


def test_a_list_for_each_split_and_the_sizes_asked_of_them(three):
    data, (a, b, c) = three
    train, [val], [test] = loaders(
        5, 2, parameters=dict(gradient_accumulation_steps=3, eval_interval=2), eval_steps=2,
        train_data_path=[a], val_data_path=[b], test_data_path=[1, c],
    )  # fmt: skip
    assert texts(train) == model.samples(data[0], 30, 4, 42)[:30]
    assert texts(val) == model.samples(data[1], 36, 4, 42)[:36]
    assert texts(test) == model.samples(data[2], 13, 4, 42)[:12]


def test_named_groups(three):
    data, (a, b, c) = three

    def group(*entries):
        return {
            "name": [
                dict(zip(("path", "weight", "split"), entry, strict=True)) for entry in entries
            ]
        }

    train, val, test = loaders(
        6,
        train_weighted_split_paths=[group((a, 1, "0:0.79"), (b, 3, "0.2:1"))],
        val_weighted_split_paths=[group((a, 1, "0.79:1")), group((c, 1, "0:1"))],
    )
    sources = [model.samples(data[0][:3], 2, 4, 42), model.samples(data[1][1:], 5, 4, 42)]
    assert texts(train) == [row for _, row in model.blend(sources, [0.25, 0.75], 7)]
    assert list(map(texts, val)) == [
        model.samples(part, 0, 4, 42) for part in (data[0][3:], data[2])
    ]
    assert test == []


def test_ranks_take_slices_and_only_the_first_of_a_tensor_parallel_group_loads(three, monkeypatch):
    options = dict(steps=3, rows=2, consumed=1, data_path=three[1][:1], split="1")
    whole = model.samples(FIVE, 12, 4, 42)
    expected = [whole[i] for i in (3, 4, 7, 8, 11, 12)]
    assert texts(loaders(ranks=dict(rank=1, world_size=2), **options)[0]) == expected
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "2")
    assert texts(loaders(tp=2, **options)[0]) == expected
    monkeypatch.setenv("RANK", "3")
    assert loaders(tp=2, **options) == (None, [None], [None])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "must have data_path"),
        ({"data_path": ["a", "b"], "split": "1"}, "weight before each"),
        ({"data_path": ["a"]}, "split must be"),
        ({"data_path": ["a"], "val_data_path": ["b"]}, "both"),
        ({"train_weighted_split_paths": [{"x": [{"path": "a"}]}]}, "each group"),
        ({"sequence_length": None}, "sequence_length"),
        ({"fim_rate": 0.5}, "<fim_prefix>"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(ConfigError, match=cause):
        loaders(**options)


@pytest.fixture
def fim(tokenizers, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizers(GPT2)[1])
    tokenizer.add_special_tokens({"additional_special_tokens": SENTINELS})
    lines = [f"def f{i}(x):\n    return x , {i} ." + tokenizer.eos_token for i in range(200)]
    prefix = shards.megatron(tmp_path / "code", tokenizer(lines)["input_ids"])
    options = dict(tokenizer=tokenizer, data_path=[prefix], split="1", sequence_length=99)
    return tokenizer, lambda **more: texts(loaders(**(options | more))[0])


@pytest.mark.parametrize(
    ("spm_rate", "pattern"),
    [
        (0, "<fim_prefix>(?P<p>.*)<fim_suffix>(?P<s>.*)<fim_middle>(?P<m>.*)"),
        (1, "<fim_prefix><fim_suffix>(?P<s>.*)<fim_middle>(?P<p>.*)(?P<m>)"),
    ],
)
def test_fill_in_the_middle_rearranges_each_document(fim, spm_rate, pattern):
    tokenizer, rows = fim
    originals = rows()
    assert len(originals) >= 4
    for before, after in zip(originals, rows(fim_rate=1, fim_spm_rate=spm_rate), strict=True):
        old, new = (tokenizer.decode(row).split(tokenizer.eos_token) for row in (before, after))
        parts = [re.fullmatch(pattern, text, re.DOTALL) for text in new[:-1]]
        assert len(parts) > 2
        assert [part["p"] + part["m"] + part["s"] for part in parts] == list(filter(None, old))[
            : len(parts)
        ]


def test_fill_in_the_middle_is_keyed_on_the_sample(fim):
    tokenizer, rows = fim
    whole = rows(steps=8, fim_rate=0.5)
    resumed = rows(steps=2, rows=2, consumed=3, ranks=dict(rank=1, world_size=2), fim_rate=0.5)
    assert resumed[:4] == [whole[i] for i in (5, 6, 9, 10)]
    text = tokenizer.decode([id for row in whole for id in row])
    assert 0.35 < text.count("<fim_prefix>") / (text.count(tokenizer.eos_token) + len(whole)) < 0.65


@needs_samples
def test_the_reference_script_needs_only_new_imports(tmp_path):
    for suffix in ("bin", "idx"):
        shutil.copy(
            SHARED / f"data/shards/meg-gpt2-openwebtext_text_document.{suffix}",
            tmp_path / f"a.{suffix}",
        )
    script = (SHARED / "reference" / "dolomite_megatron_dataloader.py").read_text()
    for old, new in [
        (r"dolomite_engine\.\w+", "tokenfeed.compat.dolomite"),
        (r"ProcessGroupManager, |from transformers .*?\n", ""),
        (r"assert \(.*?\n\):", "if True:"),
        (r"AutoTokenizer.from_pretrained\(.*?\)", "None"),
        (r"/proj-3500/\S*chunk\d", "a"),
    ]:
        script = re.sub(old, new, script, flags=re.DOTALL)
    script += "\nprint([len(train_dataloader), list(next(train_dataloader)['text'].shape)])"
    assert json.loads(run_python(script, cwd=tmp_path)) == [10050, [8, 2048]]
