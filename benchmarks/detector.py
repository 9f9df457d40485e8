"""The shipped detector on simulated scenes. Training, tuning and scoring each have their own seed."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

import qtempfusion as qtf
from benchmarks.common import Rows, kept, shared_data
from qtempfusion.data.dataroot import Dataroot, samples_of
from qtempfusion.metrics.bootstrap import difference_interval
from qtempfusion.metrics.tally import BoxTally
from qtempfusion.models.checkpoint import BUILT_IN, Checkpoint
from qtempfusion.workflow.task import FLOAT, NoiseMeter, TorchRunner
from qtf_calibration.objective import Objective
from qtf_engines.agreement import compare
from qtf_engines.decoding import decode
from qtf_engines.detector import Detector
from qtf_engines.frame import Frame
from qtf_engines.onnx_session import OnnxSession
from qtf_engines.runners import Runner


def tuning_drive(scratch: Path) -> Path:
    return kept(scratch / "tuning", lambda path: qtf.simulate(path, scenes=24, frames=10, seed=101))


def scored_drive(scratch: Path) -> Dataroot:
    return Dataroot(kept(scratch / "scored", lambda path: qtf.simulate(path, scenes=20, frames=16, seed=102)))


def world(scratch: Path) -> Rows:
    real = Dataroot(shared_data() / "nuscenes-minival")
    for name, data in {"nuScenes mini_val": real, "Simulated": scored_drive(scratch)}.items():
        labels = {sample: data.annotations(sample) for sample in samples_of(data.scenes)}
        points = np.concatenate([item.lidar_points for item in labels.values()])
        offsets = np.vstack([item.boxes.centre - data.global_from_ego(key)[:3, 3] for key, item in labels.items()])
        yield {
            "Data": name,
            "Boxes a frame": f"{len(points) / len(labels):.0f}",
            "Range quartiles, m": _quartiles(np.linalg.norm(offsets[:, :2], axis=1)),
            "Points a box, quartiles": _quartiles(points),
            "Boxes with no point": f"{(points == 0).mean():.0%}",
        }


def _quartiles(values: np.ndarray) -> str:
    return ", ".join(f"{value:.0f}" for value in np.percentile(values, [25, 50, 75]))


def _no_cameras(frame: Frame) -> Frame:
    black = {name: replace(camera, image=np.zeros_like(camera.image)) for name, camera in frame.cameras.items()}
    return replace(frame, cameras=black)


_FROZEN = "float, lift table frozen"
_BLINDFOLDS: dict[str, Callable[[Frame], Frame]] = {
    "float, cameras black": _no_cameras,
    "float, no LiDAR": lambda frame: replace(frame, sweeps=[]),
    "float, state reset each frame": lambda frame: replace(frame, scene=str(frame.time)),
    _FROZEN: replace,
}


def _compare(data: Dataroot, runners: dict[str, Runner], objective: Objective) -> tuple[list[dict], dict]:
    """A row per runner, and its boxes. Noise is given over all outputs, and weighted by the float confidence."""
    model = Checkpoint.load(BUILT_IN).model
    spec, plain, weighted = model.config.spec, NoiseMeter(Objective()), NoiseMeter(objective)
    runners = {FLOAT: TorchRunner(model)} | runners
    detectors = {name: Detector(run, spec, freeze_lift=name == _FROZEN) for name, run in runners.items()}
    boxes, tallies = {name: {} for name in detectors}, {name: BoxTally(data) for name in detectors}
    for sample in samples_of(data.scenes):
        frame = data.frame(sample, spec)
        outputs = {name: item.step(_BLINDFOLDS.get(name, replace)(frame))[1] for name, item in detectors.items()}
        for meter in (plain, weighted):
            meter.add({name: maps for name, maps in outputs.items() if name not in _BLINDFOLDS})
        for name, maps in outputs.items():
            boxes[name][sample] = decode(maps, spec, frame)
            tallies[name].add(sample, boxes[name][sample])
    rows = []
    for name, own in tallies.items():
        loss = tallies[FLOAT].scores().nd_score - own.scores().nd_score
        low, high = difference_interval(tallies[FLOAT], own, [scene.samples for scene in data.scenes])
        rows.append(
            {
                "Model": name,
                "mAP": f"{own.scores().mean_ap:.4f}",
                "NDS": f"{own.scores().nd_score:.4f}",
                "NDS loss (95% interval)": "" if name == FLOAT else f"{loss:+.4f} ({low:+.4f} to {high:+.4f})",
                "SNR dB": f"{plain.snr(name):.1f}" if plain.snr(name) else "",
                "Weighted SNR dB": f"{weighted.snr(name):.1f}" if weighted.snr(name) else "",
            }
        )
    return rows, boxes


def accuracy(scratch: Path) -> Rows:
    from benchmarks import peers  # no other section here needs them installed

    tuning, scored = tuning_drive(scratch), scored_drive(scratch)
    calibrated = qtf.calibrate("tiny", tuning)
    tuned, task = qtf.qat(calibrated), calibrated.task
    runners: dict[str, Runner] = dict.fromkeys(_BLINDFOLDS, TorchRunner(task.model))
    for label, config in peers.MODELOPT.items():
        simulated = peers.with_modelopt(task.model, config, lambda m: [m(**b.call.kwargs) for b in task.calibration])
        runners[label] = TorchRunner(simulated)
    runners["qtf, simulated"] = TorchRunner(tuned.model)
    for precision in ("fp32", "fp16"):
        runners[f"qtf, ONNX with {precision}"] = OnnxSession(
            qtf.export(tuned, scratch / precision, precision=precision, baselines=False).onnx
        )
    rows, boxes = _compare(scored, runners, task.objective)
    for row in rows:
        agreement = compare(boxes["qtf, simulated"], boxes[row["Model"]], task.spec) if "ONNX" in row["Model"] else None
        yield row | {"Boxes as simulated": f"{agreement.share:.1%} of {agreement.total}" if agreement else ""}


def ablation(scratch: Path) -> Rows:
    """Every layer is quantized. The QAT row is the model that `qat` returns."""
    tuning, scored = tuning_drive(scratch), scored_drive(scratch)
    stages = {
        "max-min": {"search": False, "outliers": False},
        "+ grid search": {"outliers": False, "rounding": False},
        "+ outliers": {"rounding": False},
        "+ compensated rounding": {},
    }
    runners: dict[str, Runner] = {}
    for bits in (8, 6, 4):
        for label, options in stages.items():
            quantized = qtf.calibrate("tiny", tuning, bits=bits, float_budget=0, **options)
            runners[f"{bits} bits, {label}"] = TorchRunner(quantized.model)
        runners[f"{bits} bits, + QAT"] = TorchRunner(qtf.qat(quantized).model)
    yield from _compare(scored, runners, quantized.task.objective)[0]
