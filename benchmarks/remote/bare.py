"""The limit: obstore reads every block of our shards, and nothing is done with them."""

import asyncio
import random
import time
from typing import Any

from remote import servers

IN_FLIGHT = 64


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

    return sum(await asyncio.gather(*(work() for _ in range(IN_FLIGHT))))


def tokens_per_second(port: int, block_bytes: int) -> float:
    store = servers.s3_store(port)
    started = time.perf_counter()
    return asyncio.run(_read_all(store, block_bytes)) / 2 / (time.perf_counter() - started)
