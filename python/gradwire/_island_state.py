"""The "gradwire" entry of an island's state dict.

Under DDP it is a single worker's, and the first rank has it. Under FSDP each array is sliced as its
parameter is, so that torch.distributed.checkpoint can load it onto another number of ranks.
"""

from collections.abc import Callable
from typing import Any

import torch

from gradwire import _core, _state
from gradwire._devices import CPU
from gradwire._island_replicas import SlicedReplicas
from gradwire._island_worker import IslandWorker
from gradwire._replicas import copy_floats
from gradwire.errors import MismatchError

Save = Callable[[_core.Worker], dict[str, Any]]

# A checkpoint is read into the arrays of a fresh state, so those must always be the same ones. In
# place of these, it has the trainer's own weights, in which the worker finds any edits again.
_EDITS = ("edited", "edit_marks")
_OWN = "own"


def save(worker: IslandWorker, save_own: Save, trained: list[int]) -> dict[str, Any]:
    """Under FSDP all ranks call it, and only the parameters at the `trained` positions are kept."""
    replicas = worker.replicas
    if not isinstance(replicas, SlicedReplicas):
        return {"version": _state.VERSION} if worker.own is None else save_own(worker.own)
    if not worker.closed:
        replicas.collect()
    tensors: dict[str, dict[str, torch.Tensor]] = {}

    def save_part() -> Any:
        if worker.own is None:
            return None, []
        state = save_own(worker.own)
        tensors.update(state.pop("tensors"))
        return state, [key for each in tensors.values() for key in each if key not in _EDITS]

    states, keys = zip(*worker.island.gather(save_part), strict=True)
    names = replicas.names
    saved = {names[i]: {_OWN: replicas.parameters[i].detach().clone()} for i in trained}
    for key in sorted(set().union(*keys)):
        parts = {i: tensors.get(names[i], {}).get(key, torch.empty(0)).view(-1) for i in trained}
        for i, array in replicas.sliced_from(parts).items():
            saved[names[i]][key] = array
    shapes = {name: list(shape) for name, shape in replicas.shapes.items()}
    return {**states[0], "tensors": saved, "shapes": shapes}


def load(worker: IslandWorker, state: Any) -> bool:
    """As `_state.load`, which checks `state` too."""
    replicas = worker.replicas
    if not isinstance(replicas, SlicedReplicas):
        return bool(worker.move_weights(lambda own: _state.load(own, state), prepares=False))
    worker.island.gather(lambda: _check_shapes(_state.check(state), replicas))
    saved = {i: state["tensors"].get(name, {}) for i, name in enumerate(replicas.names)}
    keys = sorted({key for arrays in saved.values() for key in arrays} - {_OWN, *_EDITS})
    parts = {
        key: replicas.parts_of({i: each[key] for i, each in saved.items() if key in each}, CPU)
        for key in keys
    }

    def load_part(own: _core.Worker) -> bool:
        present = _state.save(own)
        part = {**state, "tensors": present["tensors"], "shapes": present["shapes"]}
        for i, name in enumerate(replicas.names):
            if saved[i] and replicas.tensors[i].numel():
                part["tensors"][name] = {key: parts[key][i] for key in keys if i in parts[key]}
        return _state.load(own, part)

    restored = bool(worker.move_weights(load_part, prepares=False))
    for i, arrays in saved.items() if restored else ():
        if (own := arrays.get(_OWN, arrays.get("edited"))) is not None:
            copy_floats(own, replicas.parameters[i].detach())
    return restored


def _check_shapes(state: dict[str, Any], replicas: SlicedReplicas) -> None:
    saved, own = _state.shapes_of(state), {name: list(s) for name, s in replicas.shapes.items()}
    for name in saved.keys() | own.keys():
        if saved.get(name) != own.get(name):
            raise MismatchError(
                f"{name!r} has shape {saved.get(name)} in the saved state but {own.get(name)} in "
                "this model"
            )
