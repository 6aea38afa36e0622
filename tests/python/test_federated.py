"""Federated rounds through real shards. tests/federated has the faults and the deadlines."""

import copy
import re
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn

import gradwire
import make_fixture
from support import (
    MixedTypes,
    assert_close,
    cli,
    digest,
    get,
    job_status,
    loss_of,
    new_model,
    on,
    on_ranks,
)
from tools.processes import ROOT, servers


def normed(seed=0):
    model = new_model(seed)
    model.insert(1, nn.BatchNorm1d(64))
    return model


def host(shards, model, **options):
    """Rounds wait for a host's own clients for as long as it takes to push them."""
    defaults = {"num_users": 6, "frac": 0.5, "round_deadline": 0.01}
    return gradwire.Federation(model, **on(shards, **defaults | options))


def train_locally(model, round_, client):
    sgd = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    for epoch in range(1 + client % 3):
        sgd.zero_grad()
        loss_of(model, round_ * 3 + epoch, client).backward()
        sgd.step()


def play(federation, model, until, after_push=None):
    while federation.round < until:
        for client in federation.drawn:
            train_locally(model, federation.round, client)
            assert federation.push(client)
            if after_push and after_push():
                return
        federation.next_round()


def mean_of(tensors, weights):
    total = sum(weight * tensor.double() for weight, tensor in zip(weights, tensors, strict=True))
    return (total / sum(weights)).float()


def test_float64_and_complex_parameters_are_averaged(start):
    model, expected = MixedTypes(), MixedTypes()
    with host(start(), model, density=1, num_users=1, frac=1) as federation:
        play(federation, model, 1)
    train_locally(expected, 0, 0)
    assert_close(model, expected, 1e-6)


@pytest.mark.parametrize("weighted", [False, True])
def test_uncompressed_rounds_give_the_mean_of_the_local_models(start, tmp_path, weighted):
    shards, model = start(2), normed()
    with host(shards, model, density=1, weighted=weighted) as federation:
        for round_ in range(3):
            clients, local = federation.drawn, []
            for client in clients:
                train_locally(model, round_, client)
                local.append(copy.deepcopy(model.state_dict()))
                federation.report(loss=client)
                federation.push(client, samples=10 + 50 * client)
            assert federation.next_round() == 3
            weights = [10 + 50 * client if weighted else 1 for client in clients]
            for name, tensor in model.state_dict().items():
                mean = mean_of([each[name] for each in local], weights)
                if "running" in name:
                    assert torch.equal(tensor, mean)
                elif "tracked" in name:
                    assert tensor == local[0][name]
                else:
                    torch.testing.assert_close(tensor, mean, rtol=0, atol=3e-7)
        assert job_status(shards[0])["state"] == "training"
        federation.finish()

    status = job_status(shards[1])
    assert (status["state"], status["clients"], status["contributors"]) == ("finished", 6, 3)
    assert status["scalars"] == {"loss": pytest.approx(sum(clients) / 3)}
    for way in ("bytes_pushed", "bytes_pulled", "dense_bytes_pushed"):
        counted = sum(job_status(shard)[way] for shard in shards)
        assert federation.stats()[way] == pytest.approx(counted, rel=0.05)
    path = tmp_path / "model.safetensors"
    assert cli("export", "--servers", servers(shards), "--job", "j", path)[0] == 0
    assert digest(safetensors.torch.load_file(path)) == digest(model.state_dict())

    assert cli("import", "--servers", servers(shards), "--job", "copy", path)[0] == 0
    for seed in (1, 2):
        with host(shards, other := normed(seed), job="copy"):
            assert digest(other.state_dict()) == digest(model.state_dict())


def test_gradient_mode_is_sgd_with_lasting_momentum_that_leaves_buffers_alone(start):
    model, expected = normed(), normed()
    sgd = torch.optim.SGD(expected.parameters(), lr=0.1, momentum=0.9)
    options = {"recipe": "gradient", "density": 1, "outer_lr": 0.1, "outer_momentum": 0.9}
    with host(start(2), model, **options) as federation:
        with pytest.raises(gradwire.InvalidArgumentError, match="backward pass"):
            federation.push(federation.drawn[0])
        for round_ in range(5):
            sgd.zero_grad()
            means = []
            for client in federation.drawn:
                loss_of(model, round_, client).backward()
                means.append(model[1].running_mean.clone())
                federation.push(client, lr_factor=1 / (1 + round_))
                (loss_of(expected, round_, client) / 3).backward()
            federation.next_round()
            sgd.param_groups[0]["lr"] = 0.1 / (1 + round_)
            sgd.step()
            assert_close(model, expected, 1e-6)
            assert torch.equal(model[1].running_mean, mean_of(means, [1, 1, 1]))


def test_kills_of_shards_and_changes_of_host_change_no_bit(start, tmp_path):
    shards = start(2)
    options = {"density": 0.05, "outer_momentum": 0.5}
    with host(shards, calm := normed(), job="calm", **options) as federation:
        play(federation, calm, 6)

    for visit in range(6):
        model = normed(seed=visit)
        with host(shards, model, state_dir=tmp_path / "clients", **options) as federation:
            if visit in (1, 4):
                shards[visit % 2].kill()
                shards[visit % 2].start()
            play(federation, model, 6, lambda: visit < 5 and federation.stats()["pushes"] == 2)  # noqa: B023
    assert digest(model.state_dict()) == digest(calm.state_dict())


def test_hosts_that_start_together_agree_and_equal_one_host(start):
    shards = start(2)

    def work(rank):
        model = new_model(rank)
        with host(shards, model, client_id=[rank, rank + 3], round_deadline=600) as federation:
            first = digest(model) if federation.round == 0 else None
            play(federation, model, 5)
        return first, digest(model)

    firsts, lasts = zip(*on_ranks(3, work), strict=True)
    (first,) = set(firsts) - {None}
    (model,) = [each for seed in range(3) if digest(each := new_model(seed)) == first]
    with host(shards, model, job="alone") as federation:
        play(federation, model, 5)
    assert set(lasts) == {digest(model)}


def test_rounds_end_without_those_who_vanish(start):
    (shard,) = shards = start()
    model = new_model()
    with (
        host(shards, model, min_clients=2) as federation,
        host(shards, slow_model := new_model(), min_clients=2) as slow,
    ):
        first, second, third = federation.drawn
        for client in (first, second):
            train_locally(model, 0, client)
            federation.push(client)
        assert federation.next_round() == 2
        train_locally(slow_model, 0, third)
        assert not slow.push(third)
        before = digest(model)
        federation.skip(federation.drawn[0])
        assert (federation.next_round(), federation.round, digest(model)) == (0, 2, before)
    metrics = get(shard.http, "/metrics")
    for name, value in [("rounds_skipped_total", 1), ("late_pushes_total", 1), ("clients", 6)]:
        assert f'gradwire_{name}{{training_job="j"}} {value}\n' in metrics


def test_a_state_dir_of_a_run_that_the_shards_lack_is_named(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("HOME", str(tmp_path))
    for runs in (1, 2):
        model = normed()
        with gradwire.Federation(model, num_users=2, state_dir="~/clients") as federation:
            play(federation, model, 1)
        assert len(list((tmp_path / "clients").iterdir())) == runs
        assert capfd.readouterr().err.count("is of another run") == runs - 1


def test_the_embedded_shard_serves_narrow_frozen_and_tied_parameters():
    model = new_model().to(torch.bfloat16)
    model[0].bias.requires_grad_(False)
    model.tied = model[2].bias
    frozen, bias = model[0].bias.clone(), model.tied.detach().clone()
    with gradwire.Federation(model, num_users=2, frac=1, density=1) as federation:
        for client in federation.drawn:
            model.tied.data.fill_(client)
            federation.push(client)
            assert torch.equal(model.tied, bias)
        federation.next_round()
    assert torch.equal(model[2].bias, torch.full_like(bias, 0.5))
    assert torch.equal(model[0].bias, frozen)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_users": 0}, "num_users is 0, but must be at least 1"),
        ({"num_users": 10**6, "frac": 0.5}, "draw at most 4096 clients"),
        ({"frac": float("nan")}, "frac is nan"),
        ({"min_clients": 2}, "from 1 to the 1 clients that a round draws"),
        ({"client_id": 10}, "with num_users 10: client_id is 10"),
        ({"client_id": [1, 1]}, "lists 1 twice"),
        ({"client_id": "../1"}, "must be a whole number"),
        ({"frac": "half"}, "frac is 'half', but must be float"),
        ({"recipe": "dgc"}, "delta"),
        ({"quorum": 2}, "quorum is not an option of federated rounds"),
        ({"round_deadline": -1}, "round_deadline is -1"),
        ({"state_dir": "/dev/null/clients"}, "Choose another state_dir"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises((gradwire.Error, TypeError), match=re.escape(words)):
        gradwire.Federation(new_model(), **{"num_users": 10, **options})


def test_a_host_that_does_not_fit_the_job_is_refused(start):
    shards = start()
    with host(shards, normed()) as first:
        with pytest.raises(gradwire.MismatchError, match="seed is 1 in this worker but 0"):
            host(shards, normed(), seed=1)
        with pytest.raises(gradwire.MismatchError, match="num_batches_tracked"):
            host(shards, normed(), share_buffers=False)
        with pytest.raises(gradwire.MismatchError, match="being federated is false"):
            gradwire.Optimizer(torch.optim.SGD((m := normed()).parameters()), m, **on(shards))
        host(shards, normed(), seed=1, if_exists="replace").close()
        with pytest.raises(gradwire.FencedError):
            first.next_round()


def test_bad_pushes_and_damaged_files_lose_nothing(start, tmp_path):
    shards, options = start(), {"num_users": 2, "frac": 1}
    with host(shards, calm := normed(), job="calm", **options) as federation:
        play(federation, calm, 3)

    model = normed()
    with host(shards, model, state_dir=tmp_path / "clients", **options) as federation:
        play(federation, model, 1)
        with pytest.raises(gradwire.InvalidArgumentError, match="not in this host's client_id"):
            federation.push(2)
        for tensor in (model[0].weight.data, model[1].running_var):
            tensor[0] = torch.nan
            with pytest.raises(gradwire.NotFiniteError):
                federation.push(0)
            federation.sync()

        (folder,) = (tmp_path / "clients").iterdir()
        saved = (folder / "0.client").read_bytes()
        for damaged in (b"", saved[:-1], saved[:-1] + b"?", (folder / "1.client").read_bytes()):
            (folder / "0.client").write_bytes(damaged)
            with pytest.raises(gradwire.Error, match=r"0\.client\" cannot be used.*Delete it"):
                federation.push(0)
        (folder / "0.client").write_bytes(saved)
        (folder / "0.pushing.new").mkdir()
        with pytest.raises(gradwire.UnavailableError, match="cannot be written"):
            federation.push(0)
        (folder / "0.pushing.new").rmdir()
        play(federation, model, 2)
    with pytest.raises(gradwire.InvalidArgumentError, match="closed"):
        federation.next_round()

    (folder / "0.weights").write_bytes(saved)
    with host(shards, model := normed(1), state_dir=folder.parent, **options) as federation:
        play(federation, model, 3)
    assert digest(model.state_dict()) == digest(calm.state_dict())


def test_what_format_1_stored_of_a_job_and_its_clients_goes_on_and_reshards(start, tmp_path):
    fixture = ROOT / "tests/fixtures/v1/federated"
    shutil.unpack_archive(fixture / "store.tar.gz", tmp_path / "fleet")
    shutil.unpack_archive(fixture / "clients.tar.gz", tmp_path / "clients")
    expected = digest(safetensors.torch.load_file(fixture / "round8.safetensors"))
    shards = start(2)
    assert digest(make_fixture.federate(shards, tmp_path / "clients", 8)) == expected

    assert [shard.stop() for shard in shards] == [0, 0]
    sources = [shard.data_dir for shard in shards]
    assert cli("reshard", "--from", *sources, "--to", tmp_path / "new/shard0")[0] == 0
    shards = start(1, "new")
    assert digest(make_fixture.federate(shards, tmp_path / "clients", 8)) == expected
    assert digest(make_fixture.federate(shards, tmp_path / "clients", 9)) != expected
