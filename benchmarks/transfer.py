"""What SQS pre-training gives its downstream tasks on simulated scenes with few labels, and what it costs."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch

import qtempfusion as qtf
from benchmarks.common import (
    Rows,
    apart,
    export_without_limits,
    in_turns,
    kept,
    peak_megabytes,
    resident_megabytes,
    training_drive,
)
from qtempfusion.data.dataroot import Dataroot
from qtempfusion.models.checkpoint import Checkpoint
from qtempfusion.models.presets import preset, sqs_config
from qtempfusion.sqs.model import SqsModel
from qtempfusion.workflow.task import to_tensors
from qtf_engines.preprocess import Preprocessor

_LABELLED_SCENES = 28
_TASKS = {
    "occupancy": {"preset": "tiny+occupancy", "steps": 1200, "batch_size": 1},
    "sparse": {"preset": "tiny+sparse", "steps": 1500, "batch_size": 1, "lr": 2e-3},
    "fusion": {"preset": "tiny", "steps": 600},
}
_SCRATCH, _MODES = "scratch", ("encoder", "shared", "full")


@cache
def _scored_drive(scratch: Path) -> Path:
    return kept(scratch / "transfer", lambda path: qtf.simulate(path, scenes=16, frames=6, seed=103))


def _trained(scratch: Path, task: str, mode: str, seed: int = 0) -> Path:
    data, options = training_drive(scratch), _TASKS[task].copy()
    if mode != _SCRATCH:
        sqs = kept(scratch / "sqs.safetensors", lambda path: qtf.pretrain(data, path, steps=2000))
        options |= {"sqs": sqs, "sqs_mode": mode}
    scenes = [scene.name for scene in Dataroot(data).split("train")[:_LABELLED_SCENES]]
    name = f"{task}-{mode}-{seed}.safetensors"
    return kept(scratch / name, lambda path: qtf.train(data, path, split=scenes, seed=seed, **options))


def _scores(scratch: Path, task: str, runs: list[tuple[str, int]]) -> Rows:
    names = {"iou": "IoU", "miou": "mIoU"} if task == "occupancy" else {"mean_ap": "mAP", "nd_score": "NDS"}
    for mode, seed in runs:
        against = None if mode == _SCRATCH else _trained(scratch, task, _SCRATCH, seed)
        result = qtf.evaluate(_scored_drive(scratch), model=_trained(scratch, task, mode, seed), against=against)
        gain, summary = result.against, result.summary()
        yield {
            "Start": mode,
            "Seed": str(seed),
            **{label: f"{100 * summary[key]:.1f}" for key, label in names.items()},
            "Gain (95% interval)": "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * x for x in (gain[1], *gain[2])))
            if gain
            else "",
        }


def occupancy(scratch: Path) -> Rows:
    return _scores(scratch, "occupancy", [(mode, 0) for mode in (_SCRATCH, *_MODES)] + [(_SCRATCH, 1), ("encoder", 1)])


def detection(scratch: Path) -> Rows:
    for task in ("fusion", "sparse"):
        yield from ({"Detector": task} | row for row in _scores(scratch, task, [(_SCRATCH, 0), ("encoder", 0)]))


def int8(scratch: Path) -> Rows:
    """The scores are those that `export` reports, from the drive's eight test scenes."""
    for task, mode in (*(("occupancy", mode) for mode in _MODES), ("sparse", "encoder")):
        quantized = qtf.calibrate(_trained(scratch, task, mode), _scored_drive(scratch), frames=16)
        exported = export_without_limits(quantized, scratch / f"{task}-{mode}", trt=True, baselines=False)
        reference, onnx = (exported.report.scores[stage] for stage in ("float", "ONNX Runtime"))
        loss = (100 * value for value in (reference.metric - onnx.metric, *onnx.loss_interval))
        yield {
            "Model": f"{task}, {mode}",
            "Float": f"{100 * reference.metric:.2f} {reference.metric_name}",
            "int8 loss (95% interval)": "{:+.2f} ({:+.2f} to {:+.2f})".format(*loss),
            "SNR dB": f"{onnx.snr:.1f}",
            "int8 in the plan": f"{exported.manifest['engine']['plan']['int8_share']:.1%}",
        }


def cost(scratch: Path) -> Rows:
    data = _scored_drive(scratch)
    variants = {f"`tiny` occupancy, {mode}": _trained(scratch, "occupancy", mode) for mode in (_SCRATCH, *_MODES)}
    counts = {f"`base` SQS, {count:,} Gaussians": count for count in (7500, 25_600, 51_200)}
    for sources, turns in ((variants, 40), (counts, 5)):
        seconds = in_turns({name: _inference(source, data) for name, source in sources.items()}, turns)
        for name, source in sources.items():
            yield {"Model": name, "ms": f"{1000 * seconds[name]:.0f}", "MB": f"{apart(_memory, source, data):.0f}"}


def _inference(source: Path | int, drive: Path) -> Callable[[], object]:
    """One frame through the network."""
    data, spec = Dataroot(drive), preset("base+occupancy").spec if isinstance(source, int) else None
    model = SqsModel(sqs_config(preset("base"), source)).eval() if spec else Checkpoint.load(source).model
    frame = data.frame(data.scenes[0].samples[0], spec := spec or model.config.spec)
    return partial(torch.no_grad()(model.forward), **to_tensors(Preprocessor(spec, pad=False)(frame, None).inputs))


def _memory(source: Path | int, drive: Path) -> float:
    """The peak's rise from before the model was made."""
    before = resident_megabytes()
    _inference(source, drive)()
    return peak_megabytes() - before
