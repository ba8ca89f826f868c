"""A batch belongs to its caller."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from support import shards
from support.cases import ALL_FIELDS
from support.helpers import firsts, plain, take, written
from tokenfeed import Loader
from tokenfeed._torch import delivery
from tokenfeed.compat import esm
from tokenfeed.compat._feeding import settings_for


@pytest.fixture
def make(corpus_of):
    corpus = corpus_of(*shards.counting_documents([3, 9, 1, 5, 4, 7] * 40))
    defaults = dict(seq_len=7, batch_size=3, packing="greedy", fields=ALL_FIELDS, prefetch=3)
    return lambda **options: Loader(corpus, **defaults | options)


def tensors(batch):
    return [value for value in batch.values() if torch.is_tensor(value)]


def test_kept_batches_are_never_written_again_and_outlive_the_loader(make):
    expected = [plain(batch) for batch in make()]
    loader = make(num_threads=3)
    kept = list(loader)
    slices = [batch["targets"][1] for batch in loader]
    for batch in loader:
        batch["input_ids"].zero_()
    del loader
    gc.collect()
    assert [plain(batch) for batch in kept] == expected
    assert [row.tolist() for row in slices] == [batch["targets"][1] for batch in expected]


def test_buffers_are_used_again_once_their_tensors_are_gone(make):
    assert len({batch["input_ids"].data_ptr() for batch in make(repeat=True, num_batches=999)}) < 9


def test_each_pinned_batch_shares_the_storage_of_a_fresh_buffer(make, lent):
    batches = list(make(pin_memory=True, num_threads=2))
    assert [plain(batch) for batch in batches] == [plain(batch) for batch in make()]
    for batch, (address, _) in zip(batches, lent[: len(batches)], strict=True):
        assert {tensor.untyped_storage().data_ptr() for tensor in tensors(batch)} == {address}
        assert all(tensor.is_contiguous() for tensor in tensors(batch))


def test_a_pinned_buffer_lives_as_long_as_any_of_its_fields(make, lent):
    with make(pin_memory=True) as loader:
        kept = take(loader, 5)[2]["labels"]
    assert [i for i, (_, storage) in enumerate(lent) if storage() is not None] == [2]
    del kept
    assert lent[2][1]() is None


def test_no_buffers_pile_up_after_the_end_signal(tmp_path, lent, monkeypatch):
    pinned = settings_for(pin_memory=True, prefetch=2)
    monkeypatch.setattr(esm, "Delivery", lambda _: delivery.Delivery(pinned))
    path = shards.llmc(tmp_path / "a.bin", [0, 5, 2], "uint8")
    loader = esm.DistributedPaddedDataLoader(path, 4, 0, 1, 0, 2, 1)
    assert [loader.next_batch().tolist() for _ in range(50)] == [[0, 5, 2, 1]] + [[]] * 49
    assert len(lent) == 3


def test_changing_one_field_does_not_upset_autograd_about_another(make, lent):
    batch = next(make(pin_memory=True))
    embedding = torch.nn.Embedding(100, 1)
    loss = embedding(batch["input_ids"]).sum()
    batch["labels"].clamp_(min=0)
    loss.backward()
    assert embedding.weight.grad.sum() == 21


def test_a_failed_allocation_loses_no_batch(make, lent, monkeypatch):
    loader = make(pin_memory=True)
    batches = take(loader, 2)
    with monkeypatch.context() as patch:
        patch.setattr(delivery, "_pinned_buffer", lambda size: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            next(loader)
    assert firsts(batches + take(loader, 2)) == firsts(take(make(), 4))


@pytest.mark.parametrize("pinned", [False, True])
def test_a_batch_crosses_to_a_device_in_one_copy(make, lent, monkeypatch, pinned):
    copies = []

    def to(tensor, device, non_blocking):
        copies.append((device.type, non_blocking))
        return tensor.clone()

    monkeypatch.setattr(torch.Tensor, "to", to)
    batches = take(make(device="meta", pin_memory=pinned), 4)
    assert copies == [("meta", pinned)] * 4
    assert [plain(batch) for batch in batches] == [plain(batch) for batch in take(make(), 4)]


def test_a_bare_cuda_stays_the_gpu_that_was_current_at_the_first_use(make, monkeypatch):
    current, targets = threading.local(), []

    def to(tensor, device, non_blocking):
        targets.append(device)
        return tensor.clone()

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(current, "index", 0))
    monkeypatch.setattr(torch.Tensor, "to", to)
    loader = make(device="cuda", pin_memory=False)
    current.index = 3
    next(loader)
    with ThreadPoolExecutor() as pool:
        pool.submit(
            lambda: (next(loader), loader.seek(5), next(loader), loader.batch_at(1))
        ).result()
    assert targets == [torch.device("cuda", 3)] * 4


def test_another_thread_pins_on_the_gpu_of_the_first_use(make, lent, monkeypatch):
    current, pinned_on, allocate = threading.local(), [], delivery._pinned_buffer

    def pin(size):
        pinned_on.append(torch.cuda.current_device())
        return allocate(size)

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(current, "index", 0))
    monkeypatch.setattr(torch.cuda, "device", lambda i: mock.patch.dict(vars(current), index=i))
    monkeypatch.setattr(delivery, "_pinned_buffer", pin)
    current.index = 3
    next(loader := make(pin_memory=True))
    with ThreadPoolExecutor() as pool:
        pool.submit(take, loader, 2).result()
    assert pinned_on == [3] * 5


def test_a_pinned_batch_can_be_saved_as_the_guide_says(make, lent, tmp_path):
    batch = next(make(pin_memory=True))
    torch.save(
        {k: v.clone() if torch.is_tensor(v) else v for k, v in batch.items()}, tmp_path / "a"
    )
    assert plain(torch.load(tmp_path / "a")) == plain(next(make()))


def test_fields_arrive_on_the_device(make):
    for moved, host in zip(tensors(next(make(device="meta"))), tensors(next(make())), strict=True):
        assert (moved.is_meta, moved.dtype, moved.shape) == (True, host.dtype, host.shape)


def test_pinning_without_cuda_warns_once_and_carries_on(make, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="pin_memory needs CUDA") as caught:
        batches = list(make(pin_memory=True))
    assert (len(caught), firsts(batches)) == (1, firsts(make()))


def test_a_torch_without_dlpacks_table_gets_the_same_tensors(tmp_path, monkeypatch):
    def described():
        fields = ("input_ids", "loss_weights", "attention_mask", "cu_seqlens")
        batch = next(Loader(corpus, seq_len=6, batch_size=2, packing="greedy", fields=fields))
        del batch["num_pairs"]
        return {key: (value.dtype, value.stride(), value.tolist()) for key, value in batch.items()}

    corpus = written(tmp_path, ([5, 6], [5, 7, 8], 1, (-1.5, -2)))
    expected = described()
    monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None, raising=False)
    assert described() == expected
