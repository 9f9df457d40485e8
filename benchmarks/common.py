"""Data, clocks and noise, measured the same way for every tool."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor, nn

import qtempfusion as qtf
from qtempfusion.data.dataroot import Dataroot
from qtempfusion.models.presets import BASE
from qtf_engines.frame import Frame, Sweep
from qtf_engines.onnx_session import OnnxSession

Rows = Iterator[dict[str, str]]

export_without_limits = partial(qtf.export, min_agreement=0, min_snr=-100)
"""For sections that measure noisy or untrained models, which the default accuracy limits refuse."""

VIT_S = "vit_small_patch16_224.augreg_in21k_ft_in1k"
SWIN_T = "swin_tiny_patch4_window7_224.ms_in1k"
RESNET_50 = "resnet50.a1_in1k"
UNTUNED = ("deit_small_patch16_224.fb_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k")
"""No default of qtf's was chosen on these."""
CALIBRATION, SCORED = slice(0, 64), slice(64, 192)
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def shared_data() -> Path:
    if "QTF_TEST_DATA" not in os.environ:
        raise SystemExit("Set QTF_TEST_DATA to the folder of real data that docs/benchmarks.md describes.")
    return Path(os.environ["QTF_TEST_DATA"])


def photos(normalisation: dict = IMAGENET) -> Tensor:
    """(320, 3, 224, 224)."""
    paths = sorted((shared_data() / "photos").glob("*.jpg"))
    pixels = torch.from_numpy(np.stack([np.asarray(Image.open(path).convert("RGB")) for path in paths])) / 255
    scaled = (pixels - torch.tensor(normalisation["mean"])) / torch.tensor(normalisation["std"])
    return scaled.permute(0, 3, 1, 2).contiguous()


def backbone(name: str) -> tuple[nn.Module, Tensor]:
    """A pretrained model, and the photos as it wants them."""
    model = timm.create_model(name, pretrained=True).eval()
    return model, photos(model.pretrained_cfg)


def ten_sweep_cloud() -> np.ndarray:
    """(271156, 5): x, y, z in the LiDAR's frame, intensity and age."""
    return np.fromfile(shared_data() / "variants/multisweep-float16.bin", "<f2").reshape(-1, 5).astype(np.float32)


def real_frame() -> Frame:
    """The keyframe's cameras and poses, with the ten-sweep cloud cut into its sweeps again."""
    data, cloud = Dataroot(shared_data() / "nuscenes-keyframe"), ten_sweep_cloud()
    frame = data.frame(data.scenes[0].samples[0], BASE.spec)
    pose, ages = frame.sweeps[0].global_from_lidar, np.unique(cloud[:, 4]).tolist()
    return replace(frame, sweeps=[Sweep(cloud[cloud[:, 4] == age], pose, frame.time - age) for age in ages])


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    """The peak."""
    call_seconds: float
    """Of the Python call alone, once its module has been imported."""


_MEASURED = """
import sys, time, qtempfusion, qtempfusion.cli
getattr(qtempfusion, {"eval": "evaluate"}.get(sys.argv[1], sys.argv[1]))
if "tiny" in sys.argv:
    qtempfusion.load
start = time.perf_counter()
try:
    qtempfusion.cli.main()
finally:
    print(time.perf_counter() - start, open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def command_cost(arguments: list) -> Cost:
    command = [sys.executable, "-c", _MEASURED, *map(os.fspath, arguments)]
    done, seconds = timed(lambda: subprocess.run(command, check=True, capture_output=True))
    call_seconds, peak = map(float, done.stdout.split()[-2:])
    return Cost(seconds, peak / 1024, call_seconds)


def kept(path: Path, make: Callable[[Path], object]) -> Path:
    """Data and trained models are made once for each scratch folder."""
    if not path.exists():
        make(path)
    return path


def training_drive(scratch: Path) -> Path:
    """The one that the shipped detector was trained on."""
    return kept(scratch / "sim", lambda path: qtf.simulate(path, scenes=350, frames=12, seed=7919))


def apart[T](work: Callable[..., T], *arguments: object) -> T:
    """In a process of its own, so that the peak is this work's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def _status_megabytes(key: str) -> float:
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


resident_megabytes, peak_megabytes = partial(_status_megabytes, "VmRSS"), partial(_status_megabytes, "VmHWM")


def timed[T](work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def in_turns[T](works: Mapping[T, Callable[[], object]], turns: int, warm_up: int = 0) -> dict[T, float]:
    """The median seconds of each. Taking turns spreads the machine's drift over all."""
    found = [{key: timed(work)[1] for key, work in works.items()} for _ in range(warm_up + turns)][warm_up:]
    return {key: median(turn[key] for turn in found) for key in works}


@torch.no_grad()
def torch_logits(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model(batch) for batch in images.split(8)])


def onnx_logits(path: Path, images: Tensor, name: str = "x") -> Tensor:
    runner = OnnxSession(path)
    return torch.cat([torch.from_numpy(*runner({name: image.numpy()}).values()) for image in images.split(1)])


def snr(reference: Tensor, other: Tensor) -> float:
    return float(10 * (reference.square().sum() / (reference - other).square().sum()).log10())
