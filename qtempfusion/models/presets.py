"""Ready configurations."""

from dataclasses import replace
from typing import Any

from qtempfusion.data.taxonomy import CAMERAS, CLASSES, OCCUPANCY, PUBLISHED_CLASSES
from qtempfusion.errors import QtfError, unknown, validating
from qtempfusion.models.config import (
    BevConfig,
    CameraConfig,
    Config,
    DetectorConfig,
    FusionConfig,
    ImageEncoderConfig,
    QueryConfig,
    SqsConfig,
)
from qtempfusion.models.parts import PARTS
from qtf_engines.spec import (
    CameraSpec,
    CentreHead,
    GridSpec,
    HeightLift,
    LidarSpec,
    Pillars,
    SparseHead,
    Spec,
    StateSpec,
)

_TINY_CAMERAS = CameraSpec(
    names=CAMERAS,
    height=64,
    width=320,
    scaled_width=320,
    crop_centre=0.58,
    resampling="triangle",
    mean=(123.675, 116.28, 103.53),
    std=(58.395, 57.12, 57.375),
    feature_stride=4,
    lift=HeightLift((0.55, 1.5)),
)

TINY = DetectorConfig(
    spec=Spec(
        cameras=_TINY_CAMERAS,
        lidar=LidarSpec(
            sweeps=5,
            z_range=(-1.5, 4.5),
            body_radius=1.0,
            keeps_newest_body=False,
            max_age=0.3,
            cloud=Pillars(per_cell=2, points=8, max_intensity=255),
        ),
        grid=GridSpec(extent=51.2, cells=128, frame="ego"),
        classes=CLASSES,
        head=CentreHead(min_score=0.03, max_boxes=500),
        state=StateSpec(channels=48, max_time_gap=1.0),
        capacities={"pillars": 20_480},
    ),
    camera=CameraConfig(
        encoder=ImageEncoderConfig(
            backbone="vit_tiny_patch16_224",
            overrides={"patch_size": 8, "embed_dim": 64, "depth": 4, "num_heads": 1, "mlp_ratio": 2},
            taps=(0, 1, 2, 3),
            pretrained=False,
            channels=32,
        ),
        channels=16,
    ),
    lidar_channels=(16,),
    fusion=FusionConfig(channels=48, kernel=1),
    bev=BevConfig(widths=(32, 64, 96), depths=(2, 4, 3), strides=(1, 2, 2), channels=48, head_channels=48),
)

BASE_CAMERAS = replace(
    _TINY_CAMERAS, height=256, width=704, scaled_width=704, crop_centre=1.0, lift=HeightLift((0.3, 0.9, 1.6, 2.6))
)

BASE = DetectorConfig(
    spec=replace(
        TINY.spec,
        cameras=BASE_CAMERAS,
        lidar=replace(
            TINY.spec.lidar,
            sweeps=10,
            z_range=(-3.0, 5.0),
            max_age=0.6,
            cloud=Pillars(per_cell=2, points=16, max_intensity=255),
        ),
        grid=GridSpec(extent=54.0, cells=180, frame="ego"),
        state=StateSpec(channels=96, max_time_gap=1.0),
        capacities={"pillars": 40_960},
    ),
    camera=CameraConfig(
        encoder=ImageEncoderConfig(
            backbone="swin_tiny_patch4_window7_224.ms_in1k", taps=(0, 1, 2, 3), pretrained=True, channels=64
        ),
        channels=32,
    ),
    lidar_channels=(32,),
    fusion=FusionConfig(channels=96, kernel=1),
    bev=BevConfig(widths=(64, 128, 192), depths=(2, 4, 4), strides=(1, 2, 2), channels=96, head_channels=64),
)

PRESETS = {"tiny": TINY, "base": BASE}

_DECODERS: dict[str, dict[str, Any]] = {
    "tiny": {"gaussians": 3200, "width": 32, "layers": 2},
    "base": {"gaussians": 25_600, "width": 128, "layers": 4},
}
_RENDER_STRIDES = {"tiny": 2, "base": 4}
_SPARSE = {"tiny": (400, 64, 2), "base": (900, 256, 6)}
"""Queries, width and layers."""
_TASKS = "sparse", "occupancy"


def preset(name: str) -> Config:
    """A preset, and after each `+` a part to swap in, as in `tiny+voxels+queries`; or one of SQS's tasks."""
    first, *parts = (word.strip() for word in name.split("+"))
    if first not in PRESETS:
        raise unknown("preset", first, PRESETS)
    config = PRESETS[first]
    for part in parts:
        if part not in (*PARTS, *_TASKS):
            raise unknown("part", part, (*PARTS, *_TASKS))
        if part in _TASKS and len(parts) > 1:
            raise QtfError(f"+{part} is a model of its own, and takes no other part.")
        if part in _TASKS:
            return _query_preset(first, part)
        with validating(f"The preset {name}"):
            config = PARTS[part](config)
    return config


def _query_preset(size: str, task: str) -> QueryConfig:
    detector, (queries, width, layers) = PRESETS[size], _SPARSE[size]
    assert detector.encoder
    spec = replace(
        detector.spec,
        cameras=detector.spec.cameras and replace(detector.spec.cameras, lift=None, matrices=("projections",)),
        lidar=replace(detector.spec.lidar, cloud=None),
        state=None,
        capacities={},
    )
    if task == "occupancy":
        return QueryConfig(spec=replace(spec, classes=(), head=OCCUPANCY), encoder=detector.encoder, **_DECODERS[size])
    head = SparseHead(queries, min_score=0.01, max_boxes=300, moving_speed=0.2)
    spec = replace(spec, classes=PUBLISHED_CLASSES, head=head)
    return QueryConfig(spec=spec, encoder=detector.encoder, gaussians=None, width=width, layers=layers)


def sqs_config(config: Config, gaussians: int | None) -> SqsConfig:
    """For the model's cameras and encoder. The decoder is `base`'s for images of its height or more."""
    if not (config.encoder and config.spec.cameras):
        raise QtfError("SQS trains a camera encoder, and this model has no cameras.")
    size = "base" if config.spec.cameras.height >= BASE_CAMERAS.height else "tiny"
    sizes = _DECODERS[size] | ({} if gaussians is None else {"gaussians": gaussians})
    with validating("An option"):
        return SqsConfig(spec=config.spec, encoder=config.encoder, render_stride=_RENDER_STRIDES[size], **sizes)
