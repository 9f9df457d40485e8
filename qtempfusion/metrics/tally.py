"""Collecting what a model finds, sample by sample, for either kind of score."""

from typing import Any

import numpy as np

from qtempfusion.data.dataroot import Dataroot
from qtempfusion.metrics.matching import Counted, Matches, counted, match
from qtempfusion.metrics.occupancy import VoxelTally
from qtempfusion.metrics.scores import Scores, score
from qtf_engines.arrays import Array
from qtf_engines.spec import OccupancyHead, Spec

_BANDS = (0, 15), (15, 30), (30, 50)


class BoxTally:
    def __init__(self, data: Dataroot) -> None:
        self._data = data
        self.samples: list[str] = []
        self._labels: list[Counted] = []
        self._found: list[Counted] = []
        self._matches: Matches | None = None

    def add(self, sample: str, found: Any) -> None:
        annotations, ego = self._data.annotations(sample), self._data.global_from_ego(sample)[:2, 3]
        self._labels.append(counted(annotations.detectable, annotations, ego))
        self._found.append(counted(found, annotations, ego))
        self.samples.append(sample)
        self._matches = None

    def scores(self, times: Array | None = None) -> Scores:
        """As if sample i had been added times[i] times."""
        matches = self._matches = self._matches or match(self._found, self._labels)
        return score(matches if times is None else {name: item.repeated(times) for name, item in matches.items()})

    def by_distance(self) -> dict[str, dict[str, Any]]:
        """For each ring round the ego: its labels' number, the AP of each class that has any there, and their mean."""
        rings = {}
        for band in _BANDS:
            matches = match(self._found, self._labels, band)
            sizes = {name: len(item.label_samples) for name, item in matches.items()}
            aps = {name: ap for name, ap in score(matches).mean_dist_aps.items() if sizes[name]}
            mean = float(np.mean(list(aps.values()))) if aps else np.nan
            rings["{}-{} m".format(*band)] = {"labels": sum(sizes.values()), "mean_ap": mean, "mean_dist_aps": aps}
        return rings


Tally = BoxTally | VoxelTally


def tally_for(data: Dataroot, spec: Spec | None) -> Tally:
    return VoxelTally(data, spec.head) if spec and isinstance(spec.head, OccupancyHead) else BoxTally(data)
