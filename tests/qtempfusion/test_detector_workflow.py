import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest

import qtempfusion as qtf
from oracles import tallied, worst_layer_disagreement
from qtempfusion.data.dataroot import Dataroot, samples_of
from qtempfusion.data.submission import read_submission
from qtempfusion.models.checkpoint import BUILT_IN
from qtempfusion.workflow import tasks
from qtempfusion.workflow.opening import open_detector
from qtempfusion.workflow.roles import assign_roles
from qtempfusion.workflow.task import to_tensors
from qtf_engines import builder
from qtf_engines.agreement import compare


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """With 8 calibration frames, the documented tolerance between ONNX and the simulation holds only by chance."""
    folder = tmp_path_factory.mktemp("run")
    data = qtf.simulate(tmp_path_factory.mktemp("long") / "drive", scenes=5, frames=8, seed=4)
    qtf.calibrate(data=data, run=folder, frames=16)
    qtf.qat(folder, bits=8, steps=5)
    return qtf.export(folder, trt=True, precision="fp32").folder.parent


@pytest.fixture
def own_run(run, tmp_path):
    return shutil.copytree(run, tmp_path / "moved")


def test_the_shipped_model_is_small_good_and_needs_every_input(drive, spec):
    detector = open_detector("tiny").detector

    def nds(change=lambda frame: frame):
        found = {sample: detector(change(drive.frame(sample, spec))) for sample in samples_of(drive.scenes)}
        return tallied(found, drive).scores().nd_score

    def without_cameras(frame):
        return replace(frame, cameras={k: replace(c, image=np.zeros_like(c.image)) for k, c in frame.cameras.items()})

    whole = nds()
    assert BUILT_IN.stat().st_size < 10e6
    assert whole > 0.6
    assert nds(without_cameras) < whole - 0.05
    assert nds(lambda frame: replace(frame, sweeps=[])) < whole - 0.05
    assert nds(lambda frame: replace(frame, scene=str(frame.time))) < whole - 0.01


def test_the_deploy_folder_holds_an_int8_engine_and_says_what_it_is(run):
    manifest = json.loads((run / "deploy/manifest.json").read_text())
    assert manifest["engine"]["plan"]["int8_share"] >= 0.95
    assert (run / "deploy/model.engine").stat().st_size > 600_000
    assert (manifest["demo"], manifest["simulated_data"], len(manifest["calibration_frames"])) == (True, True, 16)
    scores = manifest["scores"]
    assert list(scores) == ["float", "fp16", "max-min", "searched", "QAT", "ONNX Runtime"]
    assert scores["ONNX Runtime"]["snr"] > scores["max-min"]["snr"] + 3
    assert str(run.parent) not in json.dumps(manifest)


def test_onnx_runtime_is_within_one_step_of_every_simulated_layer(run):
    quantized = qtf.load(run)
    inputs = to_tensors(list(quantized.task.samples(quantized.model, 3, None))[2].inputs)
    assert inputs["state"].any()
    steps, share = worst_layer_disagreement(quantized.model, onnx.load(run / "deploy/model.onnx"), inputs)
    assert steps <= 1
    assert share < 1e-3


def test_onnx_runtime_finds_the_simulations_boxes(cli, run, drive_path, spec, tmp_path):
    for name, model in {"simulated": run, "onnx": run / "deploy"}.items():
        cli("infer", "--model", model, "--data", drive_path, "-o", tmp_path / name)
    agreement = compare(read_submission(tmp_path / "simulated"), read_submission(tmp_path / "onnx"), spec)
    assert agreement.total > 500
    assert agreement.share >= 0.97


@pytest.mark.parametrize("count", range(1, 6))
def test_no_frame_has_two_roles_and_trained_scenes_give_no_score(drive_path, count):
    data = Dataroot(drive_path)
    data.scenes = data.scenes[:count]
    roles = assign_roles(data, data.scenes, [data.scenes[0].token], seed=0)
    assert sorted(sample for scenes in roles for sample in samples_of(scenes)) == sorted(samples_of(data.scenes))
    assert data.scenes[0] in roles.calibration or count == 1
    assert (bool(roles.test), bool(roles.selection)) == (True, count > 2)


def test_without_tensorrt_the_onnx_file_stays_and_no_old_engine(cli, own_run, monkeypatch):
    (own_run / "deploy/notes.txt").write_text("mine")
    monkeypatch.setattr(builder, "find_spec", lambda name: None)
    assert "pip install tensorrt-rtx" in cli("export", "--trt", "--no-baselines", "--run", own_run, fails=True)
    left = {path.name for path in (own_run / "deploy").rglob("*")}
    assert left & {"model.onnx", "notes.txt", "model.engine", "build.log", "fp16.onnx"} == {"model.onnx", "notes.txt"}
    assert json.loads((own_run / "deploy/manifest.json").read_text())["engine"] is None


def test_a_new_calibration_outdates_the_fine_tuned_model(own_run, drive_path):
    assert qtf.load(own_run).report.training.steps == 5
    qtf.calibrate(data=drive_path, run=own_run, frames=2, search=False)
    assert qtf.load(own_run).report.training is None


def test_a_swapped_onnx_file_is_noticed(own_run, drive_path):
    with (own_run / "deploy/model.onnx").open("ab") as file:
        file.write(b"\0")
    with pytest.raises(qtf.QtfError, match="not the file that its manifest describes"):
        qtf.infer(own_run / "deploy", drive_path)


def test_a_model_without_data_is_explained(cli, tmp_path):
    assert "--model needs --data" in cli("calibrate", "--model", "tiny", "--run", tmp_path, fails=True)


def test_the_demo_ends_with_a_table_a_picture_and_an_engine(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "_DEMO_DRIVE", {"scenes": 3, "frames": 2, "seed": 1})
    monkeypatch.setitem(qtf.qat.__wrapped__.__kwdefaults__, "steps", 3)
    printed = cli("demo", "--run", tmp_path)
    for expected in (
        "float",
        "max-min",
        "searched",
        "QAT",
        "ONNX Runtime",
        "NDS",
        "simulated",
        "tensorrt-rtx",
        "agrees",
    ):
        assert expected in printed
    assert printed.splitlines()[-1] == f"Engine:  {tmp_path}/deploy/model.engine"
    assert (tmp_path / "detections.png").read_bytes().startswith(b"\x89PNG")
    assert "ran and passed" in (tmp_path / "report.html").read_text()
    assert qtf.load(tmp_path).report.demo


def test_the_real_keyframe_goes_all_the_way(cli, real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = [
        cli("calibrate", "--data", real_data / "nuscenes-keyframe"),
        cli("qat", "--bits", 8, "--steps", 3),
        cli("export", "--trt"),
    ]
    assert all("One frame is too few for a held-out score" in text and "NDS" not in text for text in printed)
    assert (tmp_path / "qtf-run/deploy/model.engine").is_file()
    assert qtf.load("qtf-run").task.calibration[1].call.kwargs["state"].any()


@pytest.mark.slow
def test_base_runs_in_int8(tmp_path):
    data = qtf.simulate(tmp_path / "data", scenes=1, frames=2, image_width=800)
    qtf.train(data, tmp_path / "base", preset="base", steps=1, batch_size=1)
    quantized = qtf.calibrate(tmp_path / "base", data, search=False)
    assert qtf.export(quantized, tmp_path / "deploy", trt=True).manifest["engine"]["plan"]["int8_share"] >= 0.95
