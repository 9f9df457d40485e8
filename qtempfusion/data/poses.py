"""Between nuScenes' translations and (w, x, y, z) quaternions, and matrices."""

from typing import Any

import numpy as np
import numpy.typing as npt
from scipy.spatial.transform import Rotation

from qtf_engines.arrays import Array


def rotations(quaternions: npt.ArrayLike) -> Array:
    """(n, 3, 3) from n quaternions."""
    xyzw = np.asarray(quaternions, np.float64).reshape(-1, 4)[:, [1, 2, 3, 0]]
    return np.asarray(Rotation.from_quat(xyzw).as_matrix()) if len(xyzw) else np.empty((0, 3, 3))


def yaws(rotation: Array) -> Array:
    """Where each of (n, 3, 3) rotations points the x axis, seen from above."""
    return np.asarray(np.arctan2(rotation[:, 1, 0], rotation[:, 0, 0]))


def yaw_quaternions(yaw: Array) -> Array:
    return np.stack([np.cos(yaw / 2), np.zeros_like(yaw), np.zeros_like(yaw), np.sin(yaw / 2)], axis=1)


def quaternions(heading: Array, up: Array) -> Array:
    """(n, 4), of the rotations that point x along each `heading` and z along `up`."""
    matrices = np.stack(np.broadcast_arrays(heading, np.cross(up, heading), up), axis=2)
    return np.asarray(Rotation.from_matrix(matrices).as_quat()[:, [3, 0, 1, 2]]) if len(heading) else np.empty((0, 4))


def transform(rotation: Array, translation: npt.ArrayLike) -> Array:
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = rotation, translation
    return matrix


def euler_transform(translation: npt.ArrayLike, yaw: float, pitch: float = 0, roll: float = 0) -> Array:
    return transform(Rotation.from_euler("ZYX", [yaw, pitch, roll]).as_matrix(), translation)


def from_vector(pose: Array) -> Array:
    """From a translation followed by a quaternion."""
    return transform(rotations(pose[3:])[0], pose[:3])


def to_row(matrix: Array) -> dict[str, Any]:
    quaternion = Rotation.from_matrix(matrix[:3, :3]).as_quat()[[3, 0, 1, 2]]
    return {"translation": matrix[:3, 3].tolist(), "rotation": quaternion.tolist()}
