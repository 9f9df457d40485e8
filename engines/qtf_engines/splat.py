"""The tables of lift-splat pooling, and the LiDAR depth image that guides it.

Each pooling cell is the sum, over the frustum points in it, of a depth probability times a feature. At one depth, a
column of the feature map is an almost vertical line, so its rows fall into a few cells, in runs. The network sums
each run with one small matrix product per column, and then gathers the runs of each cell. That is exact, and moves
several times less data than gathering every point.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from qtf_engines.arrays import Array, kernel
from qtf_engines.frame import Camera
from qtf_engines.images import projection
from qtf_engines.layout import Buffers
from qtf_engines.spec import CameraSpec, DepthLift, GridSpec

_PIXEL_CENTRE = 0.0
"""BEVFusion scales image coordinates with no half-pixel term."""
_NEAREST = 1e-5
_BLOCK = 1024


def write_depth(cloud: Array, camera: Camera | None, global_from_grid: Array, spec: CameraSpec, out: Array) -> None:
    """(height, width): the camera z of the last point that falls on each pixel, or 0."""
    out[:] = 0
    if camera:
        _draw(cloud.reshape(-1), projection(camera, spec, global_from_grid, _PIXEL_CENTRE), out)


def write_pooling(
    cameras: Sequence[Camera | None],
    global_from_grid: Array,
    spec: CameraSpec,
    lift: DepthLift,
    grid: GridSpec,
    into: Buffers,
) -> int:
    """Returns how many runs, the farthest, were dropped to fit the capacities."""
    side, (rows, columns) = grid.cells * lift.per_cell, spec.feature_size
    rays = np.stack([_rays(camera, global_from_grid, spec, grid.extent, side) for camera in cameras])
    depths = lift.first_depth + lift.depth_step * np.arange(lift.bins)
    found, ends = _find_runs(rays, depths, *lift.z_range, rows, columns, side)
    slots = max(int(np.diff(ends).max()), 1)
    runs, spans = into.whole("runs", slots), into.whole("spans", slots)
    cells, counts = _list_runs(found, ends, side * side, runs, spans)

    widths = [*lift.widths[:-1], lift.widths[-1] if into.padded else max(lift.widths[-1], int(counts.max()))]
    names = [f"pool_{index}" for index in range(len(widths))]
    rooms = np.array([into.room(name) for name in names])
    pools, places, used = _choose_pools(counts, _nearest_first(side), np.array(widths), rooms)
    tables = tuple(into.rows(*arguments) for arguments in zip(names, used, widths, strict=True))
    first_rows = np.cumsum([1, *(rooms if into.padded else np.maximum(used, 1))])
    return int(ends[-1]) - _fill_pools(cells, pools, places, tables, first_rows, into.whole("lift").reshape(-1))


def _rays(camera: Camera | None, global_from_grid: Array, spec: CameraSpec, extent: float, side: int) -> Array:
    """3 x 4, from a feature's (column * z, row * z, z, 1) to x and y in pooling cells, and z in metres."""
    if camera is None:
        return np.full((3, 4), np.nan)
    image_from_grid = np.vstack([projection(camera, spec, global_from_grid, _PIXEL_CENTRE), [0, 0, 0, 1]])
    rows, columns = spec.feature_size
    image_from_feature = np.diag([(spec.width - 1) / (columns - 1), (spec.height - 1) / (rows - 1), 1, 1])
    per_metre = side / (2 * extent)
    cells_from_grid = np.array([[per_metre, 0, 0, side / 2], [0, per_metre, 0, side / 2], [0, 0, 1, 0]])
    return np.asarray(cells_from_grid @ np.linalg.inv(image_from_grid) @ image_from_feature)


@cache
def _nearest_first(side: int) -> Array:
    """In square rings, which keeps the cells of a ring near each other in memory."""
    rings = np.abs(2 * np.indices((side, side)) - (side - 1)).max(axis=0)
    return np.argsort(rings.ravel() // 8, kind="stable").astype(np.uint32)


@kernel
def _draw(values: Array, m: Array, out: Array) -> None:
    (height, width), flat, (across, down, ahead) = out.shape, out.reshape(-1), (_row(m, 0), _row(m, 1), _row(m, 2))
    pixels, depths = np.empty(_BLOCK, np.int32), np.empty(_BLOCK, np.float32)
    for start in range(0, len(values), 5 * _BLOCK):
        block = values[start : start + 5 * _BLOCK]
        for i in range(len(block) // 5):  # no branches, so that it compiles to vector instructions
            point = block[5 * i], block[5 * i + 1], block[5 * i + 2]
            depth = _apply(ahead, point)
            u, v = _apply(across, point) / depth, _apply(down, point) / depth
            seen = (depth > _NEAREST) & (u >= 0) & (u < width) & (v >= 0) & (v < height)
            pixels[i], depths[i] = np.int32(v) * np.int32(width) + np.int32(u) if seen else -1, depth
        for i in range(len(block) // 5):
            if pixels[i] >= 0:
                flat[pixels[i]] = depths[i]


@kernel
def _row(m: Array, row: int) -> tuple[float, ...]:
    return m[row, 0], m[row, 1], m[row, 2], m[row, 3]


@kernel
def _apply(row: tuple[float, ...], point: tuple[float, ...]) -> float:
    return row[0] * point[0] + row[1] * point[1] + row[2] * point[2] + row[3]


@kernel
def _find_runs(
    rays: Array, depths: Array, low: float, high: float, rows: int, columns: int, side: int
) -> tuple[Array, Array]:
    """Each run's ray bin, span and cell, by image column and then depth; and where each column's runs end."""
    found = np.empty((len(rays) * columns * len(depths) * rows + 1, 3), np.int32)  # only the used pages are touched
    ends, cells, count = np.zeros(len(rays) * columns + 1, np.int64), np.full(rows + 1, -2, np.int32), 0
    for line in range(len(rays) * columns):
        m, column = rays[line // columns], line % columns
        for index, depth in enumerate(depths):
            x0, y0 = (m[0, 0] * column + m[0, 2]) * depth + m[0, 3], (m[1, 0] * column + m[1, 2]) * depth + m[1, 3]
            z0 = (m[2, 0] * column + m[2, 2]) * depth + m[2, 3]
            dx, dy, dz = m[0, 1] * depth, m[1, 1] * depth, m[2, 1] * depth
            for row in range(rows):
                x, y, z = x0 + dx * row, y0 + dy * row, z0 + dz * row
                # Truncated towards zero as BEVFusion does, so the first row and column of cells are twice as wide.
                inside = (x > -1) & (x < side) & (y > -1) & (y < side) & (z > low) & (z < high)
                cells[row] = np.int32(y) * side + np.int32(x) if inside else -1
            first = 0
            while first < rows:
                end = rows if cells[first] == cells[rows - 1] >= 0 else first + 1
                while cells[end] == cells[first]:
                    end += 1
                found[count, 0], found[count, 1] = 1 + line * len(depths) + index, first * (rows + 1) + end
                found[count, 2] = cells[first]
                count += cells[first] >= 0
                first = end
        ends[line + 1] = count
    return found, ends


@kernel
def _list_runs(found: Array, ends: Array, area: int, runs: Array, spans: Array) -> tuple[Array, Array]:
    """Returns each slot's cell, or -1, and each cell's number of runs."""
    cells, counts = np.full(runs.shape, -1, np.int32), np.zeros(area, np.int32)
    runs[:], spans[:] = 0, 0
    for line in range(len(runs)):
        own = found[ends[line] : ends[line + 1]][: runs.shape[1]]
        for slot in range(len(own)):
            runs[line, slot], spans[line, slot], cells[line, slot] = own[slot, 0], own[slot, 1], own[slot, 2]
            counts[own[slot, 2]] += 1
    return cells.reshape(-1), counts


@kernel
def _choose_pools(counts: Array, order: Array, widths: Array, rooms: Array) -> tuple[Array, Array, Array]:
    """Each cell's table, or -1, and its row there; and how many rows of each table are used."""
    pools, places = np.full(len(counts), -1, np.int8), np.zeros(len(counts), np.int32)
    used = np.zeros(len(widths), np.int64)
    for cell in order:
        for pool in range(len(widths) if counts[cell] else 0):
            if min(counts[cell], widths[-1]) <= widths[pool] and used[pool] < rooms[pool]:
                pools[cell], places[cell] = pool, used[pool]
                used[pool] += 1
                break
    return pools, places, used


@kernel
def _fill_pools(
    cells: Array, pools: Array, places: Array, tables: tuple[Array, ...], first_rows: Array, lift: Array
) -> int:
    """Returns how many runs found a place."""
    filled, placed = np.zeros(len(pools), np.int32), 0
    for pool, table in enumerate(tables):
        table[:] = 0
        for run, cell in enumerate(cells):
            if cell >= 0 and pools[cell] == pool and filled[cell] < table.shape[1]:
                table[places[cell], filled[cell]] = run + 1
                filled[cell] += 1
                placed += 1
    for cell in range(len(pools)):
        lift[cell] = first_rows[pools[cell]] + places[cell] if pools[cell] >= 0 else 0
    return placed
