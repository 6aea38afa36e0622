"""What each rank does in test_islands_long.py: ranks 0 and 1 are under DDP, 2 and 3 under FSDP2."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradwire
from bench.suite import training
from bench.suite.runs import RUNS


def train(run_name, **options):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    run, rank = RUNS[run_name], dist.get_rank()
    groups = dist.new_group([0, 1]), dist.new_group([2, 3])
    model = module = training.new_model(run, 0)
    if rank < 2:
        model = DistributedDataParallel(module, process_group=groups[0])
    else:
        fully_shard(model, mesh=DeviceMesh.from_group(groups[1], "cpu"))
    inner = run.optimizer(training.trained(model), run.rate)
    with gradwire.Optimizer(inner, model, **options) as optimizer:
        for step, rows in enumerate(training.batches(run, 0, rank)):
            training.prepare_step(run, step, model, optimizer, [rows])
            optimizer.step()
    loss = training.held_out_loss(run, module) if rank == 0 else None
    return {"loss": loss, "ratio": optimizer.stats()["compression_ratio"]}
