"""Results as a Markdown table on the terminal, and as JSON in build/bench."""

import json
import math
from collections.abc import Sequence

from tools.processes import ROOT

FOLDER = ROOT / "build/bench"


def percentile(samples: Sequence[float], percent: float) -> float:
    """By nearest rank, so the 99th of fewer than 100 samples is the largest."""
    return sorted(samples)[math.ceil(len(samples) * percent / 100) - 1]


class Table:
    def __init__(self, name: str, *columns: str) -> None:
        FOLDER.mkdir(parents=True, exist_ok=True)
        self._path = FOLDER / f"{name}.json"
        self._columns = columns
        self._rows: list[dict[str, object]] = []
        print("\n|", " | ".join(columns), "|")
        print("|---" * len(columns) + "|", flush=True)

    def add(self, *cells: object, **details: object) -> None:
        """`details` go only to the JSON."""
        self._rows.append({**dict(zip(self._columns, cells, strict=True)), **details})
        self._path.write_text(json.dumps(self._rows, indent=1))
        print("|", " | ".join(map(shown, cells)), "|", flush=True)


def shown(cell: object) -> str:
    if not isinstance(cell, float):
        return f"{cell:,}" if isinstance(cell, int) else str(cell)
    return f"{cell:,.0f}" if cell >= 99.95 else f"{cell:#.3g}"
