"""Trains a small CNN on Fashion-MNIST in federated rounds, with all 100 clients in one process.

    gradwire serve --listen 127.0.0.1:7600 --http 127.0.0.1:7700 --data-dir run/shard &
    python examples/federated.py --servers 127.0.0.1:7600 --state-dir run/clients

Kill either and start it again, and the run goes on to the same weights. Prometheus can scrape
127.0.0.1:7700/metrics. Without those two flags, the shard and the clients live in this process.
"""

import argparse
import json
import math
import random
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import gradwire
from examples.train import DATA, accuracy, load

BYTE_COUNTS = ("bytes_pushed", "dense_bytes_pushed", "bytes_pulled")


def small_cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64 * 3 * 3, 10),
    )


def split(data: TensorDataset, users: int, iid: bool, seed: int) -> list[TensorDataset]:
    """Equal random shares, or two runs each of the data sorted by label."""
    generator = torch.Generator().manual_seed(seed)
    if iid:
        shares = list(torch.randperm(len(data), generator=generator).tensor_split(users))
    else:
        runs = data.tensors[1].argsort(stable=True).tensor_split(2 * users)
        pairs = torch.randperm(2 * users, generator=generator).view(users, 2).tolist()
        shares = [torch.cat([runs[first], runs[second]]) for first, second in pairs]
    return [TensorDataset(*data[rows]) for rows in shares]


def chance_for(*keys: int) -> random.Random:
    """Depends on nothing else, so that a resumed run repeats."""
    return random.Random(str(keys))


def survivors(drawn: list[int], users: int, vanish: float, chance: random.Random) -> list[int]:
    vanishing = [chance.random() < vanish for _ in range(users)]
    return [client for client in drawn if not vanishing[client]]


def train_locally(
    model: nn.Module,
    data: TensorDataset,
    sgd: torch.optim.Optimizer,
    epochs: int,
    batch_size: int,
    chance: random.Random,
) -> float:
    """Returns the mean loss."""
    generator = torch.Generator().manual_seed(chance.getrandbits(63))
    losses = []
    for _ in range(epochs):
        for rows in torch.randperm(len(data), generator=generator).split(batch_size):
            images, labels = data[rows]
            sgd.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            sgd.step()
            losses.append(loss.item())
    return fmean(losses)


def cosine(round_: int, rounds: int) -> float:
    return (1 + math.cos(math.pi * round_ / rounds)) / 2


def take_turn(
    federation: gradwire.Federation,
    model: nn.Module,
    client: int,
    data: TensorDataset,
    args: argparse.Namespace,
) -> float:
    decay = cosine(federation.round, args.epochs)
    if args.recipe == "gradient":
        images, labels = data.tensors
        batch_loss = nn.functional.cross_entropy(model(images), labels)
        batch_loss.backward()
        federation.push(client, samples=len(data), lr_factor=decay)
        return batch_loss.item()
    chance = chance_for(args.seed, federation.round, client)
    epochs = chance.randint(1, args.local_ep) if args.unequal else args.local_ep
    sgd = torch.optim.SGD(model.parameters(), args.lr * decay, args.momentum)
    loss = train_locally(model, data, sgd, epochs, args.local_bs, chance)
    federation.push(client, samples=len(data), lr_factor=decay)
    return loss


class Log:
    """Shows each round in the terminal, to Prometheus and to TensorBoard."""

    def __init__(self, federation: gradwire.Federation, args: argparse.Namespace) -> None:
        self._federation = federation
        # A process counts only its own bytes, so those of the earlier ones are kept here.
        self._path = args.state_dir / "bytes.json" if args.state_dir else None
        self._earlier = dict.fromkeys(BYTE_COUNTS, 0)
        if self._path and self._path.exists() and federation.round > 0:
            self._earlier = json.loads(self._path.read_text())
        self._board = None
        if args.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(args.tensorboard, purge_step=federation.round + 1)

    def totals(self) -> dict[str, float]:
        stats = self._federation.stats()
        return {name: self._earlier[name] + stats[name] for name in BYTE_COUNTS}

    def write(self, contributors: int, scores: dict[str, float]) -> None:
        round_, totals = self._federation.round, self.totals()
        if self._path:
            self._path.with_suffix(".new").write_text(json.dumps(totals))
            self._path.with_suffix(".new").replace(self._path)
        self._federation.report(scores | totals)
        if self._board:
            for name, value in (scores | totals).items():
                self._board.add_scalar(name, value, round_)
            self._board.flush()
        up, dense, down = (totals[name] / 1e6 for name in BYTE_COUNTS)
        shown = "".join(f"{name} {value:6.3f}  " for name, value in scores.items())
        print(
            f"round {round_:3}  {contributors:2} clients  {shown}"
            f"up {up:.2f} MB instead of {dense:.1f}  down {down:.2f} MB",
            flush=True,
        )


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Federated rounds on Fashion-MNIST.")
    add = parser.add_argument
    add("--data", type=Path, default=DATA)
    add("--servers", help="by default GRADWIRE_SERVERS, or a shard in this process")
    add("--job", default="federated")
    add("--state-dir", type=Path, help="where the clients' residuals rest")
    add("--tensorboard", type=Path, metavar="DIR", help="needs the package tensorboard")
    add("--epochs", type=int, default=50, help="rounds")
    add("--num-users", type=int, default=100)
    add("--frac", type=float, default=0.1)
    add("--iid", action="store_true", help="otherwise each client has one or two labels")
    add("--local-ep", type=int, default=1)
    add("--unequal", action="store_true", help="each turn takes 1 to --local-ep epochs")
    add("--local-bs", type=int, default=50)
    add("--lr", type=float, default=0.05)
    add("--momentum", type=float, default=0.5)
    add("--vanish", type=float, default=0, help="the chance that a drawn client never answers")
    add("--recipe", choices=["delta", "gradient"], default="delta")
    add("--seed", type=int, default=0)
    add(
        "--options",
        type=json.loads,
        default={},
        metavar="JSON",
        help='more keywords for gradwire.Federation, such as {"density": 1}',
    )
    return parser.parse_args()


def main() -> None:
    args = parse()
    shares = split(load(args.data, "train"), args.num_users, args.iid, args.seed)
    torch.manual_seed(args.seed)
    model = small_cnn()
    # This process waits only once all of its clients have had their turn, so it need not wait long.
    options: dict[str, Any] = {"round_deadline": 0.05}
    if args.recipe == "gradient":
        options |= {"outer_lr": args.lr}
    with gradwire.Federation(
        model,
        num_users=args.num_users,
        frac=args.frac,
        state_dir=args.state_dir,
        servers=args.servers,
        job=args.job,
        recipe=args.recipe,
        seed=args.seed,
        **options | args.options,
    ) as federation:
        log = Log(federation, args)
        if federation.round > 0:
            print(f"resuming at round {federation.round}")
        while federation.round < args.epochs:
            chance = chance_for(args.seed, federation.round)
            clients = survivors(federation.drawn, args.num_users, args.vanish, chance)
            losses = [take_turn(federation, model, c, shares[c], args) for c in clients]
            contributors = federation.next_round()
            scores = {}
            if clients:
                scores["loss"] = fmean(losses)
                scores["accuracy"] = fmean(accuracy(model, shares[c]) for c in clients)
            log.write(contributors, scores)
        test_accuracy = accuracy(model, load(args.data, "t10k"))
        federation.report(test_accuracy=test_accuracy)
        federation.finish()
        totals = log.totals()
    ratio = totals["dense_bytes_pushed"] / totals["bytes_pushed"]
    print(f"test accuracy {test_accuracy:.2f}%, with {ratio:.1f}x fewer bytes uploaded")


if __name__ == "__main__":
    main()
