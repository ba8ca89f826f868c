"""Each trained turn is one that a model would write, after the prompt that a server would give."""

import datetime
import json
import pickle

import pytest

from support.helpers import cli, contents_of, documents, weights
from support.preparing import assistant, call, chat_ids, shown, stock, trained, user
from tokenfeed import Corpus, ShardError, prepare
from tokenfeed._storage import disk

QWEN3 = stock("qwen3")
RAIN, WIND = call("rain", {"at": "Oslo"}, "r"), call("wind", {"at": "Rome"}, "w")
ASK, DONE = user("Weather?"), assistant("Wet and calm.")
PLANNED = assistant("", reasoning_content="Ask both.", tool_calls=[RAIN, WIND])
THOUGHTFUL = [
    user("Prime?"),
    assistant("7", reasoning_content="Odd."),
    user("Next?"),
    assistant("11", reasoning_content="Not 9."),
]


def result(text, **more):
    return {"role": "tool", "content": text, **more}


def bare(each):
    return json.dumps(each["function"])


IN_ORDER = [result("wet"), result("calm")]
WEATHER = [ASK, PLANNED, *IN_ORDER, DONE]


@pytest.mark.parametrize(
    "results",
    [
        [result("calm", tool_call_id="w"), result("wet", tool_call_id="r")],
        [result("calm", call_id="w"), result("wet")],
        [result("calm", id="w"), result("wet", id="message 7")],
        [result("calm", tool_name="wind"), result("wet", toolCallId="r")],
        [result("calm", name="wind"), result("wet", name="functions.rain")],
        [user([{"type": "tool_result", "tool_use_id": id, "content": text}
               for id, text in (("w", "calm"), ("r", "wet"))])],
    ],
)  # fmt: skip
def test_results_come_in_the_order_of_their_calls(made, results):
    corpus = made({"messages": [ASK, PLANNED, *results, DONE]}, QWEN3)
    assert documents(corpus) == [chat_ids(QWEN3, WEATHER)]


@pytest.mark.parametrize(
    "results",
    [
        [result("calm", tool_call_id="w")],
        [result("wet", tool_call_id="x"), result("calm")],
        [result("wet", tool_call_id="r")] * 2,
        [result("calm", name="wind")] * 2,
        [user("Hurry."), result("calm", tool_call_id="w")],
    ],
)
def test_a_result_that_would_pass_for_another_calls_is_refused(made, results):
    with pytest.raises(ShardError, match="don't answer the calls before them one by one"):
        made({"messages": [ASK, PLANNED, *results, DONE]}, QWEN3)


def harmony(channel, text, **more):
    return {"role": "assistant", "channel": channel, "content": [{"text": text}], **more}


@pytest.mark.parametrize(
    "turn",
    [
        [assistant("<think>\nAsk both.\n</think>"),
         *({"role": "tool_call", "content": bare(each)} for each in (RAIN, WIND))],
        [assistant(None, thinking="Ask both."), assistant(None, tool_calls=[RAIN]),
         assistant("", tool_calls=[WIND])],
        [assistant([{"type": "reasoning", "value": "Ask both."},
                    *({"type": "tool_call", "value": bare(each)} for each in (RAIN, WIND))])],
        [assistant([{"type": "thinking", "thinking": "Ask both.", "signature": "x"},
                    {"type": "tool_use", "id": "r", "name": "rain", "input": {"at": "Oslo"}},
                    {"type": "tool_use", "id": "w", "name": "wind", "input": {"at": "Rome"}}])],
        [harmony("analysis", "Ask both."),
         harmony("commentary", '{"at": "Oslo"}', recipient="functions.rain", content_type="json"),
         harmony("commentary", '{"at": "Rome"}', recipient="functions.wind")],
    ],
    ids=["ms-swift", "a message each", "LLaMA-Factory", "parts", "harmony"],
)  # fmt: skip
def test_a_turn_is_one_turn_however_it_is_stored(made, turn):
    corpus = made({"messages": [ASK, *turn, *IN_ORDER, DONE]}, QWEN3)
    assert documents(corpus) == [chat_ids(QWEN3, WEATHER)]
    assert [run.count("<|im_end|>") for run in trained(shown(corpus, QWEN3)[0])] == [1, 1]


def test_text_beside_a_call_or_before_the_answer_is_of_the_same_turn(made):
    def made_of(*turn):
        return documents(made({"messages": [ASK, *turn]}))

    together = made_of(assistant("Wait.", tool_calls=[RAIN]), result("wet"), DONE)
    apart = [assistant("Wait."), assistant("", tool_call=RAIN)]
    for turn in (apart, apart[::-1]):
        assert made_of(*turn, result("wet"), DONE) == together
    preamble = made_of(harmony("commentary", "Well."), harmony("final", "Wet."))
    assert preamble == made_of(assistant("Well.\n\nWet."))


def test_two_answers_stay_two_turns_and_one_turn_has_one_weight(made):
    [text] = shown(
        made({"messages": [ASK, assistant("Wet."), assistant("Calm.")]}), stock("qwen2_5")
    )
    assert trained(text) == ["Wet.<|im_end|>\n", "Calm.<|im_end|>\n"]
    with pytest.raises(ShardError, match="different weights"):
        made({"messages": [ASK, assistant("Wait."), assistant("", tool_calls=[RAIN], loss=0)]})


def test_a_turn_that_the_template_would_rewrite_gets_its_own_document(made, capsys):
    corpus = made({"messages": THOUGHTFUL, "n": 5}, QWEN3, id_key="n")
    start = "<|im_start|>user\nPrime?<|im_end|>\n<|im_start|>assistant\n"
    assert shown(corpus, QWEN3) == [
        start + "«<think>\nOdd.\n</think>\n\n7<|im_end|>\n»",
        start + "7<|im_end|>\n<|im_start|>user\nNext?<|im_end|>\n<|im_start|>assistant\n"
        "«<think>\nNot 9.\n</think>\n\n11<|im_end|>\n»",
    ]
    assert [corpus.document_id(i) for i in (0, 1)] == ["5", "5"]
    assert "1 chat(s) became several documents" in capsys.readouterr().err

    whole = made({"messages": THOUGHTFUL}, QWEN3, whole_chats=True)
    assert documents(whole) == [chat_ids(QWEN3, THOUGHTFUL)]
    untrained = [THOUGHTFUL[0], THOUGHTFUL[1] | {"weight": 0}, *THOUGHTFUL[2:]]
    assert shown(made({"messages": untrained}, QWEN3), QWEN3) == shown(corpus, QWEN3)[1:]


def test_a_pair_is_never_divided(made):
    late = {"chosen": THOUGHTFUL, "rejected": [*THOUGHTFUL[:3], assistant("9")]}
    assert made(late, QWEN3).num_documents == 1
    early = {"chosen": THOUGHTFUL, "rejected": [THOUGHTFUL[0], assistant("8")]}
    with pytest.raises(ShardError, match=r"never divided.*--whole-chats"):
        made(early, QWEN3)
    assert made(early, QWEN3, whole_chats=True).num_documents == 1


@pytest.mark.parametrize(
    ("turn", "name"),
    [
        (assistant("7", thinking="Odd."), "thinking"),
        (
            assistant([{"type": "reasoning", "text": "Odd."}, {"type": "text", "text": "7"}]),
            "reasoning",
        ),
        (assistant("<think>Odd.</think>\n7"), "think"),
    ],
)
@pytest.mark.parametrize("whole_chats", [False, True])
def test_reasoning_that_a_template_never_shows_is_an_error(made, turn, name, whole_chats):
    tokenizer, record = stock("deepseek_r1_distill_v2"), {"messages": [ASK, turn]}
    with pytest.raises(
        ShardError, match=f"leaves out the reasoning of message 2.*--ignore {name}\\."
    ):
        made(record, tokenizer, whole_chats=whole_chats)
    plain = made({"messages": [ASK, assistant("7")]}, tokenizer)
    assert documents(made(record, tokenizer, ignore=name)) == documents(plain)


CHATS = [{"n": n, "messages": (THOUGHTFUL * 2)[: 2 + 2 * (n % 4)]} for n in range(12)]


def ids(corpus):
    return [corpus.document_id(i) for i in range(corpus.num_documents)]


@pytest.mark.parametrize("format", ["megatron", "raw"])
def test_a_chats_documents_stay_in_one_shard_and_one_part_of_a_split(made, tmp_path, format):
    corpus = made(CHATS, QWEN3, id_key="n", shard_tokens=400, format=format)
    assert ids(corpus) == [str(n) for n in range(12) for _ in range(1 + n % 4)]
    shards = [set(ids(Corpus(shard.path))) for shard in corpus.shards]
    assert sum(map(len, shards)) == 12 < 2 * len(shards) + 1

    folder = corpus.shards[0].path.parent
    assert "no damage" in cli("verify", folder)
    cli("convert", folder, "--out", tmp_path / "copy", "--shard-tokens", 1000)
    for each in (corpus, Corpus(tmp_path / "copy"), pickle.loads(pickle.dumps(corpus))):
        for share in range(10, 60):
            first, rest = each.split(share, 100 - share)
            parts = [first, *rest.split(share, 60)]
            assert [id for part in parts for id in ids(part)] == ids(corpus)
            assert sum(len(set(ids(part))) for part in parts) == 12


def test_a_job_continues_between_chats(tmp_path, monkeypatch):
    options = dict(tokenizer=QWEN3, shard_tokens=400, workers=1)
    expected, real, calls = prepare(CHATS, tmp_path / "a", **options), disk.write_json, []

    def failing_once(path, value):
        if calls.append(path) or len(calls) == 5:
            raise ShardError("full")
        real(path, value)

    monkeypatch.setattr(disk, "write_json", failing_once)
    with pytest.raises(ShardError, match="full"):
        prepare(CHATS, tmp_path / "b", **options)
    assert weights(prepare(CHATS, tmp_path / "b", **options)) == weights(expected)
    assert contents_of(tmp_path / "b") == contents_of(tmp_path / "a")


@pytest.mark.parametrize(
    ("name", "form"),
    [("llama3_2", "%d %b %Y"), ("gptoss", "%Y-%m-%d"), ("muse_glimmer", "%Y-%m-%d")],
)
def test_the_date_is_fixed_unless_the_record_gives_one(made, name, form):
    given = {"chat_template_kwargs": {"current_date": "2031-02-03"}}
    for more, date in (({}, (2024, 7, 26)), (given, (2031, 2, 3))):
        [text] = shown(made({"messages": [ASK, DONE], **more}, stock(name)), stock(name))
        assert datetime.date(*date).strftime(form) in text
