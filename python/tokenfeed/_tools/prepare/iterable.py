"""Records that come from Python, such as a list, a generator or a Hugging Face dataset."""

import secrets
from collections.abc import Iterable, Iterator
from typing import Any

from tokenfeed._storage import tables
from tokenfeed._tools.prepare.inputs import Source
from tokenfeed._tools.prepare.keys import Keys
from tokenfeed._tools.prepare.records import UNREAD, BadRecordError, Record, to_json


class Records(Source):
    """`given` is what the user passed, and `items` an iterator over it."""

    def __init__(self, given: Any, items: Iterable[Any], keys: Keys) -> None:
        self.name, self.format, self.unit, self.size = "inputs", "records", "record", 0
        # Only a Hugging Face Dataset can show that it is the same in a later call.
        self.identity = getattr(given, "_fingerprint", None) or secrets.token_hex(8)
        schema = getattr(getattr(given, "features", None), "arrow_schema", None)
        self._restore = tables.row_restorer(schema, has_json_text=False) if schema else None
        self._keys = keys
        self._rest = map(self._record, enumerate(items, 1))
        self._held: list[Record] = []

    def __iter__(self) -> Iterator[Record]:
        yield from self._held
        yield from self._rest

    def peek(self) -> Iterator[Record]:
        for record in self._rest:
            self._held.append(record)
            yield record

    def _record(self, numbered: tuple[int, Any]) -> Record:
        number, item = numbered
        if hasattr(item, "keys"):
            item = self._restore(item) if self._restore else item
            wanted = self._keys.names
            item = {str(key): item[key] if key in wanted else UNREAD for key in item.keys()}  # noqa: SIM118
        # As JSON it can go to a worker, and it stays as it is if a generator reuses its dict.
        try:
            text = to_json(item)
        except BadRecordError as error:
            return Record(number, 0, error)
        return Record(number, len(text), text, "json")
