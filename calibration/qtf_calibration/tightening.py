"""A clipping ratio for each tensor, where the grid search gives one to all."""

from dataclasses import replace

import torch

from qtf_calibration import ranks
from qtf_calibration.arithmetic import to_levels
from qtf_calibration.operation import as_rows
from qtf_calibration.probe import Sight
from qtf_calibration.ranges import Ranges

_RATIOS = (1.0, 1.25, 0.85, 0.7, 0.55, 0.4, 0.3)
"""In a tie the first wins."""
_BLOCK_ELEMENTS = 1 << 18


class Tightening:
    """Rounds each tensor at every ratio, and follows the error to the outputs through the probe's gradient."""

    def __init__(self, ranges: Ranges) -> None:
        self._ranges = ranges
        self._lattices = {
            quantizer: [window.scaled(ratio).lattice(quantizer.top) for ratio in _RATIOS]
            for quantizer, window in ranges.windows.items()
        }
        self._noise = {quantizer: window.anchor.new_zeros(len(_RATIOS)) for quantizer, window in ranges.windows.items()}

    def add(self, sight: Sight) -> None:
        if not sight.unit.quantizing:
            return
        quantizer = sight.unit.quantizer
        size = max(_BLOCK_ELEMENTS // len(quantizer.ratio), 1)  # a block stays in the cache for all the ratios
        blocks = (as_rows(item, quantizer.axis).split(size) for item in (sight.x, sight.input_gradient))
        for rows, gradient in zip(*blocks, strict=True):
            for index, (step, zero_point) in enumerate(self._lattices[quantizer]):
                exact = torch.addcdiv(zero_point, rows, step)
                effect = to_levels(exact, quantizer.top).sub_(exact).mul_(gradient) @ step
                self._noise[quantizer][index] += effect @ effect

    def result(self) -> Ranges:
        ranks.adopt(self._noise.values())
        windows = self._ranges.windows.items()
        return replace(self._ranges, windows={q: w.scaled(_RATIOS[int(self._noise[q].argmin())]) for q, w in windows})
