"""Order 2 in a large job: its speed, reads, jumps and memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.harness.data import MEAN_LENGTH, SEQ_LEN, TEXT_TOKENS, Data, loader_of
from benchmarks.harness.process import counter, megabytes, peaks_by_part
from benchmarks.harness.race import ROUNDS, ours, race
from benchmarks.harness.result import Figures, Result
from benchmarks.harness.sizes import scaled
from benchmarks.harness.timing import in_turn, medians, milliseconds
from tokenfeed import Blend, Corpus

# The text is repeated to 5B tokens, which is enough for 1,024 lanes of full-sized blocks.
REPEATS = 20


def memory_bound_mb(lanes: int, block_rows: int, world_size: int, *, fetches: bool) -> float:
    """As docs/internals/faults.md has it: two rounds of blocks, and what is made ahead."""
    tokens = SEQ_LEN * block_rows
    block = 16 * tokens / MEAN_LENGTH + 32 * block_rows + 2 * tokens * fetches
    return (2 * lanes / world_size * block + (56 + 64 * fetches) * 2**20) / 1e6


def speed(data: Data) -> Result:
    large, small = partial(data.corpus, REPEATS), data.corpus
    dense = partial(ours, packing="dense", fields="transformers")
    best_fit = partial(ours, packing="best_fit", fields="transformers")
    contenders = [
        dense("dense", large),
        best_fit("best_fit", large),
        dense("dense, rank 0 of 1,024", large, rank=0, world_size=1024),
        best_fit("best_fit, rank 0 of 1,024", large, rank=0, world_size=1024),
        dense("dense, 250M tokens", small),
        best_fit("best_fit, 250M tokens", small),
        # So small a corpus has only 128 lanes, so eight ranks each plan the same block.
        dense("dense, 250M tokens, rank 0 of 1,024", small, rank=0, world_size=1024),
    ]
    result = race(data, "Shuffled dense with the transformers fields: 5B tokens", contenders)
    result.expect_ratio("dense, rank 0 of 1,024", "dense", "at least", 0.5)
    result.expect_ratio("dense, rank 0 of 1,024", "best_fit, rank 0 of 1,024", "at least", 50)
    result.expect_ratio("dense", "best_fit", "at least", 1)
    return result


def reads(data: Data) -> Result:
    def trial(corpus: Corpus, packing: str) -> Figures:
        sizes: dict[str, Any] = dict(batch_size=4, rank=100, world_size=768)
        loader = loader_of(corpus, packing=packing, shuffle="blocks", isolate=True, **sizes)
        size, calls = counter("io", "rchar"), counter("io", "syscr")
        batches = sum(1 for _ in loader)
        calls, size = counter("io", "syscr") - calls, counter("io", "rchar") - size
        used = 2 * loader.stats()["tokens"]
        return {"Reads a batch": calls / batches, "Bytes read / used": size / used}

    corpora = {
        "delimiter": data.corpus(REPEATS, io="pread"),
        "Megatron index": Corpus([data.megatron] * REPEATS, io="pread"),
    }
    trials = {
        f"{packing}, {name}": partial(trial, corpus, packing)
        for name, corpus in corpora.items()
        for packing in ("dense", "concat")
    }
    title = "pread, an epoch as one of 768 ranks of 4 rows, isolated"
    result = Result(title, in_turn(trials, 1, fork=True))
    result.expect_all("Reads a batch", "at most", 1)
    result.expect_all("Bytes read / used", "at most", 3)
    return result


def jumps(data: Data) -> Result:
    def on_new_loader(corpus: Corpus) -> Figures:
        """A new loader has nothing cached."""
        loader = loader_of(corpus, packing="dense", batch_size=4, rank=0, world_size=1024)
        late = partial(loader.seek, corpus.num_tokens // (4 * 1024 * SEQ_LEN) - 1)
        calls: dict[str, Callable[[], object]] = {
            "len(), µs": loader.__len__,
            "seek(), µs": late,
            "state_dict(), µs": loader.state_dict,
        }
        return {column: 1e3 * milliseconds(call) for column, call in calls.items()}

    def trial(corpus: Corpus) -> Figures:
        return medians(partial(on_new_loader, corpus), 21)

    sizes = {"1B tokens": 10**9, "15T tokens": 15 * 10**12}
    trials = {name: partial(trial, data.corpus(n // TEXT_TOKENS)) for name, n in sizes.items()}
    result = Result("dense, as one of 1,024 ranks", in_turn(trials, ROUNDS, fork=True))
    for column in result.figures["1B tokens"]:
        result.expect_ratio("1B tokens", "15T tokens", "at least", 0.5, column)
    return result


def memory(data: Data) -> Result:
    def trial(io: str, ranks: int) -> Figures:
        before = megabytes("RssAnon")
        loader = loader_of(data.corpus(REPEATS, io=io), packing="dense", rank=0, world_size=ranks)
        peaks = peaks_by_part(loader, len(loader), "RssAnon", parts=2, every=20)
        first, second = (peak - before for peak in peaks)
        bound = memory_bound_mb(1024, 256, ranks, fetches=io == "pread")
        return {
            "Private MB, first half": first,
            "Private MB, second half": second,
            "Bound, MB": bound,
            "Bound / peak": bound / max(first, second),
            "First half / second": first / second,
        }

    assert data.text.is_file()
    trials = {
        f"{io}, {ranks} rank(s)": partial(trial, io, ranks)
        for io in ("mmap", "pread")
        for ranks in (1, 8)
    }
    result = Result("dense, over an epoch of 5B tokens", in_turn(trials, 1, fork=True))
    result.expect_all("Bound / peak", "at least", 1)
    result.expect_all("First half / second", "at least", 0.9)
    return result


def blends(data: Data) -> Result:
    """Sources of 5B tokens, or ten times as many, with weights 1, 1/2, 1/3 and so on."""

    def trial(sources: int, ranks: int, rows: int, repeats: int) -> Figures:
        corpus = data.corpus(repeats, io="pread")
        blend = Blend({str(i): (corpus, 1 / (1 + i)) for i in range(sources)})
        steps = scaled(10 * 256 * 1024 // (ranks * rows))  # Ten rounds of one source.
        sizes = {"batch_size": rows, "rank": ranks // 3, "world_size": ranks, "num_batches": steps}
        before = megabytes("RssAnon")
        with loader_of(blend, shuffle="blocks", **sizes) as loader:
            peak = max(peaks_by_part(loader, steps, "RssAnon", parts=1, every=20)) - before
        size, calls = counter("io", "rchar"), counter("io", "syscr")
        used = rows * sum(1 for _ in loader_of(blend, shuffle="blocks", **sizes))
        bound = (6 * 1024 / ranks + 160) * 2**20 / 1e6  # As docs/internals/faults.md has it.
        return {
            "Bytes read / used": (counter("io", "rchar") - size) / (2 * SEQ_LEN * used),
            "Reads for 1,000 rows": 1000 * (counter("io", "syscr") - calls) / used,
            "Private MB": peak,
            "Bound / peak": bound / max(peak, 1),
        }

    assert data.text.is_file()
    shapes = [(1, 64, 1), (2, 64, 1), (7, 64, 1), (30, 64, 1), (7, 64, 4), (30, 64, 4), (30, 8, 4)]
    trials = {
        "{} source(s), {} ranks of {}".format(*shape) + name: partial(trial, *shape, repeats)
        for shape in shapes
        for name, repeats in [("", REPEATS), (", ten times as large", 10 * REPEATS)]
    }
    result = Result("A blend under blocks, by pread", in_turn(trials, 1, fork=True))
    result.expect_all("Bound / peak", "at least", 1)
    return result
