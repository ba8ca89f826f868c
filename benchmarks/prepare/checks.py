"""What the checks and proofs of `prepare` cost."""

import contextlib
import importlib.util
import itertools
import json
import random
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path

import transformers

from benchmarks.harness.data import Data
from benchmarks.harness.result import Result
from benchmarks.harness.sizes import scaled
from benchmarks.harness.timing import Stopwatch
from benchmarks.prepare.running import TOKENIZER
from tokenfeed._tools import tokenizers
from tokenfeed._tools.prepare.encoder import Encoder
from tokenfeed._tools.prepare.keys import Keys
from tokenfeed._tools.prepare.options import Options
from tokenfeed._tools.prepare.records import Record
from tokenfeed._tools.prepare.specials import Specials

CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENTS = scaled(10_000)


def paragraphs() -> Iterator[str]:
    """Real text that is on every machine: the installed Python files, with no paragraph twice."""
    seen = set()
    roots = sysconfig.get_path("stdlib"), Path(transformers.__file__).parents[1]
    files = [path for root in roots for path in sorted(Path(root).rglob("*.py"))]
    random.Random(0).shuffle(files)
    for path in files:
        for text in path.read_text(errors="ignore").split("\n\n"):
            text = " ".join(text.split())
            has_marks = "<|" in text or "think>" in text  # Chat templates act on these.
            if 40 < len(text) < 2000 and not has_marks and text not in seen:
                seen.add(text)
                yield text


def documents(source: Iterator[str]) -> list[str]:
    return ["\n\n".join(itertools.islice(source, 10)) for _ in range(DOCUMENTS)]


def cost_of_proving(records: list[Record], template: str | None) -> float:
    """A worker's time for the chats, over the time to render each once and encode it."""
    tokenizer = tokenizers.load(CHAT_TOKENIZER, chat_template=template)
    options = Options(records, "unused", tokenizer=CHAT_TOKENIZER)
    encoder = Encoder(tokenizer, options, Keys(), "uint16", "no preference pair")
    cpu = Stopwatch(time.process_time)
    assert not (bad := encoder(records).bad), bad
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
