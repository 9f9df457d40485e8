"""How sure the difference between two scores is."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qtempfusion.metrics.tally import Tally

_DRAWS = 400
MIN_SCENES = 5
"""Resampling fewer scenes says too little about the spread."""


class Interval(NamedTuple):
    low: float
    high: float


def difference_interval(first: Tally, second: Tally, scenes: Sequence[Sequence[str]]) -> Interval | None:
    """A paired 95% bootstrap interval for the first's NDS or mIoU minus the second's, or None for too few scenes.

    Whole scenes are redrawn, because the frames of one scene show the same objects.
    """
    count = len(scenes)
    if count < MIN_SCENES:
        return None
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _DRAWS)
    scene_of = {sample: index for index, samples in enumerate(scenes) for sample in samples}
    own, other = (np.array([scene_of[sample] for sample in tally.samples]) for tally in (first, second))
    differences = [first.scores(draw[own]).headline - second.scores(draw[other]).headline for draw in draws]
    return Interval(*np.quantile(differences, [0.025, 0.975]).tolist())
