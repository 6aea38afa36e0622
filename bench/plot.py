"""Quality against bytes, with a panel for each task."""

from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from bench.tasks import TASKS

MARKERS = "osD^v<>"


@dataclass(frozen=True)
class Point:
    method: str
    ours: bool
    bytes_per_step: float
    score: float


def draw(points: dict[str, list[Point]], path: Path) -> None:
    figure = Figure(figsize=(5.5 * len(points), 4.2), layout="constrained")
    for number, (task, methods) in enumerate(points.items()):
        axes = figure.add_subplot(1, len(points), number + 1)
        for ours, color in ((True, "#1f66d0"), (False, "#6b7280")):
            for i, point in enumerate(each for each in methods if each.ours == ours):
                label = f"gradwire {point.method}" if ours else point.method
                marker = MARKERS[i % len(MARKERS)]
                axes.scatter(
                    point.bytes_per_step, point.score, 60, color, marker=marker, label=label
                )
        axes.set(title=task, xscale="log", ylabel=TASKS[task].score_name)
        axes.set_xlabel("bytes for each worker and step, both ways")
        axes.xaxis.set_major_formatter(EngFormatter("B"))
        axes.grid(alpha=0.3)
        axes.legend(fontsize=9)
    figure.savefig(path, dpi=110)
