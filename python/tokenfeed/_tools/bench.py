"""`tokenfeed bench`: how fast the loader delivers these files on this machine."""

import tempfile
import time
from pathlib import Path
from typing import Any

from tokenfeed import _core
from tokenfeed._base import check
from tokenfeed._corpus import TolerantCorpus
from tokenfeed._fetcher.urls import without_secrets
from tokenfeed._tools import synthetic

_BUILT_IN_TOKENS = 64_000_000


def measure(
    paths: list[str], reading: dict[str, Any], batches: dict[str, Any], seconds: float, **rest: Any
) -> dict[str, Any]:
    """Runs the benchmark, and returns the report that `--json` prints.

    The rate leaves out padding, and includes the time to open the files.

    Args:
        paths: If empty, a corpus is generated.
        reading: The arguments of Corpus.
        batches: The arguments of Loader that the report repeats. `rest` has its other arguments.
    """
    seconds = check.amount("seconds", seconds)
    # Imported late, so that the other commands don't wait for torch to load.
    from tokenfeed._loader import Loader

    with tempfile.TemporaryDirectory(prefix="tokenfeed-") as folder:
        if not paths:
            tokens = synthetic.documents(_BUILT_IN_TOKENS, mean_length=700, vocab_size=50257)
            built_in = synthetic.write_llmc(Path(folder, "built-in.bin"), tokens)
            if reading["eos_id"] is None and reading["bos_id"] is None:
                reading = reading | {"eos_id": synthetic.EOS_ID}
        started = time.perf_counter()
        corpus = TolerantCorpus(paths or built_in, **reading)
        packing = batches["packing"] or _default_packing(corpus._native, batches["shuffle"])
        batches = batches | {"packing": packing}
        rest |= dict(repeat=True, rank=0, overflow="split")
        with Loader(corpus, **batches, **rest) as loader:
            next(loop := iter(loader))
            first_batch = time.perf_counter() - started
            while (elapsed := time.perf_counter() - started) < first_batch + seconds:
                next(loop)
    stats = loader.stats()
    return {
        "data": " ".join(map(without_secrets, paths or ["built-in"])),
        "shards": len(corpus.shards),
        "corpus_tokens": corpus.num_tokens,
        "dtype": corpus.dtype.name,
        **batches,
        "shuffle": loader._settings.shuffle,
        "simd": _core.simd_path(),
        "batches": stats["batches"],
        "tokens": stats["tokens"],
        "seconds": elapsed,
        "first_batch_seconds": first_batch,
        "tokens_per_second": stats["tokens"] / elapsed,
        "row_fill": stats["tokens"] / (stats["tokens"] + stats["padding"]),
    }


def _default_packing(corpus: _core.Corpus, shuffle: bool | str) -> str:
    if corpus.has_pairs:
        return "single"
    if not corpus.has_documents:
        return "concat"
    return "dense" if shuffle == "blocks" else "best_fit"
