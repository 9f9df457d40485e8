"""What a detector is built from."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

from qtf_engines.layout import check_capacities
from qtf_engines.spec import OccupancyHead, PointPillars, SparseHead, Spec, Voxels

PYRAMID_STRIDES = (4, 8, 16, 32)
COARSE_STRIDE = 4
"""Cells along each side of a token, where the grid attends or is attended to."""

Size = Annotated[int, Field(ge=1, le=2048)]
Depth = Annotated[int, Field(ge=1, le=64)]
GaussianCount = Annotated[int, Field(ge=64, le=1_000_000)]


class Strict(BaseModel):
    """Immutable, and a misspelt key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def changed(self, **fields: object) -> Self:
        """Unlike `model_copy`, this validates."""
        return type(self)(**dict(self) | fields)


class ImageEncoderConfig(Strict):
    backbone: str
    """The timm name of a ViT or a Swin."""
    overrides: dict[str, Annotated[int | float, Field(ge=0, le=2048)]] = {}
    """Sizes that replace the backbone's own, such as `depth`."""
    pads_before_shift: bool = False
    """The original Swin, and mmdetection's, pad a map to whole windows and then shift it. timm's shifts first."""
    taps: Annotated[tuple[int, ...], Field(min_length=1)]
    """The blocks of a ViT, or the stages of a Swin, that feed the neck."""
    neck: Literal["sum", "concat"] = "sum"
    pretrained: bool
    """Whether training starts from timm's weights."""
    channels: Size


class CameraConfig(Strict):
    encoder: ImageEncoderConfig
    channels: Size
    """Of the features that are lifted."""


class FusionConfig(Strict):
    channels: Size
    kernel: Depth
    method: Literal["concatenation", "deformable", "self-attention"] = "concatenation"
    """The other two let the sensors' maps attend to each other before they are joined."""


class SqsConfig(Strict):
    spec: Spec
    """The detector's, for its cameras, range and LiDAR."""
    encoder: ImageEncoderConfig
    gaussians: GaussianCount
    width: Size
    layers: Depth
    render_stride: Size
    """Network pixels per rendered pixel."""


class PriorConfig(Strict):
    """A frozen SQS model, to whose nearest Gaussians the queries attend."""

    sqs: SqsConfig
    shares_encoder: bool
    neighbours: Depth = 4


class ConcatNeck(Strict):
    """Each stage is brought to the grid, and one 3 x 3 convolution reads them all."""

    channels: Size
    """Of each stage, on the grid."""
    activated: bool
    """Whether a norm and a ReLU follow that convolution."""


class BevConfig(Strict):
    widths: Annotated[tuple[Size, ...], Field(min_length=1)]
    depths: tuple[Depth, ...]
    strides: tuple[Size, ...]
    """Like `widths` and `depths`, one per stage."""
    neck: ConcatNeck | None = None
    """Without one, the stages are summed."""
    channels: Size
    """Of the map that the head reads, which is also the temporal state."""
    head_channels: Size


class DetectorConfig(Strict):
    spec: Spec
    camera: CameraConfig | None
    lidar_channels: tuple[Size, ...]
    """One for pillars, and one per level for voxels."""
    fusion: FusionConfig | None
    bev: BevConfig
    prior: PriorConfig | None = None

    @property
    def encoder(self) -> ImageEncoderConfig | None:
        return self.camera.encoder if self.camera else None

    @property
    def oversampling(self) -> int:
        """How much finer than the grid the backbone's input is."""
        cloud = self.spec.lidar.cloud
        return cloud.per_cell if isinstance(cloud, PointPillars) else 1

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        spec, bev, cameras, cloud = self.spec, self.bev, self.spec.cameras, self.spec.lidar.cloud
        side, coarsest = spec.grid.cells * self.oversampling, math.prod(bev.strides)
        attends = self.prior or (self.fusion and self.fusion.method != "concatenation")
        rules = {
            "it needs cameras or a LiDAR cloud": bool(cameras or cloud),
            "its head must read a map": not isinstance(spec.head, SparseHead | OccupancyHead),
            "its cameras need a lift": not cameras or bool(cameras.lift),
            "this fusion method needs both cameras and a LiDAR cloud": not self.fusion
            or self.fusion.method == "concatenation"
            or bool(cameras and cloud),
            f"attention needs cells that are a multiple of {COARSE_STRIDE}": not attends
            or spec.grid.cells % COARSE_STRIDE == 0,
            "camera and spec.cameras go together, and need a fusion": (not self.camera) == (not cameras)
            and (not cameras or bool(self.fusion)),
            "a fusion needs every map on the grid": not self.fusion or self.oversampling == 1,
            "bev.widths, depths and strides must be equally long": len(bev.widths)
            == len(bev.depths)
            == len(bev.strides),
            f"the grid's cells must be a multiple of {coarsest}": side % coarsest == 0,
            "the state has bev.channels": not spec.state or spec.state.channels == bev.channels,
            "lidar_channels needs one entry per level": len(self.lidar_channels)
            == (len(cloud.steps) + 1 if isinstance(cloud, Voxels) else 1),
            "every voxel level needs at least one cell along each axis": not isinstance(cloud, Voxels)
            or min(map(min, cloud.sizes(spec.grid.cells))) > 0,
            "the last voxel level must lie on the grid": not isinstance(cloud, Voxels)
            or cloud.sizes(spec.grid.cells)[-1][:2] == (side, side),
        }
        _enforce(rules, spec)
        return self


class QueryConfig(Strict):
    """A camera-only model of sparse queries: boxes for a `SparseHead`, and Gaussians for an `OccupancyHead`."""

    spec: Spec
    encoder: ImageEncoderConfig
    width: Size
    layers: Depth
    gaussians: GaussianCount | None
    prior: PriorConfig | None = None

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        spec = self.spec
        rules = {
            "it reads cameras alone": bool(spec.cameras) and not spec.lidar.cloud and not spec.state,
            "its head is sparse, or with gaussians, occupancy": isinstance(
                spec.head, OccupancyHead if self.gaussians else SparseHead
            ),
            "width must be a multiple of 16": self.width % 16 == 0,
        }
        _enforce(rules, spec)
        return self


def _enforce(rules: dict[str, bool], spec: Spec) -> None:
    """And those that hold for every model."""
    if cameras := spec.cameras:
        rules[f"the image height and width must be multiples of {PYRAMID_STRIDES[-1]}"] = not (
            cameras.height % PYRAMID_STRIDES[-1] or cameras.width % PYRAMID_STRIDES[-1]
        )
        rules[f"feature_stride must be one of {PYRAMID_STRIDES}"] = cameras.feature_stride in PYRAMID_STRIDES
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise ValueError("; ".join(broken))
    spec.check_head()
    check_capacities(spec)


def _family(config: Any) -> str:
    return "detector" if "bev" in dict(config) else "queries"


Config = Annotated[
    Annotated[DetectorConfig, Tag("detector")] | Annotated[QueryConfig, Tag("queries")], Discriminator(_family)
]
