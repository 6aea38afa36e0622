"""One worker's pushes must not ruin the model, and those of healthy ones must all count."""

import contextlib
import re
import threading

import pytest
import torch
from torch import nn

import gradwire
from support import (
    adamw,
    admin,
    attach,
    digest,
    fit,
    get,
    job_status,
    loss_of,
    new_model,
    new_sgd,
    on,
    on_ranks,
)

STEPS = 120
DGC = {"density": 0.05, "warmup_steps": 0}


def run(shards, spoil=None, ranks=4, steps=STEPS, new_inner=new_sgd, meeting=None, **options):
    """`spoil(rank, step, model, optimizer)` comes before each step. Returns rank 0's model."""
    together = threading.Barrier(ranks, timeout=120)

    def work(rank):
        model = new_model()
        may_overflow = [gradwire.NotFiniteError] * (rank == 1)
        with (
            contextlib.suppress(*may_overflow),
            attach(shards, new_inner(model), model, rank, ranks, **options) as optimizer,
        ):
            for step in range(steps):
                if meeting and step in meeting and together.wait() == 0:
                    meeting[step]()
                optimizer.zero_grad()
                loss_of(model, step, rank).backward()
                if spoil:
                    spoil(rank, step, model, optimizer)
                optimizer.step()
        return model

    return on_ranks(ranks, work)[0]


def scaled(factor, bad=(1,), steps=range(STEPS // 3, 10**6)):
    def spoil(rank, step, model, _):
        for each in model.parameters():
            each.grad *= factor if rank in bad and step in steps else 1

    return spoil


@torch.no_grad()
def held_out(model):
    return sum(loss_of(model, 10**5 + step, 0) for step in range(32)).item() / 32


def named(shards, what="is left out"):
    logs = "".join(shard.log() for shard in shards)
    return set(map(int, re.findall(rf"rank (\d+) {what}", logs)))


@pytest.mark.parametrize(
    "options",
    [{}, {"plan": "far", "local_steps": 2}, {"density": 1}, DGC],
    ids=str,
)
@pytest.mark.parametrize("ranks", [2, 4])
def test_scaled_gradients_do_what_a_missing_worker_does(start, options, ranks):
    shards = start(2)
    options = {"ranks": ranks, **options}
    healthy = run(shards, job="healthy", **options)
    assert digest(healthy) == digest(run(shards, job="unscreened", screening="off", **options))
    assert not named(shards)
    assert held_out(run(shards, scaled(1000), **options)) < 1.3 * held_out(healthy)
    assert named(shards) == {1}


def test_without_screening_the_same_fault_ruins_the_model(start):
    try:
        loss = held_out(run(start(), scaled(1000), screening="off"))
    except gradwire.NotFiniteError:
        loss = torch.inf
    assert not loss < 10


def test_the_worker_is_named_wherever_an_operator_looks(start, capfd):
    (shard,) = shards = start()
    seen = {}

    def look():
        seen.update(table=admin("status", shards)[1], metrics=get(shard.http, "/metrics"))
        seen.update(workers=job_status(shard)["workers"])

    run(shards, scaled(1000, steps=range(STEPS)), meeting={20: look})
    assert re.search(r"^1 +set aside .* 20 ", seen["table"], re.MULTILINE), seen["table"]
    assert [each["pushes_left_out"] for each in seen["workers"]] == [0, 20, 0, 0]
    assert 'gradwire_worker_set_aside{rank="1",training_job="j"} 1\n' in seen["metrics"]
    assert 'gradwire_pushes_left_out_total{training_job="j"} 20\n' in seen["metrics"]
    assert "has set rank 1 aside" in capfd.readouterr().err


def test_a_worker_that_recovers_counts_again(start):
    shards = start()
    run(shards, scaled(1000, steps=range(10, 20)), steps=250, density=1)
    assert named(shards, "is set aside") == named(shards, "count again") == {1}


def test_a_killed_shard_changes_no_verdict(start):
    def restart():
        shards[1].kill()
        shards[1].start()

    def restart_from_a_checkpoint():
        shards[0].stop()
        shards[0].start()

    shards = start(2)
    for screening in ("faults", "robust"):
        options = {"spoil": scaled(1000, steps=range(10, 14)), "screening": screening}
        meeting = {12: restart, 16: restart_from_a_checkpoint, 30: restart}
        disturbed = run(shards, job=screening, meeting=meeting, **options)
        assert digest(disturbed) == digest(run(shards, job=f"calm {screening}", **options))


@pytest.mark.parametrize(
    "spoil",
    [
        scaled(1000, bad=range(4), steps=[50]),
        scaled(20, steps=range(STEPS)),
        scaled(0.001),
        scaled(0, bad=(1, 2, 3)),
    ],
    ids=["a spike of all", "a lasting difference", "a quiet one", "all but one at rest"],
)
@pytest.mark.parametrize("ranks", [2, 4])
def test_what_is_no_fault_raises_no_alarm(start, spoil, ranks):
    shards = start(2)
    run(shards, spoil, ranks, new_inner=lambda model: new_sgd(model, lr=1e-4), density=1)
    assert not named(shards)


def test_a_wrong_learning_rate_on_the_leading_rank_does_not_spread(start):
    def spoil(rank, step, _, optimizer):
        if rank == 0 and step >= 40:
            optimizer.param_groups[0]["lr"] = 5

    shards, options = start(), {"new_inner": lambda model: adamw(model.parameters())}
    healthy = held_out(run(shards, job="healthy", **options))
    assert held_out(run(shards, spoil, **options)) < 1.5 * healthy
    assert named(shards) == {0}


def test_of_two_workers_the_one_with_too_low_a_rate_does_not_win(start):
    def spoil(rank, _step, _model, optimizer):
        optimizer.param_groups[0]["lr"] = [1e-2, 1e-4][rank]

    shards = start()
    run(shards, spoil, 2, new_inner=lambda model: adamw(model.parameters()))
    assert not named(shards)


def test_under_robust_screening_no_worker_can_claim_more_weight(start):
    def work(rank, weight):
        model, options = new_model(), {"job": str(weight), "screening": "robust"}
        options["weight"] = [1, 1, weight][rank]
        with attach(shards, new_sgd(model), model, rank, 3, **options) as optimizer:
            fit(optimizer, model, 10)
        return digest(model)

    shards = start()
    assert on_ranks(3, lambda rank: work(rank, 100)) == on_ranks(3, lambda rank: work(rank, 1))


def test_a_flipped_bit_in_one_workers_weights_stays_there(start):
    def spoil(rank, step, model, _):
        if rank == 1 and step == 40:
            model[0].bias.data[3] = 1e30

    shards = start()
    assert run(shards, spoil)[0].bias.abs().max() < 10
    assert named(shards) == {1}


def test_a_worker_that_is_set_aside_has_no_say_in_the_buffers(start):
    def work(rank):
        model = new_model()
        model.register_buffer("mean", torch.zeros(2))
        with attach(shards, new_sgd(model), model, rank, 3) as optimizer:
            for step in range(8):
                optimizer.zero_grad()
                (loss_of(model, step, rank) * [1, 1, 1e4][rank]).backward()
                model.mean.fill_([1, 3, 1e9][rank])
                optimizer.step()
        return model.mean.tolist()

    shards = start()
    assert on_ranks(3, work) == [[2, 2]] * 3


@pytest.mark.parametrize("fault", ["flipped", "noise"])
def test_robust_screening_names_a_worker_that_pulls_another_way(start, fault):
    def spoil(rank, step, model, _):
        generator = torch.Generator().manual_seed(step)
        for each in model.parameters() if rank == 2 else []:
            noise = torch.randn(each.shape, generator=generator) * each.grad.std()
            each.grad = -each.grad if fault == "flipped" else noise

    shards = start()
    options = {"screening": "robust", "new_inner": lambda model: new_sgd(model, lr=0.003)}
    run(shards, job="healthy", **options)
    assert not named(shards)
    run(shards, spoil, **options)
    assert named(shards, "is set aside") == {2}


def test_under_robust_screening_only_a_majority_edits(start):
    def spoil(rank, step, model, _):
        if step == 10 and rank == 2:
            model[0].bias.data[0] = 50
        if step == 20:
            model[2].bias.data[0] = 7

    model = run(start(), spoil, steps=22, screening="robust")
    assert abs(model[0].bias[0]) < 1
    assert model[2].bias[0] > 3


def test_a_federated_client_is_left_out_of_its_round(start):
    shards, model = start(), nn.Linear(4, 1, bias=False)
    first = model.weight.detach().clone()
    with gradwire.Federation(model, **on(shards), num_users=3, frac=1, density=1) as federation:
        for client in federation.drawn:
            model.weight.data += [1, 3, 1e4][client]
            federation.push(client)
        assert federation.next_round() == 2
    assert torch.allclose(model.weight, first + 2)
    assert "the push of client 2 is left out" in shards[0].log()


def test_all_workers_must_screen_alike(start):
    shards = start()
    run(shards, ranks=1, steps=1)
    with pytest.raises(gradwire.MismatchError, match="screening is robust in this worker"):
        run(shards, ranks=1, screening=" Robust", if_exists="resume")
