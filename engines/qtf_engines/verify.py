"""A deploy folder's frames through every stage that this machine can run."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import combinations
from pathlib import Path
from typing import Any, Literal
from zipfile import BadZipFile

from qtf_engines.agreement import compare
from qtf_engines.arrays import Array, Tensors
from qtf_engines.backends import BACKENDS, open_onnx_session, open_session, why_not
from qtf_engines.build import is_recorded
from qtf_engines.builder import build_engine, find_builder
from qtf_engines.deployment import Deployment
from qtf_engines.detector import Detector
from qtf_engines.deviation import TAPS, compute_output_deviations, describe, deviation, first_divergence, tapped_model
from qtf_engines.errors import EngineError
from qtf_engines.examples import examples_of
from qtf_engines.preprocess import Preprocessor, reports_overflow
from qtf_engines.quality import Quality, QualityLimits
from qtf_engines.runners import Runner, Session
from qtf_engines.tensorrt_session import TensorRtSession

_INPUT_LIMIT = 1e-3
_TABLE_LIMIT = 1e-3
"""The share of a table's entries that may differ: points on a cell's edge fall either way."""
_MAX_SWAPS = 16


@dataclass(frozen=True)
class Stage:
    name: str
    status: Literal["ok", "failed", "not run"]
    detail: str
    place: str | None = None
    """The layer, node, tensor or file at fault."""


class Divergence(Exception):
    """Ends a stage's check. Its arguments are the place, if known, and what is wrong."""


@dataclass(frozen=True)
class Verdict:
    stages: list[Stage]

    @property
    def failure(self) -> Stage | None:
        return next((stage for stage in self.stages if stage.status == "failed"), None)

    def summary(self) -> dict[str, Any]:
        first = self.failure and asdict(self.failure)
        return {"ok": first is None, "first_failure": first, "stages": [asdict(stage) for stage in self.stages]}

    def __str__(self) -> str:
        width = max(len(stage.name) for stage in self.stages)
        lines = [f"{stage.name:{width}}  {stage.status:7}  {stage.detail}" for stage in self.stages]
        if first := self.failure:
            return "\n".join(
                [*lines, f"FAILED, first in {first.name}" + (f" at {first.place}." if first.place else ".")]
            )
        skipped = ", ".join(stage.name for stage in self.stages if stage.status == "not run")
        return "\n".join([*lines, "Every stage that ran agrees." + (f" Not verified: {skipped}." if skipped else "")])


def run_stage(name: str, check: Callable[[], str]) -> Stage:
    try:
        return Stage(name, "ok", check())
    except Divergence as fault:
        return Stage(name, "failed", fault.args[1], fault.args[0])
    except (ValueError, OSError, EOFError, BadZipFile) as error:  # what a damaged file gives
        return Stage(name, "failed", str(error))


def verify_stages(deployment: Deployment, limits: QualityLimits = QualityLimits()) -> Iterator[Stage]:
    """The files' hashes come last: that a file has changed says less than where its results do."""
    examples_of(deployment)
    yield run_stage("accuracy", lambda: _check_quality(deployment, limits))
    if deployment.spec:
        yield run_stage("pre-processing", lambda: _check_inputs(deployment))
    usable = [backend for backend in reversed(BACKENDS) if why_not(backend, deployment) is None]
    if not usable:
        raise EngineError(f"Nothing here can run the model: {why_not('cpu', deployment)}.")
    for backend in reversed(BACKENDS):
        if backend in usable:
            yield run_stage(BACKENDS[backend], _BackendCheck(deployment, backend))
        else:
            yield Stage(BACKENDS[backend], "not run", f"Because {why_not(backend, deployment)}.")
    yield run_stage("files", lambda: _check_files(deployment))


def output_fault(outputs: Tensors, deployment: Deployment, index: int) -> str | None:
    """What is wrong with a stage's outputs for an example, if anything is."""
    record = deployment.manifest["examples"]
    expected = examples_of(deployment)[index].tensors(deployment.manifest["outputs"])
    sorted_names = set(record["unordered"]).difference(record["row_counts"])
    deviations = compute_output_deviations(outputs, expected, record["row_counts"], sorted_names)
    for name, limit in record["frames"][index]["limits"].items():
        if deviations[name] > limit:
            return f"The output '{name}' {describe(deviations[name], limit)}."
    return None


def _check_quality(deployment: Deployment, limits: QualityLimits) -> str:
    quality = Quality(**deployment.manifest["quality"]).with_limits(limits)
    if violation := quality.find_violation():
        raise Divergence(None, violation)
    return quality.describe_scores()


def _check_files(deployment: Deployment) -> str:
    if changed := deployment.changed_files():
        raise Divergence(changed[0], f"Missing, or changed since the export: {', '.join(changed)}.")
    if (engine := deployment.engine()).exists() and not is_recorded(engine, deployment.manifest["engine"]):
        raise Divergence(
            engine.name, f"{engine.name} is not the one that was built here. Move it away, and build again."
        )
    return f"{len(deployment.manifest['files'])} hashes match."


def _check_inputs(deployment: Deployment) -> str:
    assert deployment.spec
    prepare, previous, examples = Preprocessor(deployment.spec, pad=True), None, examples_of(deployment)
    for index, example in enumerate(examples):
        inputs, previous, _, problems = prepare(example.frame(), previous)
        if overflow := next(filter(reports_overflow, problems), None):
            raise Divergence(None, f"Frame {index} overflows a table. {overflow}")
        stored = example.tensors(deployment.manifest["inputs"])
        for name, array in inputs.items():
            table = array.dtype.kind == "i"
            found = float((array != stored[name]).mean()) if table else deviation(array, stored[name], ordered=True)
            if found > (limit := _TABLE_LIMIT if table else _INPUT_LIMIT):
                raise Divergence(name, f"In frame {index}, the input '{name}' {describe(found, limit)}.")
    return f"The sensor data of {len(examples)} frames gives the stored inputs."


class _BackendCheck:
    def __init__(self, deployment: Deployment, backend: str) -> None:
        self._deployment, self._backend, self._examples = deployment, backend, examples_of(deployment)

    def __call__(self) -> str:
        deployment, on_tensorrt = self._deployment, self._backend == "tensorrt"
        # Watching TensorRT's layers takes another build and changes what it fuses, so there it waits for a fault.
        layer = None if on_tensorrt else self._find_layer()
        session = (
            open_session(deployment, self._backend) if on_tensorrt else self._open_onnx(deployment.onnx(check=False))
        )
        faults = (self._fault(session, index, self._inputs(index)) for index in range(len(self._examples)))
        if fault := next(filter(None, faults), None):
            if swapped := self._find_swap(session):
                raise Divergence(" and ".join(swapped), "The inputs '{}' and '{}' are swapped.".format(*swapped))
            layer = self._find_layer() if on_tensorrt else layer
            raise Divergence(layer and layer[0], f"{layer[1]} {fault}" if layer else fault)
        if layer:
            raise Divergence(*layer)
        compared = "outputs" if on_tensorrt else f"outputs and {len(deployment.manifest['examples']['taps'])} taps"
        return f"{session.backend}: the {compared} of {len(self._examples)} frames agree.{self._check_boxes(session)}"

    def _inputs(self, index: int) -> Tensors:
        return self._examples[index].tensors(self._deployment.manifest["inputs"])

    def _open_onnx(self, model: Path | bytes) -> Session[Any]:
        return open_onnx_session(model, self._backend)

    def _fault(self, run: Runner, index: int, inputs: Tensors) -> str | None:
        return output_fault(run(inputs), self._deployment, index)

    def _find_swap(self, run: Runner) -> tuple[str, str] | None:
        for index in range(len(self._examples)):
            inputs = self._inputs(index)
            if self._fault(run, index, inputs):
                types = {name: (array.shape, array.dtype) for name, array in inputs.items()}
                pairs = [(a, b) for a, b in combinations(inputs, 2) if types[a] == types[b]][:_MAX_SWAPS]
                cures = (
                    p for p in pairs if not self._fault(run, index, inputs | {p[0]: inputs[p[1]], p[1]: inputs[p[0]]})
                )
                return next(cures, None)
        return None

    def _find_layer(self) -> tuple[str | None, str] | None:
        try:
            return first_divergence(self._samples(), self._deployment)
        except EngineError as error:
            return None, f"Its layers could not be compared. {error}"

    def _samples(self) -> Array:
        deployment, inputs = self._deployment, self._inputs(len(self._examples) - 1)
        if self._backend != "tensorrt":
            return self._open_onnx(tapped_model(deployment))(inputs)[TAPS]
        target = deployment.manifest["target"]
        builder = find_builder(target)
        with tempfile.TemporaryDirectory(prefix="qtf-") as scratch:
            model, engine, log = (Path(scratch, name) for name in ("taps.onnx", "taps.engine", "taps.log"))
            model.write_bytes(tapped_model(deployment))
            build_engine(
                builder, model, engine, log, deployment.manifest["onnx"], strongly_typed=target["strongly_typed"]
            )
            return TensorRtSession(engine.read_bytes(), builder)(inputs)[TAPS]

    def _check_boxes(self, session: Session[Any]) -> str:
        """From the sensor data, as on the road, with the state that the backend itself carries."""
        if self._deployment.spec is None:
            return ""
        detector, frames = Detector(session, self._deployment.spec), self._deployment.manifest["examples"]["frames"]
        found = {str(index): detector(example.frame()) for index, example in enumerate(self._examples)}
        expected = {str(index): example.found() for index, example in enumerate(self._examples)}
        agreement = compare(found, expected, detector.spec)
        things = "occupied voxels" if detector.spec.head.kind == "occupancy" else "confident boxes"
        said = f"{agreement.share:.1%} of {agreement.total} {things} have a twin."
        if agreement.lost > sum(frame["lost_boxes"] for frame in frames):
            raise Divergence(things.split()[1], f"The tensors agree, but only {said}")
        return f" {said}"
