"""What each rank does in test_scripts.py."""

import os

import peft
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradwire
from forked_ranks import copy_of
from gradwire._replicas import plain
from gradwire.huggingface import Trainer
from huggingface_runs import ARGUMENTS, gpt2, rank, rows
from support import adamw, loss_of, new_model


def become_site(sites):
    """Pairs of ranks form launches of their own."""
    site, own = divmod(rank(), 2)
    os.environ.update(sites[site], RANK=str(own), WORLD_SIZE="2")
    return site


def accelerated(order, sites=None, **options):
    stream = rank()
    if sites:
        become_site(sites)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision="bf16")
    model = new_model()
    optimizer = adamw(model.parameters())
    if order == "before":
        optimizer = gradwire.Optimizer(optimizer, model, **options)
    model, optimizer = accelerator.prepare(model, optimizer)
    if order == "after":
        optimizer = gradwire.Optimizer(optimizer, model, **options)
    for step in range(16):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, step, stream))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    joined = optimizer.optimizer if order == "before" else optimizer
    if order:
        joined.close()
    return {"weights": copy_of(accelerator.unwrap_model(model)), "steps": order and joined.steps}


def with_lora(sites):
    stream, site = rank(), become_site(sites)
    dist.init_process_group("gloo")
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model = module = peft.get_peft_model(gpt2(site), config)
    if site == 0:
        model = torch.compile(DistributedDataParallel(model), backend="eager")
    else:
        fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with gradwire.Optimizer(adamw(model.parameters()), model) as optimizer:
        for step in range(8):
            optimizer.zero_grad()
            for half in range(2):
                tokens = torch.stack(
                    [r["input_ids"] for r in rows(2, 8 * step + 2 * stream + half)]
                )
                model(tokens, labels=tokens).loss.backward()
            optimizer.step()
    return {"weights": {name: plain(each).clone() for name, each in module.named_parameters()}}


class Recording(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.seen = rows(32, 0), []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.seen.append(index)
        return self.rows[index]


def trainer_at_a_site(sites, folder, resume=None):
    site, data, model = become_site(sites), Recording(), gpt2()
    own = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "report_to": "tensorboard"}
    arguments = transformers.TrainingArguments(f"{folder}/{site}", **{**ARGUMENTS, **own})
    trainer = Trainer(model, arguments, train_dataset=data)
    trainer.train(resume and f"{folder}/{site}/{resume}")
    return {"weights": copy_of(model), "seen": data.seen}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows(64, 0))


def collectives_of_trainer(steps):
    """How often it has used the process group."""
    own = {"max_steps": steps, "logging_steps": 1000}
    trainer = Trainer(
        gpt2(),
        transformers.TrainingArguments("out", **{**ARGUMENTS, **own}),
        train_dataset=Stream(),
    )
    group = dist.group.WORLD._get_backend(torch.device("cpu"))
    before = group._get_sequence_number_for_group()
    trainer.train()
    return {"calls": group._get_sequence_number_for_group() - before}
