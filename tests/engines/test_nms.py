from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qtempfusion.models.presets import preset
from qtf_engines.decoding import decode
from qtf_engines.frame import Frame
from qtf_engines.nms import compute_intersection_area, rotated_nms

INTEGER_RECTANGLES = st.tuples(st.integers(-1, 1), st.integers(-1, 1), st.integers(1, 3), st.integers(1, 3))


def compute_opencv_iou(first, second):
    """Each rectangle is x, y, length, width and yaw."""
    rectangles = [((x, y), (length, width), np.degrees(yaw)) for x, y, length, width, yaw in (first, second)]
    _, vertices = cv2.rotatedRectangleIntersection(*rectangles)
    area = 0 if vertices is None else cv2.contourArea(cv2.convexHull(vertices))
    return area / (first[2] * first[3] + second[2] * second[3] - area)


def compute_area(first, second):
    a, b = np.array([first, second], np.float64)
    return compute_intersection_area(a[:2], a[2:4], a[4], b[:2], b[2:4], b[4])


@settings(max_examples=300)
@given(st.integers(0, 2**32))
def test_rotated_iou_equals_opencvs(seed):
    """In general position: OpenCV's intersection is wrong for collinear edges, and merges near vertices."""
    a, b = np.random.default_rng(seed).uniform([-3, -3, 0.2, 0.2, -7], [3, 3, 10, 10, 7], (2, 5)).tolist()
    area = compute_area(a, b)
    assert area / (a[2] * a[3] + b[2] * b[3] - area) == pytest.approx(compute_opencv_iou(a, b), abs=1e-3)


@settings(max_examples=200)
@given(INTEGER_RECTANGLES, INTEGER_RECTANGLES, st.floats(-7, 7), st.sampled_from([0, np.pi]))
def test_rectangles_with_parallel_or_shared_edges_intersect_as_their_intervals_do(first, second, yaw, reversal):
    centers, sizes = np.hsplit(np.array([first, second]), 2)
    overlaps = (centers + sizes / 2).min(axis=0) - (centers - sizes / 2).max(axis=0)
    rotated = centers @ [[np.cos(yaw), np.sin(yaw)], [-np.sin(yaw), np.cos(yaw)]]
    area = compute_area([*rotated[0], *sizes[0], yaw], [*rotated[1], *sizes[1], yaw + reversal])
    assert area == pytest.approx(overlaps.clip(0).prod(), abs=1e-9)


@pytest.mark.parametrize("threshold", [0.01, 0.2, 0.5])
def test_rotated_nms_keeps_the_boxes_of_a_greedy_search_with_opencvs_iou(threshold):
    boxes = np.random.default_rng(0).uniform([-8, -8, 0.5, 0.5, -4], [8, 8, 8, 3, 4], (150, 5))
    expected = []
    for index, box in enumerate(boxes.tolist()):
        if all(compute_opencv_iou(box, boxes[kept].tolist()) <= threshold for kept in expected):
            expected.append(index)
    assert 5 < len(expected) < len(boxes)
    for max_boxes in (5, len(boxes)):
        actual = rotated_nms(boxes[:, :2], boxes[:, 2:4], boxes[:, 4], threshold, max_boxes)
        assert actual.tolist() == expected[:max_boxes]


@pytest.mark.parametrize("iou_threshold", [None, 0.2])
def test_boxes_beyond_the_scoring_ranges_are_decoded(iou_threshold):
    spec = preset("tiny+tasks").spec
    spec = replace(spec, head=replace(spec.head, iou_threshold=iou_threshold))
    size = spec.grid.cells
    outputs = {
        "heatmap": np.full((1, 10, size, size), -20, np.float32),
        "boxes": np.zeros((1, 60, size, size), np.float32),
    }
    for label in range(10):
        outputs["heatmap"][0, label, 0, -(label % 2)] = 5
    boxes = decode(outputs, spec, Frame("", 0, np.eye(4), {}, []))
    assert sorted(boxes.name) == sorted(spec.class_names)
    assert np.hypot(*boxes.centre[:, :2].T).min() > 50
