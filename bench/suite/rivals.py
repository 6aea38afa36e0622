"""Loss against bytes on one run, for gradwire and for published recipes that it can express."""

from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, NamedTuple

from bench.plot import draw_losses
from bench.report import Table
from bench.suite import training
from bench.suite.runs import RUNS
from tools.processes import ROOT

PLOT = ROOT / "docs/images/loss-and-bytes.png"


class Setting(NamedTuple):
    method: str
    label: str
    options: dict[str, Any]
    rate: float = 1  # Times dense training's.


def diloco(rate: float, momentum: float) -> Setting:
    """With the 4-bit values of streaming DiLoCo, but with no delay."""
    codecs = {"codec": "float4", "pull_codec": "float4"}
    outer = {"outer_optimizer": "nesterov", "outer_lr": rate, "outer_momentum": momentum}
    options = {"local_steps": 72, **codecs, **outer}
    return Setting("DiLoCo", f"outer rate {rate}, momentum {momentum}", options)


def sparse_loco(rate: float) -> Setting:
    """Twice its published density, to match the bytes. A pull has room for both workers' pushes."""
    selection = {"density": 1 / 16, "pull_density": 1 / 8, "per_tensor": True, "value_bits": 2}
    memory = {"residual_decay": 0.95, "residual_share": 0, "lookahead": 0}
    options = {"local_steps": 15, "outer_lr": rate, **selection, **memory}
    return Setting("SparseLoCo", f"outer rate {rate}", options)


def powersgd(rate: float) -> Setting:
    """It has no setting with fewer bytes."""
    options = {"codec": "powersgd", "compress_rank": 1}
    return Setting("PowerSGD", f"rank 1, {rate} times the rate", options, rate)


SETTINGS = [
    *(Setting("gradwire", f"traffic={each}", {"traffic": each}) for each in (1, 4)),
    *(diloco(*each) for each in [(0.7, 0.7), (1, 0.3)]),
    *map(sparse_loco, (1, 2)),
    *map(powersgd, (1, 0.5)),
]


def train(name: str, seed: int, setting: Setting) -> training.Result:
    run = RUNS[name]
    return training.by_gradwire(replace(run, rate=setting.rate * run.rate), seed, setting.options)


def compare(pool: Executor, name: str, seed: int, dense_loss: float) -> None:
    futures = [pool.submit(train, name, seed, each) for each in SETTINGS]
    table = Table("suite-rivals", "Method", "Setting", "Loss", "Above dense, %", "Ratio")
    points: dict[str, list[tuple[float, float]]] = {}
    for setting, future in zip(SETTINGS, futures, strict=True):
        _, loss, ratio, _ = future.result()
        excess = 100 * (loss / dense_loss - 1)
        table.add(setting.method, setting.label, f"{loss:.4g}", f"{excess:.1f}", ratio)
        points.setdefault(setting.method, []).append((8 / ratio, loss))
    draw_losses(points, dense_loss, PLOT)
