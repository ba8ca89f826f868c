"""What is measured within one process. Each clock starts before the dataset is opened."""

import copy
import time
from pathlib import Path
from typing import Any, NamedTuple

from remote.contender import Contender
from remote.data import NUM_TOKENS, ROWS, SEQ_LEN
from remote.ours import Tokenfeed, grid_in, memory_bound_mb
from remote.usage import Peaks, stored_bytes, watching_memory

STEP_TOKENS_PER_SECOND = 200_000

_MIDDLE_STEP = NUM_TOKENS // (ROWS * SEQ_LEN) // 2


class Epoch(NamedTuple):
    first_batch_seconds: float
    tokens_per_second: float
    stored_bytes: int
    middle_state: Any


def epoch(contender: Contender, port: int, cache: Path) -> Epoch:
    stored, started = stored_bytes(), time.perf_counter()
    loader = contender.open(port, cache)
    batches = contender.batches(loader)
    tokens = next(batches)
    first_batch_seconds = time.perf_counter() - started
    for step, count in enumerate(batches, 2):
        tokens += count
        if step == _MIDDLE_STEP:
            state = copy.deepcopy(loader.state_dict())
    seconds = time.perf_counter() - started
    if not 0 <= tokens - NUM_TOKENS < ROWS * SEQ_LEN:  # The last batch may have padding.
        raise RuntimeError(f"{contender.name} gave {tokens:,} tokens instead of {NUM_TOKENS:,}")
    return Epoch(first_batch_seconds, NUM_TOKENS / seconds, stored_bytes() - stored, state)


def resume(contender: Contender, port: int, cache: Path, *, state: Any) -> float:
    """Seconds to the first batch."""
    started = time.perf_counter()
    loader = contender.open(port, cache)
    loader.load_state_dict(state)
    batches = contender.batches(loader)
    next(batches)
    return time.perf_counter() - started


def open_and_save(contender: Tokenfeed, port: int, cache: Path) -> float:
    """Seconds to open the corpus and to make a state, which takes the fingerprint."""
    started = time.perf_counter()
    contender.open(port, cache).state_dict()
    return time.perf_counter() - started


class Memory(NamedTuple):
    peaks: Peaks
    bound_mb: float


def one_rank(contender: Tokenfeed, port: int, cache: Path) -> tuple[int, Memory]:
    """The bytes of the tokens that the rank gets in an epoch."""
    with watching_memory() as peaks:
        loader = contender.open(port, cache)
        for _ in loader:
            pass
    loader.seek(1)
    bound_mb = memory_bound_mb(grid_in(loader.state_dict()), contender.world_size)
    return 2 * loader.stats()["tokens"], Memory(peaks, bound_mb)


class Waits(NamedTuple):
    lanes: int
    share: float  # Of the time since the first batch.
    longest_seconds: float


def across_rounds(contender: Tokenfeed, port: int, cache: Path) -> tuple[Waits, Memory]:
    """Trains, with a sleep for each step, from shortly before a round's end until after it."""
    with watching_memory() as peaks:
        loader = contender.open(port, cache)
        loader.seek(1)
        grid = grid_in(loader.state_dict())
        steps_per_pass = grid.lanes // (ROWS * contender.world_size)  # One row from each lane.
        margin = steps_per_pass + 32  # On either side, enough to use every block of that round.
        loader.seek(steps_per_pass * grid.block_rows - margin)
        batches = iter(loader)
        next(batches)
        waits, started = [], time.perf_counter()
        for _ in range(2 * margin):
            time.sleep(ROWS * SEQ_LEN / STEP_TOKENS_PER_SECOND)
            asked = time.perf_counter()
            next(batches)
            waits.append(time.perf_counter() - asked)
        share = sum(waits) / (time.perf_counter() - started)
    memory = Memory(peaks, memory_bound_mb(grid, contender.world_size))
    return Waits(grid.lanes, share, max(waits)), memory
