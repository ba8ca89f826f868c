"""Decides whether a special token that the data spells, such as </s>, is text or that token."""

import itertools
import json
from dataclasses import replace
from typing import Any

from tokenfeed._tools.prepare.chat.messages import Call, Message
from tokenfeed._tools.prepare.chat.template import Setting
from tokenfeed._tools.prepare.records import LongText, to_json
from tokenfeed._tools.prepare.sample import Sample
from tokenfeed._tools.tokenizers import Tokenizer

_LONGEST_TOKEN = 1000


class Specials:
    """`split` is True for --split-special, False for --no-split-special, and otherwise None."""

    def __init__(self, tokenizer: Tokenizer, split: bool | None) -> None:
        self._tokenizer, self._split = tokenizer, split
        self.count = 0  # How many strings have had a special token that stays text.

    def plain(self, prompt: str, reply: str = "") -> tuple[str, int]:
        """The two joined, ready for `encode_weighing`; and where the reply starts in that."""
        tokenizer, text = self._tokenizer, prompt + reply
        if not (first := tokenizer.special.search(text)):
            return text, len(prompt)
        bare = tokenizer.without_tail(text)
        # A text that starts with a special token, or only ends with EOS, has been rendered already.
        is_rendered = not text[: first.start()].strip() or not tokenizer.special.search(bare)
        if self._split or (self._split is None and not is_rendered):
            return self._quoted(text), len(prompt)
        inner = tokenizer.without_head(bare)
        return inner, max(min(len(prompt), len(bare)) - (len(bare) - len(inner)), 0)

    def long(self, text: LongText) -> bool:
        """Applies the rule of `plain` to `text`. Returns whether its special tokens stay text."""
        tokenizer, parts = self._tokenizer, text.parts
        start, end = parts[0].decode(), parts[-1].decode()
        bare_end = tokenizer.without_tail(end)
        steps = itertools.chain([""], map(bytes.decode, parts[:-1]), [bare_end])
        overlaps = (a[-_LONGEST_TOKEN:] + b for a, b in itertools.pairwise(steps))
        is_inside = any(tokenizer.spelling_specials([each]) for each in overlaps)
        if not is_inside and bare_end == end:
            return False
        is_rendered = not is_inside or tokenizer.special.match(start.lstrip())
        if self._split or (self._split is None and not is_rendered):
            self.count += 1
            return True
        parts[-1] = bare_end.encode()
        parts[0] = tokenizer.without_head(parts[0].decode()).encode()
        return False

    def chat(self, messages: list[Message], setting: Setting) -> tuple[list[Message], Setting]:
        if self._split is False:
            return messages, setting
        if any(map(self._tokenizer.special.search, setting)):
            setting = Setting(*(to_json(self._inside(json.loads(part))) for part in setting))
        return list(map(self._message, messages)), setting

    def are_text_in(self, sample: Sample) -> bool:
        before = self.count
        for reply in sample.replies or ("",):
            if isinstance(sample.prompt, str) and isinstance(reply, str):
                self.plain(sample.prompt, reply)
            else:
                self.chat([*sample.prompt, *reply], sample.setting)
        return self.count > before

    def keep_coming_in(self, sample: Sample) -> bool:
        """Whether it is plain text in which one special token keeps coming."""
        found = [] if sample.replies else self._tokenizer.special.findall(str(sample.prompt))
        return len(found) > len(set(found)) + 1

    def _message(self, message: Message) -> Message:
        before = self.count
        # The tags around the assistant's reasoning are the template's.
        thought, answer = message.thought_and_answer
        start, tag, inner = thought.removesuffix("</think>").partition("<think>")
        text = self._quoted(start) + tag + self._quoted(inner) + "</think>" * bool(thought)
        text += self._quoted(answer)
        reasoning, extras = self._quoted(message.reasoning), self._inside(message.extras)
        calls = [Call(*self._inside([c.name, c.arguments, c.extras])) for c in message.calls]
        if self.count == before:
            return message
        return replace(message, text=text, reasoning=reasoning, extras=extras, calls=tuple(calls))

    def _inside(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._inside(key): self._inside(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._inside, value))
        return self._quoted(value) if isinstance(value, str) else value

    def _quoted(self, text: str) -> str:
        quoted = text and self._tokenizer.quoted(text)
        self.count += quoted != text
        return quoted
