"""TensorRT engines on this machine's GPU: each is built, verified, timed and scored on held-out frames."""

from collections.abc import Iterator
from pathlib import Path

import qtempfusion as qtf
from benchmarks.common import Rows, kept
from benchmarks.trained import quantize_centerpoint
from qtempfusion.workflow.quantized import Quantized
from qtempfusion.workflow.task import FLOAT
from qtf_engines.backends import open_session
from qtf_engines.deployment import Deployment
from qtf_engines.gpu import get_gpu


def _quantize_models(scratch: Path) -> Iterator[tuple[str, Quantized]]:
    run = kept(scratch / "tiny-run", lambda path: qtf.export(qtf.calibrate(run=path), trt=True))
    yield "`tiny`, simulated data", qtf.load(run)
    if run := quantize_centerpoint(scratch):
        yield "CenterPoint-voxel", qtf.load(run)


def measure_engines(scratch: Path) -> Rows:
    if get_gpu() is None:
        return
    for name, quantized in _quantize_models(scratch):
        yield from measure_run(name, quantized)


def measure_run(name: str, quantized: Quantized) -> Rows:
    """`quantized` has been exported into its run directory."""
    verdict = qtf.verify(quantized.run, source=quantized)
    if verdict.failure or not any(stage.name == "TensorRT" and stage.status == "ok" for stage in verdict.stages):
        raise SystemExit(f"The engine of {name} did not verify:\n{verdict}")
    timings = qtf.bench(quantized.run, backend="tensorrt")
    deployment = Deployment(quantized.run / "deploy")
    sessions = {graph: open_session(deployment, "tensorrt", graph) for graph in timings.graphs}
    scores = quantized.task.evaluate(quantized.model, sessions, "test")
    for stage in (FLOAT, *reversed(sessions)):
        score, parts = scores[stage], timings.graphs.get(stage, {}).get("milliseconds", {})
        yield {
            "Model": name,
            "Backend": "PyTorch" if stage == FLOAT else f"{stage}, {timings.backend} on {timings.device}",
            "Agreement": f"{score.agreement:.4f}",
            "mAP": f"{score.mean_ap:.4f}",
            "NDS": f"{score.metric:.4f}",
            **{
                f"{part}, ms": f"{parts[part]['median']:.2f}" if parts else ""
                for part in ("network", "copy in", "copy out", "pre-processing", "decoding", "total")
            },
        }
