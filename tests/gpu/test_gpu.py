import importlib.util
import shutil

import numpy as np
import pytest
import torch

from support import shards
from tokenfeed import Corpus, Loader, _core
from tokenfeed._tools import synthetic

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
no_kernel = not (shutil.which("nvcc") or importlib.util.find_spec("tokenfeed._cuda"))
EXPAND = pytest.param(
    {"device": "cuda", "cuda_expand": True}, marks=pytest.mark.skipif(no_kernel, reason="no nvcc")
)
FIELDS = [field for field in _core.FIELDS if field != "reference_logps"]


@pytest.fixture(params=["uint8", "uint16", "uint32"])
def make(tmp_path, request):
    tokens = synthetic.documents(500_000, mean_length=150, vocab_size=250).astype(np.int64)
    corpus = Corpus(shards.llmc(tmp_path / "a.bin", tokens, request.param), eos_id=2)
    defaults = dict(seq_len=1000, batch_size=7, packing="best_fit", shuffle=True, fields=FIELDS)
    return lambda **options: Loader(corpus, **defaults | options)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(
    "layout",
    [{}, {"packing": "concat", "dtype": torch.int32}, {"max_segments": 9000, "pad_id": -1}],
)
@pytest.mark.parametrize(
    "options",
    [{"device": "cuda"}, {"device": "cuda", "pin_memory": False}, {"pin_memory": True}, EXPAND],
)
def test_batches_equal_the_hosts(make, layout, options):
    batches = list(make(**layout, **options))
    first = batches[0]["input_ids"]
    assert first.is_cuda if "device" in options else first.is_pinned()
    assert_same(batches, list(make(**layout)))


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}, EXPAND])
def test_batches_copied_behind_a_long_kernel_arrive_intact(make, options):
    expected = list(make(num_batches=50))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        loader = make(num_batches=50, prefetch=2, **options)

        def arrived():
            return [
                {
                    k: v.to("cuda", non_blocking=True) if torch.is_tensor(v) else v
                    for k, v in b.items()
                }
                for b in loader
            ]

        arrived()  # Loading a kernel, and the first allocations, may wait for the GPU.
        stream.synchronize()
        torch.cuda._sleep(4 * 10**9)
        torch.cuda.set_sync_debug_mode("error")
        try:
            found = arrived()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert not stream.query(), "next() waited for the GPU"
    stream.synchronize()
    assert_same(found, expected)
