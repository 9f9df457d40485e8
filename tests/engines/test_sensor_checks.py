"""What `Detector` refuses or reports in its sensor data, and how it buffers sweeps."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from qtempfusion.data.dataroot import Dataroot
from qtempfusion.models.presets import preset
from qtempfusion.workflow.detector_task import _rig
from qtf_engines import Detector, Poses, QtfError
from qtf_engines.deployment import Deployment
from qtf_engines.examples import Example
from qtf_engines.frame import Camera, Frame, Sweep
from qtf_engines.plausibility import SensorReference, compute_cloud_statistics
from qtf_engines.preprocess import Preprocessor
from small_deployments import copy_stored_detector

MIRROR = np.diag([1.0, -1, 1, 1])


def create_pose(translation, yaw=0.0):
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_euler("z", yaw).as_matrix()
    pose[:3, 3] = translation
    return pose


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return copy_stored_detector(tmp_path_factory.mktemp("stored"))


@pytest.fixture(scope="module")
def sensor_data(directory):
    """The arguments of `detect` and `Poses`, for the calibration rig and a cloud of the stored examples."""
    rig = Deployment(directory).manifest["rig"]
    ego = create_pose((400, 1200, 3), 0.7)
    cameras = rig["cameras"].items()
    return {
        "images": {name: np.full((*item["image_size"], 3), 90, np.uint8) for name, item in cameras},
        "points": Example(directory, 0).frame().sweeps[0].points[:, :4],
        "global_from_ego": ego,
        "global_from_lidar": ego @ rig["ego_from_lidar"],
        "global_from_camera": {name: ego @ item["ego_from_camera"] for name, item in cameras},
        "intrinsics": {name: np.array(item["intrinsics"]) for name, item in cameras},
        "timestamp": 100.0,
    }


@pytest.fixture
def detector(directory):
    return Detector.load(directory, "cpu")


def detect_boxes(detector, data):
    poses = Poses(data["global_from_ego"], data["global_from_lidar"], data["global_from_camera"], data["intrinsics"])
    return detector.detect(data["images"], data["points"], poses, data["timestamp"])


def collect_problems(detector, data):
    detect_boxes(detector, data)
    return [problem for problem in detector.problems if "did not fit" not in problem]


def apply_change(data, keys, change):
    def change_value(value):
        return {name: change(item) for name, item in value.items()} if isinstance(value, dict) else change(value)

    return data | {key: change_value(data[key]) for key in keys}


def transpose_rotation(pose):
    result = pose.copy()
    result[:3, :3] = pose[:3, :3].T
    return result


def scale_translation(pose):
    result = pose.copy()
    result[:3, 3] *= 1000
    return result


POSES = ["global_from_ego", "global_from_lidar", "global_from_camera"]


@pytest.mark.parametrize(
    ("keys", "change", "message"),
    [
        *(([key], np.transpose, "not transposed") for key in [*POSES, "intrinsics"]),
        *(([key], lambda pose: pose @ np.diag([1.02, 1, 1, 1]), "not a rigid transform") for key in POSES),
        (["intrinsics"], lambda matrix: matrix * [-1, 1, 1], "positive fx"),
        (["points"], np.transpose, "Transpose it"),
        (["points"], lambda points: np.zeros(5, "f4,f4,f4,f4"), "points must hold plain numbers"),
        (["timestamp"], lambda timestamp: None, "not in seconds"),
    ],
)
def test_malformed_data_is_refused_and_leaves_no_trace(detector, sensor_data, keys, change, message):
    expected = detect_boxes(detector, sensor_data)
    detector.reset()
    with pytest.raises(QtfError, match=message):
        detect_boxes(detector, apply_change(sensor_data | {"timestamp": 99.9}, keys, change))
    np.testing.assert_array_equal(detect_boxes(detector, sensor_data).score, expected.score)


@pytest.mark.parametrize(
    ("keys", "change", "message"),
    [
        *(([key], np.linalg.inv, "m from the vehicle") for key in POSES),
        (POSES, np.linalg.inv, "m from the vehicle"),
        (POSES, scale_translation, "m from the vehicle"),
        (["global_from_lidar"], lambda pose: pose @ MIRROR, "mirrored"),
        (["global_from_camera"], transpose_rotation, "degrees from its mount"),
        (["images"], lambda image: image[::2, ::2], "image of 200 x 113"),
        (["images"], lambda image: np.zeros((252, 448, 3), np.uint8), "image of 448 x 252"),
        (["images"], lambda image: image.transpose(1, 0, 2), "image of 225 x 400"),
        (["intrinsics"], lambda matrix: matrix / [[400], [225], [1]], "are not for its image"),
        (["points"], lambda points: points * [1000, 1000, 1000, 1], "in meters"),
        (["points"], lambda points: points * [100, 100, 100, 1], "in meters"),
        (["points"], lambda points: points / [1000, 1000, 1000, 1], "in meters"),
        (["points"], lambda points: points * [1, 1, 1, 257], "percentile of intensity"),
        (["points"], lambda points: points * [1, 1, 1, 16], "percentile of intensity"),
        (["points"], lambda points: points / [1, 1, 1, 255], "percentile of intensity"),
        (["points"], lambda points: points * [1, 1, 1, 0], "percentile of intensity"),
    ],
)
def test_implausible_data_is_reported(detector, sensor_data, keys, change, message):
    assert message in " ".join(collect_problems(detector, apply_change(sensor_data, keys, change)))


@pytest.mark.parametrize(("key", "message"), [("global_from_camera", "CAM_FRONT"), ("global_from_lidar", "the LiDAR")])
def test_an_inverted_pose_is_reported_at_the_global_origin_too(detector, sensor_data, key, message):
    data = apply_change(sensor_data, POSES, lambda pose: np.linalg.solve(sensor_data["global_from_ego"], pose))
    assert collect_problems(detector, data) == []
    detector.reset()
    assert f"The pose of {message}" in collect_problems(detector, apply_change(data, [key], np.linalg.inv))[0]


def test_an_added_sweep_is_checked_with_the_frame_that_merges_it(detector, sensor_data):
    detector.add_sweep(sensor_data["points"] * [1, 1, 1, 257], np.linalg.inv(sensor_data["global_from_lidar"]), 99.95)
    pose_problem, cloud_problem = collect_problems(detector, sensor_data)
    assert "the sweep of 0.05 s ago" in pose_problem
    assert "percentile of intensity" in cloud_problem


@pytest.mark.parametrize(
    "changes",
    [
        [(POSES, lambda pose: pose.round(3))],
        [(POSES, lambda pose: MIRROR @ pose)],
        [(POSES, lambda pose: create_pose((5e5, 4e6, 900), 2.0) @ pose)],
        [(["images"], lambda image: image[:224:2, ::2]), (["intrinsics"], lambda matrix: matrix / [[2], [2], [1]])],
        [(["images"], lambda image: image[:200])],
        [(["points"], lambda points: np.vstack([points, np.zeros_like(points), points * np.nan]))],
        [(["points"], lambda points: points[np.linalg.norm(points[:, :3], axis=1) < 5])],
        [(["points"], lambda points: points[:3] * 0 + [9, 9, 0, 0])],
    ],
)
def test_unusual_valid_data_gives_no_problem(detector, sensor_data, changes):
    for keys, change in changes:
        sensor_data = apply_change(sensor_data, keys, change)
    assert collect_problems(detector, sensor_data) == []


def test_the_manifests_statistics_come_before_the_examples_and_absolute_limits_last(directory, sensor_data, tmp_path):
    copy = shutil.copytree(directory, tmp_path / "deploy")
    normalized = apply_change(sensor_data, ["points"], lambda points: points / [1, 1, 1, 255])
    manifest = json.loads((copy / "manifest.json").read_text())
    statistics = compute_cloud_statistics([Frame("", 0, np.eye(4), {}, [Sweep(normalized["points"], np.eye(4), 0)])])
    (copy / "manifest.json").write_text(json.dumps(manifest | {"cloud_statistics": statistics}))
    assert collect_problems(Detector.load(copy, "cpu"), normalized) == []
    assert "percentile of intensity" in collect_problems(Detector.load(copy, "cpu"), sensor_data)[0]

    (copy / "manifest.json").write_text(json.dumps(manifest))
    shutil.rmtree(copy / "examples")
    assert collect_problems(Detector.load(copy, "cpu"), sensor_data) == []
    too_large = apply_change(sensor_data, ["points"], lambda points: points * 1000)
    range_problem, intensity_problem, *_ = collect_problems(Detector.load(copy, "cpu"), too_large)
    assert "in meters" in range_problem
    assert "max_intensity is 255" in intensity_problem


def test_cloud_statistics_are_the_extreme_95th_percentiles_of_the_sweeps():
    values = np.arange(1.0, 101)
    points = np.column_stack([0.6 * values, 0.8 * values, 0 * values, 2 * values])
    sweeps = [Sweep(cloud, np.eye(4), 0) for cloud in (points, 3 * points, points[:5])]
    statistics = compute_cloud_statistics([Frame("", 0, np.eye(4), {}, sweeps)])
    assert statistics == {"range": pytest.approx((96, 288)), "intensity": (192, 576)}
    assert compute_cloud_statistics([Frame("", 0, np.eye(4), {}, sweeps[2:])]) is None


@pytest.mark.parametrize(
    "name", ["nuscenes-keyframe", "nuscenes-two-scenes", "variants/t4-nuscenes", "variants/lyft/v1.01-train"]
)
def test_real_frames_give_no_problem_against_another_vehicles_calibration(real_data, directory, name):
    spec = preset("tiny").spec
    keyframe_data = Dataroot(real_data / "nuscenes-keyframe")
    keyframe = keyframe_data.frame(keyframe_data.scenes[0].samples[0], spec)
    references = [
        SensorReference(),
        SensorReference(_rig(keyframe), compute_cloud_statistics([keyframe])),
        SensorReference(
            Deployment(directory).manifest["rig"], compute_cloud_statistics([Example(directory, 0).frame()])
        ),
    ]
    data = Dataroot(real_data / name)
    for sample in (sample for scene in data.scenes for sample in scene.samples[::20]):
        camera_names = spec.camera_names if "keyframe" in name or "lyft" in name else ["CAM_FRONT"]
        # The Lyft variant has tables alone.
        image = np.zeros((1080, 1920, 3) if "lyft" in name else (900, 1600, 3), np.uint8)
        cameras = {
            key: Camera(image, data.intrinsics(sample, key), data.sensor_pose(sample, key)) for key in camera_names
        }
        if "lyft" in name:
            points = keyframe.sweeps[0].points * [1, 1, 1, 0, 0] + [0, 0, 0, 100, 0]
            sweeps = [Sweep(points, data.sensor_pose(sample, "LIDAR_TOP"), data.time(sample))]
        else:
            sweeps = data.sweeps(sample, 10)
        frame = Frame("", data.time(sample), data.global_from_ego(sample), cameras, sweeps)
        for reference in references:
            problems = Preprocessor(spec, pad=False, reference=reference)(frame, None, MIRROR).problems
            assert [problem for problem in problems if "gave no image" not in problem] == []


def record_frames(detector, monkeypatch):
    frames = []
    step = detector.step
    monkeypatch.setattr(detector, "step", lambda frame, **options: frames.append(frame) or step(frame, **options))
    return frames


def test_a_sweep_newer_than_the_frame_is_kept_for_the_next(detector, sensor_data, monkeypatch):
    frames = record_frames(detector, monkeypatch)
    for timestamp in (99.8, 99.85, 99.95, 99.9, 100.01, 100.05):
        detector.add_sweep(sensor_data["points"], sensor_data["global_from_lidar"], timestamp)
    for timestamp in (100.0, 100.1):
        detect_boxes(detector, sensor_data | {"timestamp": timestamp})
    assert [[sweep.time for sweep in frame.sweeps] for frame in frames] == [
        [100.0, 99.95, 99.9, 99.85, 99.8],
        [100.1, 100.05, 100.01, 100.0, 99.95],
    ]


@pytest.mark.parametrize("restart_time", [99.8, 5.0])
def test_sweeps_from_before_the_clock_was_set_back_are_never_merged(detector, sensor_data, monkeypatch, restart_time):
    frames = record_frames(detector, monkeypatch)
    for timestamp in (100.0, restart_time, 100.05):
        detect_boxes(detector, sensor_data | {"timestamp": timestamp})
    assert [sweep.time for sweep in frames[-1].sweeps] == [100.05, restart_time]


@pytest.mark.parametrize("event", [None, "reset", "scene", "gap", "invalid first frame"])
def test_a_frozen_lift_ends_at_a_reset_or_a_new_scene(directory, sensor_data, event):
    cameras = {
        name: Camera(image, sensor_data["intrinsics"][name], sensor_data["global_from_camera"][name])
        for name, image in sensor_data["images"].items()
    }
    first = Frame("first", 0.0, sensor_data["global_from_ego"], cameras, [])
    later = replace(first, time=0.5, global_from_ego=first.global_from_ego @ create_pose((2, 0, 0), 0.3))
    later = replace(later, **{"scene": {"scene": "second"}, "gap": {"time": 60.0}}.get(event, {}))
    if event == "invalid first frame":
        first = replace(first, global_from_ego=np.linalg.inv(first.global_from_ego))
    frozen = Detector.load(directory, "cpu", freeze_lift=True)
    first_table = frozen.step(first)[0]["lift"].copy()
    own_table = Detector.load(directory, "cpu").step(later)[0]["lift"]
    if event == "reset":
        frozen.reset()
    assert not np.array_equal(own_table, first_table)
    np.testing.assert_array_equal(frozen.step(later)[0]["lift"], own_table if event else first_table)
