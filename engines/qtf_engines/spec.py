"""The one description of a detector's sensors, grid and classes. Checkpoints and manifests store it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from qtf_engines.arrays import Array
from qtf_engines.errors import QtfError, unknown
from qtf_engines.validation import (
    MAX_MAGNITUDE,
    require_between,
    require_finite,
    require_increasing,
    require_positive,
    require_probability,
    require_unique,
)

_MAX_VOXEL_LAYERS = 60
"""A column of voxels is held as the bits of one word."""
_MAX_CAPACITY = 4_000_000
_MAX_SIZE = 4096
_MAX_CELLS, _MAX_PER_CELL = 1024, 16


@dataclass(frozen=True)
class HeightLift:
    """Each grid cell takes the image features that it projects to."""

    heights: tuple[float, ...]
    """Metres above the grid's origin."""
    kind: Literal["heights"] = "heights"

    def __post_init__(self) -> None:
        require_finite(self, "heights")


@dataclass(frozen=True)
class DepthLift:
    """Lift-splat: each image feature is spread along its ray, and summed into the cells that it passes."""

    first_depth: float
    depth_step: float
    bins: int
    z_range: tuple[float, float]
    per_cell: int
    """Pooling cells along each side of a grid cell."""
    widths: tuple[int, ...]
    """A pooling cell is summed in the narrowest table whose rows hold all of its terms."""
    kind: Literal["depth"] = "depth"

    def __post_init__(self) -> None:
        require_positive(self, "depth_step", "bins")
        require_between(self, "first_depth", minimum=0)
        require_increasing(self, "z_range", "widths")
        require_positive(self, "widths")
        require_positive(self, "per_cell", maximum=_MAX_PER_CELL)


@dataclass(frozen=True)
class CameraSpec:
    """A source image is scaled, with its aspect kept, until it covers `height` x `scaled_width`, then cropped."""

    names: tuple[str, ...]
    height: int
    width: int
    scaled_width: int
    crop_centre: float
    """The row that the crop centres on, as a share of the source height. 1 keeps the bottom."""
    resampling: Literal["triangle", "bicubic"]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    feature_stride: int
    """Network pixels per pixel of the feature map that is lifted."""
    lift: HeightLift | DepthLift | None
    matrices: tuple[Literal["projections", "grid_from_ego"], ...] = ()
    """Further inputs, for a network that projects points of its own into the images."""

    def __post_init__(self) -> None:
        require_positive(self, "height", "width", "feature_stride", "std")
        require_between(self, "scaled_width", minimum=self.width, maximum=4 * _MAX_SIZE)
        require_between(self, "crop_centre", minimum=0, maximum=1)
        require_finite(self, "mean")
        require_unique("names", self.names, "camera")

    @property
    def feature_size(self) -> tuple[int, int]:
        return self.height // self.feature_stride, self.width // self.feature_stride


@dataclass(frozen=True)
class Pillars:
    """An even spread of each pillar's points, with features scaled for int8."""

    per_cell: int
    """Along each side of a grid cell."""
    points: int
    max_intensity: float
    kind: Literal["pillars"] = "pillars"

    def __post_init__(self) -> None:
        require_positive(self, "per_cell", maximum=_MAX_PER_CELL)
        require_positive(self, "points")
        require_positive(self, "max_intensity", maximum=2**32)


@dataclass(frozen=True)
class PointPillars:
    """Each pillar's first points, with PointPillars' features."""

    per_cell: int
    points: int
    kind: Literal["point-pillars"] = "point-pillars"

    def __post_init__(self) -> None:
        require_positive(self, "per_cell", maximum=_MAX_PER_CELL)
        require_positive(self, "points")


@dataclass(frozen=True)
class SparseStep:
    """A strided sparse convolution, along x, y and z."""

    kernel: tuple[int, int, int]
    stride: tuple[int, int, int]
    padding: tuple[int, int, int]

    def __post_init__(self) -> None:
        require_positive(self, "kernel", "stride", maximum=_MAX_PER_CELL)
        require_between(self, "padding", minimum=0, maximum=_MAX_PER_CELL)

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1] * self.kernel[2]

    def output_size(self, size: tuple[int, ...]) -> tuple[int, ...]:
        axes = zip(size, self.kernel, self.stride, self.padding, strict=True)
        return tuple((length + 2 * padding - kernel) // stride + 1 for length, kernel, stride, padding in axes)


@dataclass(frozen=True)
class Voxels:
    """The mean of each voxel's first points. Level 0 is the voxels, and each step makes the next level."""

    per_cell: int
    layers: int
    """Along z. The convolutions see one more, empty, on top."""
    points: int
    steps: tuple[SparseStep, ...]
    kind: Literal["voxels"] = "voxels"

    def __post_init__(self) -> None:
        require_positive(self, "per_cell", maximum=_MAX_PER_CELL)
        require_positive(self, "layers", maximum=_MAX_VOXEL_LAYERS)
        require_positive(self, "points")

    def sizes(self, cells: int) -> list[tuple[int, ...]]:
        """Of each level's grid."""
        sizes: list[tuple[int, ...]] = [(cells * self.per_cell, cells * self.per_cell, self.layers + 1)]
        for step in self.steps:
            sizes.append(step.output_size(sizes[-1]))
        return sizes


@dataclass(frozen=True)
class LidarSpec:
    sweeps: int
    """The most sweeps that are merged, the keyframe's included."""
    z_range: tuple[float, float]
    body_radius: float
    """Returns with both |x| and |y| below this, in the sensor's frame, are the vehicle's own body."""
    keeps_newest_body: bool
    max_age: float
    """Seconds. Older sweeps are left out."""
    cloud: Pillars | PointPillars | Voxels | None
    """None if the network reads no points."""

    def __post_init__(self) -> None:
        require_positive(self, "sweeps", "max_age")
        require_increasing(self, "z_range")
        require_between(self, "body_radius", minimum=0)


@dataclass(frozen=True)
class GridSpec:
    """A square bird's-eye-view grid around the origin of `frame`. Rows follow y and columns follow x."""

    extent: float
    """Metres from the centre to each edge."""
    cells: int
    frame: Literal["ego", "lidar"]

    def __post_init__(self) -> None:
        require_positive(self, "extent")
        require_positive(self, "cells", maximum=_MAX_CELLS)

    @property
    def cell_size(self) -> float:
        return 2 * self.extent / self.cells


@dataclass(frozen=True)
class ObjectClass:
    name: str
    attributes: tuple[str, ...] = ()
    """A head that predicts none gives the first to a moving object, and the last to a still one."""


@dataclass(frozen=True)
class CentreHead:
    """One map of boxes and one of attributes for all classes."""

    min_score: float
    max_boxes: int
    kind: Literal["centres"] = "centres"

    def __post_init__(self) -> None:
        require_probability(self, "min_score")
        require_positive(self, "max_boxes")


@dataclass(frozen=True)
class TaskHeads:
    """CenterPoint's: a map of boxes for each task, which is a run of consecutive classes."""

    sizes: tuple[int, ...]
    separations: tuple[float, ...]
    """For circle NMS: each task's squared distance in meters within which a better box suppresses another."""
    min_score: float
    candidates: int
    max_boxes: int
    """Like `candidates`, for each task."""
    limits: tuple[float, float]
    """The largest |x| or |y|, and |z|, of a box's centre."""
    moving_speed: float
    iou_threshold: float | None = None
    """If set, rotated NMS replaces circle NMS: a better box suppresses one whose BEV IoU with it is greater."""
    best_class_only: bool = False
    """Whether a cell gives one candidate, for its highest class, and not one for each class."""
    kind: Literal["tasks"] = "tasks"

    def __post_init__(self) -> None:
        require_probability(self, "min_score")
        require_positive(self, "sizes")
        require_positive(self, "limits", maximum=MAX_MAGNITUDE)
        require_positive(self, "candidates", "max_boxes", maximum=_MAX_CAPACITY)
        require_between(self, "moving_speed", minimum=0)
        if self.iou_threshold is None:
            require_between(self, "separations", minimum=0)
        else:
            require_between(self, "iou_threshold", minimum=0, maximum=1)


@dataclass(frozen=True)
class QueryHead:
    """TransFusion's: a box for each of the heatmap's highest peaks."""

    queries: int
    crowded: tuple[str, ...]
    """Classes whose every cell competes, not only the local maxima."""
    limits: tuple[float, float]
    """The largest |x| or |y| of a box's centre, and |z| of its bottom."""
    moving_speed: float
    kind: Literal["queries"] = "queries"

    def __post_init__(self) -> None:
        require_positive(self, "queries", maximum=_MAX_CAPACITY)
        require_positive(self, "limits", maximum=MAX_MAGNITUDE)
        require_between(self, "moving_speed", minimum=0)


@dataclass(frozen=True)
class SparseHead:
    """SparseBEV's: a score for each class and one box, for each of a fixed set of queries."""

    queries: int
    min_score: float
    max_boxes: int
    moving_speed: float
    kind: Literal["sparse"] = "sparse"

    def __post_init__(self) -> None:
        require_probability(self, "min_score")
        require_positive(self, "queries", "max_boxes")
        require_between(self, "moving_speed", minimum=0)


@dataclass(frozen=True)
class OccupancyHead:
    """GaussianFormer's: semantic Gaussians, which are splatted into voxels in the LiDAR's frame."""

    classes: tuple[str, ...]
    """A voxel numbers them from 1. In a label, 0 is unknown."""
    corner: tuple[float, float, float]
    """The lowest x, y and z."""
    voxel_size: float
    shape: tuple[int, int, int]
    kind: Literal["occupancy"] = "occupancy"

    def __post_init__(self) -> None:
        require_positive(self, "voxel_size")
        require_positive(self, "shape", maximum=_MAX_CELLS)
        require_finite(self, "corner")
        require_unique("classes", self.classes, "class")

    @property
    def empty(self) -> int:
        return len(self.classes) + 1

    @property
    def index_from_lidar(self) -> Array:
        """4 x 4. A voxel's centre comes to lie on its index."""
        matrix = np.diag([*[1 / self.voxel_size] * 3, 1.0])
        matrix[:3, 3] = -np.array(self.corner) / self.voxel_size - 0.5
        return matrix


@dataclass(frozen=True)
class StateSpec:
    channels: int
    max_time_gap: float
    """Seconds between frames above which the state is reset."""

    def __post_init__(self) -> None:
        require_positive(self, "channels", "max_time_gap")


@dataclass(frozen=True)
class Spec:
    cameras: CameraSpec | None
    lidar: LidarSpec
    grid: GridSpec
    classes: tuple[ObjectClass, ...]
    head: CentreHead | TaskHeads | QueryHead | SparseHead | OccupancyHead
    state: StateSpec | None
    capacities: dict[str, int]
    """The lengths that an exported graph gives to the tables whose length varies from frame to frame."""

    @property
    def camera_names(self) -> tuple[str, ...]:
        return self.cameras.names if self.cameras else ()

    @property
    def class_names(self) -> list[str]:
        return [item.name for item in self.classes]

    @property
    def attribute_names(self) -> list[str]:
        """In the order of the centre head's attribute channels."""
        return list(dict.fromkeys(name for item in self.classes for name in item.attributes))

    def check_head(self) -> None:
        """Raise `QtfError` unless `head` fits `classes` and `grid`."""
        head = self.head
        if not isinstance(head, OccupancyHead):
            require_unique("classes", self.class_names, "class")
        if isinstance(head, QueryHead):
            require_positive(head, "queries", maximum=self.grid.cells**2 * len(self.classes))
        if isinstance(head, TaskHeads) and sum(head.sizes) != len(self.classes):
            raise QtfError(f"the tasks must hold every class, but sizes is {head.sizes} for {len(self.classes)}")
        if isinstance(head, TaskHeads) and head.iou_threshold is None and len(head.separations) != len(head.sizes):
            raise QtfError("circle NMS needs one separation per task")

    def with_sweeps(self, sweeps: int | None) -> "Spec":
        """Return the spec with at most `sweeps` merged sweeps a frame. None changes nothing."""
        if sweeps is None:
            return self
        if not 1 <= sweeps <= _MAX_SIZE:
            raise QtfError(f"sweeps must be from 1 to {_MAX_SIZE:,}, not {sweeps}.")
        return replace(self, lidar=replace(self.lidar, sweeps=sweeps))

    def with_capacities(self, changes: Mapping[str, int]) -> "Spec":
        for name, rows in changes.items():
            if name not in self.capacities:
                raise unknown("capacity", name, self.capacities)
            if not 1 <= rows <= _MAX_CAPACITY:
                raise QtfError(f"The capacity {name} must be from 1 to {_MAX_CAPACITY:,}, not {rows}.")
        return replace(self, capacities=self.capacities | dict(changes))
