"""A run stands alone, and its report describes the model that it holds."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import qtempfusion as qtf
from qtempfusion.workflow.sources import fingerprint


@pytest.fixture
def calibrated(project):
    return qtf.calibrate("net.py:build", "val.npz", search=False, bits=5, run="run")


def test_a_run_follows_its_project_and_exports_without_its_data(calibrated, project, monkeypatch):
    expected = qtf.export(calibrated, "before", baselines=False).onnx.read_bytes()
    monkeypatch.chdir(project.rename(project.with_name("moved")))
    assert qtf.export("run", baselines=False).onnx.read_bytes() == expected
    Path("val.npz").unlink()
    exported = qtf.export("run", baselines=False)
    assert exported.onnx.read_bytes() == expected
    assert "not available" in " ".join(exported.manifest["notes"])
    assert qtf.verify("run").failure is None
    with pytest.raises(qtf.QtfError, match="qat needs the run's data"):
        qtf.qat("run", steps=1)


def test_a_detectors_run_exports_without_its_dataset(drive_path, micro, tmp_path):
    data = shutil.copytree(drive_path, tmp_path / "data")
    quantized = qtf.calibrate(micro, data, frames=4, search=False, run=tmp_path / "run")
    expected = qtf.export(quantized, tmp_path / "before", baselines=False).manifest
    shutil.rmtree(data)
    run = (tmp_path / "run").rename(tmp_path / "moved")
    manifest = qtf.export(run, baselines=False).manifest
    assert all(manifest[key] == expected[key] for key in ("state_hash", "inputs", "seen_scenes", "calibration_frames"))
    assert (manifest["quality"]["stage"], manifest["quality"]["held_out"]) == ("calibrated", True)
    assert qtf.verify(run).failure is None
    assert "Layer sensitivity" in qtf.report(run).read_text()
    assert len(qtf.infer(run, drive_path, split="sim-4-0000")) == 4
    assert qtf.qat(run, drive_path, steps=1).task.roles == quantized.task.roles


def test_other_training_data_keeps_the_exported_shape(calibrated):
    Path("more.py").write_text("import torch\ndef batches(): return [torch.randn(8, 8) for _ in range(4)]")
    qtf.qat("run", "more.py:batches", steps=2)
    assert qtf.export("run", baselines=False).manifest["inputs"][0]["shape"] == [1, 8]


def test_an_identical_recalibration_outdates_qat(calibrated):
    qtf.qat("run", steps=2)
    assert qtf.load("run").report.training is not None
    qtf.calibrate("net.py:build", "val.npz", search=False, bits=5, run="run")
    assert qtf.load("run").report.training is None


@pytest.mark.parametrize("from_directory", [False, True])
def test_a_rejected_second_qat_returns_and_reports_the_first(project, from_directory):
    np.savez("train.npz", input=np.random.default_rng(1).normal(size=(64, 8)))
    options = {"val_data": "val.npz", "search": False, "outliers": False, "bits": 4, "run": "run"}
    first = qtf.qat(qtf.calibrate("net.py:build", "train.npz", **options), steps=60, lr=3e-3)
    assert first.report.training.kept
    second = qtf.qat("run" if from_directory else first, steps=5, lr=3.0)
    for result in (second, qtf.load("run")):
        assert fingerprint(result.model.state()) == fingerprint(first.model.state())
        assert (result.report.training.kept, result.report.fine_tuned) == (False, True)
        assert result.report.scores[result.report.final_stage] == first.report.scores["QAT"]
        assert "the earlier QAT result scored better" in result.report.describe_training()
    assert torch.equal(second(torch.ones(1, 8)), first(torch.ones(1, 8)))


def test_changed_code_is_noticed_and_a_changed_comment_is_not(calibrated):
    source = Path("net.py").read_text("utf-8-sig")
    Path("net.py").write_text(f"# A comment.\n{source}")
    assert fingerprint(qtf.load("run").model.state()) == fingerprint(calibrated.model.state())
    assert "nn.GELU()" in source
    Path("net.py").write_text(source.replace("nn.GELU()", "nn.SiLU()"))
    with pytest.raises(qtf.QtfError, match=r"The code of .*net\.py:build has changed"):
        qtf.export("run")


def test_later_steps_score_on_the_samples_that_calibration_held_out(project):
    """The loader gives another order in each call, so a new draw would hold calibration samples."""
    Path("log.py").write_text(
        "import numpy\ndef load():\n"
        "    return list(numpy.random.default_rng().permutation(numpy.load('val.npz')['input'])[:, None])"
    )
    calibrated = qtf.calibrate("net.py:build", "log.py:load", frames=24, search=False, run="run")
    expected = [batch.call.args[0] for batch in calibrated.task.held_out]
    qtf.qat("run", "val.npz", steps=2)
    torch.testing.assert_close([batch.call.args[0] for batch in qtf.load("run").task.held_out], expected)
    assert len(expected) == 8
