"""Q-TempFusion's outlier channels: a 3-sigma test, and a power-of-two ratio for each channel that fails it."""

import torch
from torch import Tensor

from qtf_calibration.arithmetic import to_levels
from qtf_calibration.modules import Layer, Quantizer
from qtf_calibration.operation import per_input

MAX_EXPONENT = 6
"""The paper's R."""


def check_outliers(peaks: Tensor) -> Tensor:
    """Which channels' largest magnitudes lie over 3 sigma above the others'. Repeated, as large ones mask small."""
    outliers = torch.zeros_like(peaks, dtype=torch.bool)
    while True:
        ordinary = peaks[~outliers]
        found = ~outliers & (peaks > ordinary.mean() + 3 * ordinary.std(correction=0))
        # In a mostly dead tensor every live channel would come to count as an outlier.
        if not found.any() or not peaks[~outliers & ~found].any():
            return outliers
        outliers |= found


def initial_ratios(peaks: Tensor) -> Tensor:
    """Powers of two that bring each outlier channel within the ordinary channels' range, and 1 for those."""
    outliers = check_outliers(peaks)
    exponents = (peaks / peaks[~outliers].max()).log2().ceil().clamp(1, MAX_EXPONENT)
    return torch.where(outliers, exponents.exp2(), 1.0)


def best_exponents(rows: Tensor, scale: Tensor, top: int) -> Tensor:
    """For each column, the r in 0..R whose step `2**r * scale` rounds it with the least L2 error."""
    steps = [scale * 2**exponent for exponent in range(MAX_EXPONENT + 1)]
    return torch.stack([(to_levels(rows / step, top) * step - rows).square().sum(dim=0) for step in steps]).argmin(
        dim=0
    )


@torch.no_grad()
def refresh_ratios(quantizer: Quantizer, rows: Tensor) -> None:
    """Raise the ratio of the outlier channels that (positions, channels) `rows` show to be clipped.

    The readers' weights take up the change, so the unrounded function stays what it was.
    """
    rows = quantizer.balanced(rows)
    outliers = check_outliers(rows.abs().amax(dim=0))
    factor = torch.ones_like(quantizer.ratio)
    factor[outliers] = 2.0 ** best_exponents(rows[:, outliers], quantizer.scale, quantizer.top)
    if (factor == 1).all():
        return
    quantizer.ratio *= factor
    for layer in quantizer.units:
        assert isinstance(layer, Layer)
        layer.steps.clamp_(-quantizer.top - 1, quantizer.top).mul_(per_input(factor, layer.steps))
        widening = (layer.row_limits(layer.steps) / (quantizer.top + 1)).clamp(min=1)
        layer.steps.div_(widening)
        layer.weight_scale *= widening
