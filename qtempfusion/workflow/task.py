"""What calibrate, qat and export need to know of a model and its data, whichever kind they are."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Protocol

import torch
from pydantic import BaseModel
from torch import nn

from qtempfusion.devices import moved
from qtempfusion.errors import QtfError
from qtempfusion.metrics.agreement import MIN_REFERENCE_COUNT
from qtf_calibration.faults import first_fault
from qtf_calibration.fp16 import simulate_fp16
from qtf_calibration.model import QuantizedModel
from qtf_calibration.objective import Batch, Judged, Objective, decibels, noise_ratio
from qtf_engines.arrays import Tensors
from qtf_engines.frame import Frame
from qtf_engines.quality import Quality
from qtf_engines.row_matching import find_row_permutations
from qtf_engines.runners import Runner
from qtf_engines.spec import Spec

Split = Literal["calibration", "selection", "test"]
"""A score on `calibration` data is not held out. It can only reveal a collapsed model."""
FLOAT, FP16 = "float", "fp16"


class StageScore(BaseModel):
    """One form of the model on held-out data. What could not be measured is None."""

    snr: float | None = None
    """Decibels, against the float model's outputs."""
    agreement: float | None = None
    """A detector's mAP with the float model's boxes as the ground truth; for occupancy, the share of equal voxels."""
    reference_count: int | None = None
    """The float model's boxes or voxels that `agreement` is measured on."""
    output_snrs: dict[str, float] = {}
    """For a user's module: decibels by output, after subtracting its mean over the samples at each position."""
    metric: float | None = None
    """NDS, mIoU, or the user's metric. Higher is better."""
    mean_ap: float | None = None
    iou: float | None = None
    loss_interval: tuple[float, float] | None = None
    """A paired 95% interval for the float model's NDS or mIoU minus this one's."""

    @property
    def worst_output(self) -> tuple[str, float] | None:
        """The name and SNR of the noisiest output."""
        return min(self.output_snrs.items(), key=lambda item: item[1], default=None)

    @property
    def metric_name(self) -> str:
        return "NDS" if self.mean_ap is not None else "mIoU" if self.iou is not None else "Metric"

    @property
    def companion(self) -> tuple[str, float | None]:
        """The score that is given beside the metric, and its name."""
        return ("mAP", self.mean_ap) if self.mean_ap is not None else ("IoU" * (self.iou is not None), self.iou)


def create_quality(stage: str, score: StageScore, *, held_out: bool) -> Quality:
    """Return what the limits of `export` and `verify` apply to. An agreement needs enough held-out boxes."""
    output, snr = score.worst_output or (None, score.snr)
    agreement = score.agreement if held_out and (score.reference_count or 0) >= MIN_REFERENCE_COUNT else None
    return Quality(stage, held_out, agreement, snr, output)


class Sample(NamedTuple):
    inputs: Tensors
    frame: Frame | None = None
    """The sensor data that they were made from."""


class Lessons(NamedTuple):
    states: torch.Tensor
    """As `qtempfusion.training.loop.Stream` has them."""
    from_step: Callable[[int], Iterator[Judged]]
    """This rank's batches, without end."""


class Task(Protocol):
    model: nn.Module
    objective: Objective
    qat_lr: float
    """The default at 8 bits."""
    fragile: Sequence[str]
    """Small layers that stay in float whenever the float budget is not zero."""

    @property
    def example(self) -> Batch:
        """The first calibration batch, which fixes the graph's shapes."""

    @property
    def calibration(self) -> Sequence[Batch]: ...

    @property
    def has_metric(self) -> bool: ...

    def has(self, split: Split) -> bool: ...

    def lessons(self, model: QuantizedModel, seed: int, batch_size: int, workers: int) -> Lessons:
        """For steps of `batch_size` batches over all ranks."""

    def samples(self, model: QuantizedModel, count: int, spec: Spec | None) -> Iterator[Sample]:
        """Up to `count` calibration inputs in the shapes of the exported graph. The detector's are those of `spec`."""

    def evaluate(self, model: QuantizedModel, stages: Mapping[str, Runner], split: Split) -> dict[str, StageScore]:
        """The scores of `FLOAT` and of `stages`. Empty without the split."""

    def describe(self) -> dict[str, Any]:
        """For the manifest."""

    def notes(self) -> list[str]:
        """What a reader of the scores must know."""


class TorchRunner:
    """A float module that takes and returns named tensors, or a simulated quantized one, as a `Runner`."""

    def __init__(self, model: nn.Module, *, in_float: bool = False, strict: bool = False) -> None:
        """With `strict`, NaN or infinity in an output is an error that names the first layer."""
        self._model, self._in_float, self._strict = model, in_float, strict

    @torch.no_grad()
    def __call__(self, inputs: Tensors, /) -> Tensors:
        tensors = moved(to_tensors(inputs), next(self._model.parameters()).device)
        outputs = self._run(tensors)
        if self._strict and not all(item.sum().isfinite() for item in outputs.values()):
            raise QtfError(f"{first_fault(self._model, lambda: self._run(tensors))} Check the data and the weights.")
        return to_arrays(outputs)

    def _run(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if not isinstance(self._model, QuantizedModel):
            return dict(self._model(**tensors))
        with self._model.in_float() if self._in_float else nullcontext():
            return self._model.run(tensors)


def create_fp16_runner(model: QuantizedModel) -> Runner:
    """Return the unquantized model in simulated fp16."""

    def run_in_fp16(inputs: Tensors) -> Tensors:
        with simulate_fp16(model):
            return TorchRunner(model)(inputs)

    return run_in_fp16


def to_arrays(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}


def to_tensors(arrays: Tensors) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def add_row_alignment(task: Task, model: QuantizedModel) -> None:
    """Make the task's objective match the rows of outputs that follow a top-k selection before it compares them."""

    def align_outputs(outputs: dict[str, torch.Tensor], reference: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        permutations = to_tensors(find_row_permutations(to_arrays(outputs), to_arrays(reference), row_counts))
        return outputs | {name: outputs[name].flatten()[indices] for name, indices in permutations.items()}

    if (row_counts := model.row_counts) and task.objective.align is None:
        task.objective = replace(task.objective, align=align_outputs)


class NoiseMeter:
    """The signal-to-noise ratio of each stage against `FLOAT`, over many batches."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._powers: dict[str, torch.Tensor] = {}

    def add(self, outputs: Mapping[str, Tensors]) -> None:
        self.merge(self.measure(outputs))

    def measure(self, outputs: Mapping[str, Tensors]) -> dict[str, torch.Tensor]:
        reference, stages = to_tensors(outputs[FLOAT]), outputs.keys() - {FLOAT}
        return {stage: self._objective.powers(to_tensors(outputs[stage]), reference).double() for stage in stages}

    def merge(self, measured: Mapping[str, torch.Tensor]) -> None:
        self._powers |= {stage: powers + self._powers.get(stage, 0) for stage, powers in measured.items()}

    def snr(self, stage: str) -> float | None:
        return decibels(float(noise_ratio(self._powers[stage]))) if stage in self._powers else None
