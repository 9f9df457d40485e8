"""Choosing each channel's window by the noise that it would cause at the model's output.

A window that hugs each channel's own range rounds most finely. It also makes the readers' weights harder to
round, and clips on new data, where a channel that was nearly silent can be as loud as any. The three costs are
predicted from the probe's statistics, and the cheapest of a small family of windows is taken.
"""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from qtf_calibration.modules import Freedom, Layer, Quantizer
from qtf_calibration.operation import largest, per_input
from qtf_calibration.statistics import Statistics
from qtf_calibration.windows import Window

_FLOORS = (0.0, 0.5, 0.9, 0.99)
"""No channel's tail is shorter than this quantile of all channels' tails."""
_SOFTNESS = (0.5, 0.75, 1.0)
"""1 gives each channel its own range, and 0 would give all the largest."""
_SHAPES = (*product(_FLOORS, _SOFTNESS), (1.0, 1.0))
"""The last is one range for all channels."""
_HEADROOM = (1.0, 1.1, 1.25, 1.5, 2.0)
_CAUTIOUS = 0.9, 0.5, 1.2
_MIN_SAMPLES = 4
"""With fewer, or with no gradient, clipping cannot be predicted, and the cautious window is used."""
_SHORTEST_TAIL = 1e-3
_WEIGHT_NOISE = 0.3
"""About this share of the weights' rounding noise is left after error compensation."""
_CLIP_WEIGHT = 3.0
"""Clipping errors share a sign and come in clusters, so a clipped peak counts as its whole channel, thrice."""


def balanced_window(quantizer: Quantizer, statistics: Statistics) -> Window:
    seen = [statistics[unit] for unit in quantizer.units]
    peaks = torch.stack([item.peaks for item in seen]).amax(dim=0)
    if not peaks.any():
        return Window.symmetric(peaks[0])
    mean, samples = seen[0].mean, seen[0].samples
    runners_up = torch.stack([item.runners_up for item in seen]).amax(dim=0)
    gain = torch.stack([item.input_gain for item in seen]).sum(dim=0)
    clip_gain = _CLIP_WEIGHT * gain / samples
    if samples < _MIN_SAMPLES or not gain.any():
        return _window(quantizer, peaks, mean, *_CAUTIOUS[:2]).scaled(_CAUTIOUS[2])

    headroom, weight_noise = gain.new_tensor(_HEADROOM), _weight_noise(quantizer, statistics)
    candidates = []
    for floor, softness in _SHAPES if quantizer.freedom else _SHAPES[-1:]:
        window = _window(quantizer, peaks, mean, floor, softness)
        half = window.half_width
        rounding = headroom.square() * (half.square() @ gain) + _WEIGHT_NOISE * weight_noise(half)
        # Leave one out: would a window made without the fold that holds a peak have covered that peak?
        unaware = _window(quantizer, runners_up, mean, floor, softness)
        excess = peaks + torch.stack([unaware.anchor, -unaware.anchor]) - headroom[:, None, None] * unaware.tails
        cost, best = (rounding / (12 * quantizer.top**2) + excess.relu().square().sum(dim=1) @ clip_gain).min(dim=0)
        candidates.append((float(cost), Window(window.anchor, headroom[best] * window.tails)))
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _window(quantizer: Quantizer, peaks: Tensor, mean: Tensor, floor: float, softness: float) -> Window:
    if quantizer.freedom == Freedom.NONE:
        return Window.symmetric(peaks.max().expand_as(mean))
    tails = (peaks + torch.stack([mean, -mean])).clamp(min=0)
    if quantizer.freedom == Freedom.RATIO or tails.max() <= _SHORTEST_TAIL * peaks.max():
        mean, tails = Window.symmetric(peaks.amax(dim=0))
    tails = tails.maximum(tails.quantile(floor, dim=1, keepdim=True)).maximum(_SHORTEST_TAIL * tails.max())
    return Window(mean, tails**softness * tails.amax(dim=1, keepdim=True) ** (1 - softness))


def _weight_noise(quantizer: Quantizer, statistics: Statistics) -> Callable[[Tensor], Tensor]:
    """As a function of the ratios, in units of a squared range: divide by 12 * top**2 for noise to signal."""
    layers = [unit for unit in quantizer.units if isinstance(unit, Layer)]
    peaks = [largest(layer.weight, (3,)) for layer in layers]

    def noise(ratio: Tensor) -> Tensor:
        total = ratio.new_zeros(())
        for layer, weight in zip(layers, peaks, strict=True):
            seen, (groups, _, _, taps) = statistics[layer], layer.weight.shape
            limits = (weight * per_input(ratio, weight)).amax(dim=(2, 3))
            limits = limits.max() if layer.operation.transposed else limits
            power = (seen.variance / ratio.square()).view(groups, -1).sum(dim=1, keepdim=True) * taps
            total = total + (limits.square() * seen.output_gain.view(groups, -1) * power).sum()
        return total

    return noise
