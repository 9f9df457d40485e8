"""Finding what a module stores from one call to the next, and whether its outputs depend on that."""

import hashlib
import logging
from collections import deque
from collections.abc import Collection, Hashable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_MODULE_INTERNALS = vars(nn.Module()).keys()
_OPAQUE_TYPES = (Tensor, type, ModuleType, FunctionType, MethodType, logging.Logger)
_MAX_DEPTH = 3
"""Of the dicts and plain objects within a module's attribute."""
_HISTORY_LENGTH = 256
COUNTER_VALUES = (36_035_999, 36_036_000)
"""Beyond any warm-up, and around a multiple of every usual period."""


def _iterate_slots(model: nn.Module) -> Iterator[tuple[str, dict[Any, Any], Any]]:
    """Yield the path of each attribute and buffer, with the dict that holds it and its key there."""
    visited = {id(module) for module in model.modules()}

    def visit(path: str, owner: dict[Any, Any], key: Any, depth: int) -> Iterator[tuple[str, dict[Any, Any], Any]]:
        value = owner[key]
        members = value if isinstance(value, dict) else getattr(value, "__dict__", None)
        if not isinstance(members, dict) or isinstance(value, _OPAQUE_TYPES) or depth == _MAX_DEPTH:
            yield path, owner, key
        elif id(value) not in visited:
            visited.add(id(value))
            for member in list(members):
                suffix = f"[{member!r}]" if members is value else f".{member}"
                yield from visit(path + suffix, members, member, depth + 1)

    for prefix, module in model.named_modules():
        for owner in (vars(module), module._buffers):
            for name in [name for name in owner if name not in _MODULE_INTERNALS]:
                yield from visit(f"{prefix}.{name}".lstrip("."), owner, name, 0)


def _summarize(value: Any, depth: int = 0) -> Hashable:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        value = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, list | tuple | deque | set | dict) and depth < _MAX_DEPTH:
        return tuple(_summarize(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value))
    return repr(value) if isinstance(value, int | float | str | np.generic) else type(value).__name__


def snapshot_state(model: nn.Module) -> dict[str, Hashable]:
    """Return a summary of the value of each attribute and buffer, by its path."""
    return {path: _summarize(owner[key]) for path, owner, key in _iterate_slots(model)}


def list_changed_paths(before: dict[str, Hashable], after: dict[str, Hashable]) -> list[str]:
    return [path for path, summary in after.items() if path not in before or before[path] != summary]


def perturb_state(model: nn.Module, paths: Collection[str], counter_value: int) -> None:
    """Give the attributes at `paths` values that they could have after many more calls, on other data."""
    for path, owner, key in list(_iterate_slots(model)):
        if path in paths:
            owner[key] = _perturb(owner[key], counter_value)


def _perturb(value: Any, counter_value: int) -> Any:
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float | np.number):
        return type(value)(counter_value)
    if isinstance(value, Tensor | np.ndarray):
        tensor = torch.as_tensor(value)
        tensor = 2 * tensor + 1 if tensor.is_floating_point() else torch.full(tensor.shape, counter_value).to(tensor)
        return tensor if isinstance(value, Tensor) else tensor.numpy()
    if type(value) in (list, tuple, deque) and value:
        items = [_perturb(item, counter_value) for item in value]
        if type(value) is tuple:
            return tuple(items)
        history = (items * _HISTORY_LENGTH)[-max(_HISTORY_LENGTH, len(items)) :]
        return history if type(value) is list else deque(history, value.maxlen)
    return value
