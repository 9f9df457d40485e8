"""A score without labels: a quantized model's predictions, with the float model's as the ground truth."""

from collections import Counter
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from qtempfusion.metrics.matching import match_class
from qtempfusion.metrics.scores import compute_average_precisions
from qtf_engines.agreement import MIN_SCORE
from qtf_engines.boxes import Boxes
from qtf_engines.spec import OccupancyHead, Spec

MIN_REFERENCE_COUNT = 20


class AgreementScore(NamedTuple):
    value: float | None
    """From 0 to 1. None if the float model predicts nothing."""
    reference_count: int
    """The float model's confident boxes, or occupied voxels."""


class BoxAgreement:
    """nuScenes' mAP against the float model's boxes of at least `MIN_SCORE`, with no class range filter.

    The mean is over the classes that have `MIN_REFERENCE_COUNT` such boxes, or over all present if none has.
    """

    def __init__(self) -> None:
        self._references: list[Boxes] = []
        self._predictions: list[Boxes] = []

    def add_frame(self, reference: Any, prediction: Any) -> None:
        self._references.append(reference[reference.score >= MIN_SCORE])
        self._predictions.append(prediction)

    def compute_score(self) -> AgreementScore:
        references, reference_frames = _concatenate_frames(self._references)
        predictions, prediction_frames = _concatenate_frames(self._predictions)
        counts = Counter(references.name.tolist())
        order = np.argsort(-predictions.score, kind="stable")
        average_precisions: list[float] = []
        for name in [name for name, count in counts.items() if count >= MIN_REFERENCE_COUNT] or counts:
            rows, in_class = order[predictions.name[order] == name], references.name == name
            matches = match_class(
                name, predictions[rows], prediction_frames[rows], references[in_class], reference_frames[in_class]
            )
            average_precisions += compute_average_precisions(matches, stop_at_full_recall=True).values()
        return AgreementScore(min(fmean(average_precisions), 1.0) if counts else None, len(references))


def _concatenate_frames(frames: list[Boxes]) -> tuple[Boxes, Any]:
    return Boxes.join(frames), np.repeat(np.arange(len(frames)), list(map(len, frames)))


class VoxelAgreement:
    """Of the voxels that either model takes as occupied, the fraction to which both give one class."""

    def __init__(self, empty_label: int) -> None:
        self._empty_label = empty_label
        self._reference_count = self._union_count = self._equal_count = 0

    def add_frame(self, reference: Any, prediction: Any) -> None:
        occupied = reference != self._empty_label
        self._reference_count += int(occupied.sum())
        self._union_count += int((occupied | (prediction != self._empty_label)).sum())
        self._equal_count += int((occupied & (reference == prediction)).sum())

    def compute_score(self) -> AgreementScore:
        value = self._equal_count / self._union_count if self._reference_count else None
        return AgreementScore(value, self._reference_count)


def create_agreement_evaluator(spec: Spec) -> BoxAgreement | VoxelAgreement:
    return VoxelAgreement(spec.head.empty) if isinstance(spec.head, OccupancyHead) else BoxAgreement()
