"""Any head's outputs to global boxes, or to voxels."""

from dataclasses import replace

import numpy as np

from qtf_engines.arrays import Array, Tensors
from qtf_engines.boxes import Boxes
from qtf_engines.centres import decode_centres
from qtf_engines.frame import Frame
from qtf_engines.occupancy import decode_occupancy
from qtf_engines.preprocess import grid_pose, lidar_pose
from qtf_engines.proposals import decode_queries, decode_sparse, decode_tasks
from qtf_engines.spec import CentreHead, OccupancyHead, QueryHead, SparseHead, Spec, TaskHeads

Found = Boxes | Array
"""What a model finds in a frame: boxes, or each voxel's class."""


def decode(outputs: Tensors, spec: Spec, frame: Frame) -> Found:
    """Every number in the result is finite: a box with any other is left out."""
    head, pose = spec.head, grid_pose(frame, spec.grid)
    with np.errstate(invalid="ignore"):
        match head:
            case OccupancyHead():
                return decode_occupancy(outputs, head, np.linalg.solve(lidar_pose(frame), pose))
            case CentreHead():
                boxes = decode_centres(outputs, spec, head)
            case QueryHead():
                boxes = decode_queries(outputs, spec, head)
            case SparseHead():
                boxes = decode_sparse(outputs, spec, head)
            case TaskHeads():
                boxes = decode_tasks(outputs, spec, head)
        boxes = boxes.transformed(pose)
    numbers = np.column_stack([boxes.centre, boxes.size, boxes.yaw, boxes.velocity, boxes.score])
    boxes = boxes[np.isfinite(numbers).all(axis=1)]

    if isinstance(head, CentreHead):
        return boxes
    labels = (boxes.name[:, None] == np.array(spec.class_names)).argmax(axis=1)
    choices = np.array([(item.attributes or ("",))[end] for item in spec.classes for end in (-1, 0)])
    return replace(boxes, attribute=choices[2 * labels + (np.hypot(*boxes.velocity.T) > head.moving_speed)])
