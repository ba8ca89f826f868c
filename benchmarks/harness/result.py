"""A benchmark's table and targets, and their forms as Markdown and as a chart."""

import importlib
import operator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

Figures: TypeAlias = dict[str, float]  # One row of a table, by the headings of its columns.
Relation: TypeAlias = Literal["at least", "over", "at most", "under", "exactly"]

RATE, FIRST_BATCH, TIME = "M tokens/s", "First batch, ms", "Time, ms"
RANGE = ("slowest", "fastest")  # Of the rate. They are shown in its column.
_TESTS = {
    "at least": operator.ge,
    "over": operator.gt,
    "at most": operator.le,
    "under": operator.lt,
    "exactly": operator.eq,
}


def _number(value: float, least_decimals: int = 0) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    decimals = 0 if abs(value) >= 20 else 1 if abs(value) >= 2 else 2
    return f"{value:,.{max(decimals, least_decimals)}f}"


@dataclass
class Target:
    label: str
    value: float
    relation: Relation
    bound: float
    met: bool


@dataclass
class Result:
    title: str
    figures: dict[str, Figures] = field(default_factory=dict)
    decimals: int = 0  # That every figure shows at least.
    targets: list[Target] = field(default_factory=list)

    def get(self, name: str, column: str = RATE) -> float:
        """The largest figure of the rows with this name, which may go on in brackets."""
        rows = self.figures.items()
        return max(figures[column] for row, figures in rows if name in (row, row.split(" (")[0]))

    def expect(self, label: str, value: float, relation: Relation, bound: float) -> None:
        met = bool(_TESTS[relation](value, bound))
        self.targets.append(Target(label, value, relation, bound, met))

    def expect_ratio(
        self, name: str, other: str, relation: Relation, bound: float, column: str = RATE
    ) -> None:
        """Of one row's figure to another's."""
        ratio = self.get(name, column) / self.get(other, column)
        self.expect(f"{name} / {other} ({column})", ratio, relation, bound)

    def expect_all(self, column: str, relation: Relation, bound: float) -> None:
        """Of every row that has this column."""
        for name, figures in self.figures.items():
            if column in figures:
                self.expect(f"{name} ({column})", figures[column], relation, bound)

    def _cell(self, figures: Figures, column: str) -> str:
        if column == RATE and RANGE[0] in figures:
            return "{} ({} to {})".format(*(_number(figures[key]) for key in (RATE, *RANGE)))
        return _number(figures[column], self.decimals) if column in figures else ""

    def markdown(self) -> str:
        columns = {key: None for row in self.figures.values() for key in row if key not in RANGE}
        lines = [f"### {self.title}", ""]
        if columns:
            lines += ["| | " + " | ".join(columns) + " |", "|---" * (len(columns) + 1) + "|"]
        for name, figures in self.figures.items():
            lines.append(f"| {name} | {' | '.join(self._cell(figures, c) for c in columns)} |")
        if columns and self.targets:
            lines.append("")
        for target in self.targets:
            value, verdict = _number(target.value, self.decimals), "" if target.met else ", missed"
            goal = f"target {target.relation} {target.bound:g}{verdict}"
            lines.append(f"- {target.label}: **{value}** ({goal})")
        return "\n".join(lines) + "\n"


def draw(results: list[Result], path: Path) -> None:
    """The README's chart."""
    matplotlib = importlib.import_module("matplotlib")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    shown = [
        (r.title, {n: f[RATE] for n, f in r.figures.items() if "compat" not in n}) for r in results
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
