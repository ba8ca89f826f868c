"""Makes documents of a chat, in which each trained turn follows the prompt that a server gives.

A server renders the earlier messages, adds the generation prompt, and lets the model write. Some
templates write an earlier turn in another way than the last: Qwen3's drops its reasoning. Such a
turn can't be trained within the whole chat, so it gets a document that ends with it.
"""

import contextlib
import functools
import json
import re
from collections.abc import Collection
from typing import NamedTuple

from tokenfeed._tools.prepare.chat.edges import EMPTY_REASONING, Edges
from tokenfeed._tools.prepare.chat.messages import Message
from tokenfeed._tools.prepare.chat.proof import Proof
from tokenfeed._tools.prepare.chat.template import Setting, Template
from tokenfeed._tools.prepare.records import MAX_CHARACTERS, BadRecordError
from tokenfeed._tools.tokenizers import Span

_WAY_OUT = "Change the data, or pass another template with --chat-template"
_THINKING_SWITCHES = ("enable_thinking", "thinking")
# How a prompt may end that opens the reasoning, or opens and closes it.
_THINK_ENDING = re.compile(r"(<think>\s*(</think>)?|</think>|<\|channel>thought\s*<channel\|>)\s*$")
_QUESTION = Message("user", "Why?")
_MOST_CHARACTERS = 4 * MAX_CHARACTERS  # In all the documents of one chat.


class Document(NamedTuple):
    text: str
    loss: list[Span]


class Server:
    """`marks` are the tokens that were added to the vocabulary. `allowed` is from --allow."""

    def __init__(self, template: Template, marks: set[str], allowed: Collection[str]) -> None:
        self._template, self._edges, self._allowed = template, Edges(template, marks), allowed

    def ignores(self, key: str) -> bool:
        """Whether the template never reads that key of a message, and the key is not an id."""
        return key not in ("name", "tool_call_id") and not self._template.mentions(key)

    def unread_variables(self, setting: Setting) -> list[str]:
        variables = json.loads(setting.variables) if setting.variables != "{}" else {}
        return [
            name for name, value in variables.items() if value and not self._template.uses(name)
        ]

    def documents(
        self, messages: list[Message], setting: Setting, *, whole: bool
    ) -> list[Document]:
        """The chat's documents. Each of the assistant's turns has loss in one, by its weight.

        If `whole`, there is one, even if its earlier turns are not as a server has them.
        """
        try:
            messages = self._template.adapted(messages)
            setting = self._template.adapted_setting(setting)
            self._require_known(messages, setting)
            if not whole:
                return _Chat(self._template, self._edges, messages, setting).documents()
            proof = Proof(self._template, self._edges, messages, setting)
            last = max(proof.turns, default=-1)
            if last in proof.thoughtless and messages[last].thought:
                raise _dropped_reasoning(last, messages[last])
            return [Document(proof.text, [span for t in proof.turns.values() for span in t.loss])]
        except BadRecordError as error:
            raise BadRecordError(f"{error}. {_WAY_OUT}") from None

    def _require_known(self, messages: list[Message], setting: Setting) -> None:
        if not all(map(self._template.can_show_calls_of, messages)):
            raise BadRecordError("the chat template has no tool calls")
        if setting.tools != "null" and not self._template.shows_tools:
            raise BadRecordError(
                "the chat template doesn't show the model its tools; to train without that list, "
                "pass --ignore tools"
            )
        roles = {message.role for message in messages} - {"assistant", "user", "system", "tool"}
        for role in sorted(roles) if "roles" not in self._allowed else ():
            if not self._template.mentions(role):
                raise BadRecordError(
                    f"neither tokenfeed nor the chat template knows the role {role!r}; if that is "
                    "not the assistant, --allow roles keeps its turns, without loss"
                )


class _Chat:
    """Goes from the last turn to the first. Each joins the document after it, if it can."""

    def __init__(
        self, template: Template, edges: Edges, messages: list[Message], setting: Setting
    ) -> None:
        self._template, self._edges, self._messages = template, edges, messages
        # A record needn't say whether thinking is on, as its turns show that.
        off, on = (_switched(template, setting, is_on) for is_on in (False, True))
        self._settings = list(filter(None, (setting, off, on)))
        if (
            on
            and any(m.weight and m.thought for m in messages)
            and _starts_closed(template, setting)
        ):
            self._settings = [on, *self._settings[:-1]]
        self._proof = Proof(template, edges, messages, self._settings[0])

    def documents(self) -> list[Document]:
        documents: list[Document] = []
        for i in sorted((i for i, turn in self._proof.turns.items() if turn.loss), reverse=True):
            if not (own := self._as_written(i) or self._as_last(i)).loss:
                continue
            if documents and documents[-1].text.startswith(own.text[: own.loss[-1].stop]):
                documents[-1].loss.extend(own.loss)
                continue
            documents.append(Document(own.text, list(own.loss)))
            if sum(len(document.text) for document in documents) > _MOST_CHARACTERS:
                raise BadRecordError(
                    "the chat template rewrites earlier turns, and a document for each would take "
                    f"over {_MOST_CHARACTERS:,} characters; --whole-chats makes only one"
                )
        return documents[::-1]

    def _as_written(self, i: int) -> Document | None:
        """Turn i as it stands in the proof's text, or None if a server has it otherwise."""
        proof = self._proof
        if i in proof.thoughtless or i not in proof.turns:
            return None
        start, stop, loss = proof.turns[i]
        head, body = proof.text[:start], proof.text[start:stop].rstrip()
        if i + 1 < proof.num_messages:
            # The model must write the turn as the template does while it is the last.
            alone = self._template.render(self._messages[: i + 1], proof.setting)
            alone += self._edges.missing_stop(self._messages[i])
            if alone.find(body, len(_without_think(head))) < 0:
                return None
        if (served := self._prompt_length(head, i)) is None:
            return None
        moved = [span._replace(start=served) if span.start == start else span for span in loss]
        return Document(proof.text, moved)

    def _prompt_length(self, head: str, i: int) -> int | None:
        """How much of the text before turn i has no loss; None if that is not a server's prompt."""
        if not (before := self._messages[:i]):  # No server is asked to speak first.
            return len(head)
        fallback = None
        for setting in self._settings:
            prompt = self._template.render(before, setting, prompt=True)
            if not head.startswith(prompt):
                continue
            if not head[len(prompt) :].strip():
                return len(prompt)
            only_adds_tags = EMPTY_REASONING.fullmatch(head, len(prompt))
            # A template without a generation prompt leaves the turn's header to the server.
            if only_adds_tags or not _has_prompt(self._template, setting):
                return len(head)
            fallback = fallback or len(prompt)  # The model has to write the rest itself.
        return fallback

    def _as_last(self, i: int) -> Document:
        """The document that ends with turn i. Earlier turns are then looked for in its proof."""
        messages, setting = self._messages[: i + 1], self._settings[0]
        with contextlib.suppress(BadRecordError):
            if self._proof.num_messages != len(messages):
                self._proof = Proof(self._template, self._edges, messages, setting)
            if own := self._as_written(i) or self._after_prompt(i):
                return own
        if i in self._proof.thoughtless and messages[i].thought:
            raise _dropped_reasoning(i, messages[i])
        raise BadRecordError(
            f"the chat template doesn't write message {i + 1} after the prompt that a server would "
            "give for it; --whole-chats trains on it as it is written"
        )

    def _after_prompt(self, i: int) -> Document | None:
        """Puts the last turn after the server's prompt, for a template that never writes it there.

        DeepSeek R1's prompt ends with <think>, though the template writes no turn with that.
        gpt-oss keeps the reasoning before a call in its prompt, but drops it from the whole chat.
        """
        proof, turn = self._proof, self._messages[i]
        prompt = self._template.render(self._messages[:i], proof.setting, prompt=True)
        start, stop, _ = proof.turns[i]
        head, body = proof.text[:start], proof.text[start:stop]
        if _without_think(prompt).rstrip()[-8:] != _without_think(head).rstrip()[-8:]:
            return None  # The turn's header differs.
        if turn.thought and i not in proof.thoughtless:
            if _closes_reasoning(prompt) or _opens_reasoning(prompt) != _opens_reasoning(head):
                return None
        elif _opens_reasoning(prompt):
            closing = "\n</think>\n\n" if prompt.endswith("\n") else "</think>"
            if turn.thought:
                body = turn.thought + closing + body.lstrip()
            else:
                prompt, body = prompt + closing, body.lstrip()
        elif i in proof.thoughtless:
            return None
        loss = Span(len(prompt), len(prompt) + len(body), turn.weight)
        return Document(prompt + body + proof.text[stop:], [loss])


def _without_think(head: str) -> str:
    """The text before a turn, without the tags of reasoning at its end."""
    found = _THINK_ENDING.search(head, max(len(head) - 80, 0))
    return head[: found.start()] if found else head


def _opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith("<think>")


def _closes_reasoning(prompt: str) -> bool:
    return _without_think(prompt) != prompt and not _opens_reasoning(prompt)


@functools.lru_cache(64)
def _switched(template: Template, setting: Setting, is_on: bool) -> Setting | None:
    """With thinking on or off. None if the template has no switch, or the record has set it."""
    variables = json.loads(setting.variables)
    names = list(filter(template.uses, _THINKING_SWITCHES))
    if not names or variables.keys() & names:
        return None
    return setting._replace(variables=json.dumps(variables | dict.fromkeys(names, is_on)))


@functools.lru_cache(64)
def _starts_closed(template: Template, setting: Setting) -> bool:
    """Whether the generation prompt has closed the reasoning, so that the model can't think."""
    return _closes_reasoning(template.render([_QUESTION], setting, prompt=True))


@functools.lru_cache(64)
def _has_prompt(template: Template, setting: Setting) -> bool:
    return template.render([_QUESTION], setting, prompt=True) != template.render(
        [_QUESTION], setting
    )


def _dropped_reasoning(i: int, turn: Message) -> BadRecordError:
    return BadRecordError(
        f"the chat template leaves out the reasoning of message {i + 1}; to train without it, pass "
        f"--ignore {turn.reasoning_name}"
    )
