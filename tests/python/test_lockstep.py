"""Workers whose batches differ much go in lockstep."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn, optim

from bench.suite import training
from bench.suite.lion import Lion
from bench.suite.runs import ADAMW, RUNS
from support import adamw, attach, digest, on_ranks

STEPS = 80
CHANGE = 54  # The first step in lockstep.


def new_model():
    filters = torch.zeros(8, 6, 3, 3).contiguous(memory_format=torch.channels_last)
    return nn.ParameterList([filters, torch.zeros(300, 4, dtype=torch.complex64), torch.zeros(())])


def advance(optimizer, model, until, skew=1.0, after_step=None):
    """The ranks pull against each other, and each is noisier in every other element of a row."""
    while (step := optimizer.steps) < until:
        generator = torch.Generator().manual_seed(100 * step + optimizer.rank)
        for each in model:
            noise = torch.randn(each.shape, dtype=each.dtype, generator=generator)
            loud = (torch.arange(each.numel()).view(each.shape) + optimizer.rank) % 2
            gradient = noise * (1 + 3 * loud) + skew * (-1) ** optimizer.rank
            each.grad = torch.empty_like(each).copy_(gradient)
        optimizer.step()
        if after_step:
            after_step(optimizer)


def steps_per_round(shards, new_inner=adamw, ranks=2, skew=1.0, steps=STEPS, **options):
    """At the end of a run."""

    def work(rank):
        model = new_model()
        with attach(shards, new_inner(model), model, rank, ranks, **options) as optimizer:
            advance(optimizer, model, steps - 8, skew)
            before = optimizer.stats()["round"]
            advance(optimizer, model, steps, skew)
            return 8 / (optimizer.stats()["round"] - before)

    (result,) = set(on_ranks(ranks, work))
    return result


def test_workers_that_oppose_each_other_exchange_every_step_and_say_so(start, capfd):
    assert steps_per_round(start(2)) == 1
    assert capfd.readouterr().err.count("the job is in lockstep") == 2


def test_mere_noise_does_not_bring_lockstep(start):
    assert steps_per_round(start(2), skew=0, steps=600) == 2


def test_many_workers_start_a_small_model_in_lockstep(start):
    assert steps_per_round(start(), ranks=16, skew=0, steps=12) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"local_steps": 2},
        {"plan": "near", "residual_share": 0.5},
        {"guard": 1},
        {"overlap": True},
        {"share_moments": False},
        {"screening": "robust"},
        {"new_inner": lambda model: optim.RMSprop(model, centered=True)},
        {"new_inner": lambda model: Lion(list(model)[:1], 0.001)},
    ],
)
def test_lockstep_needs_pooled_moments_and_steps_that_are_left_open(start, options):
    assert steps_per_round(start(), **options) == 2


def test_in_lockstep_all_have_the_same_weights_and_moments(start):
    shards = start(2)

    def work(rank):
        model = new_model()
        inner = adamw(model)
        with attach(shards, inner, model, rank, 2) as optimizer:
            advance(optimizer, model, STEPS)
            own = digest(dict(model.named_parameters()))
        moments = [inner.state[each]["exp_avg_sq"] for each in model]
        return own, torch.cat([moments[0].flatten(), torch.view_as_real(moments[1]).flatten()])

    (weights, moments), (others_weights, others_moments) = on_ranks(2, work)
    assert weights == others_weights
    # Unpooled, they would be 8 to 16 times apart.
    assert (moments / others_moments).log2().abs().max() < 1.5


@pytest.mark.parametrize("saved_at", [CHANGE + each for each in (-5, -4, -2, -1, 0, 8)])
def test_a_killed_shard_or_a_resumed_state_changes_no_bit_around_the_change(start, saved_at):
    shards, states = start(2), {}

    def disturb(optimizer):
        if (optimizer.steps, optimizer.rank) == (saved_at, 0):
            shards[0].kill()
            shards[0].start()
        if optimizer.steps == saved_at:
            assert optimizer.checkpoint()
            states[optimizer.rank] = copy.deepcopy(optimizer.state_dict())

    def run(job, after_step=None, **options):
        def work(rank):
            model = new_model()
            with attach(shards, adamw(model), model, rank, 2, job=job, **options) as optimizer:
                if options:
                    optimizer.load_state_dict(states[rank])
                advance(optimizer, model, STEPS, after_step=after_step)
                rounds = optimizer.stats()["round"]
            return digest(model), rounds

        (result,) = set(on_ranks(2, work))
        return result

    calm = run("calm")
    assert STEPS - calm[1] == CHANGE / 2
    assert run("disturbed", disturb) == calm
    assert run("disturbed", if_exists="resume") == calm


@pytest.mark.parametrize("flushed_at", range(CHANGE - 4, CHANGE + 2))
def test_a_flush_around_the_change_keeps_the_count_of_steps(start, flushed_at):
    shards = start(2)

    def work(rank):
        model, counts = new_model(), []

        def count(optimizer):
            if optimizer.steps == flushed_at:
                optimizer.flush()
            counts.append(optimizer.steps)

        with attach(shards, adamw(model), model, rank, 2) as optimizer:
            advance(optimizer, model, STEPS, after_step=count)
        return counts

    assert on_ranks(2, work) == [list(range(1, STEPS + 1))] * 2


@pytest.mark.long
def test_shuffled_epochs_of_a_small_data_set_do_not_bring_lockstep(start):
    shards, (images, labels) = start(), RUNS["mlp-adam-skewed"].data()[0]
    first = nn.Linear(784, 10)
    nn.init.zeros_(first.weight)
    nn.init.zeros_(first.bias)

    def work(rank):
        model = copy.deepcopy(first)
        with attach(shards, optim.Adam(model.parameters()), model, rank, 2) as optimizer:
            for epoch in range(8):
                order = torch.randperm(8192, generator=torch.Generator().manual_seed(epoch))
                for rows in order[rank::2].split(32):
                    optimizer.zero_grad()
                    scores = model(images[rows].flatten(1))
                    nn.functional.cross_entropy(scores, labels[rows]).backward()
                    optimizer.step()
            return optimizer.steps / optimizer.stats()["round"]

    assert on_ranks(2, work) == [2, 2]


def test_a_state_from_lockstep_loads_into_a_job_that_sets_its_steps(start):
    shards = start()

    def work(rank):
        model = new_model()
        with attach(shards, adamw(model), model, rank, 2) as optimizer:
            advance(optimizer, model, STEPS)
            state = copy.deepcopy(optimizer.state_dict())
        with attach(shards, adamw(model), model, rank, 2, job="new", local_steps=2) as optimizer:
            optimizer.load_state_dict(state)
            advance(optimizer, model, STEPS + 8)
            return optimizer.stats()["round"] - state["gradwire"]["round"]

    assert on_ranks(2, work) == [4, 4]


@pytest.mark.long
def test_skewed_labels_are_learned_as_in_dense_training():
    """Without lockstep this ends 7% above dense."""
    run = replace(RUNS["mlp-sgd-skewed"], optimizer=ADAMW, rate=0.004, steps=600)
    dense, ours = training.densely(run, 0), training.by_gradwire(run, 0, {})
    assert ours.loss < 1.03 * dense.loss
