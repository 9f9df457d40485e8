"""Boxes to the centre head's regression channels, and the head's maps back to boxes."""

import numpy as np

from qtf_engines.arrays import Array, Tensors
from qtf_engines.boxes import Boxes
from qtf_engines.nms import ellipse_nms
from qtf_engines.spec import CentreHead, GridSpec, Spec

BOX_CHANNELS = 12
OFFSET, Z, LOG_SIZE, AXIS, HEADING, VELOCITY = (
    slice(0, 2),
    slice(2, 3),
    slice(3, 6),
    slice(6, 8),
    slice(8, 10),
    slice(10, 12),
)
# AXIS holds cos and sin of twice the yaw. It stays sharp when front and back look alike, and HEADING,
# cos and sin of the yaw itself, then only has to choose between the two.
_SPEED_UNIT = 2.0
MAX_LOG_SIZE = 6.0
_CANDIDATES_PER_BOX = 8


def cell_centres(rows: Array, columns: Array, grid: GridSpec) -> Array:
    """(n, 2) x and y in metres."""
    return np.asarray((np.stack([columns, rows], axis=1) + 0.5) * grid.cell_size - grid.extent)


def sigmoid(logits: Array) -> Array:
    return np.asarray((1 + np.tanh(logits.astype(np.float64) / 2)) / 2)


def highest(logits: Array, min_score: float, count: int) -> Array:
    """Where the best `count` of flat `logits` that score above `min_score` are, best first."""
    found = np.flatnonzero(logits > np.log(min_score / (1 - min_score)))
    if len(found) > count:
        found = found[logits[found] >= np.partition(logits[found], -count)[-count]]
    return np.asarray(found[np.argsort(-logits[found], kind="stable")[:count]])


def encode(boxes: Boxes, rows: Array, columns: Array, grid: GridSpec) -> Array:
    """(n, BOX_CHANNELS): what the cell (rows[i], columns[i]) should say of boxes[i], given in the grid's frame."""
    code = np.empty((len(boxes), BOX_CHANNELS), np.float32)
    code[:, OFFSET] = (boxes.centre[:, :2] - cell_centres(rows, columns, grid)) / grid.cell_size
    code[:, Z] = boxes.centre[:, 2:]
    code[:, LOG_SIZE] = np.log(boxes.size)
    code[:, AXIS] = np.stack([np.cos(2 * boxes.yaw), np.sin(2 * boxes.yaw)], axis=1)
    code[:, HEADING] = np.stack([np.cos(boxes.yaw), np.sin(boxes.yaw)], axis=1)
    code[:, VELOCITY] = boxes.velocity / _SPEED_UNIT
    return code


def decode_centres(outputs: Tensors, spec: Spec, head: CentreHead) -> Boxes:
    """One frame's `heatmap`, `boxes` and `attributes` maps to boxes in the grid's frame, best first."""
    logits = outputs["heatmap"][0].ravel()
    found = highest(logits, head.min_score, head.max_boxes * _CANDIDATES_PER_BOX)
    labels, rows, columns = np.unravel_index(found, outputs["heatmap"].shape[1:])

    code = outputs["boxes"][0][:, rows, columns].T.astype(np.float64)
    centre = np.hstack([cell_centres(rows, columns, spec.grid) + code[:, OFFSET] * spec.grid.cell_size, code[:, Z]])
    size = np.exp(code[:, LOG_SIZE].clip(-MAX_LOG_SIZE, MAX_LOG_SIZE))
    axis = np.arctan2(*code[:, AXIS].T[::-1]) / 2
    kept = ellipse_nms(centre, size, axis, labels, head.max_boxes)
    code, axis, labels = code[kept], axis[kept], labels[kept]
    backwards = (code[:, HEADING] * np.stack([np.cos(axis), np.sin(axis)], axis=1)).sum(axis=1) < 0
    return Boxes(
        centre=centre[kept],
        size=size[kept],
        yaw=axis + np.pi * backwards,
        velocity=code[:, VELOCITY] * _SPEED_UNIT,
        name=np.array(spec.class_names)[labels],
        attribute=_attributes(outputs["attributes"][0][:, rows[kept], columns[kept]].T, labels, spec),
        score=sigmoid(logits[found[kept]]),
    )


def _attributes(logits: Array, labels: Array, spec: Spec) -> Array:
    """The likeliest of the attributes that each box's class can have."""
    names = spec.attribute_names
    allowed = np.array([[name in item.attributes for name in names] for item in spec.classes], bool)
    # The added last column, "no attribute", wins only where the class has none.
    scores = np.pad(np.where(allowed[labels], logits, -np.inf), ((0, 0), (0, 1)), constant_values=-1e30)
    return np.asarray(np.array([*names, ""])[scores.argmax(axis=1)])
