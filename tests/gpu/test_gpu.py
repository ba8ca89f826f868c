"""These run on a GPU if there is one, and otherwise with the CPU in its place.

They import only what `run`, the script beside them, says that a GPU machine needs.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from support import cpu_as_gpu, shards
from tokenfeed import Corpus, Loader, _core
from tokenfeed._tools import synthetic

GPUS = torch.cuda.device_count()
no_kernel = GPUS and not (shutil.which("nvcc") or importlib.util.find_spec("tokenfeed._cuda"))
EXPAND = pytest.param(
    {"device": "cuda", "cuda_expand": True},
    marks=pytest.mark.skipif(bool(no_kernel), reason="no nvcc"),
)
two_gpus = pytest.mark.skipif(GPUS == 1, reason="needs two GPUs")
OF_PAIRS = ("reference_logps", "side_logps", "pair_ids", "num_pairs")
# With document_numbers, the host would write the batches that are meant for the kernel.
FIELDS = [field for field in _core.FIELDS if field not in (*OF_PAIRS, "document_numbers")]


@pytest.fixture(autouse=True)
def _gpu():
    with cpu_as_gpu.unless_there_is_a_gpu():
        yield


def output_of(code, *arguments):
    """In a new process, which can't import what a GPU machine may lack."""
    start = """
        import sys
        sys.modules.update(dict.fromkeys(["hypothesis", "pyarrow", "rich", "typer", "xopen"]))
        from support import cpu_as_gpu
        (gpu := cpu_as_gpu.unless_there_is_a_gpu()).__enter__()
    """
    command = [sys.executable, "-c", textwrap.dedent(start + code), *map(str, arguments)]
    folders = shards.ROOT / "tests", shards.ROOT, os.environ.get("PYTHONPATH", "")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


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
    [
        {},
        {"packing": "concat", "dtype": torch.int32},
        {"packing": "dense", "isolate": False},
        {"max_segments": 9000, "pad_id": -1},
        {"packing": "single", "overflow": "split", "batch_size": 40, "trim": 8},
    ],
)
@pytest.mark.parametrize(
    "options",
    [{"device": "cuda"}, {"device": "cuda", "pin_memory": False}, {"pin_memory": True}, EXPAND],
)
def test_batches_equal_the_hosts(make, layout, options):
    batches = list(make(**layout, **options))
    first = batches[0]["input_ids"]
    assert len(batches) > 70
    assert first.get_device() == 0 if "device" in options else first.is_pinned()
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


def in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@two_gpus
@pytest.mark.parametrize("options", [{"device": "cuda"}, EXPAND])
def test_batches_stay_on_the_gpu_that_was_current_at_the_first_use(make, options):
    loader, host = make(**options), make()
    with torch.cuda.device(1):
        found = [next(loader)]
    found += in_new_thread(lambda: [next(loader), loader.batch_at(2)])
    assert {batch["input_ids"].get_device() for batch in found} == {1}
    assert_same(found, [host.batch_at(step) for step in range(3)])


@two_gpus
def test_another_thread_makes_no_context_on_gpu_0(tmp_path):
    code = """
        import sys, threading, tokenfeed, torch
        corpus = tokenfeed.Corpus(sys.argv[1])
        loader = tokenfeed.Loader(corpus, seq_len=2, batch_size=1, device="cuda")
        torch.cuda.set_device(1)
        next(loader)
        (thread := threading.Thread(target=list, args=(loader,))).start()
        thread.join()
        print(loader.epoch, torch._C._cuda_hasPrimaryContext(0))
    """
    assert output_of(code, shards.llmc(tmp_path / "a.bin", range(999))) == "1 False\n"


@pytest.mark.parametrize("options", [{"device": "cuda"}, EXPAND])
def test_a_batch_is_made_on_the_current_stream_of_the_thread_that_asks(make, options):
    loader, stream = make(**options), torch.cuda.Stream()

    def fetch():
        with torch.cuda.stream(stream):
            return next(loader)

    in_new_thread(fetch)  # Loading a kernel, and the first allocations, may wait for the GPU.
    stream.synchronize()
    torch.cuda._sleep(4 * 10**9)
    batch = in_new_thread(fetch)
    with torch.cuda.stream(stream):
        found = {k: v.cpu() if torch.is_tensor(v) else v for k, v in batch.items()}
    assert not torch.cuda.current_stream().query(), "the batch waited for the default stream"
    assert_same(found, make().batch_at(1))


@pytest.mark.parametrize("options", [{"device": "cuda"}, EXPAND])
def test_record_stream_on_one_field_keeps_a_batch_for_another_stream(make, options):
    loader, side = make(**options), torch.cuda.Stream()
    batch = next(loader)
    side.wait_stream(torch.cuda.current_stream())
    batch["input_ids"].record_stream(side)
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)
        late = batch["labels"].clone()
    del batch
    for _ in range(20):
        next(loader)
    side.synchronize()
    assert_same(late, next(make())["labels"])


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}, EXPAND])
def test_a_batch_can_be_saved_as_the_guide_says(make, options, tmp_path):
    batch = next(make(**options))
    torch.save(
        {k: v.clone() if torch.is_tensor(v) else v for k, v in batch.items()}, tmp_path / "a"
    )
    assert_same(torch.load(tmp_path / "a"), next(make()))


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}, EXPAND])
def test_making_a_loader_does_not_start_cuda(make, options, monkeypatch):
    """Even asking whether CUDA is available starts its driver, which breaks a later fork."""
    with monkeypatch.context() as patches:
        for name in ("is_available", "current_device", "_lazy_init"):
            patches.setattr(torch.cuda, name, lambda: pytest.fail("CUDA was started"))
        loader = make(**options)
        assert (len(loader), loader.state_dict()["step"]) == (len(make()), 0)
    assert_same(next(loader), next(make()))


def test_the_benchmark_runs(tmp_path):
    code = """
        import runpy
        runpy.run_path(sys.argv.pop(1) + "/tests/gpu/test_gpu.py")  # Only to try its imports.
        runpy.run_module("benchmarks", run_name="__main__")
    """
    output_of(code, shards.ROOT, "gpu", "--small", "--out", tmp_path)
    figures = json.loads((tmp_path / "results.json").read_text())["gpu"]["figures"]
    assert len(figures) == 5 - bool(no_kernel)
