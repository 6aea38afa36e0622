"""The "gradwire" entry of a state dict: only tensors, numbers and strings."""

from typing import Any

import torch

from gradwire import _core
from gradwire._replicas import as_array
from gradwire.errors import MismatchError

VERSION = 1
_ARRAYS = ("weights", "momentum", "residual", "decay_momentum")


def save(worker: _core.Worker) -> dict[str, Any]:
    (run, round_, rank, incarnation), tensors = worker.save()
    saved = {}
    for name, shape, *views in tensors:
        saved[name] = {"weights": torch.empty(shape)} if 0 in shape else {}
        for key, view in zip(_ARRAYS, views, strict=True):
            if view.nbytes:
                saved[name][key] = torch.frombuffer(view, dtype=torch.float32).view(shape).clone()
    return {
        "version": VERSION,
        "run": f"{run:016x}",
        "round": round_,
        "rank": rank,
        "incarnation": f"{incarnation:016x}",
        "tensors": saved,
    }


def load(worker: _core.Worker, state: dict[str, Any] | None) -> None:
    if state is None:
        raise MismatchError(
            "this state was not saved by gradwire.Optimizer. To go on from a plain optimizer's "
            "checkpoint, load the model before creating the optimizer, and leave this state out"
        )
    if state.get("version") != VERSION:
        raise MismatchError(
            f"the state has format version {state.get('version')}, but this gradwire reads version "
            f"{VERSION}. Use the release that made it, or a later one"
        )
    nothing = torch.empty(0)
    tensors: list[Any] = [
        (name, list(arrays["weights"].shape), *(as_array(arrays.get(k, nothing)) for k in _ARRAYS))
        for name, arrays in state["tensors"].items()
    ]
    stamp = (int(state["run"], 16), state["round"], state["rank"], int(state["incarnation"], 16))
    worker.load(stamp, tensors)
