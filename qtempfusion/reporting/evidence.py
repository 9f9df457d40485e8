"""What a report measures anew, since a run does not store it."""

import heapq
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtempfusion.metrics.tally import tally_for
from qtempfusion.workflow.detector_task import DetectorTask
from qtempfusion.workflow.quantized import Quantized
from qtempfusion.workflow.task import FLOAT, TorchRunner
from qtf_calibration.modules import Unit
from qtf_calibration.operation import as_rows
from qtf_calibration.probe import visit_inputs
from qtf_engines.agreement import Agreement, compare
from qtf_engines.arrays import Array
from qtf_engines.decoding import Found

INT8 = "int8"
_FRAMES, _TENSORS, _BATCHES = 4, 4, 4


class Changed(NamedTuple):
    sample: str
    found: dict[str, Found]
    agreement: Agreement


class Comparison(NamedTuple):
    held_out: bool
    per_class: dict[str, dict[str, float]]
    """By stage. Empty without labelled test frames."""
    frames: list[Changed]
    """Those that changed most, worst first."""


def compare_stages(source: Quantized, task: DetectorTask) -> Comparison:
    """The float model beside the simulated one, on the test frames, or without any on the calibration frames."""
    runners = {FLOAT: TorchRunner(source.model, in_float=True), INT8: TorchRunner(source.model)}
    held_out, worst = task.has("test"), list[Changed]()
    tallies = {
        stage: tally_for(task.data, task.spec) for stage in runners if held_out and task.has_held_out_labels("test")
    }
    for sample, found, _ in task.play(runners, task.scored("test") or task.clips, "Comparing float and int8"):
        for stage, tally in tallies.items():
            tally.add(sample, found[stage])
        changed = Changed(sample, found, compare({"": found[FLOAT]}, {"": found[INT8]}, task.spec))
        worst = heapq.nlargest(_FRAMES, [*worst, changed], key=lambda item: item.agreement.lost)
    return Comparison(held_out, {stage: tally.scores().per_class for stage, tally in tallies.items()}, worst)


def channel_peaks(source: Quantized) -> dict[str, tuple[Array, Array]]:
    """For the tensors with the worst outliers: each channel's peak over the median's, before and after."""
    peaks: dict[Unit, Tensor] = {}

    def visit(unit: Unit, x: Tensor) -> None:
        if unit is unit.quantizer.units[0] and not unit.kept_float:
            rows = as_rows(x, unit.quantizer.axis)
            found = torch.stack([item.abs().amax(dim=0) for item in (rows, unit.quantizer.balanced(rows))])
            peaks[unit] = found.maximum(peaks.get(unit, found))

    for row in range(min(len(source.task.calibration), _BATCHES)):
        visit_inputs(source.model, source.task.calibration[row], visit)
    found = {unit.name: item.cpu().numpy() for unit, item in peaks.items() if item.amax(dim=1).all()}
    relative = {name: [own / np.median(own[own > 0]) for own in pair] for name, pair in found.items()}
    worst = heapq.nlargest(_TENSORS, relative, key=lambda name: relative[name][0].max())
    return {name: (relative[name][0], relative[name][1]) for name in worst}
