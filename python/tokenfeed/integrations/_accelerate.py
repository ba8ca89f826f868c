"""Accelerate's habits. Nothing here imports it, or does anything unless the program uses it.

With DeepSpeed, it takes the "auto" batch size from the DataLoader's `batch_size`.
"""

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tokenfeed._base import ConfigError, ShardError
from tokenfeed._run.frameworks import Framework
from tokenfeed._run.supply import Supply
from tokenfeed._settings import Settings

_MOST_PEEKS = 8  # After so many batches, schedulers are no longer looked for, as that is slow.
# Past any warm-up, yet small enough for a user's `2**step`. It is prime, so no cycle peaks there.
_LATE_STEP = 10_000_019


class Accelerate(Framework):
    def __init__(self) -> None:
        # For each loader, whether its length was read before any scheduler was prepared.
        self._is_sized_early: weakref.WeakKeyDictionary[Supply, bool] = weakref.WeakKeyDictionary()

    def adapt(self, sharded: Any, view: Any) -> None:
        """Accelerator.prepare would wrap a DataLoader and divide its batches among the ranks again.

        So ours claims to be prepared already. It must then do that wrapper's other jobs itself:
        move batches to the device, and tell Accelerate when the last batch has come.
        """
        sharded._is_accelerate_prepared = property(lambda _: True, self._on_prepare)
        sharded.end_of_dataloader, sharded.remainder = False, -1
        view.use_stateful_dataloader = True  # So Accelerator.save_state and load_state include it.

    def _on_prepare(self, view: Any, _: bool) -> None:
        """Accelerator.prepare sets that attribute, so the user expects batches on the device."""
        view._moves_batches = True
        if hasattr(view, "_loader"):
            self._is_sized_early.setdefault(view._loader._supply, False)

    def on_len(self, supply: Supply) -> None:
        if supply not in self._is_sized_early:
            self._is_sized_early[supply] = not _new_schedulers()

    def on_loop(self, supply: Supply) -> None:
        if (state := _state()) is None:
            return
        check_context_parallelism(supply.tracker.settings)
        _check_ranks(state, supply.tracker.ranks()[1])
        if self._is_sized_early.get(supply) and supply.batches <= _MOST_PEEKS:
            for scheduler in _new_schedulers():
                _refuse_first_step_in_loop(scheduler, supply)

    def wrap(self, view: Any, batches: Iterator[Any], is_last: Callable[[int], bool]) -> Any:
        return batches if _state() is None else _Announced(view, batches, is_last)


def _state() -> Any:
    """Accelerate's state, if an Accelerator has been made."""
    accelerate = sys.modules.get("accelerate")
    if accelerate is None or not accelerate.state.is_initialized():
        return None
    return accelerate.state.AcceleratorState()


def _new_schedulers() -> list[Any]:
    """Those that are prepared to take a step for each process, and have taken none yet."""
    if (state := _state()) is None or state.num_processes == 1:
        return []
    kind = sys.modules["accelerate"].scheduler.AcceleratedScheduler
    # Only the Accelerator lists them, and nothing lists the Accelerators.
    return [
        each
        for each in gc.get_referrers(kind)
        if type(each) is kind and each.step_with_optimizer and not each.split_batches
        if each.scheduler.last_epoch <= 0 and _may_end(each.scheduler)
    ]


def _may_end(scheduler: Any) -> bool:
    """False for a rate that stays at its peak, as after a warm-up."""
    with contextlib.suppress(AttributeError, ArithmeticError, LookupError, ValueError):
        return not all(factor(_LATE_STEP) == 1 for factor in scheduler.lr_lambdas)
    return True


def _refuse_first_step_in_loop(scheduler: Any, supply: Supply) -> None:
    """Only that step tells a loop of training from one of validation, which sizes no schedule."""
    real, before = scheduler.step, supply.batches

    def step(*arguments: Any, **options: Any) -> Any:
        # A loop that has run out is at step 0.
        if supply.batches > before and supply.tracker.step:
            raise _short_schedule(_state().num_processes)
        vars(scheduler).pop("step", None)
        return real(*arguments, **options)

    scheduler.step = step


def _short_schedule(processes: int) -> ConfigError:
    return ConfigError(
        f"the Loader's length was read before accelerator.prepare. It counts only this rank's "
        f"batches, but a prepared scheduler takes {processes} steps for each update, so a schedule "
        f"of that length would end after 1/{processes} of the run. Pass split_batches=True in the "
        "Accelerator's dataloader_config, which makes that one step and changes no batch. Or read "
        "the length only after prepare(loader.as_dataloader()), and multiply it by num_processes."
    )


def check_context_parallelism(settings: Settings) -> None:
    config = getattr(_state(), "parallelism_config", None)
    if not config or not config.cp_enabled:
        return
    if settings.slice.size > 1:
        raise ConfigError(
            f"Accelerate's context parallelism (cp_size={config.cp_size}) slices each batch "
            "itself, so it needs whole rows. Leave the Loader's context_parallel out."
        )
    if settings.is_packed:
        raise ConfigError(
            "the Loader isolates the documents in a row, but Accelerate's context parallelism "
            f"(cp_size={config.cp_size}) drops the attention mask, so they would see each other. "
            "Use packing='single', or pass isolate=False to allow that."
        )


def _check_ranks(state: Any, world_size: int) -> None:
    """The ranks that share a model's layers, or its rows, must get the same batches."""
    sharing, total = 1, state.num_processes
    if config := getattr(state, "parallelism_config", None):
        sharing, total = config.cp_size * config.tp_size, config.total_size
    if plugin := state.deepspeed_plugin:
        sharing *= plugin.deepspeed_config.get("tensor_parallel", {}).get("autotp_size") or 1
    if sharing > 1 and world_size > total // sharing:
        raise ConfigError(
            f"the Loader has world_size={world_size}, but under Accelerate's tensor or context "
            f"parallelism, {sharing} ranks must get the same rows. Pass the data-parallel group as "
            "process_group."
        )


class _Announced(Iterator[Any]):
    """Passes batches on, and tells Accelerate which loader is running and when it ends.

    It is not a generator, which would end for good at an error.
    """

    _is_registered = False

    def __init__(self, view: Any, batches: Iterator[Any], is_last: Callable[[int], bool]) -> None:
        accelerate = sys.modules["accelerate"]
        self._view, self._batches, self._is_last = view, batches, is_last
        self._state = accelerate.state.GradientState()
        self._device = accelerate.PartialState().device
        self._send = accelerate.utils.send_to_device
        self._count = 0

    def __next__(self) -> Any:
        view = self._view
        try:
            batch = next(self._batches)
        except StopIteration:
            self._leave()
            raise
        if not self._is_registered:
            self._was_at_end = view.end_of_dataloader and view in self._state.dataloader_references
            self._state._add_dataloader(view)
            self._is_registered = True
        self._count += 1
        view.end_of_dataloader = False
        # If looking ahead meets a damaged file, the batch that needs that file will raise.
        with contextlib.suppress(ShardError):
            view.end_of_dataloader = self._is_last(self._count)
        moves = hasattr(view, "_moves_batches") and self._device.type != "cpu"
        return self._send(batch, self._device, True) if moves else batch

    def _leave(self) -> None:
        if self._is_registered and self._state.initialized:
            self._state._remove_dataloader(self._view)
            # After a peek within a loop's last step, that step must still count as the last.
            self._view.end_of_dataloader |= self._was_at_end
        self._is_registered = False

    __del__ = _leave
