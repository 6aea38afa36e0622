"""The "gradwire" entry of a state dict: only tensors, numbers and strings."""

from typing import Any

import torch

from gradwire import _core
from gradwire._replicas import as_array, from_view
from gradwire.errors import MismatchError

VERSION = 1


def _copies(views: dict[str, memoryview], shape: list[int]) -> dict[str, torch.Tensor]:
    """Arrays with the same bits, as the three sets of weights often are, become one tensor."""
    copies: dict[str, torch.Tensor] = {}
    for key, view in views.items():
        array = from_view(view, [-1] if key in ("codec_state", "edit_marks") else shape)
        bits = array.view(torch.int32)
        twins = (each for each in copies.values() if torch.equal(each.view(torch.int32), bits))
        twin = next(twins, None)
        copies[key] = array.clone() if twin is None else twin
    return copies


def save(worker: _core.Worker) -> dict[str, Any]:
    stamp, tensors = worker.save()
    run, round_, rank, incarnation, local_steps, skipped_steps, method = stamp[:7]
    missed, cadence, workers, moments = stamp[7:]
    return {
        "version": VERSION,
        "run": f"{run:016x}",
        "round": round_,
        "rank": rank,
        "incarnation": f"{incarnation:016x}",
        "local_steps": local_steps,
        "skipped_steps": skipped_steps,
        "method": method,
        "missed_rounds": missed,
        "cadence": cadence,
        "workers": workers,
        "moments": moments.hex(),
        "tensors": {name: _copies(views, shape) for name, shape, views in tensors},
        "shapes": {name: shape for name, shape, _ in tensors},
    }


def check(state: dict[str, Any] | None) -> dict[str, Any]:
    if state is None:
        raise MismatchError(
            "this state was not saved by gradwire. To go on from a plain optimizer's checkpoint, "
            "load it into the model and that optimizer before giving them to gradwire"
        )
    if state.get("version") != VERSION:
        raise MismatchError(
            f"the state has format version {state.get('version')}, but this gradwire reads version "
            f"{VERSION}. Use the release that made it, or a later one"
        )
    if "tensors" not in state:
        raise MismatchError(
            "this state was saved by a rank of a DDP island other than its first, which alone has "
            "all of it. Load that rank's"
        )
    return state


def momenta(state: dict[str, Any], rank: int) -> dict[str, torch.Tensor]:
    """By name, SGD's momentum if this rank saved the state under the recipe "dgc"."""
    if state.get("rank") != rank or state.get("method", "recipe=dgc") != "recipe=dgc":
        return {}
    return {name: each["momentum"] for name, each in state["tensors"].items() if "momentum" in each}


def shapes_of(state: dict[str, Any]) -> dict[str, list[int]]:
    """A state without shapes has an array of its shape for each tensor."""
    return state.get("shapes") or {
        name: list(next(iter(arrays.values())).shape) for name, arrays in state["tensors"].items()
    }


def load(worker: _core.Worker, state: dict[str, Any]) -> bool:
    """False if the other ranks train on, so that this one has joined them."""
    shapes = shapes_of(check(state))
    tensors: list[Any] = [
        (name, shapes[name], {k: as_array(v) for k, v in arrays.items()})
        for name, arrays in state["tensors"].items()
    ]
    stamp = (
        int(state["run"], 16),
        state["round"],
        state["rank"],
        int(state["incarnation"], 16),
        state.get("local_steps", 0),
        state.get("skipped_steps", 0),
        state.get("method", ""),
        state.get("missed_rounds", 0),
        state.get("cadence", [0] * 5),
        state.get("workers", 0),
        bytes.fromhex(state.get("moments", "")),
    )
    return worker.load(stamp, tensors)
