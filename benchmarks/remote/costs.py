"""What tokenfeed alone is held to: requests, bytes, waiting and memory."""

from pathlib import Path

from remote import trials
from remote.data import MANY_SHARDS, SMALL_SHARD_TOKENS
from remote.ours import CHILD_BOUND_MB, Tokenfeed
from remote.process import run_cold
from remote.proxy import Proxy
from report import Report

_KEYS_PER_LISTING = 1000  # S3's limit.
_SAMPLES, _SAMPLE_TOKENS = 16, 256  # Of the fingerprint.
_OTHER_REQUESTS = 4


def _report_memory(report: Report, memory: trials.Memory) -> None:
    for label, peak, bound in [
        ("  the loader's peak memory", memory.peaks.loader_mb, memory.bound_mb),
        ("  its child's peak memory", memory.peaks.child_mb, CHILD_BOUND_MB),
    ]:
        report.check(label, f"{peak:,.0f} MB", f"{bound:,.0f} MB", peak <= bound)


def _sampled_shards() -> int:
    """How many shards the evenly spaced samples touch. Some lie across the edge between two."""
    last_start = MANY_SHARDS * SMALL_SHARD_TOKENS - _SAMPLE_TOKENS
    starts = [last_start * i // (_SAMPLES - 1) for i in range(_SAMPLES)]
    ends = [start + _SAMPLE_TOKENS - 1 for start in starts]
    return len({token // SMALL_SHARD_TOKENS for token in starts + ends})


def opening(report: Report, proxy: Proxy, folder: Path) -> None:
    proxy.take_traffic()
    seconds = run_cold(trials.open_and_save, Tokenfeed(prefix="many"), proxy.port, folder)
    requests = proxy.take_traffic().requests
    # Each of those shards takes one request for its header, and one for the sample.
    most = MANY_SHARDS // _KEYS_PER_LISTING + 2 * _sampled_shards() + _OTHER_REQUESTS
    label = f"Requests to open {MANY_SHARDS:,} shards and save a state"
    report.check(label, str(requests), str(most), requests <= most)
    report.note("  time taken", f"{seconds:.2f} s")


def fetching(report: Report, proxy: Proxy, folder: Path) -> None:
    for contender in (Tokenfeed("concat", world_size=8), Tokenfeed("dense", world_size=8)):
        proxy.take_traffic()
        used, memory = run_cold(trials.one_rank, contender, proxy.port, folder)
        traffic = proxy.take_traffic()
        label, ratio = (
            f"Bytes fetched / used, one rank of 8: {contender.packing}",
            traffic.bytes / used,
        )
        report.check(label, f"{ratio:.3f}", "1.25", ratio <= 1.25)
        report.note("  requests", f"{traffic.requests:,}")
        _report_memory(report, memory)


def waiting(report: Report, proxy: Proxy, folder: Path) -> None:
    # Repeated to 5B tokens, the corpus has 1,024 full-sized blocks in a round, as large ones do.
    for contender in (Tokenfeed("concat"), Tokenfeed("dense"), Tokenfeed("dense", repeats=20)):
        waits, memory = run_cold(trials.across_rounds, contender, proxy.port, folder)
        label = f"Waiting across a round's end: {contender.packing}, {waits.lanes:,} lanes"
        report.check(label, f"{waits.share:.2%}", "under 1%", waits.share < 0.01)
        report.note("  the longest wait", f"{1e3 * waits.longest_seconds:.1f} ms")
        _report_memory(report, memory)
