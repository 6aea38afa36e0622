"""A job as a training framework runs it: all ranks start, save and resume together."""

import math
import posixpath
import warnings
from typing import Any

import fsspec
import torch
import torch.distributed as dist

from gradwire import _core
from gradwire.errors import InvalidArgumentError, MismatchError
from gradwire.optimizer import Optimizer
from gradwire.options import Options, to_native

RANK_FILE_SUFFIX = ".gradwire"


def unsupported(what: str, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"gradwire does not support {what}: {reason}")


def missing_extra(extra: str, error: ModuleNotFoundError) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"gradwire.{extra} needs {error.name}. Install gradwire with its extra, gradwire[{extra}]",
        name=error.name,
    )


class FrameworkJob:
    """One trainer's place in a job, over any number of runs. `optimizer` is set during each.

    Every rank calls `join`, `sync`, `save` and `close` at the same step. Only small messages go
    through the framework's process group. At one of several sites, that group is an island.
    """

    def __init__(self, options: Options) -> None:
        to_native(options)  # A misspelt option should not wait for the data to load.
        if options.get("pace") is not None:
            raise unsupported("pace with a framework", "that counts its own steps. Set weight")
        for name in ("rank", "world_size"):
            if options.get(name) is not None:
                raise InvalidArgumentError(f"{name} comes from the framework, so do not set it")
        self._options = options
        self._launch = _core.Launch.find(rank=0)  # Before the framework sets variables of its own.
        self.site = _core.Launch.of_site()
        self.compresses = options.get("density") != 1
        self._has_run = False
        self._first_stats: dict[str, float] = {}
        self.rank = 0
        self.world_size = 1
        self.optimizer: Optimizer | None = None

    def check_launch(self, remedy: str) -> None:
        """A framework that does not know the launcher takes each process for the only one."""
        if self.world_size == 1 and self._launch.world_size > 1:
            raise InvalidArgumentError(
                f"there are {self._launch.world_size} ranks, from {self._launch.origin}, but "
                f"Trainer sees one process, so each would train alone. {remedy}. For runs that "
                "are meant to be separate, set WORLD_SIZE to 1"
            )

    def join(
        self,
        optimizer: torch.optim.Optimizer,
        model: torch.nn.Module,
        scaler: Any,
        resume_from: str | None,
        weights_only: bool | None = True,
    ) -> Optimizer:
        """Starts a run. The framework has loaded its own checkpoint, if there is one.

        `resume_from` is the stem that `save` was given for that checkpoint, and `weights_only` is
        how the framework has loaded it.
        """
        saved = None if resume_from is None else self._read(resume_from, weights_only)
        options = self._options.copy()
        place = self.site or self
        options["rank"], options["world_size"] = place.rank, place.world_size
        if self._has_run or options.get("if_exists") is None:
            # A job that this trainer ran before is its own to replace.
            options["if_exists"] = "resume" if saved else "replace" if self._has_run else "join"
        self.gather(None)  # No rank is still leaving the last run.
        self.optimizer = joined = Optimizer(optimizer, model, **options)
        if saved:
            joined.load_state_dict(saved["optimizer"])
            if scaler is not None and saved["scaler"]:
                scaler.load_state_dict(saved["scaler"])
        elif options["if_exists"] == "join" and (steps := max(self.gather(joined.steps))):
            raise MismatchError(
                f"the job on the shards is at step {steps}, but this trainer has no gradwire "
                "state to match. Resume from one of its checkpoints, choose another job name, or "
                'set if_exists to "replace" to discard it or to "resume" to take its weights'
            )
        self._has_run = True
        self._first_stats = joined.stats()
        return joined

    def sync(self) -> None:
        if self.optimizer is not None:
            self.optimizer.sync()

    def flush(self) -> None:
        """After the last step, so that a final evaluation or checkpoint has all of the training."""
        if self.optimizer is not None:
            self.optimizer.flush()

    def view(self, shown: bool) -> None:
        """Swaps the job's weights into the model, or this rank's back, where the two differ."""
        if self.optimizer is not None and (view := self.optimizer._view) is not None:
            view.show() if shown else view.hide()

    def report_loss(self, loss: float) -> None:
        if self.optimizer is not None and math.isfinite(loss):  # Overflows are routine in float16.
            self.optimizer.report(loss=loss)

    def logs(self, optimizer: Optimizer) -> dict[str, float]:
        """Entries for the framework's logs, once there has been an exchange.

        They leave out the first transfer of the weights. The logs are rank 0's, and it often
        uploads those to its own process.
        """
        stats = optimizer.stats()
        grown = {name: now - self._first_stats[name] for name, now in stats.items()}
        dense = grown["dense_bytes_pushed"] + grown["dense_bytes_pulled"]
        real = grown["bytes_pushed"] + grown["bytes_pulled"]
        if not (dense and real):
            return {}
        return {
            "compression_ratio": dense / real,
            "waiting_share": stats["waiting_share"],
            "push_density": stats["density"],
            "megabytes_pushed": grown["bytes_pushed"] / 1e6,
            "megabytes_pulled": grown["bytes_pulled"] / 1e6,
        }

    def save(self, stem: str, scaler: Any) -> None:
        """Pins the shards' state and writes this rank's. Returns once every rank has."""
        assert self.optimizer is not None
        self.optimizer.checkpoint()
        state = {
            "optimizer": self.optimizer.state_dict(),
            "scaler": {} if scaler is None else scaler.state_dict(),
        }
        files, path = fsspec.url_to_fs(self.rank_file(stem))
        files.makedirs(posixpath.dirname(path), exist_ok=True)
        with files.open(path, "wb") as file:
            torch.save(state, file)
        self.gather(None)

    def close(self) -> None:
        if self.optimizer is not None:
            self.optimizer.close()
            self.optimizer = None

    def abandon(self) -> None:
        if self.optimizer is not None:
            self.optimizer.abandon()
            self.optimizer = None

    def rank_file(self, stem: str) -> str:
        site = f"site{self.site.rank + 1}-" if self.site else ""
        return f"{stem}{site}rank{self.rank}-of-{self.world_size}{RANK_FILE_SUFFIX}"

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def _read(self, stem: str, weights_only: bool | None) -> dict[str, Any] | None:
        files, path = fsspec.url_to_fs(self.rank_file(stem))
        found = self.gather(files.exists(path))
        if not any(found):
            warnings.warn(
                f"the checkpoint has no gradwire state for a run of {self.world_size}, such as "
                f"{path}. Training goes on from its weights and optimizer, with empty residuals",
                stacklevel=2,
            )
            return None
        if missing := [rank for rank, has in enumerate(found) if not has]:
            raise MismatchError(
                f"the checkpoint lacks the gradwire state of ranks {missing}. Put their files "
                f"where each can read them, named like {path}, or delete the other ranks' to go "
                "on with empty residuals"
            )
        with files.open(path, "rb") as file:
            state: dict[str, Any] = torch.load(file, "cpu", weights_only=weights_only)
        return state
