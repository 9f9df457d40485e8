"""The interval that each channel of a tensor is quantized over, and how a quantizer comes to realise it."""

from typing import NamedTuple

import torch
from torch import Tensor

from qtf_calibration.modules import Freedom, Quantizer


class Window(NamedTuple):
    anchor: Tensor
    """(channels,) a typical value; zero where the tensor cannot be shifted."""
    tails: Tensor
    """(2, channels): how far it reaches below and above the anchor."""

    @staticmethod
    def symmetric(limits: Tensor) -> "Window":
        """A tensor that was always zero gets the range 1."""
        return Window(torch.zeros_like(limits), (limits if limits.any() else limits + 1).expand(2, -1))

    @property
    def half_width(self) -> Tensor:
        return self.tails.mean(dim=0)

    def scaled(self, factor: float) -> "Window":
        """The longer tail takes nearly all of the change: after a GELU, the values crowd the short one's end."""
        share = (self.tails / self.tails.amax(dim=0)) ** 4
        return Window(self.anchor, self.tails + (factor - 1) * self.tails.sum(dim=0) * share / share.sum(dim=0))

    def lattice(self, top: int) -> tuple[Tensor, Tensor]:
        """Each channel's step and zero point.

        That is in whole steps, so that zero, the commonest value, has no rounding error to add up over positions.
        """
        step, centre = self.half_width / top, self.anchor + (self.tails[1] - self.tails[0]) / 2
        return step, -(centre / step).round()


@torch.no_grad()
def set_window(quantizer: Quantizer, window: Window) -> None:
    half = window.half_width
    quantizer.ratio.copy_(half / half.median())
    quantizer.set_range(half.median())
    quantizer.zero_point.copy_(window.lattice(quantizer.top)[1])
    assert quantizer.freedom == Freedom.RATIO_AND_SHIFT or not quantizer.zero_point.any()
