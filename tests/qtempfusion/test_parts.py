"""The published models' parts, in a small preset."""

import copy

import numpy as np
import onnx_ir as ir
import pytest
import torch

import qtempfusion as qtf
from oracles import perfect_outputs
from qtempfusion.deploying.graphs import layer_nodes
from qtempfusion.models.checkpoint import Checkpoint
from qtempfusion.models.detector import FusionDetector
from qtempfusion.models.presets import preset
from qtempfusion.training.clips import ClipStream
from qtempfusion.training.loss import build_targets, model_loss
from qtempfusion.workflow.task import to_arrays, to_tensors
from qtf_calibration.training import Trainer, fine_tune
from qtf_export.graphs import producer

ALL = "tiny+voxels+depth+queries"


@pytest.fixture(scope="module")
def trained(short_drive, tmp_path_factory):
    return qtf.train(short_drive, tmp_path_factory.mktemp("parts") / "model", preset=ALL, steps=20, batch_size=1)


def test_the_parts_learn_together(trained):
    assert np.mean(trained.losses[-3:]) < 0.85 * np.mean(trained.losses[:3])


def test_a_batch_gives_each_frame_what_it_would_get_alone(drive, trained):
    model = Checkpoint.load(trained.checkpoint).model
    pairs = next(ClipStream(drive, drive.scenes, model.config.spec, batch_size=2, seed=0).batches())
    singles = ClipStream(drive, drive.scenes, model.config.spec, batch_size=1, seed=0).batches()
    with torch.no_grad():
        alone = torch.cat([model(**next(singles).inputs)["next_state"] for _ in range(2)])
        torch.testing.assert_close(model(**pairs.inputs)["next_state"], alone, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["tiny+tasks", "tiny+queries"])
def test_a_loss_is_least_for_the_labels_and_takes_a_frame_without_any(drive, name):
    config, sample = preset(name), drive.scenes[0].samples[1]
    loss, pose = model_loss(drive, drive.scenes, config.spec), drive.global_from_ego(sample)
    targets = to_tensors(build_targets(drive, sample, pose, config.spec))
    outputs = {key: torch.as_tensor(value) for key, value in perfect_outputs(to_arrays(targets), config.spec).items()}
    shuffled = {key: value.flip(1) if "quer" in key else value for key, value in outputs.items()}
    shifted = {key: value + 1 if "boxes" in key else value for key, value in outputs.items()}
    assert loss(shuffled, targets) < 0.01 < 1 < loss(shifted, targets)

    batch = next(ClipStream(drive, drive.scenes, config.spec, batch_size=1, seed=0).batches())
    nothing = to_tensors(build_targets(drive, sample, pose + np.eye(4, k=3) * 1e4, config.spec))
    assert len(nothing["labels"]) == 0
    assert loss(FusionDetector(config)(**batch.inputs), nothing).isfinite()


@pytest.fixture(scope="module")
def quantized(trained, tmp_path_factory):
    """The last frame is held out, and the first has no earlier sweeps, so calibration needs a third."""
    drive_path = qtf.simulate(tmp_path_factory.mktemp("three") / "data", scenes=1, frames=3, seed=5)
    return qtf.calibrate(trained.checkpoint, drive_path, search=False, attention=True, float_budget=0)


def test_the_layer_that_reads_raw_points_stays_in_float_by_default(trained, short_drive):
    assert qtf.calibrate(trained.checkpoint, short_drive, search=False).report.float_layers == ["lidar.stem.conv"]


def test_qat_reaches_the_sparse_encoder(quantized):
    model = copy.deepcopy(quantized.model)
    fine_tune(Trainer(model, quantized.task.objective, 2, 1e-3), quantized.task.lessons(model, 0, 1, 0).from_step(0))
    sparse = [pair for pair in zip(model.layers, quantized.model.layers, strict=True) if pair[0].operation.taps]
    assert len(sparse) == 21
    assert not any(torch.equal(tuned.steps, before.steps) for tuned, before in sparse)


@pytest.mark.parametrize(("target", "gathered"), [("jetpack-6", ir.DataType.INT8), ("drive-os-6", ir.DataType.FLOAT)])
def test_the_gathers_move_int8_and_a_vehicles_build_is_only_a_check(quantized, tmp_path, target, gathered):
    capacity = {"sites_0": 70_000, "sites_1": 80_000, "sites_2": 40_000, "runs": 300, "pool_0": 40_000}
    exported = qtf.export(quantized, tmp_path, trt=True, target=target, capacity=capacity, baselines=False)
    assert (exported.engine, list(tmp_path.glob("*.engine"))) == (None, [])
    assert exported.manifest["host_check"]["plan"]["int8_share"] > 0.95
    assert exported.manifest["cost"]["padded_multiply_adds"] > exported.manifest["cost"]["useful_multiply_adds"]
    graph = ir.load(exported.onnx)
    readers = [
        n for n in graph.graph if n.op_type == "Gather" and n.inputs[1].name.startswith(("pool", "neigh", "sources"))
    ]
    assert [node.outputs[0].dtype for node in readers] == [gathered] * 25
    assert producer(layer_nodes(graph, quantized.model)["lidar.stem.conv"]).op_type == "DequantizeLinear"
    assert qtf.verify(tmp_path).failure is None


def test_an_unknown_part_or_capacity_is_explained(cli, quantized, short_drive, tmp_path):
    assert "Did you mean 'voxels'" in cli(
        "train", "--data", short_drive, "-o", tmp_path / "x", "--preset", "tiny+voxel", fails=True
    )
    with pytest.raises(qtf.QtfError, match="Did you mean 'sites_"):
        qtf.export(quantized, tmp_path, capacity={"sites": 5})
