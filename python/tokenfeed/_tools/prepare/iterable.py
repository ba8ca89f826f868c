"""Records that come from Python, such as a list, a generator or a Hugging Face dataset."""

import functools
import hashlib
import itertools
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

from tokenfeed._base import ShardError
from tokenfeed._formats import kinds
from tokenfeed._storage import tables
from tokenfeed._tools.prepare import columns, long_texts
from tokenfeed._tools.prepare.inputs import Source
from tokenfeed._tools.prepare.options import Options
from tokenfeed._tools.prepare.pieces import Piece, gathered
from tokenfeed._tools.prepare.records import MAX_CHARACTERS, UNREAD, BadRecordError, Record, to_json


class Records(Source):
    """`given` is what the user passed, and `items` an iterator over it."""

    def __init__(self, given: Any, items: Iterable[Any], options: Options) -> None:
        self.name, self.format, self.size = "inputs", "records", 0
        schema = getattr(getattr(given, "features", None), "arrow_schema", None) or ()
        self._restorers = {f.name: tables.restorer(f.type, has_json_text=False) for f in schema}
        self._wanted_among = functools.lru_cache(64)(options.keys.wanted_among)
        self._kept = options.keys.kept
        self._rest = map(self._record, enumerate(itertools.islice(items, options.limit), 1))
        self._held: list[Record] = []
        self.identity = getattr(given, "_fingerprint", None) or self._digest(given)
        if self.identity is None:
            self.identity, self.can_be_recognised = secrets.token_hex(8), False

    def pieces(self, first: int = 0, threads: int = 0) -> Iterator[tuple[Piece, int]]:
        return ((piece, 0) for piece in gathered(itertools.chain(self._held, self._rest)))

    def peek(self) -> Iterator[Record]:
        for record in self._rest:
            self._held.append(record)
            yield record

    def _digest(self, given: Any) -> str | None:
        """Of a list or the like. None for what may not be gone through twice."""
        if (
            not all(hasattr(given, name) for name in ("__len__", "__getitem__"))
            or iter(given) is given
        ):
            return None
        digest = hashlib.sha256()
        for record in map(self._record, enumerate(given, 1)):
            digest.update(f"{record.value}{record.kept or ''}\n".encode())
        return digest.hexdigest()

    def _record(self, numbered: tuple[int, Any]) -> Record:
        number, item = numbered
        kept, long = {}, None
        if _is_long(item):
            return long_texts.text_record(number, [item])
        if hasattr(item, "keys"):
            if self._restorers:
                item = {k: self._restorers.get(k, lambda same: same)(v) for k, v in item.items()}
            names = {str(key): key for key in item.keys()}  # noqa: SIM118
            try:
                kept = {k: kinds.plain(k, item[names[k]]) for k in self._kept if k in names}
            except kinds.KindError as error:
                raise ShardError(f"{self.place(number)}: {error}.") from None
            wanted = self._wanted_among(tuple(names))
            item = {
                name: _value(name, item[key]) if name in wanted else UNREAD
                for name, key in names.items()
            }
        # As JSON it can go to a worker, and it stays as it is if a generator reuses its dict.
        try:
            if isinstance(item, dict) and any(map(_is_long, item.values())):
                texts = {k: long_texts.text_of([v]) for k, v in item.items() if _is_long(v)}
                item, long = long_texts.taken_out(item | texts)
            text = to_json(item)
            text.isascii() or text.encode()
        except UnicodeEncodeError:  # Half of a character, which is mended like an escaped one.
            text = text.encode(errors="backslashreplace").decode()
        except BadRecordError as error:
            return Record(number, 0, error)
        size = len(text) + sum(len(str(value)) for value in kept.values())
        return Record(number, size + (long.size if long else 0), text, "json", kept or None, long)


def _is_long(value: Any) -> bool:
    return isinstance(value, str) and len(value) > MAX_CHARACTERS


def _value(name: str, value: Any) -> Any:
    """An image is no plain data, but it is enough to know that there is one."""
    try:
        columns.is_watched(name) and to_json(value)
    except BadRecordError:
        return UNREAD
    return value
