"""`tokenfeed prepare`: its speed, the cost of its proofs, and how it grows with its input."""

import contextlib
import gzip
import importlib.util
import inspect
import itertools
import json
import random
import re
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import transformers

import tokenfeed
from memory_use import family, megabytes
from report import Report
from tokenfeed._tools import tokenizers
from tokenfeed._tools.prepare.encoder import Encoder
from tokenfeed._tools.prepare.keys import Keys
from tokenfeed._tools.prepare.options import Options
from tokenfeed._tools.prepare.records import Record
from tokenfeed._tools.prepare.specials import Specials

TOKENIZER = "openai-community/gpt2"
CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEB_TEXT = Path(__file__).parents[2] / "shared" / "data" / "text" / "c4-sample.json.gz"
DOCUMENTS = 10_000
ROUNDS = 3


class Run(NamedTuple):
    seconds: float  # From opening the input to the manifest.
    rate: float
    megabytes: float
    shards: list[str]  # Their checksums.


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


def bare_rate(tokenizer: Any, texts: list[str]) -> float:
    """Its fastest call, on all cores, on text in memory; the ids aren't even fetched."""
    started, tokens = time.perf_counter(), 0
    for first in range(0, len(texts), 1000):
        batch = tokenizer.backend_tokenizer.encode_batch_fast(texts[first : first + 1000])
        tokens += sum(map(len, batch)) + len(batch)
    return tokens / (time.perf_counter() - started)


def prepare(path: Path, *options: object, watch_memory: bool = False) -> Run:
    with tempfile.TemporaryDirectory() as out:
        program = Path(sys.executable).with_name("tokenfeed")
        command = [program, "prepare", path, "--out", out, "--tokenizer", TOKENIZER, *options]
        peak = 0.0
        with subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process:
            while watch_memory and process.poll() is None:
                peak = max(peak, megabytes(family(process.pid), "Pss_Anon"))
                time.sleep(0.05)
            printed = process.communicate()[0].decode().replace(",", "")
        if (found := re.search(r"([\d.]+) s (\d+) tokens/s", printed)) is None:
            sys.exit(printed)
        shards = json.loads(Path(out, "tokenfeed.json").read_text())["shards"]
    sums = [shard["files"][".bin"]["sha256"] for shard in shards]
    return Run(float(found[1]), float(found[2]), peak, sums)


def compare_engines(report: Report, label: str, path: Path, texts: list[str]) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    rounds = [
        (bare_rate(tokenizer, texts), prepare(path), prepare(path, "--fast")) for _ in range(ROUNDS)
    ]
    rates = ((bare, usual.rate, fast.rate) for bare, usual, fast in rounds)
    bare, usual, fast = (statistics.median(each) / 1e6 for each in zip(*rates, strict=True))
    is_same = all(usual.shards == fast.shards for _, usual, fast in rounds)
    report.note(f"{label}, {sum(map(len, texts)) / 1e6:.0f} MB: bare, prepare, --fast", "")
    report.note("  M tokens/s", f"{bare:.2f}, {usual:.2f}, {fast:.2f}")
    report.check("  prepare / bare", f"{usual / bare:.2f}", "at least 0.85", usual >= 0.85 * bare)
    report.check("  --fast / prepare", f"{fast / usual:.1f}", "at least 5", fast >= 5 * usual)
    report.check("  their tokens", "same" if is_same else "different", "same", is_same)


def measure_growth(report: Report, small: Path, large: Path) -> None:
    def check(label: str, runs: list[Run], memory_limit: float) -> None:
        report.note(label, " and ".join(f"{run.seconds:.1f} s" for run in runs))
        report.note("  private memory", " and ".join(f"{run.megabytes:.0f} MB" for run in runs))
        slower, larger = runs[1].seconds / runs[0].seconds, runs[1].megabytes / runs[0].megabytes
        report.check("  growth of the time", f"{slower:.1f}", "at most 12", slower <= 12)
        target = f"at most {memory_limit}"
        report.check("  growth of the memory", f"{larger:.2f}", target, larger <= memory_limit)

    runs = [prepare(path, watch_memory=True) for path in (small, large)]
    check("1 and 10 times the input", runs, 1.15)
    # Each document is a shard. The manifest lists them all, so memory does grow a little.
    options = ("--fast", "--shard-tokens", 1, "--limit")
    runs = [prepare(large, *options, count, watch_memory=True) for count in (1000, 10_000)]
    check(f"{len(runs[0].shards):,} and {len(runs[1].shards):,} shards", runs, 2)


def cost_of_proving(records: list[Record], template: str | None) -> float:
    """A worker's time for the chats, over the time to render each once and encode it."""
    tokenizer = tokenizers.load(CHAT_TOKENIZER, chat_template=template)
    defaults = {p.name: p.default for p in inspect.signature(tokenfeed.prepare).parameters.values()}
    encoder = Encoder(tokenizer, Options.among(defaults), Keys(), "uint16", "no preference pair")
    started = time.process_time()
    assert not encoder(records).bad
    ours = time.process_time() - started

    theirs = transformers.AutoTokenizer.from_pretrained(CHAT_TOKENIZER)
    started = time.process_time()
    for record in records:
        theirs.apply_chat_template(json.loads(record.value)["messages"], chat_template=template)
    return ours / (time.process_time() - started)


def share_of_checking(name: str, texts: list[str]) -> float:
    """Of the time to encode the texts, that of looking for lost characters and special tokens."""
    tokenizer = tokenizers.load(name)
    coverage, specials = tokenizers.Coverage(tokenizer), Specials(tokenizer, None)
    started = time.process_time()
    for text in texts:
        specials.plain(text)
        with contextlib.suppress(ValueError):
            coverage.check(text)
    checking = time.process_time() - started
    for text in texts:
        tokenizer.ids_or_none(text)
    return checking / (time.process_time() - started)


def measure_proofs(report: Report, source: Iterator[str]) -> None:
    records = []
    for i in range(3000):
        # One to three exchanges, each a paragraph that is answered with four.
        turns = [("user", 1), ("assistant", 4)] * (i % 3 + 1)
        chat = [{"role": r, "content": "\n\n".join(itertools.islice(source, n))} for r, n in turns]
        records.append(Record(i, 0, json.dumps({"messages": chat}), "json"))
    trl = importlib.util.find_spec("trl")
    assert trl
    qwen3 = Path(str(trl.origin)).with_name("chat_templates") / "qwen3.jinja"
    for name, template in (("SmolLM2", None), ("Qwen3", qwen3.read_text())):
        cost = cost_of_proving(records, template)
        report.note(f"chats / apply_chat_template, {name}'s template", f"{cost:.2f} of the time")


def main() -> None:
    report, source = Report(), paragraphs()
    texts = ["\n\n".join(itertools.islice(source, 10)) for _ in range(DOCUMENTS)]
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.jsonl"), Path(folder, "large.jsonl")
        lines = [json.dumps({"text": text}) + "\n" for text in texts]
        small.write_text("".join(lines[: DOCUMENTS // 10]))
        large.write_text("".join(lines))
        compare_engines(report, "source files", large, texts)
        if WEB_TEXT.exists():
            with gzip.open(WEB_TEXT) as file:
                compare_engines(report, "C4", WEB_TEXT, [json.loads(line)["text"] for line in file])
        measure_growth(report, small, large)
    for name in (TOKENIZER, CHAT_TOKENIZER):
        share = share_of_checking(name, texts)
        report.check(f"checking the text, {name}", f"{share:.1%}", "under 5%", share < 0.05)
    measure_proofs(report, source)
    report.finish()


if __name__ == "__main__":
    main()
