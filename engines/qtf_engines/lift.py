"""The table that lifts image features to the grid at a few heights."""

from collections.abc import Sequence

import numpy as np

from qtf_engines.arrays import Array, kernel
from qtf_engines.frame import Camera
from qtf_engines.images import projection
from qtf_engines.spec import CameraSpec, GridSpec, HeightLift


def write_lift(
    cameras: Sequence[Camera | None],
    global_from_grid: Array,
    spec: CameraSpec,
    lift: HeightLift,
    grid: GridSpec,
    table: Array,
) -> None:
    """(cells, cells, heights): one plus the flat (camera, row, column) of the feature that sees a point.

    0 means that no camera sees it. Where two do, the one that has it nearer its middle column is taken.
    """
    projections = np.zeros((len(cameras), 3, 4), np.float32)
    for index, camera in enumerate(cameras):
        if camera:
            projections[index] = projection(camera, spec, global_from_grid, 0.5)
    projections[:, :2] /= spec.feature_stride
    centres = ((np.arange(grid.cells) + 0.5) * grid.cell_size - grid.extent).astype(np.float32)
    _project(projections, centres, np.array(lift.heights, np.float32), *spec.feature_size, table)


@kernel
def _project(projections: Array, centres: Array, heights: Array, rows: int, columns: int, table: Array) -> None:
    middle, bottom = np.float32(columns / 2), np.float32(rows)
    off_centre, entries = np.empty(len(centres), np.float32), np.empty(len(centres), np.int32)
    for row, y in enumerate(centres):
        for level, z in enumerate(heights):
            off_centre[:], entries[:] = middle, 0
            for camera in range(len(projections)):
                m, first = projections[camera], 1 + camera * rows * columns
                along_u, along_v, along_depth = m[0, 0], m[1, 0], m[2, 0]
                at_u, at_v = m[0, 1] * y + m[0, 2] * z + m[0, 3], m[1, 1] * y + m[1, 2] * z + m[1, 3]
                at_depth = m[2, 1] * y + m[2, 2] * z + m[2, 3]
                for i in range(len(centres)):  # no branches, so that it compiles to vector instructions
                    depth = along_depth * centres[i] + at_depth
                    u, v = (along_u * centres[i] + at_u) / depth, (along_v * centres[i] + at_v) / depth
                    better = (depth > 0) & (abs(u - middle) < off_centre[i]) & (v >= 0) & (v < bottom)
                    entries[i] = first + np.int32(v) * columns + np.int32(u) if better else entries[i]
                    off_centre[i] = abs(u - middle) if better else off_centre[i]
            for i in range(len(centres)):
                table[row, i, level] = entries[i]
