"""`qtf export`."""

import logging
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, get_args

from qtempfusion import __version__
from qtempfusion.deploying import graphs
from qtempfusion.deploying.example_data import ExampleKind, create_examples, describe_examples
from qtempfusion.deploying.examples import record_outputs, record_taps
from qtempfusion.deploying.folder import add_runtime, earlier_deployment, install
from qtempfusion.errors import QtfError, as_qtf_errors, unknown
from qtempfusion.locking import exclusive
from qtempfusion.progress import stage
from qtempfusion.workflow import run as runs
from qtempfusion.workflow.detector_task import DetectorTask
from qtempfusion.workflow.quantized import ONNX, Quantized, Report
from qtempfusion.workflow.sources import fingerprint
from qtempfusion.workflow.task import StageScore, create_quality
from qtf_calibration import ranks
from qtf_engines.arrays import Tensors
from qtf_engines.build import build
from qtf_engines.deployment import ENGINE_FILE, ONNX_FILE
from qtf_engines.files import FORMAT, scratch_for
from qtf_engines.layout import padded_shapes
from qtf_engines.onnx_session import OnnxSession
from qtf_engines.quality import MIN_AGREEMENT, MIN_SNR, Quality, QualityLimits
from qtf_export.convert import to_onnx
from qtf_export.targets import TARGETS, Target

log = logging.getLogger(__name__)

_DRAFT = ".qtf-export."
_BASELINE_PEAK_BATCHES = 3
_PEAK_BATCHES = 16
_DIRECTORY = re.compile(r"(?<!\S)/[^:,]*/")
"""The directories of an absolute path in a note, which a deploy directory must not disclose."""


@dataclass(frozen=True)
class Exported:
    folder: Path
    manifest: dict[str, Any]
    report: Report
    """With the ONNX file's score added."""

    @property
    def onnx(self) -> Path:
        return self.folder / ONNX_FILE

    @property
    def engine(self) -> Path | None:
        return self.folder / ENGINE_FILE if self.manifest["engine"] else None


@as_qtf_errors()
def export(
    quantized: Quantized | Path | str,
    folder: Path | str | None = None,
    *,
    trt: bool = False,
    target: str = "desktop",
    precision: Literal["fp32", "fp16"] = "fp16",
    capacity: Mapping[str, int] | None = None,
    baselines: bool = True,
    examples: ExampleKind = "real",
    min_agreement: float = MIN_AGREEMENT,
    min_snr: float = MIN_SNR,
) -> Exported:
    """Write a model, or a run folder's, as a deploy folder, by default `deploy` in the run folder.

    Nothing is written unless the graph passes the target's lint, ONNX Runtime reproduces the simulation with it,
    the calibration frames fit its capacities, and the model has not collapsed.

    Args:
        trt: Also build the engine; for a vehicle that this machine is not, only check that it builds.
        target: The platform that will run it, such as `jetpack-6`.
        precision: The type of what is not int8.
        capacity: Other lengths for the detector's tables, by name.
        baselines: Also write the unquantized model in fp16 and fp32, for `bench`.
        examples: What `verify` runs: `real` calibration samples, reduced to what the network reads; or
            `synthetic` ones.
        min_agreement: Refuse a detector whose agreement with the float model is lower.
        min_snr: Refuse a model whose SNR against the float model, or any one output's, is lower, in decibels.
    """
    if examples not in get_args(ExampleKind):
        raise unknown("kind of examples", examples, get_args(ExampleKind))
    if precision not in ("fp32", "fp16"):
        raise QtfError(f"precision must be fp32 or fp16, not {precision}.")
    if target not in TARGETS:
        raise unknown("target", target, TARGETS)
    run = quantized.run if isinstance(quantized, Quantized) else Path(quantized)
    if folder is None and run is None:
        raise QtfError("Name the folder to export to.")
    place = Path(folder) if folder is not None else Path(run or "", "deploy")

    def write() -> Exported:
        with exclusive(run if folder is None else None), exclusive(place):
            earlier, limits = earlier_deployment(place), QualityLimits(min_agreement, min_snr)
            work = _Export(runs.on_cpu(quantized), TARGETS[target], capacity or {}, examples, limits)
            for left_by_a_kill in place.glob(f"{_DRAFT}*"):
                shutil.rmtree(left_by_a_kill)
            with scratch_for(place, place, _DRAFT) as draft:
                manifest = work.write_model(draft, precision)
                manifest["baselines"] = work.write_baselines(draft) if baselines else {}
                add_runtime(draft, manifest)
                deployment = install(draft, manifest, place, earlier)
            if trt:
                log.info("Wrote %s.", place / ONNX_FILE)
                with stage("Building the engine"):
                    build(deployment, on_host=True)
        return Exported(place, deployment.manifest, work.report)

    return ranks.on_first(write)


class _Export:
    def __init__(
        self,
        source: Quantized,
        target: Target,
        capacity: Mapping[str, int],
        example_kind: ExampleKind,
        limits: QualityLimits,
    ) -> None:
        self._example_kind, self._limits = example_kind, limits
        self._source, self._model, self._target, self.report = source, source.model, target, source.report
        if capacity and not isinstance(source.task, DetectorTask):
            raise QtfError("--capacity is for qtf's detector. A model of your own has the shapes of its data.")
        self._spec = source.task.spec.with_capacities(capacity) if isinstance(source.task, DetectorTask) else None
        self._shapes = padded_shapes(self._spec) if self._spec else None
        if isinstance(source.task, DetectorTask) and self._spec:
            source.task.require_capacities(self._spec)
        self._samples = create_examples(source, self._spec, example_kind)

    def _check_quality(self, stage: str, score: StageScore, *, held_out: bool) -> Quality:
        quality = create_quality(stage, score, held_out=held_out).with_limits(self._limits)
        if violation := quality.find_violation():
            raise QtfError(f"{violation} Nothing was written.")
        return quality

    def _score_onnx(self, session: OnnxSession) -> Quality:
        """Add the file's held-out scores to the report. Without held-out data, calibration data shows a collapse."""
        task, report = self._source.task, self.report
        if scores := task.evaluate(self._model, {ONNX: session}, "test"):
            self.report = report.model_copy(update={"scores": report.scores | scores})
            return self._check_quality(ONNX, scores[ONNX], held_out=True)
        if report.final_stage in report.scores:
            return self._check_quality(report.final_stage, report.scores[report.final_stage], held_out=True)
        return self._check_quality(
            ONNX, task.evaluate(self._model, {ONNX: session}, "calibration")[ONNX], held_out=False
        )

    def write_model(self, draft: Path, precision: str) -> dict[str, Any]:
        """Returns the manifest."""
        model, task, target, flags = self._model, self._source.task, self._target, {}
        with stage("Writing ONNX"):
            graph = to_onnx(model, target, self._shapes)
            graphs.require_clean(graph, target, model)
        if precision == "fp16":
            with stage("Finding what fp16 can hold"):
                flags = graphs.halve(graph, target, self._iterate_inputs(_PEAK_BATCHES))
                graphs.require_clean(graph, target, model)
        with stage("Checking it in ONNX Runtime"):
            entry = graphs.save(graph, model, draft, ONNX_FILE, flags)
            session = OnnxSession(draft / ONNX_FILE)
            examples = record_outputs(draft, graph, session, self._source, self._spec, self._samples)
        quality = self._score_onnx(session)
        del session
        with stage("Recording each layer"):
            layers, inputs = entry["multiply_adds"], self._samples[-1].inputs
            examples["taps"] = record_taps(draft, graph, draft / ONNX_FILE, layers, inputs)
        report, content = self.report, describe_examples(self._example_kind, len(self._samples), self._spec)
        return {
            "format": FORMAT,
            "demo": report.demo,
            "origin": report.origin and report.origin.model_dump(),
            "bits": report.settings.bits,
            "precision": precision,
            "fine_tuned": report.fine_tuned,
            "target": {
                "name": target.name,
                "ships": target.ships,
                "tensorrt": list(target.tensorrt),
                "strongly_typed": target.strongly_typed,
                "vehicle": target.vehicle,
            },
            "onnx": entry | {"int8_share": report.int8_share, "float_layers": report.float_layers},
            "engine": None,
            "host_check": None,
            "inputs": graphs.tensor_list(graph.graph.inputs),
            "outputs": graphs.tensor_list(graph.graph.outputs),
            "cost": graphs.cost(graph, model),
            "scores": report.model_dump(mode="json")["scores"],
            "quality": asdict(quality),
            "notes": [_DIRECTORY.sub("", note) for note in report.notes],
            "versions": {"qtempfusion": __version__} | {name: version(name) for name in ("torch", "onnx")},
            "state_hash": fingerprint(model.state()),
            **task.describe(),
            **({"spec": asdict(self._spec)} if self._spec else {}),
            "examples": examples | {"kind": self._example_kind, "content": content},
        }

    def _iterate_inputs(self, count: int) -> Iterator[Tensors]:
        """Calibration batches, then synthetic examples, which must not overflow fp16 either."""
        yield from (sample.inputs for sample in self._source.task.samples(self._model, count, self._spec))
        if self._example_kind == "synthetic":
            yield from (sample.inputs for sample in self._samples)

    def write_baselines(self, draft: Path) -> dict[str, Any]:
        model, target = self._model, self._target
        with stage("Writing the float baselines"), model.in_float():
            graph = to_onnx(model, target, self._shapes)
            fp32 = graphs.save(graph, model, draft, "baselines/fp32.onnx", {})
            flags = graphs.halve(graph, target, self._iterate_inputs(_BASELINE_PEAK_BATCHES))
            fp16 = graphs.save(graph, model, draft, "baselines/fp16.onnx", flags)
        return {"fp16": {"onnx": fp16, "engine": None}, "fp32": {"onnx": fp32, "engine": None}}
