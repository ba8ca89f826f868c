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
from support.preparing import byte_tokenizer
from tokenfeed import Blend, Corpus, Loader, MaskedLM, TokenfeedError, prepare
from tokenfeed._position.seal import seal, unseal
from tokenfeed._tools import tokenizers
from tokenfeed._tools.prepare.encoder import Encoder
from tokenfeed._tools.prepare.inputs import File
from tokenfeed._tools.prepare.options import Options
from tokenfeed._tools.prepare.survey import Survey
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
        masked = dict(fields="labels", transform=MaskedLM(1, (3, 9), [2]))
        self.makers += [
            functools.partial(Loader, data, **usual, **options)
            for data, options in [
                (corpus, dict(packing="greedy", overflow="crop", balance=2)),
                (corpus.select([5, 1, 2, 3, 1, 7]), dict(random_offset=True)),
                (corpus, dict(packing="single", overflow="split", trim=2, balance=3)),
                (blend, dict(packing="dense", balance=2, rank=1, world_size=2, **masked)),
            ]
        ]
        loaders = [make() for make in self.makers]
        for size in (1, 3):
            list(itertools.islice(changed := loaders[-1], 2))
            changed.set_weights({"a": 2 + size})
            changed.set_transform(MaskedLM(size, (3, 9), [2], rate=0.5))
            list(itertools.islice(changed, 2))
            changed.set_batch_size(size)
        self.originals = []
        for loader in loaders:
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
            loader.progress()
            loader.batch_at(max(loader.step - 4, 0))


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


class Metadata(Target):
    """What a dataset of version 3 stores beside its tokens."""

    def __init__(self, folder):
        names = ("joins_v3", "columns_v3", "scattered_v3", "prepare_v3/chats")
        a, b, c, d = (shutil.copytree(shards.FIXTURES / name, folder / name) for name in names)
        self.paths = [*a.glob("*.joins"), *c.glob("*.ids")]
        self.paths += [each / "tokenfeed.json" for each in (a, b, c, d)]
        self.originals = [path.read_bytes() for path in self.paths]

    def run(self, kind, content):
        (path := self.paths[kind]).write_bytes(content)
        try:
            corpus = Corpus(path.parent)
            Blend({"a": corpus, "b": Corpus(self.paths[-1].parent)}, check_tokenizers=kind == 5)
            corpus.document_id(0)
            if kind == 3:
                assert len(corpus.column("score")) == corpus.num_documents
            groups = corpus.column("id") if kind in (1, 4) else None
            ways = [dict(seed=0, groups=groups), *[{}] * (groups is None)]
            for way in ways if corpus.num_documents > 1 else ():
                parts = map(documents, corpus.split(1, 1, **way))
                assert sorted(itertools.chain(*parts)) == sorted(documents(corpus))
        finally:
            path.write_bytes(self.originals[kind])


class Journals(Target):
    """A stopped `prepare` continues."""

    NAMES = ("tokenfeed.task-00000.json", ".tokenfeed.task-00000.shards", ".tokenfeed.inputs")

    def __init__(self, folder):
        self.folder = shutil.copytree(shards.FIXTURES / "prepare_v3", folder / "a")
        self.inputs = [self.folder / "one.jsonl", self.folder / "two.jsonl"]
        for path in self.inputs:
            os.utime(path, (10**9, 10**9))
        self.originals = [(self.folder / "unfinished" / name).read_bytes() for name in self.NAMES]
        self.run(0, self.originals[0])  # It imports the rest, which a fuzzer then instruments.

    def run(self, kind, content):
        shutil.rmtree(out := self.folder / "out", ignore_errors=True)
        shutil.copytree(self.folder / "unfinished", out)
        (out / self.NAMES[kind]).write_bytes(content)
        options = dict(tokenizer="bytes", shard_tokens=4, skip_bad=True, id_key="id", keep="n")
        documents(prepare(self.inputs, out, workers=1, quiet=True, **options))


class Inputs(Target):
    """All that `prepare` does with a file, up to its tokens, but in one process."""

    TEMPLATE = (
        "{{ tools }}{% for m in messages %}{{ m.role }}:{{ m.reasoning_content }}{{ m.content }}"
        "{{ m.tool_calls }}</s>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        ask, answer = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
        call = {"id": "c", "function": {"name": "f", "arguments": '{"x": 1}'}}
        calls = [answer | {"tool_calls": [call]}, {"role": "tool", "content": "3"}]
        records = [
            {"text": "a", "split": "train", "n": 1},
            {"instruction": "a", "output": 2, "history": [["b", "c"]], "label": 1},
            {"messages": [ask, *calls, answer | {"weight": 2}], "loss_mask": [0, 1, 0, 1]},
            {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
            {"prompt": [ask], "chosen": [answer], "rejected": "c", "ref_chosen_logps": 1},
        ]
        records[-1]["ref_rejected_logps"] = 2
        contents = [("jsonl", json.dumps(record)) for record in records]
        contents += [("csv", f'title\nid;messages\n1;"{[ask, answer]}"\n'), ("fasta", ">a\nMKV\nL")]
        self.paths = [folder / f"a.{suffix}" for suffix, _ in contents]
        self.originals = [content.encode() for _, content in contents]
        self.options = Options([], folder, tokenizer="bytes", skip_bad=True)
        self.tokenizer = tokenizers.load(byte_tokenizer(self.TEMPLATE), self.options.storage)
        self.tokenizer.mark_documents(None, None)
        self.run(2, self.originals[2])  # As for `Journals`.

    def run(self, kind, content):
        (path := self.paths[kind]).write_bytes(content)
        survey = Survey([file := File(str(path), self.options)], self.options)
        keys = survey.keys_for(self.tokenizer)
        encoder = Encoder(self.tokenizer, self.options, keys, "uint16", survey.storage)
        survey.check_with(encoder)
        return encoder(list(file.peek()))


TARGETS = {
    "states": States,
    "companions": Companions,
    "metadata": Metadata,
    "journals": Journals,
    "inputs": Inputs,
}
