"""Random small datasets, and the many ways to store and read the same one."""

import contextlib
import itertools
import random
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from support import blocks_model, model, shards
from support.helpers import geometry
from tokenfeed import Blend, Corpus, Loader, MaskedLM
from tokenfeed._settings.fields import keys_for
from tokenfeed._settings.rules import ACTED_ON

EOS = 2
ALL_FIELDS = [
    "input_ids",
    "targets",
    "labels",
    "loss_weights",
    "position_ids",
    "segment_ids",
    "attention_mask",
    "cu_seqlens",
    "max_seqlen",
    "source_ids",
    "num_targets",
    "num_labels",
    "num_items_in_batch",
    "seq_idx",
    "cu_seqlens_unpadded",
    "document_numbers",
]
KERNEL_FIELDS = [name for name in ALL_FIELDS if name != "document_numbers"]  # See cuda_expand.
ROW_FIELDS = ["input_ids", "labels", "position_ids", "attention_mask", "source_ids"]

# For a property that makes dozens of loaders for each case.
fewer_cases = settings(max_examples=settings().max_examples * 2 // 5)


def masked_lm(rate):
    return MaskedLM(5000, (6000, 7000), [EOS], rate=rate)


@dataclass
class Case:
    """All that the rows depend on."""

    sources: dict  # Name to (documents, weight); a lone corpus is called "data".
    delimiter: str
    order: dict
    geometry: tuple
    isolate: bool
    masked: bool
    blocks: blocks_model.Sizes = blocks_model.Sizes()  # noqa: RUF009

    @property
    def is_blend(self):
        return "data" not in self.sources

    @property
    def has_blocks(self):
        return "lanes" in self.order or self.order["packing"] == "dense"

    @property
    def layout(self):
        """For `model.row_fields`."""
        concat, multiple = self.order["packing"] == "concat", self.order.get("pad_segments_to", 1)
        return dict(
            seq_len=self.order["seq_len"], isolate=self.isolate, concat=concat, multiple=multiple
        )

    def data(self, name):
        return model.Data.of(self.sources[name][0])

    def epoch_rows(self, name, epoch):
        return model.epoch_rows(
            self.data(name), epoch, name=name, geometry=self.geometry, **self.order
        )

    def endless_rows(self):
        def stream(number, name):
            for epoch in itertools.count():
                yield from ((number, self.data(name), row) for row in self.epoch_rows(name, epoch))

        streams = {name: stream(number, name) for number, name in enumerate(self.sources)}
        weights = {name: weight for name, (_, weight) in self.sources.items()}
        return (next(streams[name]) for name in model.blend_turns(weights, self.order["seed"]))

    def loader(self, data, **options):
        transform = masked_lm(0.5) if self.masked else None
        options = dict(transform=transform, predict_bos=False) | options
        fields = set(keys_for(options.get("fields", ("input_ids", "targets"))).values())
        for name in (name for name, users in ACTED_ON.items() if fields.isdisjoint(users)):
            options.pop(name, None)  # It would be refused.
        with geometry(*self.geometry, self.blocks):
            return Loader(data, isolate=self.isolate, **self.order | options)

    def shares(self, weights=None, lanes=None):
        weights = weights or {name: weight for name, (_, weight) in self.sources.items()}
        return blocks_model.lane_shares(weights, lanes or self.order.get("lanes") or 1024)

    def block_source(self, name, epoch=0):
        names = ("seq_len", "packing", "shuffle", "seed", "random_offset")
        order = {key: value for key, value in self.order.items() if key in names}
        share, sizes = self.shares()[name], self.blocks
        return blocks_model.Source(
            self.data(name), name=name, share=share, sizes=sizes, epoch=epoch, **order
        )


@st.composite
def cases(draw, blends=False, masking=False, padded=True):
    seq_len = draw(st.integers(1, 12))
    delimiter = draw(st.sampled_from(["eos_id", "bos_id"]))
    names = draw(st.sampled_from([["data"], ["b", "a"], ["x", "y", "z"]])) if blends else ["data"]
    sources = {}
    for number, name in enumerate(names):
        lengths = draw(st.lists(st.integers(1, 8) | st.integers(1, 40), min_size=1, max_size=20))
        lengths.insert(draw(st.integers(0, len(lengths))), 1)  # So that "drop" leaves something.
        documents = shards.counting_documents(lengths, EOS, first=10 + 1000 * number)
        fragment = draw(st.sampled_from([[], [7], [7, 8, 9] * 5]))
        if delimiter == "eos_id":
            documents = [*documents, fragment]
        else:
            documents = [fragment, *([EOS, *document[:-1]] for document in documents)]
        sources[name] = (documents, draw(st.integers(1, 5)))
    order = {
        "seq_len": seq_len,
        "packing": draw(st.sampled_from(["best_fit", "greedy", "concat", "single"])),
        "overflow": draw(st.sampled_from(["split", "truncate", "drop"])),
        "shuffle": draw(st.booleans()),
        "seed": draw(st.integers(0, 2**64 - 1)),
    }
    if order["packing"] == "concat":
        order |= dict(overflow="split", random_offset=draw(st.booleans()))
    sizes = (draw(st.integers(1, 16)), draw(st.integers(1, 100)))
    isolate = draw(st.booleans())
    if padded and isolate and order["packing"] != "concat":
        divisors = [n for n in range(1, seq_len + 1) if seq_len % n == 0]
        order["pad_segments_to"] = draw(st.sampled_from(divisors))
    return Case(sources, delimiter, order, sizes, isolate, masking and draw(st.booleans()))


@st.composite
def block_cases(draw, blends=False, masking=False, shuffled=False):
    """As `cases`, in order 2."""
    case = draw(cases(blends, masking, padded=False))
    packing, shuffle = draw(
        st.sampled_from(
            [("dense", "blocks"), ("concat", "blocks"), ("dense", False)][: 3 - shuffled]
        )
    )
    order = case.order | dict(packing=packing, shuffle=shuffle, overflow="split")
    order["random_offset"] = packing == "concat" and draw(st.booleans())
    if shuffle:
        order["lanes"] = draw(st.sampled_from([None, 1, 2, 3, 4, 8, 20]))
    sizes = draw(st.tuples(st.integers(1, 40), st.integers(1, 4), st.integers(1, 4)))
    return replace(case, order=order, blocks=blocks_model.Sizes(*sizes))


@dataclass
class Storage:
    """Nothing here may change the rows."""

    format: str
    dtype: str
    cuts: list  # Shares of the data at which a new file starts.
    io: str
    # If set, the documents are stored among others, in an order from this seed, and then selected.
    hiding: int | None = None

    def write(self, folder, documents, delimiter):
        if self.hiding is None:
            return self._write(folder, documents, delimiter)
        chance, wanted = random.Random(self.hiding), list(filter(None, documents))
        other = [9, 9, EOS] if delimiter == "eos_id" else [EOS, 9, 9]
        stored = list(enumerate(wanted))
        for _ in range(chance.randrange(6)):
            stored.insert(chance.randint(0, len(stored)), (None, other))
        for _ in range(chance.randrange(3)):
            cut = chance.randrange(len(stored))
            stored = stored[cut:] + stored[:cut][:: chance.choice([1, -1])]
        # A document that lacks its delimiter can only be at one end of the files.
        stored.sort(key=lambda each: EOS not in each[1], reverse=delimiter == "bos_id")
        corpus = self._write(folder, [document for _, document in stored], delimiter)
        numbers = [number for number, _ in stored]
        return corpus.select([numbers.index(i) for i in range(len(wanted))])

    def _write(self, folder, documents, delimiter):
        # Megatron files hold whole documents; the others are cut anywhere.
        stored = self.format == "megatron"
        items = documents if stored else [token for document in documents for token in document]
        cuts = sorted([0, *(round(cut * len(items)) for cut in self.cuts), len(items)])
        for i, (start, stop) in enumerate(itertools.pairwise(cuts)):
            part, stem = items[start:stop], folder / f"part_{i}"
            if stored:
                shards.megatron(stem, part, self.dtype)
            elif self.format == "npy":
                np.save(stem, np.asarray(part, self.dtype))
            elif self.format == "llmc":
                shards.llmc(stem.with_suffix(".bin"), part, self.dtype)
            elif part:
                shards.raw(stem.with_suffix(".bin"), part, self.dtype)
        options = {} if stored else {delimiter: EOS}
        return Corpus(folder, format=self.format, dtype=self.dtype, io=self.io, **options)

    @contextlib.contextmanager
    def open(self, case):
        with tempfile.TemporaryDirectory() as root:
            sources = {}
            for name, (documents, weight) in case.sources.items():
                (folder := Path(root, name)).mkdir()
                sources[name] = (self.write(folder, documents, case.delimiter), weight)
            yield Blend(sources) if case.is_blend else sources["data"][0]


@st.composite
def storages(draw):
    format = draw(st.sampled_from(["llmc", "megatron", "npy", "raw"]))
    dtypes = ["uint16", "uint32"] + ([] if format == "llmc" else ["int16", "int32", "int64"])
    cuts = draw(st.lists(st.floats(0, 1), max_size=4))
    io = draw(st.sampled_from(["mmap", "pread"]))
    return Storage(
        format, draw(st.sampled_from(dtypes)), cuts, io, draw(st.none() | st.integers(0, 99))
    )


@dataclass
class Cluster:
    """Nor may anything here."""

    world_size: int
    batch_size: int
    num_threads: int
    prefetch: int

    @property
    def global_batch(self):
        return self.world_size * self.batch_size

    def loaders(self, case, data, **options):
        return [case.loader(data, rank=r, **vars(self), **options) for r in range(self.world_size)]


clusters = st.builds(Cluster, *(st.integers(1, most) for most in (4, 4, 3, 5)))
