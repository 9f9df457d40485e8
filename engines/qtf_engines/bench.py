"""Timing a deploy folder on this machine, part by part, beside its unquantized baselines."""

import platform
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from typing import Any

import numpy as np

from qtf_engines.backends import choose_backend, open_session
from qtf_engines.deployment import INT8, Deployment
from qtf_engines.detector import Detector
from qtf_engines.errors import QtfError
from qtf_engines.examples import examples_of
from qtf_engines.gpu import get_gpu
from qtf_engines.runners import Session

_WARM_UP, _MIN_FRAMES, _DEFAULT_FRAMES = 10, 3, 200
_WARM_UP_SECONDS, _DEFAULT_SECONDS = 2.0, 10.0
_FRAME_GAP = 0.05


@dataclass(frozen=True)
class Timings:
    backend: str
    device: str
    versions: dict[str, str]
    graphs: dict[str, dict[str, Any]]
    """For each that ran: `frames`, and each part's `median` and `p99` in `milliseconds`."""
    not_run: dict[str, str]
    cost: dict[str, int]
    """Of the int8 graph: multiply-adds and bytes."""

    def summary(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        rows = [["ms: median / p99", *self.graphs]]
        for part in self.graphs[INT8]["milliseconds"]:
            figures = (graph["milliseconds"][part] for graph in self.graphs.values())
            rows.append([part, *(f"{item['median']:.2f} / {item['p99']:.2f}" for item in figures)])
        rows.append(["frames timed", *(str(graph["frames"]) for graph in self.graphs.values())])
        cost = self.cost
        return "\n".join(
            [
                f"{self.backend} on {self.device}; " + ", ".join(map(" ".join, self.versions.items())),
                *(f"{row[0]:18}" + "".join(f"{cell:>22}" for cell in row[1:]) for row in rows),
                *(f"{name} was not run: {reason}." for name, reason in self.not_run.items()),
                f"Weighted multiply-adds: {cost['padded_multiply_adds'] / 1e9:.3g} G as run, of which "
                f"{cost['useful_multiply_adds'] / 1e9:.3g} G were not padding in a calibration frame.",
                "Megabytes: "
                + ", ".join(f"{k.removesuffix('_bytes')} {v / 1e6:.1f}" for k, v in cost.items() if "bytes" in k),
                *["ONNX Runtime emulates int8, so these times say nothing about an engine's."]
                * ("ONNX" in self.backend),
            ]
        )


def bench(deployment: Deployment, backend: str | None = None, frames: int | None = None) -> Timings:
    """Without `frames`, each graph is timed for 200 frames or ten seconds."""
    if frames is not None and frames < 1:
        raise QtfError("frames must be positive.")
    examples_of(deployment)
    backend, graphs, not_run = choose_backend(deployment, backend), {}, {}
    for graph in (INT8, "fp16", "fp32"):
        if graph not in deployment.graphs:
            not_run[graph] = "the folder was exported with --no-baselines"
        elif graph == "fp16" and backend != "tensorrt" and deployment.graphs[graph]["onnx"]["fp16"]:
            not_run[graph] = "for this target it is a flag of TensorRT's builder"
        else:
            session = open_session(deployment, backend, graph)
            name, graphs[graph] = session.backend, _measure(_one_frame(deployment, session), frames)
            del session  # before the next is opened, since together they may not fit
    gpu = None if backend == "cpu" else get_gpu()
    versions = {"Python": platform.python_version(), **{name: version(name) for name in ("numpy", "numba")}}
    device = gpu.name if gpu else f"the CPU ({platform.machine()})"
    return Timings(name, device, versions, graphs, not_run, deployment.manifest["cost"])


def _one_frame(deployment: Deployment, session: Session[Any]) -> Callable[[int], dict[str, float]]:
    """The last example again and again, each time a little later, so that the state carries over as on the road."""
    example = examples_of(deployment)[-1]
    if deployment.spec is None:
        inputs = example.tensors(deployment.manifest["inputs"])

        def run_tensors(_: int) -> dict[str, float]:
            session.run(inputs)
            return session.seconds

        return run_tensors
    detector, frame = Detector(session, deployment.spec), example.frame()

    def run_frame(index: int) -> dict[str, float]:
        sweeps = [replace(sweep, time=sweep.time + index * _FRAME_GAP) for sweep in frame.sweeps]
        detector(replace(frame, time=frame.time + index * _FRAME_GAP, sweeps=sweeps))
        return detector.seconds

    return run_frame


def _measure(run: Callable[[int], dict[str, float]], frames: int | None) -> dict[str, Any]:
    index, deadline = 0, time.monotonic() + _WARM_UP_SECONDS
    while index < _WARM_UP and (not index or time.monotonic() < deadline):
        run(index)
        index += 1
    found: list[dict[str, float]] = []
    deadline = time.monotonic() + (_DEFAULT_SECONDS if frames is None else np.inf)
    while len(found) < (frames or _DEFAULT_FRAMES) and (len(found) < _MIN_FRAMES or time.monotonic() < deadline):
        seconds = run(index + len(found))
        found.append(seconds | {"total": sum(seconds.values())})
    figures = {part: np.percentile([1000 * item[part] for item in found], [50, 99]).tolist() for part in found[0]}
    return {"frames": len(found), "milliseconds": {part: {"median": a, "p99": b} for part, (a, b) in figures.items()}}
