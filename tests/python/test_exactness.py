"""gradwire beside torch.optim.SGD and beside DGC written out in torch."""

import math

import pytest
import torch
from torch import nn

import gradwire
from support import digest, fit, job_status, join, loss_of, new_model, on_ranks, train
from tools.processes import servers

STEPS = 40
EXACT = {"density": 1, "pull_density": 1, "value_bits": 32, "local_steps": 1}


def assert_close(model, reference):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def grouped_sgd(model, nesterov):
    weights = [p for p in model.parameters() if p.dim() > 1]
    biases = [p for p in model.parameters() if p.dim() == 1]
    groups = [{"params": weights, "weight_decay": 0.02}, {"params": biases, "lr": 0.02}]
    return torch.optim.SGD(groups, lr=0.1, momentum=0.9, nesterov=nesterov)


def cosine(optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)


def one_cycle(optimizer):
    """It changes the momentum too."""
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=STEPS)


def run(optimizer, model, schedule, ranks):
    for step in range(STEPS):
        optimizer.zero_grad()
        (sum(loss_of(model, step, rank) for rank in ranks) / len(ranks)).backward()
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize("recipe", ["dgc", "dgc-paper"])
@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("schedule", [cosine, one_cycle])
def test_nothing_compressed_matches_sgd(start, recipe, nesterov, schedule):
    reference = new_model()
    sgd = grouped_sgd(reference, nesterov)
    run(sgd, reference, schedule(sgd), range(3))
    place = {"servers": servers(start(2)), "job": "j", "world_size": 3, "recipe": recipe}

    def work(rank):
        model = new_model(seed=rank)  # Rank 0's weights win.
        with gradwire.Optimizer(
            grouped_sgd(model, nesterov), model, rank=rank, **place, **EXACT
        ) as o:
            run(o, model, schedule(o), [rank])
        return model

    models = on_ranks(3, work)
    assert len({digest(model) for model in models}) == 1
    assert_close(models[0], reference)


@torch.no_grad()
def paper_step(model, gradients, state, lr, density, m=0.9, decay=0.01):
    for name, w in model.named_parameters():
        total = torch.zeros(w.numel())
        for rank, by_name in enumerate(gradients):
            u, v = state.setdefault((name, rank), (torch.zeros(w.numel()), torch.zeros(w.numel())))
            u.mul_(m).add_(by_name[name].flatten())
            if w.dim() < 2:
                total += u
                continue
            v += u
            chosen = v.abs().topk(math.ceil(density * w.numel())).indices
            total[chosen] += v[chosen]
            u[chosen] = v[chosen] = 0
        b = state.setdefault(name, torch.zeros_like(w)).mul_(m).add_(w, alpha=decay)
        w -= lr * (total.view_as(w) / len(gradients) + b)


def test_dgc_paper_is_the_published_algorithm_and_its_pull_stays_sparse(start):
    reference, state = new_model(), {}
    for step in range(15):
        gradients = []
        for rank in range(2):
            reference.zero_grad()
            loss_of(reference, step, rank).backward()
            gradients.append({name: p.grad for name, p in reference.named_parameters()})
        paper_step(reference, gradients, state, 0.05 / math.sqrt(1 + step), 0.0625)
    shards = start(2)

    def work(rank):
        optimizer, model = join(shards, rank=rank, world_size=2, recipe="dgc-paper", density=0.0625)
        with optimizer:
            fit(optimizer, model, 15)
        assert optimizer.stats()["last_compression_ratio"] > 3
        return model

    for model in on_ranks(2, work):
        assert_close(model, reference)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"value_bits": 2, "warmup_steps": 10},
        {"value_bits": 16, "dense_layers": True, "momentum_masking": True},
        {"recipe": "dgc-paper", "sample_ratio": 0.1, "gradient_clipping": 0.5},
    ],
    ids=str,
)
def test_compressed_runs_learn_and_repeat_bit_for_bit(start, options):
    shards = start(2)
    first = train(shards, 3, 60, job="first", **options)
    assert train(shards, 3, 60, job="second", threads=3, **options) == first
    optimizer, model = join(shards, job="first", if_exists="resume", **options)
    optimizer.close()
    assert digest(model) == first
    assert loss_of(model, 999, 0) < 0.5 * loss_of(new_model(), 999, 0)


def test_shards_hold_equal_shares_when_one_tensor_is_most_of_the_model(start):
    shards = start(3)
    model = nn.Sequential(nn.Embedding(9000, 100), nn.Linear(100, 900), nn.Linear(900, 10))
    join(shards, model)[0].close()
    shares = [job_status(shard)["elements"] for shard in shards]
    assert sum(shares) == sum(p.numel() for p in model.parameters())
    assert max(shares) <= 1.02 * min(shares)
