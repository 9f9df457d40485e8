"""A frame to the network's inputs. Training, calibration and deployment all come through here."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from qtf_engines.arrays import Array, Tensors
from qtf_engines.concurrency import register_fork_handler
from qtf_engines.errors import FrameError
from qtf_engines.frame import Camera, Frame, check_frame
from qtf_engines.images import edge_projection, write_image
from qtf_engines.layout import Buffers
from qtf_engines.lift import write_lift
from qtf_engines.pillars import write_pillars
from qtf_engines.plausibility import SensorReference, find_cloud_problems, find_geometry_problems
from qtf_engines.spec import CameraSpec, DepthLift, GridSpec, HeightLift, Spec, Voxels
from qtf_engines.splat import write_depth, write_pooling
from qtf_engines.sweeps import merge_sweeps
from qtf_engines.temporal import Moment, warp_grid
from qtf_engines.voxels import write_voxels

_MAX_THREADS = 8
_MAX_FROZEN_GAP_SECONDS = 1.0
"""Between two frames of one scene, for a model without a temporal state."""
_PAST_CAPACITY = "Dropped the {} farthest {}, which did not fit. Export with a larger --capacity."


class Prepared(NamedTuple):
    inputs: Tensors
    """Every network input but `state`."""
    moment: Moment
    reset: bool
    """Whether `state` must be zero for this frame."""
    problems: list[str]


def reports_overflow(problem: str) -> bool:
    """Whether one of `Prepared.problems` says that a table's capacity was exceeded."""
    return problem.endswith(_PAST_CAPACITY.rpartition("{}")[2])


class _FrozenLift(NamedTuple):
    scene: str
    cameras: dict[str, tuple[tuple[int, ...], list[list[float]]]]
    """Image shape and intrinsics, by camera name."""
    time: float
    """Of the last frame that used the tables."""


def grid_pose(frame: Frame, grid: GridSpec) -> Array:
    """Global from grid."""
    return frame.global_from_ego if grid.frame == "ego" else lidar_pose(frame)


def lidar_pose(frame: Frame) -> Array:
    if not frame.sweeps:
        raise FrameError("The model works in the LiDAR's frame, so it needs a sweep with its pose, even an empty one.")
    return frame.sweeps[0].global_from_lidar


class Preprocessor:
    def __init__(
        self, spec: Spec, *, pad: bool, freeze_lift: bool = False, reference: SensorReference | None = None
    ) -> None:
        """With `pad`, each call overwrites the arrays of the last.

        `freeze_lift` keeps the lift tables of a scene's first frame. Frames are checked against `reference`.
        """
        self._spec, self._into, self._freeze_lift = spec, Buffers(spec, padded=pad), freeze_lift
        self._reference = reference or SensorReference()
        self._frozen_lift: _FrozenLift | None = None
        self._create_thread_pool()
        register_fork_handler(self, Preprocessor._create_thread_pool)

    def _create_thread_pool(self) -> None:
        self._threads = ThreadPoolExecutor(min(max((os.cpu_count() or 1) - 1, 1), _MAX_THREADS))

    def unfreeze_lift(self) -> None:
        """Compute the lift tables again at the next frame."""
        self._frozen_lift = None

    def __call__(self, frame: Frame, previous: Moment | None, turn: Array | None = None) -> Prepared:
        """`turn` rotates or mirrors the grid, for augmentation."""
        spec = self._spec
        check_frame(frame, spec.camera_names)
        pose = grid_pose(frame, spec.grid) if turn is None else grid_pose(frame, spec.grid) @ turn
        moment = Moment(frame.scene, frame.time, pose)
        problems = [f"{name} gave no image." for name in spec.camera_names if name not in frame.cameras]
        if previous is None or spec.state is None or previous.scene != frame.scene:
            previous = moment
        elif not 0 < (gap := frame.time - previous.time) <= spec.state.max_time_gap:
            problems.append(f"The temporal state was reset, since the last frame was {gap:.3g} s ago.")
            previous = moment
        if spec.lidar.cloud and frame.sweeps and not len(frame.sweeps[0].points):
            problems.append("The newest sweep is empty.")
        geometry_problems = find_geometry_problems(frame, spec.lidar, self._reference)
        problems += geometry_problems + find_cloud_problems(frame, spec.lidar, self._reference)

        # The cameras' work goes to other threads, and the LiDAR's stays in this one.
        cameras = [frame.cameras.get(name) for name in spec.camera_names]
        is_lift_frozen = self._freeze_lift and self._update_frozen_lift(frame)
        if geometry_problems and not is_lift_frozen:
            self.unfreeze_lift()
        jobs = self._start_cameras(cameras, pose, spec.cameras, is_lift_frozen) if spec.cameras else []
        if spec.cameras and spec.cameras.matrices:
            self._write_matrices(cameras, pose, frame.global_from_ego, spec.cameras)
        cloud = merge_sweeps(frame, np.linalg.inv(pose), spec.lidar, spec.grid)
        if spec.cameras and isinstance(spec.cameras.lift, DepthLift):
            for camera, out in zip(cameras, self._into.whole("depth"), strict=True):
                jobs.append(self._threads.submit(write_depth, cloud, camera, pose, spec.cameras, out[0]))
        if spec.state:
            self._into.whole("warp")[0] = warp_grid(previous, moment, spec.grid)
        problems += filter(None, [self._write_lidar(cloud), *(job.result() for job in jobs)])
        return Prepared(self._into.inputs, moment, previous is moment, problems)

    def _write_lidar(self, cloud: Array) -> str | None:
        lidar, grid = self._spec.lidar, self._spec.grid
        if lidar.cloud is None:
            return None
        if isinstance(lidar.cloud, Voxels):
            dropped = write_voxels(cloud, lidar.cloud, lidar.z_range, grid, self._into)
        else:
            dropped = write_pillars(cloud, lidar.cloud, lidar, grid, self._into)
        if not len(cloud):
            return "No LiDAR point is in range."
        return _PAST_CAPACITY.format(dropped, "points") if dropped else None

    def _write_matrices(self, cameras: list[Camera | None], pose: Array, ego: Array, spec: CameraSpec) -> None:
        matrices = {
            "projections": [edge_projection(item, spec, pose) if item else np.zeros((3, 4)) for item in cameras],
            "grid_from_ego": np.linalg.solve(pose, ego),
        }
        for name in spec.matrices:
            self._into.whole(name)[0] = matrices[name]

    def _update_frozen_lift(self, frame: Frame) -> bool:
        """Record `frame`, and return whether the present lift tables apply to it."""
        cameras = {name: (camera.image.shape, camera.intrinsics.tolist()) for name, camera in frame.cameras.items()}
        frozen = self._frozen_lift
        self._frozen_lift = _FrozenLift(frame.scene, cameras, frame.time)
        if frozen is None or (frozen.scene, frozen.cameras) != (frame.scene, cameras):
            return False
        max_gap = self._spec.state.max_time_gap if self._spec.state else _MAX_FROZEN_GAP_SECONDS
        return 0 <= frame.time - frozen.time <= max_gap

    def _start_cameras(
        self, cameras: list[Camera | None], pose: Array, spec: CameraSpec, is_lift_frozen: bool
    ) -> list[Future[Any]]:
        jobs: list[Future[Any]] = []
        if not is_lift_frozen:
            jobs.append(self._threads.submit(self._write_lift, cameras, pose, spec))
        for camera, out in zip(cameras, self._into.whole("images"), strict=True):
            if camera:
                jobs.append(self._threads.submit(write_image, camera.image, spec, out))
            else:
                out[:] = 0
        return jobs

    def _write_lift(self, cameras: list[Camera | None], pose: Array, spec: CameraSpec) -> str | None:
        if isinstance(spec.lift, HeightLift):
            write_lift(cameras, pose, spec, spec.lift, self._spec.grid, self._into.whole("lift")[0])
        if not isinstance(spec.lift, DepthLift):
            return None
        dropped = write_pooling(cameras, pose, spec, spec.lift, self._spec.grid, self._into)
        return _PAST_CAPACITY.format(dropped, "runs of image features") if dropped else None
