"""SQS's tasks and query interaction, and the attention fusions."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from scipy.spatial.transform import Rotation

import qtempfusion as qtf
from qtempfusion.data.dataroot import Dataroot
from qtempfusion.data.occupancy import read_occupancy
from qtempfusion.data.poses import euler_transform
from qtempfusion.data.taxonomy import LIDAR, OCCUPANCY
from qtempfusion.metrics.occupancy import VoxelTally
from qtempfusion.models.checkpoint import Checkpoint
from qtempfusion.models.presets import preset
from qtempfusion.training.loss import build_targets, model_loss
from qtempfusion.training.occupancy import lovasz, occupancy_targets, probabilities
from qtempfusion.workflow.opening import open_detector
from qtempfusion.workflow.task import to_tensors
from qtf_engines.decoding import decode
from qtf_engines.occupancy import decode_occupancy
from qtf_engines.preprocess import Preprocessor
from qtf_engines.proposals import query_cells
from qtf_engines.spec import OccupancyHead

SMALL = OccupancyHead(("a", "b", "c"), (-3.0, -2.0, -1.0), 0.5, (12, 9, 5))


@given(seed=st.integers(0, 999), count=st.integers(1, 6), mirrored=st.booleans())
def test_the_splat_is_the_sum_of_every_gaussian_at_every_voxel(seed, count, mirrored):
    rng = np.random.default_rng(seed)
    whitening = Rotation.random(count, rng).as_matrix() / rng.uniform(0.1, 1.5, (count, 3, 1))
    means, densities = rng.normal(0, 2, (count, 3)), rng.uniform(0, 3, (count, 3)).astype(np.float32)
    lidar_from_grid = euler_transform(rng.normal(size=3), *rng.normal(size=3)) * [1 - 2 * mirrored, 1, 1, 1]
    voxels = np.indices(SMALL.shape).reshape(3, -1).T
    centres = ((voxels + 0.5) * 0.5 + SMALL.corner - lidar_from_grid[:3, 3]) @ lidar_from_grid[:3, :3]
    squares = (np.einsum("gij,vgj->vgi", whitening, centres[:, None] - means) ** 2).sum(axis=2)
    totals = (np.exp(-squares / 2) * (squares < 9)) @ densities

    outputs = {"means": means[None], "whitening": whitening[None], "densities": densities[None]}
    expected = np.where(np.exp(-totals.sum(axis=1)) < 0.5, totals.argmax(axis=1) + 1, SMALL.empty)
    np.testing.assert_array_equal(decode_occupancy(outputs, SMALL, lidar_from_grid).ravel(), expected)
    move = SMALL.index_from_lidar @ lidar_from_grid
    placed = means @ move[:3, :3].T + move[:3, 3], whitening @ np.linalg.inv(move[:3, :3]), densities
    chances = probabilities(*(torch.tensor(item).float() for item in placed), torch.tensor(voxels), SMALL)
    np.testing.assert_allclose(chances[:, -1], np.exp(-totals.sum(axis=1)), atol=1e-4)
    np.testing.assert_allclose(chances.sum(dim=1), 1, atol=1e-4)


def test_for_certain_answers_lovasz_is_one_minus_the_iou_and_a_weight_is_a_repeat():
    labels, answers, weights = torch.randint(3, (40,)), torch.randint(3, (40,)), torch.randint(1, 4, (40,))
    truth, said = labels.repeat_interleave(weights), answers.repeat_interleave(weights)
    ious = [((truth == n) & (said == n)).sum() / ((truth == n) | (said == n)).sum() for n in range(2)]
    assert lovasz(torch.eye(3)[answers, :2], labels, weights.float()) == pytest.approx(1 - np.mean(ious), abs=1e-6)


def test_the_simulators_voxels_lie_under_its_points_and_in_its_boxes(drive):
    sample = drive.scenes[0].samples[1]
    voxels, (sweep,), labels = drive.occupancy(sample, OCCUPANCY), drive.sweeps(sample, 1), drive.annotations(sample)
    index = np.floor((sweep.points[:, :3] - [-50, -50, -5]) / 0.5).astype(int)
    assert (voxels[*index[((index >= 0) & (index < voxels.shape)).all(axis=1)].T] != 17).mean() > 0.95
    pose = drive.sensor_pose(sample, LIDAR)
    cars = ((np.argwhere(voxels == 4) + 0.5) * 0.5 + [-50, -50, -5]) @ pose[:3, :3].T + pose[:3, 3]
    inside = np.any([labels.contains(row, cars) for row in np.flatnonzero(labels.boxes.name == "car")], axis=0)
    assert inside.mean() > 0.35

    targets = occupancy_targets(voxels, np.eye(4), OCCUPANCY)
    np.testing.assert_allclose(
        np.bincount(targets["labels"], targets["weights"]), np.bincount(voxels.ravel())[1:], 1e-5
    )
    np.testing.assert_array_equal(voxels[*targets["cells"][:, 1:].T], targets["labels"] + 1)


def test_iou_counts_what_the_paper_counts_from_surroundoccs_files(small):
    (small / "nuscenes_occ").rename(small.parent / "surroundocc")
    data = Dataroot(small)
    sample = data.scenes[0].samples[0]
    np.save(data.occupancy_file(sample), np.array([[0, 0, 0, 4], [1, 0, 0, 4], [2, 0, 0, 11], [3, 0, 0, 0]], np.int64))
    found = np.full(OCCUPANCY.shape, 17, np.uint8)
    found[:5, 0, 0] = 4, 17, 4, 4, 16
    (tally := VoxelTally(data, OCCUPANCY)).add(sample, found)
    scores = tally.scores()
    assert (scores.iou, scores.per_class["car"], scores.per_class["driveable_surface"]) == (2 / 4, 1 / 3, 0)
    assert scores.headline == 1 / 6
    np.save(data.occupancy_file(sample), np.array([[200, 0, 0, 4]]))
    with pytest.raises(qtf.QtfError, match="must hold rows of x, y, z and class"):
        tally.add(sample, found)


def test_sparse_queries_that_hold_the_labels_have_no_loss_and_decode_to_them(drive):
    spec, sample = preset("tiny+sparse").spec, drive.scenes[0].samples[1]
    targets = build_targets(drive, sample, drive.global_from_ego(sample), spec)
    count = len(targets["labels"])
    logits, code = np.full((1, 400, 10), -9.0), np.zeros((1, 400, 10))
    logits[0, range(count), targets["labels"]], code[0, :count] = 9, targets["boxes"]
    code[0, :, :2] -= query_cells(spec.head, spec.grid)[::-1].T
    outputs = {"query_logits": logits, "query_boxes": code}
    assert model_loss(drive, drive.scenes, spec)(to_tensors(outputs), to_tensors(targets)) < 0.01
    found, labels = decode(outputs, spec, drive.frame(sample, spec)), drive.annotations(sample).detectable
    assert len(found) > 10
    assert np.linalg.norm(found.centre[:, None] - labels.centre, axis=2).min(axis=1).max() < 1e-3


@pytest.fixture(scope="module")
def sqs(short_drive, tmp_path_factory):
    return qtf.pretrain(short_drive, tmp_path_factory.mktemp("sqs") / "sqs", gaussians=256, steps=4).checkpoint


def test_the_frozen_model_sees_the_same_world_however_the_grid_is_turned(drive, sqs, tmp_path):
    trained = qtf.train(drive.root, tmp_path / "model", preset="tiny+sparse", sqs=sqs, sqs_mode="full", steps=0)
    model, turn = Checkpoint.load(trained.checkpoint).model, euler_transform((0, 0, 0), 0.4) * [1, -1, 1, 1]
    prepare, frame = (
        Preprocessor(model.config.spec, pad=False),
        drive.frame(drive.scenes[0].samples[0], model.config.spec),
    )
    plain, turned = (
        model.interaction._gaussians(to_tensors(prepare(frame, None, own).inputs), []) for own in (None, turn)
    )
    distances = torch.cdist(turned[0][0] @ torch.tensor(turn[:3, :3]).float().T, plain[0][0])
    assert distances.amin(dim=1).median() < 0.05


CASES = ["tiny+occupancy:shared", "tiny+sparse:full", "tiny+deformable:shared", "tiny+self-attention:encoder"]
MORE = ["tiny+occupancy:encoder", "tiny+occupancy:full", "tiny+sparse:encoder", "tiny+sparse:shared", "tiny:full"]


@pytest.mark.parametrize("case", [*CASES, *(pytest.param(case, marks=pytest.mark.slow) for case in MORE)])
def test_each_model_learns_and_goes_to_a_verified_engine(cli, short_drive, sqs, tmp_path, case):
    (name, mode), data, path = case.split(":"), ("--data", short_drive), tmp_path / "model"
    options = "--preset", name, "--sqs", sqs, "--sqs-mode", mode, "--steps", 20, "--batch-size", 1, "--json"
    losses = json.loads(cli("train", *data, "-o", path, *options))
    assert losses["loss_end"] < 0.95 * losses["loss_start"]
    weights, pretrained = load_file(path), load_file(sqs)
    frozen = {key.removeprefix("interaction.frozen."): item for key, item in weights.items() if ".frozen." in key}
    assert all(torch.equal(item, pretrained[key]) for key, item in frozen.items())
    assert (bool(frozen), "encoder.laterals.0.0.weight" in frozen) == (mode != "encoder", mode == "full")
    assert all(item.any() for key, item in weights.items() if "interaction.out" in key or "attention.out" in key)

    tuned = qtf.qat(qtf.calibrate(path, short_drive, search=False, run=tmp_path / "run"), steps=2)
    exported = qtf.export(tuned, trt=True, baselines=False)
    assert exported.manifest["engine"]["plan"]["int8_share"] > 0.95
    assert qtf.verify(tuned.run, source=tuned).failure is None
    scores = json.loads(cli("eval", *data, "--model", exported.folder, "--json"))
    assert ({"iou", "miou"} if "occupancy" in name else {"mean_ap", "nd_score"}) <= scores.keys()


def test_occupancy_is_written_in_surroundoccs_format_and_the_runtime_gives_it(short_drive, tmp_path):
    model = qtf.train(short_drive, tmp_path / "model", preset="tiny+occupancy", steps=0).checkpoint
    data = Dataroot(short_drive)
    found = qtf.infer(model, short_drive, tmp_path / "out", show=tmp_path / "pictures")
    for sample, voxels in found.items():
        assert (voxels != 17).any()
        np.testing.assert_array_equal(read_occupancy(data.occupancy_file(sample, tmp_path / "out"), OCCUPANCY), voxels)
    with pytest.raises(qtf.QtfError, match="exists"):
        qtf.infer(model, short_drive, short_drive / "nuscenes_occ")

    detector = open_detector(model).detector
    frame = data.frame(sample, detector.spec)
    fields = "global_from_camera", "intrinsics", "image"
    *cameras, images = ({name: getattr(own, key) for name, own in frame.cameras.items()} for key in fields)
    arguments = images, None, qtf.Poses(frame.global_from_ego, frame.sweeps[0].global_from_lidar, *cameras), frame.time
    np.testing.assert_array_equal(detector.occupancy(*arguments), voxels)
    with pytest.raises(qtf.QtfError, match="Call `occupancy`"):
        detector.detect(*arguments)


@pytest.mark.parametrize("method", ["deformable", "self-attention"])
def test_an_attention_fusion_starts_as_the_shipped_detector(short_drive, tmp_path, method):
    path = qtf.train(short_drive, tmp_path / "model", init="tiny", preset=f"tiny+{method}", steps=0).checkpoint
    for own, shipped in zip(*(qtf.infer(model, short_drive).values() for model in (path, "tiny")), strict=True):
        np.testing.assert_allclose(own.score[:20], shipped.score[:20], atol=1e-4)
