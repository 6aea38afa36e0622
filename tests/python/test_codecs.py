"""Named codecs through real shards. tests/compression/codecs has each one's own arithmetic."""

import io
import threading

import pytest
import torch
from torch import nn

import gradwire
from gradwire import _core
from support import attach, digest, fit, job_status, loss_of, new_model, new_sgd, on_ranks

CLIPPING = {"codec": "dgc", "gradient_clipping": True, "pull_density": 0.1}
METHODS = [
    *({"codec": name} for name in _core.codec_names()),
    CLIPPING,
    {"codec": "qsgd", "quantize_level": 2, "is_biased": True, "memory": "residual"},
    {"codec": "powersgd", "compress_rank": 3, "memory": "none"},
    {"codec": "signum", "recipe": "delta", "outer_lr": 0.01, "outer_momentum": 0.5},
    {"codec": "topk", "memory": "dgc", "recipe": "delta", "overlap": True, "residual_share": 0.5},
    {"memory": "layerwise", "recipe": "delta", "pull_codec": "natural"},
    {"codec": "efsignsgd", "recipe": "delta", "pull_codec": "randomk"},
    {"recipe": "delta", "pull_codec": "normfloat4"},
]


def convolutional(seed):
    """It takes what support.loss_of gives."""
    conv = nn.utils.skip_init(nn.Conv2d, 1, 10, 3)
    generator = torch.Generator().manual_seed(seed)
    for parameter in conv.parameters():
        nn.init.normal_(parameter, std=0.3, generator=generator)
    pooled = nn.Sequential(nn.Unflatten(1, (1, 4, 5)), conv, nn.AvgPool2d((1, 3)), nn.Flatten())
    return nn.Sequential(pooled, new_model(seed))


@pytest.mark.parametrize("part", range(3))
def test_a_rerun_from_a_checkpoint_has_the_same_bits_though_shards_die(start, part):
    """The jobs run side by side, so that each death of a shard tests them all."""
    shards = start(2)
    methods = METHODS[part::3]
    saved = {}

    def kill_shards():
        for shard in shards:
            shard.kill()
            shard.start()

    halfway = threading.Barrier(len(methods), kill_shards)

    def work(thread):
        job, rank = divmod(thread, 2)
        resumed = thread in saved
        model = convolutional(rank + resumed)
        options = {"job": f"j{job}", "if_exists": "resume", **methods[job]}
        with attach(shards, new_sgd(model), model, rank, 2, **options) as optimizer:
            if resumed:
                optimizer.load_state_dict(torch.load(io.BytesIO(saved[thread]), weights_only=True))
            else:
                fit(optimizer, model, 3, rate=0.01)
                assert optimizer.checkpoint()
                torch.save(optimizer.state_dict(), file := io.BytesIO())
                saved[thread] = file.getvalue()
            assert optimizer.steps == 3
            fit(optimizer, model, 6, rate=0.01)
            if resumed and rank == 0:
                halfway.wait(60)
            fit(optimizer, model, 10, rate=0.01)
        return digest(model)

    first, second = (on_ranks(2 * len(methods), work) for _ in range(2))
    runs = [first[::2], first[1::2], second[::2], second[1::2]]
    assert [m for m, *digests in zip(methods, *runs, strict=True) if len(set(digests)) > 1] == []
    assert len(set(runs[0])) == len(methods)
    assert {job_status(s, f"j{i}")["reseeds"] for s in shards for i in range(len(methods))} == {0}


def steps_of(shards, gradients, steps=1, **options):
    """With SGD at a rate of 1 from zero, so the weights are minus the sum of the aggregates.

    `gradients` has each rank's by name, or None if it passes. Returns that sum, and the stats.
    """

    def work(rank):
        shapes = next(filter(None, gradients))
        model = nn.ParameterDict([(name, torch.zeros_like(g)) for name, g in shapes.items()])
        sgd = torch.optim.SGD(model.parameters(), lr=1)
        with attach(shards, sgd, model, rank, len(gradients), **options) as optimizer:
            before = optimizer.stats()
            for _ in range(steps):
                for name, gradient in (gradients[rank] or {}).items():
                    model[name].grad = gradient.clone()
                optimizer.found_inf = gradients[rank] is None
                optimizer.step()
            stats = optimizer.stats()
            stats |= {k: stats[k] - before[k] for k in stats if "bytes" in k}
        return {name: -weights.detach() for name, weights in model.items()}, stats

    results = on_ranks(len(gradients), work)
    assert len({digest(total) for total, _ in results}) == 1
    return results[0]


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_the_shards_reduce_by_the_codecs_rule(start):
    shards = start(2)

    g = [normal(rank, 400_000) for rank in range(4)]
    total, stats = steps_of(shards, [{"w": each} for each in g], 2, job="vote", codec="SignSGD")
    vote = torch.where(sum(each.sign() for each in g) >= 0, 1.0, -1.0)
    assert torch.equal(total["w"], 2 * vote)
    for way in ("pushed", "pulled"):
        assert 29 < stats[f"dense_bytes_{way}"] / stats[f"bytes_{way}"] < 32
    options = {"codec": "signsgd", "recipe": "delta", "local_steps": 1, "outer_lr": 0.25}
    total, _ = steps_of(shards, [{"w": each} for each in g], job="stepped", **options)
    assert torch.equal(total["w"], vote / 4)

    g = [{"w": torch.tensor([3.0, -1, 1, -5])}, {"w": torch.tensor([1.0, 1, -1, -1])}]
    total, _ = steps_of(shards, g, job="ef", codec="efsignsgd", lr=0.5, pull_codec="none")
    assert total["w"].tolist() == [1.75, -0.75, 0.75, -1.75]

    # Since that rate is a power of two, it cancels exactly, in every later step too.
    scaled, plain = (
        steps_of(shards, g, 5, job=options["codec"], **options)[0]["w"]
        for options in ({"codec": "efsignsgd", "lr": 0.125}, {"codec": "sign"})
    )
    assert torch.equal(scaled, plain)

    # "z" is first in the model, but last in the order of names.
    rows = torch.tensor([[4.0, 0, 0], [2, 1, -6]])
    g = [{"z": r.view(1, 1, 1, 3), "conv": r.view(1, 1, 1, 3), "linear": r[None]} for r in rows]
    total, _ = steps_of(shards, g, codec="layerwise", percentage=67, full_update_layers=[0])
    assert total["conv"].flatten().tolist() == [3, 0, -6]
    assert total["z"].flatten().tolist() == total["linear"].flatten().tolist() == [3, 0.5, -3]


def test_a_compressed_pull_loses_nothing_for_good(start):
    gradients = [{"w": normal(rank, 5000)} for rank in range(2)]
    mean = (gradients[0]["w"] + gradients[1]["w"]) / 2
    total, stats = steps_of(start(2), gradients, 30, codec="none", pull_codec="float4")
    assert (total["w"] / 30 - mean).abs().max() < 0.03  # One step alone is off by up to 0.4.
    assert stats["bytes_pulled"] < stats["bytes_pushed"] / 4


def test_two_rounds_make_one_step_even_for_a_worker_that_passes(start):
    shards = start(2)
    matrices = [normal(rank, 300, 1) @ normal(rank + 2, 1, 400) for rank in range(2)]
    gradients = [*({"w": m, "b": m[0].clone()} for m in matrices), None]
    total, stats = steps_of(shards, gradients, 3, codec="powersgd", compress_rank=2)
    mean = (matrices[0] + matrices[1]) / 2
    torch.testing.assert_close(total["w"], 3 * mean, atol=1e-4, rtol=0)
    torch.testing.assert_close(total["b"], 3 * mean[0])
    assert (stats["steps"], stats["round"]) == (3, 6)
    assert stats["dense_bytes_pushed"] == 3 * 4 * (300 * 400 + 400)
    assert 50 < stats["last_compression_ratio"] < (300 * 400 + 400) / (2 * 700 + 400)

    gradients = [{"w": torch.tensor([-7.0, 0])}, {"w": torch.tensor([0.0, 1])}, None]
    options = {"codec": "topk", "memory": "dgc", "density": 1, "gradient_clipping": True}
    total, _ = steps_of(shards, gradients, job="clipped", **options)
    assert total["w"].tolist() == [-2.5, 0.5]


def test_workers_that_join_in_the_middle_of_a_step_skip_it(start):
    shards = start(2)

    def enter(rank, world_size):
        model = nn.ParameterDict({"w": torch.full([100, 1], float(rank))})
        sgd = torch.optim.SGD(model.parameters(), lr=1)
        options = {"codec": "powersgd", "if_exists": "resume"}
        return attach(shards, sgd, model, rank, world_size, **options), model["w"]

    optimizer, weights = enter(0, 1)
    weights.grad = torch.full_like(weights, 1e38)  # Only the second factor overflows.
    with pytest.raises(gradwire.NotFiniteError, match="overflowed"):
        optimizer.step()
    optimizer.abandon()
    joined = threading.Barrier(2)

    def work(rank):
        optimizer, weights = enter(rank, 2)
        with optimizer:
            assert (optimizer.round, optimizer.steps) == (1, 0)
            joined.wait(60)
            for _ in range(3):
                weights.grad = torch.full_like(weights, 1 + 2 * rank)
                optimizer.step()
            assert optimizer.steps == 3
        return weights.detach()

    first, second = on_ranks(2, work)
    assert torch.equal(first, second)
    torch.testing.assert_close(first, torch.full([100, 1], -4.0))


def test_workers_stay_equal_when_a_shard_loses_a_step_of_two_rounds(start):
    shards = start(2, flags=["--durability", "checkpoints"])

    def work(rank):
        model = new_model(rank)
        with attach(shards, new_sgd(model), model, rank, 2, codec="powersgd") as optimizer:
            for step in range(8):
                if (rank, step) == (0, 3):
                    shards[1].kill()
                    shards[1].start()
                optimizer.zero_grad()
                loss_of(model, step, rank).backward()
                optimizer.step()
            assert optimizer.steps == 8
        return digest(model)

    assert len(set(on_ranks(2, work))) == 1
    assert job_status(shards[1])["reseeds"] == 1


def test_other_codecs_and_knobs_are_refused(start):
    shards = start()

    def enter(rank=0, **options):
        model = new_model()
        return attach(shards, new_sgd(model), model, rank, 1 + rank, **options)

    with enter(codec="qsgd"):
        with pytest.raises(gradwire.MismatchError, match="codec is sign in this worker but qsgd"):
            enter(1, codec="sign")
        with pytest.raises(gradwire.MismatchError, match=r"quantum_num=3 in this .*=127 in the"):
            enter(1, codec="qsgd", quantum_num=3)


@pytest.mark.parametrize(
    ("saved", "loaded", "message"),
    [
        ({"codec": "qsgd"}, {"codec": "signum"}, "codec=qsgd.*codec=signum"),
        (
            {"codec": "qsgd", "memory": "residual"},
            {"codec": "sign", "memory": "residual"},
            "codec=qsgd.*codec=sign ",
        ),
        # Both have a momentum and a residual, but only one has the learning rate in them.
        ({"recipe": "dgc"}, {"codec": "topk", "memory": "dgc"}, 'recipe=dgc".*memory=dgc'),
    ],
)
def test_a_state_of_another_method_is_refused_by_name(start, saved, loaded, message):
    shards = start()
    first, second = new_model(), new_model()
    with attach(shards, new_sgd(first), first, 0, 1, job="first", **saved) as optimizer:
        state = optimizer.state_dict()
    with attach(shards, new_sgd(second), second, 0, 1, job="second", **loaded) as optimizer:
        with pytest.raises(gradwire.MismatchError, match=message):
            optimizer.load_state_dict(state)
        loss_of(second, 0, 0).backward()
        optimizer.step()
        assert optimizer.steps == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codec": "qsdg"}, "must be one of none, fp16, float16, topk, randomk"),
        ({"codec": "qsgd", "density": 0.1}, '"density" is not a knob of the codec qsgd'),
        ({"codec": "qsgd", "quantum_num": 0}, "quantum_num is 0"),
        ({"codec": "topk", "warmup_steps": 9}, "warmup_steps is for a recipe's own selection"),
        ({"pull_codec": "sign", "pull_overshoot": 0.5}, "pull_overshoot is for"),
        ({"lr": 0.1}, '"lr" is for a codec or a memory, but none is named'),
        ({"codec": "topk", "recipe": "dgc"}, "take no codec"),
        ({"codec": "powersgd", "local_steps": 4}, "powersgd needs two exchanges"),
        ({**CLIPPING, "recipe": "delta"}, "gradient_clipping needs two exchanges"),
        ({"codec": "qsgd", "residual_share": 0.5}, "must be 0 with the memory none"),
        ({"codec": "layerwise", "full_update_layers": [4]}, "the model has 4 parameters"),
        ({"codec": "layerwise", "full_update_layers": [-1]}, "must be at least 0"),
    ],
)
def test_a_setting_that_cannot_work_is_named(options, message):
    model = new_model()
    with pytest.raises(gradwire.InvalidArgumentError, match=message):
        gradwire.Optimizer(new_sgd(model), model, **options)


def test_every_knob_is_a_typed_keyword():
    assert set(_core.knob_names()) <= set(gradwire.Options.__annotations__)
    model = new_model()
    with pytest.raises(TypeError, match="quantum_num is '15', but must be int"):
        gradwire.Optimizer(new_sgd(model), model, codec="qsgd", quantum_num="15")
