"""Sparse convolution and pooling against dense oracles."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from qtempfusion.data.poses import euler_transform
from qtempfusion.importing.architectures import BEVFUSION, CENTERPOINT_PILLAR
from qtempfusion.models.camera import SplatPooling
from qtempfusion.models.lidar import SparseConv
from qtempfusion.models.presets import preset
from qtempfusion.workflow.task import to_tensors
from qtf_calibration import tables
from qtf_engines.frame import Frame, Sweep
from qtf_engines.images import projection
from qtf_engines.preprocess import Preprocessor
from qtf_engines.sites import SUBMANIFOLD, fill_canvas, fill_table, find_sites, strided_sites
from qtf_engines.spec import SparseStep
from qtf_engines.voxels import voxelize

AXIS = st.sampled_from([(3, 2, 1), (3, 2, 0), (1, 1, 0), (3, 1, 1), (2, 2, 0), (1, 2, 0)])
STEPS = st.just(SUBMANIFOLD) | st.builds(lambda *axes: SparseStep(*zip(*axes, strict=True)), AXIS, AXIS, AXIS)


def site_numbers(sites):
    """(x, y, z): one plus the site there, or 0."""
    fill_canvas(sites, canvas := np.empty(sites.size[[1, 0, 2]], np.int32))
    return torch.from_numpy(canvas).transpose(0, 1).long()


@given(seed=st.integers(0, 999), size=st.tuples(*[st.integers(3, 12)] * 3), density=st.floats(0, 0.6), step=STEPS)
def test_sparse_convolution_equals_dense_forward_and_backward(seed, size, density, step):
    torch.manual_seed(seed)
    occupied = torch.rand(size) < density
    x, y, z = occupied.nonzero().T.numpy()
    sites, members = find_sites((y * size[0] + x).astype(np.int32), z.astype(np.int8), size)
    assert site_numbers(sites)[occupied].tolist() == (members + 1).tolist()
    outputs = sites if step is SUBMANIFOLD else strided_sites(sites, step)
    fill_table(outputs, sites, step, table := np.empty((outputs.total, step.taps), np.int32))
    reached = F.conv3d(occupied[None].float(), torch.ones(1, 1, *step.kernel), None, step.stride, step.padding)[0] > 0
    assert torch.equal(site_numbers(outputs) > 0, occupied if step is SUBMANIFOLD else reached)

    layer, rows = SparseConv(3, 5, step.taps), torch.randn(sites.total, 3, requires_grad=True)
    dense_input = F.pad(rows, (0, 0, 1, 0))[site_numbers(sites)].movedim(3, 0)
    dense = F.conv3d(dense_input, layer.weight.view(5, 3, *step.kernel), None, step.stride, step.padding)
    numbers = site_numbers(outputs)
    expected = dense[:, numbers > 0].T
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tables._BLOCK_ELEMENTS, "cpu", 2000)
        found, push = layer(rows, torch.from_numpy(table))[numbers[numbers > 0] - 1], torch.randn_like(expected)
        gradients = [torch.autograd.grad(item, (rows, layer.weight), push) for item in (found, expected)]
    torch.testing.assert_close((found, gradients[0]), (expected, gradients[1]), atol=1e-4, rtol=1e-4)


@given(seed=st.integers(0, 99))
def test_a_voxel_is_the_mean_of_its_first_points(seed):
    spec, groups = BEVFUSION.spec, {}
    cloud = np.random.default_rng(seed).uniform([53.8, 0, 2.7, 0, 0], [54.05, 0.2, 3.05, 255, 1], (400, 5)).astype("f4")
    for point in cloud:
        x, y, z = np.floor((point[:3] - np.float32([-54, -54, -5])) / np.float32([0.075, 0.075, 0.2]))
        if x < 1440 and z < 40:
            groups.setdefault((y, x, z), []).append(point)
    means = voxelize(cloud, spec.lidar.cloud, spec.lidar.z_range, spec.grid)[1]
    np.testing.assert_allclose(means, [np.mean(groups[key][:10], axis=0) for key in sorted(groups)], rtol=1e-5)


@pytest.fixture(scope="module")
def frame(drive, spec):
    return drive.frame(drive.scenes[0].samples[1], spec)


@pytest.mark.parametrize(("roll", "pad"), [(0, True), (0.03, True), (0, False), (1.2, False)])
def test_pooling_sums_every_frustum_point(frame, roll, pad):
    spec, tilt = preset("tiny+depth").spec, euler_transform((0, 0, 0), roll)
    cameras = {
        name: replace(item, global_from_camera=item.global_from_camera @ tilt) for name, item in frame.cameras.items()
    }
    prepared = Preprocessor(spec, pad=pad)(replace(frame, cameras=cameras), None)
    probabilities, context = (torch.rand(6, size, 8, 40, dtype=torch.float64, requires_grad=True) for size in (118, 3))
    found = SplatPooling(8, 4).double()(probabilities, context, to_tensors(prepared.inputs))

    depth, v, u = np.meshgrid(1 + np.arange(118) / 2, np.linspace(0, 63, 8), np.linspace(0, 319, 40), indexing="ij")
    expected = torch.zeros(256 * 256, 3, dtype=torch.float64)
    for index, name in enumerate(spec.cameras.names):
        matrix = projection(cameras[name], spec.cameras, frame.global_from_ego, 0)
        points = (np.stack([u * depth, v * depth, depth], axis=-1) - matrix[:, 3]) @ np.linalg.inv(matrix[:, :3]).T
        cells = np.trunc((points + [51.2, 51.2, 10]) / [0.4, 0.4, 20]).astype(int)  # noqa: RUF005
        inside = torch.from_numpy(((cells >= 0) & (cells < [256, 256, 1])).all(axis=-1))
        terms = probabilities[index, ..., None] * context[index].permute(1, 2, 0)
        expected = expected.index_add(0, torch.from_numpy(cells @ [1, 256, 0])[inside], terms[inside])
    expected = expected.T.reshape(found.shape)
    gradients = [torch.autograd.grad(item.square().sum(), (probabilities, context)) for item in (found, expected)]
    torch.testing.assert_close((found, gradients[0]), (expected, gradients[1]))
    assert prepared.problems == []


@pytest.mark.parametrize("name", ["sites_0", "sites_2", "sites_4"])
def test_past_capacity_the_farthest_voxels_go(frame, name):
    spec = preset("tiny+voxels").spec
    whole = Preprocessor(spec, pad=False)(frame, None).inputs
    small = Preprocessor(spec.with_capacities({name: 2000}), pad=True)(frame, None)
    kept, distance = small.inputs["voxels"][small.inputs["voxels"].any(axis=1)], np.hypot(*whole["voxels"].T[:2])
    assert "farthest points" in small.problems[0]
    assert len(whole["voxels"]) > len(kept) >= (distance < np.hypot(*kept.T[:2]).max() - 0.2).sum() > 1000


@pytest.mark.parametrize("capacities", [{"runs": 60}, {"pool_0": 5000, "pool_1": 500, "pool_2": 200, "pool_3": 10}])
def test_past_capacity_the_farthest_features_go(frame, capacities):
    spec = preset("tiny+depth").spec
    whole, small = (Preprocessor(item, pad=True)(frame, None) for item in (spec, spec.with_capacities(capacities)))
    assert "farthest runs" in small.problems[0]
    assert np.array_equal(*(item.inputs["lift"][0, 108:148, 108:148] > 0 for item in (whole, small)))
    assert whole.inputs["lift"][0, :20].any() > small.inputs["lift"][0, :20].any()


@pytest.mark.parametrize("spec", [BEVFUSION.spec, CENTERPOINT_PILLAR.spec, preset("base").spec, preset("tiny").spec])
def test_default_capacities_hold_the_real_ten_sweep_cloud_with_room_to_spare(real_data, spec):
    spec = spec.with_capacities({name: int(0.85 * rows) for name, rows in spec.capacities.items()})
    cloud = np.fromfile(real_data / "variants/multisweep-float16.bin", "<f2").reshape(-1, 5).astype("f4")
    prepared = Preprocessor(spec, pad=True)(Frame("", 0, np.eye(4), {}, [Sweep(cloud, np.eye(4), 0)]), None)
    assert all("gave no image" in problem for problem in prepared.problems)
    assert "voxels" not in prepared.inputs or prepared.inputs["voxels"].any(axis=1).sum() > 105_000
