"""Order version 2 in plain, slow Python: its oracle. It lists every row, and has no closed form."""

import bisect
import functools
import itertools
from collections import Counter
from fractions import Fraction
from typing import NamedTuple

from support.model import below, derive, permutation, rotated, shuffled, size


class Sizes(NamedTuple):
    """The constants of the order. Tests shrink them, to get many blocks from little data."""

    block_tokens: int = 2**19
    fewest_rows: int = 16
    small_rows: int = 64

    def full_rows(self, seq_len):
        return max(self.fewest_rows, self.block_tokens // seq_len)


class Grid(NamedTuple):
    seq_len: int
    lanes: int
    block_rows: int


def lane_shares(weights, lanes, scale=2**48):
    """How many lanes each source may have."""
    total, count = sum(weights.values()), sum(map(bool, weights.values()))
    shares = {}
    for name, weight in weights.items():
        share = 1
        while share < Fraction(round(weight * scale / total), scale) * lanes:
            share *= 2
        shares[name] = min(lanes, max(share, min(64, lanes // count)))
    return shares


def grid_of(num_tokens, seq_len, share, sizes):
    rows, full = -(-num_tokens // seq_len), sizes.full_rows(seq_len)
    small = min(sizes.small_rows, full)
    most, lanes = min(share, max(rows // (8 * small), min(128, rows // small))), 1
    while 2 * lanes <= most:
        lanes *= 2
    if rows <= 2 * lanes * small:
        return Grid(seq_len, lanes, -(-rows // lanes))
    return Grid(seq_len, lanes, min(max(rows // (8 * lanes), small), full))


def stretches_of(num_tokens, grid):
    """Each stretch as its list of blocks, of which the last is the tail. A block is two edges."""
    seq_len, lanes, block_rows = grid
    rows = -(-num_tokens // seq_len)
    full_blocks = (rows - 1) // (lanes * block_rows)
    for s in range(lanes):
        first, stop = s * rows // lanes, (s + 1) * rows // lanes
        edges = [first + i * block_rows for i in range(full_blocks + 1)] + [stop]
        yield list(itertools.pairwise(min(edge * seq_len, num_tokens) for edge in edges))


def has_all(counts, lengths):
    return all(counts[length] >= lengths.count(length) for length in lengths)


def closing_lengths(counts, room):
    """Of the one, two or three pieces that fill `room`; `counts` counts them by length."""
    longest_first = sorted(counts, reverse=True)

    def twos(room):
        return ([room - half, half] for half in longest_first if 2 * half <= room)

    threes = ([first, *rest] for first in longest_first for rest in twos(room - first))
    choices = itertools.chain([[room]], twos(room), threes)
    return next((lengths for lengths in choices if has_all(counts, lengths)), None)


def pack_dense(pieces, seq_len):
    pool, rows = list(pieces), []

    def take(length):
        pool.remove(piece := next(piece for piece in pool if piece[1] - piece[0] == length))
        return piece

    while pool:
        rows.append(row := [])
        while pool and (room := seq_len - size(*row)):
            counts = Counter(stop - start for start, stop in pool)
            if row and (lengths := closing_lengths(counts, room)):
                row += map(take, lengths)
            elif max(counts) <= room:
                row.append(take(max(counts)))
            else:
                pairs = ([room + seq_len - other, other] for other in sorted(counts, reverse=True))
                start, stop = take(next((p[0] for p in pairs if has_all(counts, p)), max(counts)))
                row.append((start, start + room))
                pool.insert(0, (start + room, stop))
    return rows


def block_rows(data, block, seq_len, packing):
    """Each row as its list of pieces. Only the last can be short."""
    start, stop = block
    edges = [start, stop]
    if packing == "dense":
        inside = slice(bisect.bisect_right(data.edges, start), bisect.bisect_left(data.edges, stop))
        edges[1:1] = data.edges[inside]
    pieces = [
        (at, min(at + seq_len, end))
        for begin, end in itertools.pairwise(edges if start < stop else [])
        for at in range(begin, end, seq_len)
    ]
    return pack_dense(pieces, seq_len) if packing == "dense" else [[piece] for piece in pieces]


class Source:
    """One source's rows, epoch after epoch. Change `seq_len` by `lengthen`, and `share` freely."""

    def __init__(
        self,
        data,
        *,
        seq_len,
        packing,
        shuffle,
        seed,
        name,
        share,
        sizes,
        epoch=0,
        random_offset=False,
    ):
        self.random_offset = random_offset
        self.data, self.seq_len, self.packing, self.shuffle = data, seq_len, packing, shuffle
        self.key = functools.partial(derive, 0, seed, name)
        self.share, self.sizes, self.epoch = share, sizes, epoch
        self.rounds = None  # Those that are not open yet. None until the epoch begins.
        self.open = []  # The rows left of the open round.

    def epoch_rounds(self):
        """Each round as its number, and its blocks by stretch."""
        count = len(self.data.tokens)
        grid = Grid(self.seq_len, 1, self.sizes.full_rows(self.seq_len))
        if self.shuffle:
            grid = grid_of(count, self.seq_len, self.share, self.sizes)
        self.grid, stretches = grid, list(stretches_of(count, grid))
        for s, blocks in enumerate(stretches if self.shuffle else []):
            order = permutation(len(blocks) - 1, self.key("blocks", self.epoch, s))
            blocks[:-1] = [blocks[i] for i in order]
        return list(enumerate(zip(*stretches, strict=True)))

    def round_rows(self, number, blocks):
        lanes = []
        for s in shuffled(range(len(blocks)), self.key("lanes", self.epoch, number)):
            rows = block_rows(self.data, blocks[s], self.seq_len, self.packing)
            if self.random_offset:
                count = len(self.data.tokens)
                offset = below(self.key("offset"), self.epoch, min(self.grid.seq_len, count))
                rows = [rotated(row, offset, count) for row in rows]
            if rows:
                key = (
                    self.key("passes", self.epoch, number, s) if self.shuffle else derive(0, number)
                )
                last_pass = below(key, 0, len(rows)) if self.shuffle else len(rows) - 1
                mixed = [rows[i] for i in permutation(len(rows) - 1, derive(key, 0))]
                lanes.append([*mixed[:last_pass], rows[-1], *mixed[last_pass:]])
        lanes.sort(key=len, reverse=True)
        return [row for rows in itertools.zip_longest(*lanes) for row in rows if row]

    def next_in_epoch(self):
        """The next row, or None at the end of the epoch."""
        if self.rounds is None:
            self.rounds = self.epoch_rounds()
        if not self.open and self.rounds:
            self.open = self.round_rows(*self.rounds.pop(0))[::-1]
        return self.open.pop() if self.open else None

    def rest_of_epoch(self):
        return list(iter(self.next_in_epoch, None))

    def __next__(self):
        if (row := self.next_in_epoch()) is None:
            self.epoch, self.rounds = self.epoch + 1, None
            row = self.next_in_epoch()
        return row

    def lengthen(self, seq_len):
        """Goes on at another length, which may be shorter. Returns the tokens passed over."""
        if seq_len == self.seq_len:
            return 0
        passed, self.open, self.seq_len = sum(size(*row) for row in self.open), [], seq_len
        return passed
