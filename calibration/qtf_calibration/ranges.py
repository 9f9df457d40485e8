"""A complete choice of ranges for a model, and the ways of making one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from qtf_calibration.balancing import balanced_window
from qtf_calibration.model import QuantizedModel
from qtf_calibration.modules import Layer, Quantizer
from qtf_calibration.outliers import initial_ratios
from qtf_calibration.statistics import Statistics, magnitudes
from qtf_calibration.windows import Window, set_window


@dataclass(frozen=True)
class Ranges:
    windows: Mapping[Quantizer, Window]
    centres: Mapping[Layer, Tensor] = field(default_factory=dict)
    """The mean inputs, for bias correction."""
    weight_limits: Mapping[Layer, Tensor] = field(default_factory=dict)
    """In place of max-min."""

    def apply(self, model: QuantizedModel, activation_clip: float = 1.0, weight_clip: float = 1.0) -> None:
        for quantizer, window in self.windows.items():
            set_window(quantizer, window.scaled(activation_clip))
        for layer in model.layers:
            layer.centre[:] = self.centres.get(layer, 0)
            layer.quantize_weight(weight_clip, self.weight_limits.get(layer))


RangeMethod = Callable[[QuantizedModel, Statistics], Ranges]


def max_min(model: QuantizedModel, statistics: Statistics) -> Ranges:
    """One range per tensor: its largest magnitude."""
    peaks = {quantizer: magnitudes(quantizer, statistics) for quantizer in model.quantizers}
    return Ranges({quantizer: Window.symmetric(item.max().expand_as(item)) for quantizer, item in peaks.items()})


def three_sigma(model: QuantizedModel, statistics: Statistics) -> Ranges:
    """Algorithm 2, step 1: power-of-two ratios for the outlier channels, and max-min for the result."""
    windows = dict(max_min(model, statistics).windows)
    for quantizer in model.quantizers:
        if quantizer.freedom:
            peaks = magnitudes(quantizer, statistics)
            ratios = initial_ratios(peaks)
            windows[quantizer] = Window.symmetric(ratios * (peaks / ratios).max())
    return Ranges(windows)


def balanced(model: QuantizedModel, statistics: Statistics) -> Ranges:
    """Soft ratios and shifts for all channels, with bias correction."""
    return Ranges(
        {quantizer: balanced_window(quantizer, statistics) for quantizer in model.quantizers},
        {layer: statistics[layer].mean for layer in model.layers if not layer.operation.transposed},
    )
