"""Simulating the unquantized model in fp16."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from qtf_calibration.model import QuantizedModel


@contextmanager
def simulate_fp16(model: QuantizedModel) -> Iterator[None]:
    """Within this, no layer is quantized, and each one's weight, bias, input and output are rounded to fp16."""
    with ExitStack() as stack:
        stack.enter_context(model.in_float())
        for layer in model.layers:
            stack.enter_context(layer.register_forward_pre_hook(_round_input))
            stack.enter_context(layer.register_forward_hook(lambda _layer, _inputs, output: _round_to_fp16(output)))
            for name in ("weight", "bias"):
                stack.callback(setattr, layer, name, getattr(layer, name))
                setattr(layer, name, _round_to_fp16(getattr(layer, name)))
        yield


def _round_input(_layer: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return _round_to_fp16(inputs[0]), *inputs[1:]


def _round_to_fp16(values: Tensor) -> Tensor:
    """A tensor that would overflow stays in fp32, as it does in an export."""
    rounded = values.half().to(values.dtype)
    return rounded if rounded.sum().isfinite() else values
