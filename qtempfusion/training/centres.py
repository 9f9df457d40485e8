"""The centre head's targets and loss."""

from collections.abc import Mapping

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from qtempfusion.training.heatmaps import draw_heatmap, focal_loss, on_grid
from qtempfusion.training.sharing import Divisor
from qtf_engines.arrays import Tensors
from qtf_engines.boxes import Boxes
from qtf_engines.centres import AXIS, BOX_CHANNELS, HEADING, LOG_SIZE, OFFSET, VELOCITY, Z, encode
from qtf_engines.spec import Spec

_MIN_SIGMA = 0.7
_NEIGHBOURS = np.indices((3, 3)).reshape(2, -1).T - 1
_BOX_WEIGHTS = ((OFFSET, 0.5), (Z, 0.2), (LOG_SIZE, 0.5), (AXIS, 0.3), (HEADING, 0.3), (VELOCITY, 0.5))
_ATTRIBUTE_WEIGHT = 0.3


def centre_targets(boxes: Boxes, spec: Spec) -> Tensors:
    """From boxes in the grid's frame.

    `heatmap` is dense. The rest have a row for each cell at or next to a centre, so that a peak that is one
    cell off still holds a good box: `cells` (sample, row, column), `boxes`, `labels`, `attributes` (-1 for
    none) and `weights`, which sum to about one per box.
    """
    grid = spec.grid
    boxes, labels, peaks = on_grid(boxes, spec)
    names = spec.attribute_names
    attributes = np.array([names.index(name) if name in names else -1 for name in boxes.attribute], np.int64)
    sigmas = np.maximum(np.sqrt(boxes.size[:, 0] * boxes.size[:, 1]) / grid.cell_size / 4, _MIN_SIGMA)

    owners = np.repeat(np.arange(len(boxes)), len(_NEIGHBOURS))
    cells = (peaks[:, None] + _NEIGHBOURS).reshape(-1, 2).clip(0, grid.cells - 1)
    code = encode(boxes[owners], cells[:, 0], cells[:, 1], grid)
    distance = (code[:, OFFSET] ** 2).sum(axis=1)
    weights = np.exp(-distance / (2 * sigmas[owners] ** 2))
    weights /= np.bincount(owners, weights)[owners]
    # A cell between two boxes describes the nearer one.
    order = np.argsort(distance, kind="stable")
    kept = order[np.unique(cells[order] @ [grid.cells, 1], return_index=True)[1]]
    return {
        "heatmap": draw_heatmap(labels, peaks, sigmas, spec),
        "cells": np.pad(cells[kept], ((0, 0), (1, 0))),
        "boxes": code[kept],
        "labels": labels[owners[kept]],
        "attributes": attributes[owners[kept]],
        "weights": weights[kept].astype(np.float32),
    }


def centre_loss(
    outputs: Mapping[str, Tensor], targets: Mapping[str, Tensor], class_weights: Tensor, divisor: Divisor
) -> Tensor:
    """CenterNet's focal loss, L1 on boxes and cross-entropy on attributes, per labelled box."""
    per_class, peaks = focal_loss(outputs["heatmap"], targets["heatmap"])
    class_weights = class_weights.to(per_class.device)
    sample, row, column = targets["cells"].unbind(dim=1)
    channel_weights = per_class.new_empty(BOX_CHANNELS)
    for channels, weight in _BOX_WEIGHTS:
        channel_weights[channels] = weight
    known = targets["boxes"].isfinite()
    errors = (outputs["boxes"][sample, :, row, column].float() - targets["boxes"].nan_to_num()).abs() * known
    attributes = outputs["attributes"][sample, :, row, column].float()
    per_cell = errors @ channel_weights + _ATTRIBUTE_WEIGHT * F.cross_entropy(
        attributes, targets["attributes"], ignore_index=-1, reduction="none"
    )
    described = (per_cell * targets["weights"] * class_weights[targets["labels"]]).sum()
    return (per_class @ class_weights + described) / divisor(peaks)
