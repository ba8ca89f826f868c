"""The loader in plain, slow Python: the oracle for order version 1 and for every field."""

import itertools
from collections import namedtuple
from dataclasses import dataclass

MASK = 2**64 - 1
IGNORE = -100
Node = namedtuple("Node", "share name key credit turns")


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def bits(key, index):
    return mix(key + (index + 1) * 0x9E3779B97F4A7C15 & MASK)


def derive(key, *parts):
    for part in parts:
        if isinstance(part, str):
            key = derive(key, len(part.encode()), *part.encode())
        else:
            key = mix(bits(key, part) + key & MASK)
    return key


def below(key, index, bound):
    return bits(key, index) * bound >> 64


def shuffled(items, key):
    items = list(items)
    for left in range(len(items), 1, -1):
        other = below(key, left, left)
        items[left - 1], items[other] = items[other], items[left - 1]
    return items


def permutation(size, key):
    if size <= 4096:
        return shuffled(range(size), key)
    width = (size - 1).bit_length()
    low_size, high_size = 2 ** (width // 2), 2 ** (width - width // 2)

    def walk(value):
        high, low = divmod(value, low_size)
        for turn in (0, 2, 4):
            high ^= bits(key, turn << 32 | low) % high_size
            low ^= bits(key, turn + 1 << 32 | high) % low_size
        value = high * low_size + low
        return value if value < size else walk(value)

    return [walk(index) for index in range(size)]


@dataclass
class Data:
    tokens: list
    edges: list  # From 0 to len(tokens).
    weights: list | None = None
    excluded: frozenset = frozenset()  # The positions of the tokens that `without` took out.

    @staticmethod
    def of(documents):
        ends = itertools.accumulate(len(document) for document in documents)
        return Data([token for document in documents for token in document], sorted({0, *ends}))

    @property
    def documents(self):
        return list(itertools.pairwise(self.edges))


def pieces_of(data, seq_len, overflow):
    """(start, stop) pairs."""
    for start, stop in data.documents:
        if stop - start <= seq_len or overflow == "split":
            yield from ((at, min(at + seq_len, stop)) for at in range(start, stop, seq_len))
        elif overflow == "truncate":
            yield start, start + seq_len


def size(*pieces):
    return sum(stop - start for start, stop in pieces)


def pack(pieces, seq_len, packing, multiple=1):
    def slots(*pieces):
        return sum(stop - start + (start - stop) % multiple for start, stop in pieces)

    rows = []
    if packing == "best_fit":
        room = {}  # By the row's number, with the row that last took a piece at the end.
        for piece in sorted(pieces, key=slots, reverse=True):
            needed = slots(piece)
            fitting = (number for number in reversed(room) if room[number] >= needed)
            if (number := min(fitting, key=room.get, default=len(rows))) == len(rows):
                rows.append([])
            rows[number].append(piece)
            room[number] = room.pop(number, seq_len) - needed
        return rows
    for piece in pieces:
        if packing == "single" or not rows or slots(*rows[-1], piece) > seq_len:
            rows.append([])
        rows[-1].append(piece)
    return rows


def rotated(row, offset, count):
    """A row of one piece, in a stream of `count` tokens that is read from `offset` on."""
    [(start, stop)] = row
    places = [(at + offset) % count for at in range(start, stop)]
    parts = [at for at in places if at >= places[0]], [at for at in places if at < places[0]]
    return [(part[0], part[-1] + 1) for part in parts if part]


def epoch_rows(
    data,
    epoch=0,
    *,
    seq_len,
    packing,
    overflow,
    shuffle,
    seed,
    name="data",
    geometry=None,
    pad_segments_to=1,
    random_offset=False,
):
    """Each row as its list of pieces."""

    def key(*parts):
        return derive(0, seed, name, *parts)

    count = len(data.tokens)
    if packing == "concat":
        rows = [[(at, min(at + seq_len, count))] for at in range(0, count, seq_len)]
        offset = below(key("offset"), epoch, min(seq_len, count)) * random_offset
        rows = [rotated(row, offset, count) for row in rows]
        return [rows[i] for i in permutation(len(rows), key("rows", epoch))] if shuffle else rows

    chunk_tokens, window_tokens = geometry or (2**15, max(2**25, 1024 * seq_len))
    num_chunks = -(-count // chunk_tokens)
    num_windows = -(-num_chunks // -(-max(window_tokens, seq_len) // chunk_tokens))

    def window_of(chunk):
        if shuffle:
            turn = below(key("deal"), chunk - chunk % num_windows, num_windows)
            return (chunk - turn) % num_windows
        return max(w for w in range(num_windows) if num_chunks * w // num_windows <= chunk)

    windows = [[] for _ in range(num_windows)]
    for piece in pieces_of(data, seq_len, overflow):
        windows[window_of(piece[0] // chunk_tokens)].append(piece)

    rows = []
    for w in permutation(num_windows, key("windows", epoch)) if shuffle else range(num_windows):
        if shuffle:
            packed = pack(shuffled(windows[w], key("pieces", w)), seq_len, packing, pad_segments_to)
            rows += shuffled(packed, key("rows", epoch, w))
        else:
            packed = pack(windows[w], seq_len, packing, pad_segments_to)
            rows += shuffled(packed, derive(0, w)) if packing == "best_fit" else packed
    return rows


def shares_of(weights, scale=2**48):
    return {name: round(w * scale / sum(weights.values())) for name, w in weights.items() if w}


def blend_turns(weights, seed, scale=2**48, first_row=0, credits=None):
    """The name of each row's source, without end. The weights are made to add up to `scale`.

    After a change of weights at `first_row`, `credits` has the rows, times 2**32, owed to each.
    """

    def merge(light, heavy, key):
        whole, credit = light.share + heavy.share, light.credit + heavy.credit
        owed = light.credit * whole - credit * light.share >> 32
        lead = min(max(owed, -whole), heavy.share)
        edges = (max(stratum * whole - lead, 0) // light.share for stratum in itertools.count())

        def turns():
            for stratum, (begin, end) in enumerate(itertools.pairwise(edges)):
                if stratum == 0:
                    yield from itertools.islice(heavy.turns, begin)
                chosen = begin + below(key, stratum, end - begin)
                yield from (
                    next((light if i == chosen else heavy).turns) for i in range(begin, end)
                )

        return Node(whole, light.name, key, credit, turns())

    root = derive(0, seed, "", "blend", *[first_row] * (first_row > 0))
    nodes = [
        Node(share, name, derive(root, name), (credits or {}).get(name, 0), itertools.repeat(name))
        for name, share in shares_of(weights, scale).items()
    ]
    while len(nodes) > 1:
        light, heavy, *nodes = sorted(nodes, key=lambda node: node[:2])
        nodes.append(merge(light, heavy, derive(light.key, bits(heavy.key, 0))))
    return nodes[0].turns


def row_fields(data, pieces, *, seq_len, isolate, concat, pad_id, multiple=1):
    """One row's per-slot fields, and its segments' lengths with and without pad_segments_to's."""
    places = [
        at if at < stop else None
        for start, stop in pieces
        for at in range(start, stop + (start - stop) % multiple)
    ]
    edges = set(data.edges)
    starts = {start for start, _ in pieces} | edges
    names = ("input_ids", "targets", "labels", "loss_weights", "position_ids", "segment_ids")
    fields = {name: [] for name in (*names, "attention_mask", "document_numbers")}

    def weight(at):
        if at is None or at == len(data.tokens) or at in data.excluded:
            return 0.0
        return data.weights[at] if data.weights else 1.0

    def is_cut(slot):
        """Whether the token in that slot, or the one before, is parted from its document here."""
        before, at = places[slot - 1 : slot + 1]
        return not isolate and at != before + 1 and (concat or not {before + 1, at} <= edges)

    segments, unpadded = [], []
    for slot in range(seq_len):
        real = slot < len(places) and places[slot] is not None
        gone, follows_gone = (
            0 <= i < len(places) and places[i] in data.excluded for i in (slot, slot - 1)
        )
        is_edge = (
            real
            and isolate
            and (places[slot] in starts or (gone != follows_gone and multiple == 1))
        )
        first = slot in (0, len(places)) or is_edge
        if first:
            segments.append(0)
            unpadded.append(0)
        target = None
        if not isolate and slot + 1 < len(places) and not is_cut(slot + 1):
            target = places[slot + 1]
        elif real and (places[slot] + 1 not in edges or (concat and not isolate)):
            target = places[slot] + 1
        target = None if gone else target
        label = places[slot] if real and not (first or follows_gone or is_cut(slot)) else None
        fields["attention_mask"].append(real and not gone)
        number = sum(edge <= places[slot] for edge in edges) - 1 if real and not gone else -1
        fields["document_numbers"].append(number)
        fields["input_ids"].append(data.tokens[places[slot]] if real and not gone else pad_id)
        fields["targets"].append(data.tokens[target] if weight(target) else IGNORE)
        fields["loss_weights"].append(weight(target))
        fields["labels"].append(data.tokens[label] if weight(label) else IGNORE)
        fields["position_ids"].append(segments[-1])
        fields["segment_ids"].append(len(segments) - 1)
        segments[-1] += 1
        unpadded[-1] += real or slot >= len(places)
    return fields, segments, unpadded


def global_batch(rows, batch_size, world_size, **layout):
    """Every rank's batch, with all fields. Each of `rows` is (source number, data, pieces)."""
    batches, left = [], list(rows)
    for rank in range(world_size):
        share = -(-len(left) // (world_size - rank))
        own, left = left[:share], left[share:]
        own += [(-1, Data([], [0]), [])] * (batch_size - share)
        filled = [row_fields(data, pieces, **layout) for _, data, pieces in own]
        lengths, unpadded = ([n for row in filled for n in row[i]] for i in (1, 2))
        batch = {name: [fields[name] for fields, *_ in filled] for name in filled[0][0]}
        numbers = (number for number, length in enumerate(lengths) for _ in range(length))
        batch["seq_idx"] = [[next(numbers) for _ in row] for row in batch["input_ids"]]
        batch["cu_seqlens_unpadded"] = [0, *itertools.accumulate(unpadded)]
        batch["source_ids"] = [source for source, _, _ in own]
        batch["cu_seqlens"] = [0, *itertools.accumulate(lengths)]
        batch["max_seqlen"] = max(lengths)
        batches.append(batch)
    for batch in batches:
        own = sum(id != IGNORE for row in batch["labels"] for id in row)
        batch["num_items_in_batch"] = max(own, 1) * (min(len(rows), world_size) / world_size)
    for name in ("targets", "labels"):
        count = sum(id != IGNORE for batch in batches for row in batch[name] for id in row)
        for batch in batches:
            batch[f"num_{name}"] = count
    return batches


def slots_of(rank, size, layout, segment_ids):
    """The slots of a row that one of `size` ranks gets under context parallelism."""
    slots = range(len(segment_ids))
    wholes = [slots]
    if layout == "zigzag_segments":
        wholes = [list(group) for _, group in itertools.groupby(slots, segment_ids.__getitem__)]
    parts, own = (
        (size, {rank}) if layout == "contiguous" else (2 * size, {rank, 2 * size - 1 - rank})
    )
    return [
        slot for whole in wholes for i, slot in enumerate(whole) if i * parts // len(whole) in own
    ]


def balanced(steps, ranks, cost):
    """An update's rows, by step, dealt again by cost. The result is by step and then by rank."""
    rows = iter(sorted((row for step in steps for row in step), key=cost, reverse=True))
    dealt, laps = [], itertools.cycle([list, reversed])
    for step in steps:
        dealt.append(shares := [[] for _ in range(ranks)])
        for first in range(0, len(step), ranks):
            for share in next(laps)(shares[: len(step) - first]):
                share.append(next(rows))
    return dealt
