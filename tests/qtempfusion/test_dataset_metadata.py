"""Units, flags and calibration fields of the tables. Each edited dataroot is compared with the unedited one."""

import os
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

import qtempfusion as qtf
from edits import edit_table, last_file
from qtempfusion.data.classes import select_attribute
from qtempfusion.data.dataroot import Dataroot, samples_of
from qtempfusion.data.submission import write_submission
from qtempfusion.data.taxonomy import CLASS_NAMES, LIDAR
from qtempfusion.data.usable import usable


@pytest.fixture
def root(short_drive, tmp_path):
    return shutil.copytree(short_drive, tmp_path / "data")


@pytest.fixture(scope="module")
def original(short_drive):
    return Dataroot(short_drive)


@pytest.fixture(scope="module")
def sample(original):
    return original.scenes[0].samples[-1]


@pytest.fixture(scope="module")
def results(original, tmp_path_factory):
    path = tmp_path_factory.mktemp("results") / "results.json"
    write_submission(path, ((token, original.annotations(token).detectable) for token in samples_of(original.scenes)))
    return path


def update_rows(root, table, condition=lambda row: True, **fields):
    edit_table(root, table, lambda rows: [row | fields if condition(row) else row for row in rows])


def convert_timestamps(root, convert, tables=("sample", "sample_data")):
    for table in tables:
        edit_table(root, table, lambda rows: [row | {"timestamp": convert(row["timestamp"])} for row in rows])


@pytest.mark.parametrize("tables", [("sample", "sample_data"), ("sample",), ("sample_data",)])
@pytest.mark.parametrize("convert", [lambda time: time / 1e6, lambda time: time / 1e3, lambda time: time * 1000])
def test_unix_times_in_any_unit_give_the_same_times_and_velocities(root, original, sample, convert, tables):
    convert_timestamps(root, convert, tables)
    data = Dataroot(root)
    assert [sweep.time for sweep in data.sweeps(sample, 10)] == [sweep.time for sweep in original.sweeps(sample, 10)]
    np.testing.assert_array_equal(data.annotations(sample).boxes.velocity, original.annotations(sample).boxes.velocity)
    assert len(data.conversions) == len(tables)


@pytest.mark.parametrize("start", [10**6, 2 * 10**9, 2 * 10**12])
def test_microseconds_of_uptime_are_not_taken_for_unix_times(root, sample, start):
    convert_timestamps(root, lambda time: time - 1_600_000_000_000_000 + start)
    data = Dataroot(root)
    assert data.time(sample) - data.time(data.scenes[0].samples[0]) == pytest.approx(0.5)


@pytest.mark.parametrize("factor", [1e-6, 1e-3, 1e3, 0])
def test_relative_times_in_another_unit_are_refused(root, factor):
    convert_timestamps(root, lambda time: (time - 1_600_000_000_000_000) * factor)
    with pytest.raises(qtf.QtfError, match=r"sample\.json: .*timestamps.* microseconds"):
        Dataroot(root)


def test_the_devkit_is_not_given_tables_that_it_would_misread(root, results):
    convert_timestamps(root, lambda time: time * 1000)
    with pytest.raises(qtf.QtfError, match="would misread these tables"):
        qtf.evaluate(root, results=results, official=True)


def test_the_motion_attribute_is_found_at_any_index(root, original, sample):
    edit_table(root, "attribute", lambda rows: [*rows, {"token": "a", "name": "occlusion_state.none"}])
    edit_table(
        root,
        "sample_annotation",
        lambda rows: [row | {"attribute_tokens": ["a", *row["attribute_tokens"], "a"]} for row in rows],
    )
    expected = original.annotations(sample).boxes.attribute.tolist()
    assert any(expected)
    assert Dataroot(root).annotations(sample).boxes.attribute.tolist() == expected


@pytest.mark.parametrize(
    ("class_name", "attributes", "expected"),
    [
        ("bicycle", ["vehicle.moving", "cycle.with_rider"], "cycle.with_rider"),
        ("bicycle", ["vehicle_state.parked", "two_wheel_vehicle_state.without_rider"], "cycle.without_rider"),
        ("car", ["vehicle.emergency_lights_on", "object_action_parked"], "vehicle.parked"),
        ("car", ["pedestrian.moving"], "pedestrian.moving"),
        ("barrier", ["occlusion_state.none"], ""),
    ],
)
def test_an_attribute_of_the_boxs_class_is_preferred(class_name, attributes, expected):
    assert select_attribute(class_name, attributes) == expected


@pytest.mark.parametrize(("lidar_count", "radar_count"), [(0, 0), (-1, 0), (-1, 1), (0, -1)])
def test_boxes_whose_points_were_not_counted_are_kept(root, original, sample, lidar_count, radar_count):
    update_rows(root, "sample_annotation", num_lidar_pts=lidar_count, num_radar_pts=radar_count)
    expected = np.isin(original.annotations(sample).boxes.name, CLASS_NAMES).sum()
    assert len(Dataroot(root).annotations(sample).detectable) == expected > len(original.annotations(sample).detectable)


def test_an_invalid_sweep_is_skipped_and_earlier_ones_are_read(root, original, sample, spec):
    path = original.files(sample, spec.with_sweeps(4))[1][1]
    update_rows(root, "sample_data", lambda row: row["filename"].endswith(path.name), is_valid=False)
    expected = [sweep.time for sweep in original.sweeps(sample, 4)]
    assert [sweep.time for sweep in Dataroot(root).sweeps(sample, 4)] == [expected[0], *expected[2:]]


@pytest.mark.parametrize("fields", [{}, {"sample_token": ""}])
@pytest.mark.parametrize("channel", [LIDAR, "CAM_BACK"])
def test_a_sample_with_an_invalid_keyframe_is_not_usable(root, original, spec, channel, fields):
    name = last_file(root, channel).name
    update_rows(root, "sample_data", lambda row: row["filename"].endswith(name), is_valid=False, **fields)
    data = Dataroot(root)
    scenes, notes = usable(data, data.scenes, spec)
    assert samples_of(scenes) == samples_of(original.scenes)[:1]
    assert "Only 1 of 2 samples" in notes[0]


@pytest.mark.parametrize("length", [4, 5, 8, 12, 14])
def test_images_are_undistorted_as_opencv_does(root, sample, length):
    coefficients = [-0.3, 0.1, 0.01, -0.02, -0.02, 0.05, 0.02, 0.01, 0.01, -0.02, 0.02, -0.01, 0.04, -0.06][:length]
    path = last_file(root, "CAM_FRONT")
    rows, columns = np.indices(Image.open(path).size[::-1])
    image = (127 + 120 * np.sin(np.stack([rows, columns, rows + columns], axis=-1) / 5)).astype(np.uint8)
    Image.fromarray(image).save(path, "PNG")
    update_rows(root, "calibrated_sensor", camera_distortion=coefficients)
    camera = Dataroot(root).camera(sample, "CAM_FRONT")
    expected = cv2.undistort(image, camera.intrinsics, np.array(coefficients)).astype(int)
    assert np.abs(image - expected).mean() > 20
    assert np.abs(camera.image - expected).mean() < 1


def test_zero_distortion_changes_nothing_and_an_unknown_model_is_refused(root, original, sample):
    update_rows(root, "calibrated_sensor", camera_distortion=[0] * 5)
    expected = original.camera(sample, "CAM_FRONT").image
    np.testing.assert_array_equal(Dataroot(root).camera(sample, "CAM_FRONT").image, expected)
    update_rows(root, "calibrated_sensor", camera_distortion=[0.1] * 3)
    with pytest.raises(qtf.QtfError, match="camera_distortion of CAM_FRONT is invalid"):
        Dataroot(root).camera(sample, "CAM_FRONT")


def test_a_resized_image_gets_intrinsics_for_its_size(root, original, sample):
    path = last_file(root, "CAM_FRONT")
    image = Image.open(path)
    image.resize((2 * image.width, 2 * image.height)).save(path)
    expected = np.array([[2, 0, 0.5], [0, 2, 0.5], [0, 0, 1]]) @ original.intrinsics(sample, "CAM_FRONT")
    np.testing.assert_allclose(Dataroot(root).camera(sample, "CAM_FRONT").intrinsics, expected)


@pytest.mark.parametrize("size", [{"width": 3840, "height": 2160}, {"width": 0, "height": None}])
def test_intrinsics_that_fit_the_image_are_kept_whatever_size_the_table_records(root, original, sample, size):
    update_rows(root, "sample_data", **size)
    expected = original.intrinsics(sample, "CAM_FRONT")
    np.testing.assert_array_equal(Dataroot(root).camera(sample, "CAM_FRONT").intrinsics, expected)


@pytest.mark.parametrize(("width_factor", "height_factor"), [(1, 0.5), (0.97, 0.97)])
def test_an_image_whose_intrinsics_are_ambiguous_is_refused(root, sample, width_factor, height_factor):
    path = last_file(root, "CAM_FRONT")
    image = Image.open(path)
    image.crop((0, 0, image.width * width_factor, image.height * height_factor)).save(path)
    with pytest.raises(qtf.QtfError, match=rf"sample_data\.json records {image.width} x {image.height}"):
        Dataroot(root).camera(sample, "CAM_FRONT")


def test_one_cloud_without_its_last_two_values_is_read_and_several_are_refused(root, original, sample, spec):
    path = last_file(root, LIDAR)
    os.truncate(path, path.stat().st_size - 8)
    data = Dataroot(root)
    scenes, notes = usable(data, data.scenes, spec)
    assert scenes == original.scenes
    assert path.name in notes[-1]
    np.testing.assert_array_equal(data.sweeps(sample, 1)[0].points, original.sweeps(sample, 1)[0].points[:-1])
    for other in path.parent.iterdir():
        os.truncate(other, 20 * 100 + 12)
    with pytest.raises(qtf.QtfError, match="2 of the clouds"):
        usable(data, data.scenes, spec)


def test_an_interrupted_copy_of_a_cloud_is_refused(root, sample):
    os.truncate(last_file(root, LIDAR), 4096)
    with pytest.raises(qtf.QtfError, match="has 4096 bytes"):
        Dataroot(root).sweeps(sample, 1)


@pytest.mark.parametrize("command", ["train", "calibrate", "eval model", "eval results"])
def test_labels_that_map_to_no_class_are_refused(root, micro, results, tmp_path, command):
    edit_table(root, "category", lambda rows: [row | {"name": row["name"].upper()} for row in rows])
    commands = {
        "train": lambda: qtf.train(root, tmp_path / "model", init=micro, steps=1),
        "calibrate": lambda: qtf.calibrate(micro, root, search=False),
        "eval model": lambda: qtf.evaluate(root, model=micro),
        "eval results": lambda: qtf.evaluate(root, results=results),
    }
    with pytest.raises(qtf.QtfError, match=r"No label .* maps to any of the classes .*VEHICLE\.CAR.*--class-map"):
        commands[command]()


def test_a_class_without_labels_is_named(root, results):
    notes = qtf.evaluate(root, results=results, class_map={"vehicle.car": None}).notes
    assert any(note.startswith("No label maps to the classes car") for note in notes)


def test_training_refuses_a_class_that_no_label_can_map_to(root, tmp_path):
    (tmp_path / "a.toml").write_text('[spec]\nclasses = [{name = "car"}, {name = "Pedestrian"}]')
    with pytest.raises(qtf.QtfError, match=r"'Pedestrian' in spec\.classes.*Did you mean 'pedestrian'"):
        qtf.train(root, tmp_path / "model", preset=tmp_path / "a.toml", steps=1)
