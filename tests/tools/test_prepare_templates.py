"""Every stock chat template of TRL gives a right result, or a refusal with its cause."""

import json
import re
import warnings

import pytest

import tokenfeed
from support.preparing import (
    TEMPLATES,
    assistant,
    byte_tokenizer,
    call,
    shown,
    stock,
    template,
    trained,
    user,
    with_loss_marked,
)
from tokenfeed import ShardError

STOCK = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if "training" not in path.stem)
TYPES = {"city": {"type": "string", "description": "."}, "days": {"type": "integer"}}
TOOL = {
    "name": "SAIDlook",
    "description": ".",
    "parameters": {"type": "object", "properties": TYPES},
}
LOOK = call("SAIDlook", {"city": "SAIDoslo", "days": 4711})
AGAIN = call("SAIDlook", {"city": "SAIDrome", "days": 4712}, "bcdefghij")
RESULT = {"role": "tool", "content": "GIVENrain", "tool_call_id": "abcdefghi"}
ASK, ANSWER = user("GIVENone"), assistant("SAIDone")

# What starts with GIVEN must have no loss, and what starts with SAID or THOUGHT must have it.
CHATS = {
    "plain": [ASK, ANSWER],
    "turns": [ASK, ANSWER, user("GIVENtwo"), assistant("SAIDtwo")],
    "system": [{"role": "system", "content": "GIVENrule"}, ASK, ANSWER],
    "parts": [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in (ASK, ANSWER)],
    "reasoning": [ASK, assistant("SAIDone", reasoning_content="THOUGHTone")],
    "think tags": [ASK, assistant("<think>\nTHOUGHTone\n</think>\n\nSAIDone")],
    "call": [ASK, assistant(None, tool_calls=[LOOK])],
    "result": [ASK, assistant("", tool_calls=[LOOK]), RESULT, ANSWER],
    "text and call": [ASK, assistant("SAIDwait", tool_calls=[LOOK]), RESULT, ANSWER],
    "two calls": [
        ASK,
        assistant("", tool_calls=[LOOK, AGAIN]),
        RESULT,
        {**RESULT, "content": "GIVENsun", "tool_call_id": "bcdefghij"},
        ANSWER,
    ],
}
CALLS = {"call", "result", "text and call", "two calls"}
# What the common families' templates can't express. The first that fits a name holds.
BEYOND = {
    "llama3$|llama3_1_v2": CALLS,
    "llama3_": {"text and call", "two calls"},
    "qwen2$|qwen2_base|qwen2_5_vl": CALLS,
    "qwen": set(),
    "gemma$": {"system", *CALLS},
    "gemma3": CALLS,
    "gemma4": set(),
    "mistral_v3": {"system", *CALLS},
    "mistral$|mistral_v2": CALLS,
    "mistral": set(),
    "gptoss": {"two calls"},
    "glm": set(),
    # These close a turn only after its second call, and leave out a call that comes with text.
    "deepseek_r1|deepseekv3_v3": CALLS - {"two calls"},
    "deepseek": set(),
}
STOPS = (  # noqa: SIM905
    "</s> <|im_end|> <|eot_id|> <|eot|> <|end|> <|return|> <|call|> <end_of_turn> <turn|> <|user|> "
    "<|tool_response> <|observation|> <|END_OF_TURN_TOKEN|> <end_of_utterance> </assistant> "
    "<|content_model_end_sampling|> <\uff5cend▁of▁sentence\uff5c>"
).split()


def record(chat):
    tools = [{"type": "function", "function": TOOL}] if chat in CALLS else None
    return {"messages": CHATS[chat], "tools": tools}


def results(name, folder):
    """For each chat that was taken, its text; for the others, the cause; and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        corpus = tokenfeed.prepare(
            map(record, CHATS), folder, tokenizer=stock(name), skip_bad=True, workers=1
        )
    lists = (line for path in folder.glob("*.jsonl") for line in path.read_text().splitlines())
    refused = {list(CHATS)[bad["record"] - 1]: bad["cause"] for bad in map(json.loads, lists)}
    taken = [chat for chat in CHATS if chat not in refused]
    texts = dict(zip(taken, shown(corpus, stock(name)), strict=True))
    return texts, refused, " ".join(str(warning.message) for warning in caught)


def trls(name, chat):
    """The text with TRL's assistant mask, or None if it can't make one."""
    marked = TEMPLATES / f"{name}_training.jinja"
    source = marked.read_text() if marked.exists() else template(name)
    if "endgeneration" not in source:
        return None
    try:
        made = stock(name).apply_chat_template(
            CHATS[chat], record(chat)["tools"], None, source, return_assistant_tokens_mask=True
        )
    except Exception:
        return None
    return with_loss_marked(made["input_ids"], made["assistant_masks"], stock(name))


def without_known_differences(text):
    """The differences from TRL's masks that docs/preparing.md lists."""
    text = re.sub(r"«(<assistant>\n?|<\|start\|>assistant)", r"\1«", text)
    text = re.sub(r"«(\s*(<think>)?\s*</think>)", r"\1«", text)
    return [run.strip().removeprefix("<think>").strip() for run in trained(text)]


@pytest.mark.parametrize("name", STOCK)
def test_each_chat_is_right_or_refused(name, tmp_path):
    texts, refused, warned = results(name, tmp_path)
    assert {"plain", "turns", "parts"}.isdisjoint(refused)
    assert all(re.search("chat template.*--chat-template", cause) for cause in refused.values())
    for family, beyond in BEYOND.items():
        if re.match(family, name):
            assert refused.keys() == beyond
            break
    assert texts["parts"] == texts["plain"]

    for chat, text in texts.items():
        runs, bare = trained(text), re.sub("[«»]", "", text)
        for word in re.findall(r"(?:GIVEN|SAID|THOUGHT)[a-z]+|471\d", json.dumps(CHATS[chat])):
            if word not in bare and (
                word == "THOUGHTone" or (name, word) == ("gptoss", "SAIDwait")
            ):
                assert "drops some or all of their reasoning" in warned
            else:
                assert word in bare
                assert any(word in run for run in runs) != word.startswith("GIVEN"), text
        for run in runs:
            assert run.rstrip().endswith(tuple(STOPS)), text
            assert not re.match(r"(<[^>]*>)?(assistant|model)|\s*(<think>)?\s*</think>", run), text
        assert not re.search(r"\\\"city|'type'|(?<!GIVE)None", bare), (
            "JSON was quoted twice, or is Python's"
        )

        theirs = trls(name, chat)
        # This template's own marks leave its reasoning out, as its prompt turns thinking off.
        is_exception = "THOUGHT" in text and re.match("qwen3_5_nothink|laguna(_v2)?$", name)
        if theirs and re.sub("[«»]", "", theirs) == bare and not is_exception:
            assert without_known_differences(text) == without_known_differences(theirs)


@pytest.mark.parametrize(
    ("name", "chat", "end"),
    [
        ("qwen3", "plain", "assistant\n<think>\n\n</think>\n\n«SAIDone<|im_end|>\n»"),
        ("qwen3", "reasoning", "assistant\n«<think>\nTHOUGHTone\n</think>\n\nSAIDone<|im_end|>\n»"),
        ("glm5", "turns", "«SAIDone<|user|>»GIVENtwo<|assistant|></think>«SAIDtwo<|user|>»"),
        ("glm5", "call", "4711</arg_value></tool_call><|observation|>»"),
        ("llama3_1_v2", "plain",
         "«SAIDone<|eot_id|>»<|start_header_id|>assistant<|end_header_id|>\n\n"),
        ("gptoss", "think tags",
         "«<|channel|>analysis<|message|>THOUGHTone<|end|><|start|>assistant"
         "<|channel|>final<|message|>SAIDone<|return|>»"),
        ("gemma4", "result", '<tool_call|><|tool_response>»response:SAIDlook{value:<|"|>GIVENrain'
         '<|"|>}<tool_response|>«SAIDone<turn|>\n»'),
        ("idefics3", "plain",
         "GIVENone<end_of_utterance>\nAssistant:« SAIDone<end_of_utterance>\n»"),
    ],
)  # fmt: skip
def test_literal_cases(name, chat, end, tmp_path):
    corpus = tokenfeed.prepare([record(chat)], tmp_path, tokenizer=stock(name))
    assert shown(corpus, stock(name))[0].endswith(end)


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        ("{{ m.role }}: {{ m.content }}\n", "no stop token ends the turn"),
        ("{{ m.content[:5] }}</s>", "leaves out the text of message 1"),
        ("{{ m.content | replace('one', '') }}</s>", "changes the text of message 1"),
        ("{{ m.content }}{{ m.content | length }}</s>", "by its exact text"),
        ("{{ m.content }</s>", "refuses it"),
    ],
)
def test_a_template_that_spoils_a_chat_is_refused(turn, cause, tmp_path):
    tokenizer = byte_tokenizer("{% for m in messages %}" + turn + "{% endfor %}")
    with pytest.raises(ShardError, match=f"record 1: .*{cause}.*--chat-template.$"):
        tokenfeed.prepare([record("plain")], tmp_path, tokenizer=tokenizer)


def test_an_argument_that_a_template_leaves_out_is_noticed(tmp_path):
    tokenizer = byte_tokenizer(
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
        "{% for k, v in c.function.arguments.items() if v %} {{ k }}={{ v }}{% endfor %}"
        "{% endfor %}</s>{% endfor %}"
    )
    chat = [ASK, assistant("", tool_calls=[call("move", {"steps": 0})])]
    with pytest.raises(ShardError, match="leaves 'steps' out of a tool call"):
        tokenfeed.prepare([{"messages": chat}], tmp_path, tokenizer=tokenizer)
