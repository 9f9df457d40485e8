"""Building blocks that several parts of the detector share."""

import math
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qtempfusion.models.config import COARSE_STRIDE

HEAD_SIZE = 16
"""Channels of one attention head."""


def silenced[Module: nn.Module](layer: Module) -> Module:
    """Starts at zero, so that a residual branch that ends in it changes nothing at first."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def attend(packed: Tensor, bias: Tensor | None = None) -> Tensor:
    """Self-attention over (batch, tokens, 3 * width): queries, keys and values."""
    parts = (part.unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2) for part in packed.chunk(3, dim=2))
    query, key, value = parts
    return F.scaled_dot_product_attention(query, key, value, bias).transpose(1, 2).flatten(2)


def unit(layer: nn.Module, norm: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(conv=layer, norm=norm, relu=nn.ReLU(inplace=True)))


def conv_unit(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, *, bias: bool = False) -> nn.Sequential:
    return unit(nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=bias), nn.BatchNorm2d(outputs))


def linear_unit(inputs: int, outputs: int, *, bias: bool = False) -> nn.Sequential:
    """For (rows, channels)."""
    return unit(nn.Linear(inputs, outputs, bias=bias), nn.BatchNorm1d(outputs))


def lateral(inputs: int, outputs: int, from_stride: int, to_stride: int) -> nn.Sequential:
    """A linear change of width and resolution.

    It enlarges by a pixel shuffle, which equals a transposed convolution but keeps per-channel int8 weights.
    """
    if from_stride < to_stride:
        return nn.Sequential(nn.AvgPool2d(to_stride // from_stride), nn.Conv2d(inputs, outputs, 1))
    factor = from_stride // to_stride
    shuffle = nn.PixelShuffle(factor) if factor > 1 else nn.Identity()
    return nn.Sequential(nn.Conv2d(inputs, outputs * factor**2, 1), shuffle)


def with_empty_row(rows: Tensor) -> Tensor:
    """Tables number rows from 1, and their 0 takes zeros."""
    return F.pad(rows, (0, 0, 1, 0))


def gather_to_grid(rows: Tensor, table: Tensor) -> Tensor:
    """(batch, slots * channels, cells, cells) from (n, channels) rows and a (batch, cells, cells, slots) table."""
    return F.embedding(table, with_empty_row(rows)).flatten(3).permute(0, 3, 1, 2)


def cell_centres(cells: int) -> Tensor:
    """(cells * cells, 2): x and y, row by row, on a grid whose edges are -1 and 1."""
    centres = (2 * torch.arange(cells) + 1) / cells - 1
    return torch.cartesian_prod(centres, centres).flip(1)


def to_tokens(features: Tensor) -> Tensor:
    """(batch, tokens, channels): the mean of each square of a map."""
    return F.avg_pool2d(features, COARSE_STRIDE).flatten(2).mT


def from_tokens(tokens: Tensor) -> Tensor:
    side = math.isqrt(tokens.shape[1])
    return F.interpolate(tokens.mT.unflatten(2, (side, side)), scale_factor=float(COARSE_STRIDE))
