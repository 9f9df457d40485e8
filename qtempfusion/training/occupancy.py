"""Targets and loss for semantic Gaussians: cross-entropy and Lovasz-softmax, estimated on a sample of the voxels."""

import zlib
from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qtf_engines.arrays import Array, Tensors
from qtf_engines.occupancy import touching
from qtf_engines.spec import OccupancyHead

_PER_CLASS, _EMPTY_BESIDE, _EMPTY_ELSEWHERE = 1000, 5000, 5000
_BALANCE = 0.3
"""A class's voxels weigh its count to the power of minus this."""
_FLOOR = 1e-4


def occupancy_targets(labels: Array, lidar_from_grid: Array, head: OccupancyHead) -> Tensors:
    """`cells` (sample, x, y, z) with their `labels` from 0, and as `weights` how many voxels each stands for.

    Each class is sampled apart. So are the empty voxels beside something upright, where most mistakes are made.
    """
    solid = labels != head.empty
    upright = solid & np.roll(solid, 1, axis=2)
    beside = np.logical_or.reduce([np.roll(upright, step, axis) for axis in range(3) for step in (-1, 1)])
    strata, rng = (labels + (beside & ~solid)).ravel(), np.random.default_rng(zlib.crc32(lidar_from_grid.tobytes()))
    order, ends = np.argsort(strata, kind="stable"), np.bincount(strata, minlength=head.empty + 2).cumsum()
    limits = [*[_PER_CLASS] * len(head.classes), _EMPTY_ELSEWHERE, _EMPTY_BESIDE]
    groups = np.split(order, ends[:-1])[1:]  # the first is unknown
    drawn = [
        rng.choice(group, min(len(group), limit), replace=False) for group, limit in zip(groups, limits, strict=True)
    ]
    voxels, counts = np.concatenate(drawn), np.array(list(map(len, drawn)))
    return {
        "cells": np.column_stack([np.zeros_like(voxels), *np.unravel_index(voxels, head.shape)]),
        "labels": labels.ravel()[voxels].astype(np.int64) - 1,
        "weights": np.repeat(np.diff(ends) / counts.clip(1), counts).astype(np.float32),
        "index_from_grid": (head.index_from_lidar @ lidar_from_grid).astype(np.float32)[None],
    }


def occupancy_loss(outputs: Mapping[str, Tensor], targets: Mapping[str, Tensor], head: OccupancyHead) -> Tensor:
    """The mean over the frames."""
    losses = []
    for sample, move in enumerate(targets["index_from_grid"]):
        cells, labels, weights = (
            targets[key][targets["cells"][:, 0] == sample] for key in ("cells", "labels", "weights")
        )
        means, whitening, densities = (outputs[key][sample].float() for key in ("means", "whitening", "densities"))
        placed = means @ move[:3, :3].T + move[:3, 3], whitening @ torch.linalg.inv(move[:3, :3])
        chances = probabilities(*placed, densities, cells[:, 1:], head)
        balanced = weights * labels.bincount(weights)[labels] ** -_BALANCE
        entropy = -(chances.gather(1, labels[:, None])[:, 0] + _FLOOR).log() @ balanced / balanced.sum()
        losses.append(entropy + lovasz(chances[:, :-1], labels, weights))
    return torch.stack(losses).mean()


def probabilities(means: Tensor, whitening: Tensor, densities: Tensor, voxels: Tensor, head: OccupancyHead) -> Tensor:
    """(voxels, classes and empty), from Gaussians whose places and axes are in voxel indices."""
    rows = np.full(head.shape, -1, np.int32)
    rows[*voxels.cpu().numpy().T] = np.arange(len(voxels))
    pairs = touching(means.detach().cpu().numpy(), whitening.detach().cpu().numpy(), rows)
    by_voxel = pairs[1].astype(np.min_scalar_type(len(voxels))).argsort(kind="stable")  # a radix sort
    owners, slots = torch.from_numpy(pairs.take(by_voxel, axis=1)).to(means.device)
    x, y, z = (index[slots] - mean.gather(0, owners) for index, mean in zip(voxels.T, means.T, strict=True))
    axes = ([item.gather(0, owners) for item in axis] for axis in whitening.permute(1, 2, 0))
    bells = (torch.stack([(a * x + b * y + c * z).square() for a, b, c in axes]).sum(dim=0) / -2).exp()
    starts = torch.searchsorted(slots, torch.arange(len(voxels), device=slots.device))
    totals = F.embedding_bag(owners, densities, starts, mode="sum", per_sample_weights=bells)
    total = totals.sum(dim=1, keepdim=True) + _FLOOR**2
    return torch.cat([totals * (-torch.expm1(-total) / total), (-total).exp()], dim=1)


def lovasz(chances: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Lovasz-softmax (Berman et al., 2018) over the classes that are present, with a weight for each voxel."""
    present = labels[labels < chances.shape[1]].unique()
    inside = labels == present[:, None]
    errors, order = (inside.float() - chances.T[present]).abs().sort(dim=1, descending=True)
    own, other = (inside * weights).gather(1, order), (~inside * weights).gather(1, order)
    size = own.sum(dim=1, keepdim=True)
    jaccard = 1 - (size - own.cumsum(dim=1)) / (size + other.cumsum(dim=1))
    total: Tensor = (errors * jaccard.diff(dim=1, prepend=torch.zeros_like(size))).sum()
    return total / max(len(present), 1)
