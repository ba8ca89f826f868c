"""Writes a position as a saved state, and parses one; see docs/internals/stored-formats.md."""

import itertools
from collections.abc import Mapping
from typing import Any, TypeAlias

from tokenfeed._base import check
from tokenfeed._corpus.blend import weights_of
from tokenfeed._position.mix import Mix
from tokenfeed._position.place import Change, Cursor, Place, Reading, rows_before
from tokenfeed._position.position import MOST_CHANGES, Position
from tokenfeed._position.seal import VERSION, seal
from tokenfeed._settings import Settings

# The saved arguments that have a key in "order", which is as fixed as the keys beside it. Any other
# goes inside "position", unless it has its default.
_IN_ORDER = ("seq_len", "packing", "overflow", "shuffle", "seed", "repeat")
_MOST_CREDIT = 2**48
Entries: TypeAlias = dict[str, dict[str, Any]]  # A state's "sources", by name.


def write(position: Position, more: Mapping[str, Any], behind: int = 0) -> dict[str, Any]:
    """The state for `behind` batches past `position`, with those of `more` that have a value.

    `behind` is 0 unless a failing file kept the cursors from being moved that far. Then they are
    moved when the state is loaded.
    """
    settings, mix = position.stream.settings, position.stream.mix
    here, anchor, arguments = position.here, position.anchor, settings.saved()
    has_steps = here.step + behind > anchor.place.step
    content = {
        "version": VERSION,
        "order_version": 2 if settings.num_lanes else 1,
        "order": {name: arguments.pop(name) for name in _IN_ORDER},
        "step": here.step + behind,
        "anchor_step": anchor.place.step,
        "anchor_rows": anchor.place.rows,
        "global_batch": anchor.global_batch if has_steps else 0,
        "rows": here.rows,
        "steps_behind": behind,
        "sources": _entries(position),
        **{name: value for name, value in arguments.items() if value != getattr(Settings, name)},
    }
    if earlier := [change for change in position.changes[:-1] if change.global_batch]:
        content["origin_rows"] = position.changes[0].place.rows
        content["legs"] = [[*place[:2], *filter(None, pace)] for place, *pace in earlier]
    optional = {
        "lanes": settings.num_lanes,
        "balance": has_steps and anchor.balance,
        "ranks": has_steps and anchor.ranks,
        "is_finite_blend": mix.is_finite,
        "weighed_at": mix.first_row,
        "maskings": position.maskings,
    }
    return seal(content | _with_values({**optional, **more}))


def _with_values(items: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in items.items() if value}


def _entries(position: Position) -> list[dict[str, Any]]:
    stream, entries = position.stream, []
    made_with, given = weights_of(stream.settings.data), weights_of(stream.data)
    is_reweighted = made_with != given
    for name, data in position.fingerprints.items():
        first, anchor = position.changes[0].place.of(name), position.anchor.place.of(name)
        entry = dict(name=name, weight=stream.mix.weights.get(name, 0), data=data)
        entry |= dict(cursor=position.here.of(name).cursor, anchor=anchor.cursor)
        if is_reweighted and name in given:
            entry |= dict(made_with=made_with[name], given=given[name])
        optional = {
            "origin": list(first.cursor) != list(anchor.cursor) and first.cursor,
            "origin_rows": first.rows,
            "skipped_tokens": first.skipped_tokens,
            "skipped_in_epoch": first.skipped_in_epoch,
            "credit": stream.mix.credits.get(name),
        }
        entries.append(entry | _with_values(optional))
    return entries


def entries_in(state: Mapping[str, Any]) -> Entries:
    return {entry["name"]: entry for entry in state["sources"]}


def arguments_in(state: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """What the saved loader's `settings.saved()` gave."""
    return {
        name: state["order"][name]
        if name in _IN_ORDER
        else state.get(name, getattr(Settings, name))
        for name in settings.saved()
    }


def parse(state: Mapping[str, Any], first: Position) -> tuple[Position, Mix]:
    """The saved position, for the loader that starts at `first`, and the mix that dealt its rows.

    It is `steps_behind` steps before the state's own.
    """
    stream, entries = first.stream, entries_in(state)
    first_row = _count(state.get("origin_rows", state["anchor_rows"]))
    mix = Mix(
        stream.order,
        {name: check.integer("weight", e["weight"], 0, 2**48) for name, e in entries.items()},
        stream.mix.is_finite,
        check.integer("weighed_at", state.get("weighed_at", 0), 0, first_row),
        {
            name: check.integer("credit", entry.get("credit", 0), -_MOST_CREDIT, _MOST_CREDIT)
            for name, entry in entries.items()
        },
    )
    seq_len = check.integer("seq_len", state["order"]["seq_len"], 1, check.MAX_SEQ_LEN)
    oldest = {name: _reading_in(e, seq_len, stream.settings) for name, e in entries.items()}

    def place(step: Any, rows: Any, key: str) -> Place:
        sources = {
            name: oldest[name].after(turns, _cursor(entries[name][key], stream.settings))
            for name, turns in mix.turns(first_row, _count(rows)).items()
        }
        return Place(_count(step), rows, sources)

    changes = [
        Change(Place(_count(step), _count(rows), {}), *map(_count, pace))
        for step, rows, *pace in state.get("legs", ())[-MOST_CHANGES:]
    ]
    pace = state["global_batch"], state.get("balance", 0), state.get("ranks", 0)
    anchor = Change(place(state["anchor_step"], state["anchor_rows"], "anchor"), *map(_count, pace))
    here = place(state["step"] - _count(state["steps_behind"]), state["rows"], "cursor")
    for earlier, later in itertools.pairwise([*changes, anchor, Change(here)]):
        steps, rows = later.place.step - earlier.place.step, later.place.rows - earlier.place.rows
        if (
            steps < 0
            or earlier.place.rows < first_row
            or earlier.global_batch % max(earlier.ranks, 1)
            or not 0 <= rows <= steps * earlier.global_batch
        ):
            raise ValueError("its steps and rows don't add up")
    if changes:
        changes.insert(0, Change(Place(0, _count(state["origin_rows"]), oldest)))
    absent = {name: e["data"] for name, e in entries.items() if name not in first.fingerprints}
    maskings = tuple((_count(step), masking) for step, masking in state.get("maskings", ()))
    fingerprints = {**first.fingerprints, **absent}
    return Position(stream, here, (*changes, anchor), fingerprints, maskings), mix


def _reading_in(entry: Mapping[str, Any], seq_len: int, settings: Settings) -> Reading:
    """At the first of the changes."""
    cursor = _cursor(entry.get("origin", entry["anchor"]), settings)
    rows, skipped, in_epoch = (
        check.integer(key, entry.get(key, 0), 0, 2**128)
        for key in ("origin_rows", "skipped_tokens", "skipped_in_epoch")
    )
    size = _count(entry["data"]["num_tokens"])
    return Reading(cursor, rows or rows_before(cursor, size, seq_len, settings), skipped, in_epoch)


def _cursor(numbers: Any, settings: Settings) -> Cursor:
    if len(numbers) not in ((4, 7) if settings.num_lanes else (4,)):
        raise ValueError("a cursor has the wrong length")
    return tuple(map(_count, numbers))


def _count(number: Any) -> int:
    return check.integer("each count", number, 0, check.MAX_COUNT)
