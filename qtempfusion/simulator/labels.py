"""Exact labels for a simulated keyframe."""

from collections.abc import Iterator

import numpy as np

from qtempfusion.data.poses import yaw_quaternions
from qtempfusion.data.tables import Row
from qtempfusion.simulator.layout import Actor
from qtempfusion.simulator.world import World
from qtf_engines.arrays import Array, kernel

_LABEL_RANGE = 54.0


def attribute(actor: Actor) -> str | None:
    match actor.kind.habit:
        case "vehicle":
            return "vehicle.moving" if actor.speed else "vehicle.stopped" if actor.in_use else "vehicle.parked"
        case "cycle":
            return "cycle.with_rider" if actor.in_use else "cycle.without_rider"
        case "walker":
            return "pedestrian.moving" if actor.speed else "pedestrian.standing"
        case _:
            return None


def labels(world: World, time: float, points: Array, global_from_lidar: Array) -> Iterator[tuple[int, Row]]:
    """The index and the box of each annotated actor in range, hidden ones included."""
    position, yaw = world.actor_poses(time)
    centre = np.hstack([position, world.sizes[:, 2:] / 2])
    near = np.linalg.norm(position - global_from_lidar[:2, 3], axis=1) < _LABEL_RANGE
    cloud = np.einsum("nj,ij->ni", points[:, :3], global_from_lidar[:3, :3]) + global_from_lidar[:3, 3]
    rotation = yaw_quaternions(yaw)
    for index, actor in enumerate(world.actors):
        if near[index] and actor.kind.category:
            yield (
                index,
                {
                    "translation": centre[index].tolist(),
                    "size": world.sizes[index, [1, 0, 2]].tolist(),
                    "rotation": rotation[index].tolist(),
                    "num_lidar_pts": _count(cloud, centre[index], world.sizes[index] / 2, yaw[index]),
                    "num_radar_pts": 0,
                },
            )


@kernel
def _count(cloud: Array, centre: Array, half: Array, yaw: float) -> int:
    cos, sin, count = np.cos(yaw), np.sin(yaw), 0
    for i in range(len(cloud)):
        x, y, z = cloud[i, 0] - centre[0], cloud[i, 1] - centre[1], cloud[i, 2] - centre[2]
        count += abs(x * cos + y * sin) <= half[0] and abs(y * cos - x * sin) <= half[1] and abs(z) <= half[2]
    return count
