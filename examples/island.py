"""One site of a job: its ranks train a CNN under DDP or FSDP2, and together are one worker.

Paste this site's line from `gradwire host`, and then run
torchrun --standalone --nproc-per-node 2 examples/island.py [--fsdp]
"""

import argparse
import gzip
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import gradwire

DATA = Path("/usr/share/datasets/fashion-mnist")  # From Debian's dataset-fashion-mnist.


def load(split: str) -> TensorDataset:
    def read(name: str) -> torch.Tensor:
        data = gzip.decompress((DATA / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)

    return TensorDataset(
        read("images-idx3")[16:].view(-1, 1, 28, 28) / 255, read("labels-idx1")[8:].long()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fsdp", action="store_true")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 16, 5, stride=2), nn.ReLU(), nn.Flatten()]
    model: nn.Module = nn.Sequential(*layers, nn.Linear(2304, 128), nn.ReLU(), nn.Linear(128, 10))
    model.to(device)
    if args.fsdp:
        fully_shard(model)
    else:
        model = DistributedDataParallel(model)

    data = load("train")
    adamw = torch.optim.AdamW(model.parameters())
    with gradwire.Optimizer(adamw, model, pace="auto") as optimizer:
        sampler = gradwire.Sampler(data, optimizer, batch_size=32, epochs=args.epochs)
        for images, labels in DataLoader(data, batch_sampler=sampler):
            optimizer.param_groups[0]["lr"] = 2e-3 * (1 - sampler.epoch / args.epochs)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
            optimizer.step()

    images, labels = (each.to(device) for each in load("t10k").tensors)
    with torch.no_grad():
        accuracy = (model(images).argmax(1) == labels).float().mean()
    if dist.get_rank() == 0:
        print(f"test accuracy {accuracy:.2%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
