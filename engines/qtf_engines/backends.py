"""Opening a deploy folder's graph on a backend, and saying why one cannot run here."""

import logging
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from qtf_engines.build import load_engine
from qtf_engines.builder import find_builder
from qtf_engines.deployment import INT8, Deployment
from qtf_engines.errors import EngineError, unknown
from qtf_engines.gpu import get_gpu
from qtf_engines.onnx_session import PROVIDERS, OnnxSession
from qtf_engines.runners import Session
from qtf_engines.tensorrt_session import TensorRtSession

log = logging.getLogger(__name__)

BACKENDS = {"tensorrt": "TensorRT", "cuda": "ONNX Runtime (CUDA)", "cpu": "ONNX Runtime (CPU)"}
"""Fastest first."""


def why_not(backend: str, deployment: Deployment) -> str | None:
    if backend not in BACKENDS:
        raise unknown("backend", backend, BACKENDS)
    try:
        gpu = get_gpu()
        gpu_reason = None if gpu else "there is no NVIDIA GPU here"
    except EngineError as error:
        gpu = None
        gpu_reason = str(error).removesuffix(".")
    if backend != "cpu" and gpu_reason:
        return gpu_reason
    if backend == "tensorrt":
        try:
            builder = find_builder(deployment.manifest["target"])
        except EngineError as error:
            return str(error).removeprefix("No engine was built: ").removesuffix(".")
        return None if builder.gpu else "TensorRT-RTX has no int8 kernels below compute capability 8.0"
    if find_spec("onnxruntime") is None:
        return "onnxruntime is not installed"
    if gpu and "onnxruntime" not in sys.modules and not _can_import_onnxruntime():
        return "importing onnxruntime crashes on this machine"
    import onnxruntime

    if PROVIDERS[backend] not in onnxruntime.get_available_providers():
        return (
            "onnxruntime has no CUDA provider: run `pip uninstall onnxruntime onnxruntime-gpu`, then "
            "`pip install onnxruntime-gpu`, or on Jetson install NVIDIA's build of it"
        )
    return None


@cache
def _can_import_onnxruntime() -> bool:
    """Probe in a subprocess: on Orin, several releases abort the process that imports them."""
    return subprocess.run([sys.executable, "-c", "import onnxruntime"], capture_output=True).returncode == 0


def choose_backend(deployment: Deployment, wanted: str | None) -> str:
    """A backend that was asked for is never swapped for another. Without one, this says what it passed over."""
    reasons: list[str] = []
    for backend in [wanted] if wanted else BACKENDS:
        if (reason := why_not(backend, deployment)) is None:
            if reasons:
                log.warning("Running on %s. %s", BACKENDS[backend], reasons[0])
            return backend
        reasons.append(f"{BACKENDS[backend]} cannot run: {reason}.")
    raise EngineError(" ".join(reasons))


def open_onnx_session(model: Path | bytes, backend: str) -> OnnxSession:
    gpu = get_gpu() if backend == "cuda" else None
    return OnnxSession(model, backend, gpu.device_index if gpu else 0)


def open_session(deployment: Deployment, backend: str, graph: str = INT8) -> Session[Any]:
    if backend != "tensorrt":
        return open_onnx_session(deployment.onnx(graph), backend)
    builder = find_builder(deployment.manifest["target"])
    return TensorRtSession(load_engine(deployment, builder, graph), builder)


def load_runner(folder: Path | str, backend: str | None = None) -> Session[Any]:
    """Any deploy folder's model, as a function from named arrays to named arrays. Its `backend` names what runs it.

    `backend` is `tensorrt`, `cuda` or `cpu`; by default the first of those that this machine has.
    """
    deployment = Deployment(folder)
    return open_session(deployment, choose_backend(deployment, backend))
