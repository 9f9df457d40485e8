"""Which layers harm the output most, and which to return to float."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from qtf_calibration import ranks
from qtf_calibration.model import QuantizedModel
from qtf_calibration.modules import Layer, Unit
from qtf_calibration.probe import Sight

_NOTABLE_HARM = 0.05


class Harm:
    def __init__(self) -> None:
        self._noise: dict[Unit, float] = defaultdict(float)

    def add(self, sight: Sight) -> None:
        unit, x, table, _, gradient = sight
        if unit.quantizing:
            rounded = unit.quantizer(x)
            error = unit(x, rounded, table) - unit.float_output(x, table) if isinstance(unit, Layer) else rounded - x
            self._noise[unit] += float((error * gradient).sum(dim=unit.quantizer.axis).square().sum())

    def shares(self) -> dict[Unit, float]:
        """Each quantized unit's predicted share of the output noise, worst first."""
        noise = dict(zip(self._noise, ranks.gathered(list(self._noise.values()))[0], strict=True))  # all must agree
        total = sum(noise.values()) or 1.0
        return {unit: noise[unit] / total for unit in sorted(noise, key=noise.__getitem__, reverse=True)}


def cheap_culprits(model: QuantizedModel, harm: Mapping[Unit, float], budget: float) -> list[Unit]:
    """Layers that cause much noise for little arithmetic, within a `budget` share of all multiply-adds."""
    total = sum(layer.multiply_adds for layer in model.layers)
    costs = {unit: unit.multiply_adds / total for unit in harm if isinstance(unit, Layer)}
    left, chosen = budget - (1 - model.int8_share), []
    for unit in sorted(costs, key=lambda item: costs[item] / (harm[item] + 1e-12)):
        if harm[unit] >= _NOTABLE_HARM and costs[unit] <= left:
            chosen.append(unit)
            left -= costs[unit]
    return list[Unit](chosen)


def fit_budget(ranking: Sequence[Unit], satisfied: Callable[[], bool]) -> None:
    """Return the fewest of `ranking`'s first units to float that make `satisfied` true, then any that can go back."""

    def with_float(count: int) -> bool:
        for index, unit in enumerate(ranking):
            unit.kept_float = index < count
        return count == len(ranking) or satisfied()

    enough = 0
    while not with_float(enough):
        enough = min(2 * enough + 1, len(ranking))
    needed = bisect_left(range(enough), True, lo=enough // 2, key=with_float)
    for index, unit in enumerate(ranking):
        unit.kept_float = index < needed
    for unit in reversed(ranking[: max(needed - 1, 0)]):
        unit.kept_float = False
        unit.kept_float = not satisfied()
