"""Lightning's habits. It offers a loader no hooks, so its objects are found among the callers.

_torch/dataloader.py serves three more. Lightning expects a `batch_sampler` beside a `sampler`, and
its DeepSpeed strategy reads `batch_size` there. To predict, it rebuilds a DataLoader with more
arguments. And Fabric's wrapper copies only what is in a DataLoader's own dict.
"""

import functools
import sys
import traceback
from typing import Any

from tokenfeed._run.frameworks import Framework
from tokenfeed._run.loops import Loops

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")


class Lightning(Framework):
    def on_iter(self, loops: Loops) -> None:
        callers = _callers()
        if (fetcher := callers.get(("fetchers", "__iter__"))) is None:
            return
        loops.are_joint = True
        # It would read a batch ahead of a loader that has no length, only to see its end coming.
        # A checkpoint would then skip that batch.
        if not loops.supply.tracker.has_end and hasattr(fetcher, "prefetch_batches"):
            fetcher.prefetch_batches = 0
        fit_loop = callers.get(("fit_loop", "setup_data"))
        if fit_loop and ("trainer", "estimated_stepping_batches") in callers:
            fit_loop.on_load_checkpoint = functools.partial(_load_and_set_up_again, fit_loop)

    def takes_epoch(self, loops: Loops) -> bool:
        """Fabric's epoch is its count of iterators, which a peek or a resume puts out of step."""
        if ("wrappers", "__iter__") not in _callers() or loops.supply.tracker.settings.num_batches:
            return False
        loops.are_joint = True
        return True


def _callers() -> dict[tuple[str, str], Any]:
    """For each method of Lightning's that is running, by module and name: its object."""
    if sys.modules.keys().isdisjoint(_PACKAGES):
        return {}
    found = {}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        path = frame.f_globals.get("__name__", "").split(".")
        if path[0] in _PACKAGES:
            found[path[-1], frame.f_code.co_name] = frame.f_locals.get("self")
    return found


def _load_and_set_up_again(fit_loop: Any, state: dict[str, Any]) -> None:
    """Lightning restores a loader only while it sets it up, which the estimate did too early."""
    del fit_loop.on_load_checkpoint
    fit_loop.on_load_checkpoint(state)
    fit_loop._combined_loader = None
