"""tokenfeed beside the peers: the first batch, a resume, and a whole epoch."""

import statistics
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from remote import bare, trials
from remote.contender import Contender
from remote.ours import Tokenfeed, grid_in
from remote.peers import Litdata, Mosaic
from remote.process import in_new_process, run_cold
from report import Report

_ROUNDS = 3
_OURS = (Tokenfeed("concat"), Tokenfeed("dense"))
# Each peer as its docs set it up, and then tuned for a quick start. Targets refer to the best.
_DOCUMENTED = (Litdata(), Mosaic())
_CLOSEST_RIVAL = Litdata(downloads=2)
_PEERS = (*_DOCUMENTED, _CLOSEST_RIVAL, Mosaic(shuffled_rows=16_384))


class Figures(NamedTuple):
    first_batch_seconds: float
    resume_seconds: float
    tokens_per_second: float
    stored_bytes: float


def _measure(port: int, folder: Path) -> tuple[dict[Contender, Figures], float]:
    """The medians for each contender, and the median rate of bare reads."""
    runs: dict[Contender, list[Figures]] = defaultdict(list)
    bare_rates = []
    for number in range(_ROUNDS):
        # To save minutes, the other peers run only once.
        contenders: list[Contender] = [*_OURS, *(_PEERS if number == 0 else [_CLOSEST_RIVAL])]
        for contender in contenders:
            epoch = run_cold(trials.epoch, contender, port, folder)
            resume = partial(trials.resume, state=epoch.middle_state)
            seconds = epoch.first_batch_seconds, run_cold(resume, contender, port, folder)
            runs[contender].append(Figures(*seconds, epoch.tokens_per_second, epoch.stored_bytes))
            if contender == _OURS[0]:
                block_bytes = grid_in(epoch.middle_state).block_bytes
                read = partial(bare.tokens_per_second, port, block_bytes)
                bare_rates.append(in_new_process(read))
    medians = {
        contender: Figures(*map(statistics.median, zip(*found, strict=True)))
        for contender, found in runs.items()
    }
    return medians, statistics.median(bare_rates)


def _report_start(report: Report, title: str, seconds: dict[Contender, float]) -> None:
    for peer in _PEERS:
        report.note(f"{title}: {peer.name}", f"{seconds[peer]:.2f} s")
    most = min(seconds[peer] for peer in _PEERS) / 5
    for ours in _OURS:
        target = f"{most:.2f} s, a fifth of the fastest peer's"
        report.check(
            f"{title}: {ours.name}", f"{seconds[ours]:.2f} s", target, seconds[ours] <= most
        )
    untuned = min(seconds[peer] for peer in _DOCUMENTED)
    report.note(f"{title}: a fifth of the faster untuned peer's", f"{untuned / 5:.2f} s")


def _report_speed(report: Report, rates: dict[Contender, float], bare_rate: float) -> None:
    for peer in _PEERS:
        report.note(f"Tokens/s: {peer.name}", f"{rates[peer] / 1e6:.0f}M")
    report.note(f"Tokens/s: bare reads, {bare.IN_FLIGHT} at once", f"{bare_rate / 1e6:.0f}M")
    for ours in _OURS:
        report.note(f"Tokens/s: {ours.name}", f"{rates[ours] / 1e6:.0f}M")
        ratio, share = rates[ours] / max(rates[peer] for peer in _PEERS), rates[ours] / bare_rate
        report.check("  beside the fastest peer", f"{ratio:.2f} x", "1.5 x", ratio >= 1.5)
        report.check("  beside bare reads", f"{share:.0%}", "70%", share >= 0.7)


def race(report: Report, port: int, folder: Path) -> None:
    figures, bare_rate = _measure(port, folder)
    _report_start(report, "First batch", {c: f.first_batch_seconds for c, f in figures.items()})
    _report_start(report, "Resume", {c: f.resume_seconds for c, f in figures.items()})
    _report_speed(report, {c: f.tokens_per_second for c, f in figures.items()}, bare_rate)
    for peer in _PEERS:
        report.note(f"Disk: {peer.name}", f"{figures[peer].stored_bytes / 1e6:.0f} MB")
    for ours in _OURS:
        stored = figures[ours].stored_bytes
        report.check(f"Disk: {ours.name}", f"{stored:,.0f} bytes", "none", stored == 0)
