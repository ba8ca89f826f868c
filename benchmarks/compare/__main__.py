import argparse
import importlib
import json
import logging
import os
import sys
import tempfile
import warnings
from dataclasses import asdict
from pathlib import Path

import torch

from compare import output
from compare.data import Data
from compare.workloads import WORKLOADS, check_same_tokens

_CHARTED = ("concat", "proteins", "best_fit", "blend")
_PEERS: tuple[str, ...] = (
    "grain",
    "litdata.streaming",
    "megatron.core.datasets.gpt_dataset",
    "trl.data_utils",
)
_PEERS += ("olmo_core.data", "zephon")


def main() -> None:
    parser = argparse.ArgumentParser(description="Compares tokenfeed with other loaders.")
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", LITDATA_DISABLE_VERSION_CHECK="1")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # More only slow the peers' small copies down.
    for peer in _PEERS:  # Now, so that no first batch includes it.
        importlib.import_module(peer)

    results = {}
    # Not in /tmp, which may be memory and so never cold.
    with (
        tempfile.TemporaryDirectory(dir=options.out) as small,
        tempfile.TemporaryDirectory(dir=options.out) as large,
    ):
        check_same_tokens(Data(Path(small).resolve(), 5_000_000))
        data = Data(Path(large).resolve(), 250_000_000)
        assert data.text.is_file()  # Made here, or each child would make it.
        for name in options.workloads or WORKLOADS:
            results[name] = WORKLOADS[name](data)
            print(*output.markdown(results[name]), sep="\n", flush=True)

    content = {name: asdict(result) for name, result in results.items()}
    (options.out / "results.json").write_text(json.dumps(content, indent=1))
    lines = (line for result in results.values() for line in output.markdown(result))
    (options.out / "results.md").write_text("\n".join(lines))
    if charted := [results[name] for name in _CHARTED if name in results]:
        output.draw(charted, options.out / "speed.svg")
    sys.exit(any(ratio < least for r in results.values() for _, ratio, least in r.targets))


main()
