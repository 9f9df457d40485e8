"""Engines on a real GPU, held to ONNX Runtime and to the float model."""

import numpy as np
import pytest
import torch
from torch import nn

import qtempfusion as qtf
from qtf_engines.backends import open_session
from qtf_engines.deployment import Deployment

pytestmark = pytest.mark.gpu


def assert_tensorrt_verifies(directory):
    verdict = qtf.verify(directory)
    assert verdict.failure is None, str(verdict)
    assert [stage.status for stage in verdict.stages if stage.name == "TensorRT"] == ["ok"], str(verdict)


@pytest.mark.parametrize("target", ["desktop", "jetpack-5"])
def test_a_users_module_runs_as_an_engine(tmp_path, target):
    layers = nn.Conv2d(8, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.ReLU(), nn.Conv2d(32, 8, 3, padding=1)
    model, images = nn.Sequential(*layers).eval(), torch.randn(9, 8, 32, 32)
    qtf.export(qtf.calibrate(model, images[:8], search=False), tmp_path, target=target, baselines=False)
    assert_tensorrt_verifies(tmp_path)
    actual = qtf.load_runner(tmp_path, "tensorrt")({"input": images[8:].numpy()})["output"]
    expected = model(images[8:]).detach().numpy()
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


def test_the_built_in_detectors_engines_find_the_float_models_boxes(deployed):
    assert_tensorrt_verifies(deployed)
    quantized, deployment = qtf.load(deployed.parent), Deployment(deployed)
    sessions = {graph: open_session(deployment, "tensorrt", graph) for graph in ("int8", "fp16")}
    scores = quantized.task.evaluate(quantized.model, sessions, "test")
    assert scores["fp16"].agreement > 0.99
    assert scores["int8"].agreement > 0.95
