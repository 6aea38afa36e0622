"""A communication hook that compresses the gradients of DistributedDataParallel."""

import warnings
from dataclasses import dataclass
from typing import Any, Unpack

import torch
import torch.distributed as dist

from gradwire import _core, _state
from gradwire._devices import choose_device
from gradwire._member import Member
from gradwire._rendezvous import StoreRendezvous
from gradwire._replicas import as_array, check_trainable, real
from gradwire.errors import InvalidArgumentError, NotFiniteError
from gradwire.options import Options, to_native


@dataclass
class _Bucket:
    buffer: torch.Tensor
    gradients: dict[int, torch.Tensor]  # Views of the buffer, by the parameter's position.
    result: torch.futures.Future[torch.Tensor]


class HookState(Member):
    """This rank's residual, and its connection to the shards, for `ddp_hook`.

        state = gradwire.HookState(ddp_model, density=0.01)
        ddp_model.register_comm_hook(state, gradwire.ddp_hook)

    Args:
        model: The DistributedDataParallel module. Rank and world size are its process group's.
        scaler: The trainer's GradScaler, if any, so that the residual outlasts a change of scale.
        **options: See `Options`. The recipe is "gradient".
    """

    _worker: _core.Worker  # Never an island's.

    def __init__(
        self,
        model: torch.nn.parallel.DistributedDataParallel,
        scaler: torch.amp.GradScaler | None = None,
        **options: Unpack[Options],
    ) -> None:
        if not isinstance(model, torch.nn.parallel.DistributedDataParallel):
            raise TypeError(
                f"HookState takes a DistributedDataParallel, not {type(model).__name__}. "
                "Without DDP, use gradwire.Optimizer"
            )
        self._group = model.process_group
        self._scaler = scaler
        place: Options = {"rank": self._group.rank(), "world_size": self._group.size()}
        native = to_native({**place, **options})
        if native.recipe.strip().lower() == "auto":
            native.recipe = "gradient"
        if native.scheme() is not _core.Scheme.GRADIENT:
            raise InvalidArgumentError(
                f'the recipe is {native.recipe!r}, but must be "gradient": a hook sees no more'
            )
        trained = {name: p for name, p in model.module.named_parameters() if p.requires_grad}
        for name, parameter in trained.items():
            check_trainable(name, parameter)
        self._position = {id(parameter): i for i, parameter in enumerate(trained.values())}
        self._device = choose_device(native, list(trained.values()))
        self._waiting: list[_Bucket] = []
        shapes = {name: real(parameter).shape for name, parameter in trained.items()}
        self._join(native, shapes, None, None, StoreRendezvous(native.timeout))

    def close(self) -> None:
        if not self.closed and not self._waiting:
            warnings.warn(
                "this HookState has seen no gradients. Was it given to register_comm_hook?",
                stacklevel=2,
            )
        super().close()

    def checkpoint(self) -> bool:
        """As `Optimizer.checkpoint`."""
        return self._worker.checkpoint()

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's residual. Save one for each rank."""
        return _state.save(self._worker)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Every rank calls it, and the job rewinds to the saved round."""
        _state.load(self._worker, _state.check(state_dict))

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("gradwire.HookState holds connections. Save its state_dict() instead")

    def _take(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """Selection is over the whole model, so all buckets wait for the last."""
        if bucket.index() == 0:
            self._waiting = []
        buffer = bucket.buffer()
        result: torch.futures.Future[torch.Tensor] = torch.futures.Future(
            devices=None if buffer.is_cpu else [buffer.device]
        )
        parameters = bucket.parameters()
        views = [buffer] if buffer.is_sparse else _views(buffer, parameters)
        gradients = {self._position[id(p)]: g for p, g in zip(parameters, views, strict=True)}
        self._waiting.append(_Bucket(buffer, gradients, result))
        if bucket.is_last():
            self._average(self._waiting)
        return result

    def _average(self, buckets: list[_Bucket]) -> None:
        scale = self._scaler.get_scale() if self._scaler else 1
        gradients = {i: view for bucket in buckets for i, view in bucket.gradients.items()}
        group_of = [0 if i in gradients else -1 for i in range(len(self._position))]
        arrays = [as_array(gradients[i], self._device) for i in sorted(gradients)]
        # Under a scaler overflows are routine, and finding out first leaves all residuals alone.
        if self._scaler and self._scaler.is_enabled():
            finite = all(bucket.buffer.sum(dtype=torch.float32).isfinite() for bucket in buckets)
            if self._on_any_rank(buckets, not finite) == [True]:
                return self._give_up(buckets, overflowed=True)
        overflowed = False
        try:
            self._worker.begin_step(arrays, group_of, [[0] * 6], 1 / scale)
        except NotFiniteError:
            overflowed = True
            self._worker.begin_step([], [], [], None)
        overflowed, missed = self._on_any_rank(buckets, overflowed, self._worker.missed)
        if overflowed or missed:
            return self._give_up(buckets, overflowed)
        means = self._worker.means(len(self._position))
        for bucket in buckets:
            result = bucket.buffer
            for i, gradient in bucket.gradients.items():
                shape = gradient.shape
                mean = (
                    means[i][0].view(shape) if means[i] else torch.zeros(shape, device=self._device)
                )
                if gradient.is_sparse:
                    result = (mean * scale).to_sparse(gradient.sparse_dim()).to(gradient)
                else:
                    gradient.copy_(mean if scale == 1 else mean * scale)
            bucket.result.set_result(result)
        return None

    def _on_any_rank(self, buckets: list[_Bucket], *troubles: bool) -> list[bool]:
        """DDP's ranks must all get the same, so each has to know of the others' trouble."""
        flags = torch.tensor(troubles, dtype=torch.uint8, device=buckets[0].buffer.device)
        dist.all_reduce(flags, dist.ReduceOp.MAX, self._group)
        return [bool(flag) for flag in flags.tolist()]

    def _give_up(self, buckets: list[_Bucket], overflowed: bool) -> None:
        """After an overflow all ranks get NaN, as under plain DDP, so that all scalers skip."""
        for bucket in buckets:
            if overflowed:
                bucket.buffer.mul_(torch.nan)
            else:
                dist.all_reduce(bucket.buffer.div_(self.world_size), group=self._group)
            bucket.result.set_result(bucket.buffer)


def _views(buffer: torch.Tensor, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """A bucket has each gradient in its parameter's own layout, which its `gradients()` ignores."""
    layouts = [real(torch.empty_like(parameter, device="meta")) for parameter in parameters]
    flats = real(buffer).flatten().split([like.numel() for like in layouts])
    return [
        flat.as_strided(like.shape, like.stride())
        for flat, like in zip(flats, layouts, strict=True)
    ]


def ddp_hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """For `DistributedDataParallel.register_comm_hook`, with a `HookState`."""
    return state._take(bucket)
