import os
from contextlib import ExitStack

import pytest
import torch

from control_plane import TOOLS, control_plane
from pod_player import PodPlayer
from release import Release
from tools.ports import free_ports
from tools.processes import fleet

LAUNCHERS = ("GRADWIRE_", "MASTER_", "SLURM_", "OMPI_", "PMI_", "PMIX_")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for name in list(os.environ):
        if name.startswith(LAUNCHERS) or name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)


@pytest.fixture
def start(tmp_path):
    """Starts real shard processes on RocksDB, and ends them after the test."""
    with ExitStack() as stack:

        def start_fleet(count=1, name="fleet", **options):
            return stack.enter_context(fleet(tmp_path / name, count, **options))

        yield start_fleet


@pytest.fixture
def port():
    """On loopback. Nothing listens there unless the test starts it."""
    with free_ports(1) as (held,):
        yield held


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    if not (TOOLS / "helm").exists():
        pytest.skip("the chart's tests need Helm and a control plane: run ./dev kubernetes")
    with control_plane(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture
def release(cluster):
    """The chart, not yet installed, in a new namespace that enforces the restricted level."""
    return Release(cluster, cluster.new_namespace())


@pytest.fixture
def player(release, tmp_path):
    with PodPlayer(release, tmp_path) as playing:
        yield playing
