"""Pre-training's batches: images, the cameras' geometry, and what a rendering should show. No label is read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qtempfusion.data.dataroot import Dataroot
from qtempfusion.models.config import SqsConfig
from qtempfusion.sqs.gaussians import Gaussians, Views
from qtempfusion.sqs.rasterizer import render
from qtempfusion.training.loading import loaded
from qtempfusion.training.loop import Batch
from qtempfusion.training.sharing import Divisor, own_count
from qtf_calibration import ranks
from qtf_engines.images import edge_projection, projection, write_image
from qtf_engines.spec import Pillars, Spec
from qtf_engines.splat import write_depth
from qtf_engines.sweeps import merge_sweeps

_DEPTH_WEIGHT = 0.05
_Tensors = Mapping[str, Tensor]


def sensed(spec: Spec) -> Spec:
    """Depth comes from the LiDAR, whatever the model reads; and from the newest sweep, since what moves would smear."""
    return replace(spec, lidar=replace(spec.lidar, sweeps=1, cloud=spec.lidar.cloud or Pillars(1, 1, 1)))


class ViewStream:
    """The batch of a step depends on the seed and the step alone, so a resumed run sees the same ones."""

    def __init__(
        self, data: Dataroot, samples: Sequence[str], config: SqsConfig, *, batch_size: int, seed: int, workers: int = 0
    ) -> None:
        self._data, self._samples, self._batch_size, self._seed = data, samples, batch_size, seed
        self.spec, self._stride, self._workers = sensed(config.spec), config.render_stride, workers
        self.states = torch.zeros(0, batch_size // ranks.size())

    def batches(self, first_step: int = 0) -> Iterator[Batch]:
        rng = np.random.default_rng(self._seed)
        order = (self._samples[index] for _ in count() for index in rng.permutation(len(self._samples)))
        remaining = islice(order, first_step * self._batch_size, None)
        jobs = (list(islice(remaining, self._batch_size))[ranks.rank() :: ranks.size()] for _ in count())
        return loaded(self.load, jobs, self._workers)

    def remember(self, outputs: _Tensors) -> None:
        """Frames are independent."""

    def load(self, samples: Sequence[str]) -> Batch:
        frames = list(map(self._frame, samples))
        batch = {name: torch.stack([frame[name] for frame in frames]) for name in frames[0]}
        return Batch({"images": batch.pop("images").flatten(0, 1), "projections": batch.pop("projections")}, batch)

    def _frame(self, sample: str) -> dict[str, Tensor]:
        spec, frame = self.spec.cameras, self._data.frame(sample, self.spec)
        assert spec
        pose, cameras = frame.global_from_ego, list(frame.cameras.values())
        cloud = merge_sweeps(frame, np.linalg.inv(pose), self.spec.lidar, self.spec.grid)
        images, depths = (torch.empty(len(cameras), channels, spec.height, spec.width) for channels in (3, 1))
        for camera, image, depth in zip(cameras, images.numpy(), depths.numpy(), strict=True):
            write_image(camera.image, spec, image)
            write_depth(cloud, camera, pose, spec, depth[0])
        intrinsics = np.stack([projection(item, spec, item.global_from_camera, 0.5)[:, :3] for item in cameras])
        poses = np.stack([np.linalg.solve(item.global_from_camera, pose) for item in cameras])
        nearest = -F.max_pool2d(-depths.masked_fill(depths == 0, torch.inf), self._stride)[:, 0]
        colours = F.avg_pool2d(images, self._stride).movedim(1, -1) * torch.tensor(spec.std) + torch.tensor(spec.mean)
        matrices = {
            "projections": np.stack([edge_projection(item, spec, pose) for item in cameras]),
            "camera_from_world": poses,
            "intrinsics": np.diag([1 / self._stride, 1 / self._stride, 1]) @ intrinsics,
        }
        tensors = {"images": images, "colours": colours / 255, "depths": nearest.nan_to_num(posinf=0)}
        return tensors | {name: torch.from_numpy(value).float() for name, value in matrices.items()}


def draw(outputs: _Tensors, targets: _Tensors) -> tuple[Tensor, Tensor, Tensor]:
    """The colours, depths and opacities that the model's Gaussians give in each frame's cameras."""
    gaussians, (height, width) = Gaussians(*(outputs[name] for name in Gaussians._fields)), targets["depths"].shape[2:]
    cameras = enumerate(zip(targets["camera_from_world"], targets["intrinsics"], strict=True))
    image = torch.stack([render(gaussians.select(index), Views(*pair, height, width)) for index, pair in cameras])
    return image[..., :3] + (1 - image[..., 4:]) * outputs["background"], image[..., 3], image[..., 4]


def splatting_loss(outputs: _Tensors, targets: _Tensors, divisor: Divisor = own_count) -> Tensor:
    """L1 on colour, and on depth where the LiDAR has a return."""
    colours, depths, _ = draw(outputs, targets)
    measured = targets["depths"] > 0
    depth_error = ((depths - targets["depths"]).abs() * measured).sum() / divisor(int(measured.sum()))
    return F.l1_loss(colours, targets["colours"]) + _DEPTH_WEIGHT * depth_error
