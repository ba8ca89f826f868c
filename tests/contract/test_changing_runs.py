"""Random sequences of everything that can change a run, against the plain model."""

import contextlib
import itertools
import json
import pickle
import warnings
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from support import model, run_model
from support.cases import (
    ALL_FIELDS,
    ROW_FIELDS,
    Cluster,
    block_cases,
    cases,
    masked_lm,
    storages,
)
from support.helpers import geometry, plain
from tokenfeed import Blend, StateError
from tokenfeed._corpus import sources_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(is truncated|is dropped|passed over)")

any_blends = (cases(True, True) | block_cases(True, True)).filter(lambda case: case.is_blend)
clusters = st.builds(Cluster, st.integers(1, 3), st.integers(1, 4), st.just(1), st.integers(1, 3))


def check_batches(case, batches, rows, names, data, seq_len):
    """`batches` has each rank's share of `rows`, which are (name, pieces)."""
    layout = case.layout | dict(seq_len=seq_len, pad_id=0)
    rows = [(names.index(name), data[name], pieces) for name, pieces in rows]
    size = len(batches[0]["input_ids"])
    expected = model.global_batch(rows, size, len(batches), **layout)
    found = list(map(plain, batches))
    for batch in found if case.masked else ():
        for ids, labels, real in zip(
            *map(batch.get, ("input_ids", "labels", "attention_mask")), strict=True
        ):
            assert all(
                is_real or label == -100 for label, is_real in zip(labels, real, strict=True)
            )
            ids[:] = [id if label == -100 else label for id, label in zip(ids, labels, strict=True)]
        del batch["labels"]
    for mask in (mask for batch in expected for mask in batch["attention_mask"] if case.masked):
        mask[0] = mask[0] or not any(mask)  # A row without tokens attends to its first slot.
    expected = [{key: batch[key] for key in found[0]} for batch in expected]
    if case.order["shuffle"] == "blocks":  # Which rank gets which row is not promised.
        found, expected = (
            sorted(row for batch in each for row in zip(*batch.values(), strict=True))
            for each in (found, expected)
        )
    assert found == expected


def fields_for(case):
    if case.masked:
        return ROW_FIELDS
    return [*ROW_FIELDS, "targets"] if case.has_blocks else ALL_FIELDS


class ChangingRun(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.files = contextlib.ExitStack()

    def teardown(self):
        self.files.close()

    @initialize(case=any_blends, storage=storages(), cluster=clusters)
    def begin(self, case, storage, cluster):
        blend = self.files.enter_context(storage.open(case))
        self.whole = {name: corpus for name, corpus, _ in sources_of(blend)}
        self.corpora, self.data = dict(self.whole), {name: case.data(name) for name in self.whole}
        self.case, self.cluster, self.made_for = case, cluster, cluster
        self.run = run_model.Run(case, {name: entry[1] for name, entry in case.sources.items()})
        self.run.sizes = None  # After set_batch_size, the first global batch size and the last.
        self.loaders = self.made(self.run.made_with)
        self.first_seen = 0  # The first step that can be looked at.
        self.before = []  # The model before each batch that may be unconsumed.
        self.save(0, 0)
        self.saves = [self.latest]

    def made(self, weights):
        blend = Blend({name: (self.corpora[name], weight) for name, weight in weights.items()})
        options = dict(seq_len=self.run.seq_len, fields=fields_for(self.case))
        return self.made_for.loaders(self.case, blend, **options)

    def check(self, batches, step):
        rows, names = self.run.batches[step], list(self.run.weights)
        check_batches(self.case, batches, rows, names, self.data, self.run.seq_len)

    def check_as_a_resume(self, state):
        """Loaders that are made with today's settings, and load `state`, are the same as ours."""
        for loader, other in zip(self.loaders, self.made(self.run.weights), strict=True):
            other.load_state_dict(state)
            assert plain(other.batch_at(other.step)) == plain(loader.batch_at(loader.step))
            assert other.progress() == loader.progress()

    @rule(steps=st.integers(1, 6))
    def train(self, steps):
        for _ in range(steps):
            self.before.append(self.run.copy())
            self.run.step(self.cluster.global_batch)
            self.check([next(loader) for loader in self.loaders], -1)

    @rule(data=st.data())
    def set_weights(self, data):
        old, state = self.run.weights, self.loaders[0].state_dict()
        changes = data.draw(st.dictionaries(st.sampled_from(list(old)), st.integers(0, 5)))
        if not any((new := old | changes).values()):
            return
        for loader in self.loaders:
            loader.set_weights(changes)
        self.run.reweigh(new)
        if not is_same_mix(old, new):
            self.first_seen, self.before = len(self.run.batches), []
        if not is_same_mix(new, self.run.made_with):  # Or else the state's weights would win.
            self.check_as_a_resume(state)

    @rule(size=st.integers(1, 4))
    def set_batch_size(self, size):
        for loader in self.loaders:
            loader.set_batch_size(size)
        if size != self.cluster.batch_size:
            self.cluster, self.before = replace(self.cluster, batch_size=size), []
        self.note_sizes()

    def note_sizes(self):
        if self.run.sizes or self.cluster != self.made_for:
            self.run.sizes = self.made_for.global_batch, self.cluster.global_batch

    @precondition(lambda self: self.case.masked)
    @rule(rate=st.sampled_from([0.2, 0.9]))
    def set_transform(self, rate):
        for loader in self.loaders:
            loader.set_transform(masked_lm(rate))
        self.check_as_a_resume(self.loaders[0].state_dict())

    @rule(unconsumed=st.integers(0, 3), rank=st.integers(0, 2))
    def save(self, unconsumed, rank):
        if unconsumed > len(self.before):
            with pytest.raises(StateError, match="unconsumed"):
                self.loaders[0].state_dict(unconsumed)
            return
        states = [loader.state_dict(unconsumed=unconsumed) for loader in self.loaders]
        assert states == states[:1] * len(states)
        run = (self.before[-unconsumed] if unconsumed else self.run).copy()
        run.sizes = self.run.sizes
        run.weights = self.run.weights  # They may have been given again on another scale.
        self.latest = json.dumps(states[rank % len(states)]), run, self.first_seen
        vars(self).setdefault("saves", []).append(self.latest)

    @rule(data=st.data(), cluster=clusters, rolls_back=st.booleans())
    def resume(self, data, cluster, rolls_back):
        self.save(0, 0)
        state, run, self.first_seen = (
            data.draw(st.sampled_from(self.saves)) if rolls_back else self.latest
        )
        self.run, self.cluster, self.made_for, self.before = run.copy(), cluster, cluster, []
        first, *others = self.whole
        blends = st.fixed_dictionaries(
            {first: st.integers(1, 5)}, optional=dict.fromkeys(others, st.integers(0, 5))
        )
        made_with = data.draw(st.just(run.made_with) | blends)
        if made_with != run.made_with:
            if is_same_mix(made_with, run.made_with):
                made_with = run.made_with
            else:
                self.run.made_with = made_with
                self.run.reweigh(made_with)
        if self.case.order["shuffle"] == "blocks" and data.draw(st.booleans()):
            longest = self.case.order["seq_len"]  # Every epoch's blocks can hold this.
            self.run.lengthen(
                data.draw(st.integers(-(-longest // self.case.blocks.fewest_rows), longest))
            )
        if self.run.seq_len != run.seq_len or not is_same_mix(self.run.weights, run.weights):
            self.first_seen = len(run.batches)
        self.loaders = self.made(self.run.made_with)
        for loader in self.loaders:
            loader.load_state_dict(json.loads(state))
        if not run.sizes or cluster.global_batch not in run.sizes:
            self.run.sizes = None
        elif run.sizes[1] % cluster.world_size:
            with pytest.raises(StateError, match="Call set_batch_size"):
                next(self.loaders[0])
            self.run.sizes = None
            self.set_batch_size(cluster.batch_size)
        else:
            self.cluster = replace(cluster, batch_size=run.sizes[1] // cluster.world_size)
            self.note_sizes()
        assert {loader.batch_size for loader in self.loaders} == {self.cluster.batch_size}

    @rule()
    def pickle(self):
        with geometry(*self.case.geometry, self.case.blocks), warnings.catch_warnings():
            self.loaders, self.before = pickle.loads(pickle.dumps(self.loaders)), []

    @precondition(lambda self: len(self.run.batches) > self.first_seen)
    @rule(data=st.data(), by_number=st.booleans())
    def exclude_what_a_step_had(self, data, by_number):
        step = data.draw(st.integers(self.first_seen, len(self.run.batches) - 1))
        loader = self.loaders[0]
        name = list(self.run.weights)[loader.batch_at(step)["source_ids"][0]]
        path, offset, length = data.draw(st.sampled_from(loader.explain(step)[0]))
        corpus, known = self.corpora[name], self.data[name]
        [(start, _)] = corpus._view.pieces.spans_of((path, offset, length))
        number = corpus.find((path, offset, length))
        assert start in (tokens := range(*known.documents[number]))
        if not by_number:
            skip = data.draw(st.integers(0, length - 1))
            length = data.draw(st.integers(1, length - skip))
            number, tokens = (
                (path, offset + skip, length),
                range(start + skip, start + skip + length),
            )
        self.corpora[name] = corpus.without([number])
        self.data[name] = replace(known, excluded=known.excluded | set(tokens))
        state, self.before = loader.state_dict(), []
        self.loaders = self.made(self.run.made_with)
        for loader in self.loaders:
            loader.load_state_dict(state)
        assert loader.state_dict() == state
        self.check([loader.batch_at(step) for loader in self.loaders], step)

    @rule()
    def look_back(self):
        for step in range(self.first_seen, len(self.run.batches)):
            self.check([loader.batch_at(step) for loader in self.loaders], step)
        if self.first_seen:
            with pytest.raises(StateError, match="lies before step"):
                self.loaders[0].explain(self.first_seen - 1)

    @invariant()
    def progress_is_the_models(self):
        later = self.run.copy()
        for _ in range(3):
            later.step(self.cluster.global_batch)
        for run, step in [(self.run, None), (later, len(later.batches))]:
            found = self.loaders[-1].progress(step)
            assert found == self.loaders[0].progress(step)
            assert found.keys() >= (+run.rows).keys() | run.weights.keys()
            for name, counts in found.items():
                assert (counts["rows"], counts["skipped_tokens"]) == (
                    run.rows[name],
                    run.skipped[name],
                )
                if self.case.order["packing"] in ("concat", "dense"):
                    epochs = (run.tokens[name] + run.skipped[name]) / len(self.data[name].tokens)
                    assert (counts["tokens"], counts["epochs"]) == (run.tokens[name], epochs)
                elif (
                    counts["rows"]
                    > (rows := len(run.sources[name].rows_of(0)))
                    < self.run.rows[name]
                ):
                    assert counts["epochs"] == pytest.approx(counts["rows"] / rows)


def is_same_mix(one, other):
    shares = [{n: w / sum(mix.values()) for n, w in mix.items() if w} for mix in (one, other)]
    return shares[0] == shares[1]


TestChangingRun = ChangingRun.TestCase
TestChangingRun.settings = settings(max_examples=60, stateful_step_count=20)


@settings(max_examples=60)
@given(
    any_blends,
    storages(),
    st.lists(clusters, min_size=2, max_size=2),
    st.booleans(),
    st.integers(1, 9),
)
def test_a_finite_blends_epochs_are_the_models(case, storage, two_clusters, repeat, stop):
    """It is resumed on the other cluster after every `stop` steps."""
    names, data = list(case.sources), {name: case.data(name) for name in case.sources}
    epochs = [run_model.finite_epoch(case, epoch) for epoch in range(2)]
    rows, state, taken = [*itertools.chain(*epochs)], None, []
    with storage.open(case) as weighted:
        blend = Blend({name: corpus for name, corpus, _ in sources_of(weighted)})
        for cluster in itertools.cycle(two_clusters):
            loaders = cluster.loaders(case, blend, repeat=repeat, fields=fields_for(case))
            for loader in loaders if state else ():
                loader.load_state_dict(state)
            for batches in itertools.islice(zip(*loaders, strict=True), stop):
                end = len(rows) if repeat else (loaders[0].epoch + 1) * len(epochs[0])
                if repeat and len(taken) + cluster.global_batch > end:
                    return
                due = rows[len(taken) : min(len(taken) + cluster.global_batch, end)]
                check_batches(case, batches, due, names, data, case.order["seq_len"])
                taken += due
                assert repeat or (len(loaders[0]) == loaders[0].step) == (len(taken) == end)
            state = loaders[-1].state_dict()
            for name, counts in loaders[0].progress().items():
                assert counts["rows"] == sum(source == name for source, _ in taken)
            if len(taken) == len(rows):
                assert {counts["epochs"] for counts in loaders[0].progress().values()} == {2}
                return
