"""The optimizer and schedule that training and quantization-aware training share."""

import math
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean

import torch
from torch import Tensor, nn

from qtf_calibration import ranks
from qtf_calibration.errors import CalibrationError

_WARM_UP = 0.03
_DECAY_FROM = 0.45
_MAX_GRADIENT_NORM = 5.0


class Descent:
    """AdamW whose rate rises, holds, then falls linearly to zero at `steps`."""

    def __init__(self, groups: Iterable[tuple[list[nn.Parameter], float, float]], steps: int) -> None:
        """Each group is parameters, their peak learning rate and their weight decay."""
        self.step, self._steps = 0, steps
        options = [{"params": items, "peak": lr, "weight_decay": decay} for items, lr, decay in groups]
        self._optimizer = torch.optim.AdamW(options, betas=(0.9, 0.99), fused=True)
        self._parameters = [item for group in self._optimizer.param_groups for item in group["params"]]

    def minimize(self, losses: Iterable[Tensor], diagnose: Callable[[], str] = str) -> float:
        """Take one step down the sum of `losses`, and return its mean over the ranks. `diagnose` explains a NaN."""
        self._optimizer.zero_grad()
        total = 0.0
        for loss in losses:
            loss.backward()
            if not math.isfinite(total := total + loss.item()):
                break
        norm = nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM)
        if not math.isfinite(total + norm.item()):
            what = "The loss's gradient" if math.isfinite(total) else "The loss"
            remedy = "Try a lower --lr." if self.step else "Check the data, the weights and the loss function."
            raise CalibrationError(f"{what} is not finite at step {self.step + 1}. {diagnose()} {remedy}")
        rise = (self.step + 1) / (_WARM_UP * self._steps + 1)
        fall = (1 - self.step / self._steps) / (1 - _DECAY_FROM)
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak"] * min(rise, 1.0, fall)
        self._optimizer.step()
        self.step += 1
        return fmean(ranks.gathered(total))

    def moments(self) -> dict[str, Tensor]:
        state = self._optimizer.state_dict()["state"]
        return {f"{index}.{name}": value for index, entry in state.items() for name, value in entry.items()}

    def restore(self, step: int, moments: Mapping[str, Tensor]) -> None:
        state: dict[int, dict[str, Tensor]] = {}
        for key, value in moments.items():
            index, name = key.split(".")
            if name != "step":  # the fused step takes each moment to lie in memory as its parameter does
                value = torch.empty_like(self._parameters[int(index)]).copy_(value)
            state.setdefault(int(index), {})[name] = value
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})
        self.step = step
