"""Renders messages with a chat template, spelled in the way that the template wants them."""

import contextlib
import datetime
import itertools
import json
import re
import signal
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from tokenfeed._base import extras
from tokenfeed._tools.prepare.chat import turns
from tokenfeed._tools.prepare.chat.messages import Call, Message
from tokenfeed._tools.prepare.columns import REASONING_KEYS
from tokenfeed._tools.prepare.records import BadRecordError, OptionError, to_json
from tokenfeed._tools.tokenizers import any_of

# Finds the '/nothink' in `text.endswith('/nothink')`, and the '</think>' in `'</think>' in text`.
_TESTED_TAG = re.compile(
    r"""(?:with|split|replace)\(\s*["']([<\[/][^"'\s\\]{2,})["']"""
    r"""|["']([<\[/][^"'\s\\]{2,})["']\s+(?:not\s+)?in\b"""
)
_THINKING = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_BLANK = "\U000f0001"  # A private-use character, which no real text has.
_NOW = re.compile(r"""\bstrftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
# What a template is told for today, so that the tokens don't depend on the day. It is Llama's own.
_DATE = datetime.datetime(2024, 7, 26)
_DATE_VARIABLES = ("current_date", "date_string")
_MOST_SECONDS = 10  # Of CPU time, for one rendering.

# A chat with which to try a template. No template has these words in its own text.
_QUESTION, _ANSWER = Message("user", "Quokka?"), Message("assistant", "Numbat.")
_CALL = Call("wombat", {"dingo": "bilby", "potoroo": 8675}, {"id": "abcdefghi"})
_TYPES = {"dingo": "string", "potoroo": "integer"}
_TOOL = {
    "name": _CALL.name,
    "description": "Digs.",
    "parameters": {
        "type": "object",
        "properties": {name: {"type": type, "description": "."} for name, type in _TYPES.items()},
    },
}


class Setting(NamedTuple):
    """What a template is given beside the messages. Both are JSON, so that it can key a cache."""

    tools: str = "null"
    variables: str = "{}"


_WITH_TOOL = Setting(json.dumps([{"type": "function", "function": _TOOL}]))


class _Spelling(NamedTuple):
    as_parts: bool  # Text is [{"type": "text", "text": ...}], and not a string.
    json_arguments: bool = False  # A call's arguments are a string of JSON, and not a dict.
    null_text: bool = False  # A call that comes without text has None there, and not "".


class Template:
    """`special_tokens` gives the template its variables, such as `eos_token`."""

    def __init__(self, source: str, special_tokens: dict[str, Any]) -> None:
        self._special_tokens = special_tokens
        self._words = set(re.findall(r"\w+", source))
        self._names = set(re.findall(r"""[."'](\w+)""", source))
        module = extras.require("transformers.utils.chat_template_utils", "a chat template")
        self._jinja = module.render_jinja_template
        self._date_formats = {found[2] for found in _NOW.finditer(source)}
        # transformers lets no function through to a template, so each call becomes a look-up.
        self._source = _NOW.sub(r"tokenfeed_dates[\1\2\1]", source)
        if re.search(r"\bstrftime_now\s*\(", self._source):
            raise OptionError(
                "the chat template asks for today's date in a way that can't be fixed, so the "
                "tokens would change with the day. Pass one with a date in it, as --chat-template"
            )
        signal.signal(signal.SIGVTALRM, _give_up)
        self._tested = set(map("".join, _TESTED_TAG.findall(source)))
        self.tags = re.compile(f"({any_of(self._tested | {'<think>', '</think>'})})")
        self.marks_generation = re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source) is not None

    def render(self, messages: Sequence[Message], setting: Setting, *, prompt: bool = False) -> str:
        """`prompt` adds the generation prompt: the header after which a model starts to write."""
        return self._run(messages, self._spelling, setting, add_generation_prompt=prompt)[0]

    def generated(self, messages: Sequence[Message], setting: Setting) -> list[tuple[int, int]]:
        """The spans of the rendered text that the template marks with {% generation %}."""
        return self._run(messages, self._spelling, setting, return_assistant_tokens_mask=True)[1]

    def mentions(self, name: str) -> bool:
        return name in self._names

    def uses(self, variable: str) -> bool:
        return variable in self._words or (variable in _DATE_VARIABLES and bool(self._date_formats))

    def adapted_setting(self, setting: Setting) -> Setting:
        if setting.tools == "null" or not self._wants_tools_wrapped:
            return setting
        tools = [
            {"type": "function", "function": tool}
            if isinstance(tool, dict) and "name" in tool
            else tool
            for tool in json.loads(setting.tools)
        ]
        return setting._replace(tools=to_json(tools))

    def adapted(self, messages: list[Message]) -> list[Message]:
        """The messages with their roles, reasoning and ids in a form that this template knows."""
        if any(message.calls for message in messages):
            # "function" is OpenAI's old name for the role.
            messages = [replace(m, role="tool") if m.role == "function" else m for m in messages]
            messages = turns.with_results_in_order(messages, shows_ids=self._shows_ids)
            messages = list(_with_ids(messages)) if self.mentions("tool_call_id") else messages
        return list(map(self._adapted, messages))

    def _adapted(self, message: Message) -> Message:
        if message.role == "developer" and not self.mentions("developer"):
            return replace(message, role="system")
        if (
            message.role == "assistant"
            and (found := _THINKING.match(message.text))
            and not message.reasoning
            and self._wants_reasoning_apart
        ):
            return replace(message, text=message.text[found.end() :], reasoning=found[1].strip())
        return message

    def can_show_calls_of(self, message: Message) -> bool:
        if message.extras.get("function_calls") and not self.mentions("function_calls"):
            return False
        return not message.calls or self._has_calls

    @cached_property
    def _has_calls(self) -> bool:
        return self._shows_calls(self._spelling)

    @cached_property
    def _call_and_result(self) -> str:
        result = Message("tool", "Bettong.", extras={"tool_call_id": _CALL.extras["id"]})
        chat = [_QUESTION, Message("assistant", calls=(_CALL,)), result]
        return self._tried(chat, self._spelling, _WITH_TOOL)

    @cached_property
    def _shows_ids(self) -> bool:
        return self._call_and_result.count(_CALL.extras["id"]) > 1

    @cached_property
    def _quotes_results(self) -> bool:
        """Whether it writes a tool's result as JSON, and so would quote JSON once more."""
        return '"Bettong."' in self._call_and_result

    @cached_property
    def _wants_tools_wrapped(self) -> bool:
        """Whether a tool must be {"type": "function", "function": tool}, and not just the tool."""
        bare = self._tried([_QUESTION, _ANSWER], self._spelling, Setting(json.dumps([_TOOL])))
        return self.shows_tools and _CALL.name not in bare

    @cached_property
    def shows_tools(self) -> bool:
        return _CALL.name in self._tried([_QUESTION, _ANSWER], self._spelling, _WITH_TOOL)

    @cached_property
    def _wants_reasoning_apart(self) -> bool:
        """Whether it has its own way to write reasoning, and would take <think> for plain text."""
        thinking = [_QUESTION, replace(_ANSWER, reasoning="Bettong.")]
        return "</think>" not in self._tested and "Bettong." in self._tried(
            thinking, self._spelling
        )

    @cached_property
    def _spelling(self) -> _Spelling:
        def shows_text(as_parts: bool) -> bool:
            text = self._tried([_QUESTION, _ANSWER], _Spelling(as_parts))
            return _QUESTION.text in text and "{'type': " not in text

        as_parts = not shows_text(False) and shows_text(True)
        choices = [_Spelling(as_parts, *c) for c in itertools.product((False, True), repeat=2)]
        return next(filter(self._shows_calls, choices), choices[0])

    def _shows_calls(self, spelling: _Spelling) -> bool:
        chat = [_QUESTION, Message("assistant", calls=(_CALL,))]
        call = self._tried(chat, spelling, _WITH_TOOL).rpartition(_QUESTION.text)[2]
        is_whole = all(word in call for word in ("wombat", "dingo", "bilby", "potoroo", "8675"))
        # A template that wants the other spelling prints Python's dict, or quotes the JSON again.
        return is_whole and repr(_CALL.arguments) not in call and r"\"dingo\"" not in call

    def _tried(
        self, messages: Sequence[Message], spelling: _Spelling, setting: Setting | None = None
    ) -> str:
        """The rendered text, or "" if the template refuses the messages."""
        with contextlib.suppress(BadRecordError):
            return self._run(messages, spelling, setting or Setting())[0]
        return ""

    def _run(
        self, messages: Sequence[Message], spelling: _Spelling, setting: Setting, **options: bool
    ) -> tuple[str, list[tuple[int, int]]]:
        # A result that the template would quote again is replaced by a blank that is as long once
        # quoted, and filled in afterwards.
        blanks = {
            i: _BLANK * (len(message.text) - 2)
            for i, message in enumerate(messages)
            if message.is_data and len(message.text) > 2 and self._quotes_results
        }
        chat = [
            _spelled(replace(message, text=blanks[i]) if i in blanks else message, spelling)
            for i, message in enumerate(messages)
        ]
        variables = self._special_tokens | json.loads(setting.variables)
        if self._date_formats:
            date = _date_in(variables)
            variables["tokenfeed_dates"] = {
                form: date.strftime(form) for form in self._date_formats
            }
        signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_SECONDS)
        try:
            texts, spans = self._jinja(
                [chat],
                json.loads(setting.tools),
                chat_template=self._source,
                **options,
                **variables,
            )
        except (MemoryError, OptionError):
            raise
        except Exception as error:  # A template may raise anything.
            raise BadRecordError(f"the chat template refuses it ({str(error)[:200]})") from None
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        for i, blank in blanks.items():
            texts[0] = texts[0].replace(f'"{blank}"', messages[i].text, 1)
        return texts[0], spans[0] if spans else []


def _give_up(*_: object) -> None:
    raise OptionError(
        f"the chat template has run for {_MOST_SECONDS} seconds on this record, so it is taken to "
        "loop. Pass another with --chat-template"
    )


def _date_in(variables: dict[str, Any]) -> datetime.datetime:
    for name, form in itertools.product(_DATE_VARIABLES, ("%Y-%m-%d", "%d %b %Y", "%d %B %Y")):
        with contextlib.suppress(KeyError, TypeError, ValueError):
            return datetime.datetime.strptime(variables[name], form)
    return _DATE


def _with_ids(messages: list[Message]) -> Iterator[Message]:
    """Gives each call an id if it has none, and each such result that of the next open call."""
    new_ids = (f"call{number:05}" for number in itertools.count())  # Mistral wants 9 characters.
    unanswered: list[str] = []
    for message in messages:
        if message.calls:
            calls = [replace(c, extras={"id": next(new_ids), **c.extras}) for c in message.calls]
            message, unanswered = (
                replace(message, calls=tuple(calls)),
                [c.extras["id"] for c in calls],
            )
        elif message.role == "tool" and unanswered:
            message = replace(message, extras={"tool_call_id": unanswered.pop(0), **message.extras})
        yield message


def _spelled(message: Message, spelling: _Spelling) -> dict[str, Any]:
    content: Any = [{"type": "text", "text": message.text}] if spelling.as_parts else message.text
    spelled = {"role": message.role, "content": content, **message.extras}
    if message.reasoning:
        spelled |= dict.fromkeys(REASONING_KEYS, message.reasoning)
    if message.calls:
        spell = to_json if spelling.json_arguments else dict
        spelled["tool_calls"] = [
            {
                **call.extras,
                "type": "function",
                "function": {"name": call.name, "arguments": spell(call.arguments)},
            }
            for call in message.calls
        ]
        if spelling.null_text and not message.text:
            spelled["content"] = None
    return spelled
