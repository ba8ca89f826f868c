"""cuda_expand, with the kernel's own logic run on the host."""

import functools
import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import shards
from support.cases import KERNEL_FIELDS, block_cases, cases
from support.helpers import plain, take, written
from tokenfeed import (
    Blend,
    ConfigError,
    ContextParallel,
    Corpus,
    Loader,
    MaskedLM,
    ShardError,
    _core,
)
from tokenfeed._settings import rules
from tokenfeed._torch import delivery, expand

copied = []


def on_host(layout, compact, buffer, segments):
    copied.append(len(compact))
    buffer.fill_(0xAB)
    _core.expand_on_host(layout, compact.data_ptr(), buffer.data_ptr(), segments)


def expanded(make, count, by_kernel=True, **options):
    """The batches, and their dtypes, through a device that is really the host."""
    copied.clear()
    with (
        mock.patch.object(delivery, "load_kernel", return_value=on_host),
        mock.patch.object(rules, "RULES", ()),  # One of them asks for a CUDA device.
        mock.patch.object(torch.Tensor, "to", lambda tensor, *_, **__: tensor.clone()),
    ):
        batches = take(make(device="meta", cuda_expand=True, **options), count)
    assert len(copied) == count * by_kernel
    return described(batches)


def described(batches):
    return [(plain(b), [getattr(value, "dtype", None) for value in b.values()]) for b in batches]


@pytest.mark.filterwarnings("ignore:.*more than seq_len")
@given(
    cases(blends=True, padded=False) | block_cases(blends=True),
    st.sampled_from(["uint16", "int16", "int32", "uint32"]),
    st.fixed_dictionaries(
        {
            "batch_size": st.integers(1, 4),
            "fields": st.lists(st.sampled_from([*KERNEL_FIELDS, "cu_seqlens"]), min_size=1),
            "dtype": st.sampled_from([torch.int64, torch.int32]),
            "max_segments": st.sampled_from([None, 60]),
            "pad_id": st.sampled_from([0, -7]),
            "first_position": st.sampled_from([0, 2]),
            "ignore_index": st.sampled_from([-100, -1]),
            "rank": st.integers(0, 2),
            "world_size": st.just(3),
        }
    ),
)
def test_expanded_batches_are_the_hosts(case, dtype, options):
    with tempfile.TemporaryDirectory() as folder:
        sources = {}
        for name, (_, weight) in case.sources.items():
            path = shards.raw(Path(folder, name), case.data(name).tokens, dtype)
            sources[name] = (Corpus(path, dtype=dtype, **{case.delimiter: 2}), weight)
        data = Blend(sources) if case.is_blend else sources["data"][0]
        host = case.loader(data, **options)
        count = 5 if case.is_blend else len(host)
        found = expanded(lambda **more: case.loader(data, **options, **more), count)
        assert found == described(take(host, count))


def test_little_more_than_the_tokens_cross_from_a_lent_buffer(tmp_path, lent):
    corpus = Corpus(shards.llmc(tmp_path / "a.bin", [200] * 9000, "uint8"))

    def make(**options):
        return Loader(corpus, seq_len=1000, batch_size=8, fields="transformers", **options)

    assert expanded(make, 1, pin_memory=True) == described(take(make(), 1))
    assert (copied[-1], len(lent) > 0) == (8000 + 9 * 8 + 8 * 12, True)


def test_ids_must_fit_32_bits(tmp_path):
    corpus = written(tmp_path, [1, 2**31], dtype="uint32")
    with pytest.raises(ShardError, match="without cuda_expand"):
        expanded(lambda **options: Loader(corpus, seq_len=1, batch_size=1, **options), 1)


def test_the_host_writes_what_the_kernel_cannot(tmp_path):
    narrow, wide = (written(tmp_path / name, [1, 2], dtype=name) for name in ("uint8", "int64"))
    half = ContextParallel(rank=0, size=2, layout="contiguous")
    for data, options in [
        (narrow, {"transform": MaskedLM(1, (0, 2), ()), "fields": "labels"}),
        (narrow, {"packing": "single", "pad_segments_to": 2}),
        (narrow, {"packing": "single", "overflow": "crop"}),
        (narrow, {"context_parallel": half, "rank": 0, "world_size": 1}),
        (narrow, {"packing": "single", "trim": 1}),
        (narrow, {"fields": "document_numbers"}),
        (narrow.without([0]), {}),
        (wide, {}),
        (Blend({"a": (narrow, 1), "b": (wide, 0)}), {}),  # set_weights may bring it in.
        (written(tmp_path / "a", ([1, 2], [0, 1])), {}),
        (written(tmp_path / "b", ([1, 2], [1, 3], 1)), {"packing": "single"}),
        (written(tmp_path / "c", [1, 5], bos_id=1), {"packing": "single"}),
    ]:
        make = functools.partial(Loader, data, seq_len=2, batch_size=1, **options)
        assert expanded(make, 1, by_kernel=False) == described(take(make(), 1))


def test_a_missing_kernel_says_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenfeed._cuda", None)
    with pytest.raises(ConfigError, match="no working nvcc was found"):
        expand.load_kernel()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_the_kernel_is_built_where_nvcc_is_and_without_libtorch():
    assert callable(expand.load_kernel())
    assert b"libtorch" not in Path(importlib.util.find_spec("tokenfeed._cuda").origin).read_bytes()


@pytest.mark.filterwarnings("ignore:a batch has a negative id")
def test_a_stored_id_of_minus_100_gets_the_weight_that_the_host_gives_it(tmp_path):
    corpus = Corpus(shards.raw(tmp_path / "a.bin", [5, -100, 7, 8], "int16"), dtype="int16")

    def make(**options):
        return Loader(corpus, seq_len=4, batch_size=1, fields="loss_weights", **options)

    assert expanded(make, 1) == described(take(make(), 1))
