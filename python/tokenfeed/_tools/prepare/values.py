"""Hands out the values of one record, so that those left over are known to be unused."""

import ast
import contextlib
import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeAlias

from tokenfeed._tools.prepare import columns
from tokenfeed._tools.prepare.chat import turns
from tokenfeed._tools.prepare.chat.entries import checked_weight, messages_in
from tokenfeed._tools.prepare.chat.messages import Message
from tokenfeed._tools.prepare.keys import Keys
from tokenfeed._tools.prepare.records import BadRecordError, Record, checked_text, from_json

Content: TypeAlias = str | list[Message]

# The start of a list of messages, written as JSON or by Python.
_LISTED = re.compile(
    r"""\s*\[\s*\{(?=.*["']role["']\s*:)(?=.*["'](?:content|tool_calls)["']\s*:)"""
    r"""|\s*\[\s*\{(?=.*["']from["']\s*:\s*["'](?:system|human|gpt)["'])""",
    re.DOTALL,
)
_ANSWER = re.compile(r"""\{(?=.*["'](role|from)["']: *["'](assistant|gpt)["'])""", re.DOTALL)
# A string; or, as group 1, the end of an item of a NumPy array, which prints no commas.
_STRING_OR_GAP = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|([})\]])\s+(?=[{\[]|array)""")


def as_messages(value: Content, role: str) -> list[Message]:
    return [Message(role, value)] if isinstance(value, str) else value


class Values:
    """`all` are the record's values, less those of --ignore. `left` are those not taken yet."""

    def __init__(self, record: Record, values: dict[str, Any], keys: Keys) -> None:
        self._record, self._keys = record, keys
        self.all = {k: v for k, v in values.items() if k not in keys.ignored}
        # pandas gives NaN, which is not equal to itself, for a missing value.
        self.left = {key: v for key, v in self.all.items() if v is not None and v == v}
        self.is_mended = False
        self._ignored_columns = keys.ignored.intersection(values, columns.REASONING_KEYS)

    def take(self, key: str) -> Any:
        self.left.pop(key, None)
        return self.all[key]

    def first_of(self, keys: Iterable[str]) -> str | None:
        return next((key for key in keys if key in self.left), None)

    def text(self, key: str) -> str:
        """A number is taken as the file spells it."""
        value = self.take(key)
        if type(value) is float and self._record.form == "json":
            value = json.loads(self._record.value, parse_float=str)[key]
        return checked_text(key, str(value) if type(value) in (int, float) else value)

    def content(self, key: str) -> Content:
        value = self.all[key]
        if isinstance(value, str) and "lists" not in self._keys.allowed and _LISTED.match(value):
            # Text that only looks like a list of messages stays text.
            if self._record.form == "cells" and value.lstrip("[{ \t\n")[:6] in ('"role"', "'role'"):
                value = self.parsed(value)
            elif _are_messages(parsed := self.parsed_or_same(value)):
                value = parsed
        elif isinstance(value, str) and self._record.form == "cells" and _ANSWER.match(value):
            value = value if "lists" in self._keys.allowed else self.parsed_or_same(value)
        if isinstance(value, list) or _are_messages([value]):
            self.take(key)
            return self.messages(key, value)
        return self.text(key)

    def messages(self, key: str, value: Any, *, may_be_masked: bool = False) -> list[Message]:
        # If the record has a column "reasoning", that is what --ignore means, and not the turns'.
        entries = messages_in(key, value, self._keys.ignored - self._ignored_columns)
        for name in filter(columns.TURN_MASK.fullmatch, list(self.left) if may_be_masked else ()):
            entries = self._masked(entries, name)
        return turns.joined([message for entry in entries for message in entry])

    def structure(self, key: str | None, kind: type) -> Any:
        """The list or dict of an optional column, which may hold it as text."""
        if key not in self.left or not columns.holds_a_value(given := self.take(key)):
            return kind()
        if not isinstance(value := self.parsed_or_same(given), kind):
            raise BadRecordError(f"{key!r} is {repr(value)[:40]}, not a {kind.__name__}")
        return value

    def parsed(self, value: Any) -> Any:
        """The list or dict that a string spells, as JSON or as pandas writes it to a CSV file."""
        if not isinstance(value, str):
            return value
        try:
            found, is_mended = from_json(value)
        except BadRecordError:
            with contextlib.suppress(
                MemoryError, RecursionError, SyntaxError, TypeError, ValueError
            ):
                return _python_value(value)
            raise
        self.is_mended |= is_mended
        return found

    def parsed_or_same(self, value: Any) -> Any:
        with contextlib.suppress(BadRecordError):
            if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
                return self.parsed(value)
        return value

    def _masked(self, entries: list[list[Message]], name: str) -> list[list[Message]]:
        """Leaves a mask that doesn't fit where it is, to be refused as unapplied."""
        answers = [i for i, entry in enumerate(entries) if entry[0].role == "assistant"]
        mask = self.parsed_or_same(self.left[name])
        if not isinstance(mask, list) or len(mask) not in (len(entries), len(answers)):
            return entries
        places = range(len(entries)) if len(mask) == len(entries) else answers
        try:
            weights = {i: checked_weight(name, each) for i, each in zip(places, mask, strict=True)}
        except BadRecordError:
            return entries
        if any(weight for i, weight in weights.items() if i not in answers):
            return entries
        self.take(name)
        return [
            [replace(m, weight=m.weight * weights[i]) for m in entry] if i in answers else entry
            for i, entry in enumerate(entries)
        ]


def _are_messages(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, dict) and {"role", "from"} & item.keys() for item in value)


class _WithoutNumPy(ast.NodeTransformer):
    """Makes `array([1], dtype=object)` a list, and `nan` None."""

    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node

    def visit_Name(self, node: ast.Name) -> Any:
        return ast.Constant(None) if node.id == "nan" else node


def _python_value(text: str) -> Any:
    text = _STRING_OR_GAP.sub(lambda found: f"{found[1]}, " if found[1] else found[0], text.strip())
    value = ast.literal_eval(_WithoutNumPy().visit(ast.parse(text, mode="eval")))
    return _without_nulls(json.loads(json.dumps(value)))


def _without_nulls(value: Any) -> Any:
    """A frame that was read from a table gives each dict the keys of all the others, as None."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
