"""The DDP hook. Its checks share one start of two processes under torchrun."""

import json
import sys

import pytest

import ddp_process
from tools.processes import ROOT, fleet, output_of, servers


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each rank, the error of each check that it has run, or None."""
    folder = tmp_path_factory.mktemp("ddp")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    flags = ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    env = {"PYTHONPATH": ROOT, "GLOO_SOCKET_IFNAME": "lo"}
    with fleet(folder / "fleet", 2) as shards:
        output_of(*torchrun, *flags, ddp_process.__file__, servers(shards), folder, env=env)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", ddp_process.CHECKS)
def test_the_hook(outcomes, name):
    errors = [each.get(name, "An earlier check has failed.") for each in outcomes]
    assert errors == [None, None], "\n".join(filter(None, errors))
