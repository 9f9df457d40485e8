"""Comparing outputs that follow a top-k selection, whose row order any noise can change.

The outputs of one selection are reordered together, so rows that are shuffled against each other do not match.
"""

from collections.abc import Mapping

import numpy as np

from qtf_engines.arrays import Array, Tensors

_BLOCK_ROWS = 256


def find_row_permutations(actual: Tensors, expected: Tensors, row_counts: Mapping[str, int]) -> Tensors:
    """For each output with a row axis, return indices into the flat `actual` that put it in the order of `expected`.

    `row_counts` gives each unordered output's k. Its row axis is the first of that length, after any batch axis.
    """
    groups: dict[tuple[int, ...], Tensors] = {}
    for name, row_count in row_counts.items():
        shape = expected[name].shape
        axes = [axis for axis in (*range(1, len(shape)), 0) if shape[axis : axis + 1] == (row_count,)]
        if axes and expected[name].size:
            batch_size = shape[0] if axes[0] else 1
            indices = np.arange(expected[name].size).reshape(shape)
            by_row = np.moveaxis(indices, axes[0], min(axes[0], 1)).reshape(batch_size, row_count, -1)
            groups.setdefault((batch_size, row_count), {})[name] = by_row
    permutations = {}
    for group in groups.values():
        features = [_normalize_pair(actual[name], expected[name], indices) for name, indices in group.items()]
        actual_rows, expected_rows = (np.concatenate(side, axis=2) for side in zip(*features, strict=True))
        matches = np.stack(list(map(_match_rows, actual_rows, expected_rows)))
        for name, indices in group.items():
            permutation = np.empty(indices.size, np.int64)
            permutation[indices] = np.take_along_axis(indices, matches[..., None], axis=1)
            permutations[name] = permutation.reshape(expected[name].shape)
    return permutations


def align_rows(actual: Tensors, expected: Tensors, row_counts: Mapping[str, int]) -> Tensors:
    """Return `actual` with the rows of its unordered outputs in the order of `expected`."""
    permutations = find_row_permutations(actual, expected, row_counts)
    return actual | {name: actual[name].ravel()[indices] for name, indices in permutations.items()}


def _normalize_pair(actual: Array, expected: Array, indices: Array) -> tuple[Array, Array]:
    """Give each output about the same weight in the distance between two rows."""
    first, second = (
        np.nan_to_num(item.ravel()[indices].astype(np.float64), False, 0, 0, 0) for item in (actual, expected)
    )
    mean = second.mean(axis=1, keepdims=True)
    scale = np.sqrt(np.square(second - mean).sum(axis=2).mean()) + 1e-30
    return (first - mean) / scale, (second - mean) / scale


def _match_rows(actual: Array, expected: Array) -> Array:
    """For each expected row, the index of an actual one. Nearest pairs go first, and no row is used twice."""
    matches = np.empty(len(expected), np.int64)
    unmatched, unused = np.arange(len(expected)), np.arange(len(actual))
    while len(unmatched):
        candidates = actual[unused]
        norms = np.square(candidates).sum(axis=1)
        blocks = np.array_split(expected[unmatched], -(-len(unmatched) // _BLOCK_ROWS))
        nearest = np.concatenate([(norms - 2 * block @ candidates.T).argmin(axis=1) for block in blocks])
        distances = np.square(expected[unmatched] - candidates[nearest]).sum(axis=1)
        # Identical rows, such as padding, keep their index, or each pass would match only one of them.
        own = np.searchsorted(unused, unmatched).clip(max=len(unused) - 1)
        nearest = np.where(np.square(expected[unmatched] - candidates[own]).sum(axis=1) <= distances, own, nearest)
        order = np.argsort(distances, kind="stable")
        taken, first = np.unique(nearest[order], return_index=True)
        matches[unmatched[order[first]]] = unused[taken]
        unmatched, unused = np.delete(unmatched, order[first]), np.delete(unused, taken)
    return matches
