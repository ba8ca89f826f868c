"""Real prose that doesn't repeat, in files laid out as FineWeb's are."""

import gzip
import importlib
import json
import random
from pathlib import Path

from benchmarks import ROOT
from benchmarks.harness.sizes import scaled

SOURCE = ROOT / "build" / "prose.jsonl"
PARQUET, LINES = SUFFIXES = "parquet", "jsonl.gz"
PARTS = 8
_GROUP_ROWS = 1000


def documents() -> list[str]:
    if not SOURCE.exists():
        raise FileNotFoundError(f"{SOURCE} is missing. Run `make build/prose.jsonl`.")
    with SOURCE.open("rb") as file:
        lines = file.readlines()
    return list(map(json.loads, lines[: scaled(len(lines))]))


def write(folder: Path, texts: list[str], suffix: str, times: int = 1) -> Path:
    """Divides the texts among files in a new folder. Each file has its rows so many `times`."""
    folder.mkdir(parents=True)
    chance = random.Random(0)
    for part in range(PARTS):
        rows = [
            {"text": texts[i], "id": f"doc-{i}", "url": f"https://example.com/pages/{i}"}
            for i in range(part * len(texts) // PARTS, (part + 1) * len(texts) // PARTS)
        ]
        path = folder / f"part-{part}.{suffix}"
        if suffix == LINES:
            lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            path.write_bytes(gzip.compress(lines.encode(), 6) * times)
            continue
        # Only a table lets a reader pass over a column, so only a table gets a bulky one.
        for row in rows:
            row["bulk"] = chance.randbytes(len(row["text"]) // 4).hex()
        table = importlib.import_module("pyarrow").Table.from_pylist(rows)
        with importlib.import_module("pyarrow.parquet").ParquetWriter(path, table.schema) as file:
            for _ in range(times):
                file.write_table(table, _GROUP_ROWS)
    return folder
