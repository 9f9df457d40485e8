"""`qtf report`."""

import base64
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from qtempfusion.deploying.checks import verify
from qtempfusion.errors import QtfError, as_qtf_errors
from qtempfusion.outputs import OutputKind, require_replaceable
from qtempfusion.progress import stage
from qtempfusion.reporting import charts
from qtempfusion.reporting.evidence import Comparison, channel_peaks, compare_stages
from qtempfusion.reporting.frames import frame_figure
from qtempfusion.workflow import run as runs
from qtempfusion.workflow.budget import harm_shares
from qtempfusion.workflow.detector_task import DetectorTask
from qtempfusion.workflow.quantized import ONNX, Quantized
from qtempfusion.workflow.sources import fingerprint
from qtempfusion.workflow.stored_samples import OfflineTask
from qtempfusion.workflow.task import StageScore, create_quality
from qtf_engines.build import describe_build
from qtf_engines.deployment import MANIFEST_FILE, Deployment
from qtf_engines.files import staged
from qtf_engines.verify import Verdict

_TEMPLATE = Path(__file__).with_name("page.html")


@as_qtf_errors()
def report(
    quantized: Quantized | Path | str,
    output: Path | str | None = None,
    *,
    verdict: Verdict | None = None,
    device: str | None = None,
) -> Path:
    """Write one self-contained HTML page on a model or a run folder, by default `report.html` in the run folder.

    The run's export, if it has one, is verified first, unless that `verdict` is given.
    """
    source = quantized if isinstance(quantized, Quantized) else runs.load(quantized, device=device)
    if output is None and source.run is None:
        raise QtfError("Name the file to write the report to.")
    path = Path(output) if output is not None else Path(source.run or "", "report.html")
    require_replaceable(path, OutputKind.REPORT_PAGE)
    exported = source.run is not None and (source.run / "deploy" / MANIFEST_FILE).is_file()
    manifest = Deployment(source.run / "deploy").manifest if source.run and exported else None
    current = manifest is not None and manifest.get("state_hash") == fingerprint(source.model.state())
    scores = dict(source.report.scores)
    if source.run and manifest and current:
        verdict = verdict or (verify(source.run, source=source) if manifest["examples"] else None)
        scores |= {ONNX: StageScore(**manifest["scores"][ONNX])} if ONNX in manifest["scores"] else {}
    final = ONNX if ONNX in scores else source.report.final_stage
    quality = create_quality(final, scores[final], held_out=True) if final in scores else None
    task = source.task if isinstance(source.task, DetectorTask) else None
    comparison = compare_stages(source, task) if task and not isinstance(task, OfflineTask) else None
    with stage("Drawing"), matplotlib.rc_context(charts.STYLE):
        page = Environment(autoescape=True, undefined=StrictUndefined).from_string(_TEMPLATE.read_text("utf-8"))
        text = page.render(
            name=source.run.absolute().name if source.run else "a model",
            report=source.report,
            scores=scores,
            final=final,
            quality=quality,
            manifest=manifest if current else None,
            stale=exported and not current,
            build=describe_build(manifest) if manifest and current else [],
            verdict=verdict,
            comparison=comparison,
            charts=_charts(source, task),
            frames=list(_frames(task, comparison)) if task and comparison else [],
        )
    with staged(path) as draft:
        draft.write_text(text, "utf-8", "replace")
    return path


def _embedded(figure: Figure, kind: str = "png") -> str:
    options = {"quality": 85, "subsampling": 0} if kind == "jpeg" else None  # subsampling greys thin, adjacent lines
    figure.savefig(buffer := io.BytesIO(), format=kind, pil_kwargs=options)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _charts(source: Quantized, task: DetectorTask | None) -> dict[str, str]:
    findings, training, peaks = source.report.findings, source.report.training, channel_peaks(source)
    harm = findings.harm or {unit.name: share for unit, share in harm_shares(source.model, source.task).items()}
    losses: dict[str, Any] = {"QAT": ("step", training.losses)} if training else {}
    if task and task.checkpoint.provenance.losses:
        losses = {"The float model's training": ("equal spans of steps", task.checkpoint.provenance.losses)} | losses
    figures = {
        "sensitivity": harm and charts.sensitivity(harm, source.report.float_layers),
        "outliers": peaks and charts.outliers(peaks),
        "grid": findings.grid and charts.grid_surface(findings.grid, findings.clips),
        "curves": losses and charts.curves(losses),
    }
    return {name: _embedded(figure) for name, figure in figures.items() if isinstance(figure, Figure)}


def _frames(task: DetectorTask, comparison: Comparison) -> Iterator[dict[str, Any]]:
    for sample, found, agreement in comparison.frames:
        scene = next(scene for scene in task.data.scenes if sample in scene.samples)
        title = f"{scene.name}, frame {scene.samples.index(sample)}"
        figure = frame_figure(task.data, sample, task.data.frame(sample, task.spec), found, task.spec, title)
        yield {"title": title, "agreement": agreement, "image": _embedded(figure, "jpeg")}
