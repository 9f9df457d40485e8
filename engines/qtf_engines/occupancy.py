"""Semantic Gaussians to voxels. Each adds its densities, times its bell, to the voxels within three sigma."""

import numpy as np

from qtf_engines.arrays import Array, Tensors, kernel
from qtf_engines.spec import OccupancyHead

_SIGMAS = 3.0
_HALF_CLEAR = np.log(2)
"""A voxel is empty with the probability exp(-total density)."""


def decode_occupancy(outputs: Tensors, head: OccupancyHead, lidar_from_grid: Array) -> Array:
    """uint8 in the head's shape: each voxel's class, counted from 1, or `head.empty`."""
    means, whitening, densities = (outputs[name][0] for name in ("means", "whitening", "densities"))
    move = head.index_from_lidar @ lidar_from_grid
    totals = np.zeros((np.prod(head.shape), len(head.classes)), np.float32)
    _splat(means @ move[:3, :3].T + move[:3, 3], whitening @ np.linalg.inv(move[:3, :3]), densities, head.shape, totals)
    return _classify(totals, head.empty).reshape(head.shape)


@kernel
def _reach(mean: Array, whitening: Array, shape: tuple[int, ...], voxels: Array, squares: Array) -> int:
    """Lists the flat voxels that one Gaussian reaches, and their squared distances in sigmas. Returns how many.

    The rows of `whitening` are its axes, each divided by its standard deviation. One that is not finite reaches none.
    """
    w, low, high, count = whitening, np.empty(3, np.int64), np.empty(3, np.int64), 0
    lengths, steepness = (w * w).sum(axis=1), w[0, 2] ** 2 + w[1, 2] ** 2 + w[2, 2] ** 2
    for axis in range(3):
        radius = _SIGMAS * np.sqrt(((w[:, axis] / lengths) ** 2).sum())
        if not np.isfinite(radius + mean[axis]):
            return 0
        low[axis] = min(max(np.ceil(mean[axis] - radius), 0), shape[axis])
        high[axis] = min(max(np.floor(mean[axis] + radius) + 1, 0), shape[axis])
    for i in range(low[0], high[0]):
        for j in range(low[1], high[1]):
            x, y = i - mean[0], j - mean[1]
            a, b, c = w[0, 0] * x + w[0, 1] * y, w[1, 0] * x + w[1, 1] * y, w[2, 0] * x + w[2, 1] * y
            # Up a column the squared distance is a parabola.
            shift = (a * w[0, 2] + b * w[1, 2] + c * w[2, 2]) / steepness
            least, nearest = a * a + b * b + c * c - shift * shift * steepness, mean[2] - shift
            if least < _SIGMAS**2:
                half = np.sqrt((_SIGMAS**2 - least) / steepness)
                for k in range(
                    max(int(np.ceil(nearest - half)), low[2]), min(int(np.floor(nearest + half)) + 1, high[2])
                ):
                    voxels[count] = (i * shape[1] + j) * shape[2] + k
                    squares[count] = least + steepness * (k - nearest) ** 2
                    count += 1
    return count


@kernel
def _splat(means: Array, whitening: Array, densities: Array, shape: tuple[int, ...], totals: Array) -> None:
    voxels, squares = np.empty(len(totals), np.int32), np.empty(len(totals), np.float32)
    for index in range(len(means)):
        own = densities[index]
        for n in range(_reach(means[index], whitening[index], shape, voxels, squares)):
            bell, total = np.exp(np.float32(-0.5) * squares[n]), totals[voxels[n]]
            for label in range(len(own)):
                total[label] += bell * own[label]


@kernel
def _classify(totals: Array, empty: int) -> Array:
    labels = np.full(len(totals), empty, np.uint8)
    for voxel in range(len(totals)):
        if totals[voxel].sum() > _HALF_CLEAR:
            labels[voxel] = totals[voxel].argmax() + 1
    return labels


@kernel
def touching(means: Array, whitening: Array, rows: Array) -> Array:
    """(2, pairs): a Gaussian, and the entry of `rows` at a voxel that it reaches, wherever that is not negative."""
    flat, found = rows.ravel(), []
    voxels, squares = np.empty(len(flat), np.int32), np.empty(len(flat), np.float32)
    for index in range(len(means)):
        for voxel in voxels[: _reach(means[index], whitening[index], rows.shape, voxels, squares)]:
            if flat[voxel] >= 0:
                found.append(index)
                found.append(flat[voxel])
    return np.array(found).reshape(-1, 2).T
