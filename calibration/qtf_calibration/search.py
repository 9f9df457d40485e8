"""The grid of clipping ratios that Algorithm 1 searches."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from qtf_calibration.objective import Score

FEW_BITS = 6
"""Up to here rounding does more harm than clipping."""
_TIE_DB = 0.5


class GridPoint(NamedTuple):
    activation_clip: float
    weight_clip: float
    snr: float
    loss: float | None

    @staticmethod
    def scored(clips: tuple[float, float], score: Score) -> "GridPoint":
        return GridPoint(*clips, *score)


def grid(bits: int) -> list[tuple[float, float]]:
    """Activation and weight ratios, from no clipping down. Fewer bits gain from more."""
    if bits > FEW_BITS:
        return list(product((1.0, 0.9, 0.8, 0.65), (1.0, 0.9)))
    return list(product((1.0, 0.85, 0.7, 0.55, 0.4, 0.3), (1.0, 0.85, 0.7)))


def best_point(points: Sequence[GridPoint]) -> GridPoint:
    """Of the points whose output noise is near the least, the one with the lowest task loss, else the mildest.

    On a few frames the loss alone rewards luck, and the noise alone underrates the clipping of rare values.
    """
    floor = max(point.snr for point in points) - _TIE_DB
    return min(
        (point for point in points if point.snr >= floor),
        key=lambda point: (point.loss or 0.0, -point.activation_clip, -point.weight_clip),
    )
