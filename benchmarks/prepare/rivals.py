"""The bare engine, datatrove and datasets as contenders. No clock includes their imports."""

import importlib
import json
import multiprocessing
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.result import RATE, TIME, Figures
from benchmarks.harness.timing import Stopwatch
from benchmarks.prepare.running import CORES, EOS_ID, EOS_TOKEN

_BATCH = 1000  # Documents.


def _figures(tokens: int, milliseconds: float) -> Figures:
    return {RATE: tokens / milliseconds / 1e3, TIME: milliseconds}


def _encoder(tokenizer: str, threads: int) -> Callable[[list[str]], list[Any]]:
    """The installed engine's fastest call that gives the ids."""
    library = importlib.import_module("tokenizers")
    engine = library.Tokenizer.from_file(tokenizer)
    if library.__version__.startswith("0."):
        os.environ["TOKENIZERS_PARALLELISM"] = str(threads > 1)
        fast = engine.encode_batch_fast
        return lambda texts: [each.ids for each in fast(texts, add_special_tokens=False)]
    library.set_max_threads(threads)
    encode = engine.compile().encode_batch
    return lambda texts: [
        np.from_dlpack(each.ids_dlpack) for each in encode(texts, add_special_tokens=False)
    ]


def bare(tokenizer: str, _out: str, texts_file: str, processes: str, batch: str) -> Figures:
    """On text in memory, keeping nothing. The processes divide the cores and the batches."""
    count, size, context = int(processes), int(batch), multiprocessing.get_context("fork")
    ready, counts = context.Barrier(count + 1), context.Queue()

    def work(number: int) -> None:
        texts = json.loads(Path(texts_file).read_bytes())
        texts = texts[number * len(texts) // count : (number + 1) * len(texts) // count]
        encode = _encoder(tokenizer, CORES // count)
        ready.wait()
        batches = (encode(texts[first : first + size]) for first in range(0, len(texts), size))
        # Each document counts with the EOS that the others add.
        counts.put(len(texts) + sum(sum(map(len, ids)) for ids in batches))

    for number in range(count):
        context.Process(target=work, args=[number], daemon=True).start()
    ready.wait(timeout=300)
    watch = Stopwatch()
    tokens = sum(counts.get(timeout=3600) for _ in range(count))
    return _figures(tokens, watch.ms())


def datatrove(tokenizer: str, out: str, folder: str, suffix: str) -> Figures:
    """A task for each core. It doesn't shuffle, and reads no column that it can do without."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    readers, tokens, executors, _ = (
        importlib.import_module(name)
        for name in (
            "datatrove.pipeline.readers",
            "datatrove.pipeline.tokens",
            "datatrove.executor",
            "pyarrow.parquet",
        )
    )
    reader = (
        readers.ParquetReader(folder, read_metadata=False)
        if suffix == "parquet"
        else readers.JsonlReader(folder)
    )
    writer = tokens.DocumentTokenizer(
        out, tokenizer, eos_token=EOS_TOKEN, shuffle_documents=False, batch_size=_BATCH
    )
    executor = executors.LocalPipelineExecutor(
        [reader, writer], tasks=CORES, logging_dir=f"{out}/logs", start_method="fork"
    )
    watch = Stopwatch()
    executor.run()
    took = watch.ms()
    return _figures(sum(path.stat().st_size for path in Path(out).glob("*.ds")) // 2, took)


def datasets_map(tokenizer: str, out: str, folder: str, suffix: str) -> Figures:
    """`load_dataset` and a batched `map`, with a process for each core. Its result is Arrow."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=f"{out}/home")
    datasets = importlib.import_module("datasets")
    datasets.disable_progress_bars()
    encode, eos = _encoder(tokenizer, 1), np.array([EOS_ID], np.uint16)

    def tokenise(texts: list[str]) -> dict[str, Any]:
        parts = ([np.asarray(ids, np.uint16), eos] for ids in encode(texts))
        return {"input_ids": list(map(np.concatenate, parts))}

    files = sorted(map(str, Path(folder).iterdir()))
    kind, options = ("parquet", {"columns": ["text"]}) if suffix == "parquet" else ("json", {})
    watch = Stopwatch()
    texts = datasets.load_dataset(kind, data_files=files, split="train", num_proc=CORES, **options)
    tokenised = texts.map(
        tokenise,
        input_columns="text",
        remove_columns=texts.column_names,
        features=datasets.Features(input_ids=datasets.List(datasets.Value("uint16"))),
        batched=True,
        batch_size=_BATCH,
        num_proc=CORES,
        new_fingerprint="tokens",  # Or else it would pickle the tokenizer to make one.
    )
    took = watch.ms()
    tokens = np.concatenate([part.flatten() for part in tokenised.data["input_ids"].chunks])
    tokens.tofile(f"{out}/tokens.bin")
    return _figures(len(tokens), took)
