"""Turns a bookmark into a saved state, and back. docs/formats.md describes the format."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from tokenfeed import _core
from tokenfeed._base import StateError, check
from tokenfeed._corpus import LONE_SOURCE
from tokenfeed._corpus.blend import is_finite_blend, shares_of, weights_of
from tokenfeed._corpus.identity import BOTH_IDS, has_same_documents
from tokenfeed._order.batch_size import BatchSize
from tokenfeed._order.bookmark import MOST_LEGS, Bookmark, Leg, Masking
from tokenfeed._order.carry import Carry
from tokenfeed._order.history import History, turns_between
from tokenfeed._order.order import BLOCKS, Order
from tokenfeed._order.relength import at_new_length
from tokenfeed._order.seal import seal, unseal
from tokenfeed._order.stream import Cursor, Place, Stream

_Entries: TypeAlias = dict[str, dict[str, Any]]  # A state's "sources", by name.

# The keys of "order" in state version 1. Never add to them: torch.distributed.checkpoint can't load
# an old checkpoint into a state that has more keys. Anything new goes inside "position".
_ORDER_KEYS = ("seq_len", "packing", "overflow", "shuffle", "seed", "repeat")
_TOP: Cursor = (0, 0, 0, 0)
_DATA_TERMS = {
    "num_tokens": "token count",
    "range": "range in its files",
    "boundaries": "boundary rule",
    "sample_hash": "hash of sampled tokens",
    "kept_ids": "[bos_id, eos_id] for crops",
}


class Choices(NamedTuple):
    """What a state holds besides the bookmark: the settings that can change as a run goes."""

    size: BatchSize
    masking: Masking | None
    preset_masking: Masking | None = None  # As `BatchSize.preset`.


class Checkpoints:
    """Saves and restores the states of the loader that was made with `stream` and `masking`."""

    def __init__(self, stream: Stream, masking: Masking | None) -> None:
        self._stream, self._masking = stream, masking
        self._order = {key: getattr(stream.order, key) for key in _ORDER_KEYS}
        # Read at once, so that a state can still be saved if the files fail later.
        self._data = [source.corpus._identity() for source in stream.sources]
        if stream.order.overflow == "crop":
            for data, (_, corpus, _) in zip(self._data, stream.sources, strict=True):
                data["kept_ids"] = [corpus._native.first_id, corpus._native.last_id]

    def save(
        self, mark: Bookmark, choices: Choices, world_size: Callable[[], int], steps: int = 0
    ) -> dict[str, Any]:
        """The state for `steps` batches past `mark`.

        `steps` is 0 unless a failing file kept the cursors from being moved that far. Then they are
        moved when the state is loaded.
        """
        here, anchor, order = mark.here, mark.anchor, mark.stream.order
        made_with, given = weights_of(self._stream.data), weights_of(mark.stream.data)
        is_reweighted, is_finite = made_with != given, is_finite_blend(mark.stream.data)
        sources = []
        for i, (name, _, weight) in enumerate(mark.stream.sources):
            entry = dict(name=name, weight=weight, data=self._data[i])
            entry |= dict(cursor=here.cursors[i], anchor=anchor.cursors[i])
            if list(mark.origin.cursors[i]) != list(anchor.cursors[i]):
                entry["origin"] = mark.origin.cursors[i]
            if is_reweighted:
                entry |= dict(made_with=made_with[name], given=given[name])
            sources.append(
                entry | mark.stream.carry.to_save(name) | mark.history_of(name).to_save()
            )
        # An older release would resume wrongly without any of these.
        essential = {
            "is_finite_blend": is_finite,
            "pad_segments_to": order.pad_segments_to > 1 and order.pad_segments_to,
            "update": _update_of(mark, here.step + steps, choices.size.now),
        }
        has_steps = here.step + steps > anchor.step
        is_new = is_reweighted or any(essential.values()) or order.overflow == "crop"
        of_version_3 = {
            "ranks": has_steps and mark.ranks,
            "weighed_at": mark.stream.carry.first_row,
            "batch_sizes": choices.size.to_save(world_size),
            "transforms": choices.masking != self._masking and [self._masking, choices.masking],
            "maskings": mark.maskings,
        }
        is_newest = any(of_version_3.values()) or any(leg.ranks for leg in mark.legs)
        content = {
            "version": 3 if is_newest else 2 if is_new else order.version,
            "order_version": order.version,
            "order": dict(self._order),
            "step": here.step + steps,
            "anchor_step": anchor.step,
            "anchor_rows": anchor.rows,
            "global_batch": mark.global_batch if has_steps else 0,
            "rows": here.rows,
            "steps_behind": steps,
            "sources": [*sources, *mark.absent],
        }
        if mark.legs:
            legs = [(*leg[:3], *filter(None, leg[3:])) for leg in mark.legs]
            content |= dict(origin_rows=mark.origin.rows, legs=legs)
        optional: dict[str, Any] = dict(lanes=order.lanes, balance=has_steps and mark.balance)
        optional |= essential | of_version_3
        return seal(content | {key: value for key, value in optional.items() if value})

    def restore(
        self, state: Mapping[str, Any], choices: Choices, world_size: Callable[[], int], keep: bool
    ) -> tuple[Bookmark, Choices]:
        """`choices` are the loader's. If `keep`, they stay, whatever the state's.

        Only a state from within an update asks for `world_size`, as asking settles the ranks.
        """
        content = unseal(state)
        ranks = world_size() if "update" in content else 0
        try:
            size = choices.size if keep else choices.size.after_loading(content)
            size = size.settled(ranks) if ranks else size
            mark = _in_same_update(content, self._restore(content), size.now, ranks)
            if self._masking is None:
                return replace(mark, maskings=()), Choices(size, None)
            made_with, latest = content.get("transforms", [self._masking] * 2)
            restored = latest if made_with == self._masking else self._masking
            if "transforms" not in content:
                restored = choices.preset_masking or restored
            choices = choices._replace(size=size, masking=choices.masking if keep else restored)
            return mark if choices.masking == latest else mark.remasked(latest), choices
        except (
            ArithmeticError,
            AttributeError,
            LookupError,
            RecursionError,
            TypeError,
            ValueError,
        ) as error:
            raise StateError(
                f"the state is damaged ({type(error).__name__}: {str(error)[:100]}). Load it "
                "exactly as state_dict() returned it."
            ) from None

    def _restore(self, state: Mapping[str, Any]) -> Bookmark:
        saved: _Entries = {entry["name"]: entry for entry in state["sources"]}
        for entry in saved.values():  # `save` leaves it out if they are the same.
            entry.setdefault("origin", entry["anchor"])
        self._check_kind(state, saved)
        self._check_order(state["order"] | {"pad_segments_to": state.get("pad_segments_to", 1)})
        self._check_data(saved)
        old_shares = {name: entry["weight"] for name, entry in saved.items() if entry["weight"]}
        stream = self._stream_for(saved, old_shares)
        order, old_length = stream.order, state["order"]["seq_len"]
        old_order = replace(
            order, seq_len=check.integer("seq_len", old_length, 1, check.MAX_SEQ_LEN)
        )
        is_same_mix = old_shares == stream.shares
        if not is_same_mix and state["steps_behind"]:
            raise StateError(
                "the state was saved while its files were failing, so it needs the sources and "
                "weights that it had. Load it with those, and save it again."
            )
        carry = Carry.saved_in(state)
        if not is_same_mix or (old_length, state.get("lanes", 0)) != (order.seq_len, order.lanes):
            weights = [
                (k, check.integer("weight", e["weight"], 0, 2**48)) for k, e in saved.items()
            ]
            is_finite = state.get("is_finite_blend", False)
            schedule = _core.Schedule(weights, old_order, is_finite, carry.native(saved))
            state, saved = _from_here(state, saved, old_order, schedule)
            carry = carry if is_same_mix else carry.after(state["rows"], weights, schedule)
        if carry.first_row:
            stream = stream.carrying(carry)
        if old_length != order.seq_len:
            saved = at_new_length(saved, old_order, order.seq_len)
        mark = _bookmark_of(state, saved, stream)
        here = mark.here
        if behind := check.integer("steps_behind", state["steps_behind"], 0, here.step):
            rows = behind * mark.global_batch
            check.integer("the rows to pass", rows, 1, check.MAX_COUNT - here.rows)
            mark = replace(mark, here=replace(here, step=here.step - behind)).after(behind)
        return mark

    def _stream_for(self, saved: _Entries, shares: dict[str, int]) -> Stream:
        """The weights that set_weights gave the saved loader, if this one was made as that was.

        Otherwise the weights that this loader was made with.
        """
        stream, ours = self._stream, weights_of(self._stream.data)
        theirs = {name: entry["made_with"] for name, entry in saved.items() if "made_with" in entry}
        if not theirs or shares_of(theirs) != stream.shares or not shares.keys() <= ours.keys():
            return stream
        heaviest = max(theirs, key=theirs.__getitem__)
        scale = ours[heaviest] / theirs[heaviest]  # As from 0.7 and 0.3 to 7 and 3.
        return stream.reweighted(
            {name: saved[name]["given"] * scale for name in theirs.keys() & ours}
        )

    def _check_kind(self, state: Mapping[str, Any], saved: _Entries) -> None:
        """A finite blend's turns follow from its sources' rows, so none of those may change."""
        was, now = state.get("is_finite_blend", False), is_finite_blend(self._stream.data)
        if not (was or now):
            return
        names = [source.name for source in self._stream.sources]
        same_length = state["order"]["seq_len"] == self._order["seq_len"]
        if not (was and now and same_length and saved.keys() == set(names)):
            kinds = "no finite blend", "a finite blend"
            raise StateError(
                f"the state has {kinds[was]} ({', '.join(map(repr, saved))}) at seq_len="
                f"{state['order']['seq_len']}, and this loader has {kinds[now]} "
                f"({', '.join(map(repr, names))}) at seq_len={self._order['seq_len']}. A finite "
                "blend resumes only as it was; for a run that changes, give the sources weights."
            )

    def _check_order(self, saved: Mapping[str, Any]) -> None:
        ours = self._order | {"pad_segments_to": self._stream.order.pad_segments_to}
        if saved["packing"] == "concat":  # Its rows never depended on `overflow`.
            saved = {**saved, "overflow": "split"}
        changed = [name for name, value in ours.items() if saved[name] != value]
        if not changed or (changed == ["seq_len"] and saved["shuffle"] == BLOCKS):
            return
        changes = (f"{key} was {saved[key]!r} and is now {ours[key]!r}" for key in changed)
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
            raise StateError(
                f"the state has none of this blend's sources, only {', '.join(map(repr, saved))}, "
                "so each would start from its first row. To continue a source, give it its old "
                "name. If all are new, keep an old one in the blend, with weight 0."
            )
        gone = {saved[name]["data"]["sample_hash"]: name for name in saved.keys() - names}
        for (name, corpus, _), data in zip(self._stream.sources, self._data, strict=True):
            if name not in saved:
                if (old_name := gone.get(data["sample_hash"])) is not None:
                    raise StateError(
                        f"source {name!r} would start from its first row, though its data was "
                        f"being read as {old_name!r}. Give it that name to continue; or to start "
                        f"again, keep {old_name!r} in the blend too, with weight 0."
                    )
                continue
            old = _as_it_acted(saved[name]["data"])
            changed = [key for key in data if old[key] != data[key]]
            if changed[:1] == ["boundaries"] and has_same_documents(corpus._native, old):
                changed = ["kept_ids"] * ("kept_ids" in changed)
            if changes := [
                f"its {_DATA_TERMS[key]} was {old[key]} and is now {data[key]}" for key in changed
            ]:
                way_out = "Use the saved run's files and options, or start without the state."
                if (
                    old["boundaries"]
                    == data["boundaries"].replace(BOTH_IDS, "eos_id")
                    != data["boundaries"]
                ):
                    way_out = "To go on with the saved documents, leave bos_id out."
                raise StateError(
                    f"the state belongs to other data than source {name!r} ({corpus._paths[0]}): "
                    f"{'; '.join(changes)}. {way_out}"
                )


def _as_it_acted(data: dict[str, Any]) -> dict[str, Any]:
    """A saved fingerprint, less a bos_id that was also the eos_id, and so started nothing."""
    first, last = data.get("kept_ids", (None, None))
    is_idle = first == last and data["boundaries"] == f"eos_id={last}"
    return data | {"kept_ids": [None, last]} if is_idle else data


def _update_of(mark: Bookmark, step: int, batch_size: int) -> dict[str, Any] | None:
    """What the rest of the update under way depends on, besides `balance` and the global batch."""
    update = mark.update_around(step)
    return (
        None
        if update is None
        else dict(end=update.stop, batch_size=batch_size, drop_last=mark.stream.drop_last)
    )


def _in_same_update(
    state: Mapping[str, Any], mark: Bookmark, batch_size: int, world_size: int
) -> Bookmark:
    """`mark` was restored from `state`. Raises unless it finishes the saved update as it was."""
    saved, ours = state.get("update"), _update_of(mark, mark.here.step, batch_size)
    if saved is None:
        # The saved loop's end may have cut its last update short. The next then starts here.
        return mark if ours is None else mark.anchored_here()
    if mark.stream.order.repeat:  # An endless stream never had a batch to drop.
        saved = saved | {"drop_last": False}
    if saved != ours or mark.under(batch_size, world_size).leg[:-1] != mark.leg[:-1]:
        raise StateError(
            f"the state was saved at step {state['step']:,}, within an update that ends at step "
            f"{saved['end']:,}. So it resumes only as it was: with balance={state['balance']}, "
            f"batch_size={saved['batch_size']}, world_size="
            f"{state['global_batch'] // saved['batch_size']}, and the same weights, seq_len, "
            "lanes, drop_last and num_batches. To change those, load a state from between updates."
        )
    return mark


def _from_here(
    state: Mapping[str, Any], saved: _Entries, order: Order, schedule: _core.Schedule
) -> tuple[dict[str, Any], _Entries]:
    """As `Bookmark.from_here`, for a state whose own stream this loader doesn't have."""
    turns = turns_between(schedule, state.get("origin_rows", state["anchor_rows"]), state["rows"])
    moved = {}
    for (name, entry), count in zip(saved.items(), turns, strict=True):
        origin, size = entry["origin"], entry["data"]["num_tokens"]
        history = History.saved_in(entry).after(count, origin, size, order)
        moved[name] = entry | history.to_save() | {"anchor": entry["cursor"]}
    step = state["step"] - state["steps_behind"]
    return {
        **state,
        **dict(anchor_step=step, anchor_rows=state["rows"], legs=[], maskings=[]),
    }, moved


def _bookmark_of(state: Mapping[str, Any], saved: _Entries, stream: Stream) -> Bookmark:
    def count(number: Any) -> int:
        return check.integer("each count", number, 0, check.MAX_COUNT)

    def place(step: int, rows: int, key: str) -> Place:
        cursors = [tuple(saved[name][key]) if name in saved else _TOP for name in names]
        if not set(map(len, cursors)) <= ({4, 7} if stream.order.lanes else {4}):
            raise ValueError("a cursor has the wrong length")
        for number in itertools.chain(*cursors):
            count(number)
        return Place(count(step), count(rows), cursors)

    names = dict.fromkeys(source.name for source in stream.sources)
    legs = tuple(Leg(*map(count, leg)) for leg in state.get("legs", ()))[-MOST_LEGS:]
    anchor = place(state["anchor_step"], state["anchor_rows"], "anchor")
    histories = {name: History.saved_in(entry) for name, entry in saved.items()}
    return Bookmark(
        stream,
        place(state["step"], state["rows"], "cursor"),
        anchor,
        place(legs[0].step, state["origin_rows"], "origin") if legs else anchor,
        count(state["global_batch"]),
        legs,
        {name: history for name, history in histories.items() if name in names},
        tuple(
            dict(name=name, weight=0, data=entry["data"], cursor=entry["cursor"])
            | dict(anchor=entry["cursor"], **histories[name].to_save())
            | stream.carry.to_save(name)
            for name, entry in saved.items()
            if name not in names
        ),
        count(state.get("balance", 0)),
        count(state.get("ranks", 0)),
        tuple((count(step), masking) for step, masking in state.get("maskings", ())),
    )
