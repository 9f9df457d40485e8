"""The parts of the detector between the fusion and the head."""

from functools import reduce
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor, nn

from qtempfusion.models.config import BevConfig
from qtempfusion.models.layers import conv_unit, lateral, silenced, unit


class Recall(nn.Module):
    """Where there is no fusion, the previous state is joined with the backbone's output. At first it adds nothing."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mix = silenced(nn.Conv2d(2 * channels, channels, 3, padding=1, bias=False))

    def forward(self, features: Tensor, state: Tensor) -> Tensor:
        change: Tensor = self.mix(torch.cat([features, state], dim=1))
        return features + change


class BevBackbone(nn.Module):
    """Stages at falling resolution, each brought to the grid, and then summed or joined."""

    def __init__(self, inputs: int, config: BevConfig, oversampling: int) -> None:
        super().__init__()
        self.stages, self.laterals, neck = nn.ModuleList(), nn.ModuleList(), config.neck
        for width, depth, stride, total in zip(
            config.widths, config.depths, config.strides, accumulate(config.strides, mul), strict=True
        ):
            first = conv_unit(inputs, width, stride=stride)
            self.stages.append(nn.Sequential(first, *(conv_unit(width, width) for _ in range(depth - 1))))
            build, outputs = (_resample, neck.channels) if neck else (lateral, config.channels)
            self.laterals.append(build(width, outputs, total, oversampling))
            inputs = width
        self.shared: nn.Module | None = None
        if neck:
            sizes = neck.channels * len(config.widths), config.channels
            self.shared = conv_unit(*sizes) if neck.activated else nn.Conv2d(*sizes, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        levels: list[Tensor] = []
        for stage, project in zip(self.stages, self.laterals, strict=True):
            features = stage(features)
            levels.append(project(features))
        return self.shared(torch.cat(levels, dim=1)) if self.shared else reduce(torch.add, levels).relu()


def _resample(inputs: int, outputs: int, from_stride: int, to_stride: int) -> nn.Sequential:
    factor = max(from_stride // to_stride, to_stride // from_stride)
    kind = nn.ConvTranspose2d if from_stride > to_stride else nn.Conv2d
    return unit(kind(inputs, outputs, factor, factor, bias=False), nn.BatchNorm2d(outputs))
