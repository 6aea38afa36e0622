"""What a job does about how much its workers agree."""

import copy

import pytest
import torch
from torch import nn

from support import attach, digest, on_ranks, reshard

ELEMENTS = 2**18
USUAL = 1 / 16


def run(shards, job, steps, noisy, saved=None, after=None, **options):
    """Gradients are the same on both ranks, except in the steps `noisy`. Gives each's densities."""

    def work(rank):
        model = nn.ParameterList([torch.zeros(ELEMENTS)])
        inner = torch.optim.SGD(model.parameters(), 0.1)
        densities = []
        with attach(shards, inner, model, rank, 2, job=job, **options) as optimizer:
            if saved:
                optimizer.load_state_dict(saved[rank])
            while (step := optimizer.steps) < steps:
                seed = 2 * step + (rank if step in noisy else 0)
                generator = torch.Generator().manual_seed(seed)
                model[0].grad = torch.randn(ELEMENTS, generator=generator)
                optimizer.step()
                densities.append(optimizer.stats()["density"])
                if after:
                    after(optimizer)
        return tuple(densities), digest(model)

    (result,) = set(on_ranks(2, work))
    return result


def test_rounds_get_denser_while_workers_agree_and_only_then(start):
    shards = start(2)
    densities, _ = run(shards, "phases", 150, noisy={*range(10), *range(40, 150)})
    assert densities[:11] == pytest.approx([USUAL] * 11)
    assert densities[39] == pytest.approx(0.5)
    assert densities[-1] < 0.5 / 2
    for guard in (1, 2):
        densities, _ = run(shards, f"at most {guard}", 10, noisy=(), guard=guard)
        assert max(densities) == pytest.approx(guard * USUAL)


def test_the_guards_decisions_outlive_a_killed_shard_a_rewind_and_a_reshard(start, tmp_path):
    shards, saved, noisy = start(2), {}, range(3, 50)

    def disturb(optimizer):
        if (optimizer.steps, optimizer.rank) == (4, 0):
            shards[1].kill()
            shards[1].start()
        if optimizer.steps == 6:
            optimizer.checkpoint()
            saved[optimizer.rank] = copy.deepcopy(optimizer.state_dict())

    densities, weights = run(shards, "calm", 50, noisy)
    assert densities[6] > densities[-1]
    assert run(shards, "disturbed", 50, noisy, after=disturb) == (densities, weights)
    resumed = run(shards, "disturbed", 50, noisy, saved, if_exists="resume")
    assert resumed == (densities[6:], weights)
    moved = reshard(start, shards, tmp_path, "moved", 3)
    assert run(moved, "disturbed", 7, noisy, saved, if_exists="resume")[0] == densities[6:7]


@pytest.mark.parametrize(("agree", "rate"), [(True, 1), (False, 2)])
def test_the_outer_rate_makes_up_only_for_what_noise_takes(start, agree, rate):
    """Either way the job moves as far as one worker does alone, and so as far as DDP would."""
    shards = start()

    def distance(job, **options):
        def work(rank):
            model = nn.ParameterList([torch.zeros(20_000)])
            inner = torch.optim.Adam(model.parameters(), 0.01)
            generator = torch.Generator().manual_seed(0 if agree else rank)
            with attach(shards, inner, model, rank, 4, job=job, **options) as optimizer:
                for _ in range(40):
                    model[0].grad = torch.randn(20_000, generator=generator)
                    optimizer.step()
            return model[0].norm().item()

        return on_ranks(4, work)[0]

    plain = distance("plain", plan="near", outer_lr=1)
    assert distance("default") == pytest.approx(rate * plain, rel=0.05)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("agree", [False, True])
def test_weight_decay_is_as_set_whatever_the_rest_of_the_model_does(start, agree, overlap):
    shards = start(2)

    def work(rank):
        model = nn.ParameterList([torch.ones(2000), torch.zeros(20_000)])
        inner = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.5)
        generator = torch.Generator().manual_seed(0 if agree else rank)
        with attach(shards, inner, model, rank, 4, overlap=overlap) as optimizer:
            for _ in range(200):
                model[0].grad = torch.zeros(2000)
                model[1].grad = torch.randn(20_000, generator=generator)
                optimizer.step()
        return -model[0].mean().log().item()

    assert on_ranks(4, work)[0] == pytest.approx(200 * 0.01 * 0.5, rel=0.06)
