"""Runs benchmarks, and exits non-zero if one fails or misses a target."""

import argparse
import json
import pkgutil
import sys
import tempfile
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks import ROOT
from benchmarks.harness import sizes
from benchmarks.harness.process import TrialError, isolated, silence_libraries
from benchmarks.harness.result import Result, draw
from benchmarks.registry import BENCHMARKS, CHARTED, DEFAULT, GROUPS, NEEDS


def _options() -> argparse.Namespace:
    groups = "; ".join(f"{group} ({', '.join(names)})" for group, names in GROUPS.items())
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", default=DEFAULT, help=f"groups or benchmarks: {groups}")
    parser.add_argument("--small", action="store_true", help="only try them, on little data")
    parser.add_argument("--needs", action="store_true", help="print what make must install first")
    # Not /tmp, which may be memory. It would never be cold, and would hide what is written to disk.
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "bench", help="for all files")
    options = parser.parse_args()
    if unknown := set(options.names) - {*GROUPS, *BENCHMARKS}:
        parser.error(f"there is no {', '.join(sorted(unknown))}; --help lists the benchmarks")
    options.names = [name for given in options.names for name in GROUPS.get(given, [given])]
    return options


def _run(name: str, out: Path) -> Result:
    from benchmarks.harness.data import Data  # Late, as it imports torch and reads `sizes`.

    benchmark = pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[name]}")
    with tempfile.TemporaryDirectory(dir=out) as folder:
        result: Result = benchmark(Data(Path(folder).resolve()))
    if sizes.is_small():
        result.title += " (a small run: the sizes are not these, and no target counts)"
    return result


def _save(results: dict[str, Result], out: Path) -> None:
    content = {name: asdict(result) for name, result in results.items()}
    (out / "results.json").write_text(json.dumps(content, indent=1))
    (out / "results.md").write_text("\n".join(result.markdown() for result in results.values()))
    if charted := [results[name] for name in CHARTED if name in results]:
        draw(charted, out / "speed.svg")


def main() -> None:
    options = _options()
    if options.needs:
        groups = [group for group in NEEDS if GROUPS[group].keys() & options.names]
        return print(*sorted({target for group in groups for target in NEEDS[group]}))
    if options.small:
        sizes.make_small()
    options.out.mkdir(parents=True, exist_ok=True)
    silence_libraries()

    results, faults = {}, []
    for name in options.names:
        run = partial(_run, name, options.out)
        try:
            # Each of several gets a process, so that its imports and memory don't reach the next.
            results[name] = isolated(run) if len(options.names) > 1 else run()
        except TrialError:
            faults.append(f"{name} failed")
            continue
        print(results[name].markdown(), flush=True)
        if not options.small and not all(target.met for target in results[name].targets):
            faults.append(f"{name} missed a target")
    _save(results, options.out)
    sys.exit("\n".join(faults) or None)


main()
