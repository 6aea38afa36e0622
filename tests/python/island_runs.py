"""What each rank does in test_islands.py. The islands are subgroups of one process group."""

import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import gradwire
from gradwire._replicas import plain
from support import adamw, new_sgd
from tools.processes import fleet, servers

ROWS = 24  # In each island's step.


def new_model(seed, width, normed=False):
    torch.manual_seed(seed)
    middle = [nn.BatchNorm1d(width)] * normed + [nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    return nn.Sequential(nn.Linear(20, width), *middle, nn.Linear(width, 5))


def loss_of(model, step, rows, first, offset=0):
    x = torch.randn(200, 20, generator=torch.Generator().manual_seed(step))[first : first + rows]
    return (model(x) - x[:, :5].sin() - offset).square().mean()


class Site:
    """This rank's island, of those in `islands`: such as [["ddp", 2], ["fsdp", 3], ["one", 1]]."""

    def __init__(self, islands, width=400, same_weights=True, normed=False, skew=0):
        torch.set_num_threads(1)
        dist.init_process_group("gloo")
        first = 0
        for number, (kind, size) in enumerate(islands):
            ranks = list(range(first, first := first + size))
            group = dist.new_group(ranks)
            if dist.get_rank() in ranks:
                self.number, self.kind, self.size, self.group = number, kind, size, group
        self.count = len(islands)
        self.offset = skew * self.number
        self.index = self.group.rank()
        self.module = self.model = new_model(0 if same_weights else self.number, width, normed)
        if self.kind == "ddp":
            self.model = DistributedDataParallel(self.module, process_group=self.group)
        elif self.kind != "one":
            mesh = DeviceMesh.from_group(self.group, "cpu")
            if self.kind == "hsdp":
                mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("copies", "slices"))
            for layer in (self.module[0], self.module):
                fully_shard(layer, mesh=mesh)

    def join(self, sgd=False, numbered=True, **options):
        inner = new_sgd(self.model) if sgd else adamw(self.model.parameters())
        place = {"rank": self.number, "world_size": self.count, "weight": 1} if numbered else {}
        options = {"timeout": 60, "round_timeout": 120, **place, **options}
        self.optimizer = gradwire.Optimizer(inner, self.model, **options)
        return self.optimizer

    def fit(self, until, clip=None, after_step=None):
        rows = ROWS // self.size
        while (step := self.optimizer.steps) < until:
            self.optimizer.zero_grad()
            first = self.number * ROWS + self.index * rows
            loss_of(self.model, step, rows, first, self.offset).backward()
            if clip:
                nn.utils.clip_grad_norm_(self.model.parameters(), clip)
            self.optimizer.step()
            if after_step:
                after_step(step)

    def results(self):
        weights = {name: plain(each).clone() for name, each in self.module.state_dict().items()}
        return {"weights": weights, "stats": self.optimizer.stats()}


def train(islands, steps=12, clip=None, clamp=None, site=None, **options):
    own = Site(islands, **(site or {}))

    @torch.no_grad()
    def edit(_):
        own.module[0].weight.clamp_(-clamp, clamp)

    with own.join(**options) as optimizer:
        own.fit(steps, clip, clamp and edit)
        place = optimizer.rank, optimizer.world_size
        held = sum(each.numel() for each in optimizer._replicas.tensors)
    return {**own.results(), "place": place, "held": held}


def train_in_proportion(islands, **options):
    """Every rank has 8 rows, so a larger island has more of them."""
    own = Site(islands, width=64)
    with own.join(numbered=False, sgd=True, density=1, **options) as optimizer:
        for step in range(6):
            optimizer.zero_grad()
            loss_of(own.model, step, 8, 8 * dist.get_rank()).backward()
            nn.utils.clip_grad_norm_(own.model.parameters(), 0.5)
            optimizer.step()
    return own.results()


def through_checkpoint(islands, folder, save_at=None, resume=False, until=24, **options):
    own = Site(islands)
    where = {"checkpoint_id": f"{folder}/{own.number}", "process_group": own.group}
    with own.join(if_exists="resume" if resume else "join", **options) as optimizer:
        if resume:
            state = dict(zip("mo", get_state_dict(own.model, optimizer), strict=True))
            dcp.load(state, **where)
            set_state_dict(
                own.model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
            )
        first = optimizer.steps
        if save_at:
            own.fit(save_at)
            assert optimizer.checkpoint()
            dcp.save(dict(zip("mo", get_state_dict(own.model, optimizer), strict=True)), **where)
        own.fit(until)
    return {**own.results(), "first": first}


def with_a_shard_fault(islands, fault, **options):
    """Rank 0 runs the shards, and strikes between two steps."""
    own = Site(islands)
    with fleet(Path("shards"), 2 * (dist.get_rank() == 0)) as shards:

        def strike(step):
            dist.barrier()
            if fault and step in (4, 9) and shards:
                shard = shards[step % 2]
                shard.kill()
                if fault == "disk":
                    shard.data_dir.rename(f"lost-{step}")
                shard.start()

        names = [servers(shards)]
        dist.broadcast_object_list(names)
        with own.join(servers=names[0], job="j", **options):
            own.fit(16, after_step=strike)
        dist.barrier()
    return own.results()


def with_a_stopped_rank(islands, **options):
    """The last rank falls silent, while the other of its island goes on sending heartbeats."""
    own = Site(islands, width=64)
    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())

    def stop(step):
        if step == 3 and os.getpid() == pids[-1]:
            os.kill(os.getpid(), signal.SIGSTOP)

    with own.join(**options) as optimizer:
        own.fit(12, after_step=stop)
        if dist.get_rank() == 0:
            os.kill(pids[-1], signal.SIGCONT)
        alone = optimizer.steps
    return {"steps": alone}


def with_an_error(islands, **options):
    own = Site(islands)
    with own.join(**options) as optimizer:
        loss_of(own.model, 0, 4, 0).backward()
        if own.index == 1:
            own.module[0].bias.grad.to_local().fill_(torch.nan)
        try:
            optimizer.step()
        except gradwire.NotFiniteError as error:
            message = str(error)
        own.fit(4)
    return {**own.results(), "message": message}


def sampled(islands, length, **options):
    own = Site(islands, width=16)
    seen = []
    with own.join(**options) as optimizer:
        sampler = gradwire.Sampler(range(length), optimizer, batch_size=3, epochs=2)
        for batch in DataLoader(range(length), batch_sampler=sampler):
            seen += batch.tolist()
            optimizer.zero_grad()
            loss_of(own.model, 0, len(batch), 0).backward()
            optimizer.step()
    return {"seen": seen}


def at_a_site(kind, site_size, env):
    """The processes form separate launches, which know nothing of each other."""
    site, rank = divmod(int(os.environ["RANK"]), site_size)
    os.environ.update(env[site], RANK=str(rank), WORLD_SIZE=str(site_size))
    own = Site([[kind, site_size]], width=64)
    with own.join(numbered=False) as optimizer:
        own.number = optimizer.rank
        own.fit(6)
        return {"place": (optimizer.rank, optimizer.world_size)}


def in_place_of_ddp(keeps_ddp):
    """DDP spans the whole job, so its ranks are the workers."""
    own = Site([["ddp" if keeps_ddp else "one", 2]], width=64, normed=True)
    with own.join(numbered=False):
        own.fit(6)
    return own.results()
