"""A cloud to pillars, and the table that places pillars on the grid."""

import numpy as np

from qtf_engines.arrays import Array, kernel
from qtf_engines.layout import Buffers
from qtf_engines.spec import GridSpec, LidarSpec, Pillars, PointPillars
from qtf_engines.voxels import locate

_FULL_PILLAR = 256


def write_pillars(
    cloud: Array, pillars: Pillars | PointPillars, lidar: LidarSpec, grid: GridSpec, into: Buffers
) -> int:
    """Returns how many points, the farthest, were dropped to fit the capacity."""
    side, room = grid.cells * pillars.per_cell, into.room("pillars")
    order, starts, occupied = _sort_by_pillar(locate(cloud, grid, lidar.z_range, side, 1)[0], side * side)
    dropped = 0
    if len(occupied) > room:
        distance = np.hypot(occupied // side - (side - 1) / 2, occupied % side - (side - 1) / 2)
        nearest = occupied[np.argsort(distance, kind="stable")]
        occupied, dropped = np.sort(nearest[:room]), int(np.diff(starts)[nearest[room:]].sum())
    grouped = cloud, order, starts, occupied, side, grid.extent, *lidar.z_range
    features, canvas = into.rows("pillars", len(occupied)), into.whole("canvas")
    if isinstance(pillars, Pillars):
        _describe(*grouped, pillars.max_intensity, lidar.max_age, features)
    else:
        _decorate(*grouped, features)
    _place(occupied, side, side // canvas.shape[1], canvas[0])
    return dropped


@kernel
def _sort_by_pillar(pillar: Array, area: int) -> tuple[Array, Array, Array]:
    """A counting sort: pillar p holds the points order[starts[p] : starts[p + 1]]. Also lists the occupied ones."""
    starts = np.zeros(area + 2, np.int32)
    for p in pillar:
        if p >= 0:
            starts[np.uint64(p + 2)] += 1
    occupied, count = np.empty(area + 1, np.int64), 0
    for p in range(area):
        occupied[count] = p
        count += starts[p + 2] > 0
        starts[p + 2] += starts[p + 1]
    order = np.empty(len(pillar), np.uint32)
    for i, p in enumerate(pillar):
        if p >= 0:
            order[np.uint64(starts[np.uint64(p + 1)])] = i
            starts[np.uint64(p + 1)] += 1
    return order, starts[:-1], occupied[:count]


@kernel
def _place(occupied: Array, side: int, split: int, canvas: Array) -> None:
    canvas[:] = 0
    for row, pillar in enumerate(occupied):
        y, x = pillar // side, pillar % side
        canvas[y // split, x // split, y % split * split + x % split] = row + 1


@kernel
def _describe(
    cloud: Array,
    order: Array,
    starts: Array,
    occupied: Array,
    side: int,
    extent: float,
    low: float,
    high: float,
    max_intensity: float,
    max_age: float,
    out: Array,
) -> None:
    """x and y within the pillar, z, intensity, age, range, z above the pillar's mean, log of the point count.

    All lie in [-1, 1], so that one int8 scale suits them all. A pillar with few points repeats them.
    """
    size, slots = 2 * extent / side, np.uint32(out.shape[1])
    # Fetching the points first, in a loop that does nothing else, lets the memory reads overlap.
    for row, pillar in enumerate(occupied):
        first, count = np.uint32(starts[pillar]), np.uint32(starts[pillar + 1] - starts[pillar])
        for slot in range(slots):
            i = order[first + np.uint32(np.uint32(slot) * count) // slots]
            for column in range(5):
                out[row, slot, column] = cloud[i, column]
    one, per_side, per_height = np.float32(1), np.float32(2 / size), np.float32(2 / (high - low))
    floor, per_intensity, per_age = np.float32(low), np.float32(1 / max_intensity), np.float32(2 / max_age)
    for row, pillar in enumerate(occupied):
        x, y = np.float32((pillar % side + 0.5) * size - extent), np.float32((pillar // side + 0.5) * size - extent)
        reach = np.sqrt((x * x + y * y) * 2) / extent - 1
        fullness = min(np.log(starts[pillar + 1] - starts[pillar]) / np.log(_FULL_PILLAR), 1.0)
        total = np.float32(0)
        for slot in range(slots):
            total += out[row, slot, 2]
        mean_z = total / np.float32(slots)
        for slot in range(slots):
            z = out[row, slot, 2]
            out[row, slot, 0] = (out[row, slot, 0] - x) * per_side
            out[row, slot, 1] = (out[row, slot, 1] - y) * per_side
            out[row, slot, 2] = (z - floor) * per_height - one
            out[row, slot, 3] = np.sqrt(min(max(out[row, slot, 3] * per_intensity, one - one), one))
            out[row, slot, 4] = out[row, slot, 4] * per_age - one
            out[row, slot, 5] = reach
            out[row, slot, 6] = min(max(z - mean_z, -one), one)
            out[row, slot, 7] = fullness


@kernel
def _decorate(
    cloud: Array,
    order: Array,
    starts: Array,
    occupied: Array,
    side: int,
    extent: float,
    low: float,
    high: float,
    out: Array,
) -> None:
    """A point's five columns, then its offsets from the pillar's mean and from its centre. Unused slots are zero.

    In float32 throughout, as mmdetection3d does it: the offsets are small differences of large numbers.
    """
    size, first, anchors = np.float32(2 * extent / side), np.float32(extent / side - extent), np.empty(6, np.float32)
    for row, pillar in enumerate(occupied):
        members = order[starts[pillar] : starts[pillar + 1]][: out.shape[1]]
        for axis in range(3):
            total = np.float32(0)
            for i in members:
                total += cloud[i, axis]
            anchors[axis] = total / np.float32(len(members))
        anchors[3], anchors[4] = np.float32(pillar % side) * size + first, np.float32(pillar // side) * size + first
        anchors[5] = (low + high) / 2
        for slot, i in enumerate(members):
            for column in range(5):
                out[row, slot, column] = cloud[i, column]
            for column in range(6):
                out[row, slot, 5 + column] = cloud[i, column % 3] - anchors[column]
        out[row, len(members) :].reshape(-1)[:] = 0
