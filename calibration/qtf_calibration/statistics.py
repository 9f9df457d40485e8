"""Streaming per-channel statistics. Their memory does not grow with the data."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qtf_calibration import ranks
from qtf_calibration.model import QuantizedModel
from qtf_calibration.modules import Quantizer, Unit
from qtf_calibration.objective import Batch, Objective
from qtf_calibration.operation import as_rows
from qtf_calibration.probe import Sight, probe, require_finite, visit_inputs

_MIN_FOLDS = 6
_NOTABLE_PADDING = 0.01
_SUMS = "_input_gain", "_output_gain", "_sum", "_variance", "samples", "gradient_samples", "_count"


class Channels:
    """Of one unit's input."""

    def __init__(self) -> None:
        self.peaks = self._runners_up = torch.tensor(-torch.inf)
        """(2, channels): the highest value of -x and of x."""
        self._input_gain = self._output_gain = self._sum = self._variance = torch.zeros(())
        self.samples = self.gradient_samples = self._count = 0
        self.padded = False

    def merge(self, fields: Mapping[str, Any]) -> None:
        """Add what another has seen, given as its `vars`."""
        self._raise_peaks(fields["peaks"])
        self._runners_up = self._runners_up.maximum(fields["_runners_up"])
        self.padded |= fields["padded"]
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + fields[name])

    def _raise_peaks(self, peaks: Tensor) -> None:
        self._runners_up = peaks.minimum(self.peaks).maximum(self._runners_up)
        self.peaks = peaks.maximum(self.peaks)

    def add(self, rows: Tensor, samples: int, folds: int) -> None:
        """Cutting `rows` into several folds assumes that its samples lie one after another."""
        for fold in rows.chunk(min(folds, samples)):
            self._raise_peaks(torch.stack([-fold.amin(dim=0), fold.amax(dim=0)]))
        self._sum = self._sum + rows.sum(dim=0).double()
        self._count += len(rows)
        self.samples += samples

    def add_sight(self, sight: Sight, samples: int, folds: int) -> None:
        axis = sight.unit.quantizer.axis
        rows, squared = as_rows(sight.x, axis), as_rows(sight.input_gradient, axis).square()
        real = real_positions(rows, squared.sum(dim=1))
        rows = rows if real is None else rows[real]
        self.add(rows, samples, folds)
        self._variance = self._variance + samples * (rows - rows.mean(dim=0) * (len(rows) > 1)).square().mean(dim=0)
        self.padded |= real is not None and float(real.float().mean()) < 1 - _NOTABLE_PADDING
        self._input_gain = self._input_gain + squared.sum(dim=0)
        self._output_gain = self._output_gain + as_rows(sight.output_gradient, axis).square().sum(dim=0)
        self.gradient_samples += samples

    @property
    def input_gain(self) -> Tensor:
        """The squared gradient of each channel, summed over one sample's positions."""
        return self._input_gain / self.gradient_samples

    @property
    def output_gain(self) -> Tensor:
        return self._output_gain / self.gradient_samples

    @property
    def runners_up(self) -> Tensor:
        """Each peak as it would be had its own fold not been seen."""
        return torch.where(self._runners_up.isfinite(), self._runners_up, self.peaks)

    @property
    def mean(self) -> Tensor:
        return (self._sum / self._count).float()

    @property
    def variance(self) -> Tensor:
        """Within a batch. A batch of one position gives its square."""
        return self._variance / self.gradient_samples


def real_positions(rows: Tensor, influence: Tensor) -> Tensor | None:
    """Which rows are not padding, or None for all. Padding repeats a neighbour, and no output depends on it.

    Neither sign is enough alone: the losers of a maximum have no gradient, and empty map cells repeat.
    """
    idle = influence == 0
    if not idle.any() or idle.all():
        return None
    both_idle = (idle[1:] & idle[:-1]).nonzero()[:, 0]
    first, second = rows[both_idle], rows[both_idle + 1]
    repeats = both_idle[(first - second).abs().amax(dim=1) <= 1e-5 * first.abs().amax(dim=1)]
    real = torch.ones_like(idle)
    real[repeats] = real[repeats + 1] = False
    return real


Statistics = dict[Unit, Channels]


def merge_statistics(parts: Sequence[Statistics]) -> Statistics:
    """Return the statistics of all the data that `parts` have seen."""
    merged = {unit: Channels() for unit in parts[0]}
    for part in parts:
        for unit, channels in part.items():
            merged[unit].merge(vars(channels))
    return merged


def gather(
    model: QuantizedModel,
    batches: Iterable[tuple[int, Batch]],
    objective: Objective,
    statistics: Statistics,
    *,
    total: int,
    differentiate: bool,
) -> None:
    """Add some of `total` batches, each with its seed. Any number of ranks gives the same result, bit for bit."""
    samples, folds = model.signature.batch_size, -(-_MIN_FOLDS // total)

    def measure(seeded: tuple[int, Batch]) -> list[dict[str, Any]]:
        (seed, batch), own = seeded, {unit: Channels() for unit in model.units}
        if differentiate:
            probe(model, batch, objective, seed, lambda sight: own[sight.unit].add_sight(sight, samples, folds))
        else:
            visit_inputs(model, batch, lambda unit, x: own[unit].add(as_rows(x, unit.quantizer.axis), samples, folds))
        for unit, channels in own.items():
            require_finite(unit, channels.peaks)
        return [_on("cpu", vars(channels)) for channels in own.values()]

    for found in ranks.mapped(measure, batches):
        for unit, fields in zip(model.units, found, strict=True):
            statistics[unit].merge(_on(model.device, fields))


def _on(device: torch.device | str, fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in fields.items()}


def magnitudes(quantizer: Quantizer, statistics: Statistics) -> Tensor:
    """The largest of each channel."""
    return torch.cat([statistics[unit].peaks for unit in quantizer.units]).amax(dim=0)
