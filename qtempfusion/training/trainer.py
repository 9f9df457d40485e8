"""`qtf train`."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from qtempfusion.data.classes import GivenClassMap
from qtempfusion.data.dataroot import Dataroot
from qtempfusion.data.splits import Split
from qtempfusion.data.taxonomy import CLASS_NAMES
from qtempfusion.data.usable import usable
from qtempfusion.devices import pick_device
from qtempfusion.errors import QtfError, as_qtf_errors, unknown
from qtempfusion.models.checkpoint import Checkpoint, Network, Provenance, build_network
from qtempfusion.models.config import Config
from qtempfusion.models.configuring import GivenConfig, configure
from qtempfusion.outputs import require_replaceable
from qtempfusion.sqs.checkpoint import Pretraining
from qtempfusion.training.clips import ClipStream
from qtempfusion.training.loading import worker_count
from qtempfusion.training.loop import Recipe, Trained, batch_size_or, training, training_scenes
from qtempfusion.training.loss import model_loss
from qtempfusion.training.sharing import shared_count
from qtf_calibration import ranks

log = logging.getLogger(__name__)

_FRESH_RATE, _REBUILT_RATE, _FINE_RATE = 4e-3, 1e-3, 1e-4


@as_qtf_errors()
def train(
    data: Path | str,
    output: Path | str,
    *,
    preset: GivenConfig | None = None,
    cameras: Sequence[str] | str | None = None,
    sqs: Path | str | None = None,
    sqs_mode: str = "encoder",
    init: Path | str | None = None,
    split: Split | None = None,
    class_map: GivenClassMap = None,
    steps: int = 2000,
    batch_size: int | None = None,
    lr: float | None = None,
    seed: int = 0,
    device: str | None = None,
    workers: int | None = None,
) -> Trained:
    """Train a model and write its checkpoint. After an interruption, the same call resumes.

    Args:
        preset: A preset with its parts, or a .toml or .json file of changes to one. By default `tiny`.
        cameras: The cameras' names, if they are not the preset's.
        sqs: What `pretrain` wrote. The image encoder starts from it.
        sqs_mode: `encoder`; or with query interaction, `shared` or `full`.
        init: A checkpoint to fine-tune. With `preset`, `cameras` or `sqs`, the new model takes the weights that fit.
        split: By default the dataroot's training split, or every scene if none belongs to one.
        class_map: From the dataset's categories to detection classes, or a JSON file of that.
        batch_size: Frames per step over all ranks, 4 by default.
        workers: Loading processes for each rank.
    """
    output, target, rebuilt = Path(output), pick_device(device), bool(preset or cameras or sqs)
    usual_rate = _FRESH_RATE if init is None else _REBUILT_RATE if rebuilt else _FINE_RATE
    recipe = Recipe(steps, batch_size_or(batch_size, 4), usual_rate if lr is None else lr, seed).checked()
    require_replaceable(output)
    if sqs_mode != "encoder" and not sqs:
        raise QtfError(f"--sqs-mode {sqs_mode} needs --sqs, with the file that `qtf pretrain` wrote.")
    start, pretraining = Checkpoint.load(init) if init else None, Pretraining.load(Path(sqs)) if sqs else None
    config = configure(preset or (start.model.config if start else "tiny"), cameras)
    config = pretraining.adapted(config, sqs_mode) if pretraining else config

    if unknown_classes := [name for name in config.spec.class_names if name not in CLASS_NAMES]:
        raise QtfError(
            f"No label can map to '{unknown_classes[0]}' in spec.classes, so it would never be learned. Configure a "
            f"detection class, and map your category to it with --class-map. "
            f"{unknown('class', unknown_classes[0], CLASS_NAMES)}"
        )

    dataroot, spec = Dataroot(data, class_map, split), config.spec
    dataroot.require_labels(spec, "train on")
    scenes = usable(dataroot, training_scenes(dataroot, split), spec).scenes
    for note in dataroot.class_notes(scenes, spec.class_names):
        log.warning("%s", note)
    torch.manual_seed(seed)
    model, provenance = _reopened(start) if start and not rebuilt else _assembled(config, start, pretraining)
    provenance = provenance.after(steps, dataroot, scenes)
    workers = worker_count(workers, target)
    stream = ClipStream(dataroot, scenes, spec, batch_size=recipe.batch_size, seed=seed, workers=workers)
    facts = {"config": config, "provenance": provenance, "class_map": dataroot.class_map}
    loss = model_loss(dataroot, scenes, spec, shared_count)
    with training(model.to(target), stream, loss, recipe, output, **facts) as losses:
        ranks.on_first(lambda: Checkpoint(model, provenance.with_curve(losses)).save(output))
    return Trained(output, losses)


def _assembled(config: Config, start: Checkpoint | None, pretraining: Pretraining | None) -> tuple[Network, Provenance]:
    from_timm = not (start or pretraining) and config.encoder is not None and config.encoder.pretrained
    model, provenance = build_network(config, pretrained=from_timm), Provenance(simulated=True)
    if start:
        own, given = model.state_dict(), start.model.state_dict()
        fitting = {key: value for key, value in given.items() if key in own and value.shape == own[key].shape}
        if 2 * len(fitting) < len(given):
            raise QtfError(f"Only {len(fitting)} of --init's {len(given)} tensors fit this --preset. Leave one out.")
        log.info("%d of the model's %d tensors start from the checkpoint.", len(fitting), len(own))
        model.load_state_dict(own | fitting)
        provenance = start.provenance
    if pretraining:
        pretraining.load_into(model)
        provenance = provenance.joined(pretraining.provenance)
    return model, provenance


def _reopened(checkpoint: Checkpoint) -> tuple[Network, Provenance]:
    """In training mode but for BatchNorm, whose statistics a few frames would spoil."""
    for module in checkpoint.model.train().modules():
        if isinstance(module, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            module.eval()
    return checkpoint.model, checkpoint.provenance
