"""The dense class scores that every head learns: their targets, and CenterNet's focal loss."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qtf_engines.arrays import Array
from qtf_engines.boxes import Boxes
from qtf_engines.spec import Spec


def on_grid(boxes: Boxes, spec: Spec) -> tuple[Boxes, Array, Array]:
    """Of boxes in the grid's frame, those that the model can find; their classes; and their (row, column)."""
    grid = spec.grid
    boxes = boxes[np.isin(boxes.name, spec.class_names) & (np.abs(boxes.centre[:, :2]) < grid.extent).all(axis=1)]
    labels = np.array([spec.class_names.index(name) for name in boxes.name], np.int64)
    peaks = ((boxes.centre[:, [1, 0]] + grid.extent) / grid.cell_size).astype(np.int64).clip(0, grid.cells - 1)
    return boxes, labels, peaks


def draw_heatmap(labels: Array, peaks: Array, sigmas: Array, spec: Spec) -> Array:
    """(1, classes, cells, cells). Each bump is cut off at three sigma."""
    heatmap = np.zeros((1, len(spec.classes), spec.grid.cells, spec.grid.cells), np.float32)
    for label, peak, sigma in zip(labels, peaks, sigmas, strict=True):
        reach = int(3 * sigma)
        rows, columns = (np.arange(max(at - reach, 0), min(at + reach + 1, spec.grid.cells)) for at in peak)
        bump = np.exp(-((rows[:, None] - peak[0]) ** 2 + (columns - peak[1]) ** 2) / (2 * sigma**2))
        window = heatmap[0, label, rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        np.maximum(window, bump, out=window)
    return heatmap


def focal_loss(logits: Tensor, wanted: Tensor) -> tuple[Tensor, int]:
    """The sum for each class, and the number of peaks."""
    logits, peaks = logits.float().contiguous(), (wanted == 1).nonzero(as_tuple=True)
    imagined = (logits.sigmoid().square() * F.softplus(logits) * (1 - wanted).square().square()).sum(dim=(0, 2, 3))
    missed = torch.sigmoid(-logits[peaks]).square() * F.softplus(-logits[peaks])
    return imagined.index_add(0, peaks[1], missed), len(missed)
