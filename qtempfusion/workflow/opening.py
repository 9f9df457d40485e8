"""Any form of one of qtf's own models, ready to run on frames."""

import logging
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qtempfusion.data.dataroot import Dataroot, Scene
from qtempfusion.errors import QtfError
from qtempfusion.progress import track
from qtf_calibration import ranks
from qtf_engines.backends import choose_backend, open_session
from qtf_engines.decoding import Found
from qtf_engines.deployment import MANIFEST_FILE, Deployment
from qtf_engines.detector import Detector, load_sensor_reference

log = logging.getLogger(__name__)

_NOT_A_DETECTOR = "Only qtf's own models run on a dataroot, and {} holds another kind."


class Opened(NamedTuple):
    detector: Detector
    seen_scenes: Collection[str]
    """Tokens of the scenes that trained, calibrated or selected it."""
    seen_splits: Collection[str]
    in_float: Detector | None = None
    """For a quantized model, if it was asked for and is at hand."""


def open_detector(
    model: Any, device: str | None = None, *, sweeps: int | None = None, freeze_lift: bool = False, twin: bool = False
) -> Opened:
    """A checkpoint runs in float, a run folder or `Quantized` in simulated int8, a deploy folder on its backend."""
    if isinstance(model, str | Path) and Path(model, MANIFEST_FILE).is_file():
        deployment = Deployment(model)
        if deployment.spec is None:
            raise QtfError(_NOT_A_DETECTOR.format(model))
        spec = deployment.spec.with_sweeps(sweeps)
        backend = choose_backend(deployment, device or "cpu")
        reference = load_sensor_reference(deployment)
        detector = Detector(open_session(deployment, backend), spec, freeze_lift=freeze_lift, reference=reference)
        log.info("Running on %s.", detector.backend)
        baseline = open_session(deployment, backend, "fp32") if twin and "fp32" in deployment.graphs else None
        seen = deployment.manifest["seen_scenes"], deployment.manifest["seen_splits"]
        return Opened(detector, *seen, Detector(baseline, spec) if baseline else None)

    # Scoring a results file or a deploy folder need not wait for torch to load.
    from qtempfusion.devices import pick_device
    from qtempfusion.models.checkpoint import TINY, Checkpoint
    from qtempfusion.workflow import run as runs
    from qtempfusion.workflow.detector_task import DetectorTask
    from qtempfusion.workflow.quantized import Quantized
    from qtempfusion.workflow.sources import load_model
    from qtempfusion.workflow.task import TorchRunner

    opened = model
    if not isinstance(model, Quantized):
        opened = runs.load(model, device=device) if model != TINY and Path(model).is_dir() else load_model(str(model))
    if isinstance(opened, Checkpoint):
        runner = TorchRunner(opened.model.to(pick_device(device)), strict=True)
        detector = Detector(runner, opened.model.config.spec.with_sweeps(sweeps), freeze_lift=freeze_lift)
        return Opened(detector, opened.provenance.scenes, opened.provenance.splits)
    if isinstance(opened, Quantized) and isinstance(task := opened.task, DetectorTask):
        spec = task.spec.with_sweeps(sweeps)
        detector = Detector(TorchRunner(opened.model, strict=True), spec, freeze_lift=freeze_lift)
        in_float = Detector(TorchRunner(opened.model, in_float=True), spec) if twin else None
        return Opened(detector, task.seen_scenes, task.checkpoint.provenance.splits, in_float)
    raise QtfError(_NOT_A_DETECTOR.format(model if isinstance(model, str | Path) else "this"))


def detections(detector: Detector, data: Dataroot, scenes: Sequence[Scene]) -> Iterator[tuple[str, Found]]:
    """Each sample once and in order, on every rank. The ranks share the scenes out."""

    def play(scene: Scene) -> list[tuple[str, Found]]:
        return [(sample, detector(frame)) for sample, frame in data.frames(scene.samples, detector.spec)]

    results = (pair for pairs in ranks.mapped(play, scenes) for pair in pairs)
    return track(results, "Detecting", sum(len(scene.samples) for scene in scenes))
