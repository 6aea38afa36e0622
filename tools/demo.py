"""Runs examples/train.py on 4 workers against 2 shard processes. Arguments go to the example."""

import signal
import sys
import tempfile
from pathlib import Path

from tools.processes import ROOT, fleet, new_token, reaped, servers, spawn, wait_for_all

SHARDS = 2
WORKERS = 4


def main() -> None:
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, signal.default_int_handler)
    secret = {"GRADWIRE_TOKEN": new_token()}
    with (
        tempfile.TemporaryDirectory(prefix="gradwire-demo-") as folder,
        fleet(Path(folder), SHARDS, env=secret) as shards,
        reaped([]) as workers,
    ):
        for number, shard in enumerate(shards):
            print(f"shard {number} at {shard.address}, live page at http://{shard.http}/")
        print(f"training on Fashion-MNIST with {WORKERS} workers", flush=True)
        job = {"GRADWIRE_SERVERS": servers(shards), "GRADWIRE_JOB": "demo", "WORLD_SIZE": WORKERS}
        command = [sys.executable, "-u", ROOT / "examples/train.py", *sys.argv[1:]]
        for rank in range(WORKERS):
            workers.append(spawn(command, {**secret, **job, "RANK": rank}, start_new_session=True))
        wait_for_all(workers)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except ChildProcessError as error:
        sys.exit(f"demo: {error}")
