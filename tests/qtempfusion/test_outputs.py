"""No output replaces an input or a user's file, and a deploy directory discloses no more than it says."""

import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import qtempfusion as qtf
from qtempfusion.data.dataroot import Dataroot
from qtf_engines.deployment import Deployment
from qtf_engines.examples import examples_of
from qtf_engines.minimization import minimize_frame
from qtf_engines.preprocess import Preprocessor

CALIBRATE = ("calibrate", "--model", "net.py:build", "--data", "val.npz", "--no-search")


def assert_refused(cli, path, *arguments):
    content = Path(path).read_bytes()
    message = cli(*arguments, fails=True)
    assert Path(path).read_bytes() == content
    return message


@pytest.mark.parametrize("name", ["ranges.pth", "ranges.safetensors"])
def test_ranges_replace_only_earlier_ranges_that_are_no_input(cli, project, name):
    cli(*CALIBRATE, "--save-amax", name)
    Path(name).chmod(0o600)
    cli(*CALIBRATE, "--save-amax", name)
    assert Path(name).stat().st_mode & 0o777 == 0o600
    Path("link").symlink_to(name)
    assert "is an input" in assert_refused(cli, name, *CALIBRATE, "--amax", name, "--save-amax", "link")
    torch.save({"weight": torch.ones(1)}, "weights.pth")
    assert "not qtf's own" in assert_refused(cli, "weights.pth", "qat", "--save-amax", "weights.pth")


@pytest.mark.parametrize("name", ["boxes.json", "boxes.json.gz"])
def test_a_submission_replaces_only_an_earlier_one(cli, project, micro, small, name):
    infer = ("infer", "--model", shutil.copy(micro, "model"), "--data", small, "-o")
    assert cli(*infer, name) == cli(*infer, name)
    for path in ("model", small / "v1.0-sim/sample.json", "net.py"):
        assert_refused(cli, path, *infer, path)


def test_a_report_and_a_run_replace_only_their_own_kind(cli, project):
    cli(*CALIBRATE)
    assert cli("report") == cli("report")
    assert_refused(cli, "net.py", "report", "-o", "net.py")
    assert "a run of your own" in assert_refused(cli, "qtf-run/calibrated.safetensors", "calibrate")
    Path("report.json").write_text('{"quarter": 3}')
    assert_refused(cli, "report.json", *CALIBRATE, "--run", ".")


@pytest.mark.parametrize("name", ["trtexec.sh", "model.engine", "baselines/fp16.engine"])
def test_a_second_export_keeps_edited_files_and_a_users_engine(cli, project, name):
    cli(*CALIBRATE)
    cli("export")
    path = Path("qtf-run/deploy", name)
    path.write_text("edited")
    assert str(path) in assert_refused(cli, path, "export", "--precision", "fp32")
    path.unlink()
    Path("qtf-run/deploy/model.onnx").chmod(0o640)
    cli("export", "--precision", "fp32")
    assert Path("qtf-run/deploy/model.onnx").stat().st_mode & 0o777 == 0o640


def test_examples_hold_no_full_image_global_pose_or_time(deployed, drive_path):
    deployment, drive = Deployment(deployed), Dataroot(drive_path)
    original = drive.frame(drive.scenes[0].samples[0], deployment.spec)
    frames = [example.frame() for example in examples_of(deployment)]
    np.testing.assert_allclose(frames[0].global_from_ego, np.eye(4), atol=1e-9)
    assert [frame.time for frame in frames] == pytest.approx([0, 0.5, 1], abs=0.05)
    assert {frame.scene for frame in frames} == {""}
    for camera in frames[0].cameras.values():
        assert camera.image.any(axis=(1, 2)).sum() <= deployment.spec.cameras.height + 1
        assert camera.image.shape[1] < original.cameras["CAM_FRONT"].image.shape[1]
    assert "--examples synthetic" in deployment.manifest["examples"]["content"]


def test_a_minimized_frame_gives_the_same_inputs(drive, spec):
    frame = drive.frame(drive.scenes[0].samples[1], spec)
    expected, actual = (
        Preprocessor(spec, pad=True)(item, None).inputs for item in (frame, minimize_frame(frame, spec, frame))
    )
    assert np.abs(actual["images"] - expected["images"]).mean() < 0.03
    assert (actual["lift"] == expected["lift"]).mean() > 0.999
    assert (actual["canvas"] == expected["canvas"]).mean() > 0.999


def test_synthetic_examples_of_a_detector_verify(deployed, tmp_path):
    qtf.export(deployed.parent, tmp_path, examples="synthetic", baselines=False)
    assert qtf.verify(tmp_path).failure is None
    real, synthetic = (examples_of(Deployment(path))[0].frame() for path in (deployed, tmp_path))
    assert not np.isin(synthetic.sweeps[0].points[:, 0], real.sweeps[0].points[:, 0]).mean() > 0.01


def test_synthetic_examples_of_a_module_verify_and_hold_no_sample(cli, project):
    cli(*CALIBRATE)
    assert "no recorded sample" in cli("export", "--examples", "synthetic", "--no-baselines")
    cli("verify")
    stored = b"".join(path.read_bytes() for path in Path("qtf-run/deploy").rglob("*") if path.is_file())
    assert not any(row[:2].tobytes() in stored for row in np.load("val.npz")["input"].astype("f4"))


def test_sigterm_during_an_export_leaves_no_temporary_file(cli, project, tmp_path, monkeypatch):
    cli(*CALIBRATE)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    with subprocess.Popen([sys.executable, "-m", "qtempfusion", "export"], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(Path("qtf-run/deploy").glob(".qtf-export.*")):
            time.sleep(0.005)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert not Path("qtf-run/deploy").exists()
    assert not list((tmp_path / "tmp").glob("qtf*"))
