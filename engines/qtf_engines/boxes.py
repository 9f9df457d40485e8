"""3D boxes, held as one array per field."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace

import numpy as np

from qtf_engines.arrays import Array


@dataclass(frozen=True)
class Boxes:
    centre: Array
    """(n, 3) metres."""
    size: Array
    """(n, 3) length, width, height."""
    yaw: Array
    """(n,) radians from x towards y."""
    velocity: Array
    """(n, 2) metres per second; NaN where a label has none."""
    name: Array
    """(n,) class names."""
    attribute: Array
    """(n,) attribute names, empty for none."""
    score: Array
    up: Array = field(default_factory=lambda: np.array([0.0, 0.0, 1.0]))
    """(3,) the vertical that the boxes share. It leans when they were found in a frame that leans."""

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, rows: Array) -> "Boxes":
        return replace(self, **{name: getattr(self, name)[rows] for name in _COLUMNS})

    @staticmethod
    def join(parts: Sequence["Boxes"]) -> "Boxes":
        """The result is upright."""
        return Boxes(*(np.concatenate([getattr(part, name) for part in parts]) for name in _COLUMNS))

    @property
    def heading(self) -> Array:
        """(n, 3) unit vectors along the boxes' length: towards `yaw` from above, and square to `up`."""
        planar = np.stack([np.cos(self.yaw), np.sin(self.yaw)], axis=1)
        heading = np.column_stack([planar, -planar @ self.up[:2] / self.up[2]])
        return np.asarray(heading / np.linalg.norm(heading, axis=1, keepdims=True))

    def transformed(self, new_from_old: Array) -> "Boxes":
        """The same boxes in another frame. The transform may rotate, mirror and shift, but not scale."""
        rotation = new_from_old[:3, :3]
        heading = rotation @ self.heading.T
        return replace(
            self,
            centre=self.centre @ rotation.T + new_from_old[:3, 3],
            yaw=np.arctan2(heading[1], heading[0]),
            velocity=self.velocity @ rotation[:2, :2].T,
            up=rotation @ self.up,
        )


_COLUMNS = [item.name for item in fields(Boxes) if item.name != "up"]
