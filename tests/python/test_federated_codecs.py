"""Named codecs, layer-wise DGC and quantized downloads in federated rounds, on real shards."""

import re

import pytest
import torch
from torch import nn

import gradwire
from support import digest, new_model
from test_federated import host, play
from tools.processes import fleet


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    with fleet(tmp_path_factory.mktemp("fleet"), 2) as running:
        yield running


def filters(*sizes):
    """4-D parameters that start at zero, listed against the order of their names."""
    zeros = [(f"w{9 - i}", nn.Parameter(torch.zeros(1, 1, 1, n))) for i, n in enumerate(sizes)]
    return nn.ParameterDict(zeros)


def aggregate(federation, model, *changes):
    """Plays a round in which each client has moved every parameter down by its change."""
    before = [parameter.detach().clone() for parameter in model.parameters()]
    for client, change in zip(federation.drawn, changes, strict=True):
        for parameter in model.parameters():
            parameter.data -= torch.tensor(change)
        federation.push(client)
    federation.next_round()
    return [
        (old - new).flatten().tolist() for old, new in zip(before, model.parameters(), strict=True)
    ]


def test_layerwise_divides_by_the_senders_but_averages_the_listed_and_flat_layers(shards):
    model = filters(3, 3)
    model["bias"] = nn.Parameter(torch.zeros(3))
    options = {"codec": "layerwise", "percentage": 67, "full_update_layers": [1]}
    with host(shards, model, job="senders", num_users=2, frac=1, **options) as federation:
        steps = aggregate(federation, model, [4.0, 0, 0], [2.0, 0, -6])
    assert steps == [[3, 0, -6], [3, 0, -3], [3, 0, -3]]


def test_layerwise_damps_what_it_defers_while_the_client_rests(shards, tmp_path):
    options = {"codec": "layerwise", "percentage": 50, "momentum": 0.5, "state_dir": tmp_path}
    steps = []
    for change in ([4.0, 3], [4.0, 3], [0.0, 1]):
        with host(shards, model := filters(2), job="damps", num_users=1, **options) as federation:
            steps += aggregate(federation, model, change)
    assert steps == [[4, 0], [0, 4.5], [2, 0]]


def codec_names():
    with pytest.raises(gradwire.InvalidArgumentError) as refusal:
        gradwire.Federation(new_model(), num_users=1, codec="?")
    return re.findall(r"\w+", str(refusal.value).split("one of")[1])


PAIRS = [(codec, None) for codec in codec_names() if codec != "powersgd"]
PAIRS += [("topk", "dgc"), ("randomk", "layerwise"), ("qsgd", "residual"), ("topk", "none")]


@pytest.mark.parametrize(("codec", "memory"), PAIRS)
def test_all_that_a_codec_keeps_belongs_to_the_client(shards, tmp_path, codec, memory):
    """One host of both clients must match a new host for each turn."""
    options = {"codec": codec, "memory": memory, "num_users": 2, "frac": 1}
    with host(shards, together := new_model(), job=f"{codec} {memory}", **options) as federation:
        play(federation, together, 2)
    options |= {"job": f"{codec} {memory} apart", "state_dir": tmp_path}
    for client in (0, 1, 0, 1):
        with host(shards, model := new_model(), client_id=client, **options) as federation:
            play(federation, model, 2, after_push=lambda: True)
    with host(shards, model, **options):
        assert digest(model) == digest(together) != digest(new_model())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"codec": "powersgd"}, "the codec powersgd needs two exchanges"),
        ({"codec": "dgc", "gradient_clipping": 1}, "gradient_clipping needs two exchanges"),
        ({"codec": "layerwise", "full_update_layers": [4]}, "the model has 4 parameters"),
        ({"first_download": "int3"}, "first_download: .*normfloat4"),
    ],
)
def test_what_cannot_work_is_refused_by_name(options, words):
    with pytest.raises(gradwire.InvalidArgumentError, match=words):
        gradwire.Federation(new_model(), num_users=10, **options)


@pytest.mark.parametrize(("memory", "second"), [("residual", 1.5), ("dgc", 1)])
def test_gradient_mode_adds_momentum_unless_the_memory_has_some(shards, memory, second):
    options = {"codec": "topk", "memory": memory, "density": 1, "recipe": "gradient", "outer_lr": 1}
    with host(shards, model := filters(1), job=memory, num_users=1, **options) as federation:
        for _ in range(2):
            model["w9"].sum().backward()
            federation.push(0)
            federation.next_round()
    assert model["w9"].item() == -1 - second


@pytest.mark.parametrize(
    ("kind", "size", "error"),
    [
        ("float16", 0.51, 1e-3),
        ("blockwise8", 0.26, 0.02),
        ("float4", 0.15, 0.2),
        ("NormFloat4", 0.15, 0.15),
    ],
)
def test_a_quantized_first_download_leaves_the_others_exact(shards, tmp_path, kind, size, error):
    options = {"job": kind, "num_users": 2, "frac": 1, "density": 0.01}
    slow = {**options, "client_id": 1, "first_download": kind, "state_dir": tmp_path}
    exact, rough = new_model(0, width=4000), new_model(1, width=4000)
    for model in (exact, rough):
        model.mask = nn.Parameter(torch.full([64], -torch.inf), requires_grad=False)
    dense = 4 * sum(parameter.numel() for parameter in exact.parameters())

    def distance():
        return ((rough[0].weight - exact[0].weight).norm() / exact[0].weight.norm()).item()

    with host(shards, exact, client_id=0, **options) as member:
        for round_ in range(2):
            with host(shards, rough, **slow) as visitor:
                assert visitor.stats()["bytes_pulled"] < (0.03 if round_ else size) * dense
                assert not visitor.exact
                assert 0 < distance() < error
                play(visitor, rough, round_ + 1, after_push=lambda: True)
            play(member, exact, round_ + 1)
        with host(shards, rough, **slow) as visitor:
            assert torch.equal(rough.mask, exact.mask)
            visitor.sync()
            assert visitor.exact
        assert member.exact
        assert digest(rough) == digest(exact)
