"""Workers pool the second moments of their adaptive optimizers."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn, optim

from bench.suite import training
from bench.suite.runs import RUNS
from support import MixedTypes, adamw, attach, digest, fit, on_ranks


def unseen_row(shards, new_inner, key, ranks=3, **options):
    """Each rank has gradients for one row. How does its moment of another's row compare?"""

    def work(rank):
        model = nn.Embedding(4, 4)
        inner = new_inner(model.parameters(), lr=0.01)
        with attach(shards, inner, model, rank, ranks, **options) as optimizer:
            for _ in range(40):
                optimizer.zero_grad()
                model(torch.tensor(rank)).sum().backward()
                optimizer.step()
        moment = inner.state[model.weight][key]
        assert not moment[3].any()
        return (moment[(rank + 1) % ranks] / moment[rank]).mean().item()

    return on_ranks(ranks, work)


@pytest.mark.parametrize("plan", ["near", "far"])
@pytest.mark.parametrize(
    ("new_inner", "key"),
    [(optim.AdamW, "exp_avg_sq"), (optim.RMSprop, "square_avg"), (optim.Adagrad, "sum")],
)
def test_a_row_that_only_another_worker_trains_gets_its_moment(start, new_inner, key, plan):
    assert all(0.4 < each < 1.2 for each in unseen_row(start(2), new_inner, key, plan=plan))


@pytest.mark.parametrize(
    ("centered", "options"),
    [
        (True, {}),
        (False, {"ranks": 2}),
        (False, {"share_moments": False}),
        (False, {"plan": "sparse"}),
        (False, {"max_staleness": 1}),
        (False, {"screening": "robust"}),
    ],
)
def test_moments_that_are_left_alone(start, centered, options):
    new_inner = partial(optim.RMSprop, centered=centered)
    assert set(unseen_row(start(), new_inner, "square_avg", **options)) == {0}


@pytest.mark.parametrize("plan", ["near", "far"])
def test_a_killed_shard_or_a_resumed_state_changes_no_bit_while_they_travel(start, plan):
    shards, states = start(2), {}

    def strike(step):
        if step in (32, 33):
            shards[0].kill()
            shards[0].start()

    def work(rank, job, resumes=False, before_step=None, **options):
        model = MixedTypes()
        options = {
            "job": job,
            "plan": plan,
            "if_exists": "resume" if resumes else "join",
            **options,
        }
        with attach(shards, adamw(model.parameters()), model, rank, 3, **options) as optimizer:
            if resumes:
                optimizer.load_state_dict(states[rank])
            elif job == "saved":
                fit(optimizer, model, 33)
                assert optimizer.checkpoint()
                states[rank] = copy.deepcopy(optimizer.state_dict())
                assert states[rank]["gradwire"]["moments"]
            fit(optimizer, model, 48, None if rank else before_step)
        return digest(model)

    (calm,) = set(on_ranks(3, partial(work, job="calm")))
    assert calm not in on_ranks(3, partial(work, job="apart", share_moments=False))
    for run in ({"job": "saved"}, {"job": "saved", "resumes": True}):
        assert on_ranks(3, partial(work, **run)) == [calm] * 3
    assert on_ranks(3, partial(work, job="struck", before_step=strike)) == [calm] * 3


@pytest.mark.long
def test_rare_words_are_learned_as_in_dense_training():
    """Without pooling this ends 4% above dense."""
    run = replace(RUNS["words-adagrad"], steps=200)
    dense, ours = training.densely(run, 0), training.by_gradwire(run, 0, {})
    assert ours.loss < 1.015 * dense.loss
