"""`qtf calibrate`."""

import copy
import logging
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from qtempfusion.data.classes import GivenClassMap, read_class_map
from qtempfusion.data.splits import Split
from qtempfusion.devices import pick_device
from qtempfusion.errors import QtfError, as_qtf_errors, validating
from qtempfusion.locking import exclusive
from qtempfusion.models.checkpoint import TINY
from qtempfusion.progress import track
from qtempfusion.workflow import run as runs
from qtempfusion.workflow.amax_files import read_amax
from qtempfusion.workflow.budget import meet_budget
from qtempfusion.workflow.detector_task import DetectorTask
from qtempfusion.workflow.module_task import ModuleTask
from qtempfusion.workflow.quantized import CALIBRATED, MAX_MIN, Origin, Quantized, Report, instrument
from qtempfusion.workflow.settings import Settings, Sources
from qtempfusion.workflow.sources import fingerprint
from qtempfusion.workflow.task import FP16, Task, TorchRunner, create_fp16_runner
from qtempfusion.workflow.tasks import open_task
from qtf_calibration import calibration, ranks
from qtf_calibration.amax import ranges_from_amax

log = logging.getLogger(__name__)


@as_qtf_errors()
def calibrate(
    model: Any = None,
    data: Any = None,
    *,
    val_data: Any = None,
    loss: Any = None,
    metric: Any = None,
    bits: int = 8,
    frames: int | None = None,
    search: bool = True,
    ranges: Literal["max-min", "percentile", "mse"] = "max-min",
    outliers: bool = True,
    rounding: bool = True,
    attention: bool = False,
    keep_float: Sequence[str] | str = (),
    float_budget: float = 0.03,
    max_drop: float | None = None,
    min_snr: float | None = None,
    submodule: str | None = None,
    amax: Any = None,
    class_map: GivenClassMap = None,
    split: Split | None = None,
    sweeps: int | None = None,
    seed: int = 0,
    device: str | None = None,
    run: Path | str | None = None,
) -> Quantized:
    """Quantize a copy of `model`, with ranges from `data`.

    Args:
        model: A module, a checkpoint's path, `timm:NAME` or `file.py:function`. None is the built-in detector.
        data: An iterable of batches, an `.npz` file or `file.py:function`; for qtf's detector, a dataroot.
        val_data: Like `data`. Half of it chooses between models, and half gives the reported scores.
        loss: `loss(outputs, target)`, for the grid search and for `qat`.
        metric: `metric(outputs, targets)` on all of a split's batches joined. Higher is better.
        bits: 4 to 8, for weights and activations alike.
        frames: How many samples calibrate: 32 for the detector and 128 for other models by default.
        search: Score the choices on the model's output, compensate rounding and spare noisy layers.
        ranges: Whether to clip each range further, to the 99.99th percentile or the least squared error.
        outliers: Give channels their own ratios and shifts, folded into neighbouring layers.
        rounding: Compensate rounding errors in the weights and biases.
        attention: Also quantize the attention products that TensorRT can fuse in int8.
        keep_float: Module paths, with `*` and `?`, to leave in float.
        float_budget: The share of multiply-adds that may stay in float to spare the noisiest layers.
        max_drop: Return layers to float until the metric is within this of the float model's.
        min_snr: Return layers to float until the outputs have this signal-to-noise ratio, in decibels.
        submodule: Quantize this part alone, on the inputs that it gets inside the model.
        amax: pytorch-quantization's state dict or its file, as starting ranges.
        class_map: From a dataroot's categories to detection classes, or a JSON file of that.
        split: The dataroot's scenes to use, for calibration and for the held-out scores. By default all.
        sweeps: The number of LiDAR sweeps in a frame, for the calibration and the export. By default the model's.
        run: A folder to store the result in. Model, data and functions must then be given by name.
    """
    given: dict[str, Any] = locals() | {"keep_float": (keep_float,) if isinstance(keep_float, str) else keep_float}
    given["class_map"] = read_class_map(class_map)
    given["split"] = str(split) if isinstance(split, Path) else split
    with validating("An option"):
        settings = Settings(**{name: given[name] for name in Settings.model_fields})
    sources, folder = Sources(model, data, val_data, loss, metric, amax), None if run is None else Path(run)
    pick_device(device)
    if folder:
        sources.named()
    if model is None:
        log.info("No model was given: using the built-in demo detector%s.", "" if data else " on a simulated drive")
    with exclusive(folder):
        if folder:
            runs.require_writable(folder, sources)
        return calibrate_task(open_task(sources, settings, folder), sources, settings, folder, device)


def calibrate_task(task: Task, sources: Sources, settings: Settings, run: Path | None, device: str | None) -> Quantized:
    has_selection_metric = task.has_held_out_labels("selection") if isinstance(task, DetectorTask) else task.has_metric
    if settings.max_drop is not None and not (has_selection_metric and task.has("selection")):
        raise QtfError(
            "--max-drop needs a metric and selection data: --metric with two or more batches of --val-data, "
            "or a labelled dataroot with scenes that the model was not trained on. Without them, use --min-snr."
        )
    reports_scores = task.has("test")  # reads the validation data, so that a fault in it shows before the long work
    model = instrument(task, settings, pick_device(device))
    if isinstance(task, ModuleTask):
        task.check_capture(model)
    log.info("Captured %d layers; inputs: %s.", len(model.layers), ", ".join(model.signature.inputs.names))
    for pattern in (*settings.keep_float, *(task.fragile if settings.float_budget else ())):
        model.keep_float(pattern)
    if not model.int8_share:
        raise QtfError("--keep-float matches every layer, which leaves nothing to quantize.")
    start = {"amax": ranges_from_amax(model, read_amax(sources.amax))} if sources.amax is not None else None
    findings, make_plain = calibration.calibrate(
        model, task.calibration, task.objective, settings.options, start=start, progress=track
    )
    meet_budget(model, task, settings)

    scores = {}
    if reports_scores:
        baseline, model = model, copy.deepcopy(model)
        make_plain()
        stages = {MAX_MIN: TorchRunner(baseline), CALIBRATED if settings.search else "calibrated": TorchRunner(model)}
        scores = task.evaluate(model, {FP16: create_fp16_runner(model), **stages}, "test")
    demo = sources.model is None or sources.model == TINY
    report = Report(
        settings=settings,
        demo=demo,
        origin=Origin.describe(sources),
        findings=findings,
        calibration_hash=fingerprint(model.state()),
        scores=scores,
    )
    example = None if isinstance(task, DetectorTask) else task.example
    result = Quantized(model, task, sources, report, run, example, ranks.on_first(lambda: uuid.uuid4().hex))
    runs.save(result)
    return result
