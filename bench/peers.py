"""DDP over Gloo, plain or with one of PyTorch's hooks."""

from contextlib import ExitStack

import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

NAMES = {"ddp": "DDP", "fp16": "fp16 hook", "powersgd": "PowerSGD"}
POWER_SGD_RANK = 4


def in_ddp(
    stack: ExitStack, model: nn.Module, exchange: str, dense_steps: int, same: bool = False
) -> nn.Module:
    """PowerSGD starts after `dense_steps`. Weights that are the `same` are not broadcast."""
    dist.init_process_group("gloo")
    stack.callback(dist.destroy_process_group)
    # PowerSGD needs one bucket, since its collectives on Gloo interleave across buckets.
    bucket_mb = 1024 if exchange == "powersgd" else None
    wrapped = nn.parallel.DistributedDataParallel(
        model, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True, init_sync=not same
    )
    if exchange == "fp16":
        wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif exchange == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, POWER_SGD_RANK, start_powerSGD_iter=dense_steps)
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return wrapped
