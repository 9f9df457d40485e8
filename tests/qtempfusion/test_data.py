import numpy as np
import pytest
from nuscenes import NuScenes
from nuscenes.utils.data_classes import LidarPointCloud

import qtempfusion as qtf
from qtempfusion.data.dataroot import Dataroot, samples_of
from qtempfusion.data.npz import read_npz
from qtempfusion.data.taxonomy import CLASS_NAMES, LIDAR
from qtempfusion.models.presets import preset
from qtf_engines.files import sha256
from qtf_engines.sweeps import merge_sweeps


def counted_points(data, sample):
    (sweep,), labels = data.sweeps(sample, 1), data.annotations(sample)
    points = sweep.points[:, :3] @ sweep.global_from_lidar[:3, :3].T + sweep.global_from_lidar[:3, 3]
    return [labels.contains(row, points).sum() for row in range(len(labels.boxes))], labels.lidar_points.tolist()


def test_points_in_boxes_equal_the_real_keyframes_counts(real_data):
    data = Dataroot(real_data / "nuscenes-keyframe")
    counted, stored = counted_points(data, data.scenes[0].samples[0])
    assert len(stored) == 69
    assert counted == stored


def test_velocities_equal_the_devkits(real_data):
    data, devkit = (
        Dataroot(real_data / "nuscenes-minival"),
        NuScenes("v1.0-mini", str(real_data / "nuscenes-minival")),
    )
    assert data.split("val") == data.split("mini_val") == data.scenes
    for sample in samples_of(data.scenes):
        expected = [devkit.box_velocity(token)[:2] for token in devkit.get("sample", sample)["anns"]]
        np.testing.assert_allclose(data.annotations(sample).boxes.velocity, expected, atol=1e-9)


def test_the_devkit_opens_a_simulated_drive_and_merges_the_same_sweeps(drive, spec):
    devkit, sample = NuScenes("v1.0-sim", str(drive.root)), drive.scenes[1].samples[2]
    expected, ages = LidarPointCloud.from_file_multisweep(devkit, devkit.get("sample", sample), LIDAR, LIDAR, 10)
    wide = preset("base").spec
    frame = drive.frame(sample, wide)
    cloud = merge_sweeps(frame, np.linalg.inv(frame.sweeps[0].global_from_lidar), wide.lidar, wide.grid)
    x, y, z, _ = expected.points
    inside = (abs(x) < 54) & (abs(y) < 54) & (z > -3) & (z < 5)
    np.testing.assert_allclose(cloud, np.vstack([expected.points, ages]).T[inside], atol=1e-3)


def test_the_simulated_world_is_as_crowded_and_sparse_as_the_real_one(drive):
    samples = samples_of(drive.scenes)
    labels = [drive.annotations(sample) for sample in samples]
    points = np.concatenate([item.lidar_points for item in labels])
    assert 40 < len(points) / len(samples) < 70
    assert 3 <= np.median(points) <= 10
    assert 0.08 < (points == 0).mean() < 0.3
    assert set(CLASS_NAMES) <= {name for item in labels for name in item.boxes.name}
    counted, stored = counted_points(drive, samples[5])
    assert counted == stored


def test_a_seed_gives_the_same_files_and_nothing_is_overwritten(tmp_path):
    def files(name, seed):
        root = qtf.simulate(tmp_path / name, scenes=2, frames=1, seed=seed, image_width=64)
        return {path.relative_to(root): sha256(path) for path in root.rglob("*") if path.is_file()}

    assert files("a", 1) == files("b", 1) != files("c", 2)
    with pytest.raises(qtf.QtfError, match="not an empty folder"):
        files("a", 1)


def test_a_misspelt_split_gets_a_suggestion(drive):
    assert [len(drive.split(name)) for name in ("train", "val", None)] == [4, 1, 5]
    with pytest.raises(qtf.QtfError, match="Did you mean 'sim_val'"):
        drive.split("sim_vla")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, lambda array: array.astype(">f8")])
def test_npz_samples_are_the_same_however_they_were_saved(tmp_path, save, form):
    x = np.random.default_rng(0).random((5, 3, 2))
    save(tmp_path / "a.npz", x=form(x), labels=np.arange(5))
    samples = list(read_npz(tmp_path / "a.npz"))
    np.testing.assert_array_equal(np.concatenate([item["x"] for item in samples]), x)
    assert [item["labels"].tolist() for item in samples] == [[0], [1], [2], [3], [4]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": np.ones(3), "b": np.ones(4)}, "equally many"),
        ({"a": np.array([{}])}, "array of numbers"),
        ({}, "equally"),
    ],
)
def test_a_bad_npz_is_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(qtf.QtfError, match=message):
        list(read_npz(tmp_path / "a.npz"))
