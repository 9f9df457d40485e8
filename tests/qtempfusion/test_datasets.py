"""Datasets as they come: large, partial, in other layouts and with other sensors."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import qtempfusion as qtf
from edits import edit_table
from qtempfusion.data import cache
from qtempfusion.data.dataroot import Dataroot, samples_of
from qtempfusion.data.submission import write_submission
from qtempfusion.data.taxonomy import CAMERAS
from qtempfusion.models.checkpoint import Checkpoint
from qtempfusion.training.clips import ClipStream, scene_repeats


@pytest.fixture
def builds(monkeypatch):
    """Caches tables of any size, and lists each time that they are indexed."""
    calls, build = [], cache.build_index
    monkeypatch.setattr(cache, "_WORTH_CACHING", 0)
    monkeypatch.setattr(cache, "build_index", lambda tables: calls.append(tables) or build(tables))
    return calls


def test_the_index_is_built_once_outside_the_dataroot_and_again_when_a_table_changes(small, builds):
    before, table = set(small.rglob("*")), small / "v1.0-sim/scene.json"
    first, again = Dataroot(small), pickle.loads(pickle.dumps(Dataroot(small)))
    assert (len(builds), again.scenes, set(small.rglob("*"))) == (1, first.scenes, before)
    assert isinstance(again._index["ego_poses"].base, np.memmap)

    stat = table.stat()
    table.write_text(table.read_text().replace("sim-0", "sin-0"))
    os.utime(table, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert Dataroot(small).scenes[0].name == "sin-0-0000"


def test_a_damaged_or_unwritable_cache_changes_nothing(small, builds, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    expected = Dataroot(small).scenes
    (stored,) = (tmp_path / "cache").rglob("sample_tokens.npy")
    stored.write_bytes(stored.read_bytes()[:-9])
    assert Dataroot(small).scenes == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(stored))
    assert (Dataroot(small).scenes, len(builds)) == (expected, 3)


def test_of_the_official_versions_the_split_chooses(small):
    (small / "v1.0-sim").rename(small / "v1.0-mini")
    for name in ("v1.0-trainval", "v1.0-test"):
        shutil.copytree(small / "v1.0-mini", small / name)
    found = [Dataroot(small, split=split).tables.name for split in (None, "val", "mini_val", "test")]
    assert found == ["v1.0-trainval", "v1.0-trainval", "v1.0-mini", "v1.0-test"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_scenes_can_be_listed(drive, tmp_path, encoding):
    wanted = drive.scenes[1:3]
    names = [scene.name for scene in wanted]
    (tmp_path / "list.txt").write_text(f"{names[1]} \r\n\r\n{names[0]}", encoding)
    (tmp_path / "list.JSON").write_text(json.dumps(names), encoding)
    for split in (names, ", ".join(names), str(tmp_path / "list.txt"), tmp_path / "list.JSON"):
        assert drive.split(split) == wanted
    with pytest.raises(qtf.QtfError, match="no scene 'sim-4-001'"):
        drive.split([names[0], "sim-4-001"])


def test_a_partial_download_says_how_much_is_usable(drive_path, tmp_path):
    root = shutil.copytree(drive_path, tmp_path / "partial", copy_function=os.link)
    shutil.rmtree(root / "sweeps")
    for path in root.glob("samples/CAM_BACK/sim-4-000[1-4]*"):
        path.unlink()
    result = qtf.evaluate(root, model="tiny")
    assert result.samples == 4
    assert "Only 4 of 20 samples, in 1 scenes, are usable" in result.notes[1]
    assert "3 of the 4 samples lack earlier sweeps" in result.notes[2]
    assert "This is a subset: 4 of the dataroot's 20 samples." in result.notes


def scored_against_itself(path, tmp_path, **options):
    data = Dataroot(path, options.get("class_map"))
    labels = ((sample, data.annotations(sample).detectable) for sample in samples_of(data.scenes))
    write_submission(tmp_path / "labels.json", labels)
    return qtf.evaluate(path, results=tmp_path / "labels.json", **options)


@pytest.mark.parametrize(("name", "samples"), [("lyft", 1), ("t4-nuscenes", 1), ("t4-synthetic", 3)])
def test_other_layouts_open_and_score(real_data, tmp_path, name, samples):
    data = Dataroot(real_data / "variants" / name)
    assert len(data.annotations(data.scenes[0].samples[0]).detectable)
    assert scored_against_itself(data.root, tmp_path).samples == samples


def test_lyft_takes_its_list_of_scenes_and_a_class_map(real_data, tmp_path):
    root = real_data / "variants/lyft"
    (tmp_path / "map.json").write_text('{"car": "truck", "animal": null}', "utf-8-sig")
    usual = scored_against_itself(root, tmp_path, split=root / "val.txt").scores.per_class
    mapped = scored_against_itself(root, tmp_path, class_map=tmp_path / "map.json").scores.per_class
    assert [usual["car"], usual["truck"], mapped["car"], mapped["truck"]] == pytest.approx([1, 0, 0, 1])
    with pytest.raises(qtf.QtfError, match="Did you mean 'other_vehicle'"):
        Dataroot(root, {"other_vehicles": "truck"})


def test_categories_without_a_class_are_named(small, tmp_path):
    edit_table(
        small, "category", lambda rows: [row | {"name": row["name"].replace("vehicle.car", "auto")} for row in rows]
    )
    assert "having no class: auto." in scored_against_itself(small, tmp_path).notes[-1]
    assert scored_against_itself(small, tmp_path, class_map={"auto": "car"}).scores.per_class["car"] > 0.9


def test_t4s_two_cameras_are_configuration(cli, real_data, tmp_path):
    data = "--data", real_data / "variants/t4-synthetic"
    assert "train with --cameras" in cli("eval", "--model", "tiny", *data, fails=True)
    training = "train", *data, "--cameras", "CAM_FRONT,CAM_BACK", "--steps", 1, "-o", tmp_path / "model"
    cli(*training, "--preset", "tiny+camera-only")  # this sample's clouds have four columns
    assert json.loads(cli("eval", "--model", tmp_path / "model", *data, "--json"))["samples"] == 3


@pytest.mark.parametrize(("part", "absent"), [("camera-only", "LIDAR_TOP"), ("lidar-only", "CAM_*")])
def test_one_kind_of_sensor_needs_no_file_of_the_other(small, tmp_path, part, absent):
    for folder in small.glob(f"s*/{absent}"):
        shutil.rmtree(folder)
    model = qtf.train(small, tmp_path / "model", preset=f"tiny+{part}", steps=1, batch_size=1).checkpoint
    assert len(qtf.infer(model, small, tmp_path / "results.json")) == 2
    meta = json.loads((tmp_path / "results.json").read_text())["meta"]
    assert (meta["use_camera"], meta["use_lidar"]) == (part == "camera-only", part == "lidar-only")


def test_tables_without_a_lidar_serve_a_camera_model(small, tmp_path):
    for table in ("sample_data", "calibrated_sensor"):
        edit_table(small, table, lambda rows: [row for row in rows if row.get("camera_intrinsic") or row.get("height")])
    model = qtf.train(small, tmp_path / "model", preset="tiny+sparse", steps=1, batch_size=1).checkpoint
    assert qtf.evaluate(small, model=model).samples == 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", 'preset = "tiny+tasks"\n[spec.cameras]\nnames = ["CAM_FRONT"]\n[bev]\nhead_channels = 8\n'),
        (
            "a.JSON",
            '{"preset": "tiny+tasks",\n"spec": {"cameras": {"names": ["CAM_FRONT"]}}, "bev": {"head_channels": 8}}',
        ),
    ],
)
def test_a_configuration_file_with_a_bom_and_crlf_changes_a_preset(small, tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    config = Checkpoint.load(
        qtf.train(small, tmp_path / "model", preset=tmp_path / name, steps=0).checkpoint
    ).model.config
    assert (config.spec.camera_names, config.bev.head_channels, config.spec.head.kind) == (CAMERAS[:1], 8, "tasks")


def test_workers_give_the_batches_of_the_main_process(drive, spec):
    streams = (ClipStream(drive, drive.scenes, spec, batch_size=2, seed=0, workers=count) for count in (0, 2))
    for _, alone, helped in zip(range(3), *(stream.batches(7) for stream in streams), strict=False):
        torch.testing.assert_close(helped, alone, atol=0, rtol=0, equal_nan=True)


def test_a_scene_with_a_rare_class_comes_more_often(drive, spec, monkeypatch):
    rare = drive.scenes[3].samples
    monkeypatch.setattr(drive, "class_names", lambda sample: np.array(["car", "bus" if sample in rare else "car"]))
    assert scene_repeats(drive, drive.scenes, spec).tolist() == [1, 1, 1, 4, 1]
    clips = ClipStream(drive, drive.scenes, spec, batch_size=1, seed=0)._clips(np.random.default_rng(0))
    assert sum(next(clips)[0].sample in rare for _ in range(80)) == 40


def test_a_script_without_a_main_guard_trains_with_workers(short_drive, tmp_path):
    (script := tmp_path / "train.py").write_text(
        f"import qtempfusion as qtf\nprint('began', flush=True)\n"
        f"qtf.train({str(short_drive)!r}, 'model', steps=1, batch_size=1, workers=1)"
    )
    assert subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True).count("began") == 1
    assert Checkpoint.load(tmp_path / "model").provenance.scenes
