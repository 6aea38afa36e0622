"""Each codec's speed, ratio and accuracy, and the fast ones beside torch and bitsandbytes.

It rewrites the tables of docs/reference/performance.md if all three parts have results in
build/bench.
"""

import argparse
import json
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

import gradwire
from bench.report import FOLDER, Table, shown
from examples.train import DATA, accuracy, load
from gradwire import _core
from tools.processes import ROOT, fleet, output_of, servers

WORKERS = 2
STEPS = 600
BATCH = 32

# Besides each codec's defaults.
VARIANTS: dict[str, list[dict[str, float]]] = {
    "topk": [{"density": 0.01, "value_bits": 4}],
    "dgc": [{"density": 0.01}],
    "qsgd": [{"quantum_num": 7}],
    "powersgd": [{"compress_rank": 4}],
}

# For plain SGD. A vote has no magnitude, and momentum lengthens the steps.
USUAL_RATE = 0.2
RATES = {"signsgd": 0.003, "signum": 0.001, "dgc": 0.05}
OWN_MOMENTUM = {"signum", "dgc"}


def methods() -> dict[str, dict[str, Any]]:
    """The options of each row, by its name as codec_speed takes it."""
    return {
        ",".join([codec, *(f"{k}={v}" for k, v in knobs.items())]): {"codec": codec, **knobs}
        for codec in _core.codec_names()
        for knobs in [{}, *VARIANTS.get(codec, [])]
    }


def our_times(names: Sequence[str]) -> dict[str, list[float]]:
    lines = output_of(ROOT / "build/release/bench/codec_speed", *names).splitlines()
    return {name: [*map(float, figures)] for name, *figures in map(str.split, lines)}


def race() -> None:
    from bench import codec_rivals  # bitsandbytes takes seconds to import.

    rivals = codec_rivals.rivals()
    ours = our_times(list(rivals))
    x = codec_rivals.tensor()
    columns = ("Codec", "Encode, ms", "Times memcpy", "torch, ms", "bitsandbytes, ms", "Speed-up")
    table = Table("codecs-race", *columns)
    for name, (in_torch, in_bnb) in rivals.items():
        seconds = ours[name][0]
        theirs = [codec_rivals.best_seconds(each, x) for each in (in_torch, in_bnb) if each]
        cells = [1e3 * theirs[0], 1e3 * theirs[1] if in_bnb else ""]
        table.add(name, 1e3 * seconds, seconds / ours["memcpy"][0], *cells, min(theirs) / seconds)
    table.add("memcpy", 1e3 * ours["memcpy"][0], 1.0, "", "", "")


def speed() -> None:
    table = Table("codecs-speed", "Codec", "Encode, ms", "Decode, ms", "Error")
    for name, (encoding, decoding, error) in our_times(list(methods())).items():
        table.add(name, 1e3 * encoding, 1e3 * decoding, error)


def small_cnn() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 8, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def run(
    data: TensorDataset, options: dict[str, Any], momentum: float
) -> tuple[nn.Module, dict[str, float]]:
    """Returns the last rank's model and stats. Rank 0 also uploads the first weights."""
    models = [small_cnn() for _ in range(WORKERS)]
    rate = RATES.get(options["codec"], USUAL_RATE) / (4 if momentum else 1)
    images, labels = data.tensors
    batches = torch.randperm(len(labels))[: STEPS * WORKERS * BATCH].view(STEPS, WORKERS, BATCH)

    def work(rank: int) -> dict[str, float]:
        torch.set_num_threads(1)
        model = models[rank]
        sgd = torch.optim.SGD(model.parameters(), rate, momentum)
        with gradwire.Optimizer(sgd, model, rank=rank, world_size=WORKERS, **options) as optimizer:
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
            for rows in batches[:, rank]:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
                optimizer.step()
                schedule.step()
            return optimizer.stats()

    with ThreadPoolExecutor(WORKERS) as pool:
        return models[-1], list(pool.map(work, range(WORKERS)))[-1]


def training() -> None:
    data, held_out = load(DATA, "train"), load(DATA, "t10k")
    columns = ("Codec", "Push ratio", "Pull ratio", "Accuracy, %", "With momentum")
    table = Table("codecs-training", *columns)
    with tempfile.TemporaryDirectory() as folder, fleet(Path(folder), 1) as shards:
        for name, options in methods().items():
            options |= {"servers": servers(shards)}
            model, stats = run(data, {**options, "job": name}, momentum=0)
            ratios = [stats[f"dense_bytes_{w}"] / stats[f"bytes_{w}"] for w in ("pushed", "pulled")]
            second: float | str = ""
            if options["codec"] not in OWN_MOMENTUM:
                second = accuracy(run(data, {**options, "job": f"{name}+"}, 0.9)[0], held_out)
            table.add(name, *ratios, accuracy(model, held_out), second)


def markdown(rows: list[dict[str, Any]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0])]
    for row in rows:
        name, *cells = row.values()
        lines.append([f"`{name.replace(',', ', ')}`", *map(shown, cells)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def write_docs() -> None:
    paths = [FOLDER / f"codecs-{part}.json" for part in PARTS]
    if not all(path.exists() for path in paths):
        return
    raced, timed, trained = (json.loads(path.read_text()) for path in paths)
    times = {row["Codec"]: row for row in timed}
    page = ROOT / "docs/reference/performance.md"
    text = page.read_text()
    for name, rows in {"race": raced, "all": [r | times[r["Codec"]] for r in trained]}.items():
        marker = f"<!-- ./dev bench codecs writes this table: {name} -->\n\n"
        text = re.sub(f"{re.escape(marker)}(\\|.*\n)*", marker + markdown(rows), text)
    page.write_text(text)


PARTS = {"race": race, "speed": speed, "training": training}


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="./dev bench codecs", description=__doc__)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    torch.set_num_threads(1)
    for part in parser.parse_args(arguments).parts:
        PARTS[part]()
    write_docs()
