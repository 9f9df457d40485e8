"""`qtf pretrain`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from qtempfusion.data.dataroot import Dataroot, samples_of
from qtempfusion.data.splits import Split
from qtempfusion.data.usable import usable
from qtempfusion.devices import moved, pick_device
from qtempfusion.errors import as_qtf_errors
from qtempfusion.models.checkpoint import Provenance
from qtempfusion.models.configuring import GivenConfig, configure
from qtempfusion.models.presets import sqs_config
from qtempfusion.outputs import OutputKind, require_replaceable
from qtempfusion.sqs.checkpoint import save_sqs
from qtempfusion.sqs.model import SqsModel
from qtempfusion.sqs.picture import draw_renderings
from qtempfusion.sqs.views import ViewStream, sensed, splatting_loss
from qtempfusion.training.loading import worker_count
from qtempfusion.training.loop import Recipe, Trained, batch_size_or, training, training_scenes
from qtempfusion.training.sharing import shared_count
from qtf_calibration import ranks


@dataclass(frozen=True)
class Pretrained(Trained):
    picture: Path
    """A training frame's images and LiDAR depth, beside their rendering."""


@as_qtf_errors()
def pretrain(
    data: Path | str,
    output: Path | str,
    *,
    preset: GivenConfig = "tiny",
    cameras: Sequence[str] | str | None = None,
    gaussians: int | None = None,
    split: Split | None = None,
    steps: int = 2000,
    batch_size: int | None = None,
    lr: float = 3e-3,
    seed: int = 0,
    device: str | None = None,
    workers: int | None = None,
) -> Pretrained:
    """Pre-train a preset's image encoder with SQS, on frames that need no labels, for `train(sqs=output)`.

    After an interruption, the same call resumes. The options are those of `train`, with one frame a step by default.
    """
    output, target = Path(output), pick_device(device)
    recipe = Recipe(steps, batch_size_or(batch_size, 1), lr, seed).checked()
    picture = output.with_name(f"{output.name}.png")
    require_replaceable(output)
    require_replaceable(picture, OutputKind.PICTURE)
    config, dataroot = sqs_config(configure(preset, cameras), gaussians), Dataroot(data, split=split)
    scenes = usable(dataroot, training_scenes(dataroot, split), sensed(config.spec), with_labels=False).scenes
    workers = worker_count(workers, target)
    stream = ViewStream(dataroot, samples_of(scenes), config, batch_size=recipe.batch_size, seed=seed, workers=workers)
    provenance = Provenance(simulated=True).after(steps, dataroot, scenes)

    torch.manual_seed(seed)
    model = SqsModel(config, pretrained=config.encoder.pretrained).to(target)
    loss = partial(splatting_loss, divisor=shared_count)

    @torch.no_grad()
    def finish() -> None:
        inputs, targets = (moved(tensors, target) for tensors in stream.load(scenes[0].samples[:1]))
        save_sqs(output, model, provenance.with_curve(losses))
        draw_renderings(picture, model.eval()(**inputs), targets, config.spec.camera_names)

    with training(model, stream, loss, recipe, output, config=config, provenance=provenance) as losses:
        ranks.on_first(finish)
    return Pretrained(output, losses, picture)
