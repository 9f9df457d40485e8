"""Buffering LiDAR sweeps, and merging them into one cloud in the grid's frame."""

import numpy as np

from qtf_engines.arrays import Array, kernel
from qtf_engines.frame import Frame, Sweep
from qtf_engines.spec import GridSpec, LidarSpec

_MAX_LATENCY_SECONDS = 1.0
"""How far a frame may lag the newest sweep. Beyond it, the clock was set back."""
_MAX_PENDING_SWEEP_COUNT = 20


def insert_sweep(sweeps: list[Sweep], sweep: Sweep, lidar: LidarSpec) -> list[Sweep]:
    """Return `sweeps`, newest first, with `sweep` in place of one of the same time.

    The result has room for sweeps that arrive before an earlier frame does.
    """
    if sweeps and sweeps[0].time - sweep.time > _MAX_LATENCY_SECONDS:
        return [sweep]
    newer = [item for item in sweeps if item.time > sweep.time]
    older = [item for item in sweeps if item.time < sweep.time]
    return [*newer[-_MAX_PENDING_SWEEP_COUNT:], sweep, *older][: lidar.sweeps + _MAX_PENDING_SWEEP_COUNT]


def select_sweeps(frame: Frame, lidar: LidarSpec) -> list[Sweep]:
    """Return the sweeps of `frame` that are merged."""
    return [sweep for sweep in frame.sweeps[: lidar.sweeps] if frame.time - sweep.time <= lidar.max_age]


def merge_sweeps(frame: Frame, grid_from_global: Array, lidar: LidarSpec, grid: GridSpec) -> Array:
    """(n, 5) float32: x, y, z in the grid's frame, intensity and age, for the finite points in range."""
    sweeps = select_sweeps(frame, lidar)
    cloud = np.empty((sum(len(sweep.points) for sweep in sweeps), 5), np.float32)
    count = 0
    for index, sweep in enumerate(sweeps):
        count += _move_points(
            np.asarray(sweep.points, np.float32),
            grid_from_global @ sweep.global_from_lidar,
            frame.time - sweep.time,
            0.0 if lidar.keeps_newest_body and not index else lidar.body_radius,
            grid.extent,
            *lidar.z_range,
            cloud[count:],
        )
    return cloud[:count]


@kernel
def _move_points(
    points: Array, m: Array, age: float, body: float, extent: float, low: float, high: float, out: Array
) -> int:
    count = 0
    for i in range(len(points)):
        a, b, c, intensity = points[i, 0], points[i, 1], points[i, 2], points[i, 3]
        if (abs(a) < body and abs(b) < body) or not np.isfinite(intensity):
            continue
        x = m[0, 0] * a + m[0, 1] * b + m[0, 2] * c + m[0, 3]
        y = m[1, 0] * a + m[1, 1] * b + m[1, 2] * c + m[1, 3]
        z = m[2, 0] * a + m[2, 1] * b + m[2, 2] * c + m[2, 3]
        if abs(x) < extent and abs(y) < extent and low < z < high:  # False for NaN too
            out[count, 0], out[count, 1], out[count, 2] = x, y, z
            out[count, 3], out[count, 4] = intensity, age
            count += 1
    return count
