import json

import numpy as np
import pytest
import torch
from torch import nn

import qtempfusion as qtf
from qtf_engines.deviation import compute_output_deviations
from qtf_engines.examples import Example


class AnchoredHead(nn.Module):
    """Large anchors hide any noise from an SNR that counts them as signal."""

    def __init__(self):
        super().__init__()
        self.regression = nn.Linear(16, 4)

    def forward(self, features):
        return self.regression(features) + 100


@pytest.fixture
def collapsed():
    quantized = qtf.calibrate(AnchoredHead(), [torch.randn(8, 16) for _ in range(6)], search=False, outliers=False)
    quantized.model.quantizers[0].log_scale += 4.5
    return quantized


def test_export_refuses_a_collapsed_model_unless_the_limit_is_lowered(collapsed, tmp_path):
    with pytest.raises(qtf.QtfError, match=r"has collapsed.*output 'output'.*--min-snr \(10 dB\)"):
        qtf.export(collapsed, tmp_path / "deploy", baselines=False)
    assert not (tmp_path / "deploy").exists()
    qtf.export(collapsed, tmp_path / "deploy", baselines=False, min_snr=0)
    assert qtf.verify(tmp_path / "deploy").failure is None
    assert qtf.verify(tmp_path / "deploy", min_snr=10).failure.name == "accuracy"


def test_verify_applies_a_stricter_agreement(cli, deployed):
    agreement = json.loads((deployed / "manifest.json").read_text())["quality"]["agreement"]
    assert 0.9 < agreement < 1
    assert "--min-agreement" in qtf.verify(deployed, min_agreement=agreement + 1e-3).failure.detail


def test_export_refuses_a_capacity_that_calibration_frames_overflow(deployed, tmp_path):
    with pytest.raises(qtf.QtfError, match=r"overflows a table.*It needs pillars=\d{4}"):
        qtf.export(deployed.parent, tmp_path / "deploy", capacity={"pillars": 500})


def test_unordered_outputs_match_only_if_their_rows_moved_together():
    generator = np.random.default_rng(0)
    expected = {
        "scores": generator.random((2, 50)),
        "boxes": generator.random((2, 7, 50)),
        "labels": generator.integers(0, 10, (2, 50)),
    }
    order, row_counts = generator.permutation(50), dict.fromkeys(expected, 50)
    moved = {name: array[..., order] for name, array in expected.items()}
    assert set(compute_output_deviations(moved, expected, row_counts).values()) == {0}
    for name in expected:
        assert max(compute_output_deviations(expected | {name: moved[name]}, expected, row_counts).values()) > 0.3


class TopProposals(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 8)

    def forward(self, features):
        rows = self.head(features)
        scores, indices = rows[..., 0].topk(40)
        return {"scores": scores, "boxes": rows[..., 1:].gather(1, indices[..., None].expand(-1, -1, 7))}


def test_reordered_proposals_are_no_noise_and_shuffled_ones_fail_verify(tmp_path):
    quantized = qtf.calibrate(TopProposals(), [torch.randn(1, 48, 16) for _ in range(8)], search=False)
    manifest = qtf.export(quantized, tmp_path, baselines=False).manifest
    assert manifest["examples"]["row_counts"] == {"scores": 40, "boxes": 40}
    assert qtf.verify(tmp_path).failure is None
    example = Example(tmp_path, 0)
    example.write_tensors({"boxes": example.tensors(manifest["outputs"])["boxes"][:, ::-1]})
    assert qtf.verify(tmp_path).failure.name == "ONNX Runtime (CPU)"
