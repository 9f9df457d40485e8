"""SQS pre-training on the real keyframe, and the rasterizer at full size."""

from pathlib import Path
from statistics import fmean, median

import torch
import torch.nn.functional as F

import qtempfusion as qtf
from benchmarks.common import Rows, apart, peak_megabytes, shared_data, timed
from qtempfusion.data.dataroot import Dataroot
from qtempfusion.devices import moved, pick_device
from qtempfusion.models.presets import BASE, sqs_config
from qtempfusion.sqs.anchors import SHAPE, scatter_queries, to_gaussians
from qtempfusion.sqs.views import ViewStream, splatting_loss


def pretraining(scratch: Path) -> Rows:
    result, seconds = timed(
        lambda: qtf.pretrain(shared_data() / "nuscenes-keyframe", scratch / "keyframe-sqs", steps=200)
    )
    first, last = fmean(result.losses[:10]), fmean(result.losses[-10:])
    yield {"Loss, steps 1 to 10": f"{first:.3f}", "Steps 191 to 200": f"{last:.3f}", "Seconds": f"{seconds:.0f}"}


def rasterizer(scratch: Path) -> Rows:
    yield apart(_full_size)


def _full_size() -> dict[str, str]:
    data, config = Dataroot(shared_data() / "nuscenes-keyframe"), sqs_config(BASE, None)
    samples, device = data.scenes[0].samples, pick_device(None)
    targets = moved(ViewStream(data, samples, config, batch_size=1, seed=0).load(samples).targets, device)
    torch.manual_seed(0)
    anchors = F.pad(scatter_queries(config.gaussians)[0], (0, sum(SHAPE)))[None]
    anchors[..., 3:].normal_()
    anchors = anchors.to(device).requires_grad_()

    def step() -> float:
        outputs = to_gaussians(anchors, config.spec)._asdict() | {"background": anchors.new_zeros(3)}
        return float(torch.autograd.grad(splatting_loss(outputs, targets), anchors)[0].sum())  # waits for the GPU

    seconds = median(timed(step)[1] for _ in range(9))
    return {
        "Gaussians": f"{config.gaussians:,}",
        "Views": " x ".join(map(str, targets["depths"].shape[1:])),
        "ms": f"{1000 * seconds:.0f}",
        "The process's peak": f"{peak_megabytes() / 1024:.1f} GB",
        "On the GPU": f"{torch.cuda.max_memory_allocated() / 2**30:.2f} GB",
    }
