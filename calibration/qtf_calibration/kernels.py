"""The fastest way that PyTorch offers to run a linear layer. On a CPU, oneDNN is up to twice as fast as BLAS."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_MIN_ROWS = 16


def fast_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not x.is_cpu or x.numel() < _MIN_ROWS * x.shape[-1]:
        return F.linear(x, weight, bias)
    rows: Tensor = _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias)
    return rows.view(*x.shape[:-1], -1)


def _as_image(rows: Tensor) -> Tensor:
    return rows.contiguous().view(1, -1, 1, rows.shape[1]).permute(0, 3, 1, 2)


def _as_rows(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).reshape(-1, image.shape[1])


class _Linear(torch.autograd.Function):
    """A 1 x 1 convolution, but for the weight's gradient, where the plain product is faster."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        return _as_rows(F.conv2d(_as_image(x), weight[..., None, None], bias))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (gradient,), needed = context.saved_tensors, gradients, context.needs_input_grad
        return (
            _as_rows(F.conv_transpose2d(_as_image(gradient), weight[..., None, None])) if needed[0] else None,
            gradient.T @ x if needed[1] else None,
            gradient.sum(dim=0) if needed[2] else None,
        )
