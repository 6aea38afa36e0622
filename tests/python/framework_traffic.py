"""One rank of a long run through a framework, measured by its network interface's counters."""

import json
import os
import sys
from pathlib import Path

import torch

from support import digest
from tools.network import interface_bytes


def huggingface(stock, folder, steps, source):
    import transformers

    from examples.huggingface_trainer import load
    from gradwire.huggingface import Trainer

    counters = []

    class Meter(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            counters.append(interface_bytes())

        def on_step_end(self, args, state, *_, **__):
            if state.global_step == steps:
                counters.append(interface_bytes())

    training, held_out = load(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=steps,
        per_device_train_batch_size=2,
        logging_steps=10,
        disable_tqdm=True,
    )
    trainer = (transformers.Trainer if stock else Trainer)(
        model, arguments, train_dataset=training, eval_dataset=held_out, callbacks=[Meter()]
    )
    before = trainer.evaluate()["eval_loss"]
    del model._is_accelerate_prepared  # After evaluate(), the stock Trainer would leave DDP out.
    trainer.train()
    return model, counters, before, trainer.evaluate()["eval_loss"]


def lightning(stock, folder, steps):
    import lightning.pytorch as pl
    from torch.utils.data import DataLoader

    from examples.lightning_strategy import DATA, Classifier, load
    from gradwire.lightning import Strategy

    counters = []

    class Meter(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 0:
                counters.append(interface_bytes())

        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == steps:
                counters.append(interface_bytes())

    pl.seed_everything(0)
    model = Classifier()
    trainer = pl.Trainer(
        accelerator="cpu",
        strategy="ddp" if stock else Strategy(plan="sparse"),
        devices=1,
        num_nodes=2,
        max_steps=steps,
        callbacks=[Meter()],
        default_root_dir=folder,
        enable_progress_bar=False,
    )
    held_out = DataLoader(load(DATA, "t10k"), 500)
    (before,) = trainer.validate(model, held_out, verbose=False)
    trainer.fit(model, DataLoader(load(DATA, "train"), 32, shuffle=True))
    (after,) = trainer.validate(model, held_out, verbose=False)
    return model, counters, before["val_loss"], after["val_loss"]


def main(framework, task):
    model, (first, last), before, after = {"huggingface": huggingface, "lightning": lightning}[
        framework
    ](**task)
    result = {
        "dense_bytes": 2 * 4 * task["steps"] * sum(p.numel() for p in model.parameters()),
        "training_bytes": last - first,
        "whole_bytes": interface_bytes(),  # Since the interface was made.
        "loss_before": before,
        "loss_after": after,
        "weights": digest(model),
    }
    Path(task["folder"], f"{os.environ['RANK']}.json").write_text(json.dumps(result))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
