"""The Dockerfiles, followed step by step in clean Debian roots by tools/images.py."""

import dataclasses
import os
import re
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import digest, job_status, join, train, wait_until
from tools import images
from tools.processes import ROOT, new_token, reaped, spawn

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for debootstrap"),
]

USER = 10001


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    base = folder / "base"

    def build_image(dockerfile, name):
        image = images.build(ROOT / dockerfile, ROOT, base, folder / name)
        size, base_size = images.megabytes(image.root), images.megabytes(base)
        print(f"{dockerfile}: {size:.0f} MB, which is {size - base_size:.0f} MB over the base")
        return image

    try:
        images.bootstrap(base)
        yield build_image
    finally:
        shutil.rmtree(folder)


@pytest.fixture(scope="module")
def server(build):
    return build("Dockerfile", "server")


@pytest.fixture(scope="module")
def trainer(build):
    return build("examples/Dockerfile", "trainer")


def volume(folder, like):
    """A new volume takes the owner and mode of the image's folder."""
    folder.mkdir()
    status = like.stat()
    os.chown(folder, status.st_uid, status.st_gid)
    folder.chmod(status.st_mode)
    return folder


@contextmanager
def serving(image, data, token):
    """The image's default command, on free loopback ports."""
    env = {"GRADWIRE_LISTEN": "127.0.0.1:0", "GRADWIRE_HTTP": "127.0.0.1:0"}
    command = image.command((), {**env, "GRADWIRE_TOKEN": token}, {"/var/lib/gradwire": data})
    with reaped([spawn(command, stderr=subprocess.PIPE)]) as (process,):
        log = ""
        while not (ready := re.search(r"listening on (\S+) .*HTTP on (\S+)\n", log)):
            line = process.stderr.readline()
            assert line, f"the shard did not start:\n{log}"
            log += line
        pid = process.pid
        while child := Path(f"/proc/{pid}/task/{pid}/children").read_text():
            pid = int(child)
        yield SimpleNamespace(address=ready[1], http=ready[2], pid=pid, process=process)
    wait_until(lambda: not Path(f"/proc/{pid}").exists())


def shell(image, script):
    command = dataclasses.replace(image, entrypoint=["/bin/sh", "-c"]).command([script])
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_server_image_is_small_and_unprivileged(server):
    assert server.entrypoint == ["gradwire"]
    assert shell(server, "echo $(id -u):$(id -g)").stdout == f"{USER}:{USER}\n"
    assert "Read-only file system" in shell(server, "touch /var/lib/gradwire/file").stderr
    assert shell(server, "curl --version").returncode == 0
    for unwanted in ("libtorch*", "python3*", "cc1plus"):
        assert not list((server.root / "usr").rglob(unwanted))
    assert images.megabytes(server.root) < 250


def test_server_image_trains_stops_and_recovers(server, start, tmp_path, monkeypatch):
    expected = train(start(), 2, until=20)
    token = new_token()
    monkeypatch.setenv("GRADWIRE_TOKEN", token)
    data = volume(tmp_path / "data", like=server.path("/var/lib/gradwire"))

    with serving(server, data, token) as shard:
        status = Path(f"/proc/{shard.pid}/status").read_text()
        assert f"Uid:\t{USER}\t{USER}" in status
        assert re.search(r"NSpid:.*\t1\n", status)
        assert Path(f"/proc/{shard.pid}/exe").samefile(server.path("/usr/local/bin/gradwire"))
        assert train([shard], 2, until=20) == expected
        os.kill(shard.pid, signal.SIGTERM)  # Process 1 gets no signal that it does not handle.
        assert shard.process.wait(60) == 0

    with serving(server, data, token) as shard:
        assert wait_until(lambda: job_status(shard))["round"] == 20
        optimizer, model = join([shard], world_size=2, if_exists="resume")
        with optimizer:
            assert digest(model) == expected


def test_server_image_listens_on_its_exposed_ports_and_only_with_a_token(server, tmp_path):
    volumes = {"/var/lib/gradwire": volume(tmp_path / "data", server.path("/var/lib/gradwire"))}

    def launch(env):
        command = ["unshare", "--net", *server.command((), env, volumes)]
        return reaped([spawn(command, stderr=subprocess.PIPE)])

    with launch({}) as (process,):
        assert "GRADWIRE_TOKEN" in process.communicate(timeout=60)[1]
        assert process.returncode != 0

    with launch({"GRADWIRE_TOKEN": new_token()}) as (process,):
        assert any("listening on" in line for line in process.stderr)
        sockets = Path(f"/proc/{process.pid}/net/tcp").read_text()
        ports = [int(port, 16) for port in re.findall(r": 0{8}:(\w{4}) ", sockets)]
        assert sorted(ports) == server.ports == [7600, 7700]


@pytest.mark.parametrize("user", [USER, 54321], ids=["own user", "nameless user"])
def test_trainer_image_learns(trainer, start, tmp_path, user):
    assert (trainer.user, str(trainer.workdir)) == (f"{USER}:{USER}", "/app")
    token = new_token()
    (shard,) = start(env={"GRADWIRE_TOKEN": token})
    env = {"GRADWIRE_SERVERS": shard.address, "GRADWIRE_JOB": "j", "GRADWIRE_TOKEN": token}
    command = dataclasses.replace(trainer, user=f"{user}:{user}").command(
        ["--epochs", 1],
        {**env, "OMP_NUM_THREADS": 1},
        {"/tmp": volume(tmp_path / "tmp", like=trainer.path("/tmp"))},
    )
    with reaped([spawn(command, stdout=subprocess.PIPE)]) as (process,):
        printed = process.communicate(timeout=600)[0]
    assert process.returncode == 0
    assert float(re.search(r"test accuracy ([\d.]+)%", printed)[1]) > 80
    assert job_status(shard)["round"] == 60_000 // 32


def test_trainer_image_ends_on_sigterm_even_with_no_handler(trainer):
    *interpreter, _ = trainer.entrypoint
    script = "import time; print('up'); time.sleep(600)"
    command = dataclasses.replace(trainer, entrypoint=interpreter).command(["-c", script])
    with reaped([spawn(command, stdout=subprocess.PIPE)]) as (process,):
        assert process.stdout.readline() == "up\n"
        pid = process.pid
        while not re.search(r"NSpid:(\t\d+){2,}\t1\n", Path(f"/proc/{pid}/status").read_text()):
            pid = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
        os.kill(pid, signal.SIGTERM)
        assert process.wait(60) == 128 + signal.SIGTERM
