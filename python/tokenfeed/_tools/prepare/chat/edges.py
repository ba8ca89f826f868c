r"""Works out where in a template's own text an assistant's turn starts and stops.

Between the user's "Hi" and the assistant's "Yes" stands "<|im_end|>\n<|im_start|>assistant\n". A
server writes all of that before the model starts, so none of it has loss. After "Yes" stands
"<|im_end|>\n<|im_start|>user\n". A chat that ends with the turn has the first line of that, so the
model writes that line. Such text between two parts of a chat is called a gap here.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Sequence

from tokenfeed._tools.prepare.chat.markers import (
    after_last_marker,
    before_first_marker,
    marked,
    unmarked,
)
from tokenfeed._tools.prepare.chat.messages import Call, Message
from tokenfeed._tools.prepare.chat.template import Setting, Template
from tokenfeed._tools.prepare.records import BadRecordError
from tokenfeed._tools.tokenizers import any_of

# Texts are compared in these units, so that "<think>" and "</think>" have nothing in common.
_UNIT = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
# A generation prompt may open or close the reasoning, though the recorded turn doesn't.
_ONLY_ABOUT_REASONING = re.compile(r"\s*($|[<\[][^\s<]*(think|thought))", re.IGNORECASE)
# What a template may put between the prompt and an answer that has no reasoning.
EMPTY_REASONING = re.compile(r"\s*(<[\w:]*think>\s*)?</[\w:]*think>\s*")
_SPACE = re.compile(r"\s*")

# Stand-ins for messages whose words don't matter. Their numbers are beyond those of any real part.
_FIRST, _LAST = 10**9, 10**9 + 1
_QUESTION = Message("user", marked(_FIRST))
_ANSWER = Message("assistant", marked(_LAST))
_CALLING = Message("assistant", calls=(Call(marked(_LAST), {}, {"id": "abcdefghi"}),))


class Edges:
    """`marks` are the tokens that were added to the vocabulary. Only these can stop a turn."""

    def __init__(self, template: Template, marks: set[str]) -> None:
        self._template = template
        self._mark = re.compile(any_of(marks))
        self._marks = tuple(marks)
        self._openings_after_user = functools.lru_cache(64)(self._uncached_openings_after_user)
        self._closing_of_text = functools.lru_cache(64)(self._uncached_closing_of_text)

    def start(self, gap: str, before: Sequence[Message], turn: Message, setting: Setting) -> int:
        """How much of the `gap` between the marked messages `before` and `turn` has no loss."""
        if before and before[-1].role == "user":
            openings = self._openings_after_user(after_last_marker(before[-1].text), setting)
        else:
            # Only the messages since the last turn matter, such as a call and its results.
            turns = (i for i in reversed(range(len(before))) if before[i].role == "assistant")
            last = next(turns, 0)
            openings = self._openings([_QUESTION] * bool(last) + [*before[last:]], setting)
        for opening in openings:
            shared = _shared_length(opening, gap)
            if _ONLY_ABOUT_REASONING.match(opening, shared):
                # An empty block of reasoning is the template's, unless the turn itself has it.
                empty = not EMPTY_REASONING.match(turn.text) and EMPTY_REASONING.match(gap, shared)
                return empty.end() if empty else shared
        if turn.calls or turn.reasoning:
            raise BadRecordError("where the chat template's header for it ends can't be told")
        return len(gap.removesuffix(before_first_marker(turn.text)))

    def stop(self, gap: str, turn: Message, ends_in_text: bool, setting: Setting) -> int | None:
        """How much of the `gap` after the marked `turn` has loss. None if it has no stop token."""
        if ends_in_text:
            closing = self._closing_of_text(after_last_marker(turn.text), setting)
        else:
            closing = self._closing(turn, setting)
        if not gap.startswith(closing):
            # The template closes a turn in another way when more follows.
            if not self._stop_token or self._stop_token not in gap:
                return None
            return _past_space(gap, gap.index(self._stop_token) + len(self._stop_token))
        if self._stops_with_next_role:
            mark = self._mark.match(gap, _past_space(gap, len(closing)))
            return mark.end() if mark else None
        ending = closing.rstrip()
        can_stop = ending.endswith(self._marks) and not (
            turn.calls and ending.endswith(self._marks_between_calls)
        )
        return len(closing) if can_stop else None

    def missing_stop(self, turn: Message) -> str:
        """What to add to a chat that ends with `turn`, if the next role's mark is what stops it."""
        if not self._stops_with_next_role:
            return ""
        return self._stop_token_of_calls if turn.calls else self._stop_token

    def _uncached_openings_after_user(self, ending: str, setting: Setting) -> list[str]:
        return self._openings([Message("user", marked(_FIRST) + ending)], setting)

    def _uncached_closing_of_text(self, ending: str, setting: Setting) -> str:
        return self._closing(Message("assistant", marked(_LAST) + ending), setting)

    def _openings(self, before: list[Message], setting: Setting) -> list[str]:
        """What may stand between `before` and the model's first token, the likeliest first."""
        openings = []
        with contextlib.suppress(BadRecordError):
            prompted = self._gaps(before, setting, prompt=True)[-1]
            if prompted != self._gaps(before, setting)[-1]:
                openings.append(prompted)
        with contextlib.suppress(BadRecordError, IndexError):
            openings.append(self._gaps([*before, _ANSWER], setting)[-2])
        return openings

    def _closing(self, turn: Message, setting: Setting) -> str:
        return self._gaps([_QUESTION, turn], setting)[-1].removesuffix(self._trailer)

    @functools.cached_property
    def _last_gap(self) -> str:
        return self._gaps([_QUESTION, _ANSWER], Setting())[-1]

    @functools.cached_property
    def _trailer(self) -> str:
        """What the template puts after the last turn's stop token, such as one more header."""
        marks = list(self._mark.finditer(gap := self._last_gap))
        for mark, following in itertools.zip_longest(marks, marks[1:]):
            if gap[mark.end() : following and following.start()].strip():
                # A mark that is followed by a word opens a header, unless it is the only one.
                return gap[_past_space(gap, mark.end()) if mark is marks[0] else mark.start() :]
        return ""

    @functools.cached_property
    def _stops_with_next_role(self) -> bool:
        """Whether the template closes no turn, so that a model stops by writing "<|user|>"."""
        return self._mark.search(self._last_gap) is None

    @functools.cached_property
    def _stop_token(self) -> str:
        """The token that stops a turn of text which the user answers."""
        gap = self._gaps([_QUESTION, _ANSWER, Message("user", marked(0))], Setting())[-2]
        shared = _shared_length(self._last_gap.removesuffix(self._trailer), gap)
        marks = self._mark.findall(gap[:shared])[-1:] or self._mark.findall(gap)[:1]
        return "".join(marks)

    @functools.cached_property
    def _stop_token_of_calls(self) -> str:
        result = Message("tool", marked(0), extras={"tool_call_id": "abcdefghi"})
        gap = self._gaps([_QUESTION, _CALLING, result], Setting())[-2]
        return "".join(self._mark.findall(gap, len(self._closing(_CALLING, Setting())))[:1])

    @functools.cached_property
    def _marks_between_calls(self) -> tuple[str, ...]:
        """Tokens that a model must write past to make a second call, and so can't stop at."""
        twice = Message(
            "assistant", calls=(Call(marked(0), {}, {"id": "abcdefghj"}), *_CALLING.calls)
        )
        with contextlib.suppress(BadRecordError):
            if len(gaps := self._gaps([_QUESTION, twice], Setting())) == 4:
                return tuple(set(self._mark.findall(gaps[2])) - {self._stop_token})
        return ()

    def _gaps(
        self, messages: list[Message], setting: Setting, *, prompt: bool = False
    ) -> list[str]:
        """The rendered text before, between and after the parts of marked `messages`."""
        text, found = unmarked(self._template.render(messages, setting, prompt=prompt))
        firsts = {place.number: place for place in reversed(found)}.values()
        cuts = [0, *(at for place in sorted(firsts) for at in place[:2]), len(text)]
        return [text[start:stop] for start, stop in zip(cuts[::2], cuts[1::2], strict=True)]


def _shared_length(one: str, other: str) -> int:
    if other.startswith(one):
        return len(one)
    pairs = zip(_UNIT.findall(one), _UNIT.findall(other), strict=False)
    return sum(len(unit) for unit, _ in itertools.takewhile(lambda two: two[0] == two[1], pairs))


def _past_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at
