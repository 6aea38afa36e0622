"""What stands between real processes: slow links, proxies, a long recovery, and forked children.

tests/ps_worker/slow_link_test.cc has the rules for deadlines, on a fake clock.
"""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch

import gradwire
from proxy import Proxy, endpoint
from support import SHORT_SECONDS, cli, digest, fit, join, new_model, on_ranks, train, wait_until
from tools.ports import free_addresses
from tools.processes import new_token

SLOW_SECONDS = 1.5 * SHORT_SECONDS


def test_an_import_and_an_export_may_outlast_the_timeout(start, tmp_path):
    (shard,) = start()
    weights = {"w": torch.randn(50_000)}
    safetensors.torch.save_file(weights, tmp_path / "in")
    with Proxy(shard.address, weights["w"].nbytes / SLOW_SECONDS) as proxy:
        flags = ["--servers", proxy.address, "--job", "j", "--timeout", SHORT_SECONDS]
        for command, file in (("import", "in"), ("export", "out")):
            status, output = cli(command, *flags, tmp_path / file)
            assert status == 0, output
    assert digest(safetensors.torch.load_file(tmp_path / "out")) == digest(weights)


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"recipe": "gradient"}, marks=pytest.mark.long)]
)
def test_ranks_wait_for_first_weights_that_outlast_timeout_and_lease(start, options):
    options = {"width": 2000, **options}
    brief = dict.fromkeys(("timeout", "lease"), SHORT_SECONDS)
    (shard,) = start()
    with Proxy(shard.address, 26 * 2000 * 4 / SLOW_SECONDS) as proxy:
        slowly = train([proxy], 2, 2, **options, **brief)
    assert slowly == train([shard], 2, 2, job="calm", **options)


def test_peers_wait_for_a_packet_that_outlasts_the_timeout():
    size = 60_000
    with contextlib.ExitStack() as stack:
        own = stack.enter_context(free_addresses(2))
        proxies = [stack.enter_context(Proxy(each, 4 * size / SLOW_SECONDS)) for each in own]
        options = {"peers": [proxy.address for proxy in proxies], "timeout": SHORT_SECONDS}

        def work(rank):
            with (
                gradwire.PeerGroup(rank=rank, listen=own[rank], **options) as group,
                gradwire.AllReduce("big-ring", size, 1, group=group) as total,
            ):
                return total(torch.full([size], rank + 1.0))

        assert all(each.eq(3).all() for each in on_ranks(2, work))


def test_a_proxy_with_no_shard_behind_it_is_waited_for(start):
    token = new_token()
    (shard,) = start(env={"GRADWIRE_TOKEN": token})
    shard.stop()
    with Proxy(shard.address) as proxy, ThreadPoolExecutor(1) as pool:
        trained = pool.submit(train, [proxy], 1, 2, token=token)
        flags = ["--servers", proxy.address, "--timeout", SHORT_SECONDS]
        output = cli("status", *flags, env={"GRADWIRE_TOKEN": token})[1]
        assert "as a proxy does that has nothing behind it" in output
        assert "token" not in output.lower()
        wait_until(lambda: proxy.connections > 100)
        shard.start()
        assert trained.result() == train([shard], 1, 2, job="calm", token=token)
        with pytest.raises(gradwire.DeniedError, match="another token"):
            join([proxy], token=new_token())


def tcp_ends(process):
    """The local and remote ports of a process's TCP sockets."""
    links = set()
    for path in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.add(os.readlink(path))
    rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    ends = (end for row in rows if f"socket:[{row[9]}]" in links for end in row[1:3])
    return {int(end.split(":")[1], 16) for end in ends}


@contextlib.contextmanager
def forked_loader():
    """Gives the id of a DataLoader's worker, which lives on meanwhile."""
    loader = torch.utils.data.DataLoader(
        range(1), num_workers=1, persistent_workers=True, collate_fn=lambda _: os.getpid()
    )
    (worker,) = loader
    yield worker


def test_a_closed_groups_ports_are_free_though_forked_children_live():
    with free_addresses(2) as (peer, http), contextlib.ExitStack() as children:
        options = {"peers": peer, "rank": 0, "http": http}
        with gradwire.PeerGroup(**options):
            children.enter_context(forked_loader())
        with gradwire.PeerGroup(**options) as group:
            assert group.http == http


def test_a_forked_child_keeps_none_of_gradwires_sockets_and_all_others(start):
    (shard,) = start()
    before = tcp_ends(os.getpid())
    remote, model = join([shard])
    embedded, other = join([], new_model())
    with remote, embedded, socket.create_server(("127.0.0.1", 0)) as own:
        assert endpoint(shard.address)[1] in tcp_ends(os.getpid())
        with forked_loader() as child:
            held = tcp_ends(child)
            assert held - before - {0} == {own.getsockname()[1]}
            fit(remote, model, 2)
            fit(embedded, other, 2)
        assert digest(model) == digest(other)
