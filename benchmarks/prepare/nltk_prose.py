"""Makes documents like web text from NLTK's corpora, for the Makefile.

    python -m benchmarks.prepare.nltk_prose CORPORA OUT.jsonl

An engine that caches words is too quick on text that repeats, so no paragraph comes twice.
"""

import html
import json
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_LINE, _BLOCK = r".+", r"(?:.*\S.*\n?)+"
# For each pattern of files, what a paragraph is.
_PARAGRAPHS = {
    "gutenberg/*.txt": _BLOCK,
    "machado/*/*.txt": _BLOCK,
    "reuters/t*/*": r".+(?:\n  \S.*)*",
    "abc/*.txt": _LINE,
    "europarl_raw/*/*": _LINE,
    "inaugural/*.txt": _LINE,
    "movie_reviews/*/*.txt": _LINE,
    "sentence_polarity/rt-*": _LINE,
    "state_union/*.txt": _LINE,
    "subjectivity/*.5000": _LINE,
    "udhr2/*.txt": _LINE,
    "webtext/*.txt": _LINE,
    "framenet_v17/lu/*.xml": r"<text>(.*?)</text>",
    "pros_cons/Integrated*": r"s>(.+)</",
    "wordnet/data.*": r" \| (.+)",
}
_MEDIAN_CHARACTERS = 2200  # With log-normal lengths, the mean is about 3,300.


def _paragraphs(corpora: Path) -> Iterator[str]:
    for files, paragraph in _PARAGRAPHS.items():
        if not (paths := sorted(corpora.glob(files))):
            raise FileNotFoundError(corpora / files)
        for path in paths:
            try:
                text = path.read_text("utf-8")
            except UnicodeDecodeError:
                text = path.read_text("latin-1")
            for found in re.findall(paragraph, text):
                yield " ".join(html.unescape(found).split())


def documents(corpora: Path) -> list[str]:
    chance, found, room = random.Random(0), list[list[str]](), 0.0
    for paragraph in filter(None, dict.fromkeys(_paragraphs(corpora))):
        if room <= 0:
            found.append([])
            room = _MEDIAN_CHARACTERS * chance.lognormvariate(0, 0.9)
        found[-1].append(paragraph)
        room -= len(paragraph)
    chance.shuffle(found)
    return list(map("\n".join, found))


if __name__ == "__main__":
    corpora, out = map(Path, sys.argv[1:])
    lines = (json.dumps(text, ensure_ascii=False) + "\n" for text in documents(corpora))
    out.write_text("".join(lines), "utf-8")
