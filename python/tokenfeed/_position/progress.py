"""How much of each source lies before a position.

Only the position and the data decide the result, never what this process happens to have planned.
So all ranks get the same numbers, and may compute new weights from them.
"""

from typing import Any

from tokenfeed._base import ConfigError
from tokenfeed._position.position import Position
from tokenfeed._position.stream import Tally


def progress_at(position: Position, step: int | None) -> dict[str, dict[str, Any]]:
    stream, here, ahead = position.stream, position.here, 0
    if step is not None:
        if (step := position.checked(step, 0, needs_batch=False)) < here.step:
            raise ConfigError(
                f"step is {step:,}, but progress only looks ahead, from step {here.step:,}. "
                "For an earlier step, load a state from then."
            )
        if stream.settings.has_windows:  # Moving the cursors would take a pass.
            ahead = (step - here.step) * position.anchor.global_batch
            ahead = ahead if stream.settings.repeat else stream.rows_after(here, ahead)
        else:
            position = position.at_step(step)
    more = stream.mix.turns(here.rows, here.rows + ahead)
    return {name: _progress_of(position, name, more.get(name, 0)) for name in position.fingerprints}


def _progress_of(position: Position, name: str, ahead: int) -> dict[str, Any]:
    """`ahead` counts the source's rows from the position up to the step that is forecast."""
    stream, settings, size = position.stream, position.stream.settings, position.size_of(name)
    cursor, counted, skipped, _ = position.here.of(name)
    rows = ahead + (_estimated_rows(position, name) if counted is None else counted)
    passed: float = 0  # The tokens of the corpus that lie behind, with those that were left out.
    kept = 1.0
    if not settings.has_windows:
        passed = cursor[0] * size + stream.order.tokens_before(size, name, cursor)
    elif size and rows:
        passed = size * _estimated_epochs(position, name, ahead)
        if settings.overflow in ("truncate", "crop", "drop"):
            if (sample := stream.sample_of(name)) and sample.tokens:
                kept = sample.tokens / _covered(sample)
            elif passed > skipped:  # All that is known is how much the rows can hold.
                kept = min(rows * settings.seq_len / (passed - skipped), 1)
    return {
        "rows": rows,
        "tokens": round((passed - skipped) * kept) if kept < 1 else round(passed) - skipped,
        "epochs": passed / max(size, 1),
        "skipped_tokens": round(skipped * kept) if kept < 1 else skipped,
    }


def _estimated_rows(position: Position, name: str) -> int:
    """Only those before the first of the changes need an estimate."""
    first = position.changes[0].place
    epoch, row, *_ = first.of(name).cursor
    since = position.stream.mix.turns(first.rows, position.here.rows).get(name, 0)
    return round(epoch * _epoch_rows(position, name)) + row + since


def _estimated_epochs(position: Position, name: str, ahead: int) -> float:
    """With windows, from the best evidence that there is for the number of rows in an epoch."""
    (epoch, row, window, window_row), counted, skipped, _ = position.here.of(name)
    size, most = position.size_of(name), 1.0  # The most of its epoch that can lie behind.
    whole_epochs = epoch - skipped / size
    if position.stream.mix.is_finite:
        epoch_rows = _epoch_rows(position, name)
    elif counted is not None and whole_epochs > 0 and counted > row:
        epoch_rows = (counted - row) / whole_epochs
    else:
        windows = position.stream.order.count_windows(size)
        most = (window + 1) / windows
        if window and row > window_row:
            epoch_rows = (row - window_row) * windows / window
        else:
            epoch_rows = _epoch_rows(position, name)
    return epoch + min(row / epoch_rows, most) + ahead / epoch_rows


def _epoch_rows(position: Position, name: str) -> float:
    """As a finite blend has counted them; or if all are like a sample's; or if all are full."""
    stream, size = position.stream, position.size_of(name)
    if stream.mix.is_finite:
        return stream.mix.weights[name]
    if (sample := stream.sample_of(name)) and sample.rows:
        return sample.rows * size / _covered(sample)
    return size / stream.settings.seq_len


def _covered(sample: Tally) -> int:
    return sample.tokens + sample.truncated_tokens + sample.dropped_tokens
