"""A sample's labelled boxes."""

from dataclasses import dataclass

import numpy as np

from qtempfusion.data.taxonomy import CLASS_NAMES
from qtf_engines.arrays import Array
from qtf_engines.boxes import Boxes


@dataclass(frozen=True)
class Annotations:
    boxes: Boxes
    """In the global frame. `name` is the detection class, or the category of a box that has none."""
    rotation: Array
    """(n, 3, 3) global from box, which unlike `boxes.yaw` keeps any tilt."""
    lidar_points: Array
    """Negative where the points were not counted."""
    radar_points: Array

    @property
    def detectable(self) -> Boxes:
        """The boxes that a detector is asked to find: of a detection class, and not known to have no return."""
        may_have_points = (self.lidar_points != 0) | (self.radar_points > 0)
        return self.boxes[np.isin(self.boxes.name, CLASS_NAMES) & may_have_points]

    def contains(self, row: int, points: Array) -> Array:
        """Which of (n, 3) global points lie in the box at `row`, its surface included."""
        local = (points - self.boxes.centre[row]) @ self.rotation[row]
        return np.asarray((np.abs(local) <= self.boxes.size[row] / 2).all(axis=1))
