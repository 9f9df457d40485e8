"""The three fusions of Q-TempFusion's Table A1. Each ends by joining the sensors' maps and the previous state.

The attention of the other two starts at zero, so they begin as the concatenation that they are trained from.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qtempfusion.models.config import COARSE_STRIDE, FusionConfig
from qtempfusion.models.layers import HEAD_SIZE, attend, cell_centres, conv_unit, from_tokens, mlp, silenced, to_tokens

_POINTS = 4
_REACH = 4.0
"""Cells."""


class Fusion(nn.Module):
    def __init__(self, config: FusionConfig, channels: Sequence[int], cells: int) -> None:
        """`channels` are those of the maps. With attention, the first two are the camera's and the LiDAR's."""
        super().__init__()
        self.mix = conv_unit(sum(channels), config.channels, config.kernel)
        kind = {"deformable": GuidedAttention, "self-attention": JointAttention}.get(config.method)
        self.attention = kind and kind(channels[0], channels[1], config.channels, cells)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        if self.attention:
            maps = [*self.attention(*maps[:2]), *maps[2:]]
        fused: Tensor = self.mix(torch.cat(list(maps), dim=1))
        return fused


class GuidedAttention(nn.Module):
    """LiDAR-guided deformable attention: each cell's LiDAR feature says where to read the camera's map."""

    centres: Tensor

    def __init__(self, camera: int, lidar: int, width: int, cells: int) -> None:
        super().__init__()
        self.guide, self.value = nn.Conv2d(lidar, 3 * _POINTS, 3, padding=1), nn.Conv2d(camera, HEAD_SIZE, 1)
        self.out, self._reach = silenced(nn.Conv2d(HEAD_SIZE, camera, 1)), 2 * _REACH / cells
        nn.init.uniform_(self.guide.get_parameter("bias"), -0.5, 0.5)
        self.register_buffer("centres", cell_centres(cells).view(cells, cells, 2), persistent=False)

    def forward(self, camera: Tensor, lidar: Tensor) -> tuple[Tensor, Tensor]:
        offsets, weights = self.guide(lidar).float().split([2 * _POINTS, _POINTS], dim=1)
        grid = self.centres + self._reach * offsets.tanh().unflatten(1, (_POINTS, 2)).permute(0, 1, 3, 4, 2)
        read = F.grid_sample(self.value(camera).float(), grid.flatten(1, 2), align_corners=False)
        return camera + self.out((read.unflatten(2, (_POINTS, -1)) * weights.softmax(dim=1)[:, None]).sum(dim=2)), lidar


class JointAttention(nn.Module):
    """Camera-LiDAR self-attention: one transformer block over coarse tokens of both maps."""

    centres: Tensor

    def __init__(self, camera: int, lidar: int, width: int, cells: int) -> None:
        super().__init__()
        width = -(-width // HEAD_SIZE) * HEAD_SIZE
        self.embed = nn.ModuleList(nn.Linear(channels, width) for channels in (camera, lidar))
        self.position, self.norms = mlp(2, width, width), nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.packed, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed_forward = mlp(width, 2 * width, width)
        self.out = nn.ModuleList(silenced(nn.Linear(width, channels)) for channels in (camera, lidar))
        self.register_buffer("centres", cell_centres(cells // COARSE_STRIDE), persistent=False)

    def forward(self, *maps: Tensor) -> list[Tensor]:
        position = self.position(self.centres)
        x = torch.cat([embed(to_tokens(item)) + position for embed, item in zip(self.embed, maps, strict=True)], dim=1)
        x = x + self.merge(attend(self.packed(self.norms[0](x))))
        x = x + self.feed_forward(self.norms[1](x))
        return [item + from_tokens(out(own)) for item, out, own in zip(maps, self.out, x.chunk(2, dim=1), strict=True)]
