"""The images, as Podman builds and runs them."""

import re
import signal
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from containers import RESTRICTED, inspect, needs_podman, private_store, run, running
from support import digest, job_status, join, train, wait_until
from tools import images
from tools.processes import new_token, output_of

pytestmark = [pytest.mark.long, needs_podman]

USER = 10001


@pytest.fixture(scope="module")
def build():
    def build_image(name):
        image = images.build(name, base)
        size, base_size = images.megabytes(image), images.megabytes(base)
        print(f"{name}: {size:.0f} MB, which is {size - base_size:.0f} MB over the base")
        return image

    with private_store():
        base = images.bootstrap()
        yield build_image


@pytest.fixture(scope="module")
def server(build):
    return build("gradwire")


@pytest.fixture(scope="module")
def trainer(build):
    return build("gradwire-trainer")


@contextmanager
def serving(image, volume, network, env):
    """The image's default command."""
    flags = [*RESTRICTED, f"--volume={volume}:/var/lib/gradwire"]
    with running(image, flags=flags, env=env, network=network) as (name, client):
        log = ""
        while not (ready := re.search(r"listening on (\S+) .*HTTP on (\S+)\n", log)):
            line = client.stdout.readline()
            assert line, f"the shard did not start:\n{log}"
            log += line
        process = Path("/proc", str(inspect(name)["State"]["Pid"]))
        yield SimpleNamespace(
            address=ready[1], http=ready[2], name=name, client=client, process=process
        )


def shell(image, script):
    return run(image, "-c", script, flags=[*RESTRICTED, "--entrypoint=/bin/sh"])


def test_server_image_is_small_and_unprivileged(server):
    assert shell(server, "echo $(id -u):$(id -g)") == (0, f"{USER}:{USER}\n")
    assert "Read-only file system" in shell(server, "touch /var/lib/gradwire/file")[1]
    assert shell(server, "curl --version")[0] == 0
    unwanted = "find /usr -name 'libtorch*' -o -name 'python3*' -o -name cc1plus"
    assert shell(server, unwanted) == (0, "")
    assert shell(server, "test -s /etc/pip.conf")[0] == 1
    assert images.megabytes(server) - images.megabytes(images.LOCAL_BASE) < 50


def test_server_image_trains_stops_and_recovers(server, start, monkeypatch):
    expected = train(start(), 2, until=20)
    token = new_token()
    monkeypatch.setenv("GRADWIRE_TOKEN", token)
    env = {
        "GRADWIRE_LISTEN": "127.0.0.1:0",
        "GRADWIRE_HTTP": "127.0.0.1:0",
        "GRADWIRE_TOKEN": token,
    }

    with serving(server, "kept", "host", env) as shard:
        status = (shard.process / "status").read_text()
        assert f"Uid:\t{USER}\t{USER}" in status
        assert re.search(r"NSpid:.*\t1\n", status)
        assert train([shard], 2, until=20) == expected
        # Process 1 gets no signal that it does not handle, and would be killed after this time.
        output_of("podman", "stop", "--time=60", shard.name)
        assert shard.client.wait(60) == 0

    with serving(server, "kept", "host", env) as shard:
        assert wait_until(lambda: job_status(shard))["round"] == 20
        optimizer, model = join([shard], world_size=2, if_exists="resume")
        with optimizer:
            assert digest(model) == expected


def test_server_image_listens_on_its_exposed_ports_and_only_with_a_token(server):
    status, output = run(server)
    assert status != 0
    assert "GRADWIRE_TOKEN" in output

    with serving(server, "unused", "none", {"GRADWIRE_TOKEN": new_token()}) as shard:
        sockets = (shard.process / "net/tcp").read_text()
    ports = [f"{int(port, 16)}/tcp" for port in re.findall(r": 0{8}:(\w{4}) ", sockets)]
    exposed = inspect(server)["Config"]["ExposedPorts"]
    assert sorted(ports) == sorted(exposed) == ["7600/tcp", "7700/tcp"]


@pytest.mark.parametrize("user", [USER, 54321], ids=["own user", "nameless user"])
def test_trainer_image_learns(trainer, start, user):
    config = inspect(trainer)["Config"]
    assert (config["User"], config["WorkingDir"]) == (f"{USER}:{USER}", "/app")
    token = new_token()
    (shard,) = start(env={"GRADWIRE_TOKEN": token})
    env = {"GRADWIRE_SERVERS": shard.address, "GRADWIRE_JOB": "j", "GRADWIRE_TOKEN": token}
    # Podman would make up a name for the user, which Kubernetes does not.
    flags = [*RESTRICTED, f"--user={user}:{user}", "--passwd=false", "--tmpfs=/tmp"]
    status, printed = run(
        trainer, "--epochs=1", flags=flags, env={**env, "OMP_NUM_THREADS": 1}, network="host"
    )
    assert status == 0, printed
    assert float(re.search(r"test accuracy ([\d.]+)%", printed)[1]) > 80
    assert job_status(shard)["round"] == 60_000 // 32


def test_trainer_image_ends_on_sigterm_even_with_no_handler(trainer):
    program, *interpreter, _ = inspect(trainer)["Config"]["Entrypoint"]
    script = "import time; print('up'); time.sleep(600)"
    flags = [*RESTRICTED, f"--entrypoint={program}"]
    with running(trainer, *interpreter, "-c", script, flags=flags) as (name, client):
        assert client.stdout.readline() == "up\n"
        output_of("podman", "stop", "--time=60", name)
        assert client.wait(60) == 128 + signal.SIGTERM
