"""The ranks of a DDP or FSDP process group, which together are one worker."""

import json
import secrets
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_process_group_store

from gradwire import errors

# A rank waits for its island's exchange, which has deadlines of its own. A dead rank shows at once.
_PATIENCE = timedelta(days=30)


class Island:
    """Every rank makes the same calls in the same order.

    Tensors go through the model's process group. Word of how a call went has a Gloo group of its
    own, since it may have to wait far longer than the model's allows.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group = group
        self.device = device
        self.index = group.rank()
        self.size = group.size()
        self.seed: int = self.share(secrets.randbits(64))
        store = dist.PrefixStore(f"gradwire/{self.seed}", _get_process_group_store(group))
        self._words: Any = dist.ProcessGroupGloo(store, self.index, self.size, _PATIENCE)

    def share(self, value: Any) -> Any:
        """The first rank's value, which has to be ready."""
        values = [value]
        dist.broadcast_object_list(values, group=self.group, device=self.device, group_src=0)
        return values[0]

    def broadcast(self, tensors: list[torch.Tensor]) -> None:
        """Overwrites them with the first rank's."""
        for tensor in tensors:
            sent = tensor.to(self.device)
            dist.broadcast(sent, group=self.group, group_src=0)
            if sent is not tensor and self.index != 0:
                tensor.copy_(sent)

    def gather(self, work: Callable[[], Any]) -> list[Any]:
        """What `work` gives on each rank, by way of JSON. If it raises on any, all raise."""
        try:
            own = {"result": work()}
        except BaseException as error:
            self._exchange({"error": [type(error).__name__, str(error)]})
            raise
        words = self._exchange(own)
        for index, word in enumerate(words):
            if "error" in word:
                name, message = word["error"]
                kind = getattr(errors, name, errors.UnavailableError)
                raise kind(f"rank {index} of this island has raised {name}: {message}")
        return [word["result"] for word in words]

    def lead(self, work: Callable[[], Any]) -> Any:
        """Runs it on the first rank alone, for all."""
        return self.gather(work if self.index == 0 else lambda: None)[0]

    def _exchange(self, word: dict[str, Any]) -> list[dict[str, Any]]:
        text = json.dumps(word).encode()
        longest = max(int(each) for each in self._all_gather(torch.tensor([len(text)])))
        padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
        return [json.loads(bytes(each.tolist())) for each in self._all_gather(padded)]

    def _all_gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        gathered = [torch.empty_like(own) for _ in range(self.size)]
        try:
            self._words.allgather([gathered], [own]).wait()
        except RuntimeError as error:
            raise errors.UnavailableError(
                "another rank of this island has ended. Restart all of its ranks"
            ) from error
        return gathered
