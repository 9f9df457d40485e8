"""Each fault gets one message, which `cli(..., fails=True)` returns; any other exception fails the test."""

import json
import os
import resource
import shutil
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import qtempfusion as qtf
from edits import edit_cloud, edit_table, last_file
from qtempfusion import archive
from qtempfusion.data.dataroot import Dataroot
from qtempfusion.data.submission import parse_boxes, write_submission
from qtempfusion.locking import exclusive
from qtempfusion.models.checkpoint import BUILT_IN, Checkpoint
from qtf_engines.files import sha256

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 693760\n".encode()


def overwrite(channel, content):
    return lambda root: (path := last_file(root, channel)).write_bytes(content(path.read_bytes()))


def change_rows(table, **fields):
    return lambda root: edit_table(root, table, lambda rows: [row | fields for row in rows])


def whole_rows(change):
    """So that the size alone cannot tell."""
    return lambda root: edit_cloud(root, lambda points: change(points[: len(points) // 10 * 10]))


DAMAGE = {
    "cut cloud": (overwrite("LIDAR_TOP", lambda data: data[:-7]), r"pcd\.bin has \d+ bytes, so it is cut short"),
    "empty cloud": (overwrite("LIDAR_TOP", lambda data: b""), r"pcd\.bin has 0 bytes"),
    "cut image": (overwrite("CAM_BACK", lambda data: data[:700]), r"Cannot read the image .*CAM_BACK.*\.jpg"),
    "empty image": (overwrite("CAM_BACK", lambda data: b""), r"Cannot read the image .*CAM_BACK.*\.jpg"),
    "cloud pointer": (overwrite("LIDAR_TOP", lambda data: POINTER.ljust(140)), r"pcd\.bin is a Git LFS pointer"),
    "image pointer": (overwrite("CAM_BACK", lambda data: POINTER), r"\.jpg is a Git LFS pointer"),
    "table pointer": (lambda root: (root / "v1.0-sim/log.json").write_bytes(POINTER), r"log\.json is a Git LFS"),
    "4 columns": (whole_rows(lambda points: points[:, :4]), "another column count or float type"),
    "6 columns": (whole_rows(lambda points: np.pad(points, ((0, 0), (0, 1)))), "another column count"),
    "float64": (whole_rows(lambda points: points.astype(np.float64)), "another column count or float type"),
    "float16": (whole_rows(lambda points: points.astype(np.float16)), "another column count or float type"),
    "no images": (lambda root: shutil.rmtree(root / "samples/CAM_BACK"), r"None of the 2 .*\.jpg is missing"),
    "no table": (lambda root: (root / "v1.0-sim/instance.json").unlink(), r"instance\.json is missing"),
    "cut table": (lambda root: (root / "v1.0-sim/sample.json").write_text("[{"), r"sample\.json is not valid JSON"),
    "no field": (lambda root: edit_table(root, "sample", lambda rows: [{"token": "a"}]), "row 1: .*`timestamp`"),
    "dangling pose": (lambda root: edit_table(root, "ego_pose", lambda rows: rows[1:]), r"ego_pose\.json has no row"),
    "dangling instance": (change_rows("sample_annotation", instance_token="gone"), r"instance\.json .* 'gone'"),
    "dangling sensor": (change_rows("sample_data", calibrated_sensor_token="gone"), r"sensor\.json .* 'gone'"),
    "zero rotation": (change_rows("calibrated_sensor", rotation=[0] * 4), r"calibrated_sensor\.json: .* singular"),
    "flat intrinsics": (change_rows("calibrated_sensor", camera_intrinsic=[[1, 0, 0]] * 3), "CAM_FRONT are singular"),
    "two versions": (lambda root: shutil.copytree(root / "v1.0-sim", root / "v1.0-test"), "several versions"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_damaged_dataroot_names_the_file_and_leaves_earlier_results(small, tmp_path, case):
    damage, message = DAMAGE[case]
    damage(small)
    write_submission(tmp_path / "results.json", [("earlier", parse_boxes([]))])
    earlier = (tmp_path / "results.json").read_bytes()
    with pytest.raises(qtf.QtfError, match=message):
        qtf.infer("tiny", small, tmp_path / "results.json")
    assert (tmp_path / "results.json").read_bytes() == earlier


def test_a_fault_in_a_worker_is_still_one_line(cli, small, tmp_path):
    DAMAGE["cut image"][0](small)
    message = cli("train", "--data", small, "--workers", 1, "--steps", 12, "-o", tmp_path / "model", fails=True)
    assert message.startswith("Error: Cannot read the image")
    assert "\n" not in message


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_files_that_are_not_checkpoints_are_refused_and_never_run(cli, short_drive, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cut").write_bytes(BUILT_IN.read_bytes()[:-100])
    (tmp_path / "pointer").write_bytes(POINTER)
    torch.save({"state_dict": Trap()}, "pickle")
    archive.write_archive(tmp_path / "other", "SQS model", {}, {})
    checkpoint = Checkpoint.load("tiny")
    checkpoint.model.head.out.bias.data[0] = torch.nan
    checkpoint.save(tmp_path / "nan")
    monkeypatch.setattr(archive, "FORMAT", archive.FORMAT + 1)
    checkpoint.save(tmp_path / "newer")
    messages = {
        "cut": "cut short",
        "pointer": "git lfs pull",
        "pickle": "only `qtf import` reads one",
        "other": "it holds a SQS model",
        "nan": "head.out.bias holds NaN",
        "newer": "Upgrade",
    }
    for name, message in messages.items():
        assert message in cli("calibrate", "--model", name, "--data", short_drive, fails=True)
    assert not {"sprung", "qtf-run"} & {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize(
    ("command", "first"),
    [("qat", "calibrate"), ("export", "calibrate"), ("report", "calibrate"), ("verify", "export"), ("bench", "export")],
)
def test_a_step_out_of_order_names_the_one_before(cli, tmp_path, command, first):
    assert f"Run `qtf {first}` first" in cli(command, "--run", tmp_path / "run", fails=True)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def run(micro, small, tmp_path):
    return qtf.calibrate(micro, small, search=False, run=tmp_path / "run").run


def contents(folder):
    return {path: sha256(path) for path in folder.rglob("*") if path.is_file() and "logs" not in path.parts}


def test_a_run_whose_scenes_are_gone_is_stale(cli, run, small):
    shutil.rmtree(small)
    qtf.simulate(small, scenes=1, frames=1, seed=1, image_width=64)
    assert "no longer holds the scenes of this run" in cli("qat", "--run", run, fails=True)


def test_a_second_process_on_a_run_is_refused(cli, run, micro, small):
    before = contents(run)
    with exclusive(run):
        for command in (["qat"], ["export"], ["calibrate", "--model", micro, "--data", small]):
            assert f"Another qtf process is writing to {run}" in cli(*command, "--run", run, fails=True)
    assert contents(run) == before


def test_a_full_disk_names_the_file_and_leaves_the_run(cli, run, small):
    before, limits = contents(run), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))
    try:
        commands = ["qat", "--steps", 1, "--run", run], ["export", "--run", run], ["simulate", "-o", run / "more"]
        messages = [cli(*command, fails=True) for command in commands]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert all(message.startswith("Error: /") and "Free some space" in message for message in messages), messages
    assert contents(run) == before


@pytest.mark.parametrize("name", ["model.onnx", "baselines/fp16.onnx", "examples/1/x.bin"])
def test_export_overwrites_no_file_of_the_users(tmp_path, name):
    class Named(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(qtf.QtfError, match=f"would overwrite .*{name}"):
        qtf.export(qtf.calibrate(Named(4, 4), torch.randn(4, 4), search=False), tmp_path)
    assert contents(tmp_path) == before


def test_overflow_in_the_detector_names_the_first_layer(cli, micro, small, tmp_path):
    checkpoint = Checkpoint.load(micro)
    checkpoint.model.fusion.mix.conv.weight.data.fill_(3e38)
    checkpoint.save(broken := tmp_path / "broken")
    for command in (["infer", "--model", broken], ["train", "--init", broken]):
        message = cli(*command, "--data", small, "-o", tmp_path / "out", fails=True)
        assert "first shows in the output of fusion.mix.conv" in message


def test_nan_in_a_users_data_or_loss_is_named():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(8, 4)
    with pytest.raises(qtf.QtfError, match="input of 0 holds NaN"):
        qtf.calibrate(model, [x, x / 0])
    quantized = qtf.calibrate(model, [x], search=False)
    with pytest.raises(qtf.QtfError, match=r"is not finite at step 1\. NaN .* the input of 0"):
        qtf.qat(quantized, [x * torch.nan], steps=2)
    with pytest.raises(qtf.QtfError, match=r"is not finite at step 1\. Every layer's output is finite"):
        qtf.qat(quantized, [(x, x)], loss=lambda y, _: y.sum() * torch.nan, steps=2)


class TwoSensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.camera, self.radar, self.dead = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, image, echo):
        return self.camera(image) + self.radar(echo) + self.dead((image - 100).relu())


def test_a_layer_that_calibration_never_reached_gets_no_made_up_range():
    image, echo = torch.randn(2, 16, 4)
    with pytest.raises(qtf.QtfError, match="never reached radar: the input 'echo' is zero"):
        qtf.calibrate(TwoSensors(), [(image, echo * 0)])
    report = qtf.calibrate(TwoSensors(), [(image, echo)]).report
    assert report.float_layers == ["dead"]
    assert "dead nothing but zeros" in report.notes[-1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[bev]\nwidhts = [8]", "no key 'bev.widhts'. Did you mean 'bev.widths'?"),
        ("presett = 'base'", "Did you mean 'preset'?"),
        ("[spec.grid]\ncells = 'many'", "spec.grid.cells"),
        ("[spec.grid", "not valid TOML"),
    ],
)
def test_a_wrong_configuration_names_the_key(cli, short_drive, tmp_path, text, message):
    (path := tmp_path / "my.toml").write_text(text)
    assert message in cli("train", "--data", short_drive, "--preset", path, "-o", tmp_path / "model", fails=True)


UNDER_A_CAP = """
import json, resource, sys
from qtempfusion.cli import main
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
for sys.argv[1:] in json.loads(sys.argv[1]):
    try:
        main()
    except SystemExit as stop:
        print(stop.code)
"""


def test_sizes_past_a_limit_are_refused_under_a_memory_cap(small, tmp_path):
    cloud, image, table = (shutil.copytree(small, tmp_path / name) for name in ("cloud", "image", "table"))
    for path, size in {
        last_file(cloud, "LIDAR_TOP"): 2e10,
        table / "v1.0-sim/log.json": 2e10,
        tmp_path / "r.json": 5e9,
    }.items():
        path.touch()
        os.truncate(path, int(size))
    Image.new("RGB", (1, 1)).save(tmp_path / "dot.png")
    png, header = (tmp_path / "dot.png").read_bytes(), b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    last_file(image, "CAM_BACK").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archived, archived.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (1, 10**10)})
    (tmp_path / "net.py").write_text("import torch\ndef build(): return torch.nn.Linear(4, 4)")
    (tmp_path / "c.toml").write_text("[spec.grid]\ncells = 100000")
    cases = {
        "infer --model tiny -o out --data cloud": "10,000,000 points",
        "infer --model tiny -o out --data image": "64,000,000 pixels",
        "infer --model tiny -o out --data table": "16 GB",
        "eval --results r.json --data small": "4 GB",
        "calibrate --model net.py:build --data x.npz": "1 GB",
        "calibrate --frames 1000000000": "1000000",
        "train -o out --data small --preset c.toml": "at most 1,024",
        "train -o out --data small --batch-size 1000000": "up to 256",
        "train -o out --data small --steps 10000000000": "100,000,000",
        "train -o out --data small --workers 100000": "to 256",
        "pretrain -o out --data small --gaussians 1000000000": "1000000",
        "simulate -o out --image-width 100000": "to 4096",
    }
    command = [sys.executable, "-c", UNDER_A_CAP, json.dumps(list(map(str.split, cases)))]
    lines = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.splitlines()
    for line, expected in zip(lines, cases.values(), strict=True):
        assert expected in line


def last_boxes(root):
    *_, boxes = qtf.infer("tiny", root).values()
    return np.column_stack([boxes.centre, boxes.score])


def test_nan_points_are_as_good_as_absent(small):
    edit_cloud(small, lambda points: points[::2])
    expected = last_boxes(small)
    edit_cloud(small, lambda points: np.hstack([points, np.full_like(points, np.nan), np.full_like(points, np.inf)]))
    np.testing.assert_array_equal(last_boxes(small), expected)


def test_frames_with_no_objects_and_no_points_in_range_go_through(small, micro, tmp_path):
    first = Dataroot(small).scenes[0].samples[0]
    edit_table(small, "sample_annotation", lambda rows: [row for row in rows if row["sample_token"] == first])
    for path in sorted(small.glob("s*/LIDAR_TOP/*"), key=lambda path: path.name)[1:]:
        np.array([500, 500, 0, 1, 0], np.float32).tofile(path)
    assert np.isfinite(qtf.train(small, tmp_path / "model", init=micro, steps=10, batch_size=1).losses).all()
    assert qtf.evaluate(small, model=qtf.qat(qtf.calibrate(micro, small), steps=2)).samples == 2


@pytest.mark.parametrize("mode", ["L", "I;16", "RGBA", "P"])
def test_a_png_of_any_kind_with_an_upper_case_name_is_the_same_image(small, mode):
    path = last_file(small, "CAM_FRONT")
    grey = Image.open(path).convert("L")
    saved = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257) if mode == "I;16" else grey.convert(mode)
    saved.save(path.with_suffix(".PNG"))
    renamed = path.name, path.with_suffix(".PNG").name
    edit_table(
        small, "sample_data", lambda rows: [row | {"filename": row["filename"].replace(*renamed)} for row in rows]
    )
    data = Dataroot(small)
    np.testing.assert_array_equal(data.camera(data.scenes[0].samples[-1], "CAM_FRONT").image, grey.convert("RGB"))


def test_links_accents_boms_nan_and_row_order_change_nothing(small, tmp_path):
    expected = last_boxes(small)
    edit_table(small, "sample", lambda rows: [row | {"extra": np.nan} for row in rows[::-1]])
    for path in (small / "v1.0-sim").iterdir():
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    (tmp_path / "mes données").mkdir()
    for path in small.iterdir():
        (tmp_path / "mes données" / path.name).symlink_to(path)
    (tmp_path / "link").symlink_to(tmp_path / "mes données")
    np.testing.assert_array_equal(last_boxes(tmp_path / "link"), expected)


@pytest.mark.parametrize("kind", [np.float64, np.uint8, np.int64])
def test_an_npz_of_any_number_type_calibrates_as_float32_does(tmp_path, kind):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3)), np.random.default_rng(0).integers(0, 256, (6, 3, 5, 5))
    with (tmp_path / "x.NPZ").open("wb") as file:
        np.savez(file, x=x.astype(kind))
    found, expected = (qtf.calibrate(model, data, search=False) for data in (tmp_path / "x.NPZ", x.astype(np.float32)))
    torch.testing.assert_close(found.model.state(), expected.model.state())
