"""Semantic occupancy's IoU and mIoU, as the SQS paper defines them."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from qtempfusion.data.dataroot import Dataroot
from qtf_engines.arrays import Array
from qtf_engines.spec import OccupancyHead


@dataclass(frozen=True)
class OccupancyScores:
    iou: float
    """Of occupied against empty."""
    per_class: dict[str, float]
    """Each one's IoU. NaN for a class that no label has, which the mean leaves out."""

    @property
    def headline(self) -> float:
        """mIoU."""
        return fmean([value for value in self.per_class.values() if not np.isnan(value)] or [0.0])

    def summary(self) -> dict[str, Any]:
        return {"iou": self.iou, "miou": self.headline, "class_ious": self.per_class}


class VoxelTally:
    def __init__(self, data: Dataroot, head: OccupancyHead) -> None:
        self._data, self._head = data, head
        self.samples: list[str] = []
        self._confusions: list[Array] = []

    def add(self, sample: str, found: Any) -> None:
        side = self._head.empty + 1
        pairs = self._data.occupancy(sample, self._head).astype(np.int32) * side + found
        self._confusions.append(np.bincount(pairs.ravel(), minlength=side**2).reshape(side, side)[1:, 1:])
        self.samples.append(sample)

    def scores(self, times: Array | None = None) -> OccupancyScores:
        """Voxels whose label is unknown do not count."""
        counts = np.tensordot(np.ones(len(self._confusions)) if times is None else times, self._confusions, 1)
        shared, labelled = counts.diagonal()[:-1], counts.sum(axis=1)[:-1]
        ious = shared / np.where(labelled, labelled + counts.sum(axis=0)[:-1] - shared, np.nan)
        iou = counts[:-1, :-1].sum() / max(counts.sum() - counts[-1, -1], 1)
        return OccupancyScores(float(iou), dict(zip(self._head.classes, ious.tolist(), strict=True)))
