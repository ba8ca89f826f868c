"""Turns a bookmark into a saved state, and back. docs/formats.md describes the format."""

import itertools
import json
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenfeed._base import StateError, check, warn
from tokenfeed._corpus import LONE_SOURCE
from tokenfeed._corpus.identity import has_same_documents
from tokenfeed._order.order import BLOCKS
from tokenfeed._order.relength import at_new_length
from tokenfeed._order.stream import Bookmark, Cursor, Place, Stream

_NEWEST = {"version": 2, "order_version": 2}
# The keys of "order" in state version 1. Never add to them: torch.distributed.checkpoint can't load
# an old checkpoint into a state that has more keys. Anything new goes inside "position".
_ORDER_KEYS = ("seq_len", "packing", "overflow", "shuffle", "seed", "repeat")
_IN_POSITION = ("rows", "steps_behind", "sources", "lanes")
_TOP: Cursor = (0, 0, 0, 0)
_DATA_TERMS = {
    "num_tokens": "token count",
    "range": "range in its files",
    "boundaries": "boundary rule",
    "sample_hash": "hash of sampled tokens",
}


class Checkpoints:
    """Saves and restores the bookmarks of one stream."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._order = {key: getattr(stream.order, key) for key in _ORDER_KEYS}
        # Read at once, so that a state can still be saved if the files fail later.
        self._data = [source.corpus._identity() for source in stream.sources]
        # The saved entries of sources that have left the blend. They are saved again each time, so
        # that a source that returns continues where it was.
        self._absent: list[dict[str, Any]] = []
        self._skipped: dict[str, int] = {}  # The tokens that changes of seq_len have passed over.

    def save(self, mark: Bookmark, steps: int = 0) -> dict[str, Any]:
        """The state for `steps` batches past `mark`.

        `steps` is 0 unless a failing file kept the cursors from being moved that far. Then they are
        moved when the state is loaded.
        """
        here, anchor = mark.here, mark.anchor
        sources = [
            {
                "name": source.name,
                "weight": source.weight,
                "data": data,
                "cursor": here.cursors[i],
                "anchor": anchor.cursors[i],
            }
            | (
                {"skipped_tokens": self._skipped[source.name]}
                if source.name in self._skipped
                else {}
            )
            for i, (source, data) in enumerate(zip(self._stream.sources, self._data, strict=True))
        ]
        order = self._stream.order
        content = {
            "version": order.version,
            "order_version": order.version,
            "order": dict(self._order),
            "step": here.step + steps,
            "anchor_step": anchor.step,
            "anchor_rows": anchor.rows,
            "global_batch": mark.global_batch if here.step + steps > anchor.step else 0,
            "rows": here.rows,
            "steps_behind": steps,
            "sources": sources + self._absent,
        }
        return seal(content | ({"lanes": order.lanes} if order.lanes else {}))

    def restore(self, state: Mapping[str, Any]) -> Bookmark:
        content = unseal(state)
        try:
            return self._restore(content)
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise StateError(
                f"the state is damaged ({type(error).__name__}: {str(error)[:100]}). Load it "
                "exactly as state_dict() returned it."
            ) from None

    def _restore(self, state: Mapping[str, Any]) -> Bookmark:
        self._check_order(state["order"])
        sources = self._stream.sources
        saved = {entry["name"]: entry for entry in state["sources"]}
        self._check_data(saved)
        order, old_length = self._stream.order, state["order"]["seq_len"]
        if old_length != order.seq_len:
            saved = at_new_length(saved, old_length, order)

        def place(step: str, rows: str, cursor: str) -> Place:
            cursors = [tuple(saved[s.name][cursor]) if s.name in saved else _TOP for s in sources]
            if not set(map(len, cursors)) <= ({4, 7} if order.lanes else {4}):
                raise ValueError("a cursor has the wrong length")
            for number in itertools.chain((state[step], state[rows]), *cursors):
                check.integer("each count", number, 0, check.MAX_COUNT)
            return Place(state[step], state[rows], cursors)

        here = anchor = place("step", "rows", "cursor")
        old_weights = {name: entry["weight"] for name, entry in saved.items() if entry["weight"]}
        same_mix = old_weights == {
            source.name: source.weight for source in sources if source.weight
        }
        if same_mix and (old_length, state.get("lanes", 0)) == (order.seq_len, order.lanes):
            anchor = place("anchor_step", "anchor_rows", "anchor")
        global_batch = check.integer("global_batch", state["global_batch"], 0, check.MAX_COUNT)
        mark = Bookmark(here, anchor, global_batch)
        if behind := check.integer("steps_behind", state["steps_behind"], 0, here.step):
            if not same_mix:
                raise StateError(
                    "the state was saved while its files were failing, so it needs the sources "
                    "and weights that it had. Load it with those, and save it again."
                )
            check.integer("the rows to pass", behind * global_batch, 1, check.MAX_COUNT - here.rows)
            earlier = Place(here.step - behind, here.rows, here.cursors)
            mark = self._stream.after(replace(mark, here=earlier), behind)
        self._skipped = {
            name: int(entry["skipped_tokens"])
            for name, entry in saved.items()
            if "skipped_tokens" in entry
        }
        present = {source.name for source in sources}
        self._absent = [
            {**entry, "weight": 0, "anchor": entry["cursor"]}
            for name, entry in saved.items()
            if name not in present
        ]
        return mark

    def _check_order(self, saved: Mapping[str, Any]) -> None:
        changed = [name for name, value in self._order.items() if saved[name] != value]
        if not changed or (changed == ["seq_len"] and saved["shuffle"] == BLOCKS):
            return
        changes = (f"{key} was {saved[key]!r} and is now {self._order[key]!r}" for key in changed)
        more = " Only a run with shuffle='blocks' can go on at another seq_len."
        raise StateError(
            f"the state belongs to another order of rows: {'; '.join(changes)}. Use the saved "
            f"settings, or start without the state.{more * (changed == ['seq_len'])}"
        )

    def _check_data(self, saved: Mapping[str, Any]) -> None:
        names = [source.name for source in self._stream.sources]
        if names == [LONE_SOURCE] and LONE_SOURCE not in saved:
            raise StateError(
                f"the state is that of a blend of {', '.join(map(repr, saved))}, but this loader "
                "has a lone corpus. Put the corpus in a Blend under its old name."
            )
        if saved.keys().isdisjoint(names):
            warn(
                f"the state has none of this blend's sources, only {', '.join(map(repr, saved))}, "
                "so each starts from its first row. To continue a source, give it its old name."
            )
            return
        gone = {saved[name]["data"]["sample_hash"]: name for name in saved.keys() - names}
        for (name, corpus, _), data in zip(self._stream.sources, self._data, strict=True):
            if name not in saved:
                if (old_name := gone.get(data["sample_hash"])) is not None:
                    warn(
                        f"source {name!r} starts from its first row, though its data was being "
                        f"read as {old_name!r}. Give it that name to continue."
                    )
                continue
            old = saved[name]["data"]
            changed = [key for key in _DATA_TERMS if old[key] != data[key]]
            if changed[:1] == ["boundaries"] and has_same_documents(corpus._native, old):
                continue
            if changes := [
                f"its {_DATA_TERMS[key]} was {old[key]} and is now {data[key]}" for key in changed
            ]:
                raise StateError(
                    f"the state belongs to other data than source {name!r} ({corpus._paths[0]}): "
                    f"{'; '.join(changes)}. Use the saved run's files and options, or start "
                    "without the state."
                )


def seal(content: Mapping[str, Any]) -> dict[str, Any]:
    """Makes the state: the cursors and a checksum go into one JSON string, under "position".

    They are one string for the sake of torch.distributed.checkpoint, for two reasons:
    - It takes each value of a state from any rank, and a failing file can leave ranks with
      different cursors. One string can't be mixed from two ranks.
    - It flattens lists into keys, so a list of sources would not load into a blend of another size.
    """
    position = {key: content[key] for key in _IN_POSITION if key in content}
    position["checksum"] = _checksum(content)
    plain = {key: value for key, value in content.items() if key not in _IN_POSITION}
    return plain | {"position": json.dumps(position, separators=(",", ":"))}


def _checksum(content: Mapping[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(content, sort_keys=True).encode()):08x}"


def unseal(state: Any) -> dict[str, Any]:
    """The reverse of `seal`. Raises if the state's version is too new or its checksum is wrong."""
    if not isinstance(state, Mapping) or not _NEWEST.keys() <= state.keys():
        raise StateError(
            f"this {type(state).__name__} is not a loader's state. Pass what state_dict() returned."
        )
    for key, known in _NEWEST.items():
        if type(state[key]) is int and state[key] > known:
            raise StateError(
                f"the state has {key} {state[key]}, but this tokenfeed reads up to {known}. "
                "Upgrade tokenfeed."
            )
    try:
        content = dict(state)
        content = json.loads(content.pop("position")) | content
        intact = content.pop("checksum") == _checksum(content)
    except (KeyError, TypeError, ValueError, RecursionError):
        intact = False
    if not intact:
        raise StateError(
            "the state is damaged or was edited: its checksum does not match. Load it exactly as "
            "state_dict() returned it, or load an earlier one and seek()."
        )
    return content
