"""A language model's loss against the clock, for two workers behind home connections.

The clock starts before the processes do, and never stops.
"""

import argparse
import itertools
import json
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import torch

from bench import far_peers, language, peers, plot
from bench.cluster import cluster
from bench.home import Home
from bench.racer import Entry
from bench.report import FOLDER, Table
from tools.processes import ROOT

PLOT = ROOT / "docs/images/home-race.png"
CURVES = FOLDER / "home-race-curves.json"
NAMES = {"gradwire": "gradwire", **far_peers.NAMES, **peers.NAMES}
ENTRIES = [
    Entry("gradwire"),
    Entry("diloco"),
    Entry("hivemind"),
    Entry("powersgd", steps_between_saves=20),
    Entry("ddp", steps_between_saves=2),
]


class Point(NamedTuple):
    step: float
    seconds: float
    loss: float


def scored(folder: Path, ranks: int, start: float) -> list[Point]:
    """The mean of the ranks' weights is scored, which flatters methods whose ranks differ."""
    model, points = language.new_model(0), []
    for step in sorted({int(path.name.split("-")[0]) for path in folder.glob("*-*")}):
        paths = list(folder.glob(f"{step}-*"))
        if len(paths) == ranks:
            times, saved = zip(*map(torch.load, paths), strict=True)
            model.load_state_dict(
                {k: sum(each[k].float() for each in saved) / ranks for k in saved[0]}
            )
            points.append(Point(step, max(times) - start, language.held_out_loss(model)))
    return points


def race(entry: Entry, seconds: float) -> list[Point]:
    home = Home()
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        with home.ranks("bench.racer", entry, entry.workers) as ranks:
            home.slow_down(ranks)
            ranks.tell("run", folder, 1_000_000)
            while time.monotonic() < start + seconds:
                if any(rank.poll() is not None for rank in ranks.ranks):
                    raise ChildProcessError("a rank has failed")
                time.sleep(0.5)
        return scored(Path(folder), entry.workers, start)


def dense(steps: int) -> list[Point]:
    """DDP's arithmetic, in one process with no network."""
    with tempfile.TemporaryDirectory() as folder:
        with cluster("bench.racer", asdict(Entry("alone")), 1, 0) as alone:
            alone.ask("run", folder, steps)
        return scored(Path(folder), 1, 0)


def reached(curve: Sequence[Point], loss: float) -> Point | None:
    """Where the line through the points first comes down to `loss`."""
    for before, after in itertools.pairwise(curve):
        if after.loss <= loss:
            part = (before.loss - loss) / (before.loss - after.loss)
            return Point(*(a + part * (b - a) for a, b in zip(before, after, strict=True)))
    return None


def report(curves: dict[str, list[Point]], loss: float) -> None:
    table = Table("home-race", "Method", "Step, ms", "Last loss", f"Steps to {loss}", "Seconds")
    for key, curve in curves.items():
        if key == "dense":
            continue
        first, last = curve[0], curve[-1]
        step = (last.seconds - first.seconds) / (last.step - first.step)
        cells: tuple[object, object] = ("", f"over {last.seconds:.0f}")
        if point := reached(curve, loss):
            cells = (round(point.step), point.seconds)
        elif key == "ddp" and (point := reached(curves["dense"], loss)):
            seconds = last.seconds + (point.step - last.step) * step
            cells = (round(point.step), f"{seconds:,.0f}, extrapolated")
        table.add(NAMES.get(key, key), 1e3 * step, f"{last.loss:.3f}", *cells)


def main(arguments: Sequence[str]) -> None:
    methods = ["dense", *(entry.exchange for entry in ENTRIES)]
    parser = argparse.ArgumentParser(prog="./dev bench home_race", description=__doc__)
    parser.add_argument("--loss", type=float, default=4.4, help="the one to reach")
    parser.add_argument("--seconds", type=float, default=150, help="for each method")
    parser.add_argument("--dense-steps", type=int, default=480)
    parser.add_argument(
        "--methods", nargs="*", choices=methods, help="the others keep their last curves"
    )
    parser.add_argument("--options", type=json.loads, help="JSON keywords for those methods")
    args = parser.parse_args(arguments)

    language.prepare()
    kept = json.loads(CURVES.read_text()) if args.methods is not None and CURVES.exists() else {}
    curves = {key: [Point(*point) for point in curve] for key, curve in kept.items()}
    for key in methods if args.methods is None else args.methods:
        if key == "dense":
            curves[key] = dense(args.dense_steps)
        else:
            entry = next(each for each in ENTRIES if each.exchange == key)
            name = f"{key} {json.dumps(args.options)}" if args.options else key
            curves[name] = race(replace(entry, options=args.options or {}), args.seconds)
        CURVES.write_text(json.dumps(curves))
    report(curves, args.loss)
    if all(key in curves for key in methods):
        lines = {NAMES[key]: [point[1:] for point in curves[key]] for key in methods[1:]}
        plot.draw_race(lines, args.loss, PLOT)
