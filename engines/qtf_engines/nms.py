"""Greedy non-maximum suppression. Each function takes boxes by descending score, and returns the indices to keep."""

import numpy as np

from qtf_engines.arrays import Array, kernel

_MIN_SEMI_AXIS = 0.6
_CORNER_SIGNS = ((1.0, 1.0), (-1.0, 1.0), (-1.0, -1.0), (1.0, -1.0))
_MAX_VERTICES = 16
"""Two rectangles intersect in at most 8 vertices; rounding can add near-duplicates."""


@kernel
def ellipse_nms(center: Array, size: Array, yaw: Array, labels: Array, max_boxes: int) -> Array:
    """Suppress a box whose center lies in the ellipse of a kept box of its class."""
    kept, count = np.empty(max_boxes, np.int64), 0
    cos, sin = np.cos(yaw), np.sin(yaw)
    for i in range(len(labels)):
        for j in kept[:count]:
            if labels[i] == labels[j]:
                x, y = center[i, 0] - center[j, 0], center[i, 1] - center[j, 1]
                along = (x * cos[j] + y * sin[j]) / max(0.75 * size[j, 0], _MIN_SEMI_AXIS)
                across = (y * cos[j] - x * sin[j]) / max(0.85 * size[j, 1], _MIN_SEMI_AXIS)
                if along * along + across * across < 1:
                    break
        else:
            kept[count] = i
            count += 1
            if count == max_boxes:
                break
    return kept[:count]


@kernel
def circle_nms(center: Array, squared_distance: float, max_boxes: int) -> Array:
    """Suppress a box whose center is within `squared_distance`, in square meters, of a kept box's."""
    kept, count = np.empty(max_boxes, np.int64), 0
    for i in range(len(center)):
        for j in kept[:count]:
            if (center[i, 0] - center[j, 0]) ** 2 + (center[i, 1] - center[j, 1]) ** 2 <= squared_distance:
                break
        else:
            kept[count] = i
            count += 1
            if count == max_boxes:
                break
    return kept[:count]


@kernel
def rotated_nms(center: Array, size: Array, yaw: Array, iou_threshold: float, max_boxes: int) -> Array:
    """Suppress a box whose exact bird's-eye-view IoU with a kept box exceeds `iou_threshold`."""
    kept, count = np.empty(max_boxes, np.int64), 0
    radius, area = np.hypot(size[:, 0], size[:, 1]) / 2, size[:, 0] * size[:, 1]
    for i in range(len(center)):
        for j in kept[:count]:
            if np.hypot(center[i, 0] - center[j, 0], center[i, 1] - center[j, 1]) < radius[i] + radius[j]:
                intersection = compute_intersection_area(center[i], size[i], yaw[i], center[j], size[j], yaw[j])
                if intersection > iou_threshold * (area[i] + area[j] - intersection):
                    break
        else:
            kept[count] = i
            count += 1
            if count == max_boxes:
                break
    return kept[:count]


@kernel
def compute_intersection_area(
    center: Array, size: Array, yaw: float, other_center: Array, other_size: Array, other_yaw: float
) -> float:
    """Of two rectangles, by Sutherland-Hodgman clipping in the frame of the other, where it is axis-aligned."""
    offset = complex(center[0] - other_center[0], center[1] - other_center[1]) * np.exp(-1j * other_yaw)
    polygon, clipped = np.empty(_MAX_VERTICES, np.complex128), np.empty(_MAX_VERTICES, np.complex128)
    for index, (x_sign, y_sign) in enumerate(_CORNER_SIGNS):
        polygon[index] = offset + complex(x_sign * size[0], y_sign * size[1]) / 2 * np.exp(1j * (yaw - other_yaw))
    vertex_count = 4
    for side in range(4):  # clip at x = limit, then rotate by 90 degrees for the next side
        limit, clipped_count = other_size[side % 2] / 2, 0
        for index in range(vertex_count):
            start, end = polygon[index], polygon[(index + 1) % vertex_count]
            if start.real <= limit:
                clipped[clipped_count] = start * 1j
                clipped_count += 1
            if (start.real <= limit) != (end.real <= limit):
                clipped[clipped_count] = (start + (end - start) * ((limit - start.real) / (end.real - start.real))) * 1j
                clipped_count += 1
        polygon, clipped, vertex_count = clipped, polygon, clipped_count
    area = 0.0
    for index in range(vertex_count):
        area += (polygon[index].conjugate() * polygon[(index + 1) % vertex_count]).imag / 2
    return area
