"""The first thing that each ray from one point hits, among upright blocks and the ground at z = 0."""

import numpy as np

from qtf_engines.arrays import Array, kernel

GROUND, NOTHING = -1, -2
MAX_RANGE = 100.0
_SECTORS = 1024


@kernel
def _sector(x: float, y: float) -> int:
    """Grows with the azimuth, like arctan2 but several times cheaper."""
    turn = y / (abs(x) + abs(y) + 1e-12)
    return int(((2 - turn if x < 0 else turn) + 1) * (_SECTORS / 4)) % _SECTORS


@kernel
def _index(origin: Array, blocks: Array) -> tuple[Array, Array, Array]:
    """Per sector, how many blocks reach into it and which, nearest first. Per block, how `origin` sees it."""
    seen = np.empty((len(blocks), 5))
    for i in range(len(blocks)):
        x, y, cos, sin, half_length, half_width, bottom, top = blocks[i]
        along = (origin[0] - x) * cos + (origin[1] - y) * sin
        across = (origin[1] - y) * cos - (origin[0] - x) * sin
        near = np.hypot(max(abs(along) - half_length, 0.0), max(abs(across) - half_width, 0.0)) + 1e-9
        far = np.hypot(abs(along) + half_length, abs(across) + half_width)
        low, high = bottom - origin[2], top - origin[2]
        seen[i] = along, across, near, min(low / near, low / far), max(high / near, high / far)
    counts = np.zeros(_SECTORS, np.int32)
    members = np.empty((_SECTORS, len(blocks)), np.uint32)
    for i in np.argsort(seen[:, 2]):
        if seen[i, 2] > MAX_RANGE:
            break
        x, y, cos, sin, half_length, half_width, _, _ = blocks[i]
        middle, first, last = _sector(x - origin[0], y - origin[1]), 0, 0
        for a in (-half_length, half_length):
            for b in (-half_width, half_width):
                corner = _sector(x + a * cos - b * sin - origin[0], y + a * sin + b * cos - origin[1])
                step = (corner - middle + _SECTORS // 2) % _SECTORS - _SECTORS // 2
                first, last = min(first, step), max(last, step)
        for step in range(first, last + 1):
            sector = (middle + step) % _SECTORS
            members[sector, counts[sector]] = i
            counts[sector] += 1
    return counts, members, seen


@kernel
def cast(origin: Array, directions: Array, blocks: Array) -> tuple[Array, Array, Array]:
    """For (n, 3) unit directions: the distance, the block's row or GROUND or NOTHING, and the face.

    Faces 0, 1 and 2 are a block's ends, sides and top or bottom. `blocks` is as `World.blocks` gives it.
    """
    counts, members, seen = _index(origin, blocks)
    distances, hits = np.empty(len(directions)), np.empty(len(directions), np.int32)
    faces = np.empty(len(directions), np.int8)
    for ray in range(len(directions)):
        x, y, z = directions[ray, 0], directions[ray, 1], directions[ray, 2]
        best, hit, face = MAX_RANGE, NOTHING, 2
        if z < 0 and -origin[2] / z < best:
            best, hit = -origin[2] / z, GROUND
        sector, slope = _sector(x, y), z / np.sqrt(x * x + y * y)
        for k in range(counts[sector]):
            i = members[sector, k]
            if seen[i, 2] > best:
                break
            if slope < seen[i, 3] or slope > seen[i, 4]:
                continue
            along = 1 / (x * blocks[i, 2] + y * blocks[i, 3])
            across = 1 / (y * blocks[i, 2] - x * blocks[i, 3])
            a0, a1 = (-blocks[i, 4] - seen[i, 0]) * along, (blocks[i, 4] - seen[i, 0]) * along
            b0, b1 = (-blocks[i, 5] - seen[i, 1]) * across, (blocks[i, 5] - seen[i, 1]) * across
            c0, c1 = (blocks[i, 6] - origin[2]) / z, (blocks[i, 7] - origin[2]) / z
            enter = max(min(a0, a1), min(b0, b1), min(c0, c1))
            if 0 < enter < best and enter <= min(max(a0, a1), max(b0, b1), max(c0, c1)):
                best, hit = enter, i
                face = 0 if enter == min(a0, a1) else 1 if enter == min(b0, b1) else 2
        distances[ray], hits[ray], faces[ray] = best, hit, face
    return distances, hits, faces
