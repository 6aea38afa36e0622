"""Records the stored job of a new format version: make_fixture.py FOLDER. Old ones never change."""

import shutil
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch

from support import join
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


def advance(optimizer, model, until):
    """With gradients that are the same bits on every machine."""
    while optimizer.round < until:
        for parameter in model.parameters():
            counts = (torch.arange(parameter.numel()) + optimizer.round) * 7919 % 1021 - 510
            parameter.grad = (counts / 512).view_as(parameter)
        optimizer.step()


def main(out):
    with tempfile.TemporaryDirectory() as folder, fleet(Path(folder), 2) as shards:
        optimizer, model = join(shards, **SETTINGS)
        with optimizer:
            advance(optimizer, model, 4)
            optimizer.checkpoint()
            torch.save(optimizer.state_dict(), out / "round4.pt")
            advance(optimizer, model, 8)
        safetensors.torch.save_file(model.state_dict(), out / "round8.safetensors")
        for shard in shards:
            shard.kill()  # Which leaves rounds 4 to 7 in the journal.
            for path in [shard.log_path, *shard.data_dir.glob("rocksdb/LOG*")]:
                path.unlink()
        shutil.make_archive(out / "store", "gztar", folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
