"""Whether a saved state belongs to a loader's data and settings."""

from collections.abc import Mapping
from typing import Any

from tokenfeed._base import StateError
from tokenfeed._corpus import LONE_SOURCE
from tokenfeed._corpus.identity import BOTH_IDS, has_same_documents
from tokenfeed._position.position import Position
from tokenfeed._position.state import Entries, arguments_in, entries_in
from tokenfeed._settings import BLOCKS, Settings

_DATA_TERMS = {
    "num_tokens": "token count",
    "range": "range in its files",
    "boundaries": "boundary rule",
    "sample_hash": "hash of sampled tokens",
    "selection": "hash of the selected documents",
    "kept_ids": "[bos_id, eos_id] for crops",
}


def check_fit(state: Mapping[str, Any], first: Position) -> None:
    """For the loader that starts at `first`."""
    saved = entries_in(state)
    _check_kind(state, saved, first)
    _check_arguments(state, first.stream.settings)
    _check_data(saved, first)


def _check_kind(state: Mapping[str, Any], saved: Entries, first: Position) -> None:
    """A finite blend's turns follow from its sources' rows, so none of those may change."""
    was = state.get("is_finite_blend", False), set(saved), state["order"]["seq_len"]
    now = first.stream.mix.is_finite, set(first.fingerprints), first.stream.settings.seq_len
    if (was[0] or now[0]) and was != now:
        old, new = (
            f"{'a' if is_finite else 'no'} finite blend ({', '.join(map(repr, sorted(names)))}) at "
            f"seq_len={seq_len}"
            for is_finite, names, seq_len in (was, now)
        )
        raise StateError(
            f"the state has {old}, and this loader has {new}. A finite blend resumes only as it "
            "was; for a run that changes, give the sources weights."
        )


def _check_arguments(state: Mapping[str, Any], settings: Settings) -> None:
    saved, ours = arguments_in(state, settings), settings.saved()
    if saved["packing"] == "concat":  # Its rows never depended on `overflow`.
        saved["overflow"] = "split"
    changed = [name for name, value in ours.items() if saved[name] != value]
    if not changed or (changed == ["seq_len"] and saved["shuffle"] == BLOCKS):
        return
    changes = (f"{key} was {saved[key]!r} and is now {ours[key]!r}" for key in changed)
    more = " Only a run with shuffle='blocks' can go on at another seq_len."
    raise StateError(
        f"the state belongs to other settings: {'; '.join(changes)}. Use the saved "
        f"ones, or start without the state.{more * (changed == ['seq_len'])}"
    )


def _check_data(saved: Entries, first: Position) -> None:
    names = list(first.fingerprints)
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
    for name, corpus, _ in first.stream.sources:
        data = first.fingerprints[name]
        if name not in saved:
            if (old_name := gone.get(data["sample_hash"])) is not None:
                raise StateError(
                    f"source {name!r} would start from its first row, though its data was "
                    f"being read as {old_name!r}. Give it that name to continue; or to start "
                    f"again, keep {old_name!r} in the blend too, with weight 0."
                )
            continue
        old = _as_it_acted(saved[name]["data"])
        # "selection" is compared even if only the state has it.
        changed = [key for key in {**data, "selection": None} if old.get(key) != data.get(key)]
        if changed[:1] == ["boundaries"] and has_same_documents(corpus._native, old):
            changed = [key for key in changed if key not in ("boundaries", "sample_hash")]
        if changes := [
            f"its {_DATA_TERMS[key]} was {old.get(key)} and is now {data.get(key)}"
            for key in changed
        ]:
            way_out = "Use the saved run's files and options, or start without the state."
            if "selection" in changed:
                way_out = "Select and split as the saved run did, or start without the state."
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
