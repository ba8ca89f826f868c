"""Each shape in which people keep fine-tuning data gives the tokens of its plainest form."""

import csv
import datetime
import json
import math

import pyarrow
import pyarrow.parquet
import pytest

from support.helpers import cli, documents, plain, weights
from support.preparing import (
    TEMPLATES,
    assistant,
    byte_tokenizer,
    call,
    chat_ids,
    shown,
    stock,
    texts,
    trained,
    user,
)
from support.shards import GPT2, SMOL
from tokenfeed import ConfigError, Corpus, Loader, ShardError

QWEN = stock("qwen2_5")
HI = [user("Hi."), assistant("Yes?")]
RULE = {"role": "system", "content": "Be terse."}
SUM = {"name": "sum", "parameters": {"type": "object", "properties": {"x": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": SUM}]
SUMMED = [
    user("Sum."),
    assistant("", tool_calls=[call("sum", {"x": 3})]),
    {"role": "tool", "content": '{"total": 3}'},
    assistant("3"),
]


def pair_of(corpus):
    return plain(next(Loader(corpus, seq_len=200, batch_size=1, packing="single")))


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def sharegpt(*turns):
    return [{"from": who, "value": said} for who, said in zip(turns[::2], turns[1::2], strict=True)]


@pytest.mark.parametrize(
    ("record", "options", "messages"),
    [
        ({"conversations": sharegpt("human", "Hi.", "gpt", "Yes?")}, {}, HI),
        ({"conversation": HI}, {}, HI),
        ({"dialogue": json.dumps(HI)}, {"messages_key": "dialogue"}, HI),
        ({"messages": [user("Hi.", role="Human"), assistant("Yes?", role="gpt")]}, {}, HI),
        ({"messages": [user(parts("H", "i.")), assistant(parts("Yes?"))]}, {}, HI),
        ({"question": "Hi.", "answer": "Yes?"}, {"chat": True}, HI),
        ({"q": "Hi.", "a": "Yes?"}, {"chat": True, "prompt_key": "q", "completion_key": "a"}, HI),
        ({"instruction": "Hi.", "input": "", "output": "Yes?"}, {"chat": True}, HI),
        ({"system": "", "messages": HI}, {}, HI),
        ({"system": "Be terse.", "messages": HI}, {}, [RULE, *HI]),
        ({"system": "Be terse.", "messages": [RULE, *HI]}, {}, [RULE, *HI]),
        ({"system_prompt": "Be terse.", "prompt": "Hi.", "completion": "Yes?"}, {}, [RULE, *HI]),
        ({"messages": [{**RULE, "role": "developer"}, *HI]}, {}, [RULE, *HI]),
    ],
)  # fmt: skip
def test_chats(made, record, options, messages):
    [text] = shown(corpus := made(record, **options), QWEN)
    assert documents(corpus) == [chat_ids(QWEN, messages)]
    assert trained(text) == ["Yes?<|im_end|>\n"]


@pytest.mark.parametrize(
    "calling",
    [
        assistant(None, tool_calls=[call("sum", '{"x":3}')]),
        assistant("", tool_calls=json.dumps([{"name": "sum", "arguments": {"x": 3}}])),
        assistant(None, function_call={"name": "sum", "arguments": '{"x": 3}'}),
        *sharegpt("function_call", '{"name": "sum", "arguments": {"x": 3}}'),
    ],
)
def test_tool_calls(made, calling):
    result = {"from": "observation", "value": {"total": 3}}
    corpus = made({"messages": [SUMMED[0], calling, result, SUMMED[3]], "tools": json.dumps(TOOLS)})
    assert documents(corpus) == [chat_ids(QWEN, SUMMED, tools=TOOLS)]
    assert trained(shown(corpus, QWEN)[0]) == [
        '<tool_call>\n{"name": "sum", "arguments": {"x": 3}}\n</tool_call><|im_end|>\n',
        "3<|im_end|>\n",
    ]


def test_results_without_ids_answer_the_calls_in_order(made):
    calls = [{"name": name, "arguments": {}} for name in ("left", "right")]
    turns = sharegpt("human", "Go.", "function_call", json.dumps(calls), "tool", "a", "tool", "b")
    [text] = shown(made({"conversations": turns}, stock("gemma4")), stock("gemma4"))
    assert 'response:left{value:<|"|>a' in text
    assert 'response:right{value:<|"|>b' in text


def test_a_table_gives_the_tokens_of_the_same_records_as_json(made, tmp_path):
    other = [user("Say."), assistant("", tool_calls=[call("say", {"word": "hi"})])]
    say = {"name": "say", "parameters": {"type": "object", "properties": {"word": {"x": None}}}}
    records = [
        {"messages": SUMMED, "tools": TOOLS},
        {"messages": other, "tools": [{"type": "function", "function": say}]},
    ]
    stored = json.loads(json.dumps(records))
    for record in stored:
        inner = record["tools"][0]["function"]["parameters"]
        inner["properties"] = json.dumps(inner["properties"])
    struct, text = pyarrow.struct, pyarrow.string()
    parameters = struct({"type": text, "properties": pyarrow.json_()})
    tool = struct({"type": text, "function": struct({"name": text, "parameters": parameters})})
    table = pyarrow.Table.from_pylist(stored)
    table = table.set_column(1, "tools", table["tools"].cast(pyarrow.list_(tool)))
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet")
    assert documents(made(path)) == documents(made(records))


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        ({"weight": 0.5}, {"weight": 2}, [0.5, 2]),
        ({"train": False}, {"train": True}, [0, 1]),
        ({"loss_weight": 0.0}, {"weight": None}, [0, 1]),
    ],
)
def test_each_turn_has_its_weight(made, first, last, expected):
    corpus = made({"messages": [HI[0], assistant("~", **first), HI[0], assistant("^", **last)]})
    by_token = dict(zip(documents(corpus)[0][1:], weights(corpus)[0], strict=True))
    assert [by_token[id] for id in QWEN.encode("~^")] == expected


def test_the_template_gets_the_records_variables(made):
    record = {"messages": HI, "chat_template_kwargs": {"reasoning_effort": "low"}}
    assert "Reasoning: low" in shown(made(record, stock("gptoss")), stock("gptoss"))[0]


def test_another_template_can_keep_the_reasoning(made):
    thinking = assistant("<think>\nHm.\n</think>\n\nYes?")
    record = {"messages": [HI[0], thinking] * 2}
    corpus = made(record, stock("qwen3"), chat_template=TEMPLATES / "qwen3_training.jinja")
    [text] = shown(corpus, stock("qwen3"))
    assert trained(text) == [thinking["content"] + "<|im_end|>\n"] * 2


@pytest.mark.parametrize(
    ("record", "options", "flag", "expected"),
    [
        ({"messages": HI, "tools": TOOLS}, {"ignore": "tools"}, "--ignore tools", "Yes?"),
        (
            {"messages": [*HI, {"role": "asistant", "content": "No."}]},
            {"allow": "roles"},
            "--allow roles",
            "Yes?",
        ),
        (
            {"prompt": "Context.", "completion": HI},
            {"messages_key": "completion"},
            "--messages-key completion",
            "Yes?",
        ),
        (
            {"prompt": "Invent one.", "completion": repr(HI)},
            {"allow": "lists"},
            "--allow lists",
            repr(HI),
        ),
        (
            {"prompt": " ", "completion": "Yes?"},
            {"allow": "promptless"},
            "--prompt-key.*--allow promptless",
            "Yes?",
        ),
        (
            {"prompt": "Context.", "chosen": HI, "rejected": [HI[0], assistant("No.")]},
            {"ignore": "prompt"},
            "--ignore prompt",
            "Yes?",
        ),
        (
            {"prompt": "Any tree?", "chosen": "Any tree? Oak", "rejected": "Any tree? Cat"},
            {"allow": "repeats"},
            "--allow repeats",
            "Any tree? Oak",
        ),
    ],
)
def test_a_doubt_is_an_error_that_one_option_settles(made, record, options, flag, expected):
    smol = stock("smollm2")
    with pytest.raises(ShardError, match=f"record 1: .*{flag}"):
        made(record, smol, chat=True)
    corpus = made(record, smol, chat=True, **options)
    said = (
        scored(corpus, "chosen", smol) if "chosen" in record else trained(shown(corpus, smol)[0])[0]
    )
    assert said == expected + "<|im_end|>\n"


def test_a_prompt_that_both_strings_repeat_is_there_once(made):
    twice = {"prompt": "Any tree?", "chosen": "Any tree? Oak", "rejected": "Any tree? Cat"}
    once = {"prompt": "Any tree?", "chosen": " Oak", "rejected": " Cat"}
    assert pair_of(made(twice, "bytes")) == pair_of(made(once, "bytes"))


def test_records_with_nothing_to_learn_are_left_out_and_counted(made, capsys):
    answers = ["", " \n", "</s>", [assistant("")], [assistant("<think>Hm.</think>")], "Yes?"]
    corpus = made([{"prompt": "Hi.", "completion": answer} for answer in answers])
    assert shown(corpus, QWEN) == ["Hi.«Yes?</s>»"]
    assert "0 bad records, 5 empty ones" in capsys.readouterr().err

    sides = [("a", "a"), ("a", "a</s>"), (HI, HI), ("", "a"), ("a", "")]
    corpus = made([{"prompt": "Hi.", "chosen": one, "rejected": other} for one, other in sides])
    assert (corpus.num_documents, scored(corpus, "rejected")) == (1, "</s>")
    assert "1 empty ones, 3 pairs with equal sides" in capsys.readouterr().err

    [text] = shown(made({"messages": [HI[0], assistant(""), *HI]}), QWEN)
    assert trained(text) == ["Yes?<|im_end|>\n"]
    assert "1 chat(s) have an empty answer" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [user([{"type": "image"}]), HI[1]]}, "message 1 .*a part that is not text"),
        ({"messages": [HI[0], assistant(True)]}, "message 2 .*a part that is not text"),
        ({"messages": [HI[0], assistant(None)]}, "has no text"),
        ({"conversations": sharegpt("alice", "Hi.", "gpt", "Yes?")}, "is from 'alice'"),
        ({"messages": [{"role": "narrator", "content": "x"}, *HI]}, "the role 'narrator'"),
        ({"messages": [HI[0], assistant("", tool_calls=[call("f", "{x")])]}, "not valid JSON"),
        ({"messages": [HI[0], assistant("", tool_calls=[call("f", [1])])]}, "not an object"),
        ({"messages": [HI[0], assistant("", tool_calls=[{"name": "f", "x": 1}])]}, "without 'arg"),
        ({"messages": [HI[0], assistant("x", weight=-1)]}, "-1 as its 'weight'"),
        ({"messages": [HI[0], assistant("x", train="no")]}, "'no' as its 'train'"),
        ({"messages": [HI[0], assistant("x", train=False)]}, "none of its tokens would have loss"),
        ({"messages": HI, "chat_template_kwargs": {"messages": HI}}, "may not set 'messages'"),
        ({"messages": HI, "tools": "some"}, "'tools' is 'some', not a list"),
        ({"messages": [HI[0], assistant(None, function_calls="f()")]}, "has no tool calls"),
        ({"messages": HI, "system": 5}, "'system' is 5, not text"),
        ({"prompt": "1+1=", "completion": "3", "label": False}, "KTO"),
        ({"query": "1+1?", "chosen": "It is 2", "rejected": "It is 3"}, "'query'.*--prompt-key"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "ref_chosen_logps": -1}, "both be finite"),
    ],
)  # fmt: skip
def test_a_value_that_is_not_understood_is_a_bad_record(made, record, cause):
    with pytest.raises(ShardError, match=f"record 1: .*{cause}"):
        made(record)


def test_instructions(made):
    records = [
        {"instruction": "Shout.", "input": "psst", "output": "PSST"},
        {"instruction": "Shout.", "context": "", "response": "HEY"},
        {"instruction": "Shout.", "output": "HEY", "text": "All of it."},
        {"system": "Be terse.", "prompt": "1+1=", "completion": "2", "label": True},
    ]
    expected = ["Shout.\n\npsstPSST$", "Shout.HEY$", "All of it.$", "Be terse.\n\n1+1=2$"]
    assert texts(corpus := made(records, "bytes")) == expected
    assert list(map(sum, weights(corpus))) == [5, 4, 10, 2]
    named = made(records[0], "bytes", prompt_key="instruction", completion_key="output")
    assert texts(named) == expected[:1]


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"system": "Be terse.", "question": "Hi.", "chosen": "Yes?", "rejected": "No."}, {}),
        ({"system": "Be terse.", "q": "Hi.", "w": "Yes?", "l": "No."},
         {"prompt_key": "q", "chosen_key": "w", "rejected_key": "l"}),
        ({"system": "Be terse.", "prompt": "\n\nHuman: Hi.\n\nAssistant:", "chosen": " Yes?",
          "rejected": " No."}, {"chat": True}),
        ({"conversations": sharegpt("system", "Be terse.", "human", "Hi."),
          "chosen": sharegpt("gpt", "Yes?")[0], "rejected": sharegpt("gpt", "No.")[0]}, {}),
        ({"system": "Be terse.", "chosen": "\n\nHuman: Hi.\n\nAssistant: Yes?",
          "rejected": "\n\nHuman: Hi.\n\nAssistant: No."}, {"chat": True}),
    ],
)  # fmt: skip
def test_pairs_as_chats(made, record, options):
    whole = {"prompt": [RULE, HI[0]], "chosen": HI[1:], "rejected": [assistant("No.")]}
    assert pair_of(made(record, **options)) == pair_of(made(whole))


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [
        ("\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:", " It is so.", " It is not."),
        ("The sky is", " blue.", " blank."),
    ],
)
def test_a_pairs_prompt_may_be_its_common_start(made, prompt, chosen, rejected):
    joined = made({"chosen": prompt + chosen, "rejected": prompt + rejected}, "bytes")
    apart = made({"prompt": prompt, "chosen": chosen, "rejected": rejected}, "bytes")
    assert pair_of(joined) == pair_of(apart)


def test_stored_reference_log_probabilities_reach_the_batch(made, tmp_path):
    record = {"prompt": "a", "chosen": "b", "rejected": "c"}
    scored = record | {"ref_chosen_logps": -0.25, "ref_rejected_logps": -7}
    with (table := tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([scored, scored.values()])
    for source in (scored, table):
        batch = pair_of(made(source, "bytes"))
        assert batch["reference_chosen_logps"] + batch["reference_rejected_logps"] == [-0.25, -7]
    with pytest.raises(ShardError, match=r"record 2: the first .* with reference log-prob"):
        made([scored, record], "bytes")


def test_both_sides_are_scored_from_where_their_ids_part(made, tokenizers):
    smol, folder = tokenizers(SMOL)
    batch = pair_of(made({"prompt": 'Say "no."', "chosen": "No", "rejected": '"Yes"'}, folder))
    scored = [[t for t in batch[f"{side}_targets"][0] if t >= 0] for side in ("chosen", "rejected")]
    assert list(map(smol.decode, scored)) == ['."No<|im_end|>', '.""Yes"<|im_end|>']


def test_marks_that_a_text_already_has_are_not_doubled(made):
    tokenizer = byte_tokenizer(adds_bos=True)
    records = [
        {"text": "<s>Rain.</s>"},
        {"text": "Rain."},
        {"prompt": "<s>Ra", "completion": "in.</s>"},
    ]
    assert shown(made(records, tokenizer), tokenizer) == ["<s>«Rain.</s>»"] * 2 + ["<s>Ra«in.</s>»"]


def test_the_end_of_plain_documents_can_be_chosen(made):
    corpus = made([{"text": "ab"}, {"prompt": "a", "completion": "b"}], eos_token="<|im_end|>")
    assert shown(corpus, QWEN) == ["a«b<|im_end|>»"] * 2
    with pytest.raises(ConfigError, match=r"'<eos>', which is not one token.*'</s>'"):
        made({"text": "a"}, eos_token="<eos>")


def test_the_summary(tmp_path, tokenizers):
    rows = [{"instruction": "Say\x1b[b]", "output": " yes", "url": "x"}, {"other": 1}, {"text": ""}]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    out = tmp_path / "out"
    printed = cli("prepare", path, "--out", out, "--tokenizer", tokenizers(GPT2)[1], "--skip-bad")
    facts = {line[:11].strip(): line[11:] for line in printed.splitlines()}
    assert (
        facts["shape"] == "1 as prompt and completion, joined as plain text (instruction, output)"
    )
    assert (facts["not used"], facts["first"]) == ("url", "Say\\x1b[b]« yes<|endoftext|>»")
    assert facts["with loss"] == f"{2 / Corpus(out).num_tokens:.1%} of the tokens"
    listed = out / "tokenfeed.skipped-00000.jsonl"
    assert facts["skipped"] == f"1 bad records, 1 empty ones; the bad ones are listed in {listed}"
    assert json.loads(listed.read_text()).items() >= {"file": str(path), "line": 2}.items()
    assert Corpus(out / "*").num_tokens == Corpus(out).num_tokens


def scored(corpus, side, tokenizer=QWEN):
    batch = next(Loader(corpus, seq_len=400, batch_size=1, packing="single"))
    return tokenizer.decode([id for id in batch[f"{side}_targets"][0].tolist() if id >= 0])


def test_sides_that_part_before_the_answer_have_loss_only_on_that(made):
    chosen = [{**RULE, "content": "Be kind."}, *HI]
    corpus = made({"prompt": HI[:1], "chosen": chosen, "rejected": [RULE, HI[0], assistant("No.")]})
    assert [scored(corpus, s) for s in ("chosen", "rejected")] == [
        "Yes?<|im_end|>\n",
        "No.<|im_end|>\n",
    ]
    qwen3, thinking = stock("qwen3"), assistant("Yes?", reasoning_content="Hm.")
    corpus = made({"prompt": HI[:1], "chosen": [thinking], "rejected": "No."}, qwen3)
    assert scored(corpus, "rejected", qwen3) == "No.<|im_end|>\n"


@pytest.mark.parametrize(
    ("prompt", "start"), [([RULE, HI[0]], [HI[0]]), ("Hi.", [RULE]), ("Hi.", [RULE, HI[0]])]
)
def test_only_what_a_reply_repeats_is_dropped_from_the_prompt(made, prompt, start):
    whole = [chat_ids(QWEN, [RULE, *HI])]
    assert documents(made({"prompt": prompt, "completion": [*start, HI[1]]})) == whole
    pair = made(
        {"prompt": prompt, "chosen": [*start, HI[1]], "rejected": [*start, assistant("No.")]}
    )
    assert documents(pair)[0][: len(whole[0])] == whole[0]


@pytest.mark.parametrize("answer", ["Cut <think> and </think> out.", "Split at </think> here."])
def test_an_answer_that_mentions_the_end_of_reasoning(made, answer):
    record = {"messages": [HI[0], assistant(answer)]}
    assert trained(shown(made(record), QWEN)[0]) == [f"{answer}<|im_end|>\n"]
    # Where the tags are special tokens, they stay text, and the template doesn't see them.
    assert trained(shown(made(record, stock("qwen3")), stock("qwen3"))[0]) == [
        f"{answer}<|im_end|>\n"
    ]
    with pytest.raises(ShardError, match=r"record 1: the chat template .*message 2"):
        made(record, stock("qwen3"), split_special=False)


def test_results_within_the_assistants_message_have_no_loss(made):
    results = [{"name": "sum", "response": {"total": "three"}}]
    turn = assistant("Done.", tool_calls=SUMMED[1]["tool_calls"], tool_responses=results)
    [text] = shown(made({"messages": [SUMMED[0], turn]}, stock("gemma4")), stock("gemma4"))
    assert "three" in text
    assert trained(text) == [
        "<|tool_call>call:sum{x:3}<tool_call|><|tool_response>",
        "Done.<turn|>\n",
    ]


@pytest.mark.parametrize("name", ["llama3_1", "gptoss_training", "qwen2_5"])
def test_a_result_that_is_data_is_json_once_and_tools_may_be_bare(made, name):
    result = {"role": "function", "content": [{"type": "file", "size": 3}]}
    tools = [{**SUM, "description": "Sums."}]
    corpus = made({"messages": [*SUMMED[:2], result, SUMMED[3]], "tools": tools}, stock(name))
    [text] = shown(corpus, stock(name))
    assert ('[{"type": "file", "size": 3}]' in text, "Sums." in text) == (True, True)
    assert [run for run in trained(text) if "file" in run] == []
    assert len(trained(text)) == 2


def test_only_cells_that_are_messages_are_parsed(made, tmp_path):
    with (table := tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([("prompt", "completion"), ("a", '[{"from": "A", "to": "B"}]')])
    assert texts(made(table, "bytes")) == ['a[{"from": "A", "to": "B"}]$']


def test_values_as_pandas_and_datasets_give_them(made):
    record = {"instruction": "a", "input": math.nan, "context": "b", "output": "c"}
    assert texts(made(record, "bytes")) == ["a\n\nbc$"]
    dated = [{**HI[0], "time": datetime.datetime(2024, 1, 2)}, HI[1]]
    assert documents(made({"messages": dated})) == documents(made({"messages": HI}))


def test_text_that_has_been_through_a_template_gives_no_warning(made):
    text = QWEN.apply_chat_template(HI, tokenize=False)
    assert documents(made({"text": text})) == [[*QWEN.encode(text), QWEN.eos_token_id]]


def test_variables_that_the_template_never_reads_are_listed(made, caplog):
    with caplog.at_level("INFO", "tokenfeed"):
        made({"messages": HI, "chat_template_kwargs": {"persona": "pirate", "extra_tools": []}})
    assert "not used: persona of chat_template_kwargs\n" in caplog.text
