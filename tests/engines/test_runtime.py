import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import fake_gpu
import qtempfusion as qtf
from qtempfusion.data.dataroot import Dataroot
from qtf_engines import Detector, Poses, QtfError
from qtf_engines.build import build
from qtf_engines.deployment import Deployment
from qtf_engines.examples import Example

REPLAY = """
import json, sys
from pathlib import Path
from qtf_engines import Detector, Poses
from qtf_engines.examples import Example

detector, found = Detector.load("."), []
for index in range(int(sys.argv[2])):
    frame = Example(Path(sys.argv[1]), index).frame()
    for sweep in frame.sweeps[:0:-1]:
        detector.add_sweep(sweep.points, sweep.global_from_lidar, sweep.time)
    fields = "global_from_camera", "intrinsics", "image"
    *poses, images = ({name: getattr(item, field) for name, item in frame.cameras.items()} for field in fields)
    poses = Poses(frame.global_from_ego, frame.sweeps[0].global_from_lidar, *poses)
    found.append(detector.detect(images, frame.sweeps[0].points, poses, frame.time).centre.tolist())
assert not {"torch", "onnx", "qtempfusion", "scipy.spatial"} & set(sys.modules)
print(json.dumps(found))
"""


def arguments(frame):
    cameras = frame.cameras.items()
    poses = Poses(
        frame.global_from_ego,
        frame.sweeps[0].global_from_lidar,
        {name: camera.global_from_camera for name, camera in cameras},
        {name: camera.intrinsics for name, camera in cameras},
    )
    return {
        "images": {name: camera.image for name, camera in cameras},
        "points": frame.sweeps[0].points,
        "poses": poses,
        "timestamp": frame.time,
    }


@pytest.fixture(scope="module")
def frames(drive, spec):
    return [drive.frame(sample, spec) for sample in drive.scenes[0].samples]


def assert_a_copy_replays_a_scene(python, deployed, drive_path, frames, tmp_path):
    copy, drive = shutil.copytree(deployed, tmp_path / "on the vehicle"), Dataroot(drive_path)
    expected = qtf.infer(deployed, drive_path)
    for index, (frame, sample) in enumerate(zip(frames, drive.scenes[0].samples, strict=True)):
        (example := Example(tmp_path, index)).write_tensors({})
        example.write_frame(frame, expected[sample])

    def run(*command):
        clean = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        return subprocess.run(
            [python, *map(str, command)], cwd=copy, env=clean, check=True, stdout=subprocess.PIPE
        ).stdout

    for found, sample in zip(
        json.loads(run("-c", REPLAY, tmp_path, len(frames))), drive.scenes[0].samples, strict=True
    ):
        np.testing.assert_allclose(found, expected[sample].centre, atol=1e-3)
    assert json.loads(run("-m", "qtf_engines", "verify", "--json"))["ok"]
    assert list((copy / "qtf_engines/__pycache__").glob("*.nbi"))  # so it was the copy that ran
    return run


def test_a_copied_folder_replays_a_scene_and_gives_the_boxes_of_infer(deployed, drive_path, frames, tmp_path):
    assert_a_copy_replays_a_scene(sys.executable, deployed, drive_path, frames, tmp_path)


@pytest.mark.slow
def test_it_does_so_in_a_fresh_python_3_10(deployed, drive_path, frames, tmp_path):
    oldest = os.environ.get("QTF_PYTHON_3_10", "python3.10")
    if not shutil.which(oldest) or subprocess.run([oldest, "-m", "venv", tmp_path / "venv"]).returncode:
        pytest.skip("there is no python3.10, and QTF_PYTHON_3_10 names none")
    python = tmp_path / "venv/bin/python"
    subprocess.run([python, "-m", "pip", "install", "-qr", deployed / "requirements.txt"], check=True)
    run = assert_a_copy_replays_a_scene(python, deployed, drive_path, frames, tmp_path)
    assert b"Python 3.10" in run("-m", "qtf_engines", "bench", "--frames", 2)


def test_a_dropped_camera_or_cloud_is_reported_and_the_rest_still_detects(deployed, frames):
    detector, given = Detector.load(deployed), arguments(frames[0])
    assert "ONNX Runtime" in detector.backend or "tensorrt" in detector.backend
    whole = (detector.detect(**given).score > 0.5).sum()
    assert detector.problems == []
    detector.reset()
    fewer = detector.detect(**given | {"images": given["images"] | {"CAM_BACK": None}})
    assert detector.problems == ["CAM_BACK gave no image."]
    assert (fewer.score > 0.5).sum() > whole / 2 > 5
    assert np.isfinite(detector.detect(**arguments(frames[1]) | {"points": None}).centre).all()
    assert "The newest sweep is empty." in detector.problems
    detector.detect(**given | {"timestamp": frames[1].time + 5})
    assert "The temporal state was reset" in detector.problems[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: {"images": {"CAM_BACK": given["images"]["CAM_BACK"] / 255}}, "not uint8"),
        (lambda given: {"images": {"front": given["images"]["CAM_BACK"]}}, "lack the pose or the intrinsics of front"),
        (lambda given: {"points": given["points"][:, :3]}, "rows of x, y, z and intensity"),
        (lambda given: {"timestamp": given["timestamp"] * 1e6}, "not in seconds"),
        (lambda given: {"poses": replace(given["poses"], global_from_ego=np.zeros((4, 4)))}, "ego pose is not"),
    ],
)
def test_bad_input_is_explained(deployed, frames, change, message):
    with pytest.raises(QtfError, match=message):
        Detector.load(deployed).detect(**(given := arguments(frames[0])) | change(given))


def test_an_export_records_what_its_frames_are_checked_against(deployed, frames):
    low, high = Deployment(deployed).manifest["cloud_statistics"]["intensity"]
    assert low / 2 < np.percentile(frames[0].sweeps[0].points[:, 3], 95) < 2 * high
    detector = Detector.load(deployed)
    detector(Example(deployed, 0).frame())
    assert detector.problems == []
    detector.reset()
    detector.detect(**arguments(frames[0]) | {"points": frames[0].sweeps[0].points[:, :4] / [1, 1, 1, 255]})
    assert f"was {low:.3g} to {high:.3g} in calibration" in detector.problems[0]


def test_nan_from_the_network_gives_no_nan_box_and_does_not_outlive_its_frame(deployed, frames, monkeypatch):
    detector = Detector.load(deployed, "cpu")
    clean, read = detector(frames[1]), type(detector._runner)._read

    def poisoned(self, buffer, array):
        read(self, buffer, array)
        array[..., :64] = np.nan

    with monkeypatch.context() as patch:
        patch.setattr(type(detector._runner), "_read", poisoned)
        boxes = detector(replace(frames[0], time=frames[1].time + 0.5))
    assert len(boxes) > 0
    assert np.isfinite(boxes.centre).all()
    assert "holds NaN" in detector.problems[-1]
    later = replace(frames[1], time=frames[1].time + 1, sweeps=[replace(s, time=s.time + 1) for s in frames[1].sweeps])
    np.testing.assert_allclose(detector(later).score, clean.score)


def test_host_memory_does_not_grow(deployed, frames):
    detector, sizes = Detector.load(deployed), []
    tracemalloc.start()
    for index in range(24):
        detector.detect(**arguments(frames[index % 4]) | {"timestamp": index / 20})
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] - sizes[11] < 200_000


def test_a_backend_that_cannot_run_is_never_swapped_silently(deployed, monkeypatch):
    fake_gpu.install(monkeypatch, gpu=None)
    monkeypatch.setattr("qtf_engines.backends.log.warning", lambda *message: said.append(message))
    said = []
    for backend in ("tensorrt", "cuda"):
        with pytest.raises(QtfError, match="no NVIDIA GPU"):
            Detector.load(deployed, backend)
    assert Detector.load(deployed).backend.endswith("(CPU)")
    assert "TensorRT cannot run" in said[0][-1]


def test_on_tensorrt_buffers_are_allocated_once_and_the_state_stays_on_the_device(own_deployed, frames, monkeypatch):
    reference = Detector.load(own_deployed, "cpu")
    driver = fake_gpu.install(monkeypatch).driver
    detector = Detector.load(own_deployed)
    assert (detector.backend, len(driver.allocations)) == ("tensorrt 10.3.0", 10)
    for frame in frames:
        np.testing.assert_array_equal(detector(frame).centre, reference(frame).centre)
    assert (len(driver.allocations), driver.copy_sizes.count(48 * 128 * 128 * 4)) == (10, 1)
    assert [stage.status for stage in qtf.verify(own_deployed).stages if stage.name == "TensorRT"] == ["ok"]
    assert list(qtf.bench(own_deployed, frames=1).graphs) == ["int8", "fp16", "fp32"]


def test_an_engine_is_reused_only_for_its_source_version_and_gpu(own_deployed, monkeypatch):
    said = []
    monkeypatch.setattr("qtf_engines.build.log.log", lambda level, message, path, reason: said.append(reason))

    def rebuilds(**machine):
        seen = fake_gpu.install(monkeypatch, **machine)
        build(Deployment(own_deployed))
        return said[-1] if seen.builds else None

    assert (rebuilds(), rebuilds()) == ("there is none yet", None)
    assert "from tensorrt 10.3.0, not tensorrt 10.7.0" in rebuilds(version="10.7.0")
    assert "not Thor" in rebuilds(version="10.7.0", gpu=fake_gpu.THOR)
    rebuilds()
    Path(own_deployed, "model.engine").write_bytes(b"from elsewhere")
    with pytest.raises(QtfError, match="not the engine that qtf built"):
        rebuilds()
    assert Path(own_deployed, "model.engine").read_bytes() == b"from elsewhere"
    Path(own_deployed, "model.engine").unlink()
    rebuilds()
    deployment = Deployment(own_deployed)
    deployment.manifest["engine"]["source"] = "0"
    deployment.save_manifest()
    assert "another ONNX file" in rebuilds()


@pytest.mark.gpu
def test_the_engine_agrees_on_a_real_gpu(own_deployed):
    verdict = qtf.verify(own_deployed)
    assert verdict.failure is None, str(verdict)
    assert [stage.status for stage in verdict.stages if stage.name == "TensorRT"] == ["ok"], str(verdict)
