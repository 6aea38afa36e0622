"""Runs that are stopped, and must go on with what they had."""

import copy
import os
import shutil
import signal
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import gradwire
from support import (
    SHORT_SECONDS,
    adamw,
    attach,
    digest,
    fit,
    job_status,
    new_model,
    new_sgd,
    on_ranks,
    wait_until,
)

RECIPES = ["dgc", "delta", "gradient"]


def enter(shards, recipe, rank=0, world_size=1, **options):
    model = new_model(rank)
    inner = new_sgd(model) if recipe == "dgc" else adamw(model.parameters())
    options = {"recipe": recipe, "density": 0.1, "warmup_steps": 0, "lease": 10, **options}
    return attach(shards, inner, model, rank, world_size, **options), model


@pytest.mark.parametrize("case", ["join", "resume", "shards lost"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_sites_that_stop_at_different_steps_go_on_from_the_newest(start, recipe, case):
    shards = start(2)

    def first_life(rank):
        optimizer, model = enter(shards, recipe, rank, 2)
        fit(optimizer, model, (11, 20)[rank])
        saved = optimizer.state_dict(), digest(model.state_dict())
        optimizer.abandon()
        return saved

    def second_life(rank):
        options = {"job": "new"} if case == "shards lost" else {"if_exists": case}
        optimizer, model = enter(shards, recipe, rank, 2, **options)
        with optimizer:
            optimizer.load_state_dict(saved[rank][0])
            loaded = optimizer.steps, digest(model.state_dict())
            fit(optimizer, model, 30)
        return loaded, digest(model)

    saved = on_ranks(2, first_life)
    first, second = on_ranks(2, second_life)
    assert first == second
    assert first[0] == (20, saved[1][1])


@pytest.mark.parametrize("recipe", ["dgc", "delta", "gradient"])
def test_the_schedule_of_a_site_that_stopped_early_does_not_lead(start, recipe):
    shards = start(2)

    def life(rank, saved, until):
        model = torch.nn.ParameterList([torch.zeros(10)])
        sgd = torch.optim.SGD(model.parameters(), lr=1)
        options = {"outer_lr": 1, "local_steps": 1} if recipe == "delta" else {}
        optimizer = attach(shards, sgd, model, rank, 2, recipe=recipe, density=1, **options)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        if saved:
            optimizer.load_state_dict(saved[rank][0])
            schedule.load_state_dict(saved[rank][1])
        while optimizer.steps < until[rank]:
            before = model[0][0].item()
            model[0].grad = torch.ones(10)
            optimizer.step()
            schedule.step()
        state = optimizer.state_dict(), schedule.state_dict(), before - model[0][0].item()
        optimizer.abandon()
        return state

    saved = None
    for until in [(4, 14), (20, 20), (26, 26)]:  # The last life shows that the lag is saved.
        saved = on_ranks(2, partial(life, saved=saved, until=until))
        assert saved[1][2] == pytest.approx(0.9 ** (until[1] - 1), rel=0.1)


def test_states_that_the_shards_have_left_behind_set_nothing_back(start):
    shards = start(2)
    states = {}

    def life(rank, if_exists="join"):
        optimizer, model = enter(shards, "dgc", rank, 2, if_exists=if_exists)
        try:
            if rank in states:
                optimizer.load_state_dict(states[rank])
                return optimizer.steps, digest(model)
            fit(optimizer, model, 4 + rank)
            states[rank] = optimizer.state_dict()
            fit(optimizer, model, 9)
            return optimizer.steps, digest(model)
        except gradwire.Error as error:
            return str(error)
        finally:
            optimizer.abandon()

    reached = on_ranks(2, life)
    assert on_ranks(2, life) == reached
    # A rewind that is asked for needs one round to go to.
    workers = on_ranks(
        2, lambda rank: enter(shards, "dgc", rank, 2, if_exists="resume", timeout=SHORT_SECONDS)
    )

    def load(rank):
        with pytest.raises(gradwire.Error) as error, workers[rank][0] as optimizer:
            optimizer.load_state_dict(states[rank])
        return str(error.value)

    assert any("Load the same checkpoint" in message for message in on_ranks(2, load))


@pytest.fixture
def preempt():
    """Sends this process a SIGTERM that it handles, as a trainer that saves and stops does."""
    handled = []
    previous = signal.signal(signal.SIGTERM, lambda *_: handled.append(True))

    def send():
        os.kill(os.getpid(), signal.SIGTERM)
        wait_until(lambda: handled)

    yield send
    signal.signal(signal.SIGTERM, previous)


@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_closing_after_a_signal_leaves_the_job_to_be_resumed(start, preempt, recipe, with_state):
    shards = start(2)
    until = 7 if with_state else 8
    optimizer, model = enter(shards, recipe)
    with optimizer:
        fit(optimizer, model, until)
        preempt()
        state = optimizer.state_dict() if with_state else None
    assert job_status(shards[0])["state"] == "idle"

    optimizer, resumed = enter(shards, recipe)
    with optimizer:
        if with_state:
            optimizer.load_state_dict(state)
        assert (optimizer.steps, digest(resumed.state_dict())) == (until, digest(model))
        fit(optimizer, resumed, 12)
    assert job_status(shards[0])["state"] == "finished"
    optimizer, unbroken = enter(shards, recipe, job="unbroken")
    with optimizer:
        fit(optimizer, unbroken, 12)
    assert not with_state or digest(resumed) == digest(unbroken)


def test_status_names_the_ranks_that_a_restart_waits_for(start):
    (shard,) = start()
    optimizer, _ = enter([shard], "dgc", 0, 2)
    job = job_status(shard)
    assert (job["state"], 1 in job["waiting_for"]) == ("waiting", True)
    other, _ = enter([shard], "dgc", 1, 2)
    assert job_status(shard)["state"] == "training"
    optimizer.close()
    other.close()


def test_a_shard_that_is_an_old_copy_needs_a_state_or_the_users_word(start, tmp_path):
    shards = start(2)
    optimizer, model = enter(shards, "dgc", lease=SHORT_SECONDS)  # The old copy has its seat.
    fit(optimizer, model, 3)
    shards[1].stop()
    shutil.copytree(shards[1].data_dir, tmp_path / "old")
    shards[1].start()
    fit(optimizer, model, 12)
    state = optimizer.state_dict()
    optimizer.abandon()

    def restore_old_copy():
        shards[1].kill()
        shutil.rmtree(shards[1].data_dir)
        shutil.copytree(tmp_path / "old", shards[1].data_dir)
        shards[1].start()

    restore_old_copy()
    optimizer, stale = enter(shards, "dgc")
    with pytest.raises(
        gradwire.MismatchError, match=r"shard 1 .* round 3 .* round 12.*allow_stale"
    ):
        fit(optimizer, stale, 13)
    optimizer.abandon()
    assert [job_status(shard)["round"] for shard in shards] == [12, 3]
    optimizer, stale = enter(shards, "dgc", allow_stale=True)
    fit(optimizer, stale, 13)
    optimizer.abandon()

    restore_old_copy()
    optimizer, resumed = enter(shards, "dgc")
    with optimizer:
        optimizer.load_state_dict(state)
        assert digest(resumed) == digest(model)
        fit(optimizer, resumed, 13)


def test_a_gradient_job_that_has_lost_all_workers_needs_a_state_or_the_users_word(start):
    shards = start(2)
    optimizer, model = enter(shards, "gradient")
    fit(optimizer, model, 6)
    state = optimizer.state_dict()
    optimizer.abandon()

    for call in (gradwire.Optimizer.step, gradwire.Optimizer.close):
        optimizer, stale = enter(shards, "gradient")
        with pytest.raises(gradwire.MismatchError, match=r"no running worker has its weights"):
            call(optimizer)
        optimizer.abandon()
    optimizer, resumed = enter(shards, "gradient")
    optimizer.load_state_dict(state)
    assert digest(resumed) == digest(model)
    fit(optimizer, resumed, 8)
    optimizer.abandon()
    optimizer, stale = enter(shards, "gradient", allow_stale=True)
    with optimizer:
        fit(optimizer, stale, 9)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing")
@pytest.mark.parametrize("recipe", RECIPES)
def test_torch_distributed_checkpoint_saves_and_loads_every_ranks_state(start, tmp_path, recipe):
    shards = start(2)

    def work(rank):
        optimizer, model = enter(shards, recipe, rank, 2, if_exists="resume")
        folder = tmp_path / f"rank{rank}"
        with optimizer:
            resumes = folder.exists()
            if not resumes:
                fit(optimizer, model, 7)
                optimizer.zero_grad()
                optimizer.checkpoint()
            steps = optimizer.steps
            both = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))
            assert optimizer.steps == steps
            if resumes:
                dcp.load(both, checkpoint_id=folder, no_dist=True)
                set_state_dict(
                    model,
                    optimizer,
                    model_state_dict=both["model"],
                    optim_state_dict=both["optimizer"],
                )
            else:
                dcp.save(both, checkpoint_id=folder, no_dist=True)
                keys = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
                assert f"optimizer.param_groups.0.gradwire.rank{rank}" in keys
            assert optimizer.steps == 7
            fit(optimizer, model, 14)
        return digest(model)

    assert len({*on_ranks(2, work), *on_ranks(2, work)}) == 1


def test_a_run_resumes_though_its_scheduler_has_moved_beta1(start):
    shards = start()
    for beta1 in (0.95, 0.85):
        model = new_model()
        inner = torch.optim.AdamW(model.parameters(), betas=(beta1, 0.99))
        with attach(shards, inner, model, if_exists="resume") as optimizer:
            fit(optimizer, model, optimizer.steps + 4)
    assert optimizer.steps == 8
    with pytest.raises(gradwire.MismatchError, match="lookahead is 1 in this worker but 9"):
        attach(shards, inner, model, if_exists="resume", plan="near", lookahead=1)


def test_a_signal_of_long_ago_costs_the_last_steps_nothing(start, preempt):
    optimizer, model = enter(start(), "delta", density=1, local_steps=20)
    with optimizer:
        fit(optimizer, model, 2)
        preempt()
        fit(optimizer, model, 19)
        held = [p.detach().clone() for p in model.parameters()]
        optimizer.state_dict()
    torch.testing.assert_close(list(model.parameters()), held, rtol=0, atol=1e-6)


@pytest.mark.parametrize("recipe", ["dgc", "delta"])
def test_a_rank_whose_state_is_old_may_load_its_model_and_edit_it(start, recipe):
    shards = start()

    def first_life(rank):
        optimizer, model = enter(shards, recipe, rank, 2)
        fit(optimizer, model, (4, 8)[rank])
        saved = optimizer.state_dict(), copy.deepcopy(model.state_dict())
        optimizer.abandon()
        return saved

    def second_life(rank):
        optimizer, model = enter(shards, recipe, rank, 2)
        with optimizer:
            optimizer.load_state_dict(saved[rank][0])
            model.load_state_dict(saved[rank][1])
            if rank == 0:
                model[0].weight.data[:8] = 0
        return digest(model)

    saved = on_ranks(2, first_life)
    expected = copy.deepcopy(saved[1][1])
    expected["0.weight"][:8] = 0
    assert on_ranks(2, second_life)[0] == digest(expected)
