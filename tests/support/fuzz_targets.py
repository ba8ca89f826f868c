"""The parsers that are written in Python, as functions of bytes. Each may raise only our errors."""

import contextlib
import functools
import gzip
import itertools
import json
import os
import shutil
import warnings

import joblib
import numpy as np

from support import shards
from support.helpers import cli, documents, written
from tokenfeed import Blend, Corpus, Loader, TokenfeedError
from tokenfeed._position.seal import seal, unseal
from tokenfeed.compat._allamo import alm

DOCUMENTS = shards.counting_documents([3, 9, 1, 5, 4, 7] * 3)


class Target:
    """An input's first byte chooses among `originals`, and the rest takes that one's place."""

    def seeds(self):
        return [bytes([i]) + content for i, content in enumerate(self.originals)]

    def __call__(self, data):
        with contextlib.suppress(TokenfeedError), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            if data:
                self.run(data[0] % len(self.originals), data[1:])


class States(Target):
    def __init__(self, folder):
        corpus = written(folder, *DOCUMENTS)
        blend = Blend({"a": (corpus, 1), "b": (corpus, 2)})
        usual = dict(seq_len=6, batch_size=2, shuffle=True)
        self.makers = [
            functools.partial(Loader, data, packing=packing, **usual)
            for data in (corpus, blend)
            for packing in ("concat", "best_fit", "dense")
        ]
        self.makers.append(
            functools.partial(Loader, corpus, packing="greedy", overflow="crop", balance=2, **usual)
        )
        self.originals = []
        for loader in (make() for make in self.makers):
            next(loader)
            self.originals.append(json.dumps(unseal(loader.state_dict())).encode())

    def run(self, kind, content):
        try:
            state = seal(dict(json.loads(content)))  # Or nothing would get past the checksum.
        except (LookupError, RecursionError, TypeError, ValueError):
            return
        with self.makers[kind]() as loader:
            loader.load_state_dict(state)
            list(itertools.islice(loader, 2))
            loader.state_dict()


class Companions(Target):
    def __init__(self, folder):
        a, b, c, d, e, f = (folder / name for name in "abcdef")
        for each in (b, c, d, e, f):
            each.mkdir(parents=True)
        written(a, ([1, 2], [0, 1]), [3], vocab_size=9)
        shards.litdata(b, {"chunk-0-0.bin": DOCUMENTS})
        shards.datatrove(c / "a.ds", DOCUMENTS)
        shards.dolma(d / "a.npy", DOCUMENTS[:3])
        np.save(d / "a_mask.npy", np.ones(13, bool))
        cli("index", shards.llmc(e / "a.bin", DOCUMENTS[1]), "--eos-id", 2)
        joblib.dump(
            [np.arange(4), {"input_ids": np.ones(2, "i2"), "x": np.float32(1)}], f / "a.alm"
        )
        self.paths = [a / "tokenfeed.json", b / "index.json", c / "a.ds.metadata", d / "a.csv.gz",
                      d / "a_mask.npy", e / "a.bin.tfidx", f / "a.alm"]  # fmt: skip
        self.originals = [path.read_bytes() for path in self.paths]
        self.originals[3] = gzip.decompress(self.originals[3])

    def run(self, kind, content):
        path = self.paths[kind]
        shutil.move(path, kept := path.with_name(".kept"))
        try:
            path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
            alm.load(str(path)) if path.suffix == ".alm" else documents(
                Corpus(path.parent, eos_id=2)
            )
        finally:
            os.replace(kept, path)


TARGETS = {"states": States, "companions": Companions}
