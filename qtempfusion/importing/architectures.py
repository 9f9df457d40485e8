"""Published nuScenes detectors, as configurations of qtf's."""

from dataclasses import replace

from qtempfusion.data.taxonomy import PUBLISHED_CLASSES
from qtempfusion.models.config import (
    BevConfig,
    CameraConfig,
    ConcatNeck,
    DetectorConfig,
    FusionConfig,
    ImageEncoderConfig,
)
from qtempfusion.models.parts import DEPTH_LIFT, POOLS, QUERIES, SITES, TASKS, VOXELS
from qtempfusion.models.presets import BASE_CAMERAS
from qtf_engines.spec import GridSpec, LidarSpec, PointPillars, Spec

_LIDAR = LidarSpec(sweeps=10, z_range=(-5.0, 3.0), body_radius=1.0, keeps_newest_body=True, max_age=1.0, cloud=VOXELS)

BEVFUSION_LIDAR = DetectorConfig(
    spec=Spec(
        cameras=None,
        lidar=_LIDAR,
        grid=GridSpec(extent=54.0, cells=180, frame="lidar"),
        classes=PUBLISHED_CLASSES,
        head=QUERIES,
        state=None,
        capacities=SITES,
    ),
    camera=None,
    lidar_channels=(16, 32, 64, 128, 128),
    fusion=None,
    bev=BevConfig(
        widths=(128, 256),
        depths=(6, 6),
        strides=(1, 2),
        neck=ConcatNeck(channels=256, activated=False),
        channels=128,
        head_channels=64,
    ),
)

BEVFUSION = BEVFUSION_LIDAR.changed(
    spec=replace(
        BEVFUSION_LIDAR.spec,
        cameras=replace(BASE_CAMERAS, scaled_width=768, resampling="bicubic", feature_stride=8, lift=DEPTH_LIFT),
        capacities=SITES | POOLS,
    ),
    camera=CameraConfig(
        encoder=ImageEncoderConfig(
            backbone="swin_tiny_patch4_window7_224.ms_in1k",
            pads_before_shift=True,
            taps=(1, 2, 3),
            neck="concat",
            pretrained=True,
            channels=256,
        ),
        channels=80,
    ),
    fusion=FusionConfig(channels=256, kernel=3),
)

CENTERPOINT_PILLAR = DetectorConfig(
    spec=replace(
        BEVFUSION_LIDAR.spec,
        lidar=replace(_LIDAR, cloud=PointPillars(per_cell=4, points=20)),
        grid=GridSpec(extent=51.2, cells=128, frame="lidar"),
        head=TASKS,
        capacities={"pillars": 48_000},
    ),
    camera=None,
    lidar_channels=(64,),
    fusion=None,
    bev=BevConfig(
        widths=(64, 128, 256),
        depths=(4, 6, 6),
        strides=(2, 2, 2),
        neck=ConcatNeck(channels=128, activated=True),
        channels=64,
        head_channels=64,
    ),
)

CENTERPOINT_VOXEL = BEVFUSION_LIDAR.changed(
    spec=replace(
        BEVFUSION_LIDAR.spec,
        head=replace(TASKS, separations=(), candidates=1000, iou_threshold=0.2, best_class_only=True),
    ),
    bev=BEVFUSION_LIDAR.bev.changed(neck=ConcatNeck(channels=256, activated=True), channels=64),
)
"""det3d's, as NVIDIA's CUDA-CenterPoint exports it."""

ARCHITECTURES = {
    "bevfusion": (BEVFUSION, ("bbox_head.", "view_transform.")),
    "bevfusion-lidar": (BEVFUSION_LIDAR, ("bbox_head.", "pts_middle_encoder.")),
    "centerpoint-pillar": (CENTERPOINT_PILLAR, ("pts_bbox_head.", "pts_voxel_encoder.pfn_layers.")),
}
"""mmdetection3d's, each with the beginnings of keys that mark it. The first that fits is taken."""
