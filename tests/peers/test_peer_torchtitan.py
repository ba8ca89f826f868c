"""examples/torchtitan_loader.py under torchtitan's own classes. Its Trainer needs a GPU."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import pipelining

from support import shards
from support.helpers import take

# torchtitan 0.4 is written for torch 2.15, and imports these for pipelines, which aren't used here.
for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(pipelining).setdefault(name, type(name, (), {}))

DOCUMENTS = shards.counting_documents([5, 30, 128, 17, 64, 9, 100, 41, 77, 3, 50, 26])
SIZES = dict(tokenizer=None, max_context_length=128)


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(shards.ROOT / "examples")
    from torchtitan_loader import TokenLoader

    path = shards.llmc(tmp_path / "a.bin", [id for ids in DOCUMENTS for id in ids])
    return TokenLoader.Config(paths=str(path), eos_id=2)


@pytest.mark.parametrize("layers", [0, 2])
def test_a_microbatch_is_what_its_own_collator_makes_of_the_same_rows(config, layers):
    from torchtitan.components.data.collators import TextCollator

    config.num_mtp_layers, config.repeat = layers, False
    sizes = SIZES | dict(num_tokens_per_microbatch=256)
    context = SimpleNamespace(num_mtp_layers=layers, **sizes)
    collate = TextCollator.Config().build(context=context)
    for ours in config.build(dp_world_size=1, dp_rank=0, **sizes):
        starts = [i for i, position in enumerate(ours.positions) if not position][1:]
        pieces = zip(
            *(x.tensor_split(starts) for x in (ours.input, ours.labels, ours.padding_mask)),
            strict=True,
        )
        theirs = collate(
            [
                SimpleNamespace(
                    input_ids=ids, labels=labels, positions=None, padding_mask=is_padding
                )
                for ids, labels, is_padding in pieces
            ]
        )
        for key in ("positions", "loss_token_counts", "routing_token_counts"):
            assert torch.equal(getattr(ours, key), getattr(theirs, key))


def test_it_raises_just_where_its_varlen_attention_would(config):
    from torchtitan.models.common.attention.attention import create_varlen_metadata_for_document

    def microbatches(limit):
        limited = replace(config, max_num_documents=limit, repeat=False)
        return list(
            limited.build(dp_world_size=1, dp_rank=0, num_tokens_per_microbatch=256, **SIZES)
        )

    def describe(limit):
        for each in microbatches(None):
            sizes = dict(max_num_documents=limit, max_context_length=128)
            create_varlen_metadata_for_document(
                each.positions, padding_mask=each.padding_mask, **sizes
            )

    most = max(
        int((~each.padding_mask & (each.positions == 0)).sum()) for each in microbatches(None)
    )
    describe(most), microbatches(most)
    with pytest.raises(ValueError, match=f"has {most} documents"):
        microbatches(most - 1)
    with pytest.raises(RuntimeError):
        describe(most - 1)


def test_a_checkpoint_resumes_its_trainers_batches_on_other_ranks(config, tmp_path):
    from torchtitan.trainer import Trainer

    def start(rank, ranks):
        loader = config.build(
            dp_world_size=ranks, dp_rank=rank, num_tokens_per_microbatch=256 // ranks, **SIZES
        )
        return loader, Trainer.microbatch_generator(mock.MagicMock(), loader)

    def rows(*microbatches):
        return sorted(row for each in microbatches for row in each.input.view(-1, 128).tolist())

    loader, unbroken = start(0, 1)
    take(unbroken, 3)
    dcp.save({"dataloader": loader}, checkpoint_id=tmp_path / "step-3")
    resumed = [start(rank, 2) for rank in (0, 1)]
    for loader, _ in resumed:
        dcp.load({"dataloader": loader}, checkpoint_id=tmp_path / "step-3")
    for _ in range(5):
        assert rows(*(next(batches) for _, batches in resumed)) == rows(next(unbroken))


@pytest.fixture
def one_cpu(monkeypatch):
    """torchtitan's description of a run in one process."""
    from torchtitan.distributed import parallelism_context
    from torchtitan.tools import utils

    for module in (utils, parallelism_context):
        monkeypatch.setattr(module, "device_type", "cpu")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    sizes = dict.fromkeys(("dp_replicate", "dp_shard", "cp", "tp", "pp", "ep", "world_size"), 1)
    with torch.compiler.set_stance("force_eager"):
        yield parallelism_context.ParallelismContext(**sizes, enable_sequence_parallel=False)
    dist.destroy_process_group()


def test_its_validator_and_llama_give_each_document_its_own_loss(config, one_cpu):
    from torchtitan.components.loss import CrossEntropyLoss
    from torchtitan.components.validator import Validator
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models.llama3.flavors import build_model_config

    parallelism = ParallelismConfig(enable_sequence_parallel=False)
    llama = build_model_config(
        "debugmodel", seq_len=128, parallelism=parallelism, attn_backend="flex"
    )
    torch.manual_seed(0)
    (model := llama.build()).init_states()

    def loss_of(documents):
        tokens = [id for ids in documents for id in ids]
        path = shards.llmc(Path(config.paths).with_name(f"{len(tokens)}.bin"), tokens)
        validator = Validator.Config(dataloader=replace(config, paths=str(path))).build(
            parallelism=parallelism,
            parallelism_context=one_cpu,
            loss_fn=CrossEntropyLoss.Config().build(),
            metrics_processor=(metrics := mock.MagicMock()),
            **dict(dp_world_size=1, dp_rank=0, tokenizer=None),
            **dict(seq_len=128, num_tokens_per_microbatch=256),
        )
        validator.validate([model], step=1)
        return metrics.log_validation.call_args.kwargs["loss"] * (len(tokens) - len(documents))

    documents = shards.counting_documents([100, 28, 50, 40, 9])  # Two rows, without a cut.
    assert loss_of(documents) == pytest.approx(sum(loss_of([ids]) for ids in documents), rel=1e-5)
