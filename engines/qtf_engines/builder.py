"""Whichever TensorRT this machine can run, and one build with it."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from qtf_engines import polygraphy_build
from qtf_engines.errors import EngineError
from qtf_engines.files import staged
from qtf_engines.gpu import Gpu, get_gpu

TENSORRT, RTX = "tensorrt", "tensorrt-rtx"
_RTX_DEFAULT = "8.0", "8.6", "8.9", "12.0"
"""The compute capabilities that TensorRT-RTX builds for without a GPU."""
_RTX_MIN_CAPABILITY = "8.0"
"""Below it, TensorRT-RTX has no int8 and no fp32 matrix product, so every build for the GPU would fail."""


class Builder(NamedTuple):
    name: str
    version: str
    gpu: Gpu | None

    @property
    def module(self) -> str:
        return self.name.replace("-", "_")

    @property
    def capabilities(self) -> list[str]:
        """Of the GPUs that its engines run on."""
        return [self.gpu.capability] if self.gpu else list(_RTX_DEFAULT)

    @property
    def gpus(self) -> str:
        if self.gpu:
            return f"{self.gpu.model}, compute capability {self.gpu.capability}"
        return f"desktop GPUs of compute capability {', '.join(self.capabilities)}; not Jetson or DRIVE"


def find_builder(target: Mapping[str, Any]) -> Builder:
    """Standard TensorRT where it has a GPU and suits the manifest's `target`, and else TensorRT-RTX."""
    gpu, (oldest, too_new) = get_gpu(), target["tensorrt"]
    if find_spec("tensorrt") is None:
        cause = "TensorRT is not installed"
    elif gpu is None:
        cause = "`tensorrt` is installed but finds no GPU to build on"
    else:
        version = import_module("tensorrt").__version__
        if _numbers(oldest) <= _numbers(version) and (too_new is None or _numbers(version) < _numbers(too_new)):
            return Builder(TENSORRT, version, gpu)
        wanted = f"{oldest} or later" + (f" but before {too_new}" if too_new else "")
        cause = f"the folder is for {target['name']}, with TensorRT {wanted}, and this is {version}"
        if gpu.integrated or find_spec("tensorrt_rtx") is None:
            raise EngineError(f"No engine was built: {cause}. Export again with this machine's --target.")
    if find_spec("tensorrt_rtx") is not None:
        usable = gpu if gpu and _numbers(gpu.capability) >= _numbers(_RTX_MIN_CAPABILITY) else None
        return Builder(RTX, import_module("tensorrt_rtx").__version__, usable)
    raise EngineError(
        f"No engine was built: {cause}. Run `pip install tensorrt-rtx`, which builds without a GPU, "
        "or use `pip install tensorrt` on a machine with an NVIDIA GPU."
    )


def build_engine(
    builder: Builder, model: Path, engine: Path, log: Path, graph: Mapping[str, Any], *, strongly_typed: bool
) -> None:
    """`graph` is the model's `onnx` entry in the manifest. TensorRT's verbose log goes to `log`.

    The builder runs in its own process, so that a crash in it is an error with a log, not the end of this one.
    """
    rtx = builder.name == RTX
    search_path = filter(None, [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        "POLYGRAPHY_USE_TENSORRT_RTX": str(int(rtx)),
        "PYTHONPATH": os.pathsep.join(search_path),
    }
    # TensorRT refuses another version's or GPU's cache. TensorRT-RTX times nothing while it builds.
    cache = None
    if builder.gpu and not rtx:
        gpu_name = re.sub(r"\W+", "-", builder.gpu.model).strip("-")
        cache = str(log.with_name(f"timing-{builder.version}-{gpu_name}.cache"))
    with staged(engine) as draft, log.open("wb") as output:
        request = polygraphy_build.Request(
            str(model),
            str(draft),
            cache,
            rtx,
            builder.gpu.device_index if builder.gpu else None,
            builder.capabilities,
            strongly_typed or rtx,
            graph["fp16"],
            graph["fp32_layers"],
            graph["fp32_outputs"],
        )
        command = [sys.executable, "-m", polygraphy_build.__name__]
        given = json.dumps(request).encode()
        status = subprocess.run(command, input=given, env=environment, stdout=output, stderr=output).returncode
        if status:
            raise EngineError(f"{builder.name} could not build {model}: {_first_error(log, status)} The log is {log}.")


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]


def _first_error(log: Path, status: int) -> str:
    lines = log.read_text(errors="replace").splitlines()
    errors = [line[4:] for line in lines if line.startswith(("[E] ", "[!] "))]
    return errors[0] if errors else f"it ended with status {status}."
