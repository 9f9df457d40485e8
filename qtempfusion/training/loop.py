"""The resumable loop that `train` and `pretrain` share, in one process or on every rank of `torchrun`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from qtempfusion.archive import under
from qtempfusion.data.dataroot import Dataroot, Scene
from qtempfusion.data.splits import Split
from qtempfusion.devices import has_fast_bfloat16, moved
from qtempfusion.errors import QtfError
from qtempfusion.locking import exclusive
from qtempfusion.models.image_encoder import ImageEncoder
from qtempfusion.progress import track
from qtempfusion.training.journal import Journal, discard
from qtempfusion.training.sharing import with_shared_norms
from qtf_calibration import ranks
from qtf_calibration.descent import Descent
from qtf_calibration.faults import first_fault

_WEIGHT_DECAY = 0.03
_TRANSFORMER_RATE = {False: 0.4, True: 0.05}
"""The image backbone's share of the learning rate, from scratch and from timm's weights."""
_MAX_STEPS, _MAX_OWN_FRAMES = 100_000_000, 256

Loss = Callable[[Mapping[str, Tensor], Mapping[str, Tensor]], Tensor]
"""From outputs and targets."""


class Batch(NamedTuple):
    inputs: dict[str, Tensor]
    targets: dict[str, Tensor]


class Stream(Protocol):
    states: Tensor
    """What it keeps of the outputs, which a resumed run needs again: (turns, this rank's frames of a step, ...)."""

    def batches(self, first_step: int = 0) -> Iterator[Batch]: ...

    def remember(self, outputs: Mapping[str, Tensor]) -> None: ...


class Recipe(NamedTuple):
    steps: int
    batch_size: int
    """Over all ranks."""
    lr: float
    seed: int

    def checked(self) -> "Recipe":
        count = ranks.size()
        if not (0 <= self.steps <= _MAX_STEPS and 0 <= self.seed < 2**63 - _MAX_STEPS and 0 < self.lr < torch.inf):
            raise QtfError(f"--steps must be from 0 to {_MAX_STEPS:,}, --seed 0 or more, and --lr positive.")
        if not 0 < self.batch_size <= _MAX_OWN_FRAMES * count or self.batch_size % count:
            raise QtfError(
                f"--batch-size counts the frames of all processes, so it must be a multiple of {count} "
                f"up to {_MAX_OWN_FRAMES * count}, not {self.batch_size}."
            )
        return self


def batch_size_or(given: int | None, usual: int) -> int:
    """By default the usual one, rounded up so that the ranks have equal shares."""
    return -(-usual // ranks.size()) * ranks.size() if given is None else given


@dataclass(frozen=True)
class Trained:
    checkpoint: Path
    losses: list[float]
    """One per step."""


def training_scenes(data: Dataroot, split: Split | None) -> list[Scene]:
    return data.split(split) if split else data.within("train") or data.scenes


@contextmanager
def training(
    model: nn.Module, stream: Stream, loss: Loss, recipe: Recipe, output: Path, **facts: Any
) -> Iterator[list[float]]:
    """Trains, and gives the losses to a block that writes `output`. It resumes if `recipe` and `facts` are the same."""
    device = next(model.parameters()).device
    unfinished, logs = (output.with_name(f"{output.name}.{suffix}") for suffix in ("resume", "logs"))
    journal = Journal(unfinished, logs, recipe._asdict() | facts, stream.states)
    if device.type == "cpu" and has_fast_bfloat16(device):
        _write_out_attention(model)
    descent = _descent(with_shared_norms(model, device), recipe)

    def state() -> dict[str, Tensor]:
        parts = {"model": model.state_dict(), "optimizer": descent.moments()}
        return {f"{part}.{name}": value for part, tensors in parts.items() for name, value in tensors.items()}

    with exclusive(logs), journal:
        losses, stored = journal.resume() or ([], {})
        if losses:
            model.load_state_dict(under("model.", stored))
            descent.restore(len(losses), under("optimizer.", stored))
        journal.save(losses, state())  # an output that cannot be written fails now
        network, batches = ranks.parallel(model), stream.batches(len(losses))
        for step in track(range(len(losses), recipe.steps), "Training"):
            inputs, targets = (moved(tensors, device) for tensors in next(batches))
            torch.manual_seed(recipe.seed + step + ranks.rank() * recipe.steps)  # stochastic depth repeats on resuming
            with torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device)):
                outputs = network(**inputs)
            stream.remember(outputs)
            losses.append(descent.minimize([loss(outputs, targets)], partial(_diagnose, model, inputs)))
            journal.record(losses, state)
        yield losses
        discard(unfinished)


def _diagnose(model: nn.Module, inputs: Mapping[str, Tensor]) -> str:
    return first_fault(model, lambda: model(**inputs))


def _write_out_attention(model: nn.Module) -> None:
    """In bfloat16 on a CPU, two plain products are more than twice as fast as PyTorch's fused attention."""
    for module in model.modules():
        if hasattr(module, "fused_attn"):
            vars(module)["fused_attn"] = False


def _descent(model: nn.Module, recipe: Recipe) -> Descent:
    encoders = [module for module in model.modules() if isinstance(module, ImageEncoder)]
    shares = {item: _TRANSFORMER_RATE[own.config.pretrained] for own in encoders for item in own.backbone.parameters()}
    learning = (item for item in model.parameters() if item.requires_grad)
    groups = [([item], recipe.lr * shares.get(item, 1), _WEIGHT_DECAY * (item.ndim > 1)) for item in learning]
    return Descent(groups, recipe.steps)
