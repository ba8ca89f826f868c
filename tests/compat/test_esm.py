import itertools
import math
import random
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import shards
from support.originals import inside, load_esm
from support.shards import SHARED, needs_samples
from tokenfeed import ConfigError, ShardError
from tokenfeed.compat.esm import DistributedDataLoader, DistributedPaddedDataLoader

CLS, PAD, EOS = 0, 1, 2


def doc(length, residue=7):
    return [CLS, *[residue] * (length - 2), EOS]


def write(folder, *files):
    for i, tokens in enumerate(files):
        shards.llmc(Path(folder, f"train_{i}.bin"), tokens, "uint8")
    return f"{folder}/train_*.bin"


def padded(pattern, size=8, rank=0, world_size=1, epochs=1, **options):
    return DistributedPaddedDataLoader(
        pattern, size, rank, world_size, CLS, EOS, PAD, epochs, **options
    )


def batches(loader, count):
    return [loader.next_batch().tolist() for _ in range(count)]


def all_rows(loader):
    return [row.tolist() for row in loader]


def row(*documents, length=8):
    tokens = [token for document in documents for token in document]
    return tokens + [PAD] * (length - len(tokens))


def test_rows_are_flat_int32_on_the_default_device(tmp_path):
    pattern = write(tmp_path, doc(5))
    for loader in (padded(pattern), DistributedDataLoader(pattern, 8, 0, 1)):
        first, second = loader.next_batch(), loader.next_batch()
        assert (first.shape, first.dtype, second.dtype) == ((8,), torch.int32, torch.int32)
        assert first.is_cuda == second.is_cuda == torch.cuda.is_available()


def test_the_plain_loader_runs_on_across_shards_and_round_again(tmp_path):
    pattern = write(tmp_path, range(8), [], [8, 9, 10])
    loaders = [DistributedDataLoader(pattern, 4, rank, 2) for rank in range(2)]
    assert batches(loaders[0], 4) == [[0, 1], [4, 5], [8, 9], [1, 2]]
    assert all_rows(itertools.islice(loaders[1], 4)) == [[2, 3], [6, 7], [10, 0], [3, 4]]
    loaders[0].reset()
    assert batches(loaders[0], 1) == [[0, 1]]


def test_exact_mode_skips_a_last_batch_that_fits(tmp_path):
    loader = DistributedDataLoader(write(tmp_path, range(8)), 4, 0, 1, exact=True)
    assert batches(loader, 2) == [[0, 1, 2, 3]] * 2


@pytest.mark.parametrize(
    ("files", "repaired", "exact"),
    [
        ([doc(5) * 3], [row(doc(5))] * 3, [row(doc(5))] * 2),
        ([doc(4) * 4], [row(doc(4))] * 4, [row(doc(4))] * 3),
        ([doc(8) * 2], [doc(8)] * 2, [row(), doc(8), row()]),
        ([doc(5)], [row(doc(5))], [doc(5)]),
        ([[], doc(5)], [row(doc(5))], []),
        ([doc(3), doc(4)], [row(doc(3), doc(4))], [doc(3), doc(4)]),
    ],
    ids=["shard ends", "exact fits", "rows of padding", "short row", "empty shard", "running on"],
)
def test_defects_are_repaired_unless_exact(tmp_path, files, repaired, exact):
    pattern = write(tmp_path, *files)
    assert all_rows(padded(pattern)) == repaired
    assert all_rows(padded(pattern, exact=True)) == exact


def test_a_long_document_is_split_evenly(tmp_path):
    rows = all_rows(padded(write(tmp_path, doc(2050)), 1024))
    assert [1024 - tokens.count(PAD) for tokens in rows] == [684, 684, 682]


def test_ranks_stay_in_step_until_the_last_global_batch(tmp_path):
    pattern = write(tmp_path, doc(5, 11), doc(5, 12) + doc(5, 13))
    assert batches(padded(pattern, 16, 0, 2), 4) == [row(doc(5, 11)), row(doc(5, 13)), [], []]
    assert batches(padded(pattern, 16, 1, 2), 4) == [row(doc(5, 12)), [], [], []]


def test_shards_without_eos_and_unfinished_documents_are_served(tmp_path):
    pattern = write(tmp_path, [0, 7], [8, 2, 0, 9])
    assert all_rows(padded(pattern)) == [row([0, 7, 8, 2, 0, 9])]
    with pytest.raises(ShardError, match=r"train_0\.bin: it holds no EOS"):
        all_rows(padded(pattern, exact=True))


def test_an_eos_that_never_occurs_gives_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="eos_id=2 does not occur") as caught:
        assert all_rows(padded(write(tmp_path, [0, 7, 8]))) == [row([0, 7, 8])]
    assert caught[0].filename == __file__


def test_reset_forgets_a_fragment_unless_exact(tmp_path):
    pattern = write(tmp_path, [*doc(3), 0, 7], [8, 2])
    for exact, first in [(False, row(doc(3), [0, 7, 8, 2])), (True, [0, 7, *doc(3)])]:
        loader = padded(pattern, exact=exact)
        loader.reset()
        assert batches(loader, 1) == [first]


def test_file_order_and_pythons_generator(tmp_path):
    pattern = write(tmp_path, *(doc(7, 10 + i) for i in range(3)))
    before = random.getstate()
    repaired, exact = padded(pattern), padded(pattern, exact=True)
    assert [[r[1] - 10 for r in all_rows(repaired)] for _ in range(3)] == [[0, 1, 2]] * 3
    assert [[r[1] - 10 for r in all_rows(exact)] for _ in range(3)] == [
        [0, 1, 2],
        [1, 2, 0],
        [2, 0, 1],
    ]
    assert random.getstate() == before


def test_endless_epochs(tmp_path):
    assert batches(padded(write(tmp_path, doc(5)), epochs=math.inf), 99) == [row(doc(5))] * 99


def test_wide_shards_are_read_as_what_they_are(tmp_path):
    path = shards.llmc(tmp_path / "wide.bin", [300, 301, 302, 303])
    assert batches(DistributedDataLoader(path, 4, 0, 1), 1) == [[300, 301, 302, 303]]
    with pytest.raises(ShardError, match="misreads"):
        DistributedDataLoader(path, 4, 0, 1, exact=True)


def test_patterns_are_sorted_as_text(tmp_path):
    write(tmp_path, *([i] for i in range(11)))
    with inside(tmp_path):
        assert batches(DistributedDataLoader("train_*", 4, 0, 1), 1) == [[0, 1, 10, 2]]


def test_bad_input(tmp_path):
    with pytest.raises(ShardError, match="no file matches"):
        padded(f"{tmp_path}/*.bin")
    with pytest.raises(ShardError, match="no tokens"):
        padded(write(tmp_path, []))
    with pytest.raises(ShardError, match="magic"):
        padded(shards.llmc(tmp_path / "bad.bin", doc(3), "uint8", magic=1))
    pattern = write(tmp_path, doc(3))
    for arguments, name in [
        ((9, 0, 2), "multiple of num_processes"),
        ((8, 2, 2), "process_rank"),
        ((0,), "seq_len"),
    ]:
        with pytest.raises(ConfigError, match=name):
            padded(pattern, *arguments)


def model_rows(files, length, epochs):
    rows, order = [[]], list(range(len(files)))
    for epoch in range(1, epochs + 1):
        tokens = [token for i in order for token in files[i]]
        if files[order[-1]]:
            random.Random(epoch * len(files)).shuffle(order)
        ends = sorted({0, len(tokens), *(i + 1 for i, id in enumerate(tokens) if id == EOS)})
        for document in (tokens[start:stop] for start, stop in itertools.pairwise(ends)):
            if len(document) > length:
                parts = torch.tensor(document).chunk(len(document) // length + 1)
                rows += [*(part.tolist() for part in parts), []]
            elif len(rows[-1]) + len(document) >= length:
                rows.append(document)
            else:
                rows[-1] += document
    return [row(tokens, length=length) for tokens in rows if tokens]


ids = st.sampled_from([EOS, *range(4, 9)])
file_lists = st.lists(st.lists(ids, max_size=50), min_size=1, max_size=6).filter(any)


@pytest.mark.filterwarnings("ignore:.*does not occur")
@given(file_lists, st.integers(1, 12), st.integers(1, 3), st.integers(1, 4))
def test_the_padded_loader_is_the_models(files, length, world_size, epochs):
    expected = model_rows(files, length, epochs)
    with tempfile.TemporaryDirectory() as folder:
        pattern = write(folder, *files)
        for rank in range(world_size):
            loader = padded(pattern, length * world_size, rank, world_size, epochs)
            assert all_rows(loader) == expected[rank::world_size]


@needs_samples
@pytest.mark.filterwarnings("ignore:.*does not occur")
@given(file_lists, st.integers(1, 12), st.integers(1, 3), st.integers(0, 3), st.data())
def test_exact_mode_is_the_original(files, length, world_size, epochs, data):
    original = load_esm()
    original.print = lambda *_: None
    if data.draw(st.booleans()):
        files = [[*tokens, EOS] if tokens else [] for tokens in files]
    shape = (
        "train_*.bin",
        length * world_size,
        data.draw(st.integers(0, world_size - 1)),
        world_size,
    )
    between_resets = data.draw(st.lists(st.integers(0, 30), min_size=1, max_size=4))

    def play(loader):
        for count in between_resets:
            yield from (loader.next_batch().tolist() for _ in range(count))
            yield loader.reset()

    with tempfile.TemporaryDirectory() as folder, inside(folder):
        write(folder, *files)
        for ours, arguments in [
            (DistributedDataLoader, shape),
            (DistributedPaddedDataLoader, (*shape, CLS, EOS, PAD, epochs)),
        ]:
            theirs, expected, state, crashed = None, [], random.getstate(), False
            try:
                expected.extend(play(theirs := getattr(original, ours.__name__)(*arguments)))
            except UnboundLocalError:  # Where a shard has no EOS.
                crashed = True
            random.setstate(state)
            played = play(loader := ours(*arguments, exact=True))
            assert list(itertools.islice(played, len(expected))) == expected
            if crashed:
                if theirs is not None:
                    next(played)  # The original opens each shard one call sooner than ours.
                with pytest.raises(ShardError, match="stops the original loader too"):
                    loader.next_batch()


@needs_samples
def test_the_real_proteins_are_all_served_unless_exact():
    arguments = ("ecoli_train_*.bin", 65536, 0, 1, CLS, EOS, PAD)
    with inside(SHARED / "data" / "shards"):
        repaired = all_rows(DistributedPaddedDataLoader(*arguments))
        exact = all_rows(DistributedPaddedDataLoader(*arguments, exact=True))
        original = load_esm().DistributedPaddedDataLoader(*arguments)
        assert batches(original, len(exact) + 1) == [*exact, []]
        stored = b"".join(path.read_bytes()[1024:] for path in sorted(Path().glob(arguments[0])))
    assert bytes(id for tokens in repaired for id in tokens if id != PAD) == stored
    assert len(stored) - sum(65536 - tokens.count(PAD) for tokens in exact) == 120_950
    assert repaired[:11] == exact[:11]
