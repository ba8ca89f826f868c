"""tokenfeed beside the peers: the first batch, a resume, and a whole epoch.

Each clock starts before the dataset is opened.
"""

import asyncio
import copy
import random
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness.data import BATCH, LITDATA_CHUNK_ROWS, SEQ_LEN, Data
from benchmarks.harness.process import children, counter, isolated
from benchmarks.harness.result import FIRST_BATCH, RATE, Figures, Result
from benchmarks.harness.sizes import scaled
from benchmarks.harness.timing import Stopwatch, in_turn
from benchmarks.remote.bucket import NUM_TOKENS, Contender, bucket_of, write_llmc
from benchmarks.remote.contenders import Litdata, Mosaic, Tokenfeed, grid_in, write_mosaic
from benchmarks.remote.proxy import DELAY_MS
from support import servers

_OURS = {f"tokenfeed, {packing}": Tokenfeed(packing) for packing in ("concat", "dense")}
_CLOSEST_RIVAL = "litdata, 2 downloads at once"
# Each peer as its docs set it up, and then tuned for a quick start. Targets refer to the best.
_PEERS: dict[str, Contender] = {
    "litdata": Litdata(),
    "MosaicML": Mosaic(),
    _CLOSEST_RIVAL: Litdata(downloads=2),
    "MosaicML, shuffling 16,384": Mosaic(shuffled_rows=scaled(16_384)),
}
_IN_FLIGHT = 64
_BARE, _RESUME, _DISK = f"bare reads, {_IN_FLIGHT} at once", "After a resume, ms", "Disk, MB"


def _stored_bytes() -> int:
    """All that was written to disk, even if deleted again. An ended child counts in its parent."""
    return counter("io", "write_bytes", ["self", *children()])


def _epoch(contender: Contender, port: int, cache: Path) -> tuple[Figures, Any]:
    """Its figures, and the state in its middle."""
    stored, watch = _stored_bytes(), Stopwatch()
    loader = contender.open(port, cache)
    batches = contender.batches(loader)
    tokens = next(batches)
    figures = {FIRST_BATCH: watch.ms()}
    for step, count in enumerate(batches, 2):
        tokens += count
        if step == NUM_TOKENS // BATCH // 2:
            state = copy.deepcopy(loader.state_dict())
    figures |= {RATE: watch.rate(NUM_TOKENS), _DISK: (_stored_bytes() - stored) / 1e6}
    if not 0 <= tokens - NUM_TOKENS < BATCH:  # The last batch may have padding.
        raise RuntimeError(f"{contender} gave {tokens:,} tokens instead of {NUM_TOKENS:,}")
    return figures, state


def _resume(state: Any, contender: Contender, port: int, cache: Path) -> Figures:
    watch = Stopwatch()
    loader = contender.open(port, cache)
    loader.load_state_dict(state)
    batches = contender.batches(loader)
    next(batches)
    return {_RESUME: watch.ms()}


async def _read_all(store: Any, block_bytes: int) -> int:
    blocks = [
        (shard, start)
        for shard in await store.list("llmc").collect_async()
        for start in range(0, shard["size"], block_bytes)
    ]
    random.Random(0).shuffle(blocks)

    async def work() -> int:
        total = 0
        while blocks:
            shard, start = blocks.pop()
            options = {"range": (start, start + block_bytes), "if_match": shard["e_tag"]}
            reply = await store.get_async(shard["path"], options=options)
            total += len(await reply.bytes_async())
        return total

    return sum(await asyncio.gather(*(work() for _ in range(_IN_FLIGHT))))


def _bare_reads(port: int, block_bytes: int) -> Figures:
    """The limit: obstore reads every block of our shards, and nothing is done with them."""
    store, watch = servers.s3_store(port), Stopwatch()
    return {RATE: watch.rate(asyncio.run(_read_all(store, block_bytes)) / 2)}


def race(data: Data) -> Result:
    def trial(contender: Contender) -> Figures:
        figures, states[contender] = bucket.run(_epoch, contender)
        return figures | bucket.run(partial(_resume, states[contender]), contender)

    def bare() -> Figures:
        block_bytes = 2 * SEQ_LEN * grid_in(states[Tokenfeed("concat")]).block_rows
        return isolated(partial(_bare_reads, bucket.proxy.port, block_bytes), fresh=True)

    states: dict[Contender, Any] = {}
    write_litdata = partial(Data.write_litdata, chunk_rows=scaled(LITDATA_CHUNK_ROWS))
    with bucket_of(data.folder, write_llmc, write_litdata, write_mosaic) as bucket:
        ours = {name: partial(trial, each) for name, each in _OURS.items()} | {_BARE: partial(bare)}
        peers = {name: partial(trial, each) for name, each in _PEERS.items()}
        # To save minutes, the other peers run only once.
        figures = in_turn(ours | peers, 3, later=ours | {_CLOSEST_RIVAL: peers[_CLOSEST_RIVAL]})
    result = Result(f"{NUM_TOKENS:,} tokens in SeaweedFS, {DELAY_MS} ms away", figures)
    for name in _OURS:
        for column in (FIRST_BATCH, _RESUME):
            quickest = min(_PEERS, key=partial(result.get, column=column))
            result.expect_ratio(name, quickest, "at most", 0.2, column)
        result.expect_ratio(name, max(_PEERS, key=result.get), "at least", 1.5)
        result.expect_ratio(name, _BARE, "at least", 0.7)
        result.expect(f"{name} ({_DISK})", result.get(name, _DISK), "exactly", 0)
    return result
