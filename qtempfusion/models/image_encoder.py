"""A timm transformer and the neck that merges its levels."""

from functools import partial
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.models.swin_transformer import SwinTransformerBlock
from torch import Tensor, nn

from qtempfusion.errors import QtfError
from qtempfusion.models.config import PYRAMID_STRIDES, ImageEncoderConfig
from qtempfusion.models.layers import conv_unit, lateral


class ImageEncoder(nn.Module):
    """(n, 3, height, width) to maps by their stride."""

    def __init__(self, config: ImageEncoderConfig, size: tuple[int, int], *, pretrained: bool) -> None:
        super().__init__()
        self.config = config
        # timm also takes hub and folder addresses, which a checkpoint must not be able to make us open.
        if ":" in config.backbone or not timm.is_model(config.backbone):
            raise QtfError(f"timm has no backbone named '{config.backbone}'.")
        options: dict[str, Any] = {"img_size": size, "out_indices": config.taps, **config.overrides}
        try:
            self.backbone: Any = timm.create_model(config.backbone, pretrained, features_only=True, **options)
        except (TypeError, AssertionError, IndexError, RuntimeError, OSError) as error:
            raise QtfError(f"timm cannot make {config.backbone} with {options}: {error}") from error
        for block in self.backbone.modules():
            if config.pads_before_shift and isinstance(block, SwinTransformerBlock):
                _pad_before_shift(block)

    def _taps(self, images: Tensor) -> list[Tensor]:
        return [tap.permute(0, 3, 1, 2) if self.backbone.output_fmt == "NHWC" else tap for tap in self.backbone(images)]


class SumEncoder(ImageEncoder):
    """A four-level feature pyramid."""

    def __init__(self, config: ImageEncoderConfig, size: tuple[int, int], *, pretrained: bool) -> None:
        super().__init__(config, size, pretrained=pretrained)
        info = self.backbone.feature_info
        self.laterals = nn.ModuleList(
            lateral(channels, config.channels, reduction, stride)
            for channels, reduction, stride in zip(info.channels(), info.reduction(), PYRAMID_STRIDES, strict=True)
        )

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        levels: list[Tensor] = [project(tap) for project, tap in zip(self.laterals, self._taps(images), strict=True)]
        for level in reversed(range(len(levels) - 1)):
            levels[level] = levels[level] + F.interpolate(levels[level + 1], scale_factor=2.0)
        return dict(zip(PYRAMID_STRIDES, levels, strict=True))


class ConcatEncoder(ImageEncoder):
    """BEVFusion's neck: from the coarsest level on, enlarge, join with the next, and convolve."""

    def __init__(self, config: ImageEncoderConfig, size: tuple[int, int], *, pretrained: bool) -> None:
        super().__init__(config, size, pretrained=pretrained)
        widths, channels = self.backbone.feature_info.channels(), config.channels
        self.norms = nn.ModuleList(map(nn.LayerNorm, widths))
        coarser = [*[channels] * (len(widths) - 2), widths[-1]]
        self.merges = nn.ModuleList(
            nn.Sequential(conv_unit(own + other, channels, 1), conv_unit(channels, channels))
            for own, other in zip(widths, coarser, strict=False)
        )

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        taps = zip(self.norms, self._taps(images), strict=True)
        levels = [norm(tap.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) for norm, tap in taps]
        for level in reversed(range(len(self.merges))):
            enlarged = F.interpolate(levels[level + 1], levels[level].shape[2:], mode="bilinear")
            levels[level] = self.merges[level](torch.cat([levels[level], enlarged], dim=1))
        return dict(zip(self.backbone.feature_info.reduction(), levels[:-1], strict=False))


def image_encoder(config: ImageEncoderConfig, size: tuple[int, int], *, pretrained: bool) -> ImageEncoder:
    return (SumEncoder if config.neck == "sum" else ConcatEncoder)(config, size, pretrained=pretrained)


def _pad_before_shift(block: Any) -> None:
    """Hand the attention a map of whole windows, and crop what it returns."""
    rows, columns = (-size % window for size, window in zip(block.input_resolution, block.window_size, strict=True))
    block.norm1.register_forward_hook(partial(_pad, rows, columns))
    block.drop_path1.register_forward_pre_hook(partial(_crop, *block.input_resolution))


def _pad(rows: int, columns: int, _module: nn.Module, _inputs: Any, x: Tensor) -> Tensor:
    return F.pad(x, (0, 0, 0, columns, 0, rows))


def _crop(rows: int, columns: int, _module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, :rows, :columns]
