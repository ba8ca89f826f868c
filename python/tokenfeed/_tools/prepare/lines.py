"""Cuts UTF-8 that has a record on each line into pieces, without decoding it."""

import codecs
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tokenfeed._tools.prepare import long_texts
from tokenfeed._tools.prepare.pieces import Piece, piece_of
from tokenfeed._tools.prepare.records import MAX_CHARACTERS, Record

_BREAK, _BRACE = b"\n{"


@dataclass
class Lines(Piece):
    content: bytes
    is_json: bool

    def records(self) -> list[Record]:
        records = []
        for number, line in enumerate(io.BytesIO(self.content), self.first + 1):
            if self.is_json and line[0] == _BRACE:
                records.append(Record(number, len(line), line, "json"))
                continue
            # Bytes that aren't UTF-8 are kept in the text, so that the error can name their record.
            # Concatenated files can have a byte order mark at the start of any line.
            text = line.decode(errors="surrogateescape").removeprefix("\ufeff").removesuffix("\n")
            if text and not text.isspace():
                records.append(Record(number, len(text), text, "json" if self.is_json else "text"))
        return records


def pieces(blocks: Iterator[bytes], *, is_json: bool) -> Iterator[Piece]:
    """`blocks` are the file's bytes, cut anywhere."""
    blocks, first = _with_plain_breaks(blocks), 0
    held: list[bytes | memoryview] = []  # The start of a line.
    block = b""

    def lines(content: bytes) -> Lines:
        count = int(np.count_nonzero(np.frombuffer(content, np.uint8) == _BREAK))
        return Lines(first, first + count, len(content), content, is_json)

    def up_to_a_break() -> Iterator[bytes]:
        nonlocal block
        while b"\n" not in block:
            yield block
            block = next(blocks, b"\n")
        last, _, block = block.partition(b"\n")
        yield last

    for block in blocks:
        if sum(map(len, held)) + len(block) > MAX_CHARACTERS:
            line = itertools.chain(map(bytes, held), up_to_a_break())
            steps = codecs.iterdecode(line, "utf-8-sig", "surrogateescape")
            read = long_texts.json_line if is_json else long_texts.text_record
            yield piece_of(first, [read(first + 1, steps)])
            for _ in line:  # What is left of a line that is too long.
                pass
            first, held = first + 1, []
        if cut := block.rfind(b"\n") + 1:
            yield (piece := lines(b"".join([*held, memoryview(block)[:cut]])))
            first, held = piece.stop, []
        held.append(block[cut:])
    yield lines(b"".join([*held, b"\n"]))


def _with_plain_breaks(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """CR and CRLF become LF."""
    follows_cr = False
    for block in blocks:
        block, follows_cr = block.removeprefix(b"\n" * follows_cr), block.endswith(b"\r")
        yield block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block
