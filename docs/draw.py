"""Draws the manual's two pictures from real batches: python docs/draw.py"""

import tempfile
from pathlib import Path

from tokenfeed import Corpus, Loader, Writer

LENGTHS = [5, 6, 3, 7, 2, 5, 6, 5]
COLOURS = ["#8ecae6", "#ffb703", "#b5e48c", "#f4a6a3", "#cdb4db", "#f9e076", "#84dcc6", "#e0b08a"]
EMPTY = "#f1f1f1"
CELL = 20


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{words}</text>'


def box(x: float, y: float, width: float, colour: str, label: str) -> str:
    shape = f'<rect x="{x}" y="{y}" width="{width - 1}" height="{CELL - 1}" fill="{colour}"/>'
    return shape + text(x + width / 2 - 0.5, y + 14, label, 'text-anchor="middle"')


def picture(width: int, height: int, parts: list[str]) -> str:
    size = f'width="{width}" height="{height}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def token(x: float, y: float, id: int) -> str:
    """All the tokens of document A have the id 1, and so on. Padding has 0."""
    return box(x, y, CELL, COLOURS[id - 1], chr(64 + id)) if id else box(x, y, CELL, EMPTY, "")


def packings(corpus: Corpus) -> str:
    parts = [text(10, 20, "Eight documents, A to H", 'font-weight="bold"')]
    ids = corpus.tokens(0, corpus.num_tokens).tolist()
    parts += [token(10 + CELL * i + 6 * (id - 1), 30, id) for i, id in enumerate(ids)]
    for column, packing in enumerate(["concat", "dense", "greedy", "best_fit", "single"]):
        left = 10 + column * 180
        parts.append(text(left, 85, packing, 'font-weight="bold"'))
        for y, batch in enumerate(Loader(corpus, seq_len=8, batch_size=1, packing=packing)):
            row = enumerate(batch["input_ids"][0].tolist())
            parts += [token(left + CELL * x, 95 + (CELL + 3) * y, id) for x, id in row]
    parts.append(text(10, 272, "Each line is a row of seq_len=8. Grey slots are padding."))
    return picture(900, 290, parts)


def ranks(corpus: Corpus) -> str:
    """Each of the corpus's tokens is a row, whose id is its number."""
    parts = []
    for left, world_size, batch_size in [(10, 2, 2), (420, 4, 1)]:
        title = f"{world_size} ranks with batch_size={batch_size}"
        parts.append(text(left, 20, title, 'font-weight="bold"'))
        parts += [text(left + 60 + 100 * step, 45, f"step {step}") for step in range(3)]
        for rank in range(world_size):
            top = 55 + rank * (CELL * batch_size + 8)
            parts.append(text(left, top + 4 + CELL * batch_size / 2, f"rank {rank}"))
            share = dict(batch_size=batch_size, rank=rank, world_size=world_size)
            for step, batch in enumerate(Loader(corpus, seq_len=1, **share)):  # type: ignore[arg-type]
                for y, [id] in enumerate(batch["input_ids"].tolist()):
                    look = (COLOURS[step], f"row {id}") if id else (EMPTY, "filler")
                    parts.append(box(left + 60 + 100 * step, top + CELL * y, 90, *look))
    parts.append(
        text(10, 190, "Each colour is a global batch. It has the same rows on both sides.")
    )
    return picture(790, 205, parts)


def written(folder: Path, documents: list[list[int]]) -> Corpus:
    with Writer(folder, dtype="uint8") as writer:
        for document in documents:
            writer.add(document)
    return Corpus(folder)


def pictures() -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        letters = written(Path(folder, "a"), [[i + 1] * n for i, n in enumerate(LENGTHS)])
        numbers = written(Path(folder, "b"), [list(range(1, 12))])
        return {"packings.svg": packings(letters), "ranks.svg": ranks(numbers)}


if __name__ == "__main__":
    for name, content in pictures().items():
        Path(__file__).with_name(name).write_text(content)
