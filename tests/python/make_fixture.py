"""Records the stored job of a new format version: make_fixture.py FOLDER. Old ones never change."""

import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
import torch

from support import attach, join, new_model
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
            counts = (torch.arange(parameter.numel()) + optimizer.steps) * 7919 % 1021 - 510
            parameter.grad = (counts / 512).view_as(parameter)
        optimizer.step()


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


if __name__ == "__main__":
    main(Path(sys.argv[1]))
