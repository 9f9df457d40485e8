import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nuscenes import NuScenes
from nuscenes.eval.common.config import config_factory
from nuscenes.eval.detection.evaluate import DetectionEval

import qtempfusion as qtf
from oracles import tallied
from qtempfusion.data.dataroot import samples_of
from qtempfusion.data.submission import write_submission
from qtempfusion.data.taxonomy import ATTRIBUTES, CLASS_NAMES
from qtf_engines.boxes import Boxes

KEYS = "mean_ap", "nd_score", "tp_errors", "tp_scores", "mean_dist_aps", "label_aps", "label_tp_errors"


def flat(value, path=""):
    if not isinstance(value, dict):
        return {path: np.nan if value is None else value}
    return {name: leaf for key, item in value.items() for name, leaf in flat(item, f"{path}/{key}").items()}


def assert_same(ours, devkits):
    assert flat({key: ours[key] for key in KEYS}) == pytest.approx(
        flat({key: devkits[key] for key in KEYS}), abs=1e-6, rel=0, nan_ok=True
    )


def guesses(data, samples, seed, spread=0.5):
    """Each label twice, disturbed, with tied scores and some wrong classes and attributes."""
    rng, predictions = np.random.default_rng(seed), {}
    for sample in samples:
        boxes = Boxes.join([data.annotations(sample).detectable] * 2)
        count = len(boxes)
        predictions[sample] = Boxes(
            boxes.centre + rng.normal(0, spread, (count, 3)),
            boxes.size * rng.uniform(0.7, 1.3, (count, 3)),
            boxes.yaw + rng.normal(0, 1.5, count),
            np.nan_to_num(boxes.velocity) + rng.normal(0, 0.3, (count, 2)),
            np.where(rng.random(count) < 0.1, rng.choice(CLASS_NAMES, count), boxes.name),
            np.where(rng.random(count) < 0.2, rng.choice(ATTRIBUTES, count), boxes.attribute),
            rng.random(count).round(1),
        )[rng.random(count) < 0.7]
    return predictions


@pytest.mark.parametrize("case", ["good", "noisy", "sparse"])
def test_eval_equals_the_devkit_on_real_labels(cli, real_data, case):
    results, data = real_data / f"eval-cases/{case}.json.gz", real_data / "nuscenes-minival"
    printed = cli("eval", "--results", results, "--data", data, "--split", "mini_val", "--json")
    assert_same(json.loads(printed), json.loads((real_data / f"eval-cases/{case}.expected.json").read_text()))


@pytest.fixture(scope="module")
def devkit(drive):
    return NuScenes("v1.0-sim", str(drive.root))


@settings(max_examples=12)
@given(seed=st.integers(0, 999), spread=st.sampled_from([0.05, 0.5, 2.0]))
def test_eval_equals_the_devkit_on_all_ten_classes(drive, devkit, tmp_path_factory, seed, spread):
    path = tmp_path_factory.mktemp("scored") / "results.json"
    write_submission(path, guesses(drive, samples_of(drive.split("sim_train")), seed, spread).items())
    expected = DetectionEval(devkit, config_factory("detection_cvpr_2019"), str(path), "sim_train", str(path.parent))
    ours = qtf.evaluate(drive.root, results=path, split="sim_train")
    assert min(ours.scores.mean_dist_aps.values()) > 0 or spread > 1
    assert_same(ours.summary(), expected.evaluate()[0].serialize())


def test_official_runs_the_devkit_on_a_file_or_a_model(cli, real_data, drive):
    arguments = "--results", real_data / "eval-cases/noisy.json.gz", "--data", real_data / "nuscenes-minival"
    printed = json.loads(cli("eval", *arguments, "--official", "--json"))
    assert_same(printed, json.loads((real_data / "eval-cases/noisy.expected.json").read_text()))
    assert "nuscenes-devkit's" in printed["notes"][0]
    assert "takes a split's name" in cli("eval", *arguments, "--official", "--split", "scene-0103", fails=True)
    assert_same(*(qtf.evaluate(drive.root, model="tiny", split="val", official=own).summary() for own in (0, 1)))


def test_each_distance_is_scored_apart(drive):
    near = {}
    for sample in samples_of(drive.scenes):
        labels = drive.annotations(sample).detectable
        near[sample] = labels[np.hypot(*(labels.centre - drive.global_from_ego(sample)[:3, 3])[:, :2].T) < 30]
    rings = tallied(near, drive).by_distance()
    assert [ring["mean_ap"] for ring in rings.values()] == pytest.approx([1, 1, 0])
    assert "barrier" in rings["15-30 m"]["mean_dist_aps"].keys() - rings["30-50 m"]["mean_dist_aps"].keys()


def test_a_file_with_no_samples_scores_zero(drive, tmp_path):
    write_submission(tmp_path / "none.json.gz", [])
    assert qtf.evaluate(drive.root, results=tmp_path / "none.json.gz").scores.nd_score == 0


def test_a_subset_is_labelled_and_no_boxes_score_zero(drive, tmp_path):
    path, samples = tmp_path / "results.json", drive.scenes[0].samples
    write_submission(path, ((sample, boxes[[]]) for sample, boxes in guesses(drive, samples, 0).items()))
    result = qtf.evaluate(drive.root, results=path)
    assert (result.scores.nd_score, result.samples) == (0, 4)
    assert "This is a subset: 4 of the dataroot's 20 samples." in result.notes
    assert "12 samples are not in results.json" in qtf.evaluate(drive.root, results=path, split="train").notes[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"translation": [float("nan"), 0, 0]}, "got `null`.*translation"),
        ({"size": [1, 2]}, "length 3.*size"),
        ({"size": [1, 0, 2]}, "must be positive"),
        ({"detection_name": "Car"}, "Did you mean 'car'"),
        ({"rotation": [0, 0, 0, 0]}, "quaternion"),
    ],
)
def test_a_bad_box_is_explained(drive, tmp_path, change, message):
    path, sample = tmp_path / "results.json", drive.scenes[0].samples[0]
    write_submission(path, guesses(drive, [sample], 0).items())
    content = json.loads(path.read_text())
    content["results"][sample][3] |= change
    path.write_text(json.dumps(content))
    with pytest.raises(qtf.QtfError, match=f"{sample}.*{message}"):
        qtf.evaluate(drive.root, results=path)


def test_the_interval_is_paired_in_any_order_and_holds_the_difference(cli, drive, tmp_path):
    good = guesses(drive, samples_of(drive.scenes), 0, spread=0.2)
    good = {sample: replace(boxes, score=boxes.score + boxes.yaw / 1000) for sample, boxes in good.items()}
    write_submission(tmp_path / "good.json", good.items())
    write_submission(tmp_path / "same.json", reversed(good.items()))
    write_submission(tmp_path / "bad.json", ((key, replace(own, size=own.size * 1.3)) for key, own in good.items()))

    def against(name, *options):
        arguments = "--results", tmp_path / "good.json", "--against", tmp_path / name, "--data", drive.root, *options
        return json.loads(cli("eval", *arguments, "--json"))["against"]

    assert against("same.json")["interval"] == pytest.approx([0, 0], abs=1e-12)
    worse = against("bad.json")
    assert 0 < worse["interval"][0] < worse["difference"] < worse["interval"][1]
    assert against("bad.json", "--split", "val")["interval"] is None
