"""A run through a thousand kills, cut links and full disks ends with the bits of a calm one."""

import multiprocessing
import os
import random
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import gradwire
from proxy import Proxy
from support import adamw, digest, fit, new_model, wait_until
from test_long import disk_bytes, resident_bytes
from test_shortages import disk, shard_status  # noqa: F401
from tools.processes import new_token, servers

pytestmark = pytest.mark.long

KILLS = int(os.environ.get("SOAK_KILLS", "1000"))
RANKS = 2
SAVE_EVERY = 48
PROCESSES = multiprocessing.get_context("forkserver")


def work(rank, options, folder, saved, reached, last):
    torch.set_num_threads(1)
    model = new_model(width=512)
    place = {"rank": rank, "world_size": RANKS, "if_exists": "resume" if saved else "join"}
    with gradwire.Optimizer(adamw(model.parameters()), model, **place, **options) as optimizer:
        if saved:
            optimizer.load_state_dict(torch.load(folder / f"{saved}-{rank}.pt"))
        while (step := optimizer.steps + 1) <= last.value:
            fit(optimizer, model, step, rate=0.01)
            reached[rank] += 1
            if step % SAVE_EVERY == 0:
                assert optimizer.checkpoint()
                torch.save(optimizer.state_dict(), draft := folder / f"draft{rank}")
                draft.rename(folder / f"{step}-{rank}.pt")
                (folder / f"{step - 2 * SAVE_EVERY}-{rank}.pt").unlink(missing_ok=True)
    (folder / f"result{rank}").write_text(digest(model))


class Launcher:
    """Starts all ranks from their last common checkpoint, as torchrun would."""

    def __init__(self, folder, last=2**62, **options):
        folder.mkdir()
        self.folder, self.options, self.ranks = folder, options, []
        self.reached = PROCESSES.RawArray("q", RANKS)
        self.last = PROCESSES.RawValue("q", last)

    def saved(self):
        counts = Counter(int(path.name.split("-")[0]) for path in self.folder.glob("*.pt"))
        return max((step for step, count in counts.items() if count == RANKS), default=0)

    def start(self):
        shared = (self.options, self.folder, self.saved(), self.reached, self.last)
        self.ranks = [PROCESSES.Process(target=work, args=(r, *shared)) for r in range(RANKS)]
        for each in self.ranks:
            each.start()

    def kill(self, first=0):
        for each in self.ranks[first:] + self.ranks[:first]:
            each.kill()
            each.join()

    def await_steps(self, count):
        wanted = min(self.reached) + count
        wait_until(lambda: min(self.reached) >= wanted or any(r.exitcode for r in self.ranks), 120)
        assert not any(each.exitcode for each in self.ranks)

    def result(self):
        for each in self.ranks:
            each.join(1200)
        (agreed,) = {(self.folder / f"result{rank}").read_text() for rank in range(RANKS)}
        return agreed


def test_a_thousand_kills_change_no_bit_and_leak_nothing(start, disk, tmp_path):  # noqa: F811
    PROCESSES.set_forkserver_preload([__name__, "torch._dynamo"])
    chance, token = random.Random(0), new_token()
    secret = {"GRADWIRE_TOKEN": token}
    flags = ["--checkpoint-interval", 1]
    shards = start(3, "disk/fleet", env=secret, prefix=disk.prefix, flags=flags)
    spared = shards[0].process.pid  # Its memory and descriptors would show a leak.
    stored = Path(f"/proc/{spared}/root{disk.path}/fleet")
    done, samples = Counter(), []
    with ExitStack() as stack:
        links = [stack.enter_context(Proxy(shard.address)) for shard in shards]
        job = Launcher(tmp_path / "soak", servers=servers(links), job="soak", token=token)
        stack.callback(job.kill)
        job.start()
        job.await_steps(SAVE_EVERY + 2)
        while done["shard"] + done["worker"] < KILLS:
            (event,) = chance.choices(["shard", "worker", "link", "disk"], [80, 20, 15, 1])
            done[event] += 1
            if event == "shard":
                (victim := chance.choice(shards[1:])).kill()
                victim.start()
            elif event == "worker":
                job.kill(first=chance.randrange(RANKS))
                job.start()
            elif event == "link":
                chance.choice(links).cut()
            else:
                # The first shard to run out holds the job, so the others may write nothing.
                wait_until(lambda: disk.fill() or any(shard_status(s)["shortage"] for s in shards))
                disk.free()
            if chance.random() < 0.7:  # The others strike during the recovery.
                job.await_steps(chance.randrange(1, 16))
            time.sleep(chance.random() / 50)
            descriptors = len(os.listdir(f"/proc/{spared}/fd"))
            # RocksDB's MANIFEST grows to a limit of its own, which is more than this job's data.
            manifests = disk_bytes(stored, "MANIFEST-0*")
            data = disk_bytes(stored) - manifests
            samples.append((resident_bytes(spared) / 1e6, data / 1e6, descriptors))
        job.kill()
        job.last.value = job.saved() + 2 * SAVE_EVERY
        job.start()
        result = job.result()
        calm = {"servers": servers(start(3, env=secret)), "job": "calm", "token": token}
        undisturbed = Launcher(tmp_path / "calm", job.last.value, **calm)
        stack.callback(undisturbed.kill)
        undisturbed.start()
        print(f"\n{dict(done)} in {job.last.value} steps; the manifests have {manifests} bytes")
        assert result == undisturbed.result()
    quarter = len(samples) // 4
    names = ["memory, MB", "disk, MB", "descriptors"]
    for name, series in zip(names, zip(*samples, strict=True), strict=True):
        peaks = [max(series[i * quarter : (i + 1) * quarter]) for i in range(4)]
        print(f"{name}: the peaks of the quarters are {peaks}")
        assert peaks[3] < 1.15 * max(peaks[:2])
