"""Targets and losses for CenterPoint's, TransFusion's and SparseBEV's heads, with mmdetection3d's weights."""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from qtempfusion.training.heatmaps import draw_heatmap, focal_loss, on_grid
from qtempfusion.training.sharing import Divisor
from qtf_engines.arrays import Array, Tensors
from qtf_engines.boxes import Boxes
from qtf_engines.centres import LOG_SIZE, MAX_LOG_SIZE, OFFSET, Z
from qtf_engines.proposals import CODE_CHANNELS, COS, SIN, VELOCITY, encode_proposals, query_cells
from qtf_engines.spec import GridSpec, SparseHead, Spec, TaskHeads

_OVERLAP, _MIN_RADIUS = 0.1, 2
_BOX_WEIGHT, _VELOCITY_WEIGHT = 0.25, 0.2
_ALPHA = 0.25
_CLASS_COST, _DISTANCE_COST, _OVERLAP_COST = 0.15, 0.25, 0.25
_METRE_COST = 0.05
"""Sparse queries start far from their boxes, so distance must outweigh class."""
_Tensors = Mapping[str, Tensor]


def proposal_targets(boxes: Boxes, spec: Spec) -> Tensors:
    """From boxes in the grid's frame: `heatmap`, and for each box `cells` (sample, row, column), `boxes`, `labels`."""
    boxes, labels, peaks = on_grid(boxes, spec)
    radii = np.maximum(_radii(*(boxes.size[:, :2] / spec.grid.cell_size).T).astype(int), _MIN_RADIUS)
    return {
        "heatmap": draw_heatmap(labels, peaks, (2 * radii + 1) / 6, spec),
        "cells": np.pad(peaks, ((0, 0), (1, 0))),
        "boxes": encode_proposals(boxes, spec.grid),
        "labels": labels,
    }


def _radii(length: Array, width: Array) -> Array:
    """CornerNet's radius, in cells. Of its three cases, this one is the least at so small an overlap."""
    half = _OVERLAP * (length + width)
    return np.asarray(np.sqrt(half**2 + 4 * _OVERLAP * (1 - _OVERLAP) * length * width) - half)


def task_loss(outputs: _Tensors, targets: _Tensors, head: TaskHeads, divisor: Divisor) -> Tensor:
    """Summed over the tasks, each per box of its own."""
    sample, row, column = targets["cells"].unbind(dim=1)
    total, first = outputs["heatmap"].new_zeros((), dtype=torch.float32), 0
    for size, maps in zip(head.sizes, outputs["boxes"].split(CODE_CHANNELS, dim=1), strict=True):
        classes, own = slice(first, first + size), (targets["labels"] >= first) & (targets["labels"] < first + size)
        per_class, peaks = focal_loss(outputs["heatmap"][:, classes], targets["heatmap"][:, classes])
        code = _from_origin(maps[sample[own], :, row[own], column[own]], row[own], column[own])
        total = total + (per_class.sum() + _box_loss(code, targets["boxes"][own])) / divisor(peaks)
        first += size
    return total


def query_loss(outputs: _Tensors, targets: _Tensors, grid: GridSpec, divisor: Divisor) -> Tensor:
    per_class, peaks = focal_loss(outputs["heatmap"], targets["heatmap"])
    cells = outputs["queries"] % grid.cells**2
    code = _from_origin(outputs["query_boxes"], cells // grid.cells, cells % grid.cells)
    total, matched = _matched_loss(
        outputs["query_logits"].float(), code, targets, grid, _DISTANCE_COST / grid.extent / 2
    )
    return per_class.sum() / divisor(peaks) + total / divisor(matched)


def sparse_loss(outputs: _Tensors, targets: _Tensors, head: SparseHead, grid: GridSpec, divisor: Divisor) -> Tensor:
    """The mean over the layers that answered."""
    rows, columns = torch.from_numpy(query_cells(head, grid)).to(targets["labels"].device)
    layers = zip(*(outputs[name].split(head.queries, dim=1) for name in ("query_logits", "query_boxes")), strict=True)
    totals, matched = zip(
        *(
            _matched_loss(logits, _from_origin(code, rows, columns), targets, grid, _METRE_COST)
            for logits, code in layers
        ),
        strict=True,
    )
    return torch.stack(totals).mean() / divisor(matched[0])


def _matched_loss(
    logits: Tensor, code: Tensor, targets: _Tensors, grid: GridSpec, metre_cost: float
) -> tuple[Tensor, int]:
    """After matching queries with boxes one to one, a focal loss on classes and L1 on boxes; and the matches."""
    present = _ALPHA * torch.sigmoid(-logits).square() * F.softplus(-logits)
    absent = (1 - _ALPHA) * logits.sigmoid().square() * F.softplus(logits)
    total, matched = absent.sum(), 0
    for sample, class_costs in enumerate(present - absent):
        wanted, labels = (targets[name][targets["cells"][:, 0] == sample] for name in ("boxes", "labels"))
        metres, overlap = _box_distances(code[sample].detach(), wanted, grid)
        costs = _CLASS_COST * class_costs[:, labels].detach() + metre_cost * metres - _OVERLAP_COST * overlap
        queries, boxes = linear_sum_assignment(costs.nan_to_num().cpu().numpy())
        total = total + class_costs[queries, labels[boxes]].sum() + _box_loss(code[sample, queries], wanted[boxes])
        matched += len(boxes)
    return total, matched


def _from_origin(code: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return code.float() + F.pad(torch.stack([columns, rows], dim=-1), (0, CODE_CHANNELS - 2))


def _box_loss(code: Tensor, wanted: Tensor) -> Tensor:
    weights = wanted.isfinite() * _BOX_WEIGHT
    weights[:, VELOCITY] *= _VELOCITY_WEIGHT
    return ((code - wanted.nan_to_num()).abs() * weights).sum()


def _box_distances(code: Tensor, wanted: Tensor, grid: GridSpec) -> tuple[Tensor, Tensor]:
    """Each (queries, boxes): the L1 distance, and the overlap of the two boxes turned to the label's heading."""
    x, y = ((code[:, None, OFFSET] - wanted[:, OFFSET]) * grid.cell_size).unbind(dim=2)
    cos, sin = wanted[:, COS], wanted[:, SIN]
    apart = torch.stack([x * cos + y * sin, y * cos - x * sin, code[:, Z] - wanted[:, Z].T], dim=2).abs()
    own, other = code[:, None, LOG_SIZE].clamp(max=MAX_LOG_SIZE).exp(), wanted[:, LOG_SIZE].exp()
    shared = ((own + other) / 2 - apart).minimum(own.minimum(other)).relu().prod(dim=2)
    overlap = shared / (own.prod(dim=2) + other.prod(dim=1) - shared)
    return x.abs() + y.abs(), overlap
