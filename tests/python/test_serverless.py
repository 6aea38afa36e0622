"""AllReduce, Gossip, RelaySum and their groups. tests/collectives checks the algorithms."""

import functools
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack

import numpy as np
import pytest
import torch

import gradwire
from support import SHORT_SECONDS, get, on_ranks, wait_until
from tools.loopback import peer_groups
from tools.ports import free_addresses
from tools.processes import ROOT, output_of

INPUTS = [[4.0, 1, 0, 2], [1.0, 3, -5, 1]]
TOKEN = "a-secret-of-enough-length"


@pytest.fixture(scope="module")
def pair():
    with peer_groups(2, token=TOKEN) as groups:
        yield groups


def errors_of(world_size, work):
    def attempt(rank):
        with pytest.raises(gradwire.Error) as caught:
            work(rank)
        return caught.value

    return on_ranks(world_size, attempt)


@pytest.mark.parametrize(
    ("algorithm", "total", "flushed"),
    [
        ("all-to-one", [4, 0, -5, 0], [1, 4, 0, 3]),
        ("Ring", [5, 0, -5, 0], [0, 4, 0, 3]),
        ("big_ring", [4, 3, -5, 2], [1, 1, 0, 1]),
    ],
)
def test_allreduce_sums_flushes_resets_and_changes_density(pair, algorithm, total, flushed):
    def work(rank):
        values = torch.tensor(INPUTS[rank])
        with gradwire.AllReduce(algorithm, 4, density=0.5, group=pair[rank]) as op:
            assert op(values).tolist() == total
            saved = op.residual
            op.reset()
            assert op.flush().tolist() == [0] * 4
            op.residual = saved
            assert op.flush().tolist() == flushed
            op.density = 1
            assert op(values, out=values) is values
            assert (values.tolist(), op.density) == ([5, 4, -5, 3], 1)
        with pytest.raises(gradwire.InvalidArgumentError, match="closed"):
            op(values)

    on_ranks(2, work)


def test_allreduce_gives_back_the_kind_of_array_that_it_got(pair):
    # In a process of its own, JAX's threads cannot upset the tests that fork.
    script = """
import gradwire, jax, jax.numpy as jnp
from concurrent.futures import ThreadPoolExecutor
from tools.loopback import peer_groups
def work(group):
    with gradwire.AllReduce("ring", 6, density=1, group=group) as op:
        values = jnp.arange(6.0).reshape(2, 3) * (group.rank + 1)
        totals = [op(values), op(values.astype(jnp.bfloat16))]
        assert all(isinstance(total, jax.Array) for total in totals)
        return [total.tolist() for total in totals]
with peer_groups(2) as groups:
    print(list(ThreadPoolExecutor(2).map(work, groups)))
"""
    printed = output_of(sys.executable, "-c", script, env={"JAX_PLATFORMS": "cpu"}, cwd=ROOT)
    assert printed.strip() == str([[[[0.0, 3.0, 6.0], [9.0, 12.0, 15.0]]] * 2] * 2)

    frozen = np.arange(6, dtype=np.float32)
    frozen.flags.writeable = False
    arrays = [
        frozen,
        frozen[::-1],
        np.arange(6.0).reshape(2, 3).T,
        torch.arange(6.0).view(2, 3).T.bfloat16(),
        torch.ones(6, requires_grad=True),
    ]

    def work(rank):
        with gradwire.AllReduce("ring", 6, density=1, group=pair[rank]) as op:
            for array in arrays:
                total = op(array)
                assert (type(total), total.tolist()) == (type(array), (2 * array).tolist())

    on_ranks(2, work)


def test_bad_arguments_are_refused_and_change_nothing():
    with gradwire.AllReduce("ring", 3) as op:
        for error, words, call in [
            (gradwire.InvalidArgumentError, "4 elements", lambda: op(np.zeros(4))),
            (gradwire.InvalidArgumentError, "floats", lambda: op(torch.arange(3))),
            (gradwire.NotFiniteError, "NaN", lambda: op(np.full(3, np.nan))),
            (gradwire.InvalidArgumentError, "in place", lambda: op(np.ones(3), out=np.ones(3))),
            (TypeError, "__dlpack__", lambda: op([1.0, 2, 3])),
            (gradwire.InvalidArgumentError, "the tag 0", lambda: gradwire.AllReduce("ring", 3)),
            (gradwire.InvalidArgumentError, "big-ring", lambda: gradwire.AllReduce("tree", 3)),
            (TypeError, "mean 'timeout'", lambda: gradwire.AllReduce("ring", 3, timout=1)),
        ]:
            with pytest.raises(error, match=words):
                call()
        assert op(np.ones(3)).tolist() == [1, 1, 1]
    for words, options in [
        ("no way to find", {"rank": 0, "world_size": 2}),
        ("Set rank", {"peers": "127.0.0.1:1,127.0.0.1:2"}),
        ("listed twice", {"peers": ["127.0.0.1:1"] * 2, "rank": 0}),
        ("without a token", {"peers": "127.0.0.1:1", "listen": "0.0.0.0:0"}),
    ]:
        with pytest.raises(gradwire.InvalidArgumentError, match=words):
            gradwire.PeerGroup(**options)


def test_gossip_and_relaysum_share_a_group(tmp_path):
    edges = tmp_path / "chain.csv"
    edges.write_bytes(b"\xef\xbb\xbffrom,to\r\n0,1\r\n\r\n1, 2 # the last\r\n")
    with free_addresses(3) as peers:

        def work(rank):
            ours = {"peers": [f" TCP://{peer}" for peer in peers], "rank": rank}
            values = np.float32([[3, 6, 12][rank]])
            with (
                gradwire.Gossip(1, edges, **ours) as gossip,
                gradwire.RelaySum(1, [(0, 1), (2, 1)], np.float32([30]), tag=3, **ours) as relay,
            ):
                relay.send(values)
                gossip.send(values)
                gossip.gossip_update(values)
                average = relay.receive_average()
            gossip.group.close()
            return [values.item(), average.item()]

        assert np.allclose(on_ranks(3, work), [[4, 13], [7, 7], [10, 16]])


def test_topologies_can_be_inspected():
    assert gradwire.Topology("ring", 8).spectral_gap == pytest.approx(0.195262, abs=1e-6)
    assert gradwire.Topology(np.array([[0, 1]]), 2).mixing_matrix() == [[0.5, 0.5]] * 2
    assert gradwire.Topology("ring", 4, network_root_node=0).edges == [(0, 1), (0, 3), (1, 2)]
    assert gradwire.Topology(["double-binary-trees", [(0, 2), (1, 2)]], 3).stripes == 3
    assert not gradwire.Topology(None, 3, gossip_matrix=np.full((3, 3), 1 / 3)).is_tree
    with pytest.raises(gradwire.InvalidArgumentError, match=r"disconnected.*rank 2"):
        gradwire.Topology([(0, 1), (2, 3)], 4)


def test_pack_copies_and_unpack_gives_views():
    tensors = [torch.ones(2, 3), torch.tensor(5.0), torch.empty(0, 4)]
    buffer, shapes = gradwire.pack(tensors)
    views = gradwire.unpack(buffer, shapes)
    buffer += 1
    assert [(v - t).sum() for v, t in zip(views, tensors, strict=True)] == [6, 1, 0]
    assert gradwire.pack([np.ones((1, 2)), np.zeros(1)])[0].tolist() == [1, 1, 0]
    with pytest.raises(gradwire.InvalidArgumentError, match="one dtype"):
        gradwire.pack([torch.ones(1), torch.ones(1).half()])
    with pytest.raises(gradwire.InvalidArgumentError, match="6 elements"):
        gradwire.unpack(buffer, shapes[:1])


def test_ranks_that_disagree_are_refused_by_name(pair):
    for error in errors_of(2, lambda r: gradwire.AllReduce("ring", 4 + r, group=pair[r])):
        assert isinstance(error, gradwire.MismatchError)
        assert "rank 0 has size=4" in str(error)
        assert "rank 1 has size=5" in str(error)
    with free_addresses(3) as peers, ExitStack() as stack:
        groups = [
            stack.enter_context(gradwire.PeerGroup(peers=peers[: 2 + rank], rank=rank))
            for rank in range(2)
        ]
        for error in errors_of(2, lambda r: gradwire.AllReduce("all-to-one", 4, group=groups[r])):
            assert "rank 1 has world_size=3" in str(error)


def test_later_operations_share_the_first_ones_group():
    with free_addresses(1) as peers, gradwire.Gossip(4, peers=peers, rank=0, timeout=5) as first:
        with gradwire.AllReduce("ring", 4, peers=peers, rank=0) as second:
            assert second.group is first.group
        with pytest.raises(gradwire.InvalidArgumentError, match="had another timeout"):
            gradwire.AllReduce("ring", 4, peers=peers, rank=0, timeout=6)
    first.group.close()


@pytest.mark.parametrize("algorithm", ["all-to-one", "ring", "big-ring"])
@pytest.mark.parametrize("density", [0.5, 1])
def test_a_result_reuses_only_a_dropped_ones_memory_and_none_of_its_values(
    pair, algorithm, density
):
    def work(rank):
        with gradwire.AllReduce(algorithm, 4, density, group=pair[rank]) as op:
            kept = op(torch.tensor([1.0, 0, 0, 0]))[:2]
            for call in (lambda: op(torch.zeros(4)), op.flush):
                dropped = op(torch.zeros(4)).fill_(7).data_ptr()
                result = call()
                assert (result.data_ptr(), result.tolist()) == (dropped, [0] * 4)
        assert kept.tolist() == [2, 0]

    on_ranks(2, work)


def test_a_restored_residual_is_flushed_as_its_own_kind(pair):
    def work(rank):
        with gradwire.AllReduce("ring", 4, group=pair[rank]) as op:
            op.residual = np.ones((2, 2))
            return op.flush()

    for total in on_ranks(2, work):
        assert isinstance(total, np.ndarray)
        assert total.tolist() == [[2, 2], [2, 2]]


def test_ranks_that_open_different_kinds_are_warned(capfd):
    kinds = [functools.partial(gradwire.AllReduce, "ring"), gradwire.Gossip]
    with peer_groups(2, timeout=SHORT_SECONDS, round_timeout=2 * SHORT_SECONDS) as groups:
        errors = errors_of(2, lambda rank: kinds[rank](4, group=groups[rank]))
    assert all("with the same tag" in str(error) for error in errors)
    assert capfd.readouterr().err.count("has not opened an operation with tag") == 2


def test_another_token_is_refused():
    with free_addresses(2) as peers, ExitStack() as stack:
        groups = [
            stack.enter_context(gradwire.PeerGroup(peers=peers, rank=r, token=f"{TOKEN}{r}"))
            for r in range(2)
        ]
        with pytest.raises(gradwire.DeniedError, match=r"rank 1 at .*GRADWIRE_TOKEN"):
            gradwire.AllReduce("ring", 4, group=groups[0])


def test_a_peer_that_never_starts_is_named():
    with (
        free_addresses(2) as peers,
        gradwire.PeerGroup(peers=peers, rank=0, timeout=1) as group,
        pytest.raises(gradwire.UnavailableError, match=f"rank 1 at {peers[1]} .* for 1 s"),
    ):
        gradwire.AllReduce("ring", 4, group=group)


def test_ctrl_c_ends_a_wait_and_the_peer_is_told(pair):
    ops = on_ranks(2, lambda rank: gradwire.AllReduce("ring", 4, group=pair[rank]))
    before = ops[1].stats()["bytes_received"]

    def interrupt():  # It can run only if the wait has released the GIL.
        wait_until(lambda: ops[1].stats()["bytes_received"] > before)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        ops[0](np.ones(4))
    signal.signal(signal.SIGINT, previous)
    with pytest.raises(gradwire.UnavailableError, match=r"rank 0 has stopped.*interrupted"):
        ops[1](np.ones(4))


def test_metrics_are_served_in_prometheus_format():
    with peer_groups(2, http="127.0.0.1:0") as groups:
        ops = on_ranks(2, lambda rank: gradwire.AllReduce("ring", 4, tag=7, group=groups[rank]))
        on_ranks(2, lambda rank: ops[rank](np.ones(4)))
        ops[1].report({'a "b"': float("inf")}, loss=torch.tensor(0.5))
        text = get(groups[1].http, "/metrics")
    assert 'gradwire_peer_reported{rank="1",tag="7",name="loss"} 0.5' in text
    sent = re.search(r'gradwire_peer_sent_bytes_total\{rank="1",tag="7"\} (\S+)', text)
    assert 0 < float(sent[1]) <= ops[1].stats()["bytes_sent"]
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
