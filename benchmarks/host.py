"""The host's work for a frame, beside the usual NumPy, Pillow and spconv pipeline."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import qtempfusion as qtf
from benchmarks.common import Rows, in_turns, real_frame, shared_data, ten_sweep_cloud
from qtempfusion.data.dataroot import Dataroot
from qtempfusion.data.taxonomy import CAMERAS, LIDAR
from qtempfusion.importing.architectures import BEVFUSION, CENTERPOINT_PILLAR
from qtempfusion.models.presets import BASE
from qtempfusion.workflow.opening import open_detector
from qtf_engines.decoding import decode
from qtf_engines.frame import Frame
from qtf_engines.images import write_image
from qtf_engines.layout import Buffers
from qtf_engines.preprocess import Preprocessor
from qtf_engines.splat import write_depth, write_pooling
from qtf_engines.voxels import voxelize, write_voxels

_TURNS = 30


def _milliseconds(*jobs: Callable[[], object]) -> list[float]:
    return [1000 * seconds for seconds in in_turns(dict(enumerate(jobs)), _TURNS, warm_up=1).values()]


def _beside(name: str, ours: Callable[[], object], theirs: Callable[[], object]) -> dict[str, str]:
    own, other = _milliseconds(ours, theirs)
    return {"Work": name, "qtf, ms": f"{own:.1f}", "Peer, ms": f"{other:.1f}", "Ratio": f"{own / other:.2f}"}


def _spconv_voxelizer(*arguments: object) -> Callable:
    from spconv.pytorch.utils import PointToVoxel

    return PointToVoxel(*arguments)


def host(scratch: Path) -> Rows:
    if not find_spec("spconv"):
        yield {"Not run": "This needs spconv: run `make benchmark-host`."}
        return
    spec, cloud, frame = BEVFUSION.spec, ten_sweep_cloud(), real_frame()
    peer = _spconv_voxelizer([0.075, 0.075, 0.2], [-54, -54, -5, 54, 54, 3], 5, 160_000, 10)
    ours = partial(voxelize, cloud, spec.lidar.cloud, spec.lidar.z_range, spec.grid)
    assert ours()[0].total == len(peer(torch.from_numpy(cloud))[0])
    yield _beside("Voxelizing for BEVFusion", ours, partial(peer, torch.from_numpy(cloud)))

    outputs, prepare, usual = _busy_outputs(scratch), Preprocessor(BASE.spec, pad=True), _Usual()
    yield _beside(
        "A whole frame of `base`",
        lambda: (prepare(frame, None), decode(outputs, BASE.spec, frame)),
        lambda: (usual.prepare(frame), usual.decode(outputs)),
    )


def tables(scratch: Path) -> Rows:
    spec, cloud, frame = BEVFUSION.spec, ten_sweep_cloud(), real_frame()
    into, pose, cameras = Buffers(spec, padded=True), frame.sweeps[0].global_from_lidar, list(frame.cameras.values())
    jobs = {
        "Six bicubic images": lambda: [write_image(c.image, spec.cameras, into.whole("images")[0]) for c in cameras],
        "Six depth images": lambda: [
            write_depth(cloud, c, pose, spec.cameras, into.whole("depth")[0, 0]) for c in cameras
        ],
        "Pooling tables": partial(write_pooling, cameras, pose, spec.cameras, spec.cameras.lift, spec.grid, into),
        "Voxels and all sparse tables": partial(
            write_voxels, cloud, spec.lidar.cloud, spec.lidar.z_range, spec.grid, into
        ),
        "All of BEVFusion's inputs, on two threads": partial(Preprocessor(spec, pad=True), frame, None),
        "The same with a frozen lift": partial(Preprocessor(spec, pad=True, freeze_lift=True), frame, None),
        "All of CenterPoint's inputs": partial(
            Preprocessor(CENTERPOINT_PILLAR.spec, pad=True), replace(frame, cameras={}), None
        ),
    }
    for name, job in jobs.items():
        yield {"Work": name, "ms": f"{_milliseconds(job)[0]:.1f}"}


def camera_drift(scratch: Path) -> Rows:
    """What a frozen lift gets wrong: how far the cameras are, in the LiDAR's frame, from their scene's first frame."""
    data, drifts = Dataroot(shared_data() / "nuscenes-minival"), []
    for scene in data.scenes:
        poses = [
            [np.linalg.solve(data.sensor_pose(sample, LIDAR), data.sensor_pose(sample, name)) for name in CAMERAS]
            for sample in scene.samples
        ]
        drifts += np.linalg.norm(np.subtract(poses[1:], poses[0])[..., :3, 3], axis=-1).ravel().tolist()
    yield {
        name: f"{np.percentile(drifts, rank):.2f} m" for name, rank in {"Median": 50, "95%": 95, "Most": 100}.items()
    }


def _busy_outputs(scratch: Path) -> dict[str, np.ndarray]:
    """`base` is untrained, so its maps are stood in for by the trained `tiny`'s, tiled to its grid."""
    data, detector = qtf.simulate(scratch / "busy", scenes=1, frames=1, seed=104), open_detector("tiny").detector
    drive = Dataroot(data)
    outputs = detector.step(drive.frame(drive.scenes[0].samples[0], detector.spec))[1]
    return {name: np.pad(maps, ((0, 0), (0, 0), (0, 52), (0, 52)), "wrap") for name, maps in outputs.items()}


class _Usual:
    """The same work in vectorised NumPy, with Pillow's resize and spconv's voxelizer. It leaves out the warp."""

    def __init__(self) -> None:
        self._pillars = _spconv_voxelizer([0.3, 0.3, 8], [-54, -54, -3, 54, 54, 5], 5, 40_960, 16)
        centres = (np.arange(180) + 0.5) * 0.6 - 54
        y, x, z = np.meshgrid(centres, centres, BASE.spec.cameras.lift.heights, indexing="ij")
        self._points = np.stack([x, y, z, np.ones_like(x)]).reshape(4, -1).astype(np.float32)
        self._mean, self._std = np.float32([BASE.spec.cameras.mean, BASE.spec.cameras.std])[..., None, None]

    def prepare(self, frame: Frame) -> tuple[np.ndarray, ...]:
        return self._images(frame), self._lift(frame), *self._lidar(frame)

    def _images(self, frame: Frame) -> np.ndarray:
        crop = 0, 900 - 256 / 0.44, 1600, 900
        resized = (
            Image.fromarray(c.image).resize((704, 256), Image.Resampling.BILINEAR, crop) for c in frame.cameras.values()
        )
        return (np.stack([np.asarray(image).transpose(2, 0, 1) for image in resized]) - self._mean) / self._std

    def _lift(self, frame: Frame) -> np.ndarray:
        table = np.zeros(self._points.shape[1], np.int32)
        for index, camera in enumerate(frame.cameras.values()):
            matrix = camera.intrinsics @ (np.linalg.inv(camera.global_from_camera) @ frame.global_from_ego)[:3]
            u, v, depth = matrix.astype(np.float32) @ self._points
            u, v = u / depth * 0.11, v / depth * 0.11 - 35
            seen = (depth > 0) & (u >= 0) & (u < 176) & (v >= 0) & (v < 64)
            table[seen] = 1 + (index * 64 + v[seen].astype(np.int32)) * 176 + u[seen].astype(np.int32)
        return table

    def _lidar(self, frame: Frame) -> tuple[np.ndarray, np.ndarray]:
        parts = []
        for sweep in frame.sweeps:
            matrix = (np.linalg.inv(frame.global_from_ego) @ sweep.global_from_lidar).astype(np.float32)
            points = sweep.points[(np.abs(sweep.points[:, 0]) >= 1) | (np.abs(sweep.points[:, 1]) >= 1)]
            points[:, :3], points[:, 4] = points[:, :3] @ matrix[:3, :3].T + matrix[:3, 3], frame.time - sweep.time
            parts.append(points)
        points, cells, counts = (item.numpy() for item in self._pillars(torch.from_numpy(np.concatenate(parts))))
        features, canvas = np.zeros((40_960, 16, 8), np.float32), np.zeros((360, 360), np.int32)
        used = features[: len(points)]
        used[..., :5] = points
        used[..., :2] -= ((cells[:, None, [2, 1]] + 0.5) * 0.3 - 54).astype(np.float32)
        used[..., 5] = np.hypot(cells[:, 1:2] - 180, cells[:, 2:] - 180)
        used[..., 6] = points[..., 2] - points[..., 2].sum(axis=1, keepdims=True) / counts[:, None]
        used[..., 7] = np.log(counts)[:, None]
        canvas[cells[:, 1], cells[:, 2]] = np.arange(1, len(cells) + 1)
        return features, canvas

    def decode(self, outputs: dict[str, np.ndarray]) -> np.ndarray:
        scores = 1 / (1 + np.exp(-outputs["heatmap"].ravel()))
        best = np.argpartition(-scores, 500)[:500]
        labels, rows, columns = np.unravel_index(best[np.argsort(-scores[best])], outputs["heatmap"].shape[1:])
        code = outputs["boxes"][0][:, rows, columns].T
        centres = (np.stack([columns, rows], axis=1) + code[:, :2]) * 0.6
        close = (np.square(centres[:, None] - centres).sum(axis=2) < 1) & (labels[:, None] == labels)
        return code[~np.tril(close, -1).any(axis=1)]
