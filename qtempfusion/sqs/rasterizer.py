"""Differentiable splatting: depth-sorted Gaussians, alpha-composited tile by tile."""

import math
import os
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from qtempfusion.sqs.gaussians import BLUR, NEAR, Footprints, Gaussians, Views, project

MIN_ALPHA, MAX_ALPHA = 1 / 255, 0.999
_TILE = 8
_BLOCK_PAIRS = {"cpu": 1 << 13, "cuda": 1 << 19}
"""Of a Gaussian and a tile. Only one block's pixels are held at a time, in the backward pass too."""


@cache
def _load_gsplat_kernels() -> bool:
    """Whether gsplat's CUDA extension is available. Without a prebuilt one, the first import compiles it with nvcc."""
    if find_spec("gsplat") is None:
        return False
    from torch.utils.cpp_extension import get_default_build_root

    # gsplat deletes PyTorch's own lock and build directory, so concurrent ranks would break each other's compilation.
    build_root = os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root()
    with FileLock(Path(build_root, "qtf-gsplat.lock")):
        return import_module("gsplat.cuda._backend")._C is not None


def render(gaussians: Gaussians, views: Views) -> Tensor:
    """(cameras, height, width, 5): colour, camera z and opacity, each summed with the compositing weights."""
    if gaussians.means.is_cuda and _load_gsplat_kernels():
        import gsplat

        values, opacity, _ = gsplat.rasterization(
            *gaussians, *views[:2], views.width, views.height, near_plane=NEAR, eps2d=BLUR, render_mode="RGB+D"
        )
        return torch.cat([values, opacity], dim=-1)
    cameras = range(len(views.intrinsics))
    return torch.stack([_draw(project(gaussians, views, camera), views.height, views.width) for camera in cameras])


def _draw(footprints: Footprints, height: int, width: int) -> Tensor:
    rows, columns = -(-height // _TILE), -(-width // _TILE)
    members, counts = _bin(footprints, rows, columns)
    (xx, xy), (_, yy) = (row.unbind(dim=1) for row in footprints.covariances.unbind(dim=1))
    inverse = torch.stack([yy, -xy, xx], dim=1) / (xx * yy - xy * xy).clamp(min=BLUR**2)[:, None]
    log_opacity = footprints.opacities.clamp(min=MIN_ALPHA / 2).log()[:, None]
    values = F.pad(footprints.values, (0, 1), value=1.0)
    packed = torch.cat([footprints.centres, inverse, log_opacity, values], dim=1)

    order, starts, parts = counts.argsort(descending=True), counts.cumsum(dim=0) - counts, []
    for tiles in _blocks(order, counts):
        slots = torch.arange(int(counts[tiles[0]]), device=order.device)
        used = slots < counts[tiles, None]
        corners = torch.stack([tiles % columns, tiles // columns], dim=1) * _TILE
        listed = members[(starts[tiles, None] + slots) * used]
        parts.append(
            checkpoint(_composite, packed, listed, used, corners, use_reentrant=False, preserve_rng_state=False)
        )
    image = torch.cat(parts)[order.argsort()].view(rows, columns, _TILE, _TILE, -1)
    return image.transpose(1, 2).reshape(rows * _TILE, columns * _TILE, -1)[:height, :width]


@torch.no_grad()
def _bin(footprints: Footprints, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """The Gaussians that reach each tile with a visible alpha, tile after tile and nearest first; and how many."""
    sigmas_squared = 2 * (footprints.opacities / MIN_ALPHA).log().clamp(min=0)
    reach = (sigmas_squared[:, None] * footprints.covariances.diagonal(dim1=1, dim2=2)).sqrt()
    limits = reach.new_tensor([columns, rows])
    first = ((footprints.centres - reach) / _TILE).floor().clamp(min=0).minimum(limits).long()
    spans = ((footprints.centres + reach) / _TILE).ceil().clamp(min=0).minimum(limits).long() - first
    areas = spans.prod(dim=1)
    members = torch.repeat_interleave(areas)
    within = torch.arange(len(members), device=areas.device) - (areas.cumsum(dim=0) - areas)[members]
    across = spans[members, 0]
    tiles = (first[members, 1] + within // across) * columns + first[members, 0] + within % across
    return members[tiles.argsort(stable=True)], tiles.bincount(minlength=rows * columns)


def _blocks(order: Tensor, counts: Tensor) -> Iterator[Tensor]:
    """Tiles of about one fullness, fullest first, so that little of a block is padding."""
    start, sizes = 0, counts[order].tolist()
    while start < len(order):
        end = start + max(_BLOCK_PAIRS[order.device.type] // max(sizes[start], 1), 1)
        yield order[start:end]
        start = end


def _composite(packed: Tensor, listed: Tensor, used: Tensor, corners: Tensor) -> Tensor:
    """(tiles, pixels, 5). The exponent is a quadratic in a pixel's place in its tile, and so one matrix product."""
    centres, shape, values = F.embedding(listed, packed).split([2, 4, 5], dim=2)
    (x, y), (a, b, c, log_opacity) = (centres - corners[:, None] - _TILE / 2).unbind(dim=2), shape.unbind(dim=2)
    along_x, along_y = a * x + b * y, b * x + c * y
    constant = (log_opacity - (x * along_x + y * along_y) / 2).masked_fill(~used, -torch.inf)
    place = torch.arange(_TILE).to(packed) + (1 - _TILE) / 2
    v, u = torch.cartesian_prod(place, place).unbind(dim=1)
    monomials = torch.stack([-u * u / 2, -u * v, -v * v / 2, u, v, torch.ones_like(u)], dim=1)
    # Clamped from below too, since the exponential is slow where its result is denormal.
    exponents = F.hardtanh(
        monomials @ torch.stack([a, b, c, along_x, along_y, constant], dim=1), -20, math.log(MAX_ALPHA)
    )
    alphas = F.threshold(exponents.exp(), MIN_ALPHA, 0)
    passed = (-alphas).log1p()
    return torch.bmm(alphas * F.hardtanh(passed.cumsum(dim=2) - passed, -30, 1).exp(), values)
