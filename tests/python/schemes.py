"""Runs one piece of training in each scheme."""

from functools import partial

import torch

from support import adamw, attach, digest, loss_of, new_model, on_ranks

SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9)
# For each scheme: its optimizer, and its options with nothing compressed and with much.
SCHEMES = {
    "dgc": (SGD, {"density": 1}, {"density": 0.05, "warmup_steps": 0}),
    "delta": (adamw, {"density": 1, "local_steps": 2}, {}),
    "overlap": (adamw, {"density": 1, "local_steps": 2, "overlap": True}, {"overlap": True}),
    "gradient": (adamw, {"density": 1}, {"recipe": "gradient", "density": 0.05, "warmup_steps": 0}),
}


class Scheme:
    def __init__(self, name, start):
        self.name = name
        self.make, self.exact, self.compressed = SCHEMES[name]
        self.shards = start(2)
        self.runs = 0

    def run(self, work, build=new_model, world_size=2, exact=False, make=None, agree=True):
        """Calls `work(optimizer, model)` on each rank of a new job. Returns the last model."""
        self.runs += 1
        options = {"job": f"run{self.runs}", **(self.exact if exact else self.compressed)}
        models = [build() for _ in range(world_size)]

        def rank_work(rank):
            inner = (make or self.make)(models[rank].parameters())
            with attach(self.shards, inner, models[rank], rank, world_size, **options) as optimizer:
                work(optimizer, models[rank])

        on_ranks(world_size, rank_work)
        assert not agree or len({digest(model) for model in models}) == 1
        return models[-1]


def plain_run(optimizer, model, steps, loss=loss_of):
    for step in range(steps):
        optimizer.zero_grad()
        loss(model, step, getattr(optimizer, "rank", 0)).backward()
        optimizer.step()
