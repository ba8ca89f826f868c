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


class Run:
    """`weights` names the sources that are in the blend now."""

    def __init__(self, case, weights):
        self.case = case
        self.made_with, self.weights = weights, weights
        self.seq_len = case.order["seq_len"]
        self.sources = {
            name: case.block_source(name) if case.has_blocks else ListedSource(case, name)
            for name in case.sources
        }
        self.batches = []  # For each step, its rows as (name, pieces).
        self.rows, self.tokens, self.skipped = Counter(), Counter(), Counter()
        # The row from which the weights have been in force, and what each source was owed then.
        self.first_row, self.credits = 0, Counter()

    def copy(self):
        twin = copy.copy(self)
        twin.sources = {name: copy.copy(source) for name, source in self.sources.items()}
        for part in (twin, *twin.sources.values()):
            held = vars(part).items()
            vars(part).update({k: v.copy() for k, v in held if isinstance(v, list | Counter)})
        return twin

    def turns(self, count):
        """The sources of the first `count` rows under today's weights."""
        seed, carry = self.case.order["seed"], dict(first_row=self.first_row, credits=self.credits)
        return list(itertools.islice(model.blend_turns(self.weights, seed, **carry), count))

    def reweigh(self, weights):
        if model.shares_of(weights) != (shares := model.shares_of(self.weights)):
            turns = self.turns(self.rows.total() - self.first_row)
            for name, share in shares.items():
                due = (len(turns) * share << 32) // sum(shares.values())
                self.credits[name] += due - (turns.count(name) << 32)
            self.first_row += len(turns)
        self.weights = weights

    def lengthen(self, seq_len):
        self.seq_len = seq_len
        self.skipped.update({name: each.lengthen(seq_len) for name, each in self.sources.items()})

    def step(self, global_batch):
        if self.case.has_blocks:
            for name, share in self.case.shares(self.weights).items():
                self.sources[name].share = share
        names = self.turns(self.rows.total() - self.first_row + global_batch)[-global_batch:]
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
