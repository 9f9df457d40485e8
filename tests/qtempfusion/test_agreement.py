from dataclasses import replace

import numpy as np
import pytest

import qtempfusion as qtf
from qtempfusion.data.dataroot import Scene
from qtempfusion.metrics.agreement import BoxAgreement, VoxelAgreement
from qtempfusion.metrics.output_snr import OutputSnrEvaluator
from qtempfusion.workflow.roles import assign_roles, sample_clips
from qtf_engines.boxes import Boxes


def make_boxes(name, count, score=0.9, y=0.0):
    """In a row that reaches far past nuScenes' class ranges."""
    center = np.column_stack([20.0 * np.arange(count), np.full(count, y), np.zeros(count)])
    scores = score - 1e-3 * np.arange(count)
    names, attributes = np.full(count, name), np.full(count, "")
    return Boxes(center, np.ones((count, 3)), np.zeros(count), np.zeros((count, 2)), names, attributes, scores)


def compute_agreement(reference, prediction):
    evaluator = BoxAgreement()
    evaluator.add_frame(Boxes.join(reference), Boxes.join(prediction))
    return evaluator.compute_score()


def test_the_float_model_scores_one_with_its_unconfident_boxes():
    boxes = [make_boxes("car", 30), make_boxes("car", 30, score=0.2, y=50)]
    assert compute_agreement(boxes, boxes) == (pytest.approx(1), 30)


def test_agreement_is_the_mean_over_the_four_match_distances():
    assert compute_agreement([make_boxes("car", 30)], [make_boxes("car", 30, y=1.5)]).value == pytest.approx(0.5)


def test_rare_classes_count_only_if_no_class_is_common():
    bus = make_boxes("bus", 3)
    assert compute_agreement([make_boxes("car", 20), bus], [make_boxes("car", 20)]).value == pytest.approx(1)
    assert compute_agreement([make_boxes("car", 19), bus], [make_boxes("car", 19)]).value == pytest.approx(0.5)
    assert compute_agreement([make_boxes("car", 5, score=0.2)], [bus]) == (None, 0)


def test_voxel_agreement_counts_missing_and_added_voxels():
    evaluator = VoxelAgreement(empty_label=9)
    evaluator.add_frame(np.array([1, 2, 3, 9, 9]), np.array([1, 4, 9, 5, 9]))
    assert evaluator.compute_score() == (0.25, 3)


def test_an_outputs_snr_leaves_out_its_anchors():
    generator, evaluator = np.random.default_rng(0), OutputSnrEvaluator()
    anchors = 1000 * generator.random(50)
    for _ in range(20):
        signal = anchors + generator.standard_normal((8, 50))
        noisy = signal + 0.1 * generator.standard_normal((8, 50))
        constant = {"anchors": np.tile(anchors, (8, 1))}
        evaluator.add_batch({"boxes": signal} | constant, {"boxes": noisy} | constant, has_batch_axis=True)
    assert evaluator.compute_snrs() == {"boxes": pytest.approx(20, abs=0.3)}


def test_one_scene_holds_out_its_last_frames(drive):
    scene = Scene("token", "name", tuple(map(str, range(40))))
    roles = assign_roles(drive, [scene], [], seed=0)
    assert [role[0].samples for role in roles] == [scene.samples[:24], scene.samples[24:30], scene.samples[30:]]
    assert roles.deserialize(roles.serialize(), drive, [scene]) == roles


@pytest.mark.parametrize("clip_length", [1, 8])
def test_calibration_frames_are_spread_over_a_long_log(clip_length):
    clips = sample_clips([Scene("token", "name", tuple(range(2000)))], 32, clip_length)
    samples = sorted(sample for clip in clips for sample in clip)
    assert len(set(samples)) == 32
    assert np.diff([0, *samples, 2000]).max() < 2000 * 2 * clip_length / 32


def test_a_log_without_labels_gets_a_verdict_from_frames_that_calibration_did_not_use(cli, tmp_path):
    data, run = qtf.simulate(tmp_path / "log", scenes=2, frames=3, seed=4), tmp_path / "run"
    (data / "v1.0-sim/sample_annotation.json").write_text("[]")
    text = cli("calibrate", "--data", data, "--split", "sim-4-0001", "--sweeps", 2, "--no-search", "--run", run)
    assert "Agreement" in text
    assert "its last 1 frames were held out" in text
    quantized = qtf.load(run)
    manifest, scores = qtf.export(quantized, baselines=False).manifest, quantized.report.scores
    assert list(scores) == ["float", "fp16", "max-min", "calibrated"]
    assert scores["float"].agreement == pytest.approx(1)
    assert scores["float"].metric is None
    assert scores["fp16"].snr > scores["calibrated"].snr + 15
    assert 0.8 < manifest["quality"]["agreement"] == manifest["scores"]["ONNX Runtime"]["agreement"] < 1
    assert sorted(manifest["calibration_frames"]) == sorted(quantized.task.data.scenes[1].samples[:2])
    assert (manifest["spec"]["lidar"]["sweeps"], manifest["origin"]["data"]) == (2, "log")


def test_labels_of_training_scenes_give_no_score(micro, drive, drive_path):
    from qtempfusion.models.checkpoint import Checkpoint, Provenance

    checkpoint = replace(Checkpoint.load(micro), provenance=Provenance(scenes=[item.token for item in drive.scenes]))
    report = qtf.calibrate(checkpoint, drive_path, frames=2, search=False).report
    assert report.scores["calibrated"].snr > 10
    assert report.scores["calibrated"].metric is None
