"""Records the stored job of a new format version: make_fixture.py FOLDER. Old ones never change."""

import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
import torch

import gradwire
from support import attach, join, new_model, on
from tools.processes import fleet

# All spelt out, so that the fixture outlives a change of defaults.
SETTINGS = {
    "recipe": "dgc",
    "density": 0.05,
    "pull_density": 0.1,
    "value_bits": 4,
    "pull_overshoot": 0.5,
    "warmup_steps": 2,
    "warmup_epochs": 2,
    "warmup_coeff": 0.25,
}
COMMON = {**SETTINGS, "residual_decay": 0.875}
LOCAL = {"local_steps": 3, "lookahead": 1.5, "residual_share": 0.5, "overlap": True}
OUTER = {"outer_optimizer": "adam", "outer_lr": 0.01, "outer_momentum": 0.5}
# Jobs with a deposit, by name.
OTHERS = {
    "delta": {
        **COMMON,
        "recipe": "delta",
        **LOCAL,
        **OUTER,
        "outer_beta2": 0.99,
        "outer_eps": 1e-8,
    },
    "gradient": {**COMMON, "recipe": "gradient"},
}
FEDERATED = {
    **{name: COMMON[name] for name in COMMON if name != "recipe"},
    "num_users": 4,
    "frac": 0.75,
    "min_clients": 2,
    "weighted": True,
    "seed": 3,
    "round_deadline": 0.01,
    "per_tensor": True,
    "dense_layers": True,
    "outer_momentum": 0.5,
}


def join_other(shards, job, **options):
    """Its rate and momentum are powers of two, so that torch's own step is exact everywhere."""
    model = new_model()
    model.register_buffer("count", torch.tensor(3))
    model.tied = model[0].bias
    sgd = torch.optim.SGD(model.parameters(), lr=0.125, momentum=0.5)
    return attach(shards, sgd, model, **{**OTHERS[job], "job": job, **options}), model


def advance(optimizer, model, until):
    """With gradients that are the same bits on every machine."""
    while optimizer.steps < until:
        for parameter in model.parameters():
            parameter.grad = pattern(parameter, optimizer.steps)
        optimizer.step()


def pattern(tensor, key):
    counts = (torch.arange(tensor.numel()) + key) * 7919 % 1021 - 510
    return (counts / 512).view_as(tensor)


def federate(shards, state_dir, until, pushes=None):
    """Round 2 is skipped. With `pushes`, it stops that far into round `until`."""
    model = new_model()
    model.register_buffer("mean", torch.zeros(3))
    with gradwire.Federation(model, state_dir=state_dir, **on(shards, **FEDERATED)) as federation:
        while federation.round < until or pushes:
            last = federation.round == until
            for client in federation.drawn[: pushes if last else 1 if federation.round == 2 else 3]:
                for tensor in model.state_dict().values():
                    tensor -= pattern(tensor, 10 * federation.round + client)
                federation.push(client, samples=1 + client)
            if last:
                break
            federation.next_round()
    return model.state_dict()


def record_federated(out):
    """A job in the middle of round 4, whose host died before it had settled a push."""
    out.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        with archived(out / "store") as shards:
            federate(shards, folder, 4, pushes=1)
        latest = max(Path(folder).glob("*/*.client"), key=lambda path: path.stat().st_mtime_ns)
        latest.rename(latest.with_suffix(".pushing"))
        shutil.make_archive(out / "clients", "gztar", folder)
    with tempfile.TemporaryDirectory() as folder, fleet(Path(folder), 2) as shards:
        safetensors.torch.save_file(federate(shards, None, 8), out / "round8.safetensors")


def record(optimizer, model, prefix):
    with optimizer:
        advance(optimizer, model, 4)
        optimizer.checkpoint()
        torch.save(optimizer.state_dict(), f"{prefix}round4.pt")
        advance(optimizer, model, 8)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    safetensors.torch.save_file(tensors, f"{prefix}round8.safetensors")


@contextmanager
def archived(path):
    with tempfile.TemporaryDirectory() as folder, fleet(Path(folder), 2) as shards:
        yield shards
        for shard in shards:
            shard.kill()  # Which leaves the last rounds in the journal.
            for log in [shard.log_path, *shard.data_dir.glob("rocksdb/LOG*")]:
                log.unlink()
        shutil.make_archive(path, "gztar", folder)


def main(out):
    with archived(out / "store") as shards:
        record(*join(shards, **SETTINGS), f"{out}/")
    for job in OTHERS:
        (out / job).mkdir()
        with archived(out / job / "store") as shards:
            record(*join_other(shards, job), f"{out}/{job}/")
    record_federated(out / "federated")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
