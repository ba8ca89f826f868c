"""Gets a Loader past TRL's trainers, which take only `datasets` objects and tokenise them."""

from collections.abc import Callable
from typing import Any

import transformers

from tokenfeed._base import ConfigError
from tokenfeed._loader import Loader

# A base of type Any, so that mypy accepts the calls to the trainers' methods.
_Base: Any = object

# Settings of SFTConfig that only act while TRL prepares a dataset, with what replaces each.
_UNUSED = {
    "packing": "The Loader's packing fills the rows",
    "assistant_only_loss": "`tokenfeed prepare` decides which tokens have loss",
    "completion_only_loss": "`tokenfeed prepare` decides which tokens have loss",
}


class StandIns(_Base):  # type: ignore[misc]
    """While a TRL trainer is constructed, a dataset of one record stands in for each Loader."""

    _trains_on_answers = False  # Whether it trains on a Loader whose prompts have no loss.

    def __init__(self, *arguments: Any, **options: Any) -> None:
        if not any(kind.__module__.startswith("trl.") for kind in type(self).__mro__):
            super().__init__(*arguments, **options)
            return
        given = [*arguments, *options.values()]
        has_datasets = any(hasattr(value, "column_names") for value in given)
        if not has_datasets and any(isinstance(value, Loader) for value in given):
            _check_settings(given)
        super().__init__(
            *(_each(_stand_in_for, value) for value in arguments),
            **{name: _each(_stand_in_for, value) for name, value in options.items()},
        )
        self.train_dataset: Any = _each(loader_behind, self.train_dataset)
        self.eval_dataset: Any = _each(loader_behind, self.eval_dataset)

    def _prepare_dataset(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(loader := loader_behind(dataset), Loader):
            if "train" in (*arguments, *options.values()):  # The dataset's name.
                corpora = (source.corpus for source in loader._settings.sources)
                self._trains_on_answers = any(corpus._native.has_weights for corpus in corpora)
            return dataset
        # SFTTrainer goes by its training data in what it masks, and has seen only the stand-in.
        if self._trains_on_answers and hasattr(self, "completion_only_loss"):
            _refuse_chats(dataset)
            self.completion_only_loss = True
        return super()._prepare_dataset(dataset, *arguments, **options)

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], *rest: Any) -> None:
        others = {name: data for name, data in datasets.items() if not isinstance(data, Loader)}
        super()._reject_skip_prepare_without_labels(others, *rest)


def _refuse_chats(dataset: Any) -> None:
    columns = set(next(iter(dataset), ()))
    if columns & {"messages", "conversations"} and not columns & {"prompt", "input_ids"}:
        raise ConfigError(
            "the Loader trains only on answers, but TRL would score this dataset's chats on all "
            "their turns. Pass it to tokenfeed.prepare, and make eval_dataset a Loader too."
        )


def _check_settings(given: list[Any]) -> None:
    for args in (value for value in given if isinstance(value, transformers.TrainingArguments)):
        for name, instead in _UNUSED.items():
            if getattr(args, name, False):
                raise ConfigError(
                    f"{name}=True has no effect on a Loader. {instead}; leave it out."
                )


def _each(change: Callable[[Any], Any], data: Any) -> Any:
    """`data` may be a dict of datasets for evaluation."""
    if type(data) is dict:
        return {name: change(value) for name, value in data.items()}
    return change(data)


def are_loaders(data: Any) -> list[bool]:
    """For a dataset, or each in a dict of them."""
    return [isinstance(each, Loader) for each in (data.values() if type(data) is dict else [data])]


def _stand_in_for(data: Any) -> Any:
    if not isinstance(data, Loader):
        return data
    import datasets  # type: ignore[import-untyped]

    stand_in = datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})
    stand_in._tokenfeed_loader = data
    return stand_in


def loader_behind(data: Any) -> Any:
    """The Loader for which `data` stands in, or else `data`."""
    return getattr(data, "_tokenfeed_loader", data)
