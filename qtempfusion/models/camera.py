"""The camera branches. Each takes its own `encoder`'s levels to a (batch, channels, cells, cells) map on the grid."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qtempfusion.models.config import CameraConfig
from qtempfusion.models.image_encoder import image_encoder
from qtempfusion.models.layers import conv_unit, gather_to_grid, with_empty_row
from qtf_calibration.tables import gather_sum
from qtf_engines.spec import CameraSpec, DepthLift, HeightLift

_DEPTH_WIDTHS = 8, 32, 64
_DEPTH_STRIDE = 4


class HeightCamera(nn.Module):
    """Each cell takes the image features that it projects to at a few heights."""

    def __init__(self, config: CameraConfig, cameras: CameraSpec, lift: HeightLift, *, pretrained: bool) -> None:
        super().__init__()
        self.encoder = image_encoder(config.encoder, (cameras.height, cameras.width), pretrained=pretrained)
        self.project = conv_unit(config.encoder.channels, config.channels)
        self._stride, self.channels = cameras.feature_stride, config.channels * len(lift.heights)

    def forward(self, inputs: Mapping[str, Tensor], levels: Mapping[int, Tensor]) -> Tensor:
        features = self.project(levels[self._stride])
        return gather_to_grid(features.permute(0, 2, 3, 1).flatten(0, 2), inputs["lift"])


class DepthCamera(nn.Module):
    """Lift-splat, with each feature's depth predicted from the image and the LiDAR points that fall on it."""

    def __init__(self, config: CameraConfig, cameras: CameraSpec, lift: DepthLift, *, pretrained: bool) -> None:
        super().__init__()
        self._stride, self._bins, self.channels = cameras.feature_stride, lift.bins, config.channels
        (first, second, third), hidden = _DEPTH_WIDTHS, config.encoder.channels
        self.encoder = image_encoder(config.encoder, (cameras.height, cameras.width), pretrained=pretrained)
        self.guide = nn.Sequential(
            conv_unit(1, first, 1, bias=True),
            conv_unit(first, second, 5, _DEPTH_STRIDE, bias=True),
            conv_unit(second, third, 5, cameras.feature_stride // _DEPTH_STRIDE, bias=True),
        )
        self.predict = nn.Sequential(
            conv_unit(third + hidden, hidden, bias=True),
            conv_unit(hidden, hidden, bias=True),
            nn.Conv2d(hidden, lift.bins + self.channels, 1),
        )
        self.pool = SplatPooling(cameras.feature_size[0], len(lift.widths))
        self.downsample = nn.Sequential(
            *(conv_unit(self.channels, self.channels, stride=stride) for stride in (1, lift.per_cell, 1))
        )

    def forward(self, inputs: Mapping[str, Tensor], levels: Mapping[int, Tensor]) -> Tensor:
        joined = torch.cat([self.guide(inputs["depth"]), levels[self._stride]], dim=1)
        logits, context = self.predict(joined).split([self._bins, self.channels], dim=1)
        pooled: Tensor = self.downsample(self.pool(logits.softmax(dim=1), context, inputs))
        return pooled


class SplatPooling(nn.Module):
    """Sums depth probability times context into each cell, by the tables that `qtf_engines.splat` explains."""

    masks: Tensor

    def __init__(self, rows: int, pools: int) -> None:
        super().__init__()
        self._pools, row, bound = pools, torch.arange(rows), torch.arange(rows + 1)[:, None]
        self.register_buffer("masks", ((row >= bound[:, None]) & (row < bound)).flatten(0, 1).float(), persistent=False)

    def forward(self, probabilities: Tensor, context: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """Both are (cameras, channels, rows, columns)."""
        by_bin = with_empty_row(probabilities.permute(0, 3, 1, 2).flatten(0, 2))
        weights = F.embedding(inputs["runs"], by_bin) * F.embedding(inputs["spans"], self.masks)
        runs = with_empty_row((weights @ context.permute(0, 3, 2, 1).flatten(0, 1)).reshape(-1, context.shape[1]))
        sums = [gather_sum(runs, inputs[f"pool_{index}"]) for index in range(self._pools)]
        return gather_to_grid(torch.cat(sums), inputs["lift"])


def camera_branch(config: CameraConfig, cameras: CameraSpec, *, pretrained: bool) -> HeightCamera | DepthCamera:
    if isinstance(cameras.lift, DepthLift):
        return DepthCamera(config, cameras, cameras.lift, pretrained=pretrained)
    assert cameras.lift
    return HeightCamera(config, cameras, cameras.lift, pretrained=pretrained)
