"""The modules that are put into a captured graph: activation quantizers, and the units that read them."""

from enum import IntEnum

import torch
from torch import Tensor, nn

from qtf_calibration.arithmetic import MIN_SCALE, fake_quantize, response, round_weights
from qtf_calibration.operation import Operation, along, largest, per_input


class Freedom(IntEnum):
    """What can be done to a tensor's channels before it is quantized, at little or no cost in TensorRT."""

    NONE = 0
    RATIO = 1
    RATIO_AND_SHIFT = 2


class Quantizer(nn.Module):
    """Rounds `x / ratio + zero_point * scale` with one scale.

    TensorRT has neither per-channel activation scales nor zero points, so both are applied before the rounding
    and undone in the weights and biases of the layers that read it.
    """

    ratio: Tensor
    zero_point: Tensor

    def __init__(self, channels: int, axis: int, top: int) -> None:
        super().__init__()
        self.axis, self.top = axis, top
        self.freedom = Freedom.NONE
        self.units: list[Unit] = []
        self.log_scale = nn.Parameter(torch.zeros(()))
        self.register_buffer("ratio", torch.ones(channels))
        self.register_buffer("zero_point", torch.zeros(channels))

    @property
    def scale(self) -> Tensor:
        return self.log_scale.exp().clamp(min=MIN_SCALE)

    @property
    def offset(self) -> Tensor:
        return self.zero_point * self.scale

    @property
    def is_balanced(self) -> bool:
        return self.freedom > Freedom.NONE and bool((self.ratio != 1).any() or self.zero_point.any())

    @property
    def active(self) -> bool:
        return any(unit.quantizing for unit in self.units)

    def set_range(self, limit: Tensor) -> None:
        self.log_scale.data.copy_((limit / self.top).clamp(min=MIN_SCALE).log())

    def balanced(self, rows: Tensor) -> Tensor:
        """What is rounded, for values whose channels are last."""
        return rows / self.ratio + self.offset if self.freedom == Freedom.RATIO_AND_SHIFT else rows / self.ratio

    def forward(self, x: Tensor) -> Tensor:
        if not self.active:
            return x
        if not self.is_balanced:
            return fake_quantize(x, self.scale, self.top)
        gain, zero_point = along(1 / self.ratio, self.axis), along(self.zero_point, self.axis)
        return fake_quantize(x, self.scale, self.top, gain, zero_point)


class Unit(nn.Module):
    """A reader of a quantized tensor, which can be returned to float. It is given both forms of the tensor."""

    quantizer: Quantizer

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.kept_float = False
        self.bypassed = False

    @property
    def quantizing(self) -> bool:
        return not (self.kept_float or self.bypassed)

    def connect(self, quantizer: Quantizer) -> None:
        vars(self)["quantizer"] = quantizer  # not a child: the graph owns it
        quantizer.units.append(self)


class Operand(Unit):
    """A residual add's shortcut, an input of an attention product, or the rows that a table gathers and sums."""

    def forward(self, raw: Tensor, quantized: Tensor) -> Tensor:
        return quantized if self.quantizing else raw


class Layer(Unit):
    """A linear layer or convolution. The float weight and bias never change; the quantized ones are learned."""

    weight: Tensor
    bias: Tensor
    folded_gain: Tensor
    weight_scale: Tensor
    centre: Tensor

    def __init__(self, name: str, operation: Operation, weight: Tensor, bias: Tensor, positions: int) -> None:
        """`weight` is grouped. `positions` is how often one forward pass applies it."""
        super().__init__(name)
        self.operation = operation
        self.was_transposed = operation.transposed
        self.multiply_adds = weight.numel() * positions
        self.register_buffer("weight", weight, persistent=False)
        self.register_buffer("bias", bias.clone(), persistent=False)
        self.register_buffer("folded_gain", torch.ones_like(bias), persistent=False)
        self.steps = nn.Parameter(torch.empty_like(weight))
        """The quantized weight in units of `weight_scale`, before rounding."""
        self.register_buffer("weight_scale", weight.new_ones(*weight.shape[:2], 1, 1))
        self.register_buffer("centre", weight.new_zeros(weight.shape[0] * weight.shape[2]))
        self.output_at_centre = nn.Parameter(bias.clone())
        """Held in place of the bias, so that rounding the weights cannot move the output for a typical input."""

    def fold_output(self, gain: Tensor, offset: Tensor) -> None:
        """Take over a following `y * gain + offset`."""
        self.weight = self.weight * gain.view(*self.weight.shape[:2], 1, 1)  # the old one may be shared
        self.bias.mul_(gain).add_(offset)
        self.folded_gain *= gain

    def balanced_weight(self) -> Tensor:
        return self.weight * per_input(self.quantizer.ratio, self.weight)

    def row_limits(self, weight: Tensor) -> Tensor:
        """Max-min ranges: per output channel, but one for all in a transposed convolution."""
        limits = largest(weight, (2, 3))
        return limits.max().expand_as(limits) if self.operation.transposed else limits

    def quantize_weight(self, clip: float = 1.0, limits: Tensor | None = None) -> None:
        """Start again from the float weight, for the quantizer's present ratios."""
        weight = torch.mul(self.weight, per_input(self.quantizer.ratio, self.weight), out=self.steps.data)
        limits = self.row_limits(weight) if limits is None else limits
        self.weight_scale.copy_((limits * (clip / self.quantizer.top)).clamp(min=MIN_SCALE))
        weight /= self.weight_scale
        self.output_at_centre.data.copy_(self.bias + response(self.weight, self.centre))

    def quantized_parameters(self) -> tuple[Tensor, Tensor]:
        """The dequantized grouped weight and the bias that the engine will hold."""
        centre = self.quantizer.balanced(self.centre)
        weight, at_centre = round_weights(self.steps, self.weight_scale, centre, self.quantizer.top)
        return weight, self.output_at_centre - at_centre

    def float_output(self, x: Tensor, table: Tensor | None) -> Tensor:
        return self.operation.run(x, self.weight, self.bias, table)

    def forward(self, raw: Tensor, quantized: Tensor, table: Tensor | None = None) -> Tensor:
        if not self.quantizing:
            return self.float_output(raw, table)
        return self.operation.run(quantized, *self.quantized_parameters(), table)
