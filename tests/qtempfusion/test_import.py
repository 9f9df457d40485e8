import json
import os
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import qtempfusion as qtf
from qtempfusion.data.dataroot import Dataroot
from qtempfusion.data.submission import write_submission
from qtempfusion.importing.unpickling import read_state_dict
from qtempfusion.metrics.matching import CLASS_RANGES
from qtempfusion.models.checkpoint import Checkpoint
from qtempfusion.workflow.task import TorchRunner
from qtf_engines.detector import Detector
from qtf_engines.onnx_session import OnnxSession

BEVFUSION, CENTERPOINT = "bevfusion", "centerpoint-pillar"
LIMITS = {BEVFUSION: (0.01, 0.02, 0.005), CENTERPOINT: (1e-3, 1e-3, 1e-3)}
"""Metres, radians and score."""


@pytest.fixture(scope="module")
def imported(stand_in, tmp_path_factory):
    folder = tmp_path_factory.mktemp("imported")
    return cache(lambda model: qtf.import_checkpoint(stand_in(model), folder / model).checkpoint)


@pytest.fixture(scope="module")
def keyframe(real_data):
    return real_data / "nuscenes-keyframe"


def assert_same_boxes(path, real_data, model):
    """mmdetection3d drops the boxes beyond their class's range in the ego frame, and qtf returns them."""
    (found,), (expected,) = (
        json.loads(item.read_text())["results"].values() for item in (path, real_data / f"mmdet3d/{model}/boxes.json")
    )
    metres, radians, score = LIMITS[model]
    data = Dataroot(real_data / "nuscenes-keyframe")
    ego_from_global = np.linalg.inv(data.global_from_ego(data.scenes[0].samples[0]))
    box_count = len(found)
    found = [
        box
        for box in found
        if np.linalg.norm(ego_from_global[:2] @ [*box["translation"], 1]) <= CLASS_RANGES[box["detection_name"]]
    ]
    assert box_count > len(found) == len(expected)
    for box in expected:
        twin = min(
            (item for item in found if item["detection_name"] == box["detection_name"]),
            key=lambda item: np.linalg.norm(np.subtract(item["translation"], box["translation"])),
        )
        for key, limit in {"translation": metres, "size": metres, "velocity": metres, "detection_score": score}.items():
            np.testing.assert_allclose(twin[key], box[key], rtol=0, atol=limit)
        sign = np.sign(np.dot(twin["rotation"], box["rotation"]))
        assert 2 * np.linalg.norm(sign * np.array(twin["rotation"]) - box["rotation"]) < radians
        assert twin["attribute_name"] == box["attribute_name"] or abs(np.hypot(*box["velocity"]) - 0.2) < metres


@pytest.mark.parametrize("model", LIMITS)
def test_infer_gives_mmdetection3ds_boxes(cli, imported, keyframe, real_data, tmp_path, model):
    cli("infer", "--model", imported(model), "--data", keyframe, "-o", tmp_path / "boxes.json")
    assert_same_boxes(tmp_path / "boxes.json", real_data, model)


def watch(model, keyframe):
    """Every module's output on the keyframe, and the network's inputs and outputs."""
    seen, data = {}, Dataroot(keyframe)
    for name, module in model.named_modules():
        if name.count(".") < 6 and not isinstance(module, torch.nn.Conv2d | torch.nn.BatchNorm2d | torch.nn.ReLU):
            module.register_forward_hook(lambda _, __, output, name=name: seen.update({name: output}))
    model.backbone.shared.register_forward_pre_hook(lambda _, given: seen.update(neck=given[0]))
    spec = model.config.spec
    inputs, outputs = Detector(TorchRunner(model), spec).step(data.frame(data.scenes[0].samples[0], spec))
    return seen, inputs, outputs


def assert_stages(stages, folder, limit):
    expected, listed = np.load(folder / "expected.npz"), json.loads((folder / "stages.json").read_text())["stages"]
    for name, full in stages.items():
        assert list(full.shape) == listed[name]["shape"], name
        sampled = np.asarray(full)[tuple(slice(None, None, step) for step in listed[name]["step"])]
        assert np.linalg.norm(sampled - expected[name]) < limit * np.linalg.norm(expected[name]), name


def test_centerpoints_stages_match(imported, keyframe, real_data):
    seen, inputs, outputs = watch(Checkpoint.load(imported(CENTERPOINT)).model, keyframe)
    rows = inputs["canvas"][0, :, :, 0].T
    code = outputs["boxes"].reshape(6, 10, 128, 128)
    branches = {
        "reg": code[:, :2] + 0.5,
        "height": code[:, 2],
        "dim": code[:, 3:6],
        "rot": code[:, 6:8],
        "vel": code[:, 8:],
    }
    stages = {
        "pillar_inputs": inputs["pillars"][rows[rows > 0] - 1].transpose(0, 2, 1),
        "lidar_bev": seen["lidar"][0],
        **{f"bev_block{index}": seen[f"backbone.stages.{index}"][0] for index in range(3)},
        "bev_neck": seen["neck"][0],
        "head_shared": seen["backbone"][0],
        "heatmap": outputs["heatmap"][0],
        **{f"head_{name}": maps.reshape(-1, 128, 128) for name, maps in branches.items()},
    }
    assert_stages(stages, real_data / "mmdet3d" / CENTERPOINT, 1e-4)


def test_bevfusions_stages_match(imported, keyframe, real_data):
    seen, inputs, outputs = watch(Checkpoint.load(imported(BEVFUSION)).model, keyframe)
    folder, swin = real_data / "mmdet3d" / BEVFUSION, "camera.encoder.backbone"
    tokens = {
        "swin_embed": f"{swin}.patch_embed",
        "swin_block0": f"{swin}.layers_0.blocks.0",
        "swin_block1": f"{swin}.layers_0.blocks.1",
        "swin_merge0": f"{swin}.layers_1.downsample",
        **{f"swin_out{index + 1}": f"camera.encoder.norms.{index}" for index in range(3)},
    }
    sites = inputs["canvas"][0].transpose(1, 0, 2)
    exact = {
        "image": inputs["images"],
        **{name: seen[path].permute(0, 3, 1, 2) for name, path in tokens.items()},
        "image_neck": seen["camera.encoder"][8],
        "sparse_out": seen["lidar.levels.3"][sites[sites > 0] - 1],
        "lidar_bev": seen["lidar"][0].unflatten(0, (2, 128)).transpose(0, 1).flatten(0, 1).mT,
    }
    assert_stages(exact, folder, 1e-4)
    assert [len(inputs[name]) for name in ("voxels", "sources_1", "sources_2", "sources_3")] == [
        17509,
        29374,
        21571,
        11174,
    ]

    # A few points lie so near an edge that float32 and float64 put them on different sides.
    expected = np.load(folder / "expected.npz")
    assert (np.abs(inputs["depth"] - expected["lidar_depth"]) > 1e-3).sum() <= 20
    maps = {"camera_pooled": "camera.pool", "camera_bev": "camera", "fused": "fusion", "bev_neck": "neck"}
    maps |= {"bev_block0": "backbone.stages.0", "bev_block1": "backbone.stages.1", "head_shared": "backbone"}
    with_ties = {
        "depth_features": seen["camera.guide"],
        "depth_probs": seen["camera.predict"][:, :118].softmax(1),
        "context": seen["camera.predict"][:, 118:],
        **{name: seen[path][0].mT for name, path in maps.items()},
        "heatmap": outputs["heatmap"][0].swapaxes(1, 2),
    }
    wanted = (expected["query_class"] * 180 + expected["query_cell"][:, 1]) * 180 + expected["query_cell"][:, 0]
    rows = [outputs["queries"][0].tolist().index(query) for query in wanted]
    for index, name in enumerate(("query_self_attn", "query_cross_attn", "query_out")):
        with_ties[name] = seen[f"head.norms.{index}"][0, rows]
    with_ties["head_heatmap"] = outputs["query_logits"][0, rows]
    assert_stages(with_ties, folder, 1e-2)


def test_both_sparse_layouts_give_one_checkpoint(imported, stand_in, tmp_path):
    qtf.import_checkpoint(stand_in(BEVFUSION, "--sparse-layout", "mmcv", "--plain"), tmp_path / "mmcv")
    torch.testing.assert_close(load_file(tmp_path / "mmcv"), load_file(imported(BEVFUSION)), rtol=0, atol=0)


def test_lidar_only_is_the_fusion_model_with_a_fuser_that_passes_the_lidar_on(stand_in, keyframe, tmp_path):
    state = read_state_dict(stand_in(BEVFUSION))
    state["fusion_layer.0.weight"].zero_()[:, 80:, 1, 1] = torch.eye(256)
    for key, value in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1 - 1e-5}.items():
        state[f"fusion_layer.1.{key}"].fill_(value)
    lidar = {key: value for key, value in state.items() if key.startswith(("pts_", "bbox_head"))}
    found = []
    for name, tensors in {BEVFUSION: state, "bevfusion-lidar": lidar}.items():
        torch.save({"state_dict": tensors}, tmp_path / "in.pth")
        assert qtf.import_checkpoint(tmp_path / "in.pth", tmp_path / name).architecture == name
        found += qtf.infer(tmp_path / name, keyframe).values()
    np.testing.assert_allclose(np.sort(found[0].centre, axis=0), np.sort(found[1].centre, axis=0), atol=1e-3)


@pytest.mark.parametrize("model", LIMITS)
def test_an_added_state_changes_nothing_yet(stand_in, keyframe, real_data, tmp_path, monkeypatch, model):
    qtf.import_checkpoint(stand_in(model), tmp_path / "temporal", temporal=True)
    run, states = TorchRunner.__call__, []

    def with_loud_state(self, inputs):
        states.append(inputs["state"])
        return run(self, inputs | {"state": inputs["state"] + 7})

    monkeypatch.setattr(TorchRunner, "__call__", with_loud_state)
    qtf.infer(tmp_path / "temporal", keyframe, tmp_path / "boxes.json")
    assert len(states) == 1
    assert_same_boxes(tmp_path / "boxes.json", real_data, model)


def test_fine_tuning_wakes_the_state_and_scores_on_the_training_split_are_flagged(stand_in, keyframe, tmp_path):
    qtf.import_checkpoint(stand_in(CENTERPOINT), tmp_path / "temporal", temporal=True)
    assert "NOT a held-out score" in qtf.evaluate(keyframe, model=tmp_path / "temporal").notes[0]
    qtf.train(keyframe, tmp_path / "tuned", init=tmp_path / "temporal", steps=1, batch_size=1)
    before, after = (load_file(tmp_path / name) for name in ("temporal", "tuned"))
    assert after["recall.mix.weight"].any()
    assert all(torch.equal(before[key], after[key]) for key in before if "running" in key)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_never_runs(tmp_path, zipped):
    content = {"state_dict": {"module.a": torch.nn.Parameter(torch.ones(2))}, "meta": Payload(tmp_path / "ran")}
    torch.save(content | {"log": [np.ones(3), {1, 2}]}, tmp_path / "file", _use_new_zipfile_serialization=zipped)
    assert read_state_dict(tmp_path / "file")["a"].tolist() == [1, 1]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("pts_neck.deblocks.1.1.bias"), "Missing keys: pts_neck.deblocks.1.1.bias"),
        (
            lambda state: state.update({"pts_backbone.blocks.0.12.weight": torch.ones(1)}),
            "Unexpected keys: pts_backbone",
        ),
        (lambda state: state.update({"pts_neck.deblocks.1.1.bias": torch.ones(1)}), "another shape: pts_neck"),
        (lambda state: state["pts_neck.deblocks.1.1.bias"].fill_(torch.nan), "Not finite: pts_neck"),
        (lambda state: state.clear(), "is none of"),
    ],
)
def test_another_architecture_is_refused(cli, stand_in, tmp_path, change, message):
    change(state := read_state_dict(stand_in(CENTERPOINT)))
    torch.save(state, tmp_path / "in.pth")
    assert message in cli("import", tmp_path / "in.pth", "-o", tmp_path / "out", fails=True)
    assert not (tmp_path / "out").exists()


def test_keys_of_other_modules_are_listed_and_broken_files_explained(cli, stand_in, tmp_path):
    torch.save(read_state_dict(stand_in(CENTERPOINT)) | {"ema_steps": torch.ones(1)}, tmp_path / "in.pth")
    assert "ema_steps" in cli("import", tmp_path / "in.pth", "-o", tmp_path / "out")
    assert "exists" in cli("import", tmp_path / "in.pth", "-o", tmp_path / "out", fails=True)
    for content in (b"", b"<html>Not found</html>", stand_in(CENTERPOINT).read_bytes()[:-999]):
        (tmp_path / "bad.pth").write_bytes(content)
        assert "is cut short, or is not" in cli("import", tmp_path / "bad.pth", "-o", tmp_path / "new", fails=True)


@pytest.mark.slow
@pytest.mark.parametrize("model", LIMITS)
def test_the_keyframe_goes_all_the_way(imported, keyframe, real_data, tmp_path, model):
    calibrated = qtf.calibrate(imported(model), keyframe, run=tmp_path, search=False)
    exported = qtf.export(qtf.qat(calibrated, steps=1), trt=True)
    assert exported.manifest["engine"]["plan"]["int8_share"] >= 0.9
    assert qtf.verify(tmp_path).failure is None

    data, spec = Dataroot(keyframe), calibrated.task.spec
    (sample,) = data.scenes[0].samples
    boxes = Detector(OnnxSession(exported.folder / "baselines/fp32.onnx"), spec)(data.frame(sample, spec))
    write_submission(tmp_path / "boxes.json", [(sample, boxes)])
    assert_same_boxes(tmp_path / "boxes.json", real_data, model)
