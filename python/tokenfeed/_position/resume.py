"""Saves a loader, and resumes one: that is to parse a state, and make a running loader's moves."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tokenfeed._base import ShardError, StateError, check
from tokenfeed._corpus import Blend, Corpus
from tokenfeed._corpus.blend import reweighted, shares_of, weights_of
from tokenfeed._position.choices import Choices
from tokenfeed._position.fit import check_fit
from tokenfeed._position.position import Position
from tokenfeed._position.seal import unseal
from tokenfeed._position.state import entries_in, parse, write

_DAMAGE = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def save(
    position: Position, step: int, choices: Choices, world_size: Callable[[], int]
) -> dict[str, Any]:
    """The state just before `step`."""
    try:
        position = position.at_step(step)
    except ShardError:
        # Moving the cursors needs a file that has failed, and that only other ranks have used so
        # far. So the state records how many steps the cursors are behind.
        if position.here.step > step:
            position = replace(position, here=position.anchor.place)
    more = choices.to_save(world_size) | {"update": _update_of(position, step, choices.size.now)}
    return write(position, more, step - position.here.step)


def resume(
    sealed: Mapping[str, Any],
    first: Position,
    choices: Choices,
    world_size: Callable[[], int],
    keeps_choices: bool,
) -> tuple[Position, Choices]:
    """For the loader that starts at `first`, and now has `choices`.

    Only a state from within an update asks for `world_size`, as asking settles the ranks.
    """
    state = unseal(sealed)
    ranks = world_size() if "update" in state else 0
    try:
        check_fit(state, first)
        choices = choices if keeps_choices else choices.after_loading(state)
        if ranks:
            choices = choices._replace(size=choices.size.settled(ranks))
        position = _in_same_update(state, _moved_on(state, first), choices.size.now, ranks)
        if choices.masking is None:
            return replace(position, maskings=()), choices
        _, latest = state.get("transforms", [choices.first_masking] * 2)
        return position if choices.masking == latest else position.remasked(latest), choices
    except _DAMAGE as error:
        raise StateError(
            f"the state is damaged ({type(error).__name__}: {str(error)[:100]}). Load it "
            "exactly as state_dict() returned it."
        ) from None


def _moved_on(state: Mapping[str, Any], first: Position) -> Position:
    """The saved position, after the changes from the saved loader's settings to this one's."""
    position, mix = parse(state, first)
    settings, behind = first.stream.settings, state["steps_behind"]
    position = position.reweighted(_weighted_as_saved(state, settings.data), mix)
    if position.stream.mix.first_row and not settings.repeat:
        raise ValueError("a finite loader's weights never change")
    if behind and position.stream.mix.shares != mix.shares:
        raise StateError(
            "the state was saved while its files were failing, so it needs the sources and "
            "weights that it had. Load it with those, and save it again."
        )
    if state.get("lanes", 0) != settings.num_lanes:
        position = position.begun_at(position.here)
    if state["order"]["seq_len"] != settings.seq_len:
        position = position.from_length(state["order"]["seq_len"])
    if behind:
        rows = behind * position.anchor.global_batch
        check.integer("the rows to pass", rows, 1, check.MAX_COUNT - position.here.rows)
    return position.after(behind)


def _weighted_as_saved(state: Mapping[str, Any], data: Corpus | Blend) -> Corpus | Blend:
    """With the weights that set_weights gave the saved loader, if this one was made as that was."""
    ours, saved = weights_of(data), entries_in(state)
    theirs = {name: entry["made_with"] for name, entry in saved.items() if "made_with" in entry}
    used = {name for name, entry in saved.items() if entry["weight"]}
    if not theirs or shares_of(theirs) != shares_of(ours) or not used <= ours.keys():
        return data
    heaviest = max(theirs, key=theirs.__getitem__)
    scale = ours[heaviest] / theirs[heaviest]  # As from 0.7 and 0.3 to 7 and 3.
    return reweighted(data, {name: saved[name]["given"] * scale for name in theirs.keys() & ours})


def _update_of(position: Position, step: int, batch_size: int) -> dict[str, Any] | None:
    """What the rest of the update under way depends on, besides `balance` and the global batch."""
    if (update := position.update_around(step)) is None:
        return None
    settings = position.stream.settings
    by_length = {"trim": True} if settings.trim else {}
    return dict(end=update.stop, batch_size=batch_size, drop_last=settings.drop_last, **by_length)


def _in_same_update(
    state: Mapping[str, Any], position: Position, batch_size: int, world_size: int
) -> Position:
    """Raises unless `position` finishes the update within which `state` was saved as it began."""
    saved, ours = state.get("update"), _update_of(position, position.here.step, batch_size)
    if saved is None:
        # The saved loop's end may have cut its last update short. The next then starts here.
        return position if ours is None else position.anchored_here()
    if position.stream.settings.repeat:  # An endless stream never had a batch to drop.
        saved = saved | {"drop_last": False}
    # A state that doesn't say how many ranks it had is taken to have had today's.
    now = position.under(batch_size, world_size).anchor._replace(ranks=position.anchor.ranks)
    if saved != ours or now != position.anchor:
        raise StateError(
            f"the state was saved at step {state['step']:,}, within an update that ends at step "
            f"{saved['end']:,}. So it resumes only as it was: with balance={state['balance']}, "
            f"batch_size={saved['batch_size']}, world_size="
            f"{state['global_batch'] // saved['batch_size']}, and the same weights, seq_len, "
            "lanes, trim, drop_last and num_batches. To change those, load a state from between "
            "updates."
        )
    return position
