"""The result of `calibrate` and `qat`."""

import copy
from datetime import date
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import nn

from qtempfusion import __version__
from qtempfusion.errors import QtfError, as_qtf_errors
from qtempfusion.workflow.detector_task import DetectorTask
from qtempfusion.workflow.settings import Settings, Sources
from qtempfusion.workflow.submodules import capturable
from qtempfusion.workflow.task import StageScore, Task, add_row_alignment
from qtf_calibration.calibration import Findings
from qtf_calibration.capture import CaptureError
from qtf_calibration.model import QuantizedModel
from qtf_calibration.objective import Batch

MAX_MIN, CALIBRATED, QAT, LATER_QAT, ONNX = "max-min", "searched", "QAT", "later QAT", "ONNX Runtime"


class Training(BaseModel):
    steps: int
    lr: float
    seed: int
    batch_size: int = 1
    losses: list[float]
    selection: dict[str, StageScore]
    """The scores that chose between the calibrated and the fine-tuned model."""
    held_out: bool
    """False if calibration data had to stand in for selection data."""
    kept: bool
    """False if the model from before scored better, and was restored."""
    follows_qat: bool = False
    """Whether the model from before was an earlier QAT's result, and not the calibrated one."""


class Origin(BaseModel):
    """What was calibrated, without directory names: reports and manifests are shared."""

    model: str
    data: str
    date: str
    version: str

    @staticmethod
    def describe(sources: Sources) -> "Origin":
        def get_name(source: Any, default: str) -> str:
            if isinstance(source, str | Path):
                return Path(source).absolute().name
            return default if source is None else f"a {type(source).__name__} object"

        return Origin(
            model=get_name(sources.model, "the built-in tiny detector"),
            data=get_name(sources.data, "a simulated drive"),
            date=date.today().isoformat(),
            version=__version__,
        )


class Report(BaseModel):
    """What was done and measured. A run folder holds it as `report.json`."""

    settings: Settings
    demo: bool
    """Whether the model is the built-in one."""
    origin: Origin | None = None
    """None for a run from before format 4."""
    findings: Findings
    calibration_hash: str
    """Of the calibrated state. A fine-tuned model keeps that of its starting point."""
    training: Training | None = None
    scores: dict[str, StageScore] = {}
    """On test data, by stage. Empty without held-out data."""
    int8_share: float = 0.0
    float_layers: list[str] = []
    notes: list[str] = []

    @property
    def fine_tuned(self) -> bool:
        return bool(self.training and (self.training.kept or self.training.follows_qat))

    @property
    def final_stage(self) -> str:
        """The one whose score is that of the model as it is."""
        return QAT if self.fine_tuned else CALIBRATED if self.settings.search else "calibrated"

    def stage_label(self, stage: str) -> str:
        is_rejected = stage == LATER_QAT or (stage == QAT and not self.fine_tuned)
        return f"{stage} (not kept)" if is_rejected else stage

    def describe_training(self) -> str:
        """One sentence on which model the last `qat` returned."""
        if self.training is None:
            return "QAT was not run."
        winner = "the earlier QAT result" if self.training.follows_qat else "the calibrated model"
        winner = "the fine-tuned model" if self.training.kept else winner
        data = "selection" if self.training.held_out else "calibration"
        return f"QAT ran {self.training.steps} steps; {winner} scored better on the {data} data and was kept."


class Quantized(nn.Module):
    """A model that computes in simulated integer arithmetic. Call it as you called the original."""

    def __init__(
        self,
        model: QuantizedModel,
        task: Task,
        sources: Sources,
        report: Report,
        run: Path | None,
        example: Batch | None,
        calibration_id: str,
    ) -> None:
        """`example` is the batch that a user's module was captured on. `calibration_id` is unique to a calibration."""
        super().__init__()
        self.example, self.calibration_id = example, calibration_id
        self.model, self.task, self.sources, self.run = model, task, sources, run
        in_float = [unit.name for unit in model.units if unit.kept_float]
        notes = task.notes()
        if dead := report.findings.unreached:
            notes.append(f"Calibration gave {', '.join(dead)} nothing but zeros, and so no range: left in float.")
        if model.bits < 8:
            notes.append(f"TensorRT runs {model.bits}-bit values in int8 kernels: it gains no speed over 8 bits.")
        self.report = report.model_copy(
            update={"int8_share": model.int8_share, "float_layers": in_float, "notes": notes}
        )

    @as_qtf_errors()
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def model_on(self, device: torch.device) -> QuantizedModel:
        """A copy. A captured graph can name its device, so for another it is captured anew."""
        if device == self.model.device:
            return copy.deepcopy(self.model)
        model = instrument(self.task, self.report.settings, device, self.example)
        model.restore(self.model.state())
        return model

    def __deepcopy__(self, memo: dict[int, Any]) -> "Quantized":
        """The copy shares the task, which holds open data."""
        return self.with_model(copy.deepcopy(self.model, memo))

    def with_model(self, model: QuantizedModel) -> "Quantized":
        return Quantized(model, self.task, self.sources, self.report, self.run, self.example, self.calibration_id)


def instrument(task: Task, settings: Settings, device: Any, example: Batch | None = None) -> QuantizedModel:
    """The task's model, captured and with quantizers that have no ranges yet."""
    if isinstance(task, DetectorTask):
        task.model.to(device)
    example = example or task.example
    try:
        model = QuantizedModel(
            task.model, example.call, bits=settings.bits, attention=settings.attention, device=device
        )
    except CaptureError as error:
        prefix = f"{settings.submodule}." if settings.submodule else ""
        parts = ", ".join(prefix + name for name in capturable(task.model, example))
        remedy = (
            f"Rewrite that, or quantize one of these parts with --submodule: {parts}." if parts else "Rewrite that."
        )
        raise QtfError(f"{error}\n{remedy}") from error
    add_row_alignment(task, model)
    return model
