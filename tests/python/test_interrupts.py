"""Ctrl-C ends every wait, and other threads run meanwhile."""

import os
import signal
import threading
import time

import pytest
import torch

import gradwire
from support import adamw, attach, fit, new_model


def interrupted(wait):
    """The timer's thread can send the signal only if the wait has released the GIL."""
    timer = threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer.start()
    began = time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            wait()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    assert time.monotonic() - began < 20  # Each wait has a timeout of 60 s or more.


WAITS = {
    "a round": ({}, lambda optimizer, model: fit(optimizer, model, 2)),
    "a mean gradient": ({"density": 1}, lambda optimizer, model: fit(optimizer, model, 1)),
    "an overlapped round": ({"overlap": True}, lambda optimizer, model: fit(optimizer, model, 4)),
    "sync": ({}, lambda optimizer, model: optimizer.sync()),
    "close": ({}, lambda optimizer, model: optimizer.close()),
    "a rewind": (
        {"if_exists": "resume"},
        lambda optimizer, model: optimizer.load_state_dict(of_another_process(optimizer)),
    ),
}


def of_another_process(optimizer):
    state = optimizer.state_dict()
    state["gradwire"]["incarnation"] = "1"
    return state


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_for_another_rank(start, wait):
    options, call = WAITS[wait]
    model = new_model().append(torch.nn.BatchNorm1d(5))
    optimizer = attach(start(), adamw(model.parameters()), model, 0, 2, **options)
    interrupted(lambda: call(optimizer, model))
    optimizer.abandon()


def test_a_wait_for_another_workers_weights(start):
    shards = start()
    model, other = new_model(), new_model()
    with attach(shards, adamw(model.parameters()), model, density=1) as optimizer:
        fit(optimizer, model, 1)
        interrupted(lambda: attach(shards, adamw(other.parameters()), other, 1, 2, density=1))


@pytest.mark.parametrize("store_is_up", [False, True])
def test_a_wait_for_rank_0_to_host(monkeypatch, port, store_is_up):
    store = store_is_up and torch.distributed.TCPStore("127.0.0.1", port, is_master=True)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(port))
    model = new_model()
    interrupted(
        lambda: gradwire.Optimizer(
            adamw(model.parameters()), model, rank=1, world_size=2, timeout=60
        )
    )
    del store
