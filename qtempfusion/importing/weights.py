"""mmdetection3d's tensors in qtf's layouts. Every change here leaves the function as it was."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from qtempfusion.models.detector import FusionDetector
from qtf_engines.layout import VOXEL_FEATURES
from qtf_engines.spec import DepthLift, Spec, Voxels

CLASS_BIAS = "bbox_head.class_encoding.bias"
_FIRST_SPARSE = "pts_middle_encoder.conv_input.0.weight"
_LARGER_EPSILON = ("pts_voxel_encoder.", "pts_middle_encoder.", "pts_backbone.", "pts_neck.")
_EPSILON_GAP = 1e-3 - 1e-5
_ON_THE_GRID = ("view_transform.downsample.", "fusion_layer.", "pts_backbone.", "pts_neck.", "bbox_head.")
_POOLED_HEIGHT = 20.0


def convert(key: str, state: Mapping[str, Tensor], model: FusionDetector) -> Tensor:
    """Their tensor `key`, for `model`."""
    value, spec = state[key].float(), model.config.spec
    if key.endswith("running_var") and key.startswith(_LARGER_EPSILON):
        return value + _EPSILON_GAP
    if value.ndim == 5:
        # The file's version marks cannot tell the layouts apart: mmengine erased them.
        inputs_last = state[_FIRST_SPARSE].shape[-1] == VOXEL_FEATURES
        return (value.movedim(-1, 1) if inputs_last else value.permute(4, 3, 0, 1, 2)).flatten(2)
    if re.match(r"img_backbone\..*\.downsample\.", key):  # from (channel, row, column) to (column, row, channel)
        return torch.unflatten(value, -1, (-1, 2, 2)).transpose(-1, -3).flatten(-3)
    if key == "bbox_head.class_encoding.weight":
        return value[..., 0].T + state[CLASS_BIAS]
    if re.fullmatch(r"pts_bbox_head\..*\.reg\.1\.bias", key):  # from a cell's corner to its centre
        return value - 0.5
    if key == ("fusion_layer.0.weight" if model.fusion else "pts_backbone.blocks.0.0.weight"):
        value = reorder_lidar_channels(value, model)
    if value.ndim == 4 and key.startswith(_ON_THE_GRID) and isinstance(spec.lidar.cloud, Voxels):
        return value.mT  # BEVFusion's maps have rows along x
    return value[..., 0] if value.ndim == 3 else value


def reorder_lidar_channels(weight: Tensor, model: FusionDetector) -> Tensor:
    """The LiDAR map's channels come last. Theirs are (feature, z), and ours (z, feature)."""
    assert model.lidar
    others, lidar = weight.split([weight.shape[1] - model.lidar.channels, model.lidar.channels], dim=1)
    lidar = lidar.unflatten(1, (model.config.lidar_channels[-1], -1)).transpose(1, 2).flatten(1, 2)
    return torch.cat([others, lidar], dim=1)


def fixed_buffers(spec: Spec, model: FusionDetector, modules: Mapping[str, str]) -> dict[str, Tensor]:
    """What they store and qtf derives from the configuration. A file that differs was made for another geometry."""
    if spec.cameras is None or not isinstance(lift := spec.cameras.lift, DepthLift):
        return {}
    side, (rows, columns) = spec.grid.cells * lift.per_cell, spec.cameras.feature_size
    size = spec.grid.cell_size / lift.per_cell
    axes = (
        lift.first_depth + lift.depth_step * torch.arange(lift.bins),
        torch.linspace(0, spec.cameras.height - 1, rows),
        torch.linspace(0, spec.cameras.width - 1, columns),
    )
    return {
        "view_transform.dx": torch.tensor([size, size, _POOLED_HEIGHT]),
        "view_transform.bx": torch.tensor([size / 2 - spec.grid.extent] * 2 + [0.0]),
        "view_transform.nx": torch.tensor([side, side, 1]),
        "view_transform.frustum": torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], dim=-1),
        **{
            f"{modules[path]}.relative_position_index": module.get_buffer("relative_position_index")
            for path, module in model.named_modules()
            if path.endswith(".attn")
        },
    }
