"""Percentile and least-squares ranges, as factors on the ranges that the quantizers have."""

from typing import Literal

import torch
from torch import Tensor

from qtf_calibration import ranks
from qtf_calibration.modules import Quantizer
from qtf_calibration.operation import as_rows
from qtf_calibration.probe import Sight
from qtf_calibration.statistics import real_positions

Method = Literal["percentile", "mse"]
PERCENTILE = 99.99
_BINS = 2048


class Histograms:
    def __init__(self) -> None:
        self._counts: dict[Quantizer, Tensor] = {}

    def add(self, sight: Sight) -> None:
        quantizer = sight.unit.quantizer
        rows = as_rows(sight.x, quantizer.axis)
        real = real_positions(rows, as_rows(sight.input_gradient, quantizer.axis).square().sum(dim=1))
        shares = quantizer.balanced(rows if real is None else rows[real]).abs() / (quantizer.scale * quantizer.top)
        self._counts[quantizer] = self._counts.get(quantizer, 0) + shares.clamp(max=1).histc(_BINS, 0, 1).double().cpu()

    def factors(self, method: Method) -> dict[Quantizer, float]:
        ranks.adopt(self._counts.values())
        return {quantizer: _factor(found, quantizer.top, method) for quantizer, found in self._counts.items()}


def _factor(counts: Tensor, top: int, method: Method) -> float:
    edges = torch.arange(1, _BINS + 1, dtype=torch.float64) / _BINS
    if method == "percentile":
        return float(edges[torch.searchsorted(counts.cumsum(0), counts.sum() * PERCENTILE / 100)])
    values, steps = edges - 0.5 / _BINS, edges[15::16, None] / top
    errors = ((values / steps).round().clamp(max=top) * steps - values).square() @ counts
    return float(steps[errors.argmin()] * top)
