"""Each kind of model on CUDA, held to what the CPU computes."""

import numpy as np
import pytest

import qtempfusion as qtf

pytestmark = pytest.mark.gpu

CASES = [
    "tiny+voxels+depth+queries:encoder",
    "tiny+tasks+self-attention:encoder",
    "tiny+deformable:shared",
    "tiny+sparse:full",
    "tiny+occupancy:shared",
]


@pytest.fixture(scope="module")
def sqs(short_drive, tmp_path_factory):
    return qtf.pretrain(short_drive, tmp_path_factory.mktemp("sqs") / "sqs", gaussians=400, steps=25, device="cuda")


def test_pretraining_learns(sqs):
    assert np.mean(sqs.losses[-3:]) < 0.75 * np.mean(sqs.losses[:3])


@pytest.mark.parametrize("case", CASES)
def test_each_model_learns_and_goes_to_a_verified_graph(short_drive, sqs, tmp_path, case):
    preset, mode = case.split(":")
    options = {"preset": preset, "sqs": sqs.checkpoint, "sqs_mode": mode, "steps": 20, "batch_size": 1}
    trained = qtf.train(short_drive, tmp_path / "model", device="cuda", **options)
    assert np.mean(trained.losses[-3:]) < 0.95 * np.mean(trained.losses[:3])
    calibrated = qtf.calibrate(trained.checkpoint, short_drive, search=False, run=tmp_path / "run", device="cuda")
    qtf.export(tuned := qtf.qat(calibrated, steps=2), baselines=False, min_agreement=0)  # barely trained
    assert qtf.verify(tuned.run, source=tuned).failure is None


def test_the_float_model_scores_as_on_the_cpu(drive_path):
    cpu, cuda = (qtf.evaluate(drive_path, model="tiny", device=device).scores for device in ("cpu", "cuda"))
    assert cuda.nd_score == pytest.approx(cpu.nd_score, abs=1e-4)


def test_calibration_and_qat_do_as_well_as_on_the_cpu(drive_path):
    cpu, cuda = (
        qtf.qat(qtf.calibrate(data=drive_path, frames=8, device=device), steps=5).report.scores
        for device in ("cpu", "cuda")
    )
    assert cuda["max-min"].snr == pytest.approx(cpu["max-min"].snr, abs=0.2)
    assert cuda["QAT"].snr > cpu["QAT"].snr - 1
