"""Parts to swap in, as changes to any detector's configuration."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from qtempfusion.data.taxonomy import PUBLISHED_CLASSES
from qtempfusion.errors import QtfError
from qtempfusion.models.config import DetectorConfig
from qtf_engines.spec import DepthLift, QueryHead, SparseStep, StateSpec, TaskHeads, Voxels

_HALVE = SparseStep((3, 3, 3), (2, 2, 2), (1, 1, 1))
VOXELS = Voxels(
    per_cell=8,
    layers=40,
    points=10,
    steps=(_HALVE, _HALVE, replace(_HALVE, padding=(1, 1, 0)), SparseStep((1, 1, 3), (1, 1, 2), (0, 0, 0))),
)
SITES = {"sites_0": 160_000, "sites_1": 168_000, "sites_2": 84_000, "sites_3": 34_000, "sites_4": 28_000}
DEPTH_LIFT = DepthLift(first_depth=1.0, depth_step=0.5, bins=118, z_range=(-30, 10), per_cell=2, widths=(2, 4, 16, 64))
POOLS = {"runs": 640, "pool_0": 100_000, "pool_1": 24_000, "pool_2": 4_000, "pool_3": 256}
QUERIES = QueryHead(queries=200, crowded=("pedestrian", "traffic_cone"), limits=(61.2, 10.0), moving_speed=0.2)
TASKS = TaskHeads(
    sizes=(1, 2, 2, 1, 2, 2),
    separations=(4, 12, 10, 1, 0.85, 0.175),
    min_score=0.1,
    candidates=500,
    max_boxes=83,
    limits=(61.2, 10.0),
    moving_speed=0.2,
)
_VOXEL_WIDTHS = 1, 2, 4, 8, 8
_MAX_TIME_GAP = 1.0


def _changed(config: DetectorConfig, spec: Mapping[str, Any], **fields: Any) -> DetectorConfig:
    return config.changed(spec=replace(config.spec, **spec), **fields)


def with_voxels(config: DetectorConfig) -> DetectorConfig:
    capacities = {name: rows for name, rows in config.spec.capacities.items() if name != "pillars"} | SITES
    width = config.lidar_channels[0] // 2
    return _changed(
        config,
        {"lidar": replace(config.spec.lidar, cloud=VOXELS), "capacities": capacities},
        lidar_channels=tuple(width * factor for factor in _VOXEL_WIDTHS),
    )


def with_depth_lift(config: DetectorConfig) -> DetectorConfig:
    if not config.spec.cameras:
        raise QtfError("+depth needs cameras.")
    cameras = replace(config.spec.cameras, feature_stride=8, lift=DEPTH_LIFT)
    return _changed(config, {"cameras": cameras, "capacities": config.spec.capacities | POOLS})


def with_fusion(method: str, config: DetectorConfig) -> DetectorConfig:
    return config.changed(fusion=config.fusion and config.fusion.changed(method=method))


def without_lidar(config: DetectorConfig) -> DetectorConfig:
    capacities = {name: rows for name, rows in config.spec.capacities.items() if name in POOLS}
    spec = {"lidar": replace(config.spec.lidar, cloud=None), "capacities": capacities}
    return _changed(config, spec, lidar_channels=config.lidar_channels[:1])


def without_cameras(config: DetectorConfig) -> DetectorConfig:
    capacities = {name: rows for name, rows in config.spec.capacities.items() if name not in POOLS}
    return _changed(config, {"cameras": None, "capacities": capacities}, camera=None)


def with_state(config: DetectorConfig) -> DetectorConfig:
    return _changed(config, {"state": StateSpec(config.bev.channels, _MAX_TIME_GAP)})


PARTS: dict[str, Callable[[DetectorConfig], DetectorConfig]] = {
    "voxels": with_voxels,
    "depth": with_depth_lift,
    "queries": lambda config: _changed(config, {"head": QUERIES, "classes": PUBLISHED_CLASSES}),
    "tasks": lambda config: _changed(config, {"head": TASKS, "classes": PUBLISHED_CLASSES}),
    "deformable": partial(with_fusion, "deformable"),
    "self-attention": partial(with_fusion, "self-attention"),
    "camera-only": without_lidar,
    "lidar-only": without_cameras,
}
