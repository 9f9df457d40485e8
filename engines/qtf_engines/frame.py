"""One moment of sensor data. Transforms are 4 x 4 float64 and named by direction; times are seconds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qtf_engines.arrays import Array
from qtf_engines.errors import FrameError

_IDENTITY = np.eye(3)
_LAST_ROW_TOLERANCE = 1e-4
_ORTHONORMALITY_TOLERANCE = 5e-3
"""Passes a rotation that was rounded to three decimals."""
_MAX_POINT_COLUMN_COUNT = 16


@dataclass(frozen=True)
class Camera:
    image: Array
    """(height, width, 3) uint8 RGB, at any size."""
    intrinsics: Array
    """3 x 3, for that size."""
    global_from_camera: Array
    """At the time when this camera fired."""


@dataclass(frozen=True)
class Sweep:
    points: Array
    """(n, 4 or more) float32: x, y, z in the sensor's frame, then intensity."""
    global_from_lidar: Array
    time: float


@dataclass(frozen=True)
class Frame:
    scene: str
    """Any label. The temporal state is reset when it changes."""
    time: float
    global_from_ego: Array
    cameras: Mapping[str, Camera]
    """One that dropped its image is left out."""
    sweeps: Sequence[Sweep]
    """Newest first."""


@dataclass(frozen=True)
class Poses:
    """Where the vehicle and its sensors were for one frame. Any frame that is fixed to the world serves as global."""

    global_from_ego: Array
    global_from_lidar: Array
    global_from_camera: Mapping[str, Array]
    """Each at the time when that camera fired."""
    intrinsics: Mapping[str, Array]


def check_frame(frame: Frame, camera_names: Sequence[str]) -> None:
    """The kernels check no bounds, so nothing of another shape may reach them."""
    if camera_names and not set(frame.cameras) <= set(camera_names):
        raise FrameError(
            f"The model takes the cameras {', '.join(camera_names)}, but the frame has {', '.join(frame.cameras)}."
        )
    _check_pose(frame.global_from_ego, "The ego pose")
    for name, camera in frame.cameras.items():
        image = camera.image
        if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
            raise FrameError(f"The image of {name} is {image.dtype} {image.shape}, not uint8 (height, width, 3).")
        _check_intrinsics(camera.intrinsics, f"The intrinsic matrix of {name}")
        _check_pose(camera.global_from_camera, f"The pose of {name}")
    for sweep in frame.sweeps:
        check_sweep(sweep)


def check_sweep(sweep: Sweep) -> None:
    shape = sweep.points.shape
    if len(shape) != 2 or shape[1] < 4:
        raise FrameError(f"A cloud has the shape {shape}. It needs rows of x, y, z and intensity.")
    if shape[1] > max(shape[0], _MAX_POINT_COLUMN_COUNT):
        raise FrameError(f"A cloud has the shape {shape}. Transpose it: it needs rows of x, y, z and intensity.")
    _check_pose(sweep.global_from_lidar, "The LiDAR's pose")


def _check_matrix(matrix: Array, size: int, name: str) -> None:
    if np.shape(matrix) != (size, size) or not np.isfinite(matrix).all():
        raise FrameError(f"{name} is not a finite {size} x {size} matrix.")
    *zeros, one = matrix[-1].tolist()
    if max(map(abs, [*zeros, one - 1])) > _LAST_ROW_TOLERANCE:
        raise FrameError(
            f"{name} is not valid: its last row is {np.round(matrix[-1], 3).tolist()}, "
            f"not {[0] * (size - 1) + [1]}. Check that it is not transposed."
        )


def _check_pose(matrix: Array, name: str) -> None:
    _check_matrix(matrix, 4, name)
    rotation = matrix[:3, :3]
    if np.abs(rotation.T @ rotation - _IDENTITY).max() > _ORTHONORMALITY_TOLERANCE:
        raise FrameError(f"{name} is not a rigid transform. Give a rotation with no scale or shear, and a translation.")


def _check_intrinsics(matrix: Array, name: str) -> None:
    _check_matrix(matrix, 3, name)
    if not (matrix[0, 0] > 0 and matrix[1, 1] > 0 and np.linalg.det(matrix) > 0):
        raise FrameError(f"{name} is not valid. Give [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], with positive fx and fy.")
