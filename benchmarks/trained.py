"""NVIDIA's trained CenterPoint-voxel on real nuScenes frames: scene-1094 calibrates, and scene-0103 is scored."""

import os
from pathlib import Path

import qtempfusion as qtf
from benchmarks.common import Rows, kept, shared_data
from qtempfusion.workflow.task import StageScore
from qtf_engines.deployment import Deployment

_DATAROOT = "nuscenes-two-scenes"


def import_centerpoint(scratch: Path) -> Path:
    files = sorted((shared_data() / "trained/centerpoint-voxel").glob("*.onnx"))
    return kept(scratch / "centerpoint-voxel.safetensors", lambda path: qtf.import_checkpoint(files, path))


def quantize_centerpoint(scratch: Path) -> Path | None:
    """Return a run directory after calibrate, qat and export with their defaults, or None without the data."""
    if "QTF_TEST_DATA" not in os.environ:
        return None
    run = scratch / "centerpoint-run"
    kept(
        run / "calibrated.safetensors",
        lambda _: qtf.calibrate(import_centerpoint(scratch), shared_data() / _DATAROOT, run=run),
    )
    kept(run / "qat.safetensors", lambda _: qtf.qat(run, bits=8))
    kept(run / "deploy", lambda _: qtf.export(run, trt=True))
    return run


def _format_row(stage: str, score: StageScore, int8_share: float | None = None) -> dict[str, str]:
    return {
        "Stage": stage,
        "Agreement": f"{score.agreement:.4f}",
        "mAP": f"{score.mean_ap:.4f}",
        "NDS": f"{score.metric:.4f}",
        "SNR dB": "" if score.snr is None else f"{score.snr:.1f}",
        "int8 share": "" if int8_share is None else f"{int8_share:.1%}",
    }


def measure_stages(scratch: Path) -> Rows:
    shared_data()
    manifest = Deployment(quantize_centerpoint(scratch) / "deploy").manifest
    for stage, fields in manifest["scores"].items():
        share = manifest["engine"]["plan"]["int8_share"] if stage == "ONNX Runtime" else None
        label = f"{stage} (not kept)" if stage == "QAT" and not manifest["fine_tuned"] else stage
        yield _format_row(label, StageScore(**fields), share)


def measure_quick_calibration(scratch: Path) -> Rows:
    report = qtf.calibrate(import_centerpoint(scratch), shared_data() / _DATAROOT, search=False).report
    yield _format_row("max-min", report.scores["max-min"])
    yield _format_row(f"`--no-search` ({report.findings.method})", report.scores["calibrated"], report.int8_share)
