"""One worker as a process, for tests that kill or stop it: worker_process.py UNTIL OPTIONS_JSON.

It says "ready" once torch is loaded and then waits for a line. It prints each round before it
trains it, and at the end its digest.
"""

import json
import sys

import torch

from support import digest, fit, join

if __name__ == "__main__":
    until, options = int(sys.argv[1]), json.loads(sys.argv[2])
    folder = options.pop("checkpoints", None)
    print("ready", flush=True)
    input()
    optimizer, model = join([], **options)

    def before_step(step):
        if folder and step in (10, 20):
            assert optimizer.checkpoint()
            torch.save(optimizer.state_dict(), f"{folder}/{step}-{optimizer.rank}.pt")
        print(step, flush=True)

    with optimizer:
        fit(optimizer, model, until, before_step)
    print(digest(model), flush=True)
