"""The DDP hook, between processes under torchrun."""

import re
import sys
from collections import Counter

from tools.processes import ROOT, output_of, servers


def test_the_hook_on_two_ranks(start):
    script = ROOT / "tests/python/ddp_process.py"
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    env = {"PYTHONPATH": ROOT, "GLOO_SOCKET_IFNAME": "lo"}
    output = output_of(*torchrun, "--nproc-per-node=2", script, servers(start(2)), env=env)
    checks = re.findall(r"def (check_\w+)", script.read_text())
    assert Counter(re.findall(r"check_[a-z0-9_]+?(?=check_|\n)", output)) == dict.fromkeys(
        checks, 2
    )
