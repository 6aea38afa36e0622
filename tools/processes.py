"""Starts shards and workers that never outlive their parent."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tools.ports import free_ports

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = Path(os.environ.get("GRADWIRE_PROGRAM", ROOT / "build/release/gradwire"))
START_SECONDS = 120

# Linux sends a child its death signal when the thread that started it ends, so one thread that
# lasts starts them all.
_parent_thread = ThreadPoolExecutor(1)


def spawn(
    command: Sequence[object], env: Mapping[str, object] | None = None, **popen: Any
) -> subprocess.Popen[str]:
    """The child sees no gradwire settings but `env`, and dies when this process does."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("GRADWIRE_")}
    chosen = {name: str(value) for name, value in (env or {}).items()}

    def start() -> subprocess.Popen[str]:
        return subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *map(str, command)],
            env={**inherited, "OMP_NUM_THREADS": "1", **chosen},
            text=True,
            **popen,
        )

    return _parent_thread.submit(start).result()


def output_of(*command: object, env: Mapping[str, object] | None = None, **popen: Any) -> str:
    """Runs a command to its end and returns its standard output. A failure raises."""
    with spawn(command, env, stdout=subprocess.PIPE, **popen) as process:
        output = process.communicate()[0]
    if process.returncode:
        raise ChildProcessError(f"{command} exited with status {process.returncode}:\n{output}")
    return output


@contextmanager
def reaped(processes: list[subprocess.Popen[str]]) -> Iterator[list[subprocess.Popen[str]]]:
    """Kills whichever of `processes` still run at the end."""
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def wait_for_all(processes: Sequence[subprocess.Popen[str]]) -> None:
    """Returns when all have succeeded, and raises as soon as one fails."""
    while True:
        codes = [process.poll() for process in processes]
        if failed := [code for code in codes if code]:
            raise ChildProcessError(f"a worker exited with status {failed[0]}")
        if None not in codes:
            return
        time.sleep(0.05)


class ShardProcess:
    """One `gradwire serve`, with its data and log in `folder`. A restart keeps its ports."""

    def __init__(
        self,
        folder: Path,
        shard: int = 0,
        shards: int = 1,
        flags: Sequence[object] = (),
        env: Mapping[str, object] | None = None,
        host: str = "127.0.0.1",
        prefix: Sequence[object] = (),
        threads: int | None = 1,
        ports: Sequence[int] = (0, 0),
    ) -> None:
        self.data_dir = folder / f"shard{shard}"
        self.log_path = folder / f"shard{shard}.log"
        self.address, self.http = (f"{host}:{port}" for port in ports)
        self.flags = ["--shard", shard, "--shards", shards, *flags]
        self.flags += ["--threads", threads] if threads else []
        self.env = env
        self.prefix = prefix
        folder.mkdir(parents=True, exist_ok=True)
        self.start()

    def launch(self) -> None:
        places = ["--listen", self.address, "--http", self.http, "--data-dir", self.data_dir]
        with self.log_path.open("a") as log:
            self._log_start = log.tell()
            command = [*self.prefix, PROGRAM, "serve", *places, *self.flags]
            self.process = spawn(command, self.env, stderr=log, start_new_session=True)

    def start(self) -> None:
        """Launches the shard and waits until it serves."""
        self.launch()
        deadline = time.monotonic() + START_SECONDS
        while not (ready := re.search(r"listening on (\S+) .*HTTP on (\S+)\n", self.log())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise ChildProcessError(f"the shard did not start:\n{self.log()}")
            time.sleep(0.005)
        self.address, self.http = ready.groups()

    def log(self) -> str:
        """What the latest process has written."""
        return self.log_path.read_bytes()[self._log_start :].decode(errors="replace")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def stop(self) -> int:
        """Sends SIGTERM and returns the exit status."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(START_SECONDS)


@contextmanager
def fleet(folder: Path, count: int, **options: Any) -> Iterator[list[ShardProcess]]:
    """The shards' ports stay theirs while they are down."""
    with ExitStack() as stack:
        shards = []
        for shard in range(count):
            ports = stack.enter_context(free_ports(2))
            shards.append(ShardProcess(folder, shard, count, ports=ports, **options))
            stack.callback(shards[-1].kill)
        yield shards


def servers(shards: Sequence[ShardProcess]) -> str:
    return ",".join(shard.address for shard in shards)


def new_token(*flags: str, env: Mapping[str, object] | None = None) -> str:
    process = spawn([PROGRAM, "token", *flags], env, stdout=subprocess.PIPE)
    return process.communicate()[0].strip()
