"""Quantization-aware training: Algorithm 1's step 4, run as Algorithm 2's steps 2 and 3."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qtf_calibration import ranks
from qtf_calibration.descent import Descent
from qtf_calibration.faults import first_fault
from qtf_calibration.model import QuantizedModel
from qtf_calibration.modules import Layer, Quantizer
from qtf_calibration.objective import Judged, Objective, noise_ratio
from qtf_calibration.operation import as_rows
from qtf_calibration.outliers import refresh_ratios
from qtf_calibration.progress import Progress, silently
from qtf_calibration.signature import Tensors

_SEARCH_SHARE = 0.2
_REFRESHES = 4
_DISTILLATION = 1000.0
"""Against the task loss divided by its running mean. At 30 dB the two are equal."""
_QUANTIZATION = 0.1
_SCALE_RATE = 3.0


def lr_for_width(lr_at_8_bits: float, bits: int) -> float:
    """Moves a weight by the same share of a rounding step at any width."""
    return lr_at_8_bits * 2.0 ** (8 - bits)


def fine_tune(
    trainer: "Trainer",
    batches: Iterator[Judged],
    *,
    progress: Progress = silently,
    after_step: Callable[[], None] = lambda: None,
) -> None:
    """Take the trainer's remaining steps. `batches` are this rank's, from its next step on."""
    searching = int(_SEARCH_SHARE * trainer.steps)
    with trainer:
        for step in progress(range(len(trainer.losses), trainer.steps), "Fine-tuning"):
            if step < searching:
                # Step 2: train on both losses, and refresh the outlier channels and their ratios without gradients.
                inputs = trainer.step(batches, with_quantization_loss=True)
                if step % max(searching // _REFRESHES, 1) == 0:
                    for quantizer, x in inputs.items():
                        refresh_ratios(quantizer, as_rows(x, quantizer.axis))
                    ranks.adopt(trainer.model.learned().values())
            else:
                # Step 3: fix them, and fine-tune.
                trainer.step(batches)
            after_step()


class Trainer:
    """Within its `with` block, the model's quantized weights, biases and activation scales learn."""

    def __init__(self, model: QuantizedModel, objective: Objective, steps: int, lr: float, own_batches: int = 1):
        """`lr` is relative: to its output channel's range for a weight, and to itself for a scale.

        Each step takes `own_batches` on each rank.
        """
        self.model, self.steps, self._own_batches = model, steps, own_batches
        layers = [layer for layer in model.layers if layer.quantizing]
        groups = [
            ([layer.steps for layer in layers], lr * model.quantizers[0].top, 0.0),
            *(([layer.output_at_centre], lr * _largest_product(layer), 0.0) for layer in layers),
            ([item.log_scale for item in model.quantizers if item.active], lr * _SCALE_RATE, 0.0),
        ]
        self.descent, self._loss = Descent(groups, steps), _Loss(model, objective)
        self.losses: list[float] = []

    def __enter__(self) -> "Trainer":
        self.model.requires_grad_(True)
        # An input's range is the sensor's own, and learning it would cost a backward pass through the first layer.
        for node in self.model.graph.graph.find_nodes(op="placeholder"):
            for reader in node.users:
                if reader.op == "call_module" and len(reader.args) == 1:
                    self.model.graph.get_submodule(reader.target).requires_grad_(False)
        self._parallel, self._gradients = ranks.parallel(self._loss), torch.enable_grad()
        self._gradients.__enter__()
        self._hooks = [unit.register_forward_hook(_zero_nonfinite_gradients) for unit in self.model.units]
        return self

    def __exit__(self, *failure: Any) -> None:
        self._gradients.__exit__(*failure)
        for hook in self._hooks:
            hook.remove()
        del self._parallel
        self.model.requires_grad_(False).zero_grad()

    def step(self, batches: Iterator[Judged], *, with_quantization_loss: bool = False) -> dict[Quantizer, Tensor]:
        """With the quantization loss, returns what the quantizers that can have ratios read of the first batch."""
        taken: list[Judged] = []
        inputs: dict[Quantizer, Tensor] = {}

        def losses() -> Iterator[Tensor]:
            for batch in islice(batches, self._own_batches):
                taken[:] = [batch]
                yield self._parallel(batch, with_quantization_loss) / self._own_batches
                inputs.update(self._loss.inputs | inputs)

        def diagnose() -> str:
            return first_fault(self.model, lambda: self.model.run(taken[0].inputs))

        self.losses.append(self.descent.minimize(losses(), diagnose))
        return inputs

    def state(self) -> Tensors:
        """With `losses`, all that is needed to go on."""
        moments = {f"optimizer.{name}": value for name, value in self.descent.moments().items()}
        return self.model.state() | moments | {"task_losses": self._loss.task_losses}

    def restore(self, losses: list[float], state: Tensors) -> None:
        self.losses, self._loss.task_losses = losses, state["task_losses"]
        self.model.restore({name: state[name] for name in self.model.state()})
        moments = {name.removeprefix("optimizer."): state[name] for name in state.keys() - self.model.state().keys()}
        del moments["task_losses"]
        self.descent.restore(len(losses), moments)


class _Loss(nn.Module):
    """Distillation from the float model, plus the task loss where there are labels."""

    def __init__(self, model: QuantizedModel, objective: Objective) -> None:
        super().__init__()
        self.model, self._objective = model, objective
        self.task_losses = torch.zeros(2, dtype=torch.float64)
        """The sum of their magnitudes so far, and their number."""
        self.inputs: dict[Quantizer, Tensor] = {}

    def forward(self, batch: Judged, with_quantization_loss: bool) -> Tensor:
        with _watching(self.model.quantizers if with_quantization_loss else ()) as seen:
            outputs = self.model.run(batch.inputs)
        self.inputs = {quantizer: x.detach() for quantizer, (x, _) in seen.items() if quantizer.freedom}
        loss = _DISTILLATION * noise_ratio(self._objective.powers(outputs, batch.reference))
        if (task := self._objective.task_loss(self.model, outputs, batch.target)) is not None:
            loss = loss + task / self._running_mean(abs(task.item()))
        if seen:
            loss = loss + _QUANTIZATION * _quantization_loss(seen)
        # If no differentiable path leads to an output, the step changes nothing.
        return loss if loss.requires_grad else loss.requires_grad_()

    def _running_mean(self, value: float) -> float:
        """As if the ranks had taken their batches in turn."""
        added = torch.tensor([[item, 1.0] for item in ranks.gathered(value)], dtype=torch.float64)
        totals = self.task_losses + added.cumsum(dim=0)
        self.task_losses, (total, count) = totals[-1], totals[ranks.rank()].tolist()
        return float(total / count) or 1.0


def _zero_nonfinite_gradients(_unit: nn.Module, _inputs: Any, output: Tensor) -> None:
    """A root at zero, or the branch that `where` discards, has a NaN or infinite gradient though the loss is finite."""
    if output.requires_grad:
        output.register_hook(lambda gradient: None if gradient is None else gradient.nan_to_num(0, 0, 0))


def _largest_product(layer: Layer) -> float:
    """Of a weight and an input: a yardstick for the bias that does not depend on the data's units."""
    return float(layer.weight_scale.mean() * layer.quantizer.scale.detach()) * layer.quantizer.top**2


_Seen = dict[Quantizer, tuple[Tensor, Tensor]]


@contextmanager
def _watching(quantizers: Iterable[Quantizer]) -> Iterator[_Seen]:
    """Collects each active quantizer's input and output."""
    seen: _Seen = {}

    def keep(quantizer: Any, args: tuple[Tensor], out: Tensor) -> None:
        seen[quantizer] = args[0], out

    hooks = [item.register_forward_hook(keep) for item in quantizers if item.active]
    try:
        yield seen
    finally:
        for hook in hooks:
            hook.remove()


def _quantization_loss(seen: _Seen) -> Tensor:
    """The mean of the quantizers' normalised squared errors."""
    # Worked out again in the backward pass, or every tensor's error would be kept until then.
    errors = [checkpoint(_squared_error, quantizer, *pair, use_reentrant=False) for quantizer, pair in seen.items()]
    return torch.stack(errors).mean()


def _squared_error(quantizer: Quantizer, x: Tensor, rounded: Tensor) -> Tensor:
    exact = quantizer.balanced(x.detach().movedim(quantizer.axis, -1))
    error = rounded.movedim(quantizer.axis, -1) - exact
    return error.square().sum() / exact.detach().square().sum().clamp(min=1e-30)
