"""From matches to mAP, the five error terms and NDS."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from qtempfusion.metrics.matching import ERROR_DISTANCE, ERRORS, MATCH_DISTANCES, ClassMatches, Matches
from qtf_engines.arrays import Array

_RECALLS = np.linspace(0, 1, 101)
_FIRST_RECALL = 11
"""Recalls up to 10% are left out."""
_MIN_PRECISION = 0.1
_UNDEFINED = {"traffic_cone": ("orient_err", "vel_err", "attr_err"), "barrier": ("vel_err", "attr_err")}


@dataclass(frozen=True)
class Scores:
    """The names are the devkit's."""

    label_aps: dict[str, dict[str, float]]
    label_tp_errors: dict[str, dict[str, float]]
    """NaN where the benchmark defines no such error for the class."""

    @property
    def mean_dist_aps(self) -> dict[str, float]:
        return {name: fmean(aps.values()) for name, aps in self.label_aps.items()}

    @property
    def mean_ap(self) -> float:
        return fmean(self.mean_dist_aps.values())

    @property
    def tp_errors(self) -> dict[str, float]:
        return {key: float(np.nanmean([item[key] for item in self.label_tp_errors.values()])) for key in ERRORS}

    @property
    def tp_scores(self) -> dict[str, float]:
        return {key: max(1 - error, 0.0) for key, error in self.tp_errors.items()}

    @property
    def nd_score(self) -> float:
        return (self.mean_ap + fmean(self.tp_scores.values())) / 2

    headline, per_class = nd_score, mean_dist_aps
    """What occupancy's scores call theirs too."""

    def summary(self) -> dict[str, Any]:
        keys = ("mean_ap", "nd_score", "tp_errors", "tp_scores", "mean_dist_aps", "label_aps", "label_tp_errors")
        return {key: getattr(self, key) for key in keys}


def score(matches: Matches) -> Scores:
    return Scores(
        {name: compute_average_precisions(item) for name, item in matches.items()},
        {name: _errors(item) | dict.fromkeys(_UNDEFINED.get(name, ()), np.nan) for name, item in matches.items()},
    )


def _over_recalls(matches: ClassMatches, hits: Array, values: Array) -> Array:
    """`values`, one per prediction, at each of `_RECALLS`; zero past the highest recall reached."""
    if not hits.any():
        return np.zeros_like(_RECALLS)
    return np.asarray(np.interp(_RECALLS, hits.cumsum() / len(matches.label_samples), values, right=0))


def compute_average_precisions(matches: ClassMatches, *, stop_at_full_recall: bool = False) -> dict[str, float]:
    """By match distance. The devkit takes the precision at a recall of 1 after the last prediction of all."""
    aps = {}
    for distance, hits in zip(MATCH_DISTANCES, matches.hits, strict=True):
        if stop_at_full_recall:
            hits = hits[: np.searchsorted(hits.cumsum(), len(matches.label_samples)) + 1]
        precision = _over_recalls(matches, hits, hits.cumsum() / np.arange(1, len(hits) + 1))
        aps[str(distance)] = float((precision[_FIRST_RECALL:] - _MIN_PRECISION).clip(0).mean() / (1 - _MIN_PRECISION))
    return aps


def _errors(matches: ClassMatches) -> dict[str, float]:
    hits = matches.hits[MATCH_DISTANCES.index(ERROR_DISTANCE)]
    thresholds = np.trim_zeros(_over_recalls(matches, hits, matches.scores), "b")[_FIRST_RECALL:]
    errors = dict.fromkeys(ERRORS, 1.0)
    for key, values in zip(ERRORS, matches.errors[:, hits], strict=True):
        known = np.cumsum(~np.isnan(values))
        if len(thresholds) and known[-1]:
            running_mean = np.nancumsum(values) / np.maximum(known, 1)
            errors[key] = float(np.interp(thresholds, matches.scores[hits][::-1], running_mean[::-1]).mean())
    return errors
