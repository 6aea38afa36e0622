"""Quantizes a model's weights, or changes of them, for storing or sending.

See docs/reference/api.md.
"""

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict, cast

import torch
from torch.utils.dlpack import to_dlpack

from gradwire import _core
from gradwire._replicas import as_array
from gradwire.errors import InvalidArgumentError

_SOURCES = {
    "float64": torch.float64,
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}


class QuantizedMessage(TypedDict):
    """Only tensors or arrays, strings and numbers. The three maps have the same names."""

    tensors: dict[str, Any]
    quantization_type: str
    quant_state: dict[str, dict[str, Any]]  # Each is "absmax", "code" and "shape", or empty.
    source_datatype: dict[str, str]
    quantized_flag: bool


@dataclass(frozen=True)
class QuantizationReport:
    """`bytes_after` counts the tensors that were skipped too, but not `side_bytes`."""

    quantized: int
    total: int
    bytes_before: int
    bytes_after: int
    side_bytes: int

    def __str__(self) -> str:
        before, after, side = (
            f"{size / 2**20:.2f} MB"
            for size in (self.bytes_before, self.bytes_after, self.side_bytes)
        )
        return (
            f"quantized {self.quantized}/{self.total} tensors from {before} to {after}, "
            f"with {side} of side data"
        )


def quantize(
    state_dict: Mapping[str, Any],
    quantization_type: str = "float16",
    *,
    keep: str | Iterable[str] = ("running_mean", "running_var"),
) -> QuantizedMessage:
    """Makes a message of torch tensors or numpy arrays, each of which keeps its kind and device.

    Integers, and floats that are no wider than the type, pass through without a copy. A message
    that is already quantized is returned as it is.

    Args:
        state_dict: Tensors or arrays by name. It is not changed.
        quantization_type: "float16", "blockwise8", "float4" or "normfloat4".
        keep: Names, or their last parts after a dot, that pass through too. By default BatchNorm's
            statistics, since a small variance that is rounded to zero ruins a model.
    """
    quantizer = _find(quantization_type)
    endings = tuple(f".{each}" for each in ([keep] if isinstance(keep, str) else keep))
    if _is_message(state_dict):
        return cast(QuantizedMessage, state_dict)
    message = QuantizedMessage(
        tensors={},
        quantization_type=quantizer.name,
        quant_state={},
        source_datatype={},
        quantized_flag=True,
    )
    for name, value in state_dict.items():
        source = message["source_datatype"][name] = _datatype(name, value)
        wanted = _narrows(quantizer, source) and not f".{name}".endswith(endings)
        message["tensors"][name], message["quant_state"][name] = (
            _encode(quantizer, name, value) if wanted else (value, {})
        )
    return message


def dequantize(message: Mapping[str, Any]) -> dict[str, Any]:
    """The state dict of a message, with its types and shapes. A plain state dict passes through."""
    if not _is_message(message):
        return dict(message)
    try:
        quantizer = _find(message["quantization_type"])
        restored = dict(message["tensors"])
        for name, value in restored.items():
            if _is_coded(quantizer, message, name):
                source = message["source_datatype"][name]
                decoded = _decode(quantizer, name, value, message["quant_state"][name])
                restored[name] = _like(value, decoded.to(_SOURCES[source]))
    except KeyError as missing:
        raise InvalidArgumentError(
            f"the message lacks {missing}. Give all that gradwire.quantize returned"
        ) from None
    return restored


def quantization_report(message: Mapping[str, Any]) -> QuantizationReport:
    """What quantizing has saved."""
    if not _is_message(message):
        raise InvalidArgumentError("this is not quantized. Give what gradwire.quantize returned")
    quantizer = _find(message["quantization_type"])
    quantized = before = after = side = 0
    for name, value in message["tensors"].items():
        source, state = message["source_datatype"][name], message["quant_state"][name]
        after += value.nbytes
        if _is_coded(quantizer, message, name):
            quantized += 1
            before += math.prod(state.get("shape", value.shape)) * _SOURCES[source].itemsize
            side += sum(state[key].nbytes for key in ("absmax", "code") if key in state)
        else:
            before += value.nbytes
    return QuantizationReport(quantized, len(message["tensors"]), before, after, side)


def _find(quantization_type: object) -> _core.Quantizer:
    return _core.Quantizer.find(str(quantization_type))


def _is_message(mapping: Mapping[str, Any]) -> bool:
    if not isinstance(mapping, Mapping):
        raise TypeError(f"gradwire takes tensors by name, not {type(mapping).__name__}")
    return mapping.get("quantized_flag") is True


def _narrows(quantizer: _core.Quantizer, source: str) -> bool:
    return source in _SOURCES and quantizer.bits < 8 * _SOURCES[source].itemsize


def _is_coded(quantizer: _core.Quantizer, message: Mapping[str, Any], name: str) -> bool:
    """What was kept still has its own type, and no state."""
    source = message["source_datatype"][name]
    return _narrows(quantizer, source) and (
        bool(message["quant_state"][name]) or _datatype(name, message["tensors"][name]) != source
    )


def _datatype(name: str, value: Any) -> str:
    numpy = sys.modules.get("numpy")  # If there is an array, it has been imported.
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_meta:
        datatype = str(value.dtype).removeprefix("torch.")
    elif numpy and isinstance(value, numpy.ndarray):
        datatype = value.dtype.name
    else:
        kind = type(value).__name__
        if isinstance(value, torch.Tensor):
            kind = f"a {value.layout} tensor on {value.device}"
        raise TypeError(
            f"{name!r} is {kind}, but must be a numpy array or a dense torch tensor with values"
        )
    if datatype not in _SOURCES and not datatype.startswith(("int", "uint", "bool")):
        raise InvalidArgumentError(
            f"{name!r} is {datatype}, but must be {', '.join(_SOURCES)}, an integer or bool"
        )
    return datatype


def _on_cpu(name: str, value: Any) -> torch.Tensor:
    datatype = _datatype(name, value)
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().contiguous()
    return torch.from_numpy(sys.modules["numpy"].require(value, datatype, "CAW"))


def _like(value: Any, tensor: torch.Tensor) -> Any:
    return tensor.to(value.device) if isinstance(value, torch.Tensor) else tensor.numpy()


def _encode(quantizer: _core.Quantizer, name: str, value: Any) -> tuple[Any, dict[str, Any]]:
    source = _on_cpu(name, value)
    absmax = source.new_empty(quantizer.absmax_count(source.numel()), dtype=torch.float32)
    # The shapes of the codes are those that bitsandbytes takes.
    shape = (quantizer.code_bytes(source.numel()), 1) if quantizer.bits == 4 else source.shape
    codes = source.new_empty(shape, dtype=torch.float16 if quantizer.bits == 16 else torch.uint8)
    if source.dtype is torch.float64:
        doubles: Any = to_dlpack(source)
        quantizer.quantize_doubles(name, doubles, as_array(absmax), _as_bytes(codes))
    else:
        quantizer.quantize_floats(name, as_array(source), as_array(absmax), _as_bytes(codes))
    if not quantizer.book:
        return _like(value, codes), {}
    book = absmax.new_tensor(quantizer.book)
    state = {"absmax": _like(value, absmax), "code": _like(value, book), "shape": [*source.shape]}
    return _like(value, codes), state


def _decode(
    quantizer: _core.Quantizer, name: str, value: Any, state: Mapping[str, Any]
) -> torch.Tensor:
    codes = _on_cpu(name, value)
    wanted = torch.float16 if quantizer.bits == 16 else torch.uint8
    shape = list(state["shape"] if quantizer.bits == 4 else state.get("shape", codes.shape))
    if (
        codes.dtype is not wanted
        or not all(isinstance(extent, int) and extent >= 0 for extent in shape)
        or -(-math.prod(shape) * quantizer.bits // 8) != codes.nbytes
    ):
        raise InvalidArgumentError(
            f"{name!r} has {codes.numel()} codes of {codes.dtype}, which are not {quantizer.name} "
            f"for the shape {shape}. The message is damaged"
        )
    book = codes.new_tensor(quantizer.book, dtype=torch.float32)
    absmax = _on_cpu(name, state["absmax"]) if quantizer.book else book
    if "code" in state:
        book = _on_cpu(name, state["code"])
    values = codes.new_empty(shape, dtype=torch.float32)
    quantizer.dequantize(name, as_array(book), as_array(absmax), _as_bytes(codes), as_array(values))
    return values


def _as_bytes(codes: torch.Tensor) -> Any:
    return to_dlpack(codes.as_strided([codes.numel()], [1]).view(torch.uint8))
