"""Hugging Face's `Trainer`, with gradwire in place of DDP. See docs/guide/frameworks.md."""

import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import Subset

from gradwire._framework import FrameworkJob, missing_extra, unsupported
from gradwire._preemption import Vote
from gradwire.optimizer import Optimizer
from gradwire.options import Options

try:
    import accelerate
    import transformers
    from accelerate.data_loader import IterableDatasetShard
    from transformers.trainer_jit_checkpoint import JITCheckpointCallback
    from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
except ModuleNotFoundError as error:
    raise missing_extra("huggingface", error) from error

if TYPE_CHECKING:
    _Base = transformers.Trainer
else:
    _Base = object

__all__ = ["Trainer", "TrainerMixin"]

_SHARDED = "every rank must hold the whole model"


class TrainerMixin(_Base):
    """Gives gradwire to a subclass of `transformers.Trainer`. It must come first among the bases:

        class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer): ...

    Args:
        gradwire: The keywords of `gradwire.Optimizer`, but for `rank` and `world_size`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"TrainerMixin must come before Trainer in the bases of {cls.__name__}")

    def __init__(self, *args: Any, gradwire: Options | None = None, **kwargs: Any) -> None:
        self._job = FrameworkJob(gradwire or {})
        self._joined: Optimizer | None = None
        super().__init__(*args, **kwargs)
        self._job.rank, self._job.world_size = self.args.process_index, self.args.world_size
        self._job.check_launch("Launch it with torchrun, and without a GPU set use_cpu=True")
        if stock := self.pop_callback(JITCheckpointCallback):
            stock.on_train_end(self.args, self.state, self.control)  # Takes its handler away.
            self.add_callback(_SaveOnSigterm(self.args))

    @property
    def gradwire_optimizer(self) -> Optimizer | None:
        """For `stats()` and `report()`. It is None outside training."""
        return self._job.optimizer

    def create_accelerator_and_postprocess(self) -> None:
        _check_arguments(self.args)
        super().create_accelerator_and_postprocess()
        _check_accelerator(self.accelerator)
        loading = self.accelerator.dataloader_config
        if self._spans_slow_links and loading.dispatch_batches is None:
            loading.dispatch_batches = False  # Or rank 0 would send out each batch of a stream.

    @property
    def _spans_slow_links(self) -> bool:
        """Whether the process group does. Uncompressed, DDP's result comes before speed."""
        return self.args.world_size > 1 and self._job.site is None and self._job.compresses

    def get_train_dataloader(self) -> Any:
        whole = self.train_dataset
        if (site := self._job.site) is not None and whole is not None:
            self.train_dataset = _share_of(whole, site.rank, site.world_size)
        try:
            return super().get_train_dataloader()
        finally:
            self.train_dataset = whole

    def train(self, *args: Any, **kwargs: Any) -> Any:
        averages_tokens = self.args.average_tokens_across_devices
        if self._spans_slow_links:  # To count them over all ranks takes a round trip in each step.
            self.args.average_tokens_across_devices = False
        try:
            return super().train(*args, **kwargs)
        finally:
            self.args.average_tokens_across_devices = averages_tokens
            self._job.abandon()  # After a run that ended well there is nothing to abandon.
            if self._joined is not None:
                self._step_with(self._plain)
                self._joined = None

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        share = super().training_step(*args, **kwargs)
        self._job.report_loss(share.item() * self.current_gradient_accumulation_steps)
        return share

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._job.sync()
        return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        self._job.sync()
        super().save_model(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._joined is not None and ("loss" in logs or "train_loss" in logs):
            logs.update(self._job.logs(self._joined))
        super().log(logs, *args, **kwargs)

    def _wrap_model(
        self, model: torch.nn.Module, training: bool = True, dataloader: Any = None
    ) -> torch.nn.Module:
        model = super()._wrap_model(model, training, dataloader)
        if training and model is self.model and self._job.site is None:
            # This does all but the wrapping in DDP, and Accelerate prepares no model twice.
            model = self.accelerator.prepare_model(model, evaluation_mode=True)
        return model

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        if self.is_distributed_loading_by_transformers:
            raise unsupported("a model loaded with distributed_config", _SHARDED)
        prepared = super()._prepare_for_training(  # type: ignore[no-untyped-call]
            max_steps, train_dataloader, resume_from_checkpoint
        )
        assert self.model is not None
        # Left in place, Accelerate's mark would keep a later stock Trainer from using DDP.
        vars(self.model).pop("_is_accelerate_prepared", None)
        self._plain = self._accelerated.optimizer
        stem = resume_from_checkpoint and os.path.join(resume_from_checkpoint, "")
        model = prepared[0] if self._job.site else self.model
        self._joined = self._job.join(self._plain, model, self.accelerator.scaler, stem)
        self._step_with(self._joined)
        return prepared

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self.state.global_step >= self.state.max_steps:
            self._job.flush()
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._job.close()  # It writes to the model, so it must precede loading the best one.
        self._step_with(self._plain)
        return super()._finalize_training(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _save(self, *args: Any, **kwargs: Any) -> None:
        # save_pretrained() writes on rank 0 alone, in spite of save_on_each_node, which would
        # leave the other nodes with no weights to resume from.
        overrides = vars(self.accelerator.unwrap_model(self.model, keep_torch_compile=False))
        overrides["should_save_on_this_rank"] = lambda is_main_process: is_main_process
        try:
            super()._save(*args, **kwargs)
        finally:
            del overrides["should_save_on_this_rank"]

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if (joined := self._job.optimizer) is not None:
            self._job.save(os.path.join(output_dir, ""), self.accelerator.scaler)
            self._step_with(self._plain)  # So that the stock Trainer can resume from it too.
        try:
            super()._save_optimizer_and_scheduler(output_dir)
        finally:
            if joined is not None:
                self._step_with(joined)

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        if self.args.save_total_limit and not self.args.save_on_each_node:
            self._follow_rotation(Path(self._get_output_dir(trial)))

    def _follow_rotation(self, run: Path) -> None:
        """Rank 0 cannot delete the old states on other machines' disks, and they are large."""
        folders = list(run.glob(f"{PREFIX_CHECKPOINT_DIR}-*"))
        kept = self._job.gather([folder.name for folder in folders])[0]
        for folder in folders:
            if folder.name not in kept:
                Path(self._job.rank_file(os.path.join(folder, ""))).unlink(missing_ok=True)

    @property
    def _accelerated(self) -> Any:
        """Accelerate's wrapper, which the scheduler and the callbacks hold on to."""
        return self.optimizer

    def _step_with(self, optimizer: torch.optim.Optimizer) -> None:
        # Unlike an assignment, this also rebinds the step() that it keeps for GradScaler.
        self._accelerated.__setstate__({"optimizer": optimizer})


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` with one more keyword, `gradwire`: a dict of gradwire's options."""


class _SaveOnSigterm(transformers.TrainerCallback):
    """For `enable_jit_checkpoint`, whose own callback saves at another step on each rank."""

    def __init__(self, args: transformers.TrainingArguments) -> None:
        self._vote = Vote(args.world_size, args.device)
        self._received = False
        self._before: Any = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._received = False
        self._before = signal.signal(signal.SIGTERM, self._note)

    def on_step_end(
        self, args: Any, state: Any, control: transformers.TrainerControl, **_: Any
    ) -> None:
        if self._vote.exchange([self._received]) == [True]:
            control.should_save = control.should_training_stop = True

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._vote.finish()
        signal.signal(signal.SIGTERM, self._before)

    def _note(self, *_: Any) -> None:
        self._received = True


def _share_of(dataset: Any, site: int, sites: int) -> Any:
    """Trainer divides the data only among the ranks of one site."""
    if isinstance(dataset, torch.utils.data.IterableDataset):
        return IterableDatasetShard(dataset, num_processes=sites, process_index=site)
    rows = range(site, len(dataset) // sites * sites, sites)
    return dataset.select(rows) if hasattr(dataset, "select") else Subset(dataset, rows)


def _check_arguments(args: transformers.TrainingArguments) -> None:
    if args.fsdp:
        raise unsupported("FSDP", _SHARDED)
    if args.deepspeed:
        raise unsupported("DeepSpeed", "it exchanges the gradients itself")
    optim = getattr(args.optim, "value", str(args.optim))
    if optim.endswith(("lomo", "layerwise")):
        raise unsupported(f"optim={optim!r}", "it steps during the backward pass")
    if args.auto_find_batch_size and args.world_size > 1:
        raise unsupported(
            "auto_find_batch_size with several ranks", "each would start over at a step of its own"
        )


def _check_accelerator(accelerator: accelerate.Accelerator) -> None:
    """`accelerate launch` can choose these without a sign in the arguments."""
    kind = accelerator.distributed_type.value
    if kind != "NO" and not kind.startswith("MULTI_"):
        raise unsupported(f"Accelerate's distributed type {kind}", "it only takes the place of DDP")
    if accelerator.parallelism_config is not None:
        raise unsupported("parallelism_config", _SHARDED)
