"""A Lightning strategy with gradwire in place of DDP. docs/guide/frameworks.md is its manual."""

import hashlib
import itertools
import os
import re
import secrets
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, Literal, Unpack

import fsspec
import torch

from gradwire._framework import FrameworkJob, missing_extra, unsupported
from gradwire.optimizer import Optimizer
from gradwire.options import Options

try:
    import lightning.pytorch as pl
    from lightning.pytorch.overrides.distributed import _sync_module_states
    from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy
    from lightning.pytorch.trainer.states import TrainerFn
    from lightning.pytorch.utilities.exceptions import SIGTERMException

    from gradwire._lightning_averages import Viewing, with_viewing
    from gradwire._lightning_signals import Signals
except ModuleNotFoundError as error:
    raise missing_extra("lightning", error) from error

__all__ = ["Strategy"]

_STAMP_BYTES = 4
_MODES = ("train", "eval")
_BYPASS_REMEDY = (
    "It was stepped behind Lightning's back. Use self.optimizers(), without use_pl_optimizer=False"
)


class Strategy(DDPStrategy):
    """Launches, shards data and logs as `DDPStrategy` does, and trains through gradwire.

    `trainer.optimizers` stays the module's own. Only its steps go through `gradwire.Optimizer`.

    Args:
        save_on_each_node: Every node writes and deletes checkpoints, for lack of a shared disk.
        process_group_backend: As in `DDPStrategy`, for Lightning's own small messages.
        process_group_timeout: `DDPStrategy`'s `timeout`.
        start_method: As in `DDPStrategy`.
        **options: The keywords of `gradwire.Optimizer`, but for `rank` and `world_size`.
    """

    strategy_name = "gradwire"

    def __init__(
        self,
        *,
        save_on_each_node: bool = False,
        process_group_backend: str | None = None,
        process_group_timeout: timedelta = timedelta(minutes=30),
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            process_group_backend=process_group_backend,
            timeout=process_group_timeout,
            start_method=start_method,
        )
        self._job = FrameworkJob(options)
        if self._job.site is not None:
            raise unsupported(
                "GRADWIRE_SITE with Lightning", "unset it, and launch all sites with num_nodes"
            )
        self._hooks: _Hooks | None = None
        self._save_on_each_node = save_on_each_node
        self._loaded_path = ""
        self._weights_only: bool | None = None
        self._resume_from: str | None = None
        self._steps: _Steps | None = None

    @property
    def gradwire_optimizer(self) -> Optimizer | None:
        """For `stats()` and `report()`. It is None outside training."""
        return self._job.optimizer

    def setup(self, trainer: pl.Trainer) -> None:
        assert self.model is not None
        self._job.rank, self._job.world_size = self.global_rank, self.world_size
        fitting = trainer.state.fn == TrainerFn.FITTING
        if fitting:
            self._job.check_launch(
                "Set devices and num_nodes to match, and for mpirun install mpi4py"
            )
        if fitting and self._layer_sync:
            self.model = self._layer_sync.apply(self.model)
        ParallelStrategy.setup(self, trainer)
        # DDPStrategy broadcasts the model before every fit, test and prediction, needed or not.
        if self.world_size > 1 and len(set(self._job.gather(_digest(self.model)))) > 1:
            _sync_module_states(self.model)
        if fitting:
            self._hooks = _Hooks(self._job, Signals(trainer, self._job))
            theirs = with_viewing(_callbacks(trainer), self._job)
            _callbacks(trainer)[:] = [self._hooks, *theirs, self._hooks.signals]

    def _setup_model(self, model: torch.nn.Module) -> Any:
        return model

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        super().setup_optimizers(trainer)
        if len(self.optimizers) > 1:
            raise unsupported(
                "several optimizers",
                f"configure_optimizers returned {len(self.optimizers)}. Use one, with a "
                "parameter group for each part",
            )

    def on_train_start(self) -> None:
        """The checkpoint is loaded by now, and callbacks have had their turn at the weights."""
        assert self.lightning_module is not None
        self._leave()  # The tuner starts over after running out of memory.
        (plain,) = self.optimizers
        resume_from, self._resume_from = self._resume_from, None
        joined = self._job.join(
            plain, self.lightning_module, self._scaler, resume_from, self._weights_only
        )
        self._steps = _Steps(plain, joined, self._lightning_optimizers)

    def on_train_end(self) -> None:
        self._job.close()  # The tuner sets all callbacks aside, ours too.
        self._leave()

    def optimizer_step(
        self,
        optimizer: torch.optim.Optimizer,
        closure: Callable[[], Any],
        model: torch.nn.Module | None = None,
        **kwargs: Any,
    ) -> Any:
        if self._steps is None or optimizer is not self._steps.plain:
            raise unsupported(
                "stepping this optimizer", "it only knows the one that training started with"
            )
        step = super().optimizer_step
        return self._steps.take(lambda joined: step(joined, closure, model, **kwargs))

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._job.sync()
        return super().lightning_module_state_dict()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        stem = None
        if self._job.optimizer is not None and "optimizer_states" in checkpoint:
            # New names keep the checkpoint that this overwrites whole until the last moment.
            stamp = self.broadcast(secrets.token_hex(_STAMP_BYTES))
            folder, name = os.path.split(filepath)
            stem = os.path.join(folder, f"{_apart_from_requeues(name)}.{stamp}.")
            self._job.save(stem, self._scaler)
            checkpoint = {**checkpoint, "gradwire": os.path.basename(stem)}
        if self._writes_checkpoints:
            self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options)
        if stem is not None:
            self.barrier()
        self._remove_rank_files(filepath, keep=stem)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self._writes_checkpoints:
            self.checkpoint_io.remove_checkpoint(filepath)
        self._remove_rank_files(filepath, keep=None)

    def load_checkpoint(
        self, checkpoint_path: Any, weights_only: bool | None = None
    ) -> dict[str, Any]:
        self._loaded_path, self._weights_only = str(checkpoint_path), weights_only
        return super().load_checkpoint(checkpoint_path, weights_only)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._leave()
        super().load_optimizer_state_dict(checkpoint)
        folder, name = os.path.split(self._loaded_path)
        self._resume_from = os.path.join(folder, checkpoint.get("gradwire", f"{name}."))

    def teardown(self) -> None:
        self._leave()
        self._resume_from = None
        hooks, self._hooks = self._hooks, None
        if hooks is not None:
            hooks.signals.release()
            assert self.lightning_module is not None
            callbacks = _callbacks(self.lightning_module.trainer)
            callbacks[:] = [c for c in callbacks if not isinstance(c, _Hooks | Signals | Viewing)]
        super().teardown()

    def _leave(self) -> None:
        self._job.abandon()  # After a run that ended well there is nothing to abandon.
        if self._steps is not None:
            self._steps.release()
            self._steps = None

    @property
    def _scaler(self) -> Any:
        return getattr(self.precision_plugin, "scaler", None)

    @property
    def _writes_checkpoints(self) -> bool:
        return self.local_rank == 0 if self._save_on_each_node else self.is_global_zero

    def _remove_rank_files(self, filepath: Any, keep: str | None) -> None:
        files, path = fsspec.url_to_fs(str(filepath))
        folder, name = os.path.split(path)
        stamp = "[0-9a-f]" * (2 * _STAMP_BYTES)
        prefix = re.escape(f"{_apart_from_requeues(name)}.")
        ours = re.compile(prefix + stamp + re.escape(self._job.rank_file(".")))
        kept = keep and os.path.basename(self._job.rank_file(keep))
        for each in files.ls(folder, detail=False) if files.isdir(folder) else []:
            if ours.fullmatch(found := os.path.basename(each)) and found != kept:
                files.rm_file(each)


class _Steps:
    """Makes each of Lightning's steps one of gradwire's."""

    def __init__(self, plain: torch.optim.Optimizer, joined: Optimizer, proxies: list[Any]) -> None:
        self.plain = plain
        self._joined = joined
        self._taken = False
        # Lightning would neither unscale nor clip for an optimizer that claims this.
        joined._step_supports_amp_scaling = False
        joined.register_step_pre_hook(self._note)
        joined._bypass_remedy = _BYPASS_REMEDY
        # A schedule-free optimizer's modes need the weights that it steps, which gradwire has.
        self._modes = {name: getattr(joined, name) for name in _MODES if hasattr(plain, name)}
        self._holders = [plain, *proxies]
        for holder in self._holders:
            vars(holder).update(self._modes)

    def take(self, step: Callable[[Optimizer], Any]) -> Any:
        self._taken = False
        result = step(self._joined)
        if not self._taken:
            self._pass()
        return result

    def release(self) -> None:
        for holder, name in itertools.product(self._holders, self._modes):
            del vars(holder)[name]

    def _pass(self) -> None:
        """GradScaler skipped the step. The other ranks are waiting for it."""
        vars(self._joined)["found_inf"] = True
        try:
            self._joined.step()
        finally:
            del vars(self._joined)["found_inf"]

    def _note(self, *_: Any) -> None:
        self._taken = True


class _Hooks(pl.Callback):
    """What must precede the other callbacks. A strategy's own hooks come after them."""

    def __init__(self, job: FrameworkJob, signals: Signals) -> None:
        self._job = job
        self.signals = signals

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, *_: Any
    ) -> None:
        assert self._job.optimizer is not None
        if isinstance(outputs, Mapping) and outputs.get("loss") is not None:
            self._job.report_loss(outputs["loss"].item() * trainer.accumulate_grad_batches)
        pl_module.log_dict(self._job.logs(self._job.optimizer))
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if trainer.global_step == trainer.max_steps or (last_epoch and trainer.is_last_batch):
            self._job.flush()

    def on_validation_start(self, *_: Any) -> None:
        self._job.sync()

    def on_train_end(self, *_: Any) -> None:
        self.signals.before_closing()
        self._job.close()

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        if isinstance(exception, SIGTERMException) and trainer.received_sigterm:
            return  # All ranks are here at one step, so a callback can still save their states.
        self._job.abandon()


def _callbacks(trainer: Any) -> list[pl.Callback]:
    callbacks: list[pl.Callback] = trainer.callbacks
    return callbacks


def _apart_from_requeues(name: str) -> str:
    """To find a requeued job's checkpoint, Lightning reads all the digits in any such name."""
    return name.replace("hpc_ckpt_", "hpc-ckpt-")


def _digest(model: torch.nn.Module) -> bytes:
    digest = hashlib.sha256()
    for tensor in (*model.parameters(), *model.buffers()):
        dense = tensor.detach().to_dense().cpu().contiguous()
        digest.update(dense.flatten().view(torch.uint8).numpy().data)
    return digest.digest()
