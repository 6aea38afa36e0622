"""An optimizer's state as it goes to other workers: JSON and numbers, which can run no code."""

import io
import json
import math
from typing import Any

import torch

from gradwire.errors import InvalidArgumentError, MismatchError

_MARK = b"gwstate2"
_ARCHIVE_MARK = b"PK"  # As in schema/extras.h.
_TYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_COLLECTIONS: dict[str, type] = {"size": torch.Size, "tuple": tuple, "set": set}


def dumps(state: Any) -> bytes:
    numbers: list[bytearray] = []

    def encode(value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list):
            return [encode(each) for each in value]
        if isinstance(value, dict):
            return {"dict": [[encode(key), encode(each)] for key, each in value.items()]}
        for name, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return {name: encode([*value])}  # type: ignore[misc]
        if isinstance(value, torch.dtype):
            return {"dtype": str(value)}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if not isinstance(value, torch.Tensor):
            raise InvalidArgumentError(
                f"the optimizer's state has a {type(value).__name__}, which cannot go to other "
                'workers as plain data. Use recipe="delta", where it stays on this one'
            )
        if value.is_sparse:
            return {"sparse": [value.sparse_dim(), encode(value.to_dense())]}
        numbers.append(data := bytearray(value.nbytes))
        if data:
            torch.frombuffer(data, dtype=value.dtype).view(value.shape).copy_(value.detach())
        return {"tensor": [str(value.dtype), list(value.shape)]}

    return b"".join([_MARK, json.dumps(encode(state)).encode(), b"\n", *numbers])


def loads(data: bytes) -> Any:
    """Takes untrusted bytes. The worker library lets an archive through only from old jobs."""
    if data.startswith(_ARCHIVE_MARK):
        return torch.load(io.BytesIO(data), "cpu", weights_only=True)
    stream = io.BytesIO(data)

    def tensor(dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
        if not (size := math.prod(map(int, shape)) * dtype.itemsize):
            return torch.empty(shape, dtype=dtype)
        return torch.frombuffer(bytearray(stream.read(size)), dtype=dtype).view(shape)

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return [decode(each) for each in value]
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        match kind:
            case "dict":
                return {decode(key): decode(each) for key, each in content}
            case "tensor":
                return tensor(_TYPES[content[0]], content[1])
            case "sparse":
                return decode(content[1]).to_sparse(content[0])
            case "dtype":
                return _TYPES[content]
            case "device":
                return torch.device(content)
        return _COLLECTIONS[kind](decode(content))

    try:
        return decode(json.loads(stream.readline().removeprefix(_MARK)))
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, OverflowError) as e:
        raise MismatchError(
            "another worker's optimizer state does not load. Use the same optimizer and language "
            f"on all: {e!r}"
        ) from e
