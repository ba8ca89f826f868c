"""Results as Markdown and as a chart."""

import importlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from compare.measure import Figures
from compare.race import Result

_COLUMNS = {
    "tokens_per_second": "M tokens/s",
    "first_batch_ms": "First batch, ms",
    "open_ms": "Time, ms",
    "median_wait_us": "Median wait, µs",
    "p99_wait_us": "p99 wait, µs",
    "cpu_ns_per_token": "CPU ns/token",
    "private_mb": "Private MB",
    "peak_rss_mb": "Peak resident MB",
    "cache_mb": "Cache MB",
    "fill": "Fill",
    "reads_per_batch": "Reads a batch",
    "bytes_per_used": "Bytes read / used",
    "len_us": "len(), µs",
    "seek_us": "seek(), µs",
    "state_dict_us": "state_dict(), µs",
    "early_mb": "Private MB, first half",
    "late_mb": "Private MB, second half",
    "bound_mb": "Bound, MB",
}


def _number(value: float) -> str:
    decimals = 0 if abs(value) >= 20 else 1 if abs(value) >= 2 else 2
    return f"{value:,.{decimals}f}"


def _cell(figures: Figures, key: str) -> str:
    if key not in figures:
        return ""
    if key == "tokens_per_second":
        rates = (_number(figures[name] / 1e6) for name in (key, "slowest", "fastest"))
        return "{} ({} to {})".format(*rates)
    return f"{figures[key]:.2%}" if key == "fill" else _number(figures[key])


def markdown(result: Result) -> Iterator[str]:
    keys = [key for key in _COLUMNS if any(key in figures for figures in result.figures.values())]
    yield f"### {result.title}\n"
    yield "| | " + " | ".join(_COLUMNS[key] for key in keys) + " |"
    yield "|---" * (len(keys) + 1) + "|"
    for name, figures in result.figures.items():
        yield f"| {name} | " + " | ".join(_cell(figures, key) for key in keys) + " |"
    yield ""
    for label, ratio, least in result.targets:
        verdict = "" if ratio >= least else ", missed"
        yield f"- {label}: **{_number(ratio)}** (target {least:g}{verdict})"
    yield ""


def draw(results: Iterable[Result], path: Path) -> None:
    matplotlib = importlib.import_module("matplotlib")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    shown = [
        (
            r.title,
            {n: f["tokens_per_second"] / 1e6 for n, f in r.figures.items() if "compat" not in n},
        )
        for r in results
    ]
    heights = [len(rates) + 0.5 for _, rates in shown]
    figure = importlib.import_module("matplotlib.figure").Figure(
        (8, 0.33 * sum(heights)), layout="constrained"
    )
    for axes, (title, rates) in zip(
        figure.subplots(len(shown), height_ratios=heights, squeeze=False)[:, 0], shown, strict=True
    ):
        colours = ["#1f6feb" if name == "tokenfeed" else "#aab2bd" for name in rates]
        bars = axes.barh(list(rates), list(rates.values()), color=colours)
        axes.bar_label(bars, [f"{_number(rate)}M tokens/s" for rate in rates.values()], padding=3)
        axes.set(xticks=[], xlim=(0, 1.22 * max(rates.values())))
        axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
        axes.invert_yaxis()
        axes.spines[:].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
