"""The configuration that a checkpoint records in `meta`, and the files that `amax` opens."""

import os
import re
from enum import Enum
from pathlib import Path

import pytest
import torch
from torch import nn

import qtempfusion as qtf
from qtempfusion.importing.architectures import BEVFUSION, CENTERPOINT_PILLAR
from qtempfusion.importing.metadata import list_differences
from qtf_calibration.amax import amax_state

TASKS = [
    ["car"],
    ["truck", "construction_vehicle"],
    ["bus", "trailer"],
    ["barrier"],
    ["motorcycle", "bicycle"],
    ["pedestrian", "traffic_cone"],
]
CLASSES = [name for task in TASKS for name in task]
PILLAR_CONFIG = f"""
point_cloud_range = [-51.2, -51.2, -5.0, 51.2, 51.2, 3.0]
voxel_size = [0.2, 0.2, 8]
metainfo = dict(classes={sorted(CLASSES)})
model = dict(
    pts_voxel_layer=dict(max_num_points=20, voxel_size=voxel_size, point_cloud_range=point_cloud_range),
    pts_voxel_encoder=dict(voxel_size=(0.2, 0.2, 8), legacy=False),
    pts_bbox_head=dict(
        tasks={[{"num_class": len(task), "class_names": task} for task in TASKS]},
        bbox_coder=dict(pc_range=point_cloud_range[:2], voxel_size=voxel_size[:2], out_size_factor=4)),
    test_cfg=dict(pts=dict(post_center_limit_range=[-61.2, -61.2, -10.0, 61.2, 61.2, 10.0], limit=float('inf'))))
data = dict(
    train=dict(
        type='CBGSDataset',
        classes={sorted(CLASSES)},
        pipeline=[dict(type='PointsRangeFilter', point_cloud_range=[-50, -50, -5, 50, 50, 3])],
        dataset=dict(classes={CLASSES})),
    val=dict(classes={sorted(CLASSES)}))
"""


def list_pillar_differences(metadata):
    return list_differences(metadata, CENTERPOINT_PILLAR.spec, Path("a.pth"))


@pytest.mark.parametrize(
    "metadata",
    [
        None,
        {"config": "", "CLASSES": None},
        {"config": PILLAR_CONFIG, "CLASSES": tuple(CLASSES)},
        {"cfg": PILLAR_CONFIG + "voxel_size = [1, 1, 1]", "dataset_meta": {"classes": CLASSES}},
    ],
)
def test_the_published_settings_are_accepted_beside_unused_inherited_ones(metadata):
    assert list_pillar_differences(metadata) == []


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("-5.0, 51.2", "-3.0, 51.2", r"pts_voxel_layer.point_cloud_range is \[-51.2, -51.2, -3.0.*, not .*-5.0"),
        ("(0.2, 0.2, 8)", "(0.32, 0.32, 8)", r"encoder.voxel_size is \[0.32, 0.32, 8\], not \[0.2, 0.2, 8.0\]"),
        ("point_cloud_range[:2]", "[0, -51.2]", r"pc_range is \[0, -51.2\], not \[-51.2"),
        ("voxel_size[:2]", "compute_size()", r"voxel_size is compute_size\(\), not"),
        ("['bus', 'trailer']", "['trailer', 'bus']", r"tasks is .*'trailer', 'bus'.*, not .*'bus', 'trailer'"),
        ("dataset=dict(classes=['car'", "dataset=dict(classes=['van'", r"train.dataset.classes is \['van'.* \['car'"),
        ("max_num_points=20", "max_num_points=32", "max_num_points is 32, not 20"),
        ("out_size_factor=4", "out_size_factor=2", "out_size_factor is 2, not 4"),
        ("legacy=False", "legacy=True", "legacy is True, not False"),
    ],
)
@pytest.mark.parametrize("key", ["cfg", "config"])
def test_a_changed_setting_is_named_with_both_values(key, old, new, expected):
    (difference,) = list_pillar_differences({key: PILLAR_CONFIG.replace(old, new)})
    assert re.match(f"meta.{key}.*{expected}", difference)


@pytest.mark.parametrize(
    ("metadata", "key"),
    [
        ({"CLASSES": sorted(CLASSES)}, "meta.CLASSES"),
        ({"dataset_meta": {"classes": CLASSES[:2]}}, "meta.dataset_meta.classes"),
        ({"cfg": "voxel_size = [0.1, 0.1, 8]"}, "meta.cfg.voxel_size"),
        ({"cfg": {"model": {"voxel_size": (0.1, 0.1, 8)}}}, "meta.cfg.model.voxel_size"),
    ],
)
def test_import_refuses_other_metadata_and_writes_nothing(tmp_path, metadata, key):
    state = dict.fromkeys(["pts_bbox_head.weight", "pts_voxel_encoder.pfn_layers.weight"], torch.ones(1))
    torch.save({"meta": metadata, "state_dict": state}, tmp_path / "a.pth")
    with pytest.raises(qtf.QtfError, match=f"another configuration: {key} is "):
        qtf.import_checkpoint(tmp_path / "a.pth", tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_bevfusion_has_its_own_geometry():
    config = "model = dict(voxel_size=[0.075, 0.075, 0.2], pc_range=[-54.0, -54.0], out_size_factor=8)"
    assert list_differences({"cfg": config}, BEVFUSION.spec, Path("a.pth")) == []
    assert len(list_pillar_differences({"cfg": config})) == 3


def test_the_configuration_is_parsed_and_never_executed(tmp_path):
    assert list_pillar_differences({"cfg": f"import os\nx = os.mkdir({str(tmp_path / 'executed')!r})"}) == []
    assert not (tmp_path / "executed").exists()
    with pytest.raises(qtf.QtfError, match=r"meta\.cfg is not a valid configuration"):
        list_pillar_differences({"cfg": "model = dict("})


class Algorithm(Enum):
    MAX = "max"


class DirectoryCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def calibrate_linear(amax):
    return qtf.calibrate(nn.Sequential(nn.Linear(4, 4)), [torch.randn(8, 4)], amax=amax, search=False, float_budget=0)


def test_amax_opens_the_layout_that_modelopt_saves_without_running_its_code(tmp_path):
    quantizer = {"_num_bits": 8, "shape": torch.Size([]), "dtype": torch.float32, "axes": {0}}
    mode = {"config": {"algorithm": Algorithm.MAX}, "metadata": {"quantizer_state": {"0.input_quantizer": quantizer}}}
    modelopt_state = {"modelopt_state_dict": [("quantize", mode)], "hook": DirectoryCreator(tmp_path / "executed")}
    state = {"0.input_quantizer._amax": torch.tensor(7.0)}
    torch.save({"modelopt_state": modelopt_state, "model_state_dict": state}, tmp_path / "a.pth")
    assert amax_state(calibrate_linear(tmp_path / "a.pth").model)["0._input_quantizer._amax"] == pytest.approx(7)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    "key",
    ["0.input_quantizer._pre_quant_scale", "0.weight_quantizer._pre_quant_scale", "0.input_quantizer._bias_value"],
)
def test_amax_of_a_scaled_or_shifted_tensor_is_refused(key):
    with pytest.raises(qtf.QtfError, match=f"has {key}, so its ranges"):
        calibrate_linear({"0.input_quantizer._amax": torch.tensor(1.0), key: torch.ones(4)})


def test_an_amax_that_is_not_a_tensor_is_refused():
    with pytest.raises(qtf.QtfError, match="_amax is not a tensor"):
        calibrate_linear({"0.input_quantizer._amax": None})
