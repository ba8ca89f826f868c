"""A blend's run that changes as it goes, in plain Python. It takes one row at a time."""

import copy
import functools
import itertools
from collections import Counter

from support import blocks_model, model


class ListedSource:
    """One source's rows in order 1, epoch after epoch."""

    def __init__(self, case, name):
        self.rows_of, self.taken = functools.cache(functools.partial(case.epoch_rows, name)), 0

    def __next__(self):
        epoch, row = divmod(self.taken, len(self.rows_of(0)))
        self.taken += 1
        return self.rows_of(epoch)[row]


class Turns:
    """Which source each row of a blend comes from, as its weights change."""

    def __init__(self, weights, seed):
        self.weights, self.seed = weights, seed
        self.taken = 0  # Under these weights.
        self.first_row, self.credits = 0, Counter()  # What each source was owed at that row.

    def _names(self, start, stop):
        carry = dict(first_row=self.first_row, credits=self.credits)
        turns = model.blend_turns(self.weights, self.seed, **carry)
        return list(itertools.islice(turns, start, stop))

    def take(self, count):
        self.taken += count
        return self._names(self.taken - count, self.taken)

    def reweigh(self, weights):
        if model.shares_of(weights) != (shares := model.shares_of(self.weights)):
            names = self._names(0, self.taken)
            for name, share in shares.items():
                due = (self.taken * share << 32) // sum(shares.values())
                self.credits[name] += due - (names.count(name) << 32)
            self.first_row, self.taken = self.first_row + self.taken, 0
        self.weights = weights


class Run(Turns):
    """`weights` names the sources that are in the blend now."""

    def __init__(self, case, weights):
        super().__init__(weights, case.order["seed"])
        self.case, self.made_with = case, weights
        self.seq_len = case.order["seq_len"]
        self.sources = {
            name: case.block_source(name) if case.has_blocks else ListedSource(case, name)
            for name in case.sources
        }
        self.batches = []  # For each step, its rows as (name, pieces).
        self.rows, self.tokens, self.skipped = Counter(), Counter(), Counter()

    def copy(self):
        twin = copy.copy(self)
        twin.sources = {name: copy.copy(source) for name, source in self.sources.items()}
        for part in (twin, *twin.sources.values()):
            held = vars(part).items()
            vars(part).update({k: v.copy() for k, v in held if isinstance(v, list | Counter)})
        return twin

    def lengthen(self, seq_len):
        self.seq_len = seq_len
        self.skipped.update({name: each.lengthen(seq_len) for name, each in self.sources.items()})

    def step(self, global_batch):
        if self.case.has_blocks:
            for name, share in self.case.shares(self.weights).items():
                self.sources[name].share = share
        names = self.take(global_batch)
        self.batches.append([(name, next(self.sources[name])) for name in names])
        for name, pieces in self.batches[-1]:
            self.rows[name] += 1
            self.tokens[name] += model.size(*pieces)


def finite_epoch(case, epoch):
    """An epoch of the case's sources as a finite blend. Each row is (name, pieces)."""
    if case.has_blocks:
        counts = {name: len(case.block_source(name).rest_of_epoch()) for name in case.sources}
        shares = blocks_model.lane_shares(
            counts, case.order.get("lanes") or 1024, sum(counts.values())
        )
        sources = {name: case.block_source(name, epoch) for name in case.sources}
        for name, source in sources.items():
            source.share = shares[name]
        rows = {name: source.rest_of_epoch() for name, source in sources.items()}
    else:
        rows = {name: case.epoch_rows(name, epoch) for name in case.sources}
    counts = {name: len(each) for name, each in rows.items()}
    total = sum(counts.values())
    turns = itertools.islice(model.blend_turns(counts, case.order["seed"], total), total)
    return [(name, rows[name].pop(0)) for name in turns]
