"""Data for `litgpt pretrain`, version 0.5. Copy this file into the folder that you run that in:

    PYTHONPATH=. litgpt pretrain pythia-160m --data litgpt_loader.TokenData \\
        --data.train 'data/train_*.bin' --data.validation 'data/validation_*.bin'

For a blend, pass `--data.train '{"web": ["data/web_*.bin", 0.7], "code": ["data/code", 0.3]}'`.
litgpt copies its arguments into each checkpoint, so keep a bucket's keys in the environment.

Training goes on from epoch to epoch, until `--train.max_tokens`. litgpt's checkpoints hold the
position. They resume on any number of devices, if devices * micro_batch_size stays the same. As
with litgpt's own data, documents in a row see each other.
"""

from dataclasses import dataclass
from typing import Any

import torch
from litgpt.data import DataModule
from torch.utils.data import ChainDataset, DataLoader

import tokenfeed


class TokenData(DataModule):  # type: ignore[misc]
    def __init__(
        self,
        train: dict[str, tuple[str, float]] | str,
        validation: str,
        dtype: str | None = None,  # For files without a header.
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.train, self.validation, self.dtype, self.seed = train, validation, dtype, seed

    def connect(self, tokenizer: Any, batch_size: int, max_seq_length: int) -> None:
        self.options: dict[str, Any] = dict(
            seq_len=max_seq_length, batch_size=batch_size, shuffle="blocks"
        )

    def train_dataloader(self) -> "Training":
        sources = self.train if isinstance(self.train, dict) else {"data": (self.train, 1.0)}
        blend = {
            name: (tokenfeed.Corpus(paths, dtype=self.dtype), weight)
            for name, (paths, weight) in sources.items()
        }
        loader = tokenfeed.Loader(tokenfeed.Blend(blend), seed=self.seed, **self.options)
        return Training(loader, sum(each.num_tokens for each, weight in blend.values() if weight))

    def val_dataloader(self) -> "Validation":
        return Validation(tokenfeed.Corpus(self.validation, dtype=self.dtype), self.options)


@dataclass
class Batch:
    """Stands in for the tensor from which litgpt takes `[:, 0:T]` as inputs, and `[:, 1:T + 1]` as
    targets. A real one couldn't mark padding as having no loss, as -100 is no input."""

    input_ids: torch.Tensor
    targets: torch.Tensor
    is_used: bool = False

    def to(self, device: torch.device) -> "Batch":
        self.input_ids, self.targets = self.input_ids.to(device), self.targets.to(device)
        return self

    def __getitem__(self, index: tuple[slice, slice]) -> torch.Tensor:
        self.is_used = True
        width = self.input_ids.shape[1]
        if index == (slice(None), slice(0, width)):
            return self.input_ids
        if index == (slice(None), slice(1, width + 1)):
            return self.targets
        raise IndexError(f"this recipe is for litgpt 0.5's pretrain, which never takes {index}.")


class Batches(DataLoader[Batch]):
    """Fabric takes only a DataLoader, and divides its batches unless the dataset is iterable."""

    def __init__(self) -> None:
        super().__init__(ChainDataset([]), batch_size=None)


class Training(Batches):
    def __init__(self, loader: tokenfeed.Loader, num_tokens: int) -> None:
        super().__init__()
        self.loader, self.num_tokens = loader, num_tokens
        self.rows = loader.batch_size * loader.world_size
        self.last: Batch | None = None

    def __len__(self) -> int:
        """The batches of an epoch, for `--train.lr_warmup_fraction`."""
        return -(-self.num_tokens // (self.rows * self.loader.seq_len))

    def __iter__(self) -> Any:
        for batch in self.loader:
            self.last = Batch(**batch)
            yield self.last

    def state_dict(self) -> dict[str, Any]:
        # litgpt fetches one batch too many before it saves its final checkpoint.
        unused = self.last is not None and not self.last.is_used
        return dict(loader=self.loader.state_dict(unconsumed=int(unused)), rows=self.rows)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["rows"] != self.rows:
            raise ValueError(
                f"devices * micro_batch_size is {self.rows}, but was {state_dict['rows']}. litgpt "
                "counts its progress in those units, so its learning rate and its last step would "
                "be wrong. Set --train.micro_batch_size so that the product stays the same."
            )
        self.loader.load_state_dict(state_dict["loader"])


class Validation(Batches):
    """The same batches every time, and on every rank, as litgpt logs only rank 0's loss."""

    def __init__(self, corpus: tokenfeed.Corpus, options: dict[str, Any]) -> None:
        super().__init__()
        self.corpus, self.options = corpus, options

    def __iter__(self) -> Any:
        with tokenfeed.Loader(self.corpus, rank=0, world_size=1, **self.options) as loader:
            for batch in loader:
                if (batch["targets"] >= 0).any():  # Or its loss of 0 would lower litgpt's mean.
                    yield Batch(**batch)
