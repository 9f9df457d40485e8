"""Sensor data in, boxes out, frame after frame, on any runner."""

import logging
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast
from zipfile import BadZipFile

import numpy as np

from qtf_engines.arrays import Array, Tensors
from qtf_engines.backends import choose_backend, open_session
from qtf_engines.boxes import Boxes
from qtf_engines.concurrency import ForkAwareLock
from qtf_engines.decoding import Found, decode
from qtf_engines.deployment import Deployment
from qtf_engines.errors import EngineError, FrameError, QtfError
from qtf_engines.examples import examples_of
from qtf_engines.frame import Camera, Frame, Poses, Sweep, check_sweep
from qtf_engines.layout import fitted_to, padded_shapes
from qtf_engines.plausibility import SensorReference, compute_cloud_statistics
from qtf_engines.preprocess import Preprocessor
from qtf_engines.runners import NEXT_STATE, STATE, Runner, Session
from qtf_engines.spec import OccupancyHead, Spec
from qtf_engines.sweeps import insert_sweep
from qtf_engines.temporal import Moment

log = logging.getLogger(__name__)

_Images = Mapping[str, Array | None]
_MAX_SECONDS = 1e11
"""Later than any date in seconds, and earlier than any since 1973 in milliseconds."""


class Detector:
    """Give it frames in time order. It keeps the temporal state, and resets it at a new scene or a gap.

    Threads may share it: their calls run one at a time.
    """

    def __init__(
        self,
        runner: Runner,
        spec: Spec,
        *,
        freeze_lift: bool = False,
        strict: bool = True,
        reference: SensorReference | None = None,
    ) -> None:
        """With `strict`, NaN in the network's outputs is an error. Without, it is one of the frame's `problems`.

        Sensor data that is far from `reference` is one of the `problems` too.
        """
        self._lock = runner.lock if isinstance(runner, Session) else ForkAwareLock()
        self._runner, self._strict = runner, strict
        if isinstance(runner, Session):
            spec = fitted_to(spec, {name: item.shape for name, item in runner.input_types.items()})
        self.spec = spec
        self.backend = runner.backend if isinstance(runner, Session) else "PyTorch"
        self._last_problems: list[str] = []
        self._thread_state = threading.local()
        self.seconds: dict[str, float] = {}
        """What each part of the last frame took."""
        self._prepare = Preprocessor(
            spec, pad=isinstance(runner, Session), freeze_lift=freeze_lift, reference=reference
        )
        self._no_state = {STATE: np.zeros(padded_shapes(spec)[STATE], np.float32)} if spec.state else {}
        self._state: Tensors = {}
        self._previous: Moment | None = None
        self._sweeps: list[Sweep] = []

    @property
    def problems(self) -> list[str]:
        """What was wrong with the calling thread's last frame or, if it has given none, with the last frame."""
        return getattr(self._thread_state, "problems", self._last_problems)

    @staticmethod
    def load(folder: Path | str, backend: str | None = None, *, freeze_lift: bool = False) -> "Detector":
        """`backend` is `tensorrt`, `cuda` or `cpu`; by default the first of those that this machine has.

        `freeze_lift` keeps the camera-to-grid tables of a scene's first frame, which saves time and costs accuracy.
        """
        deployment = Deployment(folder)
        if deployment.spec is None:
            raise QtfError(f"{folder} holds a model that is not qtf's detector. Open it with `load_runner`.")
        session = open_session(deployment, choose_backend(deployment, backend))
        reference = load_sensor_reference(deployment)
        return Detector(session, deployment.spec, freeze_lift=freeze_lift, strict=False, reference=reference)

    def reset(self) -> None:
        """Forget the state, the sweeps and frozen lift tables, as at the start of a drive."""
        with self._lock:
            self._previous = None
            self._sweeps = []
            self._prepare.unfreeze_lift()

    def add_sweep(self, points: Array | None, global_from_lidar: Array, timestamp: float) -> None:
        """A LiDAR sweep between two frames: rows of x, y, z and intensity in the sensor's frame. It is copied.

        It may arrive before an earlier frame does, which then leaves it for the next.
        """
        sweep = _create_sweep(points, global_from_lidar, timestamp)
        with self._lock:
            self._sweeps = insert_sweep(self._sweeps, sweep, self.spec.lidar)

    def detect(self, images: _Images, points: Array | None, poses: Poses, timestamp: float) -> Boxes:
        """Global boxes, from uint8 RGB images by camera name and the newest sweep. A dropped one is None or absent."""
        if isinstance(self.spec.head, OccupancyHead):
            raise QtfError("This model gives occupancy, not boxes. Call `occupancy` with the same arguments.")
        return cast(Boxes, self._process_sensor_data(images, points, poses, timestamp))

    def occupancy(self, images: _Images, points: Array | None, poses: Poses, timestamp: float) -> Array:
        """Like `detect`, for an occupancy model: each voxel's class, on the grid of `spec.head`."""
        if not isinstance(self.spec.head, OccupancyHead):
            raise QtfError("This model gives boxes, not occupancy. Call `detect` with the same arguments.")
        return np.asarray(self._process_sensor_data(images, points, poses, timestamp))

    def _process_sensor_data(self, images: _Images, points: Array | None, poses: Poses, timestamp: float) -> Found:
        given = {name: image for name, image in images.items() if image is not None and self.spec.cameras}
        if lacking := [name for name in given if name not in poses.intrinsics or name not in poses.global_from_camera]:
            raise FrameError(f"The poses lack the pose or the intrinsics of {', '.join(lacking)}.")
        cameras = {
            name: Camera(
                np.asarray(image),
                _convert_array(poses.intrinsics[name], np.float64, f"intrinsics['{name}']"),
                _convert_array(poses.global_from_camera[name], np.float64, f"global_from_camera['{name}']"),
            )
            for name, image in given.items()
        }
        sweep = _create_sweep(points, poses.global_from_lidar, timestamp)
        global_from_ego = _convert_array(poses.global_from_ego, np.float64, "global_from_ego")
        with self._lock:
            sweeps = insert_sweep(self._sweeps, sweep, self.spec.lidar)
            newer = [item for item in sweeps if item.time > sweep.time]
            merged = sweeps[len(newer) :][: self.spec.lidar.sweeps]
            if self._previous and sweep.time < self._previous.time:  # the clock was set back
                newer = []
            found = self(Frame("", sweep.time, global_from_ego, cameras, merged))
            self._sweeps = newer + merged  # a refused frame leaves the buffer as it was
        return found

    def __call__(self, frame: Frame) -> Found:
        """From a frame that brings its own sweeps."""
        with self._lock:
            _, outputs = self.step(frame, fetch_state=False)
            start = time.perf_counter()
            found = decode(outputs, self.spec, frame)
            self.seconds["decoding"] += time.perf_counter() - start
        return found

    def step(self, frame: Frame, *, fetch_state: bool = True) -> tuple[Tensors, Tensors]:
        """Advance by one frame. Returns the network's inputs and outputs, which the next step may overwrite."""
        with self._lock:
            return self._process_frame(frame, fetch_state)

    def _process_frame(self, frame: Frame, fetch_state: bool) -> tuple[Tensors, Tensors]:
        start = time.perf_counter()
        inputs, moment, reset, problems = self._prepare(frame, self._previous)
        self._thread_state.problems = problems
        self._last_problems = problems
        inputs |= self._no_state if reset else self._state
        self.seconds = {"pre-processing": time.perf_counter() - start}
        outputs = self._run(inputs, fetch_state)
        self._previous, start = moment, time.perf_counter()
        if broken := [name for name, array in outputs.items() if not np.isfinite(array).all()]:
            self._previous, fault = None, f"The network's output '{broken[0]}' holds NaN or infinity."
            if self._strict:
                raise EngineError(fault)
            problems.append(f"{fault} Boxes may be missing, and the temporal state was reset.")
        for problem in problems:
            log.warning("At %.3f s: %s", frame.time, problem)
        self.seconds["decoding"] = time.perf_counter() - start
        return inputs, outputs

    def _run(self, inputs: Tensors, fetch_state: bool) -> Tensors:
        if not isinstance(self._runner, Session):
            outputs = self._runner(inputs)
            self._state = {STATE: outputs[NEXT_STATE]} if self.spec.state else {}
            return outputs
        outputs = self._runner.run(inputs, None if fetch_state else NEXT_STATE)
        self.seconds |= self._runner.seconds
        if self.spec.state:
            self._runner.carry_state()
        return outputs


def load_sensor_reference(deployment: Deployment) -> SensorReference:
    """Manifests before format 4 have no `cloud_statistics`, but their examples are calibration frames."""
    manifest = deployment.manifest
    if "cloud_statistics" in manifest or (manifest["examples"] or {}).get("kind") != "real":
        return SensorReference(manifest.get("rig"), manifest.get("cloud_statistics"))
    try:
        statistics = compute_cloud_statistics(example.frame() for example in examples_of(deployment))
    except (ValueError, KeyError, OSError, EOFError, BadZipFile):  # the examples are absent or damaged
        statistics = None
    return SensorReference(manifest.get("rig"), statistics)


def _create_sweep(points: Array | None, global_from_lidar: Array, timestamp: float) -> Sweep:
    seconds = _convert_array(timestamp, np.float64, "timestamp")
    if seconds.ndim or not abs(seconds) < _MAX_SECONDS:
        raise FrameError(f"The timestamp {timestamp} is not in seconds.")
    rows = _convert_array(() if points is None else points, np.float32, "points")
    pose = _convert_array(global_from_lidar, np.float64, "global_from_lidar")
    sweep = Sweep(rows if rows.size else np.empty((0, 4), np.float32), pose, float(seconds))
    check_sweep(sweep)
    return sweep


def _convert_array(values: Any, dtype: type, parameter_name: str) -> Array:
    """Return a C-contiguous copy of `values`."""
    try:
        return np.array(values, dtype, order="C")
    except (TypeError, ValueError) as error:
        raise FrameError(f"{parameter_name} must hold plain numbers: {error}") from error
