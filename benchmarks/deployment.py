"""Full-size models from checkpoint to engine, for every target; and the runtime over a long drive."""

import subprocess
import sys
from pathlib import Path

import onnx_ir as ir
import torch

import qtempfusion as qtf
from benchmarks.common import (
    Rows,
    command_cost,
    export_without_limits,
    kept,
    real_frame,
    resident_megabytes,
    shared_data,
)
from qtempfusion.data.dataroot import Dataroot
from qtempfusion.deploying.graphs import require_clean
from qtempfusion.importing.architectures import BEVFUSION
from qtempfusion.models.detector import FusionDetector
from qtempfusion.models.presets import BASE
from qtempfusion.workflow.task import to_tensors
from qtf_calibration.model import QuantizedModel
from qtf_calibration.signature import Call
from qtf_engines.deployment import Deployment
from qtf_engines.frame import Poses
from qtf_engines.layout import padded_shapes
from qtf_engines.preprocess import Preprocessor
from qtf_export.targets import TARGETS

_IMPORTED = "bevfusion", "centerpoint-pillar"


def _keyframe() -> Path:
    return shared_data() / "nuscenes-keyframe"


def stand_in(scratch: Path, model: str) -> Path:
    def make(path: Path) -> None:
        maker = shared_data() / "mmdet3d/make_checkpoint.py"
        subprocess.run([sys.executable, maker, model, scratch / "in.pth"], check=True, capture_output=True)
        qtf.import_checkpoint(scratch / "in.pth", path)

    return kept(scratch / f"{model}.safetensors", make)


def untrained_base(scratch: Path) -> Path:
    return kept(scratch / "base.safetensors", lambda path: qtf.train(_keyframe(), path, preset="base", steps=0))


def imported(scratch: Path) -> Rows:
    """Each command from the start of its process."""
    for model in _IMPORTED:
        commands = {
            "calibrate": ["--model", stand_in(scratch, model), "--data", _keyframe()],
            "qat --steps 5": [],
            "export --trt": ["--min-agreement=0", "--min-snr=-100"],  # the stand-ins are untrained
            "verify": [],
        }
        row = {"Model": model}
        for name, arguments in commands.items():
            seconds, megabytes, _ = command_cost([*name.split(), *arguments, "--run", scratch / model])
            row[name] = f"{seconds:.0f} s, {megabytes / 1024:.1f} GB"
        plan = Deployment(scratch / model / "deploy").manifest["engine"]["plan"]
        yield row | {
            "int8 in the plan": f"{plan['int8_share']:.1%}",
            "Quantized but float": ", ".join(plan["demoted_layers"]),
        }


def targets(scratch: Path) -> Rows:
    """Targets that differ only in the lint and the manifest get the same graph, which is built once."""
    models = {"tiny": "tiny", "base": untrained_base(scratch), "BEVFusion": stand_in(scratch, "bevfusion")}
    for name, model in models.items():
        quantized, built = qtf.calibrate(model, _keyframe(), search=False), {}
        row = {"Model": name}
        for target in TARGETS.values():
            kind = target.opset, target.strongly_typed, "LayerNormalization" in target.operators
            if kind not in built:
                built[kind] = export_without_limits(
                    quantized, scratch / target.name, trt=True, target=target.name, baselines=False
                )
            require_clean(ir.load(built[kind].onnx), target, quantized.model)
            manifest = built[kind].manifest
            plan, blocks = (manifest["engine"] or manifest["host_check"])["plan"], manifest["onnx"]["attention_blocks"]
            row[target.name] = f"{plan['int8_share']:.1%}, {plan['fused_attention']}/{blocks}"
        yield row


def arithmetic(scratch: Path) -> Rows:
    """Of the convolutions and linear layers, for the ten-sweep frame."""
    for name, config in {"base": BASE, "BEVFusion": BEVFUSION}.items():
        row = {"Model": name}
        for label, pad in {"As exported": True, "Without padding rows": False}.items():
            total, empty = _multiply_adds(FusionDetector(config).eval(), pad)
            row[label] = f"{total / 1e9:.1f} G"
        yield row | {"Without empty taps too": f"{(total - empty) / 1e9:.1f} G"}


@torch.no_grad()
def _multiply_adds(model: FusionDetector, pad: bool) -> tuple[int, int]:
    """All, and those of sparse taps that meet no site."""
    spec = model.config.spec
    inputs = to_tensors(Preprocessor(spec, pad=pad)(real_frame(), None).inputs)
    inputs |= {"state": torch.zeros(padded_shapes(spec)["state"])} if spec.state else {}
    captured = QuantizedModel(model, Call((), inputs))
    empty = []
    for layer in captured.layers:
        if layer.operation.taps:
            layer.register_forward_pre_hook(
                lambda own, given: empty.append((given[2] == 0).sum() * own.weight[..., 0].numel())
            )
    with captured.in_float():
        captured.run(inputs)
    return sum(layer.multiply_adds for layer in captured.layers), int(sum(empty))


def endurance(scratch: Path) -> Rows:
    """The resident memory of this process, as `tiny` runs on ONNX Runtime."""
    path = qtf.simulate(scratch / "long", scenes=1, frames=10, seed=105)
    folder = qtf.export(qtf.calibrate("tiny", path, search=False), scratch / "endurance", baselines=False).folder
    detector, drive, row = qtf.Detector.load(folder, "cpu"), Dataroot(path), {}
    frames = [drive.frame(sample, detector.spec) for sample in drive.scenes[0].samples]
    for index in range(1, 2001):
        frame = frames[index % len(frames)]
        *poses, images = (
            {name: getattr(camera, field) for name, camera in frame.cameras.items()}
            for field in ("global_from_camera", "intrinsics", "image")
        )
        poses = Poses(frame.global_from_ego, frame.sweeps[0].global_from_lidar, *poses)
        detector.detect(images, frame.sweeps[0].points, poses, index / 20)
        if index in (100, 500, 1000, 2000):
            row[f"After {index} frames"] = f"{resident_megabytes():.1f} MB"
    yield row
