"""How much of each source lies before a bookmark.

Only the bookmark and the data decide the result, never what this process happens to have planned.
So all ranks get the same numbers, and may compute new weights from them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tokenfeed import _core
from tokenfeed._base import ConfigError
from tokenfeed._corpus.blend import is_finite_blend
from tokenfeed._order.bookmark import Bookmark
from tokenfeed._order.history import History, turns_between
from tokenfeed._order.order import Order
from tokenfeed._order.stream import Cursor, Tally


class _Reading(NamedTuple):
    """What is known about one source."""

    name: str
    num_tokens: int
    history: History
    origin: Cursor
    cursor: Cursor
    turns: int = 0  # Its rows from `origin` up to `cursor`.
    ahead: int = 0  # Its rows from `cursor` up to the step that is forecast.
    epoch_rows: int = 0  # 0 if they have not been counted.
    sample: Callable[[], Tally] | None = None  # None if the source has left the blend.


def progress_at(mark: Bookmark, step: int | None) -> dict[str, dict[str, Any]]:
    stream, ahead = mark.stream, 0
    if step is not None:
        if (step := mark.checked(step, 0, needs_batch=False)) < mark.here.step:
            raise ConfigError(
                f"step is {step:,}, but progress only looks ahead, from step {mark.here.step:,}. "
                "For an earlier step, load a state from then."
            )
        if stream.order.has_windows:  # Moving the cursors would take a pass.
            ahead = (step - mark.here.step) * mark.global_batch
            ahead = ahead if stream.order.repeat else stream.rows_after(mark.here, ahead)
        else:
            mark = mark.at_step(step)
    here, origin = mark.here, mark.origin
    turns = turns_between(stream.native.schedule, origin.rows, here.rows)
    more = turns_between(stream.native.schedule, here.rows, here.rows + ahead)
    readings = [
        _Reading(
            name,
            corpus.num_tokens,
            mark.history_of(name),
            origin.cursors[i],
            here.cursors[i],
            turns=turns[i],
            ahead=more[i],
            epoch_rows=weight if is_finite_blend(stream.data) else 0,
            sample=partial(stream.sample_of, i),
        )
        for i, (name, corpus, weight) in enumerate(stream.sources)
    ]
    for entry in mark.absent:
        size, cursor = entry["data"]["num_tokens"], entry["cursor"]
        readings.append(_Reading(entry["name"], size, History.saved_in(entry), cursor, cursor))
    return {source.name: _progress_of(source, stream.order) for source in readings}


def _progress_of(source: _Reading, order: Order) -> dict[str, Any]:
    size, skipped = source.num_tokens, source.history.skipped_tokens
    known = source.history.rows(source.origin, size, order)
    rows = source.turns + source.ahead + (known or 0)
    passed: float = 0  # The tokens of the corpus that lie behind, with those that were left out.
    kept = 1.0
    if not order.has_windows:
        in_epoch = _core.tokens_before(size, order, source.name, source.cursor)
        passed = source.cursor[0] * size + in_epoch
    elif size and (rows or known is None):
        if known is None:
            epoch_rows = source.epoch_rows or _sampled_rows(source, order)
            rows += round(source.origin[0] * epoch_rows) + source.origin[1]
        passed = size * _estimated_epochs(source, order, None if known is None else rows)
        if order.overflow in ("truncate", "crop", "drop"):
            if source.sample and (sample := source.sample()).tokens:
                kept = sample.tokens / _covered(sample)
            elif passed > skipped:  # All that is known is how much the rows can hold.
                kept = min(rows * order.seq_len / (passed - skipped), 1)
    return {
        "rows": rows,
        "tokens": round((passed - skipped) * kept) if kept < 1 else round(passed) - skipped,
        "epochs": passed / max(size, 1),
        "skipped_tokens": round(skipped * kept) if kept < 1 else skipped,
    }


def _estimated_epochs(source: _Reading, order: Order, rows: int | None) -> float:
    """With windows, from the best evidence that there is for the number of rows in an epoch."""
    epoch, row, window, window_row = source.cursor
    most = 1.0  # The most of its epoch that can lie before the cursor.
    whole_epochs = epoch - source.history.skipped_tokens / source.num_tokens
    if source.epoch_rows:
        epoch_rows: float = source.epoch_rows
    elif rows is not None and whole_epochs > 0 and (earlier := rows - source.ahead - row) > 0:
        epoch_rows = earlier / whole_epochs
    else:
        windows = _core.count_windows(source.num_tokens, order)
        most = (window + 1) / windows
        if window and row > window_row:
            epoch_rows = (row - window_row) * windows / window
        else:
            epoch_rows = _sampled_rows(source, order)
    return epoch + min(row / epoch_rows, most) + source.ahead / epoch_rows


def _sampled_rows(source: _Reading, order: Order) -> float:
    """An epoch's rows, if all are like the sample's. Without a sample, they are taken as full."""
    if source.sample and (sample := source.sample()).rows:
        return sample.rows * source.num_tokens / _covered(sample)
    return source.num_tokens / order.seq_len


def _covered(sample: Tally) -> int:
    return sample.tokens + sample.truncated_tokens + sample.dropped_tokens
