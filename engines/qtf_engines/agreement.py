"""Whether two forms of one detector find the same boxes, or the same voxels."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qtf_engines.arrays import Array
from qtf_engines.boxes import Boxes
from qtf_engines.decoding import Found
from qtf_engines.spec import OccupancyHead, Spec

MIN_SCORE = 0.3
CENTRE, SIZE, YAW, SCORE = 0.2, 0.05, 0.1, 0.05
"""Metres, a share of each side, radians and score by which twins may differ."""


class Agreement(NamedTuple):
    total: int
    """Boxes with at least `MIN_SCORE`, or occupied voxels, on both sides together."""
    share: float
    """Of those, that have a twin of their class on the other side."""

    @property
    def lost(self) -> int:
        return round(self.total * (1 - self.share))


def compare(first: Mapping[str, Found], second: Mapping[str, Found], spec: Spec) -> Agreement:
    pairs = [pair for sample in first for pair in ((first[sample], second[sample]), (second[sample], first[sample]))]
    twinned = np.concatenate([twins(own, other, spec) for own, other in pairs])
    return Agreement(len(twinned), float(twinned.mean()) if len(twinned) else 1.0)


def twins(own: Found, other: Found, spec: Spec) -> Array:
    """For each of `own`'s confident boxes or occupied voxels, whether `other` has it too."""
    if isinstance(spec.head, OccupancyHead):
        return np.extract(np.asarray(own) != spec.head.empty, own == other)
    assert isinstance(own, Boxes)
    assert isinstance(other, Boxes)
    return _has_twin(own[own.score >= MIN_SCORE], other)


def _has_twin(own: Boxes, other: Boxes) -> Array:
    """Headings are compared as axes: where front and back look alike, any noise can swap them."""
    close = (
        (own.name[:, None] == other.name)
        & (np.linalg.norm(own.centre[:, None] - other.centre, axis=2) <= CENTRE)
        & (np.abs(other.size / own.size[:, None] - 1) <= SIZE).all(axis=2)
        & (np.abs(np.sin(own.yaw[:, None] - other.yaw)) <= np.sin(YAW))
        & (np.abs(own.score[:, None] - other.score) <= SCORE)
    )
    return np.asarray(close.any(axis=1))
