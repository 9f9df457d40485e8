"""What quantization is judged by: the distance from the float model's outputs, and the task's own loss."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtf_calibration import ranks
from qtf_calibration.model import QuantizedModel
from qtf_calibration.signature import Call, Tensors

_TINY = 1e-30
_EXACT_DB = 200.0


class Batch(NamedTuple):
    call: Call
    target: Any = None
    """Whatever the loss takes; None where there are no labels."""


class Judged(NamedTuple):
    """A batch with the float model's answer to it."""

    inputs: Tensors
    target: Any
    reference: Tensors


class Score(NamedTuple):
    snr: float
    """Decibels. With several outputs, from the mean of their noise-to-signal ratios."""
    loss: float | None


@dataclass(frozen=True)
class Objective:
    loss: Callable[[Any, Any], Tensor] | None = None
    """From the model's outputs and a batch's target."""
    importance: Callable[[Tensors], Tensors] | None = None
    """From the float outputs, a factor for each output's elements. In a dense map few of them matter."""
    align: Callable[[Tensors, Tensors], Tensors] | None = None
    """From the outputs and the float outputs, the former in the latter's order, for a model that sorts them."""

    def factors(self, reference: Mapping[str, Tensor]) -> Tensors:
        """For the floating-point outputs. Infinite elements, as in masked scores, count for nothing."""
        given = self.importance(dict(reference)) if self.importance else {}
        floats = {name: value for name, value in reference.items() if value.is_floating_point()}
        return {name: value.isfinite() * given.get(name, 1.0) for name, value in floats.items()}

    def powers(self, outputs: Mapping[str, Tensor], reference: Mapping[str, Tensor]) -> Tensor:
        """(2, outputs): the noise power and the signal power of each."""
        outputs, columns = self.align(dict(outputs), dict(reference)) if self.align else outputs, []
        for name, factor in self.factors(reference).items():
            pair = outputs[name] - reference[name], reference[name]
            columns.append(torch.stack([(item.where(factor != 0, 0) * factor).square().sum() for item in pair]))
        return torch.stack(columns, dim=1)

    def task_loss(self, model: QuantizedModel, outputs: Tensors, target: Any) -> Tensor | None:
        if self.loss is None or target is None:
            return None
        target = torch.utils._pytree.tree_map_only(Tensor, lambda tensor: tensor.to(model.device), target)
        return self.loss(model.signature.outputs.rebuild(outputs.values()), target)

    @torch.no_grad()
    def score(self, model: QuantizedModel, batches: Iterable[Judged | Batch]) -> Score:
        def measure(batch: Judged | Batch) -> tuple[Tensor, float | None]:
            inputs, target, reference = judge(model, batch) if isinstance(batch, Batch) else batch
            loss = self.task_loss(model, outputs := model.run(inputs), target)
            return self.powers(outputs, reference).double().cpu(), None if loss is None else float(loss)

        powers, found = zip(*ranks.mapped(measure, batches), strict=True)
        losses = [loss for loss in found if loss is not None]
        return Score(decibels(float(noise_ratio(torch.stack(powers).sum(dim=0)))), fmean(losses) if losses else None)


def noise_ratio(powers: Tensor) -> Tensor:
    """Outputs that are zero throughout have no ratio, and are left out."""
    audible = powers[1] > 0
    return (powers[0] / powers[1].clamp(min=_TINY))[audible].sum() / audible.sum().clamp(min=1)


def decibels(ratio: float) -> float:
    if not math.isfinite(ratio):
        return -_EXACT_DB
    return min(-10 * math.log10(ratio + _TINY), _EXACT_DB)


@torch.no_grad()
def judge(model: QuantizedModel, batch: Batch) -> Judged:
    inputs = model.signature.flatten(batch.call)
    with model.in_float():
        return Judged(inputs, batch.target, model.run(inputs))
