"""What a trainer does to its weights outside the optimizer stands, as under DDP."""

import copy
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn

import gradwire
from schemes import SCHEMES, SGD, Scheme, plain_run
from support import adamw, assert_close, attach, cli, digest, fit, loss_of, new_model, on_ranks
from tools.processes import servers

DEFAULTS = {"dgc": partial(SGD, weight_decay=0.01), "delta": adamw}


@pytest.fixture(params=SCHEMES)
def scheme(request, start):
    return Scheme(request.param, start)


def exported(shards, folder, job="j"):
    path = folder / "model.safetensors"
    status, output = cli("export", "--servers", servers(shards), "--job", job, path)
    assert status == 0, output
    return safetensors.torch.load_file(path)


def clamp(model, step):
    for parameter in model.parameters():
        parameter.data.clamp_(-0.1, 0.1)


def clamp_by_assigning(model, step):
    for parameter in model.parameters():
        parameter.data = parameter.data.clamp(-0.1, 0.1)


def prune(model, step):
    model[0].weight.data[::2] = 0


def restart(model, step):
    if step == 10:
        model[2].weight.data.copy_(new_model(7)[2].weight)


def shrink(model, step):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.999)


def editing_run(optimizer, model, steps, edit, ranks=None, first=0):
    for step in range(first, steps):
        optimizer.zero_grad()
        each = ranks or [optimizer.rank]
        (sum(loss_of(model, step, rank) for rank in each) / len(each)).backward()
        optimizer.step()
        edit(model, step)


@pytest.mark.parametrize("edit", [clamp, clamp_by_assigning, prune, restart, shrink])
@pytest.mark.parametrize("name", ["dgc", "gradient"])
def test_uncompressed_it_is_one_process_that_edits(start, name, edit):
    scheme = Scheme(name, start)
    make = DEFAULTS.get(name, adamw)
    expected = new_model()
    editing_run(make(expected.parameters()), expected, 20, edit, [0, 1])
    model = scheme.run(partial(editing_run, steps=20, edit=edit), exact=True, make=make)
    assert_close(model, expected, 1e-5)


@pytest.mark.parametrize("steps", [200, 201])
def test_constraints_hold_at_the_end_on_every_rank_and_in_the_job(scheme, tmp_path, steps):
    def edit(model, step):
        clamp(model, step)
        prune(model, step)

    expected = new_model()
    editing_run(scheme.make(expected.parameters()), expected, steps, edit, range(4))
    model = scheme.run(partial(editing_run, steps=steps, edit=edit), world_size=4)
    assert max(parameter.abs().max() for parameter in model.parameters()) <= 0.1
    assert not model[0].weight[::2].any()
    assert loss_of(model, 999, 0) < 1.15 * loss_of(expected, 999, 0)
    assert digest(exported(scheme.shards, tmp_path, "run1")) == digest(model)


@pytest.mark.parametrize("name", DEFAULTS)
def test_one_ranks_new_weights_reach_the_others_and_the_shards(start, tmp_path, name):
    scheme = Scheme(name, start)
    fresh = torch.full([5, 64], 3.0)

    def work(optimizer, model):
        optimizer.param_groups[0]["lr"] = 1e-4
        plain_run(optimizer, model, 6)
        if optimizer.rank == 1:
            model[2].weight.data.copy_(fresh)
        plain_run(optimizer, model, 2)
        assert (model[2].weight - fresh).abs().max() < 0.1

    scheme.run(work)
    assert (exported(scheme.shards, tmp_path, "run1")["2.weight"] - fresh).abs().max() < 0.1


@pytest.mark.parametrize("name", ["dgc", "delta", "overlap"])
def test_a_tensor_costs_no_more_once_its_edits_have_ended(start, name):
    scheme = Scheme(name, start)

    def work(optimizer, model, reload):
        def is_followed():
            return "edited" in optimizer.state_dict()["gradwire"]["tensors"]["2.weight"]

        seen = []
        for steps, edits in ((4, True), (10, False), (30, False), (44, True), (2, True)):
            if edits:
                model[2].weight.data[0] = 0.25
            if reload:
                optimizer.load_state_dict(optimizer.state_dict())
            plain_run(optimizer, model, steps)
            seen.append(is_followed())
        assert seen == [True, True, False, True, True]

    runs = [scheme.run(partial(work, reload=each)) for each in (False, True)]
    assert digest(runs[0]) == digest(runs[1])


@pytest.mark.parametrize("name", ["dgc", "delta"])
def test_a_rank_whose_edits_have_ended_gets_anothers_last_ones(start, name):
    def work(optimizer, model):
        model[2].weight.data[0] = 0.25
        plain_run(optimizer, model, 40)
        if optimizer.rank == 1:
            model[2].weight.data[1] = 0.5

    assert Scheme(name, start).run(work)[2].weight[1].eq(0.5).all()


@pytest.mark.parametrize("steps", [0, 6, 7])
def test_weights_that_are_swapped_in_at_the_end_are_the_jobs(scheme, tmp_path, steps):
    averaged = new_model(3)

    def work(optimizer, model):
        plain_run(optimizer, model, steps)
        model.state_dict()
        model.load_state_dict(averaged.state_dict())

    assert digest(scheme.run(work)) == digest(averaged)
    assert digest(exported(scheme.shards, tmp_path, "run1")) == digest(averaged)


@pytest.mark.parametrize("by_assigning", [False, True])
def test_swapping_weights_out_and_back_changes_nothing(scheme, by_assigning):
    other = new_model(3)

    def swap(model, step):
        kept = [p.data if by_assigning else p.data.clone() for p in model.parameters()]
        for values in (list(other.parameters()), kept):
            for parameter, value in zip(model.parameters(), values, strict=True):
                if by_assigning:
                    parameter.data = value.data
                else:
                    parameter.data.copy_(value)
            if values is not kept:
                assert digest(model.eval().state_dict()) == digest(other)
                model.train()

    swapped = scheme.run(partial(editing_run, steps=8, edit=swap))
    assert digest(swapped) == digest(scheme.run(partial(plain_run, steps=8)))


def test_a_layer_that_is_zeroed_and_frozen_stays_zero(scheme):
    def work(optimizer, model):
        plain_run(optimizer, model, 9)
        model[2].bias.requires_grad_(False).zero_()
        plain_run(optimizer, model, 9)
        assert not model[2].bias.any()

    assert not scheme.run(work)[2].bias.any()


def test_an_edit_of_bfloat16_through_data_stands(scheme):
    def work(optimizer, model):
        for step in range(6):
            model[0].grad = torch.ones(8, dtype=torch.bfloat16)
            optimizer.step()
            if step == 2:
                model[0].data[:4] = 50

    model = scheme.run(work, lambda: nn.ParameterList([torch.ones(8)]).bfloat16(), exact=True)
    assert (model[0][:4] > 49).all()
    assert (model[0][4:] < 1).all()


def sharpness_aware(optimizer, model, steps, exactly=False):
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, step, optimizer.rank).backward()
        ascents = [0.05 * parameter.grad for parameter in model.parameters()]
        kept = copy.deepcopy(list(model.parameters()))
        with torch.no_grad():
            torch._foreach_add_(list(model.parameters()), ascents)
        optimizer.zero_grad()
        loss_of(model, step, optimizer.rank).backward()
        with torch.no_grad():
            torch._foreach_sub_(list(model.parameters()), ascents)
            if exactly:
                torch._foreach_copy_(list(model.parameters()), kept)
        optimizer.step()


@pytest.mark.parametrize("name", DEFAULTS)
def test_a_sharpness_aware_step_trains_and_stays_compressed(start, name):
    scheme = Scheme(name, start)
    pushed = []

    def measured(run, optimizer, model):
        run(optimizer, model, 10)
        before = optimizer.stats()["bytes_pushed"]
        run(optimizer, model, 100)
        pushed.append(optimizer.stats()["bytes_pushed"] - before)

    build = partial(new_model, width=512)
    plain = scheme.run(partial(measured, partial(sharpness_aware, exactly=True)), build)
    model = scheme.run(partial(measured, sharpness_aware), build)
    assert loss_of(model, 999, 0) < 1.1 * loss_of(plain, 999, 0)
    assert max(pushed[2:]) < 2 * min(pushed[:2])


@pytest.mark.parametrize("name", DEFAULTS)
def test_a_moving_average_in_a_parameter_follows_the_model(start, name):
    scheme = Scheme(name, start)

    def work(optimizer, pair):
        expected = [parameter.detach().clone() for parameter in pair[1].parameters()]
        for step in range(200):
            optimizer.zero_grad()
            loss_of(pair[0], step, optimizer.rank).backward()
            optimizer.step()
            for student, teacher, own in zip(
                *(m.parameters() for m in pair), expected, strict=True
            ):
                teacher.data.lerp_(student.data, 0.1)
                own.lerp_(student.data, 0.1)
        for teacher, own in zip(pair[1].parameters(), expected, strict=True):
            assert (teacher - own).norm() <= 0.1 * own.norm()

    pair = scheme.run(work, lambda: nn.ModuleList([new_model(), new_model().requires_grad_(False)]))
    assert loss_of(pair[1], 999, 0) < loss_of(new_model(), 999, 0) / 2


@pytest.mark.parametrize("name", DEFAULTS)
def test_an_embedding_that_renormalizes_itself_trains(start, name):
    scheme = Scheme(name, start)
    scheme.compressed = {"density": 0.3}  # The model has 41 weights.
    first = nn.Sequential(nn.Embedding(9, 4, max_norm=0.5), nn.Linear(4, 1))

    def loss(model, step, rank):
        return (model(torch.arange(rank * 4, rank * 4 + 5)) - 1).square().mean()

    model = scheme.run(partial(plain_run, steps=200, loss=loss), lambda: copy.deepcopy(first))
    assert model[0].weight.norm(dim=1).max() < 0.55
    assert loss(model, 0, 0) + loss(model, 0, 1) < 0.1


def test_weights_loaded_before_the_first_step_stand(scheme):
    def work(optimizer, model):
        model.load_state_dict(new_model(1).state_dict())
        plain_run(optimizer, model, 6)

    expected = scheme.run(partial(plain_run, steps=6), partial(new_model, 1), exact=True)
    assert_close(scheme.run(work, exact=True), expected, 0.03 if scheme.name == "overlap" else 1e-5)


def test_a_joiner_that_loads_an_old_model_does_not_set_the_job_back(scheme):
    reached = scheme.run(partial(plain_run, steps=20), world_size=1)
    model = new_model()
    options = {**scheme.compressed, "job": "run1", "if_exists": "resume"}
    with attach(scheme.shards, scheme.make(model.parameters()), model, **options) as optimizer:
        model.load_state_dict(new_model().state_dict())
        with pytest.raises(gradwire.MismatchError, match="would set the whole job back"):
            plain_run(optimizer, model, 1)
        assert digest(model) == digest(reached)
        sharpness_aware(optimizer, model, 2)


@pytest.mark.parametrize("name", DEFAULTS)
def test_with_edits_a_rerun_has_the_same_bits_though_shards_die(start, name):
    shards = start(2, flags=["--checkpoint-interval", 0.05])
    saved = {}

    def edit(model, step):
        shrink(model, step)
        prune(model, step)

    def work(rank):
        model = new_model(rank)
        resumed = rank in saved
        inner = DEFAULTS[name](model.parameters())
        options = {"if_exists": "resume", "density": 0.05, "warmup_steps": 0}
        with attach(shards, inner, model, rank, 2, **options) as optimizer:
            if resumed:
                optimizer.load_state_dict(saved[rank][1])
                model.load_state_dict(saved[rank][0])
            else:
                editing_run(optimizer, model, 7, edit)
                assert optimizer.checkpoint()
                saved[rank] = copy.deepcopy(model.state_dict()), optimizer.state_dict()
            for first, shard in ((7, shards[0]), (12, shards[1])):
                editing_run(optimizer, model, first + 5, edit, first=first)
                if resumed and rank == 0:
                    shard.kill()
                    shard.start()
            fit(optimizer, model, 24)
        return digest(model)

    assert len({*on_ranks(2, work), *on_ranks(2, work)}) == 1


def test_an_edit_after_the_last_step_costs_the_other_tensors_no_step(start):
    model = new_model()
    with attach(start(), adamw(model.parameters()), model, density=1, local_steps=10) as optimizer:
        editing_run(optimizer, model, 19, lambda *_: model[2].weight.data.clamp_(-0.1, 0.1))
        held = [p.detach().clone() for p in model.parameters()]
    torch.testing.assert_close(list(model.parameters()), held, rtol=0, atol=1e-6)
    assert model[2].weight.abs().max() == torch.tensor(0.1)
