"""Tokens, and peers that misbehave, against a running job on loopback."""

import contextlib
import random
import re
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gradwire
from support import cli, get, job_status, join, train, wait_until
from tools.processes import new_token, servers

WIRE = Path(__file__).parent.parent / "fixtures/v1/wire"


def test_tokens_open_what_they_should_and_never_show(start, tmp_path, capfd):
    admin = new_token()
    (file := tmp_path / "token").write_bytes(f"\r\n {admin}\r\n".encode())
    shards = start(2, flags=["--token-file", file])
    for_j = new_token("--job", "j", env={"GRADWIRE_TOKEN": admin})
    assert train(shards, 2, 5, token=for_j) == train(shards, 2, 5, job="other", token_file=file)

    seen = []
    for options, message in [
        ({}, "wants a token"),
        ({"token": new_token()}, "another token"),
        ({"token": for_j, "job": "other"}, 'the token does not open job "other"'),
    ]:
        with pytest.raises(gradwire.DeniedError, match=message) as refusal:
            join(shards, **options)
        seen.append(str(refusal.value))
    holder = {"GRADWIRE_TOKEN": for_j, "GRADWIRE_SERVERS": servers(shards)}
    for command, status in [
        (["status"], 1),
        (["delete", "--job", "other"], 1),
        (["token", "--job", "other"], 1),
        (["serve", "--listen", "127.0.0.1:0"], 1),
        (["status", "--job", "j"], 0),
    ]:
        result, output = cli(*command, env=holder)
        assert result == status, output
        seen.append(output)
    assert "other" not in output
    assert shards[1].address in cli("status", "--servers", servers(shards))[1]

    seen += [*capfd.readouterr(), shards[0].log(), get(shards[0].http, "/metrics")]
    assert not [text for text in seen if admin[5:] in text or for_j[5:] in text]


def connect(shard):
    host, port = shard.address.split(":")
    return socket.create_connection((host, int(port)), timeout=10)


def as_dealer(shard):
    """A connection that has been through ZeroMQ's handshake, without encryption."""
    peer = connect(shard)
    peer.sendall(b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0"))
    ready = b"\x05READY\x0bSocket-Type" + struct.pack(">I", 6) + b"DEALER"
    read_until(peer, b"READY")
    peer.sendall(bytes([4, len(ready)]) + ready)
    return peer


def frame(data, more=False):
    return (b"\x03" if more else b"\x02") + struct.pack(">Q", len(data)) + data


def read_until(peer, words):
    received = b""
    while words not in received:
        if not (chunk := peer.recv(4096)):
            peer.close()
            raise ConnectionError("the shard hung up")
        received += chunk


@pytest.mark.parametrize("secured", [False, True])
def test_junk_on_the_port_harms_nothing(start, secured):
    options = {"token": new_token() if secured else None}
    (shard,) = start(env={"GRADWIRE_TOKEN": options["token"] or ""})
    chance = random.Random(0)

    def send_junk(step):
        oversized = b"\x02" + struct.pack(">Q", 1 << 40)
        for opener, junk in [
            (connect, chance.randbytes(10 * step)),
            (connect, b"GET / HTTP/1.1\r\n\r\n"),
            (as_dealer, frame(chance.randbytes(10 * step))),
            (as_dealer, oversized),
        ]:
            with contextlib.suppress(ConnectionError), opener(shard) as peer:
                peer.sendall(junk)

    assert train([shard], 2, 30, send_junk, **options) == train(
        [shard], 2, 30, job="calm", **options
    )


def test_a_truncated_message_is_answered_and_a_slow_reader_holds_nobody_up(start):
    (shard,) = start()
    recorded = (WIRE / "requests").read_bytes()
    hello = recorded[2 : 2 + int.from_bytes(recorded[:2], "little")]
    with as_dealer(shard) as peer:
        peer.sendall(frame(hello[: len(hello) // 2]))
        read_until(peer, b"is truncated or is not gradwire's. Nothing changed")
        assert job_status(shard, "fixture") is None

        # Each of these earns a reply, and the replies are far more than the sockets can hold.
        def flood(_step):
            peer.sendall(frame(b"?") * 5000)

        assert train([shard], 2, 20, flood) == train([shard], 2, 20, job="calm")


def peak_megabytes(shard):
    status = Path(f"/proc/{shard.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


def test_frames_without_end_take_no_memory(start):
    (shard,) = start()
    before, megabyte = peak_megabytes(shard), frame(bytes(1 << 20), more=True)
    with as_dealer(shard) as large, as_dealer(shard) as empty:
        for _ in range(200):
            large.sendall(megabyte)
        large.sendall(frame(b""))
        read_until(large, b"Nothing changed")
        with pytest.raises(ConnectionError):
            empty.sendall(b"\x01\x00" * 50_000_000)
    assert peak_megabytes(shard) < before + 20


def page_header(frames):
    """The FlatBuffer of an UploadPage for job "j" that announces this many frames."""
    upload_page = 18
    slots = struct.pack("<9H2x", 18, 20, 4, 8, 0, 12, 0, 6, 16)
    root = struct.pack("<iHBxIII", len(slots), 1, upload_page, frames, 16, 8)
    return (
        struct.pack("<I", 4 + len(slots)) + slots + root + struct.pack("<HHiI4s", 4, 4, 4, 1, b"j")
    )


def test_a_message_past_the_limit_is_refused_by_name(start):
    (shard,) = start(flags=["--max-memory", "1MiB"])
    before, megabyte = peak_megabytes(shard), frame(bytes(1 << 20), more=True)
    with as_dealer(shard) as peer:
        peer.sendall(frame(page_header(200), more=True))
        for _ in range(199):
            peer.sendall(megabyte)
        peer.sendall(frame(b""))
        read_until(peer, b"bytes that --max-memory allows for one")
    assert peak_megabytes(shard) < before + 50


def test_many_unfinished_messages_are_bounded_and_hold_nobody_up_for_long(start):
    (shard,) = start(flags=["--max-memory", "8MiB"])
    before = peak_megabytes(shard)
    half = frame(page_header(100), more=True) + frame(bytes(1 << 20), more=True) * 20

    def stop_halfway(peer):
        with contextlib.suppress(OSError):
            peer.sendall(half)

    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(30))
        peers = [stack.enter_context(as_dealer(shard)) for _ in range(30)]
        pool.map(stop_halfway, peers)
        calm = train([shard], 2, 5, job="small")
        wait_until(lambda: "stopped in the middle of a large message" in shard.log())
        assert peak_megabytes(shard) < before + 100
        for peer in peers:
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
    assert train([shard], 2, 5) == calm
