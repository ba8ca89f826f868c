"""Renders a chat, proves that all of it is in the text, and says which of that text has loss."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from tokenfeed._tools.prepare.chat.edges import Edges
from tokenfeed._tools.prepare.chat.markers import Found, Marked, Part, unmarked
from tokenfeed._tools.prepare.chat.messages import Message
from tokenfeed._tools.prepare.chat.template import Setting, Template
from tokenfeed._tools.prepare.records import BadRecordError
from tokenfeed._tools.tokenizers import Span

_WORD = re.compile(r"[^\W_]+")


class Turn(NamedTuple):
    """Where an assistant's message is in a text, and what of it has loss."""

    start: int
    stop: int  # After its stop token, and any white space that follows.
    loss: list[Span]


class Proof:
    """The `text` of a chat, and its `turns` that have a weight. Raises if anything is missing.

    Only reasoning may be: `thoughtless` has the messages whose reasoning the template drops.
    """

    def __init__(
        self, template: Template, edges: Edges, messages: list[Message], setting: Setting
    ) -> None:
        self._template, self._edges, self._messages = template, edges, messages
        self.setting, self.num_messages = setting, len(messages)
        self.text = template.render(messages, setting)
        self.turns: dict[int, Turn] = {}
        self.thoughtless: set[int] = set()
        copy = Marked(messages, template.tags)
        self._marked, self._parts = copy.messages, copy.parts
        self._find_turns(self._find_parts())

    def _find_turns(self, found: list[Found]) -> None:
        generated = None
        if self._template.marks_generation:
            generated = self._template.generated(self._messages, self.setting)

        # A run is a message's parts that stand together. Most messages are one run.
        owners = itertools.groupby(found, lambda place: self._parts[place.number].message)
        runs = [(i, list(places)) for i, places in owners]
        for k, (i, places) in enumerate(runs):
            if (turn := self._messages[i]).role != "assistant":
                continue
            before, left = (runs[k - 1][0], runs[k - 1][1][-1].stop) if k else (-1, 0)
            after, right = (
                (runs[k + 1][0], runs[k + 1][1][0].start) if runs[k + 1 :] else (-1, None)
            )
            try:
                if any(self._parts[place.number].kind == "call" for place in places):
                    _require_arguments(turn, self.text[left:right])
                if turn.weight:
                    start = left + self._start(before, i, self.text[left : places[0].start])
                    stop_token, stop = self._stop(i, places, after, right)
                    loss = _loss_of(Span(start, stop, turn.weight), stop_token, generated)
                    earlier = self.turns.get(i, Turn(start, stop, []))
                    self.turns[i] = Turn(earlier.start, stop, earlier.loss + loss)
            except BadRecordError as error:
                raise BadRecordError(f"in message {i + 1}, {error}") from None

    def _find_parts(self) -> list[Found]:
        """Where the parts are, in the text's order. Raises if one is missing or changed."""
        text, found = unmarked(self._template.render(self._marked, self.setting))
        seen: set[int] = set()
        kept = []
        for place in found:
            part = self._parts[place.number]
            shown = text[place.start : place.stop]
            if shown != part.text and not _has_words_of(part.text, shown):
                raise BadRecordError(f"the chat template changes {self._name(part)}")
            # A template may repeat a call's name above the tool's result.
            if place.number not in seen or self._messages[part.message].role != "assistant":
                kept.append(place)
            seen.add(place.number)
        for number, part in enumerate(self._parts):
            if number not in seen:
                self._excuse(number, part)
        if text != self.text:
            raise BadRecordError(
                "the chat template treats a message by its exact text, such as an empty one, so "
                "its turns can't be found"
            )
        located = {self._parts[place.number].message for place in kept}
        for i, message in enumerate(self._messages):
            if message.role == "assistant":
                self._require_whole(i, message, located)
        return kept

    def _require_whole(self, i: int, turn: Message, located: set[int]) -> None:
        if i not in located and turn.weight:
            raise BadRecordError(f"the chat template leaves out all of message {i + 1}")
        answer = turn.thought_and_answer[1].strip()
        if "</think>" in answer and answer not in self.text:
            raise BadRecordError(
                f"the chat template takes part of message {i + 1} for reasoning, as it has </think>"
            )

    def _excuse(self, number: int, part: Part) -> None:
        """Raises for a part that is missing, unless it is reasoning, which templates may drop."""
        is_reasoning = part.kind == "reasoning"
        if part.kind == "text" and self._messages[part.message].calls:
            # gpt-oss takes the text beside a call for reasoning, and shows it until the answer.
            through = self._template.render(self._marked[: part.message + 1], self.setting)
            is_reasoning = any(place.number == number for place in unmarked(through)[1])
        if not is_reasoning:
            raise BadRecordError(f"the chat template leaves out {self._name(part)}")
        self.thoughtless.add(part.message)

    def _start(self, previous: int, i: int, gap: str) -> int:
        """How much of the `gap` between messages `previous` and `i` has no loss."""
        before = self._marked[: max(i, previous + 1)]
        if previous > i:  # This is the text that Gemma 4 moves to after the calls' results.
            before[i] = replace(before[i], text="")
        return self._edges.start(gap, before, self._marked[i], self.setting)

    def _stop(self, i: int, places: list[Found], after: int, right: int | None) -> tuple[int, int]:
        """Where the last character of the turn's stop token is, and where its loss ends."""
        turn, last = self._marked[i], places[-1]
        kinds = [self._parts[place.number].kind for place in places]
        if turn.calls and "text" not in kinds:
            turn = replace(turn, text="")  # Gemma 4 moves it to after the calls' results.
        if right is None:
            self.text += self._edges.missing_stop(turn)
        gap = self.text[last.stop : right]
        length = self._edges.stop(gap, turn, kinds[-1] == "text", self.setting)
        if length is None:
            if right is None or self._messages[after].role != "assistant":
                raise BadRecordError(
                    f"no stop token ends the turn: the chat template writes {gap[-60:]!r} after "
                    "it, which has none of the tokenizer's special tokens"
                )
            length = 0  # The template joins this turn to the next, which does stop.
        return last.stop + len(gap[:length].rstrip()) - 1, last.stop + length

    def _name(self, part: Part) -> str:
        what = "a tool call" if part.kind == "call" else f"the {part.kind}"
        role = self._messages[part.message].role
        return f"{what} of message {part.message + 1} ({role}: {part.text[:40]!r})"


def _loss_of(turn: Span, stop_token: int, generated: list[tuple[int, int]] | None) -> list[Span]:
    """{% generation %} marks may take loss from a turn or from part of it, but not its stop."""
    if generated is None:
        return [turn]
    spans = (_clipped(turn, start, stop) for start, stop in generated)
    kept = [span for span in spans if span.start < span.stop]
    if kept and kept[-1].stop <= stop_token:
        kept[-1] = kept[-1]._replace(stop=stop_token + 1)
    return kept


def _clipped(span: Span, start: int, stop: int) -> Span:
    return Span(max(span.start, start), min(span.stop, stop), span.weight)


def _has_words_of(text: str, shown: str) -> bool:
    """Whether `shown` has the words of `text` in order. Between them, escapes may differ."""
    at = 0
    for word in _WORD.findall(text):
        spellings = [word] if word.isascii() else [word, json.dumps(word)[1:-1]]
        ends = [place + len(s) for s in spellings if (place := shown.find(s, at)) >= 0]
        if not ends:
            return False
        at = min(ends)
    return True


def _require_arguments(turn: Message, shown: str) -> None:
    """Looks for what can't carry markers: the arguments' names, and values that aren't strings."""

    def unmarkable(value: Any) -> Iterator[str]:
        if isinstance(value, dict):
            yield from value
            value = list(value.values())
        if isinstance(value, list):
            yield from itertools.chain.from_iterable(map(unmarkable, value))
        elif isinstance(value, int | float):
            yield str(value)

    shown = shown.lower()  # True and true are the same.
    for call in turn.calls:
        for text in unmarkable(call.arguments):
            if not _has_words_of(text.lower(), shown):
                raise BadRecordError(f"the chat template leaves {text!r} out of a tool call")
