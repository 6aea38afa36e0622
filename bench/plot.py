"""The plots of docs/reference/performance.md."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

MARKERS = "osD^v<>"
OURS = "#1f66d0"
THEIRS = "#6b7280"


def draw_lines(
    panels: Mapping[str, Mapping[str, Sequence[float]]],
    xs: Sequence[float],
    x_label: str,
    y_label: str,
    path: Path,
) -> None:
    """A panel for each title, and in it a line for each name, on logarithmic axes."""
    figure = Figure(figsize=(5.5 * len(panels), 4.2), layout="constrained")
    for number, (title, lines) in enumerate(panels.items()):
        axes = figure.add_subplot(1, len(panels), number + 1)
        for marker, (name, ys) in zip(MARKERS, lines.items(), strict=False):
            color = OURS if name.startswith("gradwire") else THEIRS
            axes.loglog(xs, ys, color=color, marker=marker, label=name)
        axes.set(title=title, xlabel=x_label, ylabel=y_label)
        axes.set_xticks(xs, [f"{x:g}" for x in xs])
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.grid(alpha=0.3)
        if len(lines) > 1:
            axes.legend(fontsize=9)
    figure.savefig(path, dpi=110)


def draw_race(lines: Mapping[str, Sequence[tuple[float, ...]]], goal: float, path: Path) -> None:
    """Each line has pairs of seconds and loss."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.add_subplot()
    for marker, (name, points) in zip(MARKERS, lines.items(), strict=False):
        color = OURS if name == "gradwire" else THEIRS
        axes.plot(*zip(*points, strict=True), color=color, marker=marker, markersize=4, label=name)
    axes.axhline(goal, color=THEIRS, linestyle=":")
    axes.set(xlabel="seconds since launch", ylabel="held-out loss", xlim=(0, None), yscale="log")
    axes.yaxis.set_minor_formatter("{x:g}")
    axes.grid(alpha=0.3, which="both")
    axes.legend(fontsize=9, loc="upper right", bbox_to_anchor=(1, 0.9))
    figure.savefig(path, dpi=110)


def draw_losses(
    points: Mapping[str, Sequence[tuple[float, float]]], dense_loss: float, path: Path
) -> None:
    """Each method has pairs of bytes and loss."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.add_subplot()
    for marker, (name, each) in zip(MARKERS, points.items(), strict=False):
        color, line = (OURS, "-") if name == "gradwire" else (THEIRS, "")
        axes.plot(*zip(*each, strict=True), color=color, linestyle=line, marker=marker, label=name)
    axes.axhline(dense_loss, color=THEIRS, linestyle=":", label="dense, at 8 bytes")
    axes.set(xlabel="bytes for each element, worker and step, both ways", ylabel="held-out loss")
    axes.set_xlim(0, None)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=9)
    figure.savefig(path, dpi=110)
