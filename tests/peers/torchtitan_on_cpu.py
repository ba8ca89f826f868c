"""Importing this lets torchtitan 0.4 run on a CPU, under torch 2.13. It has all the stand-ins.

The order matters: torchtitan's modules copy some of these names as they are imported.
"""

# ruff: noqa: E402

import warnings
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy

warnings.simplefilter("ignore")  # For the imports. pytest undoes it.

# torchtitan is written for torch 2.15. It imports these two for pipelines, which don't run here.
for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    setattr(pipelining, name, type(name, (), {}))
dist.set_timeout = dist.distributed_c10d._set_pg_timeout

from torchtitan.tools import utils

utils.device_type = "cpu"
utils.device_module = SimpleNamespace(
    **vars(torch.cpu) | dict(current_device=lambda: 0),
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: SimpleNamespace(total_memory=2**30),
    memory_stats=lambda device: {},
    reset_peak_memory_stats=lambda: None,
    empty_cache=lambda: None,
)

from torchtitan.distributed import fsdp
from torchtitan.models.common.attention import attention


def sum_gradients(model):
    """As torchtitan's own function, but with a reduction that Gloo has."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)


def varlen_attention(q, k, v, ends, *_, scale, **options):
    """The real kernel needs a GPU."""
    slots = torch.arange(len(q))
    segments = torch.bucketize(slots, ends, right=True)
    visible = (segments[:, None] == segments) & (slots[:, None] >= slots)
    q, k, v = (each.transpose(0, 1).float() for each in (q, k, v))
    attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, scale=scale)
    return attended.transpose(0, 1)


attention._varlen_attn = varlen_attention
fsdp.disable_fsdp_gradient_division = sum_gradients
# FSDP is real, but gets these two arguments in the form of torch 2.13.
fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn, **rest: MixedPrecisionPolicy(**rest)
fsdp.resolve_fsdp_mesh = lambda context: (context.get_mesh("dp_shard"), None)
