"""A small deterministic training run, and ways to run it and to watch it."""

import hashlib
import json
import math
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import safetensors.torch
import torch
from torch import nn

import gradwire
from gradwire._replicas import plain
from tools.processes import PROGRAM, servers, spawn

# For a timeout or lease that a test lets run out. Its set-up runs under it too, disk syncs and all.
SHORT_SECONDS = 4

_seeding = threading.Lock()


def new_model(seed=0, width=64):
    with _seeding:
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(20, width), nn.Tanh(), nn.Linear(width, 5))


class MixedTypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = new_model()
        self.gain = nn.Parameter(torch.ones(5, dtype=torch.float64))
        self.phase = nn.Parameter(torch.full([5], 1 + 0.5j))
        self.wide_phase = nn.Parameter(torch.full([5], 1 - 0.5j, dtype=torch.complex128))
        self.third = nn.Parameter(torch.tensor(1 / 3, dtype=torch.float64), requires_grad=False)
        self.order = nn.Parameter(torch.arange(5), requires_grad=False)

    def forward(self, x):
        turned = self.net(x)[:, self.order] * self.gain * self.phase * self.wide_phase
        return (turned.real + turned.imag * self.third).float()


def new_sgd(model, **options):
    return torch.optim.SGD(
        model.parameters(), **{"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01, **options}
    )


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


def loss_of(model, step, rank):
    generator = torch.Generator().manual_seed(step * 100 + rank)
    x = torch.randn(16, 20, generator=generator)
    return (model(x) - x[:, :5].sin()).square().mean()


def fit(optimizer, model, until, before_step=None, rate=0.05):
    """Trains up to step `until`. The data and the schedule depend only on step and rank."""
    while (step := optimizer.steps) < until:
        if before_step:
            before_step(step)
        optimizer.param_groups[0]["lr"] = rate / math.sqrt(1 + step)
        optimizer.zero_grad()
        loss_of(model, step, optimizer.rank).backward()
        optimizer.step()


def on(shards, **options):
    """The options of a job on these shards."""
    return {"servers": servers(shards), "job": "j", "timeout": 60, **options}


def attach(shards, inner, model, rank=0, world_size=1, **options):
    defaults = on(shards, round_timeout=120)
    return gradwire.Optimizer(
        inner, model, rank=rank, world_size=world_size, **{**defaults, **options}
    )


def join(shards, model=None, rank=0, world_size=1, **options):
    model = model or new_model(rank)
    options = {"density": 0.05, "warmup_steps": 0, **options}
    return attach(shards, new_sgd(model), model, rank, world_size, **options), model


def assert_close(model, expected, tolerance):
    pairs = zip(model.parameters(), expected.parameters(), strict=True)
    difference = max((ours - theirs).abs().max().item() for ours, theirs in pairs)
    assert difference <= tolerance
    return difference


def on_ranks(world_size, work):
    """Runs `work(rank)` on a thread for each rank, and returns the results."""
    with ThreadPoolExecutor(world_size, initializer=torch.set_num_threads, initargs=[1]) as pool:
        return list(pool.map(work, range(world_size)))


def train(shards, world_size, until, before_step=None, width=64, **options):
    """A whole run. Returns the digest of the weights, on which all ranks must agree.

    Rank 0 calls `before_step` once every rank has had the last round's replies.
    """
    all_there = threading.Barrier(world_size, timeout=120)

    def meet(rank, step):
        all_there.wait()
        if rank == 0:
            before_step(step)

    def work(rank):
        optimizer, model = join(shards, new_model(rank, width), rank, world_size, **options)
        with optimizer:
            fit(optimizer, model, until, before_step and partial(meet, rank))
        return digest(model)

    (agreed,) = set(on_ranks(world_size, work))
    return agreed


def digest(weights):
    tensors = dict(weights.named_parameters()) if isinstance(weights, nn.Module) else weights
    data = b"".join(plain(tensors[name]).numpy().tobytes() for name in sorted(tensors))
    return hashlib.sha256(data).hexdigest()


def cli(*arguments, env=None):
    """Runs the gradwire program to its end. Returns its exit status and all that it printed."""
    process = spawn([PROGRAM, *arguments], env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    try:
        output = process.communicate(timeout=30)[0]
    finally:
        process.kill()
    return process.returncode, output


def get(address, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}{path}", timeout=30) as response:
        return response.read().decode()


def job_status(shard, name="j"):
    jobs = json.loads(get(shard.http, "/status"))["jobs"]
    return next((job for job in jobs if job["name"] == name), None)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def admin(command, shards, *arguments):
    return cli(command, "--servers", servers(shards), "--job", "j", *arguments)


def export(shards, path):
    status, output = admin("export", shards, path)
    assert status == 0, output
    with safetensors.safe_open(path, "pt") as file:
        return int(file.metadata()["gradwire.round"]), safetensors.torch.load_file(path)


def reshard(start, shards, tmp_path, name, count):
    for shard in shards:
        shard.stop()
    before = files_of(shards)
    targets = [tmp_path / name / f"shard{i}" for i in range(count)]
    status, output = cli("reshard", "--from", *(s.data_dir for s in shards[::-1]), "--to", *targets)
    assert status == 0, output
    assert files_of(shards) == before
    return start(count, name)


def files_of(shards):
    paths = (path for shard in shards for path in shard.data_dir.rglob("*"))
    return {path: path.read_bytes() for path in paths if path.is_file()}
