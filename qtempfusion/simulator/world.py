"""One scene: a curved street, the ego's drive along it, and every solid block at any time."""

import numpy as np

from qtempfusion.data.poses import euler_transform
from qtempfusion.simulator.catalogue import RIDER, RIDER_HEIGHT, Part
from qtempfusion.simulator.layout import EGO_LANE, Actor, populate
from qtf_engines.arrays import Array

_LABEL_MARGIN = 0.06
"""Metres by which a label is longer and wider than its object."""


class World:
    def __init__(self, rng: np.random.Generator, duration: float) -> None:
        self.ego_speed = 0.0 if rng.random() < 0.1 else rng.uniform(2, 10)
        self.actors = populate(rng, duration, self.ego_speed)
        self.radius = float(rng.choice([-1, 1])) * rng.uniform(180, 1500)
        """Of the road's middle line; negative where it bends right."""
        self._bearing = rng.uniform(-np.pi, np.pi)
        self.pivot = rng.uniform(2000, 3000, 2)
        """The centre of the road's arc."""
        self._sway = rng.uniform(0, 2 * np.pi, 2)
        self.light = rng.uniform(0.65, 1.15) * rng.uniform(0.94, 1.06, 3)
        self.sun = rng.uniform(-np.pi, np.pi)

        self._start = np.array([actor.start for actor in self.actors])
        self._heading = np.array([actor.heading for actor in self.actors])
        speed = np.array([actor.speed for actor in self.actors])
        self._velocity = speed[:, None] * np.stack([np.cos(self._heading), np.sin(self._heading)], axis=1)
        self.sizes = np.array([actor.size * [1, 1, RIDER_HEIGHT if _ridden(actor) else 1] for actor in self.actors])
        """(actors, 3) length, width and height of the labels."""
        self._build_blocks(rng)

    def _build_blocks(self, rng: np.random.Generator) -> None:
        rows = []
        for index, actor in enumerate(self.actors):
            kind = actor.kind
            paint = np.array(kind.paints[rng.integers(len(kind.paints))]) + rng.normal(0, 12, 3)
            echo, intensity = rng.uniform(*kind.echo), kind.intensity * rng.lognormal(0, 0.5)
            parts: list[tuple[Part, Array]] = [(part, actor.size) for part in kind.parts]
            parts += [(part, self.sizes[index]) for part in RIDER if _ridden(actor)]
            for part, (length, width, height) in parts:
                rear, front = (np.array(part.length) - 0.5) * (length - _LABEL_MARGIN)
                bottom, top = np.array(part.height) * height
                shape = ((rear + front) / 2, (front - rear) / 2, part.width * (width - _LABEL_MARGIN) / 2, bottom, top)
                rows.append([index, *shape, *(part.colour or paint), echo * part.echo, intensity])
        table = np.array(rows)
        self.owners, self._forward, self._shape = table[:, 0].astype(int), table[:, 1], table[:, 2:6]
        self.colours, self.echo, self.intensity = table[:, 6:9].copy(), table[:, 9], table[:, 10]

    def _place(self, road: Array) -> tuple[Array, Array]:
        """Global (n, 2) positions, and the road's direction there."""
        direction = self._bearing + road[:, 0] / self.radius
        outward = np.stack([np.sin(direction), -np.cos(direction)], axis=1)
        return self.pivot + (self.radius - road[:, 1:]) * outward, direction

    def global_from_ego(self, time: float) -> Array:
        position, direction = self._place(np.array([[self.ego_speed * time, EGO_LANE]]))
        pitch, roll = 0.006 * np.sin(self._sway + self.ego_speed * time * np.array([0.3, 0.2]))
        return euler_transform([*position[0], 0], direction[0], pitch, roll)

    def actor_poses(self, time: float) -> tuple[Array, Array]:
        """Global (actors, 2) positions and their yaws."""
        position, direction = self._place(self._start + self._velocity * time)
        return position, direction + self._heading

    def blocks(self, time: float) -> Array:
        """(blocks, 8): x, y, cos and sin of the yaw, half length, half width, bottom, top."""
        position, yaw = self.actor_poses(time)
        heading = np.stack([np.cos(yaw), np.sin(yaw)], axis=1)[self.owners]
        return np.hstack([position[self.owners] + heading * self._forward[:, None], heading, self._shape])


def _ridden(actor: Actor) -> bool:
    return actor.kind.habit == "cycle" and actor.in_use
