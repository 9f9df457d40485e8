"""The occupied sites of a 3D grid, and the tables that convolve them.

Sites are numbered by y, then x, then z. A bitmap marks the occupied columns, and one word for each of those marks
its layers, so a site's number is found by counting bits: no hashing or sorting, and all of it fits in the cache.
"""

from typing import NamedTuple

import numpy as np

from qtf_engines.arrays import Array, count_bits, kernel
from qtf_engines.spec import SparseStep

_Axes = tuple[int, int, int]
SUBMANIFOLD = SparseStep((3, 3, 3), (1, 1, 1), (1, 1, 1))


class Sites(NamedTuple):
    size: Array
    """Of the grid, along x, y and z."""
    bitmap: Array
    """Bit y * width + x is set for an occupied column."""
    ranks: Array
    """How many columns come before each word of the bitmap."""
    columns: Array
    """y * width + x, in order."""
    layers: Array
    """For each column, bit z is set for a site."""
    starts: Array
    """Each column's first site, and last the number of sites."""

    @property
    def total(self) -> int:
        return int(self.starts[-1])

    def positions(self) -> Array:
        """(total, 2): x and y of each site's middle, with the grid's edges at -1 and 1."""
        y, x = np.divmod(np.repeat(self.columns, np.diff(self.starts)), self.size[0])
        return np.asarray((np.stack([x, y], axis=1) + 0.5) * 2 / self.size[:2] - 1)


def find_sites(columns: Array, layers: Array, size: tuple[int, ...]) -> tuple[Sites, Array]:
    """From points' columns (y * width + x, or -1 for none) and layers. Also returns each point's site, or -1."""
    parts, members = _from_points(columns, layers, size[0] * size[1])
    return Sites(np.array(size), *parts), members


def strided_sites(sites: Sites, step: SparseStep) -> Sites:
    """Wherever at least one tap meets a site."""
    size = np.array(step.output_size(tuple(sites.size)))
    return Sites(size, *_strided(sites.columns, sites.layers, sites.size[0], size, *_geometry(step)))


def fill_table(outputs: Sites, inputs: Sites, step: SparseStep, table: Array) -> None:
    """For each output site and tap (x slowest, z fastest): one plus the input site there, or 0."""
    _fill_table(outputs.columns, outputs.layers, outputs.size[0], *inputs, *_geometry(step), table)


def fill_canvas(sites: Sites, canvas: Array) -> None:
    """(..., y, x, z): one plus the site there, or 0."""
    canvas[...] = 0
    _fill_canvas(sites.columns, sites.layers, canvas.reshape(-1, canvas.shape[-1]))


def _geometry(step: SparseStep) -> tuple[_Axes, _Axes, _Axes]:
    return step.kernel, step.stride, step.padding


@kernel
def _below(word: int, bit: int) -> int:
    return count_bits(word & ((1 << bit) - 1))


@kernel
def _rank(bitmap: Array, ranks: Array, column: int) -> int:
    word = np.uint64(column >> 6)
    return int(ranks[word]) + _below(bitmap[word], column & 63)


@kernel
def _running_counts(words: Array) -> Array:
    counts = np.zeros(len(words) + 1, np.int32)
    for i in range(len(words)):
        counts[i + 1] = counts[i] + count_bits(words[i])
    return counts


@kernel
def _index(columns: Array, layers: Array, area: int) -> tuple[tuple[Array, ...], Array]:
    """The fields of `Sites` after `size`, from columns and their layers as words. Also each entry's column's rank."""
    bitmap = np.zeros((area + 63) >> 6, np.int64)
    for column in columns:
        if column >= 0:
            bitmap[np.uint64(column >> 6)] |= 1 << (column & 63)
    ranks = _running_counts(bitmap)
    ordered, merged = np.empty(ranks[-1], np.int32), np.zeros(ranks[-1], np.int64)
    found = np.empty(len(columns), np.int32)
    for i, column in enumerate(columns):
        if column < 0:
            found[i] = -1
        else:
            rank = np.uint64(_rank(bitmap, ranks, column))
            found[i], ordered[rank] = rank, column
            merged[rank] |= layers[i]
    return (bitmap, ranks, ordered, merged, _running_counts(merged)), found


@kernel
def _from_points(columns: Array, layers: Array, area: int) -> tuple[tuple[Array, ...], Array]:
    parts, members = _index(columns, 1 << layers, area)
    merged, starts = parts[3], parts[4]
    for i, rank in enumerate(members):
        if rank >= 0:
            members[i] = starts[np.uint64(rank)] + _below(merged[np.uint64(rank)], layers[i])
    return parts, members


@kernel
def _strided(
    columns: Array, layers: Array, width: int, size: Array, taps: _Axes, stride: _Axes, padding: _Axes
) -> tuple[Array, ...]:
    first_x, last_x = _readers(width, size[0], taps[0], stride[0], padding[0])
    first_y, last_y = _readers(
        int(columns[-1]) // width + 1 if len(columns) else 0, size[1], taps[1], stride[1], padding[1]
    )
    first_z, last_z = _readers(63, size[2], taps[2], stride[2], padding[2])
    reach = ((1 << np.maximum(last_z - first_z + 1, 0)) - 1) << first_z
    most = len(columns) * -(-taps[0] // stride[0]) * -(-taps[1] // stride[1])
    new_columns, new_layers, count = np.empty(most, np.int32), np.empty(most, np.int64), 0
    for column, word in zip(columns, layers):  # noqa: B905
        spread = 0
        while word:
            spread |= reach[count_bits((word & -word) - 1)]
            word &= word - 1
        y = np.uint32(column) // np.uint32(width)
        x = column - y * width
        for row in range(first_y[y], last_y[y] + 1 if spread else 0):
            for across in range(first_x[x], last_x[x] + 1):
                new_columns[count], new_layers[count] = row * size[0] + across, spread
                count += 1
    return _index(new_columns[:count], new_layers[:count], size[0] * size[1])[0]


@kernel
def _readers(inputs: int, outputs: int, taps: int, stride: int, padding: int) -> tuple[Array, Array]:
    """Along one axis, the first and the last output that reads each input."""
    at = np.arange(inputs) + padding
    return np.maximum(-((taps - 1 - at) // stride), 0), np.minimum(at // stride, outputs - 1)


@kernel
def _fill_table(
    out_columns: Array,
    out_layers: Array,
    out_width: int,
    size: Array,
    bitmap: Array,
    ranks: Array,
    columns: Array,
    layers: Array,
    starts: Array,
    taps: _Axes,
    stride: _Axes,
    padding: _Axes,
    table: Array,
) -> None:
    words, firsts = np.empty(taps[0] * taps[1], np.int64), np.zeros(taps[0] * taps[1], np.int64)
    entries, at = table.reshape(-1), np.uint64(0)
    for out_column, remaining in zip(out_columns, out_layers):  # noqa: B905
        out_y = np.int64(np.uint32(out_column) // np.uint32(out_width))
        left, top = (out_column - out_y * out_width) * stride[0] - padding[0], out_y * stride[1] - padding[1]
        tap = 0
        for x in range(left, left + taps[0]):
            for y in range(top, top + taps[1]):
                words[tap] = 0
                if 0 <= x < size[0] and 0 <= y < size[1]:
                    column = y * size[0] + x
                    # Without a branch, which would be mispredicted half the time.
                    rank = np.uint64(min(_rank(bitmap, ranks, column), len(columns) - 1))
                    present = (bitmap[np.uint64(column >> 6)] >> (column & 63)) & 1
                    words[tap], firsts[tap] = (layers[rank] & -present) << padding[2], starts[rank]
                tap += 1
        while remaining:
            low = count_bits((remaining & -remaining) - 1) * stride[2]
            remaining &= remaining - 1
            for tap in range(len(words)):
                site, word = firsts[tap] + _below(words[tap], low), words[tap] >> low
                for _ in range(taps[2]):
                    site += word & 1
                    entries[at] = site & -(word & 1)
                    at, word = at + np.uint64(1), word >> 1


@kernel
def _fill_canvas(columns: Array, layers: Array, canvas: Array) -> None:
    site = 0
    for column, word in zip(columns, layers):  # noqa: B905
        for z in range(canvas.shape[1]):
            if (word >> z) & 1:
                site += 1
                canvas[column, z] = site
