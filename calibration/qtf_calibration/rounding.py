"""Making up for rounding errors, with nothing but ordinary int8 weights and biases.

A weight's error is taken on by the weights that are not rounded yet, as far as their inputs are correlated
(GPTQ, Frantar et al., 2023). The mean of the input's error is taken on by the bias.
"""

import torch
from torch import Tensor

from qtf_calibration.arithmetic import response, to_levels
from qtf_calibration.modules import Layer
from qtf_calibration.operation import as_rows, per_weight
from qtf_calibration.probe import Sight

_MAX_INPUTS = 8192
_MIN_ROWS, _ROWS_PER_SAMPLE = 4096, 512
_BLOCK = 64
_DAMPING = 0.01
_SHRINKAGE = 0.3


def can_compensate(layer: Layer) -> bool:
    return layer.quantizing and not layer.operation.transposed and layer.weight[0, 0].numel() <= _MAX_INPUTS


def _importance(gradient: Tensor, layer: Layer) -> Tensor:
    """Per position. The norm, not its square, which would rest everything on a handful of positions."""
    norms: Tensor = torch.linalg.vector_norm(as_rows(gradient, layer.operation.axis), dim=1)
    return norms if norms.any() else torch.ones_like(norms)


class Compensation:
    """Learns from a layer's inputs how to round it. Positions that matter more to the output count more."""

    def __init__(self, layer: Layer, batch_size: int) -> None:
        self._layer, self._rows = layer, max(_MIN_ROWS, _ROWS_PER_SAMPLE * batch_size)
        groups, size = len(layer.weight), layer.weight[0, 0].numel()
        self._sum = layer.weight.new_zeros(groups, size, size)
        self._mass = self._mass_squared = 0.0
        self._input_error, self._input_mass = torch.zeros_like(layer.centre), 0.0
        self._generator = torch.Generator().manual_seed(0)

    def add(self, sight: Sight) -> None:
        quantizer, mass = self._layer.quantizer, _importance(sight.input_gradient, self._layer)
        exact = quantizer.balanced(as_rows(sight.x, quantizer.axis))
        self._input_error += mass @ (as_rows(quantizer(sight.x), quantizer.axis) - exact)
        self._input_mass += float(mass.sum())
        self._add_covariance(sight)

    def apply(self) -> None:
        layer = self._layer
        layer.output_at_centre.data -= response(layer.balanced_weight(), self._input_error / self._input_mass)
        _round_in_turn(layer, self._covariance())

    def _add_covariance(self, sight: Sight) -> None:
        layer = self._layer
        mass = _importance(sight.output_gradient, layer).double().cpu()
        positions = mass.nonzero()[:, 0]
        if len(positions) > self._rows:
            marks = (torch.arange(self._rows) + torch.rand(self._rows, generator=self._generator)).double()
            share = mass.sum() / self._rows
            drawn = torch.searchsorted(mass.cumsum(0), marks * share).clamp(max=len(mass) - 1)
            positions, counts = drawn.unique(return_counts=True)
            mass = counts * share
        else:
            mass = mass[positions]
        centre = per_weight(layer.centre, layer.weight)
        rows = layer.operation.patches(sight.x, positions.to(sight.x.device), sight.table) - centre
        rows *= mass.sqrt().to(rows)[:, None]
        self._sum.baddbmm_(rows.mT, rows)
        self._mass += float(mass.sum())
        self._mass_squared += float(mass.square().sum())

    def _covariance(self) -> Tensor:
        """For the balanced input. The fewer the samples, the less its correlations are believed."""
        weight = self._layer.weight
        ratio = per_weight(self._layer.quantizer.ratio, weight)
        matrix = self._sum / self._mass / ratio / ratio.mT
        diagonal = matrix.diagonal(dim1=1, dim2=2)
        samples = self._mass**2 / self._mass_squared
        diagonal *= 1 + _DAMPING + _SHRINKAGE * diagonal.shape[1] / samples
        diagonal += self._layer.quantizer.scale**2 / 12  # the input's own rounding noise
        return matrix


def _round_in_turn(layer: Layer, matrix: Tensor) -> None:
    """Round `layer.steps`, the inputs with the most variance first."""
    size, top = matrix.shape[1], layer.quantizer.top
    order = matrix.diagonal(dim1=1, dim2=2).sum(dim=0).argsort()
    factor, failed = torch.linalg.cholesky_ex(matrix[:, order][:, :, order])
    if failed.any():
        return
    # With the order reversed the factor is upper triangular, and column j holds how much of each earlier
    # weight's error weight j should take on. That spares the usual inversion.
    order, factor = order.flip(0), factor.flip(1, 2)
    feedback = (factor / factor.diagonal(dim1=1, dim2=2)[:, None]).mT.contiguous()
    wanted = layer.steps.flatten(2).mT[:, order].contiguous()
    errors = torch.zeros_like(wanted)
    for start in range(0, size, _BLOCK):
        end = min(start + _BLOCK, size)
        block = wanted[:, start:end] + feedback[:, start:end, :start] @ errors[:, :start]
        for j in range(start, end):
            value = block[:, j - start, None] + feedback[:, j, None, start:j] @ errors[:, start:j]
            errors[:, j] = wanted[:, j] - to_levels(value[:, 0], top)
    layer.steps.data.copy_((wanted - errors).round()[:, order.argsort()].mT.reshape(layer.steps.shape))
