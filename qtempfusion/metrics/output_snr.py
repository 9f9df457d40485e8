"""Each output's signal-to-noise ratio, in which biases and anchors do not count as signal."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from qtf_calibration.objective import decibels
from qtf_engines.arrays import Array

_MIN_RELATIVE_VARIANCE = 1e-12
"""Under this fraction of its mean square, an output's variance is float32 rounding, and the output is constant."""


class OutputSnrEvaluator:
    """The signal is the float output minus its mean over the samples at each position.

    With a single sample there is no such mean, and the signal is the output itself.
    """

    def __init__(self) -> None:
        self._sample_counts: Counter[str] = Counter()
        self._position_sums: dict[str, Array] = {}
        self._powers: dict[str, Array] = {}

    def add_batch(self, reference: Mapping[str, Array], actual: Mapping[str, Array], *, has_batch_axis: bool) -> None:
        """Without a batch axis, the outputs are one sample. Infinite float outputs, as in masks, are left out."""
        for name, expected in reference.items():
            if expected.dtype.kind == "f":
                finite = np.isfinite(expected)
                signal, output = (np.where(finite, item, 0).astype(np.float64) for item in (expected, actual[name]))
                powers = np.array([np.square(output - signal).sum(), np.square(signal).sum()])
                samples = signal if has_batch_axis and signal.ndim else signal[None]
                self._sample_counts[name] += len(samples)
                self._position_sums[name] = self._position_sums.get(name, 0) + samples.sum(axis=0)
                self._powers[name] = self._powers.get(name, 0) + powers

    def compute_snrs(self) -> dict[str, float]:
        """Decibels by output name. An output that is constant over the samples has no ratio."""
        snrs = {}
        for name, (noise, total) in self._powers.items():
            count = self._sample_counts[name]
            constant = np.square(self._position_sums[name]).sum() / count if count > 1 else 0
            if total - constant > _MIN_RELATIVE_VARIANCE * total:
                # The mean of few samples takes a part of the variance with it.
                snrs[name] = decibels(float(noise / (total - constant) * max(count - 1, 1) / count))
        return snrs
