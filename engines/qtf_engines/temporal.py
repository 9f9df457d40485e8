"""How the temporal state is aligned with the ego's motion."""

from typing import NamedTuple

import numpy as np

from qtf_engines.arrays import Array
from qtf_engines.spec import GridSpec


class Moment(NamedTuple):
    """When and where a state was computed."""

    scene: str
    time: float
    global_from_grid: Array


def warp_grid(previous: Moment, current: Moment, grid: GridSpec) -> Array:
    """(cells, cells, 2) float32: each cell's x and y on the previous grid, whose edges are -1 and 1."""
    previous_from_current = np.linalg.solve(previous.global_from_grid, current.global_from_grid)
    centres = (np.arange(grid.cells) + 0.5) * (2 / grid.cells) - 1
    along_x = centres[:, None] * previous_from_current[:2, 0] + previous_from_current[:2, 3] / grid.extent
    along_y = centres[:, None] * previous_from_current[:2, 1]
    return np.asarray(along_y[:, None] + along_x[None, :], np.float32)
