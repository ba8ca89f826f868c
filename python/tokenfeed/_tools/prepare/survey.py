"""Looks at the first records, so that a wrong file is refused before the tokenizer is loaded."""

from collections.abc import Iterator
from typing import NamedTuple

from tokenfeed._base import ShardError
from tokenfeed._tools.prepare.inputs import Source
from tokenfeed._tools.prepare.keys import Keys
from tokenfeed._tools.prepare.records import BadRecordError, Record, ShapeError
from tokenfeed._tools.prepare.shapes import sample_of

SKIP_ADVICE = " To leave such records out, pass --skip-bad."
_MOST_RECORDS = 1000
_ENOUGH_CHARACTERS = 1 << 22


class Survey(NamedTuple):
    storage: str  # The first usable record's Sample.storage.
    has_system: bool  # Whether a string prompt comes with a system prompt.


def survey(sources: list[Source], keys: Keys, skip_bad: bool) -> Survey:
    """Raises if none of the first records can be used."""
    failure, storage, characters = "", None, 0
    for _, (source, record) in zip(range(_MOST_RECORDS), _records(sources), strict=False):
        characters += record.size
        try:
            sample = sample_of(record, keys)
        except (BadRecordError, RecursionError) as error:
            failure = failure or f"{source.place(record.line)}: {error}."
            # A wrong shape is only worth skipping if other records have a right one.
            if not skip_bad and not isinstance(error, ShapeError):
                if storage is None:
                    raise ShardError(failure + SKIP_ADVICE) from None
                break
            continue
        storage = storage or sample.storage
        is_joined = sample.replies and isinstance(sample.prompt, str)
        if not is_joined or sample.has_system or characters > _ENOUGH_CHARACTERS:
            return Survey(storage, bool(is_joined) and sample.has_system)
    if storage is None:
        raise ShardError(failure or f"{sources[0].name}: the inputs hold no records.")
    return Survey(storage, False)


def _records(sources: list[Source]) -> Iterator[tuple[Source, Record]]:
    return ((source, record) for source in sources for record in source.peek())
