"""The one form that every message is put into."""

import re
from dataclasses import dataclass, field
from typing import Any

# Reasoning at the start of a text. Its opening tag may be missing, as a server may have written it.
_THOUGHT = re.compile(r"\s*<think>.*?</think>|(?:(?!<think>).)*?\n</think>", re.DOTALL)


@dataclass(frozen=True)
class Call:
    """The assistant's call of a tool."""

    name: str
    arguments: dict[str, Any]
    extras: dict[str, Any] = field(default_factory=dict)  # Such as "id", for the template.


@dataclass(frozen=True)
class Message:
    role: str
    text: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    weight: float = 1.0
    extras: dict[str, Any] = field(default_factory=dict)  # Such as "name", for the template.
    is_data: bool = False  # Whether `text` is the JSON of a tool's result, such as {"sum": 3}.
    reasoning_name: str = field(default="think", compare=False)  # What --ignore calls that.
    # Whether it says that its turn goes on, as harmony's commentary does.
    is_preamble: bool = False

    @property
    def thought_and_answer(self) -> tuple[str, str]:
        """An assistant's text, cut after the reasoning that it may start with."""
        may_think = self.role == "assistant" and "</think>" in self.text
        cut = found.end() if may_think and (found := _THOUGHT.match(self.text)) else 0
        return self.text[:cut], self.text[cut:]

    @property
    def thought(self) -> str:
        """Its reasoning, wherever that stands, without tags."""
        tagged = self.thought_and_answer[0].strip().removeprefix("<think>").removesuffix("</think>")
        return (self.reasoning + tagged).strip()

    @property
    def is_blank(self) -> bool:
        """Whether it has neither an answer nor a call. OLMo keeps calls under its own key."""
        answer = self.thought_and_answer[1]
        return not (answer.strip() or self.calls or "function_calls" in self.extras)

    def says_the_same(self, other: "Message") -> bool:
        mine, theirs = ((m.role, m.text, m.reasoning, m.calls) for m in (self, other))
        return mine == theirs
