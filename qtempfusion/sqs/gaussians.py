"""3D Gaussians, and their projection into a camera."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NEAR = 0.5
"""Metres. Nearer Gaussians are not drawn."""
BLUR = 0.3
"""Square pixels added to each footprint's variance, so that none falls between the pixels."""
_OFF_SCREEN = 0.15
"""The linearisation is made no farther outside the image than this share of its size."""


class Gaussians(NamedTuple):
    means: Tensor
    """(..., 3) metres."""
    rotations: Tensor
    """(..., 4) quaternions w, x, y, z, of any length."""
    scales: Tensor
    """(..., 3) standard deviations along their own axes."""
    opacities: Tensor
    colours: Tensor
    """(..., 3) from 0 to 1; or for semantic Gaussians, the probability of each class."""

    def select(self, index: int | Tensor) -> "Gaussians":
        return Gaussians(*(item[index] for item in self))

    def axes(self) -> Tensor:
        """(..., 3, 3): the scaled axes as columns. The covariance is this times its transpose."""
        w, x, y, z = F.normalize(self.rotations, dim=-1).unbind(dim=-1)
        halves = (
            (0.5 - y * y - z * z, x * y - w * z, x * z + w * y),
            (x * y + w * z, 0.5 - x * x - z * z, y * z - w * x),
            (x * z - w * y, y * z + w * x, 0.5 - x * x - y * y),
        )
        return 2 * torch.stack([torch.stack(row, dim=-1) for row in halves], dim=-2) * self.scales[..., None, :]


class Views(NamedTuple):
    camera_from_world: Tensor
    """(cameras, 4, 4)."""
    intrinsics: Tensor
    """(cameras, 3, 3). Pixel (0, 0) covers [0, 1) x [0, 1)."""
    height: int
    width: int


class Footprints(NamedTuple):
    """The Gaussians in front of one camera, nearest first."""

    centres: Tensor
    """(n, 2) pixels."""
    covariances: Tensor
    """(n, 2, 2)."""
    opacities: Tensor
    values: Tensor
    """(n, 4): the colour, and the camera z."""


def project(gaussians: Gaussians, views: Views, camera: int) -> Footprints:
    """Linearised at each centre, as in EWA splatting."""
    pose, intrinsics = views.camera_from_world[camera], views.intrinsics[camera]
    points = gaussians.means @ pose[:3, :3].T + pose[:3, 3]
    order = points[:, 2].argsort(stable=True)
    order = order[points[order, 2] > NEAR]
    gaussians, points = gaussians.select(order), points[order]
    depths, size = points[:, 2:], points.new_tensor([views.width, views.height])
    centres = points @ intrinsics[:2].T / depths
    held = centres.clamp(-_OFF_SCREEN * size, (1 + _OFF_SCREEN) * size)
    jacobians = (intrinsics[:2] - held[..., None] * intrinsics[2]) / depths[..., None]
    spread = jacobians @ pose[:3, :3] @ gaussians.axes()
    covariances = spread @ spread.mT + BLUR * torch.eye(2, device=points.device)
    return Footprints(centres, covariances, gaussians.opacities, torch.cat([gaussians.colours, depths], dim=1))
