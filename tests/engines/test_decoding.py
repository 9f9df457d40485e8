from dataclasses import replace

import numpy as np
import pytest

from oracles import perfect_outputs
from qtempfusion.models.presets import preset
from qtempfusion.training.loss import build_targets
from qtf_engines.decoding import decode
from qtf_engines.frame import Frame


@pytest.fixture(params=["tiny", "tiny+tasks", "tiny+queries"])
def case(request, drive):
    """On a mirrored grid, with no suppression between the tasks' boxes."""
    spec, sample = preset(request.param).spec, drive.scenes[0].samples[1]
    spec = replace(spec, head=replace(spec.head, separations=(0,) * 6)) if spec.head.kind == "tasks" else spec
    frame = Frame("", 0, drive.global_from_ego(sample) * [1, -1, 1, 1], {}, [])
    outputs = perfect_outputs(build_targets(drive, sample, frame.global_from_ego, spec), spec)
    return outputs, spec, frame, drive.annotations(sample).detectable


def test_targets_decode_to_their_boxes(case):
    outputs, spec, frame, labels = case
    local = labels.transformed(np.linalg.inv(frame.global_from_ego))
    labels, found = labels[(np.abs(local.centre[:, :2]) < spec.grid.extent).all(axis=1)], decode(outputs, spec, frame)
    assert len(found) == len(labels) > 20
    found = found[np.linalg.norm(labels.centre[:, None] - found.centre, axis=2).argmin(axis=1)]
    for field in ("centre", "size"):
        np.testing.assert_allclose(getattr(found, field), getattr(labels, field), atol=1e-3)
    known = np.isfinite(labels.velocity)
    np.testing.assert_allclose(found.velocity[known], labels.velocity[known], atol=1e-2)
    np.testing.assert_allclose(np.exp(1j * found.yaw), np.exp(1j * labels.yaw), atol=1e-3)
    assert found.name.tolist() == labels.name.tolist()
    assert spec.head.kind != "centres" or found.attribute.tolist() == labels.attribute.tolist()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_no_box_holds_nan(case, value):
    outputs, spec, frame, _ = case
    whole = len(decode(outputs, spec, frame))
    (outputs["boxes"][:, :, :64] if "boxes" in outputs else outputs["query_boxes"][:, ::2]).fill(value)
    found = decode(outputs, spec, frame)
    assert 0 < len(found) < whole
    assert np.isfinite(np.column_stack([found.centre, found.size, found.yaw, found.velocity, found.score])).all()
