"""Which keys of a record make which shape."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from tokenfeed._base import ConfigError
from tokenfeed._tools.prepare.records import ShapeError

SYSTEM = ("system", "system_prompt")
# What follows an Alpaca record's instruction in its prompt. Dolly calls it "context".
INPUT = ("input", "context")
# Where a pair that has no "prompt" may have its prompt.
OTHER_PROMPTS = ("question", "instruction", "conversations", "conversation", "messages", "input")
KTO_LABELS = ("label", "kto_tag")
LOGPS = [(f"{name}_chosen_logps", f"{name}_rejected_logps") for name in ("ref", "reference")]
_OPTIONAL = {"prompt", "tools", "chat_template_kwargs", *SYSTEM, *INPUT, *OTHER_PROMPTS}
_OPTIONAL |= {*KTO_LABELS, *(key for both in LOGPS for key in both)}


class Shape(NamedTuple):
    kind: Literal["text", "completion", "chat", "pair"]
    keys: tuple[str, ...]  # Those that a record must have.


@dataclass(frozen=True)
class Keys:
    """The names that the user gave for columns, and whether strings are turns of a chat."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    id: str | None = None
    chat: bool = False

    def __post_init__(self) -> None:
        # The keys of a pair can go with either key of a prompt.
        pair = self.chosen or self.rejected
        kinds = [self.text, self.completion, pair or self.messages]
        if sum(map(bool, kinds)) > 1 or (self.prompt and (self.text or self.messages)):
            raise ConfigError(
                "give either --text-key, or --prompt-key and --completion-key, or --messages-key, "
                "or --prompt-key, --chosen-key and --rejected-key."
            )

    @property
    def are_named(self) -> bool:
        return self != Keys(chat=self.chat)

    @cached_property
    def shapes(self) -> list[Shape]:
        """The shapes that a record may have, in the order in which they are tried."""
        prompt = self.prompt or "prompt"
        sides = (self.chosen or "chosen", self.rejected or "rejected")
        pair = Shape("pair", (*filter(None, [self.prompt or self.messages]), *sides))
        completion = Shape("completion", (prompt, self.completion or "completion"))
        if self.text:
            return [Shape("text", (self.text,))]
        if self.completion:
            return [completion]
        if self.chosen or self.rejected:
            return [pair]
        if self.messages:
            return [Shape("chat", (self.messages,))]
        if self.prompt:
            return [pair, completion]
        shapes = [pair, Shape("chat", ("messages",)), completion, Shape("text", ("text",))]
        shapes += [Shape("chat", (key,)) for key in ("conversations", "conversation")]
        answered = [("instruction", "output"), ("instruction", "response")]
        if self.chat:  # Otherwise the answer would be glued to the question.
            answered += [("question", "answer"), ("question", "response"), ("prompt", "response")]
        return shapes + [Shape("completion", keys) for keys in answered]

    @cached_property
    def names(self) -> set[str]:
        """Every key that may be read."""
        needed = {key for shape in self.shapes for key in shape.keys}
        return needed | set(filter(None, [self.id])) | (set() if self.text else _OPTIONAL)

    def shape_for(self, present: Collection[str]) -> Shape | None:
        return next((s for s in self.shapes if all(key in present for key in s.keys)), None)

    def misfit(self, present: Collection[Any]) -> ShapeError:
        found = ", ".join(repr(key)[:40] for key in list(present)[:30]) or "none"
        wanted = "; or ".join(" and ".join(map(repr, shape.keys)) for shape in self.shapes)
        return ShapeError(
            f"the keys found are {found}, but a record needs {wanted}. Name other keys with "
            "--text-key; --prompt-key and --completion-key, with --chat if they are turns; "
            "--messages-key; or --chosen-key and --rejected-key"
        )
