"""Every chat template of TRL gives what a server would see, or a refusal with its cause."""

import collections
import contextlib
import json
import re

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

STOCK = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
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
    "reasoning twice": [
        ASK,
        assistant("SAIDone", reasoning_content="THOUGHTone"),
        user("GIVENtwo"),
        assistant("SAIDtwo", reasoning_content="THOUGHTtwo"),
    ],
    "reasoned call": [
        ASK,
        assistant("", tool_calls=[LOOK], reasoning_content="THOUGHTone"),
        RESULT,
        assistant("SAIDtwo", reasoning_content="THOUGHTtwo"),
    ],
    "more after": [ASK, ANSWER, user("GIVENtwo")],
}
CALLS = {"call", "result", "text and call", "two calls"}
REASONING = {"reasoning", "think tags", "reasoning twice", "reasoned call"}
# What the common families' templates can't express, apart from reasoning.
# The first that fits a name holds.
BEYOND = {
    "llama3$|llama3_1_v2": CALLS,
    "llama3_": {"text and call", "two calls"},
    "qwen2$|qwen2_base|qwen2_5_vl": CALLS,
    "qwen": set(),
    "gemma$": {"system", *CALLS},
    "gemma3": CALLS,
    "gemma4_v[26]": set(),
    "gemma4": {"text and call"},  # They move that text to after the result.
    "mistral_v3": {"system", *CALLS},
    "mistral$|mistral_v2": CALLS,
    "mistral": set(),
    "gptoss": {"two calls"},
    "glm": set(),
    "deepseek_r1|deepseekv3": CALLS,  # They don't show the tools.
    "deepseek": set(),
}
STOPS = (  # noqa: SIM905
    "</s> <|im_end|> <|eot_id|> <|eot|> <|end|> <|return|> <|call|> <end_of_turn> <turn|> <|user|> "
    "<|tool_response> <|observation|> <|END_OF_TURN_TOKEN|> <end_of_utterance> </assistant> "
    "<|content_model_end_sampling|> <\uff5cend▁of▁sentence\uff5c>"
).split()


def record(chat):
    tools = [{"type": "function", "function": TOOL}] if "call" in str(CHATS[chat]) else None
    return {"id": chat, "messages": CHATS[chat], "tools": tools}


def results(name, folder):
    """For each chat that was taken, its documents; and for the others, the cause."""
    options = dict(tokenizer=stock(name), id_key="id", skip_bad=True, workers=1)
    corpus = tokenfeed.prepare(map(record, CHATS), folder, **options)
    lists = (line for path in folder.glob("*.jsonl") for line in path.read_text().splitlines())
    refused = {list(CHATS)[bad["record"] - 1]: bad["cause"] for bad in map(json.loads, lists)}
    texts = collections.defaultdict(list)
    for i, text in enumerate(shown(corpus, stock(name))):
        texts[corpus.document_id(i)].append(text)
    return dict(texts), refused


def undated(text):
    return re.sub(r"\d{4}-\d\d-\d\d|\d\d \w{3} \d{4}", "DATE", text)


def servers_prompts(name, chat, turn):
    """What transformers gives before that message, with thinking as it comes, off and on."""
    # Some templates read the reasoning from "thinking", where transformers 4 doesn't copy it.
    before = [
        m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m
        for m in CHATS[chat][:turn]
    ]
    for as_parts in (False, True):
        messages = [
            m | {"content": [{"type": "text", "text": m["content"]}]} if as_parts else m
            for m in before
        ]
        for switches in ({}, *({"enable_thinking": on, "thinking": on} for on in (False, True))):
            with contextlib.suppress(Exception):
                options = dict(add_generation_prompt=True, tokenize=False, **switches)
                yield undated(
                    stock(name).apply_chat_template(messages, record(chat)["tools"], **options)
                )


def with_each_loss_after(texts):
    """For each stretch with loss, the text before it."""
    for text in texts:
        yield from (
            undated(re.sub("[«»]", "", text[: found.start()])) for found in re.finditer("«", text)
        )


def trls(name, chat):
    """The text with TRL's assistant mask, or None if it can't make one."""
    marked = TEMPLATES / f"{name}_training.jinja"
    source = marked.read_text() if marked.exists() else template(name)
    if "endgeneration" not in source:
        return None
    options = dict(chat_template=source, return_dict=True, return_assistant_tokens_mask=True)
    try:
        made = stock(name).apply_chat_template(CHATS[chat], record(chat)["tools"], **options)
    except Exception:
        return None
    return with_loss_marked(made["input_ids"], made["assistant_masks"], stock(name))


def without_known_differences(text):
    """The differences from TRL's masks that docs/internals/prepare.md lists."""
    text = re.sub(r"«(<assistant>\n?|<\|start\|>assistant)", r"\1«", text)
    text = re.sub(r"«(\s*(<think>)?\s*</think>)", r"\1«", text)
    return [run.strip().removeprefix("<think>").strip() for run in trained(text)]


@pytest.mark.parametrize("name", STOCK)
def test_each_chat_is_right_or_refused(name, tmp_path):
    texts, refused = results(name, tmp_path)
    assert {"plain", "turns", "parts", "more after"}.isdisjoint(refused)
    assert all(re.search("chat template.*--chat-template", cause) for cause in refused.values())
    for family, beyond in BEYOND.items() if "training" not in name else ():
        if re.match(family, name):
            assert refused.keys() - REASONING == beyond
            break
    if re.fullmatch("qwen3|qwen3_[568].*|gptoss|glm.*|deepseek_r1_distill", name):
        assert refused.keys() & REASONING == ({"reasoned call"} if "r1" in name else set())
    assert texts.pop("parts") == texts["plain"]

    for chat, documents in texts.items():
        runs = [run for text in documents for run in trained(text)]
        bare = re.sub("[«»]", "", documents[-1])
        turns = [i for i, message in enumerate(CHATS[chat]) if message["role"] == "assistant"]
        said = json.dumps(CHATS[chat][: turns[-1] + 1])
        for word in set(re.findall(r"(?:GIVEN|SAID|THOUGHT)[a-z]+|471\d", said)):
            if word.startswith("GIVEN"):
                assert (word in bare, word in "".join(runs)) == (True, False), documents
            else:
                assert sum(word in run for run in runs) == 1, documents
        for run in runs:
            assert run.rstrip().endswith(tuple(STOPS)), documents
        for turn, head in zip(turns, with_each_loss_after(documents), strict=True):
            prompts = servers_prompts(name, chat, turn)
            rests = (head[len(prompt) :] for prompt in prompts if head.startswith(prompt))
            assert any(re.fullmatch(r"(\s*(<think>\s*)?</think>\s*)?", rest) for rest in rests), (
                head,
                list(servers_prompts(name, chat, turn)),
            )
        assert not re.search(r"\\\"city|'type'|(?<!GIVE)None", bare), (
            "JSON was quoted twice, or is Python's"
        )

        theirs = trls(name, chat)
        # This template's own marks leave its reasoning out, as its prompt turns thinking off.
        is_exception = "THOUGHT" in bare and re.match("qwen3_5_nothink|laguna", name)
        # After a result, this one's prompt lacks the turn's header, so the model must write that.
        is_exception = is_exception or ("diffusion" in name and "GIVENrain" in bare)
        if theirs and [re.sub("[«»]", "", theirs)] == [bare] * len(documents) and not is_exception:
            assert without_known_differences(documents[0]) == without_known_differences(theirs)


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
        ("deepseek_r1_distill", "reasoning",
         "<think>\n«THOUGHTone\n</think>\n\nSAIDone<\uff5cend▁of▁sentence\uff5c>»"),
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
