"""`qtf qat`."""

import copy
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from qtempfusion.devices import pick_device
from qtempfusion.errors import QtfError, as_qtf_errors
from qtempfusion.locking import exclusive
from qtempfusion.models.checkpoint import TINY
from qtempfusion.progress import track
from qtempfusion.training.journal import Journal, OtherSettings, discard
from qtempfusion.training.loading import worker_count
from qtempfusion.training.loop import Recipe, batch_size_or
from qtempfusion.workflow import run as runs
from qtempfusion.workflow.budget import selection_scores, within_budget
from qtempfusion.workflow.calibrate import calibrate_task
from qtempfusion.workflow.module_task import ModuleTask
from qtempfusion.workflow.quantized import CALIBRATED, LATER_QAT, QAT, Quantized, Training
from qtempfusion.workflow.settings import Sources
from qtempfusion.workflow.sources import anchored, fingerprint
from qtempfusion.workflow.stored_samples import OfflineDetectorTask, OfflineTask
from qtempfusion.workflow.task import StageScore, Task, TorchRunner, add_row_alignment
from qtempfusion.workflow.tasks import open_task
from qtf_calibration import ranks
from qtf_calibration.arithmetic import top_level
from qtf_calibration.model import QuantizedModel
from qtf_calibration.training import Trainer, fine_tune, lr_for_width

log = logging.getLogger(__name__)

_RESUME_FILE = "qat.resume"


@as_qtf_errors()
def qat(
    quantized: Quantized | Path | str,
    data: Any = None,
    *,
    val_data: Any = None,
    loss: Any = None,
    metric: Any = None,
    bits: int | None = None,
    steps: int = 150,
    batch_size: int | None = None,
    lr: float | None = None,
    seed: int = 0,
    device: str | None = None,
    workers: int | None = None,
) -> Quantized:
    """Fine-tune a calibrated model, or a run folder's, and return the better of the two. The given one is unchanged.

    It trains on the task loss plus distillation from the float model, or on distillation alone without labels.
    `data`, `val_data`, `loss` and `metric` default to the calibration's. Other `bits` calibrate again first.
    A step takes `batch_size` frames, or batches of your data, over all ranks: by default one each. With a run folder,
    the same call resumes after an interruption.
    """
    recipe = Recipe(steps, batch_size_or(batch_size, 1), 1.0 if lr is None else lr, seed).checked()
    if not steps:
        raise QtfError("--steps must be positive.")
    if bits is not None:
        top_level(bits)
    given = {"data": data, "val_data": val_data, "loss": loss, "metric": metric}
    with exclusive(quantized.run if isinstance(quantized, Quantized) else Path(quantized)):
        start = quantized if isinstance(quantized, Quantized) else runs.load(quantized, device=device, trained=False)
        return _qat(start, given, bits, recipe, lr is None, device, workers)


def _qat(
    start: Quantized,
    given: dict[str, Any],
    bits: int | None,
    recipe: Recipe,
    usual_lr: bool,
    device: str | None,
    workers: int | None,
) -> Quantized:
    given = {key: value for key, value in given.items() if _is_new(value, getattr(start.sources, key))}
    sources, task, settings = replace(start.sources, **given), start.task, start.report.settings
    if start.run:
        sources.named()
        runs.require_writable(start.run, replace(sources, model=sources.model or TINY))
    if isinstance(task, OfflineTask):
        if "data" not in given:
            raise QtfError(
                f"qat needs the run's data: give its new path with --data. It cannot be opened: {task.reason}"
            )
        # What `given` does not replace may be gone too.
        sources = replace(sources, **{key: None for key in ("val_data", "loss", "metric") if key not in given})
    if given:
        task = _reopened(start, sources)
    if bits is not None and bits != settings.bits:
        log.info("The model was calibrated for %d bits: calibrating again for %d.", settings.bits, bits)
        settings = settings.model_copy(update={"bits": bits})
        source = (task, sources) if isinstance(start.task, OfflineTask) else (start.task, start.sources)
        start = calibrate_task(*source, settings, start.run, device or str(start.model.device))

    model = start.model_on(pick_device(device) if device else start.model.device)
    if not model.int8_share:
        raise QtfError("Every layer is in float, so there is nothing to fine-tune. Loosen the accuracy budget.")
    recipe = recipe._replace(lr=lr_for_width(task.qat_lr, settings.bits)) if usual_lr else recipe
    # The result must beat the best model so far, which in a run directory may be an earlier QAT's.
    earlier = None if start.report.training else runs.read_fine_tuned_state(start)
    best_report, best_state = earlier or (start.report, start.model.state())
    model.restore(best_state)
    reference, before = selection_scores(model, task)
    model.restore(start.model.state())
    losses = _train(model, task, recipe, worker_count(workers, model.device), start, sources)
    _, after = selection_scores(model, task)
    kept = _merit(after) > _merit(before) and within_budget(reference, after, settings)
    stage = LATER_QAT if best_report.fine_tuned and not kept else QAT
    stages = {stage: TorchRunner(model)}
    if not kept:
        model = copy.deepcopy(model)
        model.restore(best_state)

    scores = {name: score for name, score in best_report.scores.items() if name != LATER_QAT}
    if sources.val_data is not start.sources.val_data or sources.metric is not start.sources.metric:
        scores = {}  # those from other held-out data would not belong in one table with the new ones
    if not scores and not kept:
        stages = {best_report.final_stage: TorchRunner(model)} | stages
    training = Training(
        **recipe._asdict(),
        losses=losses,
        selection={"earlier QAT" if best_report.fine_tuned else CALIBRATED: before, QAT: after},
        held_out=task.has("selection"),
        kept=kept,
        follows_qat=best_report.fine_tuned,
    )
    update = {"training": training, "scores": scores | task.evaluate(model, stages, "test")}
    report = start.report.model_copy(update=update)
    result = Quantized(model, task, sources, report, start.run, start.example, start.calibration_id)
    runs.save(result)
    if run := start.run:
        discard(run / _RESUME_FILE)
    return result


def _train(
    model: QuantizedModel, task: Task, recipe: Recipe, workers: int, start: Quantized, sources: Sources
) -> list[float]:
    trainer = Trainer(model, task.objective, recipe.steps, recipe.lr, recipe.batch_size // ranks.size())
    lessons = task.lessons(model, recipe.seed, recipe.batch_size, workers)
    if start.run is None:
        fine_tune(trainer, lessons.from_step(0), progress=track)
        return trainer.losses
    facts = {"start": fingerprint(model.state()), **sources.named()}
    with Journal(start.run / _RESUME_FILE, start.run / "logs", recipe._asdict() | facts, lessons.states) as journal:
        try:
            if stored := journal.resume():
                trainer.restore(*stored)
        except OtherSettings:
            log.info("The unfinished QAT in %s had other settings: starting anew.", start.run)
        record = partial(journal.record, trainer.losses, trainer.state)
        fine_tune(trainer, lessons.from_step(len(trainer.losses)), progress=track, after_step=record)
    return trainer.losses


def _reopened(start: Quantized, sources: Sources) -> Task:
    """The same model with other data or functions, or a detector with its dataroot at a new path."""
    if isinstance(start.task, OfflineDetectorTask):
        sources = replace(sources, model=start.task.checkpoint)
        return open_task(sources, start.report.settings, start.run, start.task.stored_roles)
    if not isinstance(start.task, ModuleTask):
        raise QtfError("The detector is fine-tuned on the dataroot that calibrated it. Calibrate again to change it.")
    task = open_task(replace(sources, model=start.task.whole), start.report.settings, start.run)
    assert isinstance(task, ModuleTask)
    task.inherit(start.task)
    add_row_alignment(task, start.model)
    return task


def _is_new(source: Any, earlier: Any) -> bool:
    if isinstance(source, str | Path) and isinstance(earlier, str | Path):
        return anchored(str(source)) != anchored(str(earlier))
    return source is not None and source is not earlier


def _merit(score: StageScore) -> tuple[float, float]:
    """The metric, or without labels the agreement, and where that ties or is absent, the SNR."""
    return (score.agreement if score.metric is None else score.metric) or 0.0, score.snr or 0.0
