"""The box code that CenterPoint's, TransFusion's and SparseBEV's heads share, and their decoding."""

import numpy as np

from qtf_engines.arrays import Array, Tensors
from qtf_engines.boxes import Boxes
from qtf_engines.centres import LOG_SIZE, MAX_LOG_SIZE, OFFSET, Z, cell_centres, highest, sigmoid
from qtf_engines.nms import circle_nms, rotated_nms
from qtf_engines.spec import GridSpec, QueryHead, SparseHead, Spec, TaskHeads

CODE_CHANNELS = 10
SIN, COS, VELOCITY = 6, 7, slice(8, 10)
"""They follow the centre head's OFFSET, Z and LOG_SIZE. The velocity is in metres per second."""


def encode_proposals(boxes: Boxes, grid: GridSpec) -> Array:
    """(n, CODE_CHANNELS), as cell (0, 0) would give them. Another cell takes its column and row off the offset."""
    offset = (boxes.centre[:, :2] + grid.extent) / grid.cell_size - 0.5
    columns = offset, boxes.centre[:, 2], np.log(boxes.size), np.sin(boxes.yaw), np.cos(boxes.yaw), boxes.velocity
    return np.column_stack(columns).astype(np.float32)


def decode_queries(outputs: Tensors, spec: Spec, head: QueryHead) -> Boxes:
    labels, rows, columns = np.unravel_index(outputs["queries"][0], outputs["heatmap"].shape[1:])
    scores = outputs["query_scores"][0] * sigmoid(outputs["query_logits"][0, np.arange(len(labels)), labels])
    boxes = _boxes(outputs["query_boxes"][0], labels, rows, columns, scores, spec)
    boxes = boxes[_within(boxes.centre - boxes.size * [0, 0, 0.5], head.limits)]
    return boxes[np.argsort(-boxes.score, kind="stable")]


def query_cells(head: SparseHead, grid: GridSpec) -> Array:
    """(2, queries): the row and column that each query's box is measured from. They lie on a sunflower's spiral."""
    index = np.arange(head.queries)
    radius, angle = ((index + 0.5) / head.queries) ** 0.6, index * np.pi * (3 - np.sqrt(5))
    return np.asarray((1 + radius * np.stack([np.sin(angle), np.cos(angle)])) * grid.cells / 2, np.int64)


def decode_sparse(outputs: Tensors, spec: Spec, head: SparseHead) -> Boxes:
    logits = outputs["query_logits"][0]
    queries, labels = np.unravel_index(highest(logits.ravel(), head.min_score, head.max_boxes), logits.shape)
    rows, columns = query_cells(head, spec.grid)[:, queries]
    return _boxes(outputs["query_boxes"][0, queries], labels, rows, columns, sigmoid(logits[queries, labels]), spec)


def decode_tasks(outputs: Tensors, spec: Spec, head: TaskHeads) -> Boxes:
    parts, firsts = [], np.cumsum([0, *head.sizes])
    for task in range(len(head.sizes)):
        logits = outputs["heatmap"][0, firsts[task] : firsts[task + 1]]
        if head.best_class_only:
            logits = np.where(np.arange(len(logits))[:, None, None] == logits.argmax(axis=0), logits, -np.inf)
        found = highest(logits.ravel(), head.min_score, head.candidates)
        labels, rows, columns = np.unravel_index(found, logits.shape)
        code = outputs["boxes"][0, task * CODE_CHANNELS : (task + 1) * CODE_CHANNELS][:, rows, columns].T
        boxes = _boxes(code, labels + firsts[task], rows, columns, sigmoid(logits.ravel()[found]), spec)
        boxes = boxes[_within(boxes.centre, head.limits)]
        if head.iou_threshold is None:
            kept = circle_nms(boxes.centre, head.separations[task], head.max_boxes)
        else:
            kept = rotated_nms(boxes.centre, boxes.size, boxes.yaw, head.iou_threshold, head.max_boxes)
        parts.append(boxes[kept])
    return Boxes.join(parts)


def _boxes(code: Array, labels: Array, rows: Array, columns: Array, scores: Array, spec: Spec) -> Boxes:
    code = code.astype(np.float64)
    return Boxes(
        centre=np.hstack([cell_centres(rows, columns, spec.grid) + code[:, OFFSET] * spec.grid.cell_size, code[:, Z]]),
        size=np.exp(code[:, LOG_SIZE].clip(-MAX_LOG_SIZE, MAX_LOG_SIZE)),
        yaw=np.arctan2(code[:, SIN], code[:, COS]),
        velocity=code[:, VELOCITY],
        name=np.array(spec.class_names)[labels],
        attribute=np.full(len(code), ""),
        score=scores,
    )


def _within(points: Array, limits: tuple[float, float]) -> Array:
    return np.asarray((np.abs(points) <= np.repeat(limits, [2, 1])).all(axis=1))
