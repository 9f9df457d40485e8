"""ONNX's symmetric quantization: divide by the scale, round ties to even, clamp. With gradients for training."""

from typing import Any

import torch
from torch import Tensor

from qtf_calibration.errors import CalibrationError
from qtf_calibration.operation import per_input

MIN_SCALE = 2.0**-24
"""The smallest positive fp16 number: TensorRT refuses a scale that becomes zero."""


def top_level(bits: int) -> int:
    """Levels run from -top - 1 to top, and a scale is its range over top."""
    if bits not in range(4, 9):
        raise CalibrationError(f"bits must be from 4 to 8, not {bits}.")
    return (1 << (bits - 1)) - 1


def to_levels(values: Tensor, top: int) -> Tensor:
    """`values` are in steps already."""
    return values.round().clamp_(-top - 1, top)


class _FakeQuantize(torch.autograd.Function):
    """Learned step size quantization (Esser et al., 2020), in as few passes over the tensor as eager mode allows."""

    @staticmethod
    def forward(context: Any, x: Tensor, scale: Tensor, gain: Tensor | None, zero_point: Tensor, top: int) -> Tensor:
        steps = x / scale if gain is None else torch.addcmul(zero_point, x, gain / scale)
        if not any(context.needs_input_grad):
            return steps.round_().clamp_(-top - 1, top).mul_(scale)
        out = to_levels(steps, top).mul_(scale)
        context.save_for_backward(steps, out, scale, gain, zero_point)
        context.top = top
        return out

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        steps, out, scale, gain, zero_point = context.saved_tensors
        passed = torch.ops.aten.hardtanh_backward(gradients[0], steps, -context.top - 1.5, context.top + 0.5)
        for_scale = _dot(gradients[0], out) / scale - _dot(passed, steps)
        if gain is not None:
            for_scale += (passed.sum_to_size(zero_point.shape) * zero_point).sum()
            passed *= gain
        return passed, for_scale, None, None, None


def _dot(a: Tensor, b: Tensor) -> Tensor:
    order = b.dim_order()  # flattening in memory order copies nothing
    return torch.dot(a.permute(order).flatten(), b.permute(order).flatten())


def fake_quantize(
    x: Tensor, scale: Tensor, top: int, gain: Tensor | None = None, zero_point: Tensor | None = None
) -> Tensor:
    """`x * gain + zero_point * scale`, or `x` itself, quantized with one scale and dequantized."""
    out: Tensor = _FakeQuantize.apply(x, scale, gain, zero_point, top)
    return out


def response(weight: Tensor, level: Tensor) -> Tensor:
    """A grouped weight's output, without bias, for an input whose channels are `level` everywhere."""
    levels = level.view(len(weight), 1, -1).repeat(1, 1, weight.shape[3])
    return (levels @ weight.mT.flatten(2).mT).flatten()


class _RoundWeights(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, steps: Tensor, scale: Tensor, level: Tensor, top: int) -> tuple[Tensor, Tensor]:
        weight = to_levels(steps, top).mul_(scale)
        context.save_for_backward(weight, scale, level)
        return weight, response(weight, level)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        weight, scale, level = context.saved_tensors
        per_output = gradients[1].view_as(scale)
        for_steps = torch.addcmul(gradients[0], per_output, per_input(level, weight)).mul_(scale)
        if not context.needs_input_grad[2]:
            return for_steps, None, None, None
        per_tap = per_output.flatten(1)[:, None] @ weight.mT.flatten(2)
        return for_steps, None, per_tap.view(len(weight), weight.shape[3], -1).sum(dim=1).flatten(), None


def round_weights(steps: Tensor, scale: Tensor, level: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Weights held in steps, rounded and dequantized, and their `response`. Gradients pass the rounding."""
    result: tuple[Tensor, Tensor] = _RoundWeights.apply(steps, scale, level, top)
    return result
