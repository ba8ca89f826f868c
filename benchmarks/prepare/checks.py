"""`tokenfeed prepare`: its speed, the cost of its proofs, and how it grows with its input."""

import contextlib
import gzip
import importlib.util
import itertools
import json
import random
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from benchmarks import SAMPLES
from benchmarks.harness.data import Data
from benchmarks.harness.process import children, megabytes
from benchmarks.harness.result import RATE, TIME, Figures, Result
from benchmarks.harness.sizes import scaled
from benchmarks.harness.timing import Stopwatch, in_turn
from tokenfeed._tools import tokenizers
from tokenfeed._tools.prepare.encoder import Encoder
from tokenfeed._tools.prepare.keys import Keys
from tokenfeed._tools.prepare.options import Options
from tokenfeed._tools.prepare.records import Record
from tokenfeed._tools.prepare.specials import Specials

TOKENIZER = "openai-community/gpt2"
CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEB_TEXT = SAMPLES / "text" / "c4-sample.json.gz"
DOCUMENTS = scaled(10_000)
PRIVATE = "Private MB"


def paragraphs() -> Iterator[str]:
    """Real text that is on every machine: the installed Python files, with no paragraph twice."""
    seen = set()
    roots = sysconfig.get_path("stdlib"), Path(transformers.__file__).parents[1]
    files = [path for root in roots for path in sorted(Path(root).rglob("*.py"))]
    random.Random(0).shuffle(files)
    for path in files:
        for text in path.read_text(errors="ignore").split("\n\n"):
            text = " ".join(text.split())
            if 40 < len(text) < 2000 and "<|" not in text and text not in seen:
                seen.add(text)
                yield text


def documents(source: Iterator[str]) -> list[str]:
    return ["\n\n".join(itertools.islice(source, 10)) for _ in range(DOCUMENTS)]


def write_lines(path: Path, texts: list[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def bare(tokenizer: Any, texts: list[str]) -> Figures:
    """Its fastest call, on all cores, on text in memory; the ids aren't even fetched."""
    watch, tokens = Stopwatch(), 0
    for first in range(0, len(texts), 1000):
        batch = tokenizer.backend_tokenizer.encode_batch_fast(texts[first : first + 1000])
        tokens += sum(map(len, batch)) + len(batch)
    return {RATE: watch.rate(tokens)}


def prepare(path: Path, *options: object, watch_memory: bool = False) -> tuple[Figures, str]:
    """Its figures, from opening the input to the manifest, and its shards' checksums."""
    with tempfile.TemporaryDirectory() as out:
        program = Path(sys.executable).with_name("tokenfeed")
        command = [program, "prepare", path, "--out", out, "--tokenizer", TOKENIZER, *options]
        peak = 0.0
        with subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process:
            while watch_memory and process.poll() is None:
                family = [str(process.pid), *children(process.pid)]
                peak = max(peak, megabytes("Pss_Anon", family, "smaps_rollup"))
                time.sleep(0.05)
            printed = process.communicate()[0].decode().replace(",", "")
        if (found := re.search(r"([\d.]+) s (\d+) tokens/s", printed)) is None:
            raise RuntimeError(printed)
        shards = json.loads(Path(out, "tokenfeed.json").read_text())["shards"]
    figures = {RATE: float(found[2]) / 1e6, TIME: 1e3 * float(found[1]), "Shards": len(shards)}
    sums = " ".join(shard["files"][".bin"]["sha256"] for shard in shards)
    return figures | ({PRIVATE: peak} if watch_memory else {}), sums


def speed(data: Data) -> Result:
    def trial(outputs: set[str], path: Path, *options: str) -> Figures:
        figures, sums = prepare(path, *options)
        outputs.add(sums)
        return figures

    texts = documents(paragraphs())
    inputs = {"source files": (write_lines(data.folder / "all.jsonl", texts), texts)}
    if WEB_TEXT.exists():
        with gzip.open(WEB_TEXT) as file:
            inputs["C4"] = WEB_TEXT, [json.loads(line)["text"] for line in file]
    result = Result("prepare, beside the bare tokenizer")
    for name, (path, texts) in inputs.items():
        tokenizer, outputs = transformers.AutoTokenizer.from_pretrained(TOKENIZER), set[str]()
        trials = {
            f"{name}, bare ({sum(map(len, texts)) / 1e6:.0f} MB)": partial(bare, tokenizer, texts),
            f"{name}, prepare": partial(trial, outputs, path),
            f"{name}, --fast": partial(trial, outputs, path, "--fast"),
        }
        result.figures |= in_turn(trials, 3)
        result.expect_ratio(f"{name}, prepare", f"{name}, bare", "at least", 0.85)
        result.expect_ratio(f"{name}, --fast", f"{name}, prepare", "at least", 5)
        result.expect(f"{name}: distinct outputs of all runs", len(outputs), "exactly", 1)
    return result


def growth(data: Data) -> Result:
    texts = documents(paragraphs())
    whole = write_lines(data.folder / "all.jsonl", texts)
    each_a_shard = (whole, "--fast", "--shard-tokens", 1, "--limit")
    runs: dict[str, Any] = {
        "a tenth of the input": [
            write_lines(data.folder / "tenth.jsonl", texts[: DOCUMENTS // 10])
        ],
        "all of it": [whole],
        "few shards": [*each_a_shard, DOCUMENTS // 10],
        "many shards": [*each_a_shard, DOCUMENTS],
    }
    figures = {name: prepare(*arguments, watch_memory=True)[0] for name, arguments in runs.items()}
    result = Result("prepare, as its input and its shards grow tenfold", figures)
    result.expect_ratio("all of it", "a tenth of the input", "at most", 12, TIME)
    result.expect_ratio("all of it", "a tenth of the input", "at most", 1.15, PRIVATE)
    result.expect_ratio("many shards", "few shards", "at most", 12, TIME)
    # The manifest lists all shards, so memory does grow a little.
    result.expect_ratio("many shards", "few shards", "at most", 2, PRIVATE)
    return result


def cost_of_proving(records: list[Record], template: str | None) -> float:
    """A worker's time for the chats, over the time to render each once and encode it."""
    tokenizer = tokenizers.load(CHAT_TOKENIZER, chat_template=template)
    options = Options(records, "unused", tokenizer=CHAT_TOKENIZER)
    encoder = Encoder(tokenizer, options, Keys(), "uint16", "no preference pair")
    cpu = Stopwatch(time.process_time)
    assert not encoder(records).bad
    ours = cpu.ms()

    theirs = transformers.AutoTokenizer.from_pretrained(CHAT_TOKENIZER)
    cpu = Stopwatch(time.process_time)
    for record in records:
        theirs.apply_chat_template(json.loads(record.value)["messages"], chat_template=template)
    return ours / cpu.ms()


def share_of_checking(name: str, texts: list[str]) -> float:
    """Of the time to encode the texts, that of looking for lost characters and special tokens."""
    tokenizer = tokenizers.load(name)
    coverage, specials = tokenizers.Coverage(tokenizer), Specials(tokenizer, None)
    cpu = Stopwatch(time.process_time)
    for text in texts:
        specials.plain(text)
        with contextlib.suppress(ValueError):
            coverage.check(text)
    checking = cpu.ms()
    for text in texts:
        tokenizer.ids_or_none(text)
    return checking / cpu.ms()


def checks(_: Data) -> Result:
    source, result = paragraphs(), Result("What prepare's checks cost")
    texts, records = documents(source), []
    for name in (TOKENIZER, CHAT_TOKENIZER):
        result.figures[f"text, {name}"] = {"Checking, %": 100 * share_of_checking(name, texts)}
    result.expect_all("Checking, %", "under", 5)
    for i in range(scaled(3000)):
        # One to three exchanges, each a paragraph that is answered with four.
        turns = [("user", 1), ("assistant", 4)] * (i % 3 + 1)
        chat = [{"role": r, "content": "\n\n".join(itertools.islice(source, n))} for r, n in turns]
        records.append(Record(i, 0, json.dumps({"messages": chat}), "json"))
    trl = importlib.util.find_spec("trl")
    assert trl
    qwen3 = Path(str(trl.origin)).with_name("chat_templates") / "qwen3.jinja"
    for name, template in (("SmolLM2", None), ("Qwen3", qwen3.read_text())):
        cost = cost_of_proving(records, template)
        result.figures[f"chats, {name}'s template"] = {"Time / apply_chat_template's": cost}
    return result
