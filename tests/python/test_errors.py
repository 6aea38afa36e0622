"""Each mistake gets its cause and its remedy, and leaves the shards as they were."""

import signal
import threading

import pytest
import torch

import gradwire
from support import (
    SHORT_SECONDS,
    cli,
    digest,
    fit,
    job_status,
    join,
    loss_of,
    new_model,
    new_sgd,
    train,
    wait_until,
)
from tools.processes import servers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"density": 1000}, "density is 1000, but must be the fraction kept"),
        ({"pull_density": float("nan")}, "pull_density is nan"),
        ({"value_bits": 3}, "value_bits is 3, but must be 2, 4, 8, 16 or 32"),
        ({"warmup_steps": -1}, "warmup_steps is -1, but must be at least 0"),
        ({"warmup_coeff": [0.5, 0.1], "warmup_epochs": 3}, "one for each of warmup_epochs"),
        ({"recipe": "zip"}, "must be one of dgc, dgc-paper, delta, gradient, auto"),
        ({"recipe": "dgc", "local_steps": 4}, "local_steps is 4"),
        ({"sample_ratio": 0.1}, "unless per_tensor"),
        ({"quorum": 2, "max_staleness": 1}, "0 with a quorum"),
        ({"if_exists": "overwrite"}, "one of join, resume, replace"),
        ({"rank": 2, "world_size": 2}, "rank is 2, from the options, but must be from 0 to 1"),
        ({"world_size": 2}, "this process does not know which it is"),
        ({"timeout": 0}, "timeout is 0"),
        ({"servers": "127.0.0.1:1"}, "GRADWIRE_JOB"),
        ({"servers": "127.0.0.1", "job": "j"}, "has no port"),
        ({"job": "a\nb"}, "control characters"),
    ],
)
def test_a_bad_option(options, message):
    model = new_model()
    with pytest.raises(gradwire.InvalidArgumentError, match=message):
        gradwire.Optimizer(new_sgd(model), model, **options)


def test_a_misspelt_or_mistyped_option():
    model = new_model()
    with pytest.raises(TypeError, match="Did you mean 'density'"):
        gradwire.options.to_native({"compress_ratio": 0.1})
    with pytest.raises(TypeError, match="Did you mean 'density'"):
        gradwire.Optimizer(new_sgd(model), model, densty=0.1)
    with pytest.raises(TypeError, match="density is '0.1', but must be float"):  # noqa: RUF043
        gradwire.Optimizer(new_sgd(model), model, density="0.1")


def test_what_gradwire_cannot_train():
    model = new_model()
    with pytest.raises(gradwire.InvalidArgumentError, match="not the model's"):
        gradwire.Optimizer(new_sgd(model), model[0])
    with pytest.raises(gradwire.InvalidArgumentError, match="float8_e5m2, which gradwire cannot"):
        gradwire.Optimizer(new_sgd(model), model.to(torch.float8_e5m2))


def test_a_model_in_ddp_without_a_server(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(new_model())
        with pytest.raises(gradwire.InvalidArgumentError, match="Remove the wrapper"):
            gradwire.DecentralizedOptimizer(new_sgd(model), model)
    finally:
        dist.destroy_process_group()


def test_settings_from_the_environment_as_people_type_them(start, monkeypatch):
    first, second = start(2)
    monkeypatch.setenv("GRADWIRE_SERVERS", f" TCP://{first.address} , {second.address},\r\n")
    monkeypatch.setenv("GRADWIRE_JOB", "my job\r\n")
    monkeypatch.setenv("RANK", " 0\r")
    model = new_model()
    gradwire.Optimizer(new_sgd(model), model, recipe=" DGC_Paper", if_exists="Join").close()
    assert job_status(second, "my job")["state"] == "finished"


def test_a_worker_that_does_not_fit_is_refused_and_the_run_goes_on(start):
    shards = start(2)

    def intrude(step):
        if step != 3:
            return
        for options, message in [
            ({"model": new_model(width=8)}, r'"0.bias" has shape \[8\] in this worker but \[64\]'),
            ({"density": 0.5}, "density is 0.5 in this worker but 0.05 in the job.*same model"),
            ({"servers": servers(shards[::-1])}, "is shard 1 of 2, but is listed as shard 0 of 2"),
            ({"servers": [shards[0].address]}, "listed as shard 0 of 1. List all"),
            ({}, "another live process has rank 0"),
        ]:
            with pytest.raises(gradwire.MismatchError, match=message):
                join(shards, **options)

    assert train(shards, 1, 6, intrude, lease=10) == train(shards, 1, 6, job="calm")


def test_a_nan_gradient_changes_nothing(start):
    shards = start()
    optimizer, model = join(shards)
    with optimizer:
        fit(optimizer, model, 3)
        loss_of(model, 0, 0).backward()
        model[2].weight.grad[1, 1] = torch.nan
        with pytest.raises(gradwire.NotFiniteError, match=r'"2.weight" holds NaN.*learning rate'):
            optimizer.step()
        fit(optimizer, model, 6)
    assert digest(model) == train(shards, 1, 6, job="calm")


@pytest.fixture
def closed_port(port):
    return f"127.0.0.1:{port}"


def test_an_absent_server(closed_port):
    message = f"shard 0 at {closed_port} has shown no sign of life.*nothing accepts.*gradwire serve"
    with pytest.raises(gradwire.UnavailableError, match=message):
        join([], servers=closed_port, timeout=0.5)
    status, output = cli("status", "--servers", closed_port, "--timeout", 0.3)
    assert status == 1
    assert closed_port in output


def test_ctrl_c_ends_a_wait(closed_port):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        join([], servers=closed_port)


def test_an_absent_rank_0_and_a_stuck_rank(start):
    shards = start()
    with pytest.raises(gradwire.UnavailableError, match='rank 0 has not created job "j"'):
        join(shards, rank=1, world_size=2, timeout=SHORT_SECONDS)
    optimizer, model = join(shards, world_size=2, round_timeout=SHORT_SECONDS)
    stuck, _ = join(shards, rank=1, world_size=2)
    with pytest.raises(gradwire.UnavailableError, match=r"ranks \[1\] to push"), optimizer:
        fit(optimizer, model, 1)
    stuck.close()


@pytest.mark.parametrize("flag", ["--listen", "--http"])
def test_a_port_in_use(start, tmp_path, flag):
    (shard,) = start()
    taken = shard.address if flag == "--listen" else shard.http
    places = {"--listen": "127.0.0.1:0", "--data-dir": tmp_path / "new", flag: taken}
    status, output = cli("serve", *(word for pair in places.items() for word in pair))
    assert status == 1
    assert f"{taken}: Address already in use" in output
    assert f"choose another with {flag}" in output
    assert not (tmp_path / "new").exists()
    train([shard], 1, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shard", 2, "--shards", 2], "there is no shard 2 of 2"),
        (["--shard", "010", "--shards", "09"], "there is no shard 10 of 9"),
        (["--shards", 0], "--shards"),
        (["--data-dir", "~/store"], "only a shell expands"),
        (["--durability", "maybe"], "journal,checkpoints"),
        (["--checkpoint-interval", "nan"], "--checkpoint-interval"),
        (["--listen", "7600"], "has no port"),
        (["--listen", "0.0.0.0:0"], "--insecure"),
        (["--token-file", "/nonexistent"], "cannot be read"),
        (["--colour"], "--colour"),
    ],
)
def test_a_bad_flag(flags, message):
    status, output = cli("serve", *flags, env={"GRADWIRE_LISTEN": "127.0.0.1:0"})
    assert status in (1, 2)
    assert message in output


def test_a_signal_handler_that_uses_the_optimizer_in_mid_step(start):
    shards = start()
    optimizer, model = join(shards, world_size=2)
    other, _ = join(shards, rank=1, world_size=2)
    refused = []

    def handler(*_):
        for call in (optimizer.checkpoint, optimizer.state_dict, optimizer.close):
            with pytest.raises(gradwire.InvalidArgumentError, match="set a flag"):
                call()
            refused.append(call)
        other.close()

    def signal_in_mid_step():
        wait_until(lambda: job_status(shards[0])["waiting_for"] == [1])
        signal.raise_signal(signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, handler)
    threading.Thread(target=signal_in_mid_step).start()
    with optimizer:
        fit(optimizer, model, 1)
    signal.signal(signal.SIGUSR1, previous)
    assert (len(refused), optimizer.round) == (3, 1)


def test_a_model_that_has_moved_cannot_step_but_can_close(start):
    (shard,) = start()
    optimizer, model = join([shard])
    model.half()
    with pytest.raises(
        gradwire.InvalidArgumentError, match="moved to another device, type or shape"
    ):
        optimizer.step()
    optimizer.close()
    assert job_status(shard)["state"] == "finished"
