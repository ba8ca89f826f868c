"""Picks out the records that are nothing but an ordinary text, to be encoded all at once.

A fast tokenizer takes about 20 microseconds for a web page, and so does `sample_of`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson

from tokenfeed._tools.prepare.keys import Keys
from tokenfeed._tools.prepare.records import BadRecordError, Record, checked_text
from tokenfeed._tools.prepare.shapes import sample_of
from tokenfeed._tools.prepare.summary import Note

MOST_AT_ONCE = 1 << 20  # Characters. Tokenizers take over 100 bytes for each, so more are cut up.
_MOST_LAYOUTS = 1000


class _Layout(NamedTuple):
    """How all records with the same keys, and values of the same types, are read."""

    key: str | None  # That of the text. None if the record is the text.
    notes: tuple[Note, ...]


class Plain(NamedTuple):
    indices: list[int]
    texts: list[str]
    notes: list[tuple[Note, ...]]

    def without(self, positions: Sequence[int]) -> "Plain":
        if not (dropped := set(positions)):
            return self
        left = [at for at in range(len(self.indices)) if at not in dropped]
        return Plain(*([values[at] for at in left] for values in self))  # type: ignore[arg-type]


class Picker:
    """`sample_of` reads the first record of each layout, and the others are read alike."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._layouts: dict[Any, _Layout | None] = {}

    def plain_among(self, records: Sequence[Record]) -> Plain:
        indices, texts, notes = found = Plain([], [], [])
        for i, record in enumerate(records):
            value, form = record.value, record.form
            try:
                # orjson refuses whatever `from_json` would mend or doubt: NaN, and bad Unicode.
                value = orjson.loads(value) if form == "json" else value
                if (kind := type(value)) is dict:
                    sign = (*value, *map(type, value.values()), value.get("split"))
                    layout = (
                        self._layouts[sign]
                        if sign in self._layouts
                        else self._new(sign, record, value)
                    )
                elif kind is str:
                    layout = self._layouts.get(str) or self._new(str, record, value)
                else:
                    continue
                if layout is None or record.long:
                    continue
                text = value if layout.key is None else value[layout.key]
                if form in ("text", "cells"):
                    checked_text("text", text)
            except (BadRecordError, RecursionError, TypeError, ValueError):
                continue  # The usual way will say what is wrong, if anything is.
            if 0 < len(text) <= MOST_AT_ONCE:
                indices.append(i)
                texts.append(text)
                notes.append(layout.notes)
        return found

    def _new(self, sign: Any, record: Record, value: Any) -> _Layout | None:
        if len(self._layouts) >= _MOST_LAYOUTS:
            self._layouts.clear()
        key, is_text = None, True
        if isinstance(value, dict):
            shape = self._keys.shape_for([name for name in value if value[name] is not None])
            key = shape and shape.keys[0]
            # A table's float may be NaN, which counts as missing.
            has_float = any(type(value.get(name)) is float for name in self._keys.names)
            is_text = shape is not None and shape.kind == "text" and not has_float
        parsed = record._replace(value=value, form="row")
        layout = _Layout(key, sample_of(parsed, self._keys).notes) if is_text else None
        self._layouts[sign] = layout
        return layout
