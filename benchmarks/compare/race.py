"""Runs contenders in turn, and holds their figures and the ratios that must hold."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from compare.data import EOS, ROWS, SEQ_LEN, Data
from compare.measure import Contender, Figures, fastest, in_turn, measure
from tokenfeed import Blend, Corpus, Loader

ROUNDS = 5


@dataclass
class Result:
    title: str
    figures: dict[str, Figures]
    targets: list[tuple[str, float, float]] = field(default_factory=list)  # Label, ratio, at least.

    def rate(self, *names: str) -> float:
        """The best of the contenders whose name, but for a worker count, is one of these."""
        found = self.figures.items()
        return max(
            f["tokens_per_second"]
            for name, f in found
            if name in names or name.split(" (")[0] in names
        )

    def versus(self, label: str, least: float, *names: str, ours: str = "tokenfeed") -> None:
        self.targets.append(
            (f"{ours} / {label}", self.rate(ours) / self.rate(*(names or [label])), least)
        )


def race(data: Data, title: str, entries: list[list[Contender]]) -> Result:
    def trial(contender: Contender, number: int) -> Figures:
        data.warm()
        return measure(contender, with_waits=number == 0)

    os.sync()
    data.warm()
    return Result(
        title, in_turn({c.name: partial(trial, c) for c in map(fastest, entries)}, ROUNDS)
    )


def loader_entry(name: str, data: Callable[[], Corpus | Blend], **options: Any) -> list[Contender]:
    options = {"seq_len": SEQ_LEN, "batch_size": ROWS, "shuffle": True, "repeat": True} | options
    tallies = Loader(data(), **options).audit().values()
    per_row = sum(tally["tokens"] for tally in tallies) / sum(tally["rows"] for tally in tallies)
    return [
        Contender(name, lambda: iter(Loader(data(), **options)), per_row * options["batch_size"])
    ]


def text_of(data: Data) -> Callable[[], Corpus]:
    return partial(Corpus, data.text, dtype="uint16", eos_id=EOS)
