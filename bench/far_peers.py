"""Other libraries for slow links. Each is imported when used, since a rank's start is timed."""

import os
import time
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from bench.transformer import Transformer
from tools import network

NAMES = {"diloco": "torchft's streaming DiLoCo", "hivemind": "hivemind"}
PATIENCE = timedelta(minutes=5)
LIGHTHOUSE_PORT = 29510
STORE_PORT = 29511


def streaming_diloco(
    stack: ExitStack,
    model: Transformer,
    inner: torch.optim.Optimizer,
    sync_every: int = 100,
    outer_rate: float = 1,
    outer_momentum: float = 0.3,
) -> None:
    """Hooks itself into `inner`. A fragment travels during all but one step of its turn."""
    os.environ["RUST_LOG"] = "warn"
    import torchft
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    rank, workers = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if rank == 0:
        lighthouse = LighthouseServer(bind=f"[::]:{LIGHTHOUSE_PORT}", min_replicas=workers)
        stack.callback(lighthouse.shutdown)
    address = network.own_address()
    store = dist.TCPStore(address, STORE_PORT, is_master=True, wait_for_workers=False)
    stack.callback(store.num_keys)  # It must live as long as the manager.
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=PATIENCE),
        load_state_dict=inner.load_state_dict,
        state_dict=inner.state_dict,
        min_replica_size=workers,
        use_async_quorum=False,
        timeout=PATIENCE,
        rank=0,
        world_size=1,
        store_addr=address,
        store_port=STORE_PORT,
        lighthouse_addr=f"http://{os.environ['MASTER_ADDR']}:{LIGHTHOUSE_PORT}",
        replica_id=f"home{rank}",
        hostname=address,
        init_sync=False,
    )
    *blocks, norm, head = model.layers
    parts = [[model.tokens, model.positions, blocks[0]], blocks[1:2], blocks[2:-1]]
    fragments = [nn.ModuleList(each) for each in (*parts, [blocks[-1], norm, head])]
    outer = [
        torch.optim.SGD(each.parameters(), outer_rate, outer_momentum, nesterov=outer_momentum > 0)
        for each in fragments
    ]
    delay = sync_every // len(fragments) - 1
    options = {"pin_memory": False, "use_bucketization": True, "fragment_sync_delay": delay}
    stack.enter_context(DiLoCo(manager, fragments, inner, outer, sync_every, **options))


def in_hivemind(inner: torch.optim.Optimizer, batch: int, steps_in_epoch: int = 100) -> Any:
    """Local steps, with the weights averaged at 16 bits in the background."""
    import hivemind

    rank, workers = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.TCPStore(os.environ["MASTER_ADDR"], STORE_PORT, workers, is_master=rank == 0)
    listens = [f"/ip4/{network.own_address()}/tcp/0"]
    first = [store.get("first").decode()] if rank else None
    dht = hivemind.DHT(first, host_maddrs=listens, start=True)
    if rank == 0:
        store.set("first", str(dht.get_visible_maddrs()[0]))
    store.add("started", 1)
    while store.add("started", 0) < workers:
        time.sleep(0.05)
    store.set(f"seen{rank}", "")
    if rank == 0:  # Its store must outlast the others' questions.
        store.wait([f"seen{other}" for other in range(workers)])
    return hivemind.Optimizer(
        dht=dht,
        run_id="bench",
        optimizer=inner,
        batch_size_per_step=batch,
        target_batch_size=steps_in_epoch * batch * workers,
        use_local_updates=True,
        matchmaking_time=3.0,
        averaging_timeout=60.0,
        state_averaging_compression=hivemind.compression.Float16Compression(),
    )
