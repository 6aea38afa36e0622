"""Runs containers with Podman, in a store that the user's own images never see."""

import json
import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tools.processes import output_of, reaped, spawn

needs_podman = pytest.mark.skipif(
    os.geteuid() != 0 or not (shutil.which("podman") and shutil.which("mmdebstrap")),
    reason="needs root, podman and mmdebstrap, which ./dev long installs",
)

# These ask nothing of the host that a virtual machine or a CI runner may withhold.
ENGINE = """
[containers]
default_ulimits = []
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "runc"
tmp_dir = "{folder}/engine"
"""
STORAGE = """
[storage]
driver = "overlay"
graphroot = "{folder}/store"
runroot = "{folder}/run"
[storage.options.overlay]
skip_mount_home = "true"
"""
# As in the chart's pods. A test that needs a network shares this machine's, and uses loopback.
RESTRICTED = (
    "--read-only",
    "--read-only-tmpfs=false",
    "--cap-drop=ALL",
    "--security-opt=no-new-privileges",
)


@contextmanager
def private_store():
    # Podman refuses a path as long as pytest's.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for name, text in (("CONTAINERS_CONF", ENGINE), ("CONTAINERS_STORAGE_CONF", STORAGE)):
            Path(folder, name).write_text(text.format(folder=folder))
            patch.setenv(name, str(Path(folder, name)))
        yield


def inspect(name):
    (found,) = json.loads(output_of("podman", "inspect", name))
    return found


@contextmanager
def running(image, *arguments, flags=(), env=None, network="none"):
    """Yields the container's name, and the client that has its output and exit status."""
    name = f"gradwire-test-{secrets.token_hex(4)}"
    command = ["podman", "run", "--pull=never", f"--name={name}", f"--network={network}", *flags]
    command += [f"--env={variable}={value}" for variable, value in (env or {}).items()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with reaped([spawn([*command, "--timeout=1200", image, *arguments], **pipes)]) as (client,):
        try:
            yield name, client
        finally:
            output_of("podman", "rm", "--force", "--ignore", "--time=0", name)


def run(image, *arguments, **options):
    """To its end. Returns the exit status and all that it printed."""
    with running(image, *arguments, **options) as (_, client):
        output = client.communicate()[0]
    return client.returncode, output
