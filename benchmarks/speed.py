"""Calibration's time and memory, and the cost of a QAT step."""

import copy
from pathlib import Path

import numpy as np
import torch

import qtempfusion as qtf
from benchmarks import peers
from benchmarks.common import (
    CALIBRATION,
    RESNET_50,
    SWIN_T,
    UNTUNED,
    VIT_S,
    Rows,
    backbone,
    command_cost,
    in_turns,
)
from qtf_calibration.descent import Descent
from qtf_calibration.objective import Batch, Objective, judge
from qtf_calibration.signature import Call
from qtf_calibration.training import Trainer

_ROUNDS = 10


def quick_calibration(scratch: Path) -> Rows:
    """64 photos, one at a time. The median of three turns each."""
    for name in (VIT_S, SWIN_T, RESNET_50, UNTUNED[-1]):
        ours, theirs = _calibration_seconds(name, scratch)
        yield {
            "Model": name.split(".")[0],
            "NNCF": f"{theirs:.1f} s",
            "qtf --no-search": f"{ours:.1f} s",
            "Ratio": f"{ours / theirs:.2f}",
        }


def _calibration_seconds(name: str, scratch: Path) -> list[float]:
    model, images = backbone(name)
    data, source = images[CALIBRATION], peers.float_onnx(model, images[:1], scratch / "float.onnx")
    tools = (
        lambda: qtf.calibrate(model, data, search=False),
        lambda: peers.with_nncf(source, data, scratch / "peer.onnx", transformer=name != RESNET_50),
    )
    return list(in_turns(dict(enumerate(tools)), 3).values())


def memory(scratch: Path) -> Rows:
    """The whole command, from the start of the process."""
    path = scratch / "photos.npz"
    for samples in (32, 320):
        np.savez(path, x=backbone(VIT_S)[1][:samples].numpy())
        for flags in (["--no-search"], []):
            command = ["calibrate", "--model", f"timm:{VIT_S}", "--data", path]
            command += ["--frames", str(samples), "--run", scratch / "run", *flags]
            seconds, peak, _ = command_cost(command)
            yield {
                "ViT-S": " ".join(["qtf calibrate", *flags]),
                "Samples": str(samples),
                "Peak MB": f"{peak:.0f}",
                "Seconds": f"{seconds:.0f}",
            }


def qat_step(scratch: Path) -> Rows:
    """Forward, backward and AdamW on a batch of 4, with the teacher's outputs given. The tools take turns."""
    for name in (VIT_S, RESNET_50):
        seconds = _step_seconds(name)
        yield {"Model": name.split(".")[0]} | {
            tool: f"{1000 * value:.0f} ms ({value / seconds['float']:.2f}x)" for tool, value in seconds.items()
        }


def _step_seconds(name: str) -> dict[str, float]:
    model, images = backbone(name)
    x, ours = images[:4], qtf.calibrate(model, images[:16].split(4), search=False).model
    batch = judge(ours, Batch(Call((x,), {})))

    def plain_step(module: torch.nn.Module):
        descent = Descent([(list(module.parameters()), 1e-6, 0.0)], _ROUNDS)
        return lambda: descent.minimize([(module(x) - batch.reference["output"]).square().mean()])

    simulated = peers.with_modelopt(model, peers.MODELOPT["modelopt"], lambda module: module(images[:16]))
    with Trainer(ours, Objective(), _ROUNDS, 1e-6) as trainer:
        steps = {
            "float": plain_step(copy.deepcopy(model)),
            "modelopt": plain_step(simulated),
            "qtf": lambda: trainer.step(iter([batch])),
        }
        return in_turns(steps, _ROUNDS, warm_up=2)
