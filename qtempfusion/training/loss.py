"""What any head is trained towards, and by what loss."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from qtempfusion.data.dataroot import Dataroot, Scene, samples_of
from qtempfusion.data.taxonomy import LIDAR
from qtempfusion.training.centres import centre_loss, centre_targets
from qtempfusion.training.loop import Loss
from qtempfusion.training.occupancy import occupancy_loss, occupancy_targets
from qtempfusion.training.proposals import proposal_targets, query_loss, sparse_loss, task_loss
from qtempfusion.training.sharing import Divisor, own_count
from qtf_engines.arrays import Array, Tensors
from qtf_engines.spec import CentreHead, OccupancyHead, QueryHead, SparseHead, Spec, TaskHeads

_FRAMES_FOR_CLASS_COUNTS = 400


def build_targets(data: Dataroot, sample: str, global_from_grid: Array, spec: Spec) -> Tensors:
    """Empty for occupancy without labels."""
    if isinstance(spec.head, OccupancyHead):
        lidar_from_grid = np.linalg.solve(data.sensor_pose(sample, LIDAR), global_from_grid)
        labelled = data.has_labels(spec)
        return occupancy_targets(data.occupancy(sample, spec.head), lidar_from_grid, spec.head) if labelled else {}
    boxes = data.annotations(sample).detectable.transformed(np.linalg.inv(global_from_grid))
    return (centre_targets if isinstance(spec.head, CentreHead) else proposal_targets)(boxes, spec)


def model_loss(data: Dataroot, scenes: Sequence[Scene], spec: Spec, divisor: Divisor = own_count) -> Loss:
    match spec.head:
        case CentreHead():
            return partial(centre_loss, class_weights=_weigh_classes(data, scenes, spec), divisor=divisor)
        case TaskHeads() as head:
            return partial(task_loss, head=head, divisor=divisor)
        case QueryHead():
            return partial(query_loss, grid=spec.grid, divisor=divisor)
        case SparseHead() as head:
            return partial(sparse_loss, head=head, grid=spec.grid, divisor=divisor)
        case OccupancyHead() as head:
            return partial(occupancy_loss, head=head)


def _weigh_classes(data: Dataroot, scenes: Sequence[Scene], spec: Spec) -> Tensor:
    """The score counts every class alike, so rare ones weigh more. A box's mean weight is one."""
    samples = samples_of(scenes)
    samples = samples[:: max(len(samples) // _FRAMES_FOR_CLASS_COUNTS, 1)]
    names = np.concatenate([data.annotations(sample).detectable.name for sample in samples])
    counts = np.array([(names == name).sum() for name in spec.class_names]) + 1.0
    weights = np.maximum(counts, counts.max() / 50) ** -0.5
    return torch.tensor(weights * counts.sum() / (weights @ counts), dtype=torch.float32)
