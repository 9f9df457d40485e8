"""`qtf verify` and `qtf bench`: the runtime's own, and the stages that only the host can run."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from qtempfusion.deploying.examples import SIMULATED, simulate
from qtempfusion.deploying.graphs import peaks
from qtempfusion.errors import QtfError, as_qtf_errors
from qtempfusion.progress import stage
from qtempfusion.workflow import run as runs
from qtempfusion.workflow.budget import harm_shares
from qtempfusion.workflow.quantized import Quantized
from qtempfusion.workflow.sources import fingerprint
from qtempfusion.workflow.task import NoiseMeter
from qtf_engines import bench as timing
from qtf_engines.arrays import Tensors
from qtf_engines.deployment import MANIFEST_FILE, Deployment
from qtf_engines.examples import examples_of
from qtf_engines.quality import QualityLimits
from qtf_engines.verify import Divergence, Stage, Verdict, output_fault, run_stage, verify_stages
from qtf_export.graphs import next_layer
from qtf_export.half import first_overflow
from qtf_export.lint import lint
from qtf_export.targets import TARGETS

_SIMULATION = "simulated int8"
_LOST_DB = 3.0


def _open(folder: Path | str) -> tuple[Deployment, Path | None]:
    """From a run folder or a deploy folder: the deployment, and the run if it is known."""
    folder = Path(folder)
    if (folder / MANIFEST_FILE).exists():
        return Deployment(folder), None
    if not (folder / "deploy" / MANIFEST_FILE).exists():
        raise QtfError(f"{folder} holds no export. Run `qtf export` first, or name a run or deploy folder with --run.")
    return Deployment(folder / "deploy"), folder if (folder / runs.CALIBRATED_FILE).exists() else None


@as_qtf_errors()
def verify(
    folder: Path | str,
    *,
    min_agreement: float | None = None,
    min_snr: float | None = None,
    source: Quantized | None = None,
) -> Verdict:
    """Run a run or deploy folder's stored frames through every stage that works here, and compare.

    The quantized model fails if its agreement or its SNR in decibels is under `min_agreement` or `min_snr`, by default
    the export's limits, or if it is clearly further from the float model than at export.
    `source` is the run's model, if that is loaded already.
    """
    deployment, run = _open(folder)
    with stage("Verifying"):
        host_stages = _HostChecks(deployment).stages(source or run)
        return Verdict([*host_stages, *verify_stages(deployment, QualityLimits(min_agreement, min_snr))])


@as_qtf_errors()
def bench(folder: Path | str, *, backend: str | None = None, frames: int | None = None) -> timing.Timings:
    """Time a run or deploy folder's graphs on `tensorrt`, `cuda` or `cpu`; by default the first that works here."""
    return timing.bench(_open(folder)[0], backend, frames)


class _HostChecks:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._examples, self._layers = examples_of(deployment), deployment.manifest["onnx"]["multiply_adds"]

    def stages(self, run: Quantized | Path | None) -> Iterator[Stage]:
        try:
            if run is None:
                raise QtfError("It needs the run folder, not only its deploy folder.")
            source = runs.on_cpu(run)
        except QtfError as error:
            yield Stage(_SIMULATION, "not run", str(error))
        else:
            yield run_stage(_SIMULATION, lambda: self._check_simulation(source))
        yield run_stage("lint", self._lint)
        yield run_stage("fp16 range", self._check_range)

    def _inputs(self) -> Iterator[Tensors]:
        return (example.tensors(self._deployment.manifest["inputs"]) for example in self._examples)

    @cached_property
    def _graph(self) -> ir.Model:
        path = self._deployment.onnx(check=False)
        try:
            return ir.from_proto(onnx.shape_inference.infer_shapes(path.read_bytes()))
        except (DecodeError, ValueError) as error:
            raise QtfError(f"{path} is cut short, or is not ONNX. Export or copy it again.") from error

    def _check_simulation(self, source: Quantized) -> str:
        manifest, faults = self._deployment.manifest, []
        meter = NoiseMeter(source.task.objective)
        for index, inputs in enumerate(self._inputs()):
            meter.add(outputs := simulate(source, inputs))
            faults.append(output_fault(outputs[SIMULATED], self._deployment, index))
        snr, needed = meter.snr(SIMULATED) or 0.0, manifest["examples"]["snr"] - _LOST_DB
        if snr < needed:
            unit, share = next(iter(harm_shares(source.model, source.task).items()))
            fault = f"It is {snr:.1f} dB from the float model, and needs {needed:.1f}."
            raise Divergence(
                unit.name, f"{fault} {share:.0%} of the noise is from {unit.name}: try --keep-float on it."
            )
        if fingerprint(source.model.state()) != manifest["state_hash"]:
            raise Divergence(None, "The run has changed since it was exported. Run `qtf export` again.")
        if any(faults):
            raise Divergence(None, next(filter(None, faults)))
        return f"{snr:.1f} dB from the float model, on the examples."

    def _lint(self) -> str:
        target = TARGETS[self._deployment.manifest["target"]["name"]]
        if findings := lint(self._graph, target, self._layers):
            raise Divergence(findings[0].layer or findings[0].node, str(findings[0]))
        return f"The graph keeps every rule of {target.name}."

    def _check_range(self) -> str:
        """ONNX Runtime does most fp16 arithmetic in fp32 on a CPU, so running the graph may not show an overflow."""
        entry = self._deployment.manifest["onnx"]
        exceptions = entry["fp32_outputs"] + entry["fp32_layers"] if entry["fp16"] else None
        if found := first_overflow(self._graph, peaks(self._graph, self._inputs()), exceptions):
            node, peak = found
            layer = next_layer(node, self._layers)
            place = f"{node.name}, before {layer}" if layer not in (None, node.name) else str(node.name)
            raise Divergence(place, f"The {node.op_type} node {place} overflows fp16: it reaches {peak:.3g}.")
        return "No fp16 tensor overflows."
