"""One training run by one method, with each process in a network namespace of its own."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import gradwire
from bench.tasks import STEPS, TASKS, WORKERS
from tools import network
from tools.processes import ShardProcess, new_token, reaped, servers, spawn, wait_for_all

SHARDS = 2
WARMUP_STEPS = 200
POWER_SGD_RANK = 4


@dataclass(frozen=True)
class Trial:
    task: str
    seed: int
    rate: float
    # "alone" is one process on all of the workers' batches. "ddp", "fp16" and "powersgd" are DDP's.
    exchange: str
    options: dict[str, Any] = field(default_factory=dict)  # For "gradwire".


@dataclass(frozen=True)
class Outcome:
    """Bytes are for one worker and step, sent plus received. Dense is 8 for each parameter."""

    score: float
    dense_bytes: float
    steady_bytes: float
    whole_bytes: float


def in_ddp(model: nn.Module, exchange: str) -> nn.Module:
    # One bucket, since PowerSGD's collectives on Gloo interleave across buckets.
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1024)
    if exchange == "fp16":
        wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif exchange == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, POWER_SGD_RANK, start_powerSGD_iter=WARMUP_STEPS)
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return wrapped


def train(trial: Trial, rank: int) -> Outcome:
    task = TASKS[trial.task]
    torch.manual_seed(trial.seed)
    model = forward = task.model()
    batches = task.batches()
    optimizer = task.optimizer(model.parameters(), trial.rate)
    alone = trial.exchange == "alone"
    share = slice(None) if alone else slice(rank, None, WORKERS)
    read_counters: Callable[[], int] = int if alone else network.interface_bytes
    counters = [read_counters()]
    with ExitStack() as stack:
        if trial.exchange == "gradwire":
            optimizer = stack.enter_context(gradwire.Optimizer(optimizer, model, **trial.options))
        elif not alone:
            dist.init_process_group("gloo")
            stack.callback(dist.destroy_process_group)
            forward = in_ddp(model, trial.exchange)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, task.rate_factor)
        for step, (inputs, targets) in enumerate(batches):
            if step == WARMUP_STEPS:
                counters.append(read_counters())
            optimizer.zero_grad()
            nn.functional.cross_entropy(forward(inputs[share]), targets[share]).backward()
            optimizer.step()
            schedule.step()
    counters.append(read_counters())

    dense = 8 * sum(parameter.numel() for parameter in model.parameters())
    steady = (counters[2] - counters[1]) / (STEPS - WARMUP_STEPS)
    whole = (counters[2] - counters[0]) / STEPS
    return Outcome(task.score(model), dense, dense if alone else steady, dense if alone else whole)


def start_shards(stack: ExitStack, hosts: list[network.Host]) -> dict[str, object]:
    """Returns what workers need in their environment."""
    secret = {"GRADWIRE_TOKEN": new_token()}
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    shards = []
    for i, host in enumerate(hosts):
        shards.append(ShardProcess(folder, i, len(hosts), (), secret, host.address, host.prefix))
        stack.callback(shards[-1].kill)
    return {**secret, "GRADWIRE_SERVERS": servers(shards), "GRADWIRE_JOB": "bench"}


def run(trial: Trial) -> Outcome:
    with ExitStack() as stack:
        hosts = stack.enter_context(network.hosts(WORKERS + SHARDS))
        env: dict[str, object] = {"WORLD_SIZE": WORKERS}
        if trial.exchange == "gradwire":
            env |= start_shards(stack, hosts[WORKERS:])
        else:
            env |= {
                "MASTER_ADDR": hosts[0].address,
                "MASTER_PORT": 29500,
                "GLOO_SOCKET_IFNAME": "eth0",
            }
        workers = stack.enter_context(reaped([]))
        for rank, host in enumerate(hosts[: 1 if trial.exchange == "alone" else WORKERS]):
            command = [
                *host.prefix,
                sys.executable,
                "-m",
                "bench.trial",
                json.dumps(asdict(trial)),
                rank,
            ]
            workers.append(spawn(command, {**env, "RANK": rank}, stdout=subprocess.PIPE))
        wait_for_all(workers)
        each = [Outcome(**json.loads(worker.communicate()[0])) for worker in workers]
    if len({outcome.score for outcome in each}) != 1:
        raise AssertionError(f"the replicas differ: {each}")
    steady = sum(outcome.steady_bytes for outcome in each) / len(each)
    whole = sum(outcome.whole_bytes for outcome in each) / len(each)
    return Outcome(each[0].score, each[0].dense_bytes, steady, whole)


if __name__ == "__main__":
    print(json.dumps(asdict(train(Trial(**json.loads(sys.argv[1])), int(sys.argv[2])))))
