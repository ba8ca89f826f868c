"""Finds the text, or the prompt and the replies, in a record of any shape."""

import contextlib
import math
import os
import re

from tokenfeed._tools.prepare import columns
from tokenfeed._tools.prepare.chat.messages import Message
from tokenfeed._tools.prepare.context import add_context
from tokenfeed._tools.prepare.keys import OTHER_PROMPTS, Keys, Shape
from tokenfeed._tools.prepare.records import (
    BadRecordError,
    EmptyRecordError,
    Record,
    ShapeError,
    checked_text,
    from_json,
    listed,
)
from tokenfeed._tools.prepare.sample import Sample
from tokenfeed._tools.prepare.values import Content, Values, as_messages

# Anthropic's preference sets write a whole chat as one string, with these before the turns.
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
_ASSISTANT = "\n\nAssistant:"
_VERDICTS = {"true": 1, "desirable": 1, "false": 0, "undesirable": 0, "rejected": 0}


def sample_of(record: Record, keys: Keys) -> Sample:
    value = record.value
    if isinstance(value, BadRecordError):
        raise value
    if record.form == "fasta":
        return Sample("FASTA entry", checked_text("sequence", value[1]), id=value[0])
    is_mended = False
    if record.form == "json":
        if isinstance(value, bytes):
            # Bytes that aren't UTF-8 are kept, as they only matter in a value that is used.
            record = record._replace(value=value.decode(errors="surrogateescape").rstrip("\n"))
        value, is_mended = from_json(record.value)
    if isinstance(value, list) and value and isinstance(value[0], dict) and not keys.named:
        value = {"messages": value}
    if isinstance(value, str) and not keys.id:
        return Sample("text", checked_text("text", value), is_mended=is_mended)
    if not isinstance(value, dict):
        wanted = "an object" if keys.id else "an object or a string, or a list of messages"
        raise ShapeError(f"a record is {wanted}, not {repr(value)[:40]}")
    if value and all(isinstance(column, dict) and "0" in column for column in value.values()):
        raise ShapeError("this is a whole table by columns; save it with to_json(orient='records')")
    sample = _Reader(values := Values(record, value, keys), keys).sample()
    sample.is_mended = is_mended or values.is_mended
    if keys.kept:
        sample.columns = value | (record.kept or {})
        sample.unused = tuple(key for key in sample.unused if key not in keys.kept)
    return sample


class _Reader:
    def __init__(self, values: Values, keys: Keys) -> None:
        self._values, self._keys = values, keys
        self._has_prompt = True

    def sample(self) -> Sample:
        values = self._values
        if (shape := self._keys.shape_for(values.left)) is None:
            if (shape := self._keys.shape_for(values.all)) is None:
                raise self._keys.misfit(values.all)
            raise BadRecordError(f"{min(set(shape.keys) - set(values.left))!r} is null")
        id = self._id()
        if shape.kind == "text":
            sample = Sample("text", checked_text(shape.keys[0], values.take(shape.keys[0])))
        else:
            sample = self._pair(shape) if shape.kind == "pair" else self._answered(shape)
            add_context(sample, values, self._keys)
            sample.label = self._label(is_pair=shape.kind == "pair")
            sample.has_prompt = self._has_prompt
            self._refuse_unapplied(sample)
        sample.shape += f" ({', '.join(shape.keys)})"
        sample.id, sample.unused = id, tuple(values.left)
        sample.split = split if isinstance(split := values.left.get("split"), str) else None
        return sample

    def _id(self) -> str | None:
        values = self._values
        if (key := self._keys.id) is None:
            return None
        if key not in values.all:
            raise ShapeError(f"it has no {key!r}, which --id-key names, only {listed(values.all)}")
        if not isinstance(id := values.all[key], str | int | None):
            raise BadRecordError(f"{key!r} is {repr(id)[:40]}, not a string or a whole number")
        if not any(key in shape.keys for shape in self._keys.shapes):
            values.take(key)
        return None if id is None else str(id)

    def _prompt(self, key: str) -> Content:
        prompt = self._values.content(key)
        if key == "instruction" and isinstance(prompt, str):
            texts = [self._values.text(k) for k in columns.INPUT if k in self._values.left]
            prompt = "\n\n".join([prompt, *filter(str.strip, texts)])
        self._has_prompt = not isinstance(prompt, str) or bool(prompt.strip())
        return prompt

    def _joined(self, prompt: Content, start: list[Message], way_out: str) -> list[Message]:
        """The prompt, and then the messages at the `start` of a reply, which may repeat it."""
        users = [message.text.strip() for message in start if message.role == "user"]
        self._has_prompt |= bool(users)
        if not prompt or not start or start[0].role not in ("system", "user"):
            return as_messages(prompt, "user") + start if prompt or not start else start
        if isinstance(prompt, list):
            if any(map(prompt[-1].says_the_same, start)):
                prompt = [m for m in prompt if not any(map(m.says_the_same, start))]
            return prompt + start
        if not users:
            return [start[0], Message("user", prompt), *start[1:]]
        if not any(text in prompt or prompt.strip() in text for text in users):
            raise BadRecordError(
                "its reply has user turns of its own, but the prompt is not among them. Put it "
                f"there; or to do without it, pass {way_out}"
            )
        return start

    def _label(self, *, is_pair: bool) -> float | None:
        """Raises if a label says that the answer is one to avoid."""
        label = None
        for key in filter(self._values.left.__contains__, columns.KTO_LABELS):
            word = str(value := self._values.left[key]).strip().lower()
            number = _VERDICTS.get(word, columns.number_in(value))
            is_flag = key != "label" or (self._keys.labels_are_flags and not is_pair)
            if word in _VERDICTS or (is_flag and number in (-1, 0, 1)):
                if number != 1:
                    raise BadRecordError(
                        f"this is KTO data, and its {key!r} is {word}, so its answer must not be "
                        "trained on. Keep only the other records; or if the column means something "
                        f"else, pass --ignore {key}"
                    )
                self._values.take(key)
            elif key == "label" and columns.holds_a_value(value):
                label = math.nan if number is None else number
        return label

    def _refuse_unapplied(self, sample: Sample) -> None:
        values = self._values
        watched = {
            k: values.parsed_or_same(v) for k, v in values.left.items() if columns.is_watched(k)
        }
        if watched:
            # A column may only repeat the reasoning that the reply has.
            reply = as_messages(sample.replies[0], "assistant")
            said = "".join(m.reasoning + m.text for m in reply if m.role == "assistant")
            watched = {
                key: value
                for key, value in watched.items()
                if not (
                    isinstance(value, str) and columns.is_reasoning(key) and value.strip() in said
                )
            }
            columns.refuse_unapplied(watched, "it ", is_pair=len(sample.replies) == 2)

    def _answered(self, shape: Shape) -> Sample:
        values = self._values
        if shape.kind == "chat":
            value = values.parsed(values.take(key := shape.keys[0]))
            messages = values.messages(key, value, may_be_masked=True)
            answers = (k for k in columns.ANSWERS if columns.holds_a_value(values.left.get(k)))
            if messages and messages[-1].role != "assistant" and (answer := next(answers, None)):
                raise ShapeError(
                    f"the chat ends without an answer, but the record has {answer!r}. Pass "
                    f"--prompt-key {key} --completion-key {answer}; or --ignore {answer}"
                )
            return Sample("chat", [], (messages,))
        prompt, reply = self._prompt(shape.keys[0]), values.content(shape.keys[1])
        if isinstance(reply, list):
            # Turns that repeat the prompt have no loss, though the assistant's may be among them.
            last = as_messages(prompt, "user")[-1:]
            is_repeat = bool(last and reply) and reply[0].role in ("system", "user")
            repeats = (i + 1 for i, m in enumerate(reply) if is_repeat and m.says_the_same(last[0]))
            cut = next(repeats, 0) or next(
                (i for i, m in enumerate(reply) if m.role == "assistant"), 0
            )
            way_out = f"--messages-key {shape.keys[1]}. If the reply is text, pass --allow lists"
            prompt, reply = self._joined(prompt, reply[:cut], way_out), reply[cut:]
        return Sample("prompt and completion", prompt, (reply,))

    def _pair(self, shape: Shape) -> Sample:
        chosen, rejected = map(self._values.content, shape.keys[-2:])
        if chosen == rejected:
            raise EmptyRecordError("equal")
        logps = self._logps()
        key = self._values.first_of(shape.keys[:-2] or ["prompt"])
        if key is None and not _shared_start(chosen, rejected):
            key = self._values.first_of(OTHER_PROMPTS)
        prompt = None if key is None else self._prompt(key)
        if prompt is None and self._keys.chat:
            chosen, rejected = _transcript(chosen), _transcript(rejected)

        # Many datasets repeat the prompt at the start of both sides.
        if shared := _shared_start(chosen, rejected):
            prompt = self._joined(prompt or [], shared, f"--ignore {key}")
            chosen, rejected = chosen[len(shared) :], rejected[len(shared) :]
        elif prompt is None:
            prompt = self._shared_text(chosen, rejected)
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
        elif isinstance(prompt, str):
            is_transcript = self._keys.chat and prompt.endswith(_ASSISTANT)
            if self._is_repeated(prompt, [chosen, rejected], is_sure=is_transcript):
                chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
            if is_transcript:
                prompt = _transcript(prompt.removesuffix(_ASSISTANT))
                chosen, rejected = (
                    r.removeprefix(" ") if isinstance(r, str) else r for r in (chosen, rejected)
                )
        return Sample("preference pair", prompt, (chosen, rejected), logps=logps)

    def _is_repeated(self, prompt: str, sides: list[Content], *, is_sure: bool) -> bool:
        """Whether both sides start with the prompt. In a chat, answers may do that on purpose."""
        is_twice = all(isinstance(side, str) and side.startswith(prompt) for side in sides)
        if not is_twice or len(prompt) <= 8 or "repeats" in self._keys.allowed:
            return False
        if self._keys.chat and not is_sure:
            raise BadRecordError(
                "both replies start with the prompt. Remove it from them; or if the assistant "
                "does repeat it, pass --allow repeats"
            )
        return True

    def _shared_text(self, chosen: Content, rejected: Content) -> str:
        """The prompt of two strings that each start with it."""
        if isinstance(chosen, str) and isinstance(rejected, str) and not self._keys.chat:
            shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
            if _ASSISTANT in shared:
                return "".join(shared.rpartition(_ASSISTANT)[:2])
            # Two answers may happen to start alike, while their prompt is in another column.
            texts = [
                key for key, value in self._values.left.items() if isinstance(value, str | list)
            ]
            words = re.match(r".*\S(?=\s)", shared, re.DOTALL)
            if words and set(texts) <= set(columns.SYSTEM):
                return words[0]
        others = listed(self._values.left)
        raise ShapeError(
            f"the pair has no 'prompt' (its other keys: {others}); name that with --prompt-key"
        )

    def _logps(self) -> tuple[float, float] | None:
        for both in columns.LOGPS:
            if self._values.first_of(both):
                with contextlib.suppress(KeyError, OverflowError, TypeError, ValueError):
                    chosen, rejected = (float(self._values.take(key)) for key in both)
                    if math.isfinite(chosen + rejected):
                        return chosen, rejected
                raise BadRecordError(f"{both[0]!r} and {both[1]!r} must both be finite numbers")
        return None


def _transcript(text: Content) -> Content:
    """The messages of a string such as "\\n\\nHuman: Hi\\n\\nAssistant: Yes", if it is one."""
    if isinstance(text, list) or not _SPEAKER.match(text):
        return text
    pieces = _SPEAKER.split(text)
    turns = zip(pieces[1::2], pieces[2::2], strict=True)
    return [Message("user" if who == "Human" else "assistant", said) for who, said in turns]


def _shared_start(chosen: Content, rejected: Content) -> list[Message]:
    if isinstance(chosen, str) or isinstance(rejected, str):
        return []
    count = 0
    while count + 1 < min(len(chosen), len(rejected)) and chosen[count] == rejected[count]:
        count += 1
    return chosen[:count]
