"""Real links that go down, with the default lease. The simulator has the quick versions."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from support import train
from tools import network
from tools.processes import ShardProcess, new_token, output_of, reaped, spawn

pytestmark = pytest.mark.long

STEPS = 3000
OUTAGE_SECONDS = 120


@pytest.fixture
def run(tmp_path):
    """Two ranks and a shard, each on a host of its own, a little way into training."""
    secret = {"GRADWIRE_TOKEN": new_token()}
    with ExitStack() as stack:
        hosts = stack.enter_context(network.hosts(3))
        shard = ShardProcess(tmp_path, env=secret, host=hosts[2].address, prefix=hosts[2].prefix)
        stack.callback(shard.kill)
        ranks = stack.enter_context(reaped([]))
        program = [sys.executable, Path(__file__).with_name("worker_process.py"), STEPS]
        env = {**secret, "PYTHONPATH": os.pathsep.join(sys.path)}
        job = {"servers": shard.address, "world_size": 2, "timeout": 300, "round_timeout": 600}
        for rank in range(2):
            command = [*hosts[rank].prefix, *program, json.dumps({**job, "rank": rank})]
            ranks.append(spawn(command, env, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            print(file=ranks[-1].stdin, flush=True)
        assert "20\n" in ranks[0].stdout
        yield hosts, ranks, shard


@pytest.mark.parametrize("cut", [1, 2], ids=["a worker's", "the shard's"])
def test_a_link_that_drops_for_two_minutes_changes_no_bit(run, start, cut):
    hosts, ranks, shard = run
    network.ip(f"-n {hosts[cut].switch} link set {hosts[cut].port} nomaster")
    time.sleep(OUTAGE_SECONDS)
    assert [rank.poll() for rank in ranks] == [None, None]
    network.ip(f"-n {hosts[1].namespace} addr flush dev eth0")
    network.ip(f"-n {hosts[1].namespace} addr add 10.77.0.99/24 dev eth0")
    network.ip(f"-n {hosts[cut].switch} link set {hosts[cut].port} master br0")
    finals = {rank.stdout.read().split()[-1] for rank in ranks}
    assert "go on without it" not in shard.log()
    assert finals == {train(start(), 2, STEPS)}


def test_a_killed_worker_is_waited_for_only_as_long_as_its_lease(run):
    _, ranks, shard = run
    ranks[1].kill()
    assert f"{STEPS - 1}\n" in ranks[0].stdout
    assert "rank 1 has been silent for 3" in shard.log()


def test_both_ends_use_bbr_whatever_their_hosts_default(tmp_path):
    secret = {"GRADWIRE_TOKEN": new_token()}
    with ExitStack() as stack:
        near, far = hosts = stack.enter_context(network.hosts(2))
        for host in hosts:
            output_of(*host.prefix, "sysctl", "net.ipv4.tcp_congestion_control=reno")
        shard = ShardProcess(tmp_path, env=secret, host=far.address, prefix=far.prefix)
        stack.callback(shard.kill)
        program = [sys.executable, Path(__file__).with_name("worker_process.py"), 10**9]
        command = [*near.prefix, *program, json.dumps({"servers": shard.address})]
        env = {**secret, "PYTHONPATH": os.pathsep.join(sys.path)}
        rank = spawn(command, env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(reaped([rank]))
        print(file=rank.stdin, flush=True)
        assert "20\n" in rank.stdout
        for host in hosts:
            sockets = output_of(*host.prefix, "ss", "-tiOH", "state", "established").splitlines()
            assert sockets
            assert all(" bbr " in line for line in sockets)
