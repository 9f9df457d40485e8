"""The processes that `torchrun` started. In a lone process every function here is trivial, and torch is not loaded."""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from itertools import islice
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn


_PATIENCE = timedelta(hours=2)
"""The others wait while the first exports or builds an engine."""
_alone = ContextVar("alone", default=False)


def size() -> int:
    return 1 if _alone.get() or "RANK" not in os.environ else int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    return int(os.environ["RANK"]) if size() > 1 else 0


def _group() -> Any:
    import torch
    import torch.distributed as group

    if not group.is_initialized():
        group.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=_PATIENCE)
        atexit.register(lambda: group.destroy_process_group() if group.is_initialized() else None)
    return group


def gathered[T](own: T) -> list[T]:
    """Every rank's value, in their order. Tensors in it should be on the CPU."""
    values = [own] * size()
    if size() > 1:
        _group().all_gather_object(values, own)
    return values


def mapped[T, U](function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """What `map` gives, on every rank and in order, though each item is worked on by one rank alone."""
    remaining = iter(items)
    while turn := list(islice(remaining, size())):
        for part in gathered([function(item) for item in turn[rank() : rank() + 1]]):
            yield from part


def on_first[T](work: Callable[[], T]) -> T:
    """The first rank works as if it were alone, and all get its result. If it fails, `torchrun` ends the others."""
    if size() == 1:
        return work()
    _group()
    first, token = rank() == 0, _alone.set(True)
    try:
        result: Any = work() if first else None
    finally:
        _alone.reset(token)
    shared: T = gathered(result)[0]
    return shared


def adopt(tensors: Iterable["Tensor"], owner: int = 0) -> None:
    """Overwrite each tensor with the one that rank `owner` has."""
    for tensor in tensors if size() > 1 else ():
        _group().broadcast(dense := tensor.detach().contiguous(), owner)
        tensor.detach().copy_(dense)


def summed(tensor: "Tensor") -> "Tensor":
    _group().all_reduce(total := tensor.clone())
    return total


def parallel(module: "nn.Module") -> "nn.Module":
    """`module`, with its gradients averaged over the ranks."""
    if size() == 1:
        return module
    from torch.nn.parallel import DistributedDataParallel

    _group()
    return DistributedDataParallel(module, broadcast_buffers=False, find_unused_parameters=True)
