"""Watching the float model: what each unit reads, and how much the model's outputs depend on it.

A layer's own error says little about its harm. So the outputs are projected on random signs and differentiated:
the mean square of that gradient is the output noise that a unit of noise at the same place would cause.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from qtf_calibration.errors import CalibrationError
from qtf_calibration.model import QuantizedModel
from qtf_calibration.modules import Unit
from qtf_calibration.objective import Batch, Objective
from qtf_calibration.signature import Tensors


class Sight(NamedTuple):
    unit: Unit
    x: Tensor
    table: Tensor | None
    """A sparse convolution's."""
    input_gradient: Tensor
    output_gradient: Tensor
    """Both gradients are zero throughout if no differentiable path leads to an output."""


Watcher = Callable[[Sight], None]


def probe(model: QuantizedModel, batch: Batch, objective: Objective, seed: int, watch: Watcher) -> None:
    """Show `watch` each unit as the backward pass reaches it, so that no gradient has to be kept."""
    generator = torch.Generator().manual_seed(seed)
    for inputs, _ in model.signature.pieces(model.signature.flatten(batch.call)):
        _probe(model, inputs, objective, generator, watch)


@torch.no_grad()
def visit_inputs(model: QuantizedModel, batch: Batch, visit: Callable[[Unit, Tensor], None]) -> None:
    """Show `visit` each unit's input as it is made: `probe` without the gradients, at a third of the cost."""
    hooks = [unit.register_forward_pre_hook(lambda own, args: visit(own, args[0])) for unit in model.units]
    _run_float(model, model.signature.flatten(batch.call), hooks)


def require_finite(unit: Unit, values: Tensor) -> None:
    if not values.sum().isfinite():
        raise CalibrationError(f"The input of {unit.name} holds NaN or infinity. Check the data and the weights.")


def _run_float(model: QuantizedModel, inputs: Tensors, hooks: list[RemovableHandle]) -> Tensors:
    try:
        with model.in_float():
            return model.run(inputs)
    finally:
        for hook in hooks:
            hook.remove()


class _Tap(torch.autograd.Function):
    """Passes `x` on, and hands its gradient to a function. Differentiating by `anchor` reaches every tap."""

    @staticmethod
    def forward(context: Any, x: Tensor, anchor: Tensor, receive: Callable[[Tensor], None]) -> Tensor:
        context.receive = receive
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        # A square root or a norm at zero gives NaN, which says nothing about sensitivity.
        gradient = gradients[0] if gradients[0].sum().isfinite() else gradients[0].nan_to_num(0, 0, 0)
        context.receive(gradient)
        return gradient, None, None


def _probe(
    model: QuantizedModel, inputs: Tensors, objective: Objective, generator: torch.Generator, watch: Watcher
) -> None:
    anchor = torch.zeros((), requires_grad=True)
    read: dict[Unit, tuple[Tensor, Tensor | None]] = {}
    written: dict[Unit, Tensor] = {}

    def show(unit: Unit, gradient: Tensor) -> None:
        watch(Sight(unit, *read.pop(unit), gradient, written.pop(unit)))

    def before(unit: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        require_finite(unit, args[0].detach())
        read[unit] = args[0].detach(), args[2] if len(args) > 2 else None
        return _Tap.apply(args[0], anchor, lambda gradient: show(unit, gradient)), *args[1:]

    def after(unit: Any, _: Any, y: Tensor) -> Any:
        written[unit] = y.new_zeros(()).expand(y.shape)
        return _Tap.apply(y, anchor, lambda gradient: written.__setitem__(unit, gradient))

    hooks = [unit.register_forward_pre_hook(before) for unit in model.units]
    hooks += [unit.register_forward_hook(after) for unit in model.units]
    with torch.enable_grad():
        projection = _project(_run_float(model, inputs, hooks), objective, generator)
    if projection.requires_grad:
        torch.autograd.grad(projection, anchor, allow_unused=True)
    with torch.no_grad():
        for unit, (x, _) in list(read.items()):
            show(unit, torch.zeros_like(x))


def _project(outputs: Tensors, objective: Objective, generator: torch.Generator) -> Tensor:
    """Scaled so that the squared gradients add up to a noise-to-signal ratio."""
    reference = {name: value.detach() for name, value in outputs.items()}
    signals = objective.powers(reference, reference)[1]
    total = signals.new_zeros(())
    for (name, factor), signal in zip(objective.factors(reference).items(), signals, strict=True):
        if signal > 0:
            signs = torch.randint(2, outputs[name].shape, generator=generator).to(signal) * 2 - 1
            total = (
                total + (outputs[name].where(factor != 0, 0) * signs * factor).sum() / (signal * len(signals)).sqrt()
            )
    return total
