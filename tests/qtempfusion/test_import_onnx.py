"""NVIDIA's CenterPoint-voxel, against outputs that were computed without qtf."""

import gzip
import json

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from safetensors.torch import load_file

import qtempfusion as qtf
from qtempfusion.data.dataroot import Dataroot
from qtempfusion.data.submission import write_submission
from qtempfusion.metrics.matching import CLASS_RANGES
from qtempfusion.workflow.opening import open_detector

SCENE = "scene-0103"
MIN_SCORE = 0.3


@pytest.fixture(scope="module")
def model_directory(real_data):
    return real_data / "trained/centerpoint-voxel"


@pytest.fixture(scope="module")
def onnx_paths(model_directory):
    return [model_directory / "centerpoint.scn.onnx", model_directory / "rpn_centerhead_sim.onnx"]


@pytest.fixture(scope="module")
def checkpoint(onnx_paths, tmp_path_factory):
    return qtf.import_checkpoint(onnx_paths, tmp_path_factory.mktemp("voxel") / "model.safetensors").checkpoint


@pytest.fixture(scope="module")
def reference(model_directory):
    return json.loads(gzip.decompress((model_directory / "reference-results.json.gz").read_bytes()))["results"]


def match_boxes(results, other_results):
    """Pair each box of at least MIN_SCORE with a box of its class within 2 cm, or with None."""
    pairs = []
    for sample in results.keys() & other_results.keys():
        for box in results[sample]:
            if box["detection_score"] >= MIN_SCORE:
                matches = (
                    other
                    for other in other_results[sample]
                    if other["detection_name"] == box["detection_name"]
                    and np.linalg.norm(np.subtract(other["translation"], box["translation"])) < 0.02
                )
                pairs.append((box, next(matches, None)))
    return pairs


def test_two_frames_give_the_reference_boxes_at_every_distance(checkpoint, reference, real_data, tmp_path):
    data = Dataroot(real_data / "nuscenes-two-scenes")
    detector = open_detector(checkpoint, "cpu", sweeps=1).detector
    samples = data.split(SCENE)[0].samples[5::20]
    write_submission(tmp_path / "a.json", [(token, detector(data.frame(token, detector.spec))) for token in samples])
    results = json.loads((tmp_path / "a.json").read_text())["results"]

    pairs = match_boxes(results, reference) + match_boxes(reference, results)
    assert len(pairs) > 100
    for box, other in pairs:
        assert other is not None, box
        for key in ("translation", "size", "velocity", "detection_score"):
            np.testing.assert_allclose(box[key], other[key], rtol=0, atol=1e-3)
        assert abs(np.dot(box["rotation"], other["rotation"])) > np.cos(0.005 / 2)
        assert box["attribute_name"] == other["attribute_name"] or box["detection_name"] in ("barrier", "traffic_cone")
    assert any(
        np.linalg.norm(box["translation"][:2] - data.global_from_ego(box["sample_token"])[:2, 3])
        > CLASS_RANGES[box["detection_name"]]
        for box, _ in pairs
    )


@pytest.mark.slow
def test_the_whole_scene_gives_the_reference_boxes_and_scores(
    cli, checkpoint, reference, model_directory, real_data, tmp_path
):
    dataroot = real_data / "nuscenes-two-scenes"
    cli("infer", "--model", checkpoint, "--data", dataroot, "--split", SCENE, "--sweeps", 1, "-o", tmp_path / "a.json")
    results = json.loads((tmp_path / "a.json").read_text())["results"]
    assert results.keys() == reference.keys()
    for pairs in (match_boxes(results, reference), match_boxes(reference, results)):
        assert np.mean([other is not None for _, other in pairs]) >= 0.99
    actual = qtf.evaluate(dataroot, results=tmp_path / "a.json").summary()
    expected = json.loads((model_directory / "reference-metrics.json").read_text())
    for key in ("mean_ap", "nd_score"):
        assert actual[key] == pytest.approx(expected[key], abs=0.002)


def test_the_file_order_does_not_matter(cli, onnx_paths, checkpoint, tmp_path):
    assert "centerpoint-voxel" in cli("import", *onnx_paths[::-1], "-o", tmp_path / "model")
    torch.testing.assert_close(load_file(tmp_path / "model"), load_file(checkpoint), rtol=0, atol=0)


def set_attribute(operator, name, value):
    def edit(graph):
        node = next(node for node in graph.node if node.op_type == operator)
        next(item for item in node.attribute if item.name == name).CopyFrom(helper.make_attribute(name, value))

    return edit


def insert_input_node(graph):
    graph.node.insert(0, helper.make_node("Neg", [graph.input[0].name], ["negated"], "extra"))
    graph.node[1].input[0] = "negated"


def append_unused_node(graph):
    graph.node.append(helper.make_node("Neg", [graph.input[0].name], ["unused"], "extra"))


@pytest.mark.parametrize(
    ("file_index", "edit", "message"),
    [
        (0, set_attribute("SparseConvolution", "stride", [2, 2, 2]), r"stride of the node conv0 is .2, 2, 2., not"),
        (0, set_attribute("SparseConvolution", "activation", "None"), "activation of the node conv0 is None, not ReLU"),
        (1, set_attribute("Conv", "dilations", [2, 2]), r"dilations of the node \S+ is .2, 2., not"),
        (0, insert_input_node, "more layers before the first expected one"),
        (1, append_unused_node, "the further node extra"),
    ],
)
def test_a_changed_graph_is_refused(onnx_paths, tmp_path, file_index, edit, message):
    model = onnx.load(onnx_paths[file_index])
    edit(model.graph)
    onnx.save(model, tmp_path / "changed.onnx")
    with pytest.raises(qtf.QtfError, match=rf"changed\.onnx differs from NVIDIA's centerpoint-voxel: .*{message}"):
        qtf.import_checkpoint([tmp_path / "changed.onnx", onnx_paths[1 - file_index]], tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["SparseConvolution"], "from two ONNX files.* 1 have such nodes and 0 do not"),
        (["Conv", "Conv"], "from two ONNX files.* 0 have such nodes and 2 do not"),
        (["SparseConvolution", "truncated"], r"truncated\.onnx is truncated, or is not an ONNX file"),
        (["SparseConvolution", "missing"], r"no ONNX file at .*missing\.onnx"),
        (["Conv", "SparseConvolution"], "expected Reshape, and found SparseConvolution node only"),
    ],
)
def test_other_files_are_refused(tmp_path, names, message):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    for operator in ("SparseConvolution", "Conv"):
        graph = helper.make_graph([helper.make_node(operator, ["x"], ["y"], "only")], "graph", [x], [y])
        onnx.save(helper.make_model(graph), tmp_path / f"{operator}.onnx")
    (tmp_path / "truncated.onnx").write_bytes((tmp_path / "Conv.onnx").read_bytes()[:30])
    with pytest.raises(qtf.QtfError, match=message):
        qtf.import_checkpoint([tmp_path / f"{name}.onnx" for name in names], tmp_path / "model")
    assert not (tmp_path / "model").exists()
