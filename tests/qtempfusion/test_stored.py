"""What a release wrote must open in every later one.

`stored/format-N` is the output of qtf 0.N for a very small detector and the drive below, with the last frame's boxes.
The runs name their data by a relative path, so that they can be opened anywhere. To keep them small, the deploy
directories have thinned examples and no copy of the runtime.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import qtempfusion as qtf
from qtempfusion.archive import read_archive
from qtempfusion.data.dataroot import Dataroot
from qtempfusion.models.checkpoint import Checkpoint

STORED = Path(__file__).parent.parent / "stored"


@pytest.fixture(autouse=True, params=[1, 2, 3])
def version(request, short_drive, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / f"format-{request.param}", tmp_path / "stored"))
    Path("drive").symlink_to(short_drive)
    return request.param


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "run", "run/deploy"])
def test_it_gives_the_boxes_that_it_gave(name):
    (*_, boxes), expected = qtf.infer(name, "drive").values(), json.loads(Path("boxes.json").read_text())[name]
    assert np.abs(np.sort(boxes.score) - np.sort(np.array(expected)[:, 3])).max() < 2e-4
    assert np.median([np.linalg.norm(boxes.centre - box[:3], axis=1).min() for box in expected]) < 0.02


def test_the_run_is_whole_and_goes_on(version):
    assert qtf.load("run").report.training.steps == 3
    assert "Training curves" in qtf.report("run").read_text()
    if version == 1:
        with pytest.raises(qtf.QtfError, match="stored no frames"):
            qtf.verify("run")
    else:
        assert qtf.verify("run").failure is None
    detector, drive = qtf.Detector.load("run/deploy"), Dataroot("drive")
    assert len(detector(drive.frame(drive.scenes[0].samples[0], detector.spec))) == 10
    qtf.export(qtf.qat("run", steps=1), baselines=False)
    assert qtf.verify("run").failure is None


def test_the_unfinished_training_resumes():
    config = Checkpoint.load(Path("checkpoint.safetensors")).model.config
    stored = read_archive(Path("unfinished.safetensors.resume"), "training state")[0]["losses"]
    losses = qtf.train("drive", "unfinished.safetensors", preset=config, steps=30, batch_size=1).losses
    assert (losses[:28], len(losses)) == (stored, 30)
    assert losses[-1] == pytest.approx(stored[-2], rel=0.3)


@pytest.mark.parametrize("version", [2, 3], indirect=True)
def test_the_sqs_model_loads_whole():
    config = Checkpoint.load(Path("checkpoint.safetensors")).model.config
    qtf.train("drive", "model", preset=config, sqs="sqs.safetensors", sqs_mode="full", steps=1)
    weights = load_file("model")
    assert all(weights[f"interaction.frozen.{key}"].equal(item) for key, item in load_file("sqs.safetensors").items())


@pytest.mark.parametrize("version", [3], indirect=True)
def test_a_centerpoint_head_still_gives_every_box_that_it_gave():
    *_, boxes = qtf.infer("tasks.safetensors", "drive").values()
    expected = np.array(json.loads(Path("boxes.json").read_text())["tasks.safetensors"])
    actual = np.column_stack([boxes.centre, boxes.score])
    assert len(expected) > 5
    assert np.abs(expected[:, None] - actual).max(axis=2).min(axis=1).max() < 1e-2


@pytest.mark.parametrize("version", [3], indirect=True)
def test_the_run_of_a_users_module_gives_its_outputs_and_goes_on():
    samples = torch.from_numpy(np.load("samples.npz")["input"][:4])
    expected = json.loads(Path("module-outputs.json").read_text())
    np.testing.assert_allclose(qtf.load("module-run")(samples), expected, atol=1e-5)
    qtf.export(qtf.qat("module-run", steps=1), baselines=False)
    assert qtf.verify("module-run").failure is None
