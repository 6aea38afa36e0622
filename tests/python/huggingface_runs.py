"""What each rank does in test_huggingface.py."""

import os
import signal

import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, T5Config, T5ForConditionalGeneration

import gradwire
from forked_ranks import copy_of
from gradwire.huggingface import Trainer, TrainerMixin

ARGUMENTS = {
    "use_cpu": True,
    "max_steps": 12,
    "learning_rate": 0.01,
    "warmup_steps": 2,
    "per_device_train_batch_size": 2,
    "save_strategy": "no",
    "logging_steps": 1,
    "disable_tqdm": True,
}


def rank():
    return int(os.environ.get("RANK", 0))


def rows(count, seed):
    """Sequences that count upwards, with different numbers of labels."""
    starts = torch.randint(32, (count, 1), generator=torch.Generator().manual_seed(seed))
    tokens = (starts + torch.arange(12)) % 32
    return [
        {"input_ids": row, "labels": row.where(torch.arange(12) < 4 + i % 8, -100)}
        for i, row in enumerate(tokens)
    ]


def gpt2(seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "n_positions": 12, "n_embd": 32, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


class Watch(transformers.TrainerCallback):
    def __init__(self, fail_at, overflow_at, clamp):
        self.fail_at, self.overflow_at, self.clamp = fail_at, overflow_at, clamp
        self.evaluated, self.stepped, self.rates = {}, {}, []

    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step == self.fail_at:
            raise RuntimeError("a bad batch")
        if state.global_step in self.overflow_at:
            self.spoiler = model.lm_head.weight.register_hook(lambda grad: grad * torch.inf)

    def on_step_end(self, args, state, control, model, optimizer, **_):
        if state.global_step - 1 in self.overflow_at:
            self.spoiler.remove()
        if self.clamp:
            model.transformer.wpe.weight.data.clamp_(-self.clamp, self.clamp)
        self.stepped[state.global_step] = copy_of(model)
        self.rates.append(optimizer.param_groups[0]["lr"])

    def on_evaluate(self, args, state, control, model, **_):
        self.evaluated[state.global_step] = copy_of(model)


class Preempt(transformers.TrainerCallback):
    """Rank 1 gets a SIGTERM in step 4. With `stops`, the script handles that itself."""

    def __init__(self, stops):
        self.stops = stops

    def on_train_begin(self, *_, **__):
        if self.stops:
            signal.signal(signal.SIGTERM, lambda *_: None)

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step == 3 and rank() == 1:
            signal.raise_signal(signal.SIGTERM)

    def on_step_end(self, args, state, control, **_):
        if self.stops and state.global_step == 5:
            control.should_save = control.should_training_stop = True


def train(
    options=None,
    stock=False,
    folder="out",
    resume=None,
    sgd=False,
    runs=1,
    own_seed=False,
    fail=(None, None),
    overflow_at=None,
    preempt=False,
    clamp=None,
    **arguments,
):
    reported = []
    report = gradwire.Optimizer.report
    gradwire.Optimizer.report = lambda self, loss: (reported.append(loss), report(self, loss=loss))
    model = gpt2(rank() if own_seed else 0)
    optimizers = None, None
    if sgd:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        optimizers = optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    watch = Watch(
        fail[1] if fail[0] == rank() else None, (rank() == 1 and overflow_at) or [], clamp
    )
    trainer = (transformers.Trainer if stock else Trainer)(
        model,
        transformers.TrainingArguments(folder.format(rank=rank()), **{**ARGUMENTS, **arguments}),
        train_dataset=rows(28, 0),
        eval_dataset=rows(8, 1),
        optimizers=optimizers,
        callbacks=[watch] + [Preempt("enable_jit_checkpoint" not in arguments)] * preempt,
        **({} if stock else {"gradwire": options}),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if overflow_at:  # Accelerate makes a scaler only for a GPU.
        accelerator = trainer.accelerator
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(
            trainer.optimizer.optimizer
        )
    for _ in range(runs):
        trainer.train(resume and resume.format(rank=rank()))
    history = trainer.state.log_history
    return {
        "weights": copy_of(model),
        "wrapper": type(trainer.model_wrapped).__name__,
        "optimizer": type(trainer.optimizer.optimizer).__module__,
        "history": history,
        "losses": [each["loss"] for each in history if "loss" in each],
        "reported": reported,
        "best": trainer.state.best_global_step,
        "scale": overflow_at and trainer.accelerator.scaler.get_scale(),
        **{name: getattr(watch, name) for name in ("evaluated", "stepped", "rates")},
    }


def translate():
    class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
        pass

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1}
    model = T5ForConditionalGeneration(T5Config(**sizes, num_heads=2, decoder_start_token_id=0))
    arguments = transformers.Seq2SeqTrainingArguments(
        "out", **ARGUMENTS, predict_with_generate=True, generation_max_length=4
    )
    trainer = Seq2SeqTrainer(model, arguments, train_dataset=rows(28, 0), gradwire={"density": 0.2})
    before = trainer.evaluate(rows(16, 1))["eval_loss"]
    metrics = trainer.train().metrics
    output = trainer.predict(rows(16, 1))
    return {
        "weights": copy_of(model),
        "losses": (before, output.metrics["test_loss"]),
        "generated": len(output.predictions),
        "metrics": metrics,
    }


def construct(options=None, environment=None, override=None, **arguments):
    arguments = transformers.TrainingArguments("out", **{**ARGUMENTS, **arguments})
    vars(arguments).update(override or {})
    os.environ.update(environment or {})
    Trainer(gpt2(), arguments, gradwire=options)
    return {}


def mix_in_last():
    class Backwards(transformers.Trainer, TrainerMixin):
        pass

    return {}
