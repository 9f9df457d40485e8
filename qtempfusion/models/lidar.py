"""The LiDAR branches. Each ends in a (batch, channels, rows, columns) map."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from qtempfusion.models.config import DetectorConfig
from qtempfusion.models.layers import gather_to_grid, linear_unit, with_empty_row
from qtf_calibration.tables import gather_linear
from qtf_engines.layout import PILLAR_FEATURES, POINT_PILLAR_FEATURES, SUBMANIFOLD_TAPS, VOXEL_FEATURES
from qtf_engines.spec import Pillars, PointPillars, Voxels

_BLOCKS_PER_LEVEL = 2
RAW_POINT_LAYERS = {"point-pillars": ("lidar.embed",), "voxels": ("lidar.stem",)}
"""By the cloud's kind, the layers that read positions in metres, of which int8 would keep about half a metre."""


class PillarEncoder(nn.Module):
    """A one-layer PointNet per pillar. The pillars of one cell lie side by side in its channels."""

    def __init__(self, pillars: Pillars, channels: int) -> None:
        super().__init__()
        self.embed = nn.Linear(PILLAR_FEATURES, channels)
        self.channels = channels * pillars.per_cell**2

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return gather_to_grid(self.embed(inputs["pillars"]).max(dim=1).values.relu(), inputs["canvas"])


class PointPillarEncoder(nn.Module):
    """PointPillars', in which a pillar's unused slots take part in the maximum."""

    def __init__(self, pillars: PointPillars, channels: int) -> None:
        super().__init__()
        self.embed = linear_unit(POINT_PILLAR_FEATURES, channels)
        self._points, self.channels = pillars.points, channels

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        points = self.embed(inputs["pillars"].reshape(-1, POINT_PILLAR_FEATURES))
        return gather_to_grid(points.reshape(-1, self._points, self.channels).max(dim=1).values, inputs["canvas"])


class SparseConv(nn.Module):
    """(sites, inputs) to (len(table), outputs). The weight is (outputs, inputs, taps), in the table's order."""

    def __init__(self, inputs: int, outputs: int, taps: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, taps) / math.sqrt(inputs * taps))

    def forward(self, rows: Tensor, table: Tensor) -> Tensor:
        out: Tensor = gather_linear(with_empty_row(rows), table, self.weight)
        return out


class SparseUnit(nn.Module):
    def __init__(self, inputs: int, outputs: int, taps: int = SUBMANIFOLD_TAPS) -> None:
        super().__init__()
        self.conv, self.norm = SparseConv(inputs, outputs, taps), nn.BatchNorm1d(outputs)

    def forward(self, rows: Tensor, table: Tensor, shortcut: Tensor | None = None) -> Tensor:
        out: Tensor = self.norm(self.conv(rows, table))
        return (out if shortcut is None else out + shortcut).relu()


class SparseLevel(nn.Module):
    """Residual blocks on one level's sites, then the step to the next level."""

    def __init__(self, inputs: int, outputs: int, taps: int) -> None:
        super().__init__()
        self.units = nn.ModuleList(SparseUnit(inputs, inputs) for _ in range(2 * _BLOCKS_PER_LEVEL))
        self.step = SparseUnit(inputs, outputs, taps)

    def forward(self, rows: Tensor, neighbours: Tensor, sources: Tensor) -> Tensor:
        for index in range(0, len(self.units), 2):
            rows = self.units[index + 1](self.units[index](rows, neighbours), neighbours, rows)
        out: Tensor = self.step(rows, sources)
        return out


class VoxelEncoder(nn.Module):
    """SECOND's sparse encoder. The last level's layers lie side by side in the channels, lowest first."""

    def __init__(self, voxels: Voxels, widths: tuple[int, ...], cells: int) -> None:
        super().__init__()
        self.stem = SparseUnit(VOXEL_FEATURES, widths[0])
        self.levels = nn.ModuleList(map(SparseLevel, widths, widths[1:], (step.taps for step in voxels.steps)))
        self.channels = widths[-1] * voxels.sizes(cells)[-1][2]

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        rows = self.stem(inputs["voxels"], inputs["neighbours_0"])
        for index, level in enumerate(self.levels):
            rows = level(rows, inputs[f"neighbours_{index}"], inputs[f"sources_{index + 1}"])
        return gather_to_grid(rows, inputs["canvas"])


def lidar_branch(config: DetectorConfig) -> PillarEncoder | PointPillarEncoder | VoxelEncoder | None:
    match config.spec.lidar.cloud:
        case None:
            return None
        case Pillars() as pillars:
            return PillarEncoder(pillars, *config.lidar_channels)
        case PointPillars() as pillars:
            return PointPillarEncoder(pillars, *config.lidar_channels)
        case Voxels() as voxels:
            return VoxelEncoder(voxels, config.lidar_channels, config.spec.grid.cells)
