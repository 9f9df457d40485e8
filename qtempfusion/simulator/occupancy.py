"""Exact semantic occupancy for a simulated keyframe, on SurroundOcc's grid."""

import numpy as np

from qtempfusion.data.taxonomy import CLASS_OF_CATEGORY, OCCUPANCY
from qtempfusion.simulator.catalogue import Kind
from qtempfusion.simulator.layout import KERB, PAVEMENT
from qtempfusion.simulator.world import World
from qtf_engines.arrays import Array, kernel

_GROUND = "driveable_surface", "sidewalk", "terrain"


def voxel_classes(world: World, time: float, global_from_lidar: Array) -> Array:
    """Hidden surfaces count, and the insides do not."""
    size = OCCUPANCY.voxel_size
    global_from_index = global_from_lidar @ np.linalg.inv(OCCUPANCY.index_from_lidar)
    labels = np.full(OCCUPANCY.shape, OCCUPANCY.empty, np.uint8)

    columns = np.indices(OCCUPANCY.shape[:2]).reshape(2, -1)
    lowest = np.einsum("ij,jn->in", global_from_index[:3, :2], columns) + global_from_index[:3, 3:]
    layers = np.rint(-lowest[2] / global_from_index[2, 2]).astype(int).clip(0, OCCUPANCY.shape[2] - 1)
    offset = np.abs(np.hypot(*(lowest[:2] - world.pivot[:, None])) - abs(world.radius))
    labels[*columns, layers] = np.array(list(map(_number, _GROUND)))[np.digitize(offset, [KERB, KERB + PAVEMENT])]

    classes = np.array([_class_of(actor.kind) for actor in world.actors], np.uint8)[world.owners]
    _fill(world.blocks(time), classes, global_from_index, np.linalg.inv(global_from_index), size / 2, labels)
    return labels


def _number(name: str | None) -> int:
    return OCCUPANCY.classes.index(name) + 1 if name else 0


def _class_of(kind: Kind) -> int:
    return _number(CLASS_OF_CATEGORY.get(kind.category) if kind.category else kind.scenery)


@kernel
def _fill(blocks: Array, classes: Array, m: Array, inverse: Array, half: float, labels: Array) -> None:
    """Marks the voxels whose centre is within `half` of a block's surface. `m` is global from index."""
    for block in range(len(blocks)):
        x, y, cos, sin, half_length, half_width, bottom, top = blocks[block]
        reach = np.hypot(half_length, half_width) / (2 * half) + 2
        column = inverse[0, 0] * x + inverse[0, 1] * y + inverse[0, 3]
        row = inverse[1, 0] * x + inverse[1, 1] * y + inverse[1, 3]
        for i in range(max(int(column - reach), 0), min(int(column + reach) + 1, labels.shape[0])):
            for j in range(max(int(row - reach), 0), min(int(row + reach) + 1, labels.shape[1])):
                for k in range(labels.shape[2]):
                    a = m[0, 0] * i + m[0, 1] * j + m[0, 2] * k + m[0, 3] - x
                    b = m[1, 0] * i + m[1, 1] * j + m[1, 2] * k + m[1, 3] - y
                    z = m[2, 0] * i + m[2, 1] * j + m[2, 2] * k + m[2, 3]
                    sideways = max(abs(a * cos + b * sin) - half_length, abs(b * cos - a * sin) - half_width)
                    if abs(max(sideways, bottom - z, z - top)) <= half:
                        labels[i, j, k] = classes[block]
