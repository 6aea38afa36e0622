"""The keywords of `Optimizer`. The C++ library checks their values and fills in the defaults."""

import numbers
import os
from collections.abc import Sequence
from typing import Any, Literal, cast

from gradwire import _core
from gradwire._hints import hint_for
from gradwire._plain_options import PlainOptions
from gradwire.errors import InvalidArgumentError


class Options(PlainOptions, total=False):
    """docs/reference/options.md explains each of these. None means the default."""

    servers: str | Sequence[str] | None
    token_file: str | os.PathLike[str] | None
    warmup_coeff: float | Sequence[float] | None
    full_update_layers: Sequence[int] | None
    pace: float | Literal["auto"] | None

    # The codecs' knobs.
    beta: float | None
    bucket_size: int | None
    compress_rank: int | None
    error_bound: float | None
    gamma: float | None
    is_biased: bool | None
    lr: float | None
    momentum: float | None
    percentage: float | None
    quantiles: int | None
    quantize_level: int | None
    quantum_num: int | None
    threshold: float | None


def _native_value(name: str, value: Any) -> Any:
    if name == "servers" and not isinstance(value, str):
        return ",".join(value)
    if name == "token_file":
        return os.path.expanduser(value)
    if name == "full_update_layers":
        return list(value)
    if name == "pace" and isinstance(value, str) and value.strip().lower() == "auto":
        return _core.AUTO_PACE
    if name == "pace" and value == _core.AUTO_PACE:
        raise InvalidArgumentError('pace is 0, but must be above that, or "auto"')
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
