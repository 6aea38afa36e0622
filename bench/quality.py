"""Quality beside dense training and DDP's hooks, and bytes by the network interfaces' counters."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import mean
from typing import Any

from bench import trial
from bench.tasks import TASKS
from bench.trial import Outcome, Trial
from tools.processes import ROOT

RESULTS = ROOT / "build/bench/quality.json"


@dataclass(frozen=True)
class Method:
    name: str
    exchange: str
    options: dict[str, Any]
    all_seeds: bool = False  # The others run on the first seed only.
    rate: float | None = None


def recipe(name: str, **options: Any) -> Method:
    label = ", ".join([name, *(f"{key}={value}" for key, value in options.items())])
    return Method(label, "gradwire", {"plan": "sparse", "recipe": name, **options})


DENSE = Method("dense, one process", "alone", {}, all_seeds=True)
DEFAULT = Method("default", "gradwire", {}, all_seeds=True)
SPARSE = Method("sparse", "gradwire", {"plan": "sparse"}, all_seeds=True)
PEERS = [
    Method("DDP", "ddp", {}),
    Method("fp16 hook", "fp16", {}),
    Method("PowerSGD", "powersgd", {}),
]
METHODS = {
    "cnn": [DEFAULT, SPARSE, recipe("dgc-paper"), recipe("delta"), recipe("gradient"), *PEERS],
    "mlp": [SPARSE],
    "transformer": [
        DEFAULT,
        SPARSE,
        recipe("delta", overlap=True),
        recipe("gradient"),
        *PEERS,
    ],
}


def methods_of(task: str) -> Iterator[Method]:
    yield DENSE
    for rate in TASKS[task].other_rates:
        yield Method(f"dense at a rate of {rate}", "alone", {}, rate=rate)
    yield from METHODS[task]


class Results:
    """Each trial is saved as it ends, so that a benchmark that was stopped can go on."""

    def __init__(self, resume: bool) -> None:
        self._saved: dict[str, Any] = json.loads(RESULTS.read_text()) if resume else {}
        RESULTS.parent.mkdir(parents=True, exist_ok=True)

    def of(self, wanted: Trial) -> Outcome:
        key = json.dumps(asdict(wanted))
        if key not in self._saved:
            self._saved[key] = asdict(trial.run(wanted))
            RESULTS.write_text(json.dumps(self._saved, indent=1))
        return Outcome(**self._saved[key])


def print_row(task: str, method: str, outcomes: Sequence[Outcome]) -> None:
    dense = outcomes[0].dense_bytes
    cells = [
        task,
        method,
        f"{mean(each.score for each in outcomes):#.4g}",
        ", ".join(f"{each.score:#.4g}" for each in outcomes),
        f"{dense / mean(each.steady_bytes for each in outcomes):.3g}x",
        f"{dense / mean(each.whole_bytes for each in outcomes):.3g}x",
    ]
    print("|", " | ".join(cells), "|", flush=True)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="./dev bench quality", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--options", nargs="+", type=json.loads, help="JSON keywords to try in place of the methods"
    )
    parser.add_argument("--resume", action="store_true", help="keep the trials of the last run")
    args = parser.parse_args(arguments)
    tried = [Method(json.dumps(o), "gradwire", o, all_seeds=True) for o in args.options or []]

    results = Results(args.resume)
    print("| Model | Method | Score | By seed | Ratio after warm-up | Whole run |")
    print("|---|---|---|---|---|---|")
    for task in args.models:
        for method in tried or methods_of(task):
            seeds = args.seeds if method.all_seeds else args.seeds[:1]
            rate = method.rate or TASKS[task].rate
            outcomes = [
                results.of(Trial(task, s, rate, method.exchange, method.options)) for s in seeds
            ]
            print_row(task, method.name, outcomes)
