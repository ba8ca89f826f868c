"""The settings of masked language modelling. The core does the work."""

from collections.abc import Iterable, Sequence
from typing import Any

from tokenfeed import _core
from tokenfeed._base import ConfigError, check

_SETTINGS = ("mask_id", "replace_range", "special_ids", "rate", "mask_share", "random_share")


class MaskedLM:
    """Corrupts `input_ids` as BERT does, and puts the original ids in `labels`.

    Args:
        mask_id: The id of the mask token.
        replace_range: `(low, high)` or a `range`: random replacements are from `low` up to, but
            not including, `high`.
        special_ids: Ids that are never selected for masking. Nor is padding.
        rate: The chance that any other token is selected. If it is above 0, each row that has such
            tokens gets at least one.
        mask_share: The share of selected tokens that become `mask_id`.
        random_share: The share that become a random id. The rest stay as they are.
    """

    __module__ = "tokenfeed"  # The name under which it is pickled, with its attributes.

    def __init__(
        self,
        mask_id: int,
        replace_range: tuple[int, int] | range,
        special_ids: Iterable[int],
        rate: float = 0.15,
        mask_share: float = 0.8,
        random_share: float = 0.1,
    ) -> None:
        if isinstance(replace_range, range) and replace_range.step == 1:
            replace_range = (replace_range.start, replace_range.stop)
        if not isinstance(replace_range, tuple | list) or len(replace_range) != 2:
            raise ConfigError(f"replace_range must be (low, high), not {replace_range!r}.")
        if not isinstance(special_ids, Iterable):
            raise ConfigError(f"special_ids must be a list of ids, not {special_ids!r}.")
        self._mask_id = check.integer("mask_id", mask_id, 0, check.MAX_ID)
        self._low = check.integer("replace_range[0]", replace_range[0], 0, check.MAX_ID)
        self._high = check.integer("replace_range[1]", replace_range[1], self._low + 1, 2**63)
        self._special_ids = [
            check.integer("each of special_ids", id, 0, check.MAX_ID) for id in special_ids
        ]
        self._rate = check.amount("rate", rate, 1)
        self._mask_share = check.amount("mask_share", mask_share, 1)
        self._random_share = check.amount("random_share", random_share, 1)
        if self._mask_share + self._random_share > 1 + 1e-9:
            raise ConfigError(
                f"mask_share ({mask_share}) and random_share ({random_share}) add up to more than "
                "1. Lower one of them."
            )

    def __setattr__(self, name: str, value: object) -> None:
        # A subclass may keep its own record of a setting, but can't change that either.
        if name in _SETTINGS and (type(self) is MaskedLM or name in vars(self)):
            raise ConfigError(
                f"{name} of a MaskedLM can't be changed. Make a new one, and pass it to "
                "loader.set_transform()."
            )
        super().__setattr__(name, value)

    def _arguments(self) -> list[Any]:
        """What makes an equal one, in a form that JSON keeps as it is."""
        ids = self._mask_id, [self._low, self._high], sorted(set(self._special_ids))
        return [*ids, self._rate, self._mask_share, self._random_share]

    def _bind(self, seed: int, source_names: Sequence[str], has_wide_ids: bool) -> _core.MaskedLM:
        ids = 2**63 if has_wide_ids else 2**31
        check.integer("mask_id, for the batch's dtype,", self._mask_id, 0, ids - 1)
        check.integer("replace_range[1], for the batch's dtype,", self._high, 1, ids)
        return _core.MaskedLM(self, seed, source_names)
