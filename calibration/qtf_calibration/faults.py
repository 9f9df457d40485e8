"""Finding the layer at which values stop being finite."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qtf_calibration.modules import Quantizer, Unit


def _finite(values: Any) -> bool:
    return all(item.isfinite().all() for item in torch.utils._pytree.tree_leaves(values) if isinstance(item, Tensor))


@torch.no_grad()
def first_fault(model: nn.Module, forward: Callable[[], Any]) -> str:
    """A sentence on where `forward`, which runs `model` once, first meets NaN or infinity."""
    found: list[str] = []

    def watch(name: str, _module: nn.Module, inputs: Any, output: Any) -> None:
        if not found and not _finite(output):
            found.append(f"the {'output' if _finite(inputs) else 'input'} of {name}")

    hooks = [
        module.register_forward_hook(partial(watch, module.name if isinstance(module, Unit) else name))
        for name, module in model.named_modules()
        if name and not isinstance(module, Quantizer)
    ]
    try:
        forward()
    finally:
        for hook in hooks:
            hook.remove()
    return f"NaN or infinity first shows in {found[0]}." if found else "Every layer's output is finite."
