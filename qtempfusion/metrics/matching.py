"""Which boxes count, and which prediction answers which label."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qtempfusion.data.annotations import Annotations
from qtempfusion.data.taxonomy import BICYCLE_RACK
from qtf_engines.arrays import Array, kernel
from qtf_engines.boxes import Boxes

CLASS_RANGES = {
    "car": 50,
    "truck": 50,
    "bus": 50,
    "trailer": 50,
    "construction_vehicle": 50,
    "pedestrian": 40,
    "motorcycle": 40,
    "bicycle": 40,
    "traffic_cone": 30,
    "barrier": 30,
}
MATCH_DISTANCES = (0.5, 1.0, 2.0, 4.0)
ERROR_DISTANCE = 2.0
ERRORS = ("trans_err", "scale_err", "orient_err", "vel_err", "attr_err")


@dataclass(frozen=True)
class ClassMatches:
    """One class's predictions, best first. Samples are numbered in the order that they were given."""

    scores: Array
    samples: Array
    hits: Array
    """(MATCH_DISTANCES, predictions) bool."""
    errors: Array
    """(ERRORS, predictions) for the hits at `ERROR_DISTANCE`; NaN elsewhere and where a label cannot say."""
    label_samples: Array

    def repeated(self, times: Array) -> "ClassMatches":
        """As if sample i had been given times[i] times."""
        rows = np.repeat(np.arange(len(self.scores)), times[self.samples])
        labels = np.repeat(self.label_samples, times[self.label_samples])
        return ClassMatches(self.scores[rows], self.samples[rows], self.hits[:, rows], self.errors[:, rows], labels)


Matches = dict[str, ClassMatches]


class Counted(NamedTuple):
    """One sample's boxes that the benchmark counts."""

    boxes: Boxes
    classes: Array
    """As positions in `CLASS_RANGES`."""
    distances: Array


def counted(boxes: Boxes, annotations: Annotations, ego: Array) -> Counted:
    known = boxes.name[:, None] == np.array(list(CLASS_RANGES))
    classes, distances = known.argmax(axis=1), np.sqrt(((boxes.centre[:, :2] - ego) ** 2).sum(axis=1))
    keep = distances < known @ list(CLASS_RANGES.values())
    for rack in np.flatnonzero(annotations.boxes.name == BICYCLE_RACK):
        keep &= ~(np.isin(boxes.name, ("bicycle", "motorcycle")) & annotations.contains(int(rack), boxes.centre))
    return Counted(boxes[keep], classes[keep], distances[keep])


def match(found: Sequence[Counted], labels: Sequence[Counted], band: tuple[float, float] = (0, np.inf)) -> Matches:
    """Of the boxes whose distance from the ego is in `band`."""
    (guesses, guess_classes, guess_samples), (truths, classes, samples) = _flatten(found, band), _flatten(labels, band)
    # Of equal scores the benchmark takes the later box first.
    order = np.argsort(guesses.score, kind="stable")[::-1]
    matches = {}
    for index, name in enumerate(CLASS_RANGES):
        rows, own = order[guess_classes[order] == index], classes == index
        matches[name] = match_class(name, guesses[rows], guess_samples[rows], truths[own], samples[own])
    return matches


def _flatten(samples: Sequence[Counted], band: tuple[float, float]) -> tuple[Boxes, Array, Array]:
    """The boxes, their classes with -1 outside the band, and their samples."""
    boxes, classes, distances = zip(*samples, strict=True)
    inside = np.digitize(np.concatenate(distances), band) == 1
    owners = np.repeat(np.arange(len(boxes)), list(map(len, boxes)))
    return Boxes.join(boxes), np.where(inside, np.concatenate(classes), -1), owners


def match_class(name: str, found: Boxes, samples: Array, labels: Boxes, label_samples: Array) -> ClassMatches:
    first, last = np.searchsorted(label_samples, samples), np.searchsorted(label_samples, samples, "right")
    answers = np.stack([_assign(found.centre, labels.centre, first, last, limit) for limit in MATCH_DISTANCES])
    answer = answers[MATCH_DISTANCES.index(ERROR_DISTANCE)]
    errors = np.full((len(ERRORS), len(found)), np.nan)
    period = np.pi if name == "barrier" else 2 * np.pi
    errors[:, answer >= 0] = _errors(found[answer >= 0], labels[answer[answer >= 0]], period)
    return ClassMatches(found.score, samples, answers >= 0, errors, label_samples)


@kernel
def _assign(found: Array, labels: Array, first: Array, last: Array, limit: float) -> Array:
    """In turn, each prediction takes the nearest free label of rows first[i] to last[i] within `limit`, or -1."""
    answer, taken = np.full(len(found), -1), np.zeros(len(labels), np.bool_)
    for i in range(len(found)):
        best = limit
        for j in range(first[i], last[i]):
            distance = np.sqrt((found[i, 0] - labels[j, 0]) ** 2 + (found[i, 1] - labels[j, 1]) ** 2)
            if distance < best and not taken[j]:
                best, answer[i] = distance, j
        if answer[i] >= 0:
            taken[answer[i]] = True
    return answer


def _errors(found: Boxes, labels: Boxes, period: float) -> Array:
    shared = np.minimum(found.size, labels.size).prod(axis=1)
    return np.stack(
        [
            np.linalg.norm(found.centre[:, :2] - labels.centre[:, :2], axis=1),
            1 - shared / (found.size.prod(axis=1) + labels.size.prod(axis=1) - shared),
            np.abs((labels.yaw - found.yaw + period / 2) % period - period / 2),
            np.linalg.norm(found.velocity - labels.velocity, axis=1),
            np.where(labels.attribute == "", np.nan, labels.attribute != found.attribute),
        ]
    )
