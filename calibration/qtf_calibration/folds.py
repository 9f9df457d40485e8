"""Partitions of the calibration batches, so that a choice is scored on data that its ranges have not seen."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from qtf_calibration.objective import decibels

FOLD_COUNT = 4
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def spread_indices(count: int) -> list[int]:
    """Return `range(count)` in an order of which every slice is spread evenly over the range.

    A fixed stride would alias with periodic data, such as clips whose first frame has no temporal state.
    """
    return sorted(range(count), key=lambda index: (index + 1) * _GOLDEN_RATIO % 1)


def split_folds(batch_count: int) -> list[list[int]]:
    """Return the batch indices of up to `FOLD_COUNT` nonempty folds of nearly equal size."""
    order = spread_indices(batch_count)
    fold_count = min(FOLD_COUNT, batch_count)
    bounds = (batch_count * index // fold_count for index in range(fold_count + 1))
    return [order[start:stop] for start, stop in pairwise(bounds)]


def split_holdout(batch_count: int, holdout_count: int) -> list[list[int]]:
    """Return the indices of up to `holdout_count` held-out batches, and those of the rest. One batch is one fold."""
    first, *others = split_folds(batch_count)
    if not others:
        return [first]
    return [first[:holdout_count], [index for fold in (*others, first[holdout_count:]) for index in fold]]


def pool_snr(fold_snrs: Sequence[float]) -> float:
    """Return the SNR in dB of the folds' mean noise ratio, which one badly clipped fold dominates."""
    return decibels(fmean(10 ** (-snr / 10) for snr in fold_snrs))
