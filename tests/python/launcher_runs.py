"""What each rank does in test_launchers.py. As a script, it is a rank under torchrun."""

import os
import sys
from pathlib import Path

import torch
import torch._dynamo  # Or each forked rank would, for its first optimizer.
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import gradwire
from forked_ranks import copy_of
from schemes import SCHEMES
from support import loss_of, new_model, new_sgd

TORCHRUN = ("RANK", "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")


def without_torchrun():
    """Returns the rank, the world size and a free port."""
    place = [int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT")]
    for name in (*TORCHRUN, "MASTER_PORT"):
        del os.environ[name]
    return place


def train(seed, **options):
    model = new_model(seed)
    with gradwire.Optimizer(new_sgd(model), model, timeout=60, **options) as optimizer:
        loss_of(model, 0, optimizer.rank).backward()
        optimizer.step()
    with gradwire.AllReduce("ring", 1, density=1, timeout=60, **options) as reduce:
        total = reduce(torch.ones(1)).item()
    places = [(each.rank, each.world_size) for each in (optimizer, reduce)]
    return {"weights": copy_of(model), "places": places, "total": total}


def under(variables=None, init_method=None, given=()):
    rank, size, port = without_torchrun()
    known = {"rank": rank, "world_size": size, "port": port, "folder": os.getcwd()}
    os.environ.update({name: text.format(**known) for name, text in (variables or {}).items()})
    if init_method:
        dist.init_process_group("gloo", init_method.format(**known), rank=rank, world_size=size)
    return train(rank, **{name: known[name] for name in given})


def hooks_in_pairs():
    rank, size, port = without_torchrun()
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    pair, _ = dist.new_subgroups(2)
    model = DistributedDataParallel(new_model(), process_group=pair)
    with gradwire.HookState(model, timeout=60) as state:
        model.register_comm_hook(state, gradwire.ddp_hook)
        loss_of(model, 0, rank).backward()
    dist.barrier()  # Rank 0 serves the store.
    return {"weights": {name: each.grad for name, each in model.named_parameters()}}


def uneven(scheme, exact, ddp=False):
    """Each rank is the one with fewer batches once. Every epoch ends with a collective."""
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    make, *options = SCHEMES[scheme]
    forward = model = new_model()
    if ddp:
        forward = joinable = DistributedDataParallel(model)
        optimizer = make(model.parameters())
    else:
        chosen = options[0 if exact else 1]
        optimizer = joinable = gradwire.Optimizer(make(model.parameters()), model, **chosen)
    for epoch in range(1 if ddp or exact else 2):
        with Join([joinable], divide_by_initial_world_size=False):
            for step in range(4 if rank == epoch else 7):
                loss_of(forward, step, rank).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        dist.barrier()
    if ddp:
        return {"weights": copy_of(model)}
    steps = optimizer.steps
    optimizer.close()
    return {"weights": copy_of(model), "steps": steps}


def spawn_without_a_group():
    mp.start_processes(train, nprocs=2, start_method="fork")


def federate():
    rank, size, port = without_torchrun()
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    gradwire.Federation(new_model(), num_users=2)


def _fail_once(folder, victim, serverless):
    rank, failed = int(os.environ["RANK"]), Path(folder, "failed")
    model = new_model(rank)
    if serverless:
        optimizer = gradwire.DecentralizedOptimizer(new_sgd(model), model, timeout=20)
    else:
        optimizer = gradwire.Optimizer(new_sgd(model), model, timeout=20)
    restarted = failed.exists()
    for step in range(3 if restarted else sys.maxsize):
        loss_of(model, step, rank).mul(restarted).backward()
        optimizer.step()
        if step == 3 and rank == victim:
            failed.touch()
            os._exit(1)
    optimizer.close()
    Path(folder, f"{rank} of {optimizer.world_size}").touch()


if __name__ == "__main__":
    _fail_once(sys.argv[1], int(sys.argv[2]), sys.argv[3] == "serverless")
