"""The network's inputs for a `Spec`, and the arrays that a frame's are written into."""

import sys
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qtf_engines.arrays import Array, Tensors
from qtf_engines.errors import QtfError
from qtf_engines.spec import CameraSpec, DepthLift, GridSpec, Pillars, Spec, Voxels

PILLAR_FEATURES, POINT_PILLAR_FEATURES, VOXEL_FEATURES = 8, 11, 5
SUBMANIFOLD_TAPS = 27


class Input(NamedTuple):
    shape: tuple[int | str, ...]
    """A name stands for that capacity."""
    rows_of: tuple[str, ...] | int | None = None
    """For a table, what its entries number from 1: the rows of these inputs in turn, or so many of the network's."""

    @property
    def dtype(self) -> type:
        return np.float32 if self.rows_of is None else np.int32


def layout(spec: Spec) -> dict[str, Input]:
    inputs = (_camera_inputs(spec.cameras, spec.grid) if spec.cameras else {}) | _lidar_inputs(spec)
    if spec.state:
        cells = spec.grid.cells
        inputs |= {"warp": Input((1, cells, cells, 2)), "state": Input((1, spec.state.channels, cells, cells))}
    return inputs


def padded_shapes(spec: Spec) -> dict[str, tuple[int, ...]]:
    return {
        name: tuple(spec.capacities[size] if isinstance(size, str) else size for size in item.shape)
        for name, item in layout(spec).items()
    }


def check_capacities(spec: Spec) -> None:
    """Raise `QtfError` unless `spec.capacities` has a valid length for each table, and nothing else."""
    tables = {size for item in layout(spec).values() for size in item.shape if isinstance(size, str)}
    if set(spec.capacities) != tables:
        raise QtfError(f"every table needs its capacity: expected {sorted(tables)}, not {sorted(spec.capacities)}")
    spec.with_capacities(spec.capacities)


def fitted_to(spec: Spec, shapes: Mapping[str, tuple[int, ...]]) -> Spec:
    """With the capacities of a graph whose inputs have these shapes."""
    sizes = (pair for name, item in layout(spec).items() for pair in zip(item.shape, shapes[name], strict=True))
    return spec.with_capacities({name: size for name, size in sizes if isinstance(name, str)})


def _camera_inputs(cameras: CameraSpec, grid: GridSpec) -> dict[str, Input]:
    count, (rows, columns), lift = len(cameras.names), cameras.feature_size, cameras.lift
    images = {"images": Input((count, 3, cameras.height, cameras.width))}
    shapes = {"projections": (1, count, 3, 4), "grid_from_ego": (1, 4, 4)}
    images |= {name: Input(shapes[name]) for name in cameras.matrices}
    if lift is None:
        return images
    if not isinstance(lift, DepthLift):
        return images | {"lift": Input((1, grid.cells, grid.cells, len(lift.heights)), count * rows * columns)}
    pools = {f"pool_{i}": Input((f"pool_{i}", width), ("runs",)) for i, width in enumerate(lift.widths)}
    side = grid.cells * lift.per_cell
    return {
        **images,
        "depth": Input((count, 1, cameras.height, cameras.width)),
        "runs": Input((count * columns, "runs"), count * columns * lift.bins),
        "spans": Input((count * columns, "runs"), 0),
        **pools,
        "lift": Input((1, side, side, 1), tuple(pools)),
    }


def _lidar_inputs(spec: Spec) -> dict[str, Input]:
    cloud, cells = spec.lidar.cloud, spec.grid.cells
    if cloud is None:
        return {}
    if not isinstance(cloud, Voxels):
        own, side = isinstance(cloud, Pillars), cells * cloud.per_cell
        return {
            "pillars": Input(("pillars", cloud.points, PILLAR_FEATURES if own else POINT_PILLAR_FEATURES)),
            "canvas": Input((1, cells, cells, cloud.per_cell**2) if own else (1, side, side, 1), ("pillars",)),
        }
    inputs, rows = {"voxels": Input(("sites_0", VOXEL_FEATURES))}, ("voxels",)
    for level, step in enumerate(cloud.steps):
        inputs[f"neighbours_{level}"] = Input((f"sites_{level}", SUBMANIFOLD_TAPS), rows)
        inputs[f"sources_{level + 1}"] = Input((f"sites_{level + 1}", step.taps), rows)
        rows = (f"sources_{level + 1}",)
    columns, grid_rows, layers = cloud.sizes(cells)[-1]
    return inputs | {"canvas": Input((1, grid_rows, columns, layers), rows)}


class Buffers:
    """Padded, the arrays have the shapes of the exported graph, and are allocated once and overwritten by each frame.

    Unpadded, each frame gets new ones of just the size that it needs, and nothing is ever dropped.
    """

    def __init__(self, spec: Spec, *, padded: bool) -> None:
        self._spec, self._layout, self.padded = spec, layout(spec), padded
        self._layout.pop("state", None)
        self._shapes = padded_shapes(spec)
        self._arrays: Tensors = {
            name: np.zeros(self._shapes[name], item.dtype) for name, item in self._layout.items() if padded
        }
        self._used = dict.fromkeys(self._layout, 0)

    @property
    def inputs(self) -> Tensors:
        return {name: self._arrays[name] for name in self._layout}

    def room(self, capacity: str) -> int:
        return self._spec.capacities[capacity] if self.padded else sys.maxsize

    def whole(self, name: str, *sizes: int) -> Array:
        """To be filled throughout. Unpadded, `sizes` replace the last ones of its shape."""
        if not self.padded:
            shape = self._shapes[name]
            self._arrays[name] = np.empty((*shape[: len(shape) - len(sizes)], *sizes), self._layout[name].dtype)
        return self._arrays[name]

    def rows(self, name: str, count: int, *sizes: int) -> Array:
        """The first `count` rows, to be filled. The rest are zero, and there is always at least one row."""
        if not self.padded:
            self.whole(name, max(count, 1), *(sizes or self._shapes[name][1:]))[count:] = 0
        self._arrays[name][count : self._used[name]] = 0
        self._used[name] = count
        return self._arrays[name][:count]
