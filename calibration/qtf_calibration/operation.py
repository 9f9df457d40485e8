"""Linear layers and convolutions of every kind, seen as one operation.

Their weights are held as (groups, outputs per group, inputs per group, kernel taps).
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from qtf_calibration.kernels import fast_linear
from qtf_calibration.tables import gather_linear


@dataclass(frozen=True)
class Operation:
    """The defaults describe a linear layer."""

    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    transposed: bool = False
    output_padding: tuple[int, ...] = ()
    groups: int = 1
    taps: int = 0
    """If not 0, it is a sparse convolution: a linear layer on that many rows, which a table picks."""

    @property
    def axis(self) -> int:
        """Where the channels of its input and output are, counted from the end."""
        return -1 - len(self.kernel)

    @property
    def absorbs_shift(self) -> bool:
        """Whether adding a constant to an input channel adds a constant to each output channel."""
        return not (self.transposed or self.taps or any(self.padding))

    def grouped(self, native: Tensor) -> Tensor:
        """From PyTorch's weight layout. In memory the inputs come last, as channels-last kernels want."""
        weight = native.reshape(self.groups, len(native) // self.groups, native.shape[1], -1)
        return (weight.transpose(1, 2) if self.transposed else weight).mT.contiguous().mT

    def native(self, grouped: Tensor) -> Tensor:
        weight = grouped.transpose(1, 2) if self.transposed else grouped
        return weight.reshape(-1, weight.shape[2], *((self.taps,) if self.taps else self.kernel))

    def run(self, x: Tensor, grouped: Tensor, bias: Tensor, table: Tensor | None) -> Tensor:
        """With the kernels that are fastest in calibration and training."""
        native = self.native(grouped)
        if table is not None:
            rows: Tensor = gather_linear(x, table, native)
            return rows.add_(bias)
        if not self.kernel:
            return fast_linear(x, native, bias)
        channels_last = x.is_cpu and x.ndim == native.ndim == 4
        return self.convolve(x.contiguous(memory_format=torch.channels_last) if channels_last else x, native, bias)

    def convolve(self, x: Tensor, native: Tensor, bias: Tensor) -> Tensor:
        if x.ndim < native.ndim:
            return self.convolve(x[None], native, bias)[0]
        return torch.convolution(
            x, native, bias, self.stride, self.padding, self.dilation, self.transposed, self.output_padding, self.groups
        )

    def patches(self, x: Tensor, positions: Tensor, table: Tensor | None) -> Tensor:
        """(groups, n, inputs per group * taps): what n of the flattened output positions read."""
        if table is not None:
            return F.embedding(table[positions], x).mT.flatten(1)[None]
        dimensions = len(self.kernel)
        x = x.reshape(-1, *x.shape[self.axis :])
        x = F.pad(x, [side for size in reversed(self.padding) for side in (size, size)])
        for index, (size, stride, dilation) in enumerate(zip(self.kernel, self.stride, self.dilation, strict=True)):
            x = x.unfold(2 + index, (size - 1) * dilation + 1, stride)[..., ::dilation]
        x = x.movedim(1, 1 + dimensions)
        rows = x[torch.unravel_index(positions, x.shape[: 1 + dimensions])]
        return rows.reshape(len(positions), self.groups, -1).transpose(0, 1)


def per_input(values: Tensor, weight: Tensor) -> Tensor:
    """One value per input channel, shaped to multiply a grouped weight."""
    return values.view(len(weight), 1, -1, 1)


def per_weight(values: Tensor, weight: Tensor) -> Tensor:
    """One value per input channel, as (groups, 1, inputs per group * taps)."""
    return per_input(values, weight).expand(-1, 1, -1, weight.shape[3]).flatten(2)


def along(values: Tensor, axis: int) -> Tensor:
    """One value per channel, shaped to multiply a tensor whose channels are at the negative `axis`."""
    return values.view(-1, *[1] * (-1 - axis))


def largest(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The largest magnitude, with the axes kept. It spares the copy that `abs` would make."""
    return x.amax(dim=axes, keepdim=True).maximum(-x.amin(dim=axes, keepdim=True))


def as_rows(x: Tensor, axis: int) -> Tensor:
    """(positions, channels)."""
    return x.movedim(axis, -1).reshape(-1, x.shape[axis])
