import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from scipy.spatial.transform import Rotation

import qtempfusion as qtf
from oracles import snr
from qtempfusion.sqs import rasterizer
from qtempfusion.sqs.gaussians import BLUR, NEAR, Gaussians, Views, project
from qtempfusion.sqs.model import sample_images
from qtempfusion.sqs.rasterizer import MAX_ALPHA, MIN_ALPHA, render


def scene(count, height=13, width=21):
    """Gaussians of every shape, in, around and behind two cameras."""
    means = torch.randn(count, 3) * torch.tensor([2.0, 1.0, 3.0]) + torch.tensor([0, 0, 5.0])
    fields = means, torch.randn(count, 4), torch.rand(count, 3) ** 2 + 0.02, torch.rand(count), torch.rand(count, 3)
    poses = torch.eye(4).repeat(2, 1, 1)
    poses[1, :3] = torch.tensor(np.c_[Rotation.from_euler("yz", [0.4, 0.2]).as_matrix(), [-1, 0.2, 0.5]])
    intrinsics = torch.tensor([[14.0, 0, width / 2], [0, 12, height / 2 - 1], [0, 0, 1]]).repeat(2, 1, 1)
    return Gaussians(*(item.double() for item in fields)), Views(poses.double(), intrinsics.double(), height, width)


def one_pixel_at_a_time(footprints, height, width):
    image, rows = np.zeros((height, width, 5)), list(zip(*(item.numpy() for item in footprints), strict=True))
    for y, x in np.ndindex(height, width):
        clear = 1.0
        for centre, covariance, opacity, values in sorted(rows, key=lambda row: row[3][3]):
            offset = np.array([x + 0.5, y + 0.5]) - centre
            alpha = min(opacity * np.exp(-offset @ np.linalg.solve(covariance, offset) / 2), MAX_ALPHA)
            if alpha > MIN_ALPHA:
                image[y, x] += clear * alpha * np.append(values, 1)
                clear *= 1 - alpha
    return image


@given(seed=st.integers(0, 999), count=st.integers(0, 12), height=st.integers(1, 18), width=st.integers(1, 25))
def test_the_tiles_give_what_each_pixel_would_alone(seed, count, height, width):
    torch.manual_seed(seed)
    gaussians, views = scene(count, height, width)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(rasterizer._BLOCK_PAIRS, "cpu", 12)
        found = render(gaussians, views)[1]
    np.testing.assert_allclose(found, one_pixel_at_a_time(project(gaussians, views, 1), height, width), atol=1e-9)


def test_a_footprint_is_the_spread_of_its_gaussians_projected_points():
    _, views = scene(0)
    rotation, scales, mean = Rotation.random(random_state=1), np.array([0.2, 0.02, 0.08]), np.array([0.5, -1, 7])
    fields = [mean, [0, 0, NEAR - 2]], [3 * np.roll(rotation.as_quat(), 1)] * 2, [scales] * 2, [1, 1], [[1, 1, 1]] * 2
    footprints = project(Gaussians(*(torch.tensor(np.array(item, float)) for item in fields)), views, 1)
    points = mean + rotation.apply(np.random.default_rng(0).normal(size=(200_000, 3)) * scales)
    projected = np.c_[points, np.ones(len(points))] @ (views.intrinsics[1] @ views.camera_from_world[1, :3]).numpy().T
    pixels = projected[:, :2] / projected[:, 2:]
    np.testing.assert_allclose(footprints.centres, [pixels.mean(axis=0)], atol=0.01)
    np.testing.assert_allclose(footprints.covariances[0] - BLUR * np.eye(2), np.cov(pixels.T), atol=2e-3)


def test_the_gradients_match_finite_differences():
    gaussians, views = scene(8)
    fields = [item.requires_grad_() for item in gaussians]
    assert render(gaussians, views)[..., 4].mean() > 0.05
    assert torch.autograd.gradcheck(lambda *given: render(Gaussians(*given), views), fields, fast_mode=True)


@pytest.mark.gpu
def test_cuda_renders_as_the_cpu_does():
    """With gsplat, where that is installed."""
    gaussians, views = scene(200, 32, 48)
    weights, results = torch.rand(2, 32, 48, 5), []
    for device in ("cpu", "cuda"):
        fields = [item.float().to(device).requires_grad_() for item in gaussians]
        image = render(Gaussians(*fields), Views(*(item.float().to(device) for item in views[:2]), *views[2:])).cpu()
        results.append([image, *torch.autograd.grad((image * weights).sum(), fields)])
    assert min(snr(cpu.detach(), cuda.detach().cpu()) for cpu, cuda in zip(*results, strict=True)) > 40


def test_a_point_reads_the_camera_that_sees_it():
    level = torch.arange(2 * 4 * 6.0).view(2, 1, 4, 6)
    ahead = torch.eye(3, 4)
    points = torch.tensor([[[-5 / 6, 0.25, 1], [1 / 6, 0.99, -1], [3, 0, 1]]]) * 4
    found = sample_images([level], points, torch.stack([ahead, ahead * torch.tensor([1, -1, -1, 1])])[None])
    torch.testing.assert_close(found.flatten(), torch.stack([level[0, 0, 2, 0], level[1, 0, 0, 3], torch.tensor(0.0)]))


def test_pretraining_needs_no_labels_and_its_encoder_starts_a_detector(cli, short_drive, tmp_path):
    unlabelled = shutil.copytree(short_drive, tmp_path / "unlabelled")
    (unlabelled / "v1.0-sim/sample_annotation.json").write_text("[]")
    options = "--steps", 25, "--gaussians", 400, "--json"
    result = json.loads(cli("pretrain", "--data", unlabelled, "--preset", "tiny", "-o", tmp_path / "sqs", *options))
    assert result["loss_end"] < 0.75 * result["loss_start"]
    assert (tmp_path / "sqs.png").read_bytes().startswith(b"\x89PNG")

    command = "train", "--data", short_drive, "--sqs", tmp_path / "sqs", "--sqs-mode", "encoder", "--steps", 0
    cli(*command, "-o", tmp_path / "detector")
    detector, sqs = load_file(tmp_path / "detector"), load_file(tmp_path / "sqs")
    encoder = [key for key in sqs if key.startswith("encoder.")]
    assert len(encoder) > 50
    assert all(torch.equal(detector[f"camera.{key}"], sqs[key]) for key in encoder)
    assert "another image encoder" in cli(*command, "--preset", "base", "-o", tmp_path / "other", fails=True)
    with pytest.raises(qtf.QtfError, match="is not a qtf SQS model"):
        qtf.train(short_drive, tmp_path / "other", sqs=tmp_path / "detector")


@pytest.mark.slow
def test_200_steps_halve_the_loss_on_the_real_keyframe(real_data, tmp_path):
    losses = qtf.pretrain(real_data / "nuscenes-keyframe", tmp_path / "sqs", steps=200).losses
    assert np.mean(losses[-10:]) < np.mean(losses[:10]) / 2
