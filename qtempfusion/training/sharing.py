"""What makes a batch that is split over ranks give the gradient of the whole: shared counts and BatchNorm."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qtf_calibration import ranks

Divisor = Callable[[int], float]
"""From how many things a rank's loss is summed over, to what that sum is divided by."""


def own_count(count: int) -> float:
    return max(count, 1)


def shared_count(count: int) -> float:
    return max(sum(ranks.gathered(count)), 1) / ranks.size()


def with_shared_norms(model: nn.Module, device: torch.device) -> nn.Module:
    """Changes `model` in place, and keeps its state's names."""
    if ranks.size() > 1 and device.type == "cuda":
        converted: nn.Module = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        return converted
    for module in model.modules() if ranks.size() > 1 else ():  # PyTorch's own refuses a CPU
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) and module.training:
            vars(module)["forward"] = partial(_normalise, module)
    return model


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        return ranks.summed(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return ranks.summed(gradients[0].contiguous())


def _normalise(norm: Any, x: Tensor) -> Tensor:
    rows = x.movedim(1, -1).double()
    flat = rows.flatten(0, -2)
    own = torch.stack([flat.sum(dim=0), flat.square().sum(dim=0), flat.new_full(flat.shape[1:], len(flat))])
    total, squares, count = _Summed.apply(own)
    mean, variance = total / count, squares / count - (total / count).square()
    with torch.no_grad():
        norm.running_mean.lerp_(mean.float(), norm.momentum)
        norm.running_var.lerp_((variance * count / (count - 1).clamp(min=1)).float(), norm.momentum)
        norm.num_batches_tracked += 1
    out: Tensor = (rows - mean) * (norm.weight * (variance + norm.eps).rsqrt()) + norm.bias
    return out.movedim(-1, 1).to(x.dtype)
