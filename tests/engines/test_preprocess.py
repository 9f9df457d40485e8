from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from qtempfusion.data.poses import euler_transform
from qtempfusion.importing.architectures import BEVFUSION
from qtempfusion.models.presets import preset
from qtf_engines.errors import FrameError
from qtf_engines.frame import Sweep
from qtf_engines.images import crop_window, write_image
from qtf_engines.layout import Buffers
from qtf_engines.pillars import write_pillars
from qtf_engines.preprocess import Preprocessor
from qtf_engines.sweeps import merge_sweeps
from qtf_engines.temporal import Moment, warp_grid


@pytest.fixture(scope="module")
def frame(drive, spec):
    return drive.frame(drive.scenes[0].samples[1], spec)


def prepare(frame, spec, previous=None):
    return Preprocessor(spec, pad=True)(frame, previous)


def network_image(image, cameras):
    write_image(image, cameras, out := np.empty((3, cameras.height, cameras.width), np.float32))
    return out


def test_bicubic_images_are_pillows_bit_for_bit():
    image, cameras = np.random.default_rng(0).integers(0, 256, (900, 1600, 3), np.uint8), BEVFUSION.spec.cameras
    expected = np.asarray(Image.fromarray(image).resize((768, 432), Image.Resampling.BICUBIC))[176:, 32:736]
    assert (np.rint(network_image(image, cameras).transpose(1, 2, 0) * cameras.std + cameras.mean) == expected).all()


@given(height=st.integers(40, 500), width=st.integers(100, 900))
def test_images_are_resized_as_pillow_does(spec, height, width):
    image = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    cameras = spec.cameras
    scale, top, left = crop_window(height, width, cameras)
    box = np.clip(np.array([left, top, left + cameras.width, top + cameras.height]) / scale, 0, [width, height] * 2)
    expected = Image.fromarray(image).resize((cameras.width, cameras.height), Image.Resampling.BILINEAR, tuple(box))
    actual = network_image(image, cameras).transpose(1, 2, 0) * cameras.std + cameras.mean
    assert np.abs(actual - np.asarray(expected)).max() < 1.1


def test_the_lift_points_at_the_pixel_that_shows_a_cell(frame, spec):
    """A dot painted where a cell's point projects must be found through the table."""
    cameras = [frame.cameras[name] for name in spec.cameras.names]
    table, (rows, columns) = prepare(frame, spec).inputs["lift"][0], spec.cameras.feature_size
    seen = set()
    for row, column in np.random.default_rng(0).integers(0, spec.grid.cells, (60, 2)):
        if entry := table[row, column, 1]:
            index, v, u = np.unravel_index(entry - 1, (len(cameras), rows, columns))
            x, y = (np.array([column, row]) + 0.5) * spec.grid.cell_size - spec.grid.extent
            point = np.linalg.inv(cameras[index].global_from_camera) @ frame.global_from_ego @ [x, y, 1.5, 1]
            source_u, source_v = np.round((cameras[index].intrinsics @ point[:3])[:2] / point[2]).astype(int)
            image = np.zeros_like(cameras[index].image)
            image[source_v, source_u] = 255
            found = np.unravel_index(network_image(image, spec.cameras)[0].argmax(), (4 * rows, 4 * columns))
            assert point[2] > 0
            assert np.abs(np.array(found) + 0.5 - (4 * v + 2, 4 * u + 2)).max() <= 2.5
            seen.add(index)
    assert len(seen) == len(cameras)


@given(seed=st.integers(0, 99), count=st.integers(0, 300))
def test_every_point_lands_in_the_pillar_above_it(spec, seed, count):
    cloud = np.random.default_rng(seed).uniform([-51, -51, 0, 0, 0], [51, 51, 4, 255, 0.2], (count, 5)).astype("f4")
    into = Buffers(spec, padded=False)
    dropped = write_pillars(cloud, spec.lidar.cloud, spec.lidar, spec.grid, into)
    features, canvas = into._arrays["pillars"][:count], into._arrays["canvas"][0]
    column, row = ((cloud[:, :2].astype("f8") + 51.2) // 0.4).astype(int).T
    pillars = canvas[row // 2, column // 2, row % 2 * 2 + column % 2] - 1
    assert (dropped, len(features), np.count_nonzero(canvas)) == (0, len(set(pillars)), len(features))
    within = (cloud[:, :2] + 51.2 - 0.4 * np.stack([column, row], axis=1)) / 0.2 - 1
    assert (np.abs(features[pillars, :, :2] - within[:, None]).max(axis=2).min(axis=1) < 1e-3).all()
    assert (np.abs(features) <= 1).all()


def test_past_capacity_the_farthest_pillars_go_and_it_is_reported(frame, spec):
    full = prepare(frame, spec, None).inputs["canvas"][0].any(axis=2)
    small = prepare(frame, spec.with_capacities({"pillars": 500}))
    kept = small.inputs["canvas"][0].any(axis=2)
    distance = np.hypot(*(np.indices(full.shape) - 63.5))
    assert distance[kept].max() <= distance[full & ~kept].min() + 1
    assert "farthest points" in small.problems[0]


def test_sweeps_are_aligned_and_bad_points_left_out(frame, spec):
    here, there = euler_transform((10, 20, 0), 0.5), euler_transform((7, 19, 0), 0.2)
    point = np.array([15, 25, 1, 1])

    def sweep(pose, time):
        rows = [[*(np.linalg.inv(pose) @ point)[:3], 9], [np.nan, 0, 0, 1], [0.5, 0.5, 0, 1], [5, 5, 0, np.inf]]
        return Sweep(np.array(rows, np.float32), pose, time)

    moved = replace(frame, time=5.0, sweeps=[sweep(here, 5.0), sweep(there, 4.9), sweep(there, 3.0)])
    cloud = merge_sweeps(moved, np.linalg.inv(here), spec.lidar, spec.grid)
    expected = (np.linalg.inv(here) @ point)[:3]
    np.testing.assert_allclose(cloud, [[*expected, 9, 0], [*expected, 9, 0.1]], atol=1e-5)


@given(x=st.floats(-9, 9), y=st.floats(-9, 9), yaw=st.floats(-3, 3))
def test_the_warp_keeps_the_world_in_place(spec, x, y, yaw):
    def global_x(pose):
        centres = (np.indices((128, 128))[::-1] + 0.5) * 0.8 - 51.2
        return np.tensordot(pose[0, :2], centres, 1) + pose[0, 3]

    before = euler_transform((100, 50, 0), 1.0)
    after = before @ euler_transform((x, y, 0), yaw)
    grid = torch.from_numpy(warp_grid(Moment("a", 0, before), Moment("a", 1, after), spec.grid)).double()
    warped = torch.nn.functional.grid_sample(
        torch.from_numpy(global_x(before))[None, None], grid[None], align_corners=False
    )
    np.testing.assert_allclose(warped[0, 0, 40:88, 40:88], global_x(after)[40:88, 40:88], atol=1e-3)


@pytest.mark.parametrize(
    ("same_scene", "gap", "reset"), [(True, 0.5, False), (False, 0.5, True), (True, 3, True), (True, -0.5, True)]
)
def test_the_state_resets_at_a_new_scene_or_a_gap(frame, spec, same_scene, gap, reset):
    previous = Moment(frame.scene if same_scene else "other", frame.time - gap, frame.global_from_ego)
    assert prepare(frame, spec, previous).reset == reset


def test_other_cameras_are_refused(frame, spec):
    with pytest.raises(FrameError, match="but the frame has front"):
        prepare(replace(frame, cameras={"front": frame.cameras["CAM_FRONT"]}), spec)


@pytest.mark.parametrize("name", ["tiny", "tiny+voxels+depth"])
def test_reused_buffers_keep_nothing_of_the_frame_before(frame, name):
    spec = preset(name).spec
    poorer = replace(frame, sweeps=frame.sweeps[:1], cameras={"CAM_BACK": frame.cameras["CAM_BACK"]})
    reused = Preprocessor(spec, pad=True)
    first, second = reused(frame, None).inputs, reused(poorer, None).inputs
    np.testing.assert_equal(second, prepare(poorer, spec).inputs)
    assert all(first[name] is second[name] for name in first)


def test_a_frozen_lift_keeps_the_first_table_until_a_camera_drops(frame, spec):
    frozen, moved = Preprocessor(spec, pad=True, freeze_lift=True), euler_transform((3, 0, 0), 0.2)
    first, later = (
        frozen(frame, None).inputs["lift"].copy(),
        replace(frame, global_from_ego=frame.global_from_ego @ moved),
    )
    assert np.array_equal(frozen(later, None).inputs["lift"], first)
    assert not np.array_equal(prepare(later, spec).inputs["lift"], first)
    assert not frozen(replace(frame, cameras={}), None).inputs["lift"].any()
