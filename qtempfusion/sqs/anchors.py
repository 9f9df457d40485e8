"""The space that Gaussian queries live in: a cube from -1 to 1, whose cells grow with the distance from the ego."""

import math

import numpy as np
import torch
from torch import Tensor

from qtempfusion.sqs.gaussians import Gaussians
from qtf_engines.layout import SUBMANIFOLD_TAPS
from qtf_engines.sites import SUBMANIFOLD, fill_table, find_sites
from qtf_engines.spec import Spec

SHAPE = 3, 4, 3, 1
"""An anchor's place in the cube, then its rotation, scales and opacity before their activations. Its values follow."""
_LAYERS, _OCCUPANCY = 8, 0.25
_MIDDLE_STRETCH = 0.25
_FLOOR = -0.5
_SMALLEST, _LARGEST = 0.05, 0.8
"""Of a scale, in cells."""
_FAINT = -1.5


def side_for(count: int) -> int:
    """The cube's cells along x and y."""
    return math.ceil(math.sqrt(count / _OCCUPANCY / _LAYERS))


def scatter_queries(count: int) -> tuple[Tensor, Tensor]:
    """(count, 3) places, each in its own cell and more of them low down; and their sparse convolution's table."""
    side = side_for(count)
    chances = (1 / torch.arange(1.0, _LAYERS + 1)).repeat(side * side)
    columns, layers = np.divmod(np.sort(torch.multinomial(chances, count).numpy()), _LAYERS)
    sites, _ = find_sites(columns.astype(np.int32), layers.astype(np.int8), (side, side, _LAYERS))
    fill_table(sites, sites, SUBMANIFOLD, table := np.empty((count, SUBMANIFOLD_TAPS), np.int32))
    places = np.column_stack([sites.positions(), (layers + 0.5) * 2 / _LAYERS - 1])
    return torch.from_numpy(places).float(), torch.from_numpy(table)


def cell_size(count: int) -> Tensor:
    """In the cube."""
    return 2 / torch.tensor([side_for(count), side_for(count), _LAYERS])


def to_gaussians(anchors: Tensor, spec: Spec, *, semantic: bool = False) -> Gaussians:
    """From (..., queries, channels), in the grid's frame. The corners reach past the grid.

    The values become colours, and far cells reach higher, as the images do. If `semantic`, they become the
    probabilities of classes, and the cube is flat.
    """
    places, rotations, scales, opacities, values = anchors.split([*SHAPE, anchors.shape[-1] - sum(SHAPE)], dim=-1)
    radius = (places[..., :2].square().sum(dim=-1, keepdim=True) + 1e-12).sqrt()
    metres = spec.grid.extent * (_MIDDLE_STRETCH + (1 - _MIDDLE_STRETCH) * radius)
    rise = 1 if semantic else 1 + 2 * radius
    heights = _FLOOR + (places[..., 2:] + 1) / 2 * (spec.lidar.z_range[1] - _FLOOR) * rise
    cells = _SMALLEST + (_LARGEST - _SMALLEST) * scales.sigmoid()
    return Gaussians(
        means=torch.cat([places[..., :2] * metres, heights], dim=-1),
        rotations=rotations + rotations.new_tensor([1, 0, 0, 0]),
        scales=cells * metres * (2 / side_for(anchors.shape[-2])),
        opacities=(opacities[..., 0] + _FAINT).sigmoid(),
        colours=values.softmax(dim=-1) if semantic else values.sigmoid(),
    )
