"""The keywords of `Optimizer`. The C++ library checks their values and fills in the defaults."""

import numbers
import os
from collections.abc import Sequence
from typing import Any, TypedDict, cast

from gradwire import _core
from gradwire._hints import hint_for


class Options(TypedDict, total=False):
    """docs/reference/options.md explains each of these. None means the default."""

    servers: str | Sequence[str] | None
    job: str | None
    if_exists: str | None
    allow_stale: bool | None
    rank: int | None
    world_size: int | None
    token: str | None
    token_file: str | os.PathLike[str] | None

    recipe: str | None
    density: float | None
    pull_density: float | None
    value_bits: int | None
    warmup_steps: int | None
    local_steps: int | None

    codec: str | None
    memory: str | None
    pull_codec: str | None
    beta: float | None
    bucket_size: int | None
    compress_rank: int | None
    error_bound: float | None
    full_update_layers: Sequence[int] | None
    gamma: float | None
    is_biased: bool | None
    lr: float | None
    momentum: float | None
    percentage: float | None
    quantiles: int | None
    quantize_level: int | None
    quantum_num: int | None
    threshold: float | None

    residual_decay: float | None
    lookahead: float | None
    residual_share: float | None
    outer_optimizer: str | None
    outer_lr: float | None
    outer_momentum: float | None
    outer_beta2: float | None
    outer_eps: float | None
    overlap: bool | None
    share_buffers: bool | None
    share_frozen: bool | None

    warmup_epochs: int | None
    warmup_coeff: float | Sequence[float] | None
    pull_overshoot: float | None
    per_tensor: bool | None
    dense_layers: bool | None
    momentum_masking: bool | None
    gradient_clipping: float | None
    sample_ratio: float | None
    strided_sample: bool | None
    max_adaptation_iters: int | None
    compress_lower_bound: float | None
    compress_upper_bound: float | None
    resample: bool | None
    seed: int | None

    quorum: int | None
    round_deadline: float | None
    max_staleness: int | None

    timeout: float | None
    round_timeout: float | None
    lease: float | None
    threads: int | None
    on_device: bool | None


def _native_value(name: str, value: Any) -> Any:
    if name == "servers" and not isinstance(value, str):
        return ",".join(value)
    if name == "token_file":
        return os.path.expanduser(value)
    if name == "full_update_layers":
        return list(value)
    if name == "warmup_coeff":
        return [value] if isinstance(value, numbers.Real) else list(value)
    return value


def to_native(options: Options) -> _core.Options:
    native = _core.Options()
    knobs = [name for name in _core.knob_names() if not hasattr(native, name)]
    known = dict.fromkeys(knobs, "float") | Options.__annotations__
    for name, value in options.items():
        if name not in known:
            raise TypeError(f"gradwire has no option {name!r}. {hint_for(name, known)}")
        if value is None:
            continue
        try:
            if name in knobs:
                native.knobs = {**native.knobs, name: cast(float, value)}
            else:
                setattr(native, name, _native_value(name, value))
        except TypeError:
            shown = type(value).__name__ if name == "token" else repr(value)
            wanted = str(known[name]).replace("collections.abc.", "").removesuffix(" | None")
            raise TypeError(f"{name} is {shown}, but must be {wanted}") from None
    return native
