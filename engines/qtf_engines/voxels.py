"""A cloud to voxel means, and the tables of the sparse convolutions that follow."""

from itertools import accumulate

import numpy as np

from qtf_engines.arrays import Array, kernel
from qtf_engines.layout import Buffers
from qtf_engines.sites import SUBMANIFOLD, Sites, fill_canvas, fill_table, find_sites, strided_sites
from qtf_engines.spec import GridSpec, Voxels


def locate(cloud: Array, grid: GridSpec, z_range: tuple[float, float], side: int, layers: int) -> tuple[Array, Array]:
    """Each point's column (y * side + x, or -1 outside) and layer.

    In float32, as mmdetection3d does it: in float64 some points fall into other voxels.
    """
    origin = np.array([-grid.extent, z_range[0]], np.float32)
    size = np.array([2 * grid.extent / side, (z_range[1] - z_range[0]) / layers], np.float32)
    return _locate(cloud.reshape(-1), origin[0], origin[1], size[0], size[1], side, layers)


def voxelize(cloud: Array, voxels: Voxels, z_range: tuple[float, float], grid: GridSpec) -> tuple[Sites, Array]:
    """The occupied voxels, and (voxels, 5): the mean of each one's first points."""
    size = voxels.sizes(grid.cells)[0]
    sites, members = find_sites(*locate(cloud, grid, z_range, size[0], voxels.layers), size)
    return sites, _means(cloud, members, sites.total, voxels.points)


def write_voxels(cloud: Array, voxels: Voxels, z_range: tuple[float, float], grid: GridSpec, into: Buffers) -> int:
    """Returns how many points, the farthest, were dropped to fit the capacities."""
    given = len(cloud)
    while True:
        first, means = voxelize(cloud, voxels, z_range, grid)
        levels = list(accumulate(voxels.steps, strided_sites, initial=first))
        reach = min(_reach(sites, into.room(f"sites_{index}")) for index, sites in enumerate(levels))
        if reach == np.inf:
            break
        distance = np.hypot(cloud[:, 0], cloud[:, 1])
        cloud = cloud[distance < min(reach * grid.extent, distance.max())]
    into.rows("voxels", first.total)[:] = means
    for index, (step, sites, after) in enumerate(zip(voxels.steps, levels, levels[1:], strict=False)):
        fill_table(sites, sites, SUBMANIFOLD, into.rows(f"neighbours_{index}", sites.total))
        fill_table(after, sites, step, into.rows(f"sources_{index + 1}", after.total))
    fill_canvas(levels[-1], into.whole("canvas"))
    return given - len(cloud)


def _reach(sites: Sites, room: int) -> float:
    """How far out, as a share of the extent, the sites that fit go. Infinite if all fit."""
    if sites.total <= room:
        return np.inf
    return float(np.partition(np.hypot(*sites.positions().T), room)[room] - 2 / sites.size[0])


@kernel
def _locate(
    values: Array, corner: float, floor: float, size: float, height: float, side: int, layers: int
) -> tuple[Array, Array]:
    columns, levels = np.empty(len(values) // 5, np.int32), np.empty(len(values) // 5, np.int8)
    limit, top = np.float32(side), np.float32(layers)
    for i in range(len(columns)):
        x, y = (values[5 * i] - corner) / size, (values[5 * i + 1] - corner) / size
        z = (values[5 * i + 2] - floor) / height
        inside = (x >= 0) & (x < limit) & (y >= 0) & (y < limit) & (z >= 0) & (z < top)
        columns[i] = np.int32(y) * np.int32(side) + np.int32(x) if inside else -1
        levels[i] = np.int32(z) if inside else 0
    return columns, levels


@kernel
def _means(cloud: Array, members: Array, total: int, most: int) -> Array:
    sums, counts = np.zeros((total, 5), np.float32), np.zeros(total, np.int16)
    for i, member in enumerate(members):
        voxel = np.uint64(member)
        if member >= 0 and counts[voxel] < most:
            counts[voxel] += 1
            for column in range(5):
                sums[voxel, column] += cloud[i, column]
    for row in range(total):
        for column in range(5):
            sums[row, column] /= np.float32(counts[row])
    return sums
