"""The run directory, which carries the work from one command to the next.

Each step's result is one file, so it is either all there or not there.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from qtempfusion.archive import read_archive, under, write_archive
from qtempfusion.devices import pick_device
from qtempfusion.errors import QtfError, as_qtf_errors, validating
from qtempfusion.models.checkpoint import TINY, Checkpoint
from qtempfusion.outputs import OutputKind, require_replaceable
from qtempfusion.workflow.detector_task import DetectorTask
from qtempfusion.workflow.module_task import ModuleTask
from qtempfusion.workflow.quantized import Quantized, Report, instrument
from qtempfusion.workflow.settings import Settings, Sources
from qtempfusion.workflow.sources import fingerprint, load_model
from qtempfusion.workflow.stored_samples import (
    OfflineDetectorTask,
    OfflineModuleTask,
    StoredSamples,
    collect_samples,
    decode_batches,
)
from qtempfusion.workflow.task import Task
from qtempfusion.workflow.tasks import open_task
from qtf_calibration import ranks
from qtf_calibration.equivalence import matches_record, record_outputs
from qtf_engines.files import FORMAT, read_json, write_json

log = logging.getLogger(__name__)

CALIBRATED_FILE, QAT_FILE, REPORT_FILE = "calibrated.safetensors", "qat.safetensors", "report.json"
_KIND = "quantized model"


def require_writable(run: Path, sources: Sources) -> None:
    """Raise `QtfError` if calibrating `sources` into `run` would replace a user's file, or a user's run by the demo."""
    for name in (CALIBRATED_FILE, QAT_FILE):
        require_replaceable(run / name, OutputKind.RUN_STATE, vars(sources).values())
    require_replaceable(run / REPORT_FILE, OutputKind.RUN_REPORT, vars(sources).values())
    if sources.model is None and (run / CALIBRATED_FILE).exists():
        try:
            report = read_json(run / REPORT_FILE)
        except (QtfError, OSError):
            report = read_archive(run / CALIBRATED_FILE, _KIND)[0]["report"]
        if not report.get("demo"):
            raise QtfError(
                f"{run} holds a run of your own, which the built-in detector's would replace. "
                f"Give --model (`--model {TINY}` is the built-in one), or choose another directory with --run."
            )


def save(quantized: Quantized) -> None:
    """Into `quantized.run`, if it has one."""
    if run := quantized.run:
        ranks.on_first(lambda: _write(quantized, run))


def _write(quantized: Quantized, run: Path) -> None:
    task, report = quantized.task, quantized.report.model_dump(mode="json")
    header: dict[str, Any] = {
        "sources": quantized.sources.named(),
        "directory": str(run.absolute()),
        "report": report,
        "calibration_id": quantized.calibration_id,
    }
    tensors = {f"quantized/{name}": value for name, value in quantized.model.state().items()}
    if isinstance(task, DetectorTask):
        header |= {"checkpoint": task.checkpoint.header, "roles": task.roles.serialize()}
        tensors |= {f"float/{name}": value for name, value in task.model.state_dict().items()}
    else:
        header["weights"] = fingerprint(task.model.state_dict())
    if not quantized.report.training and (samples := collect_samples(task)):
        if quantized.example:
            record = record_outputs(quantized.model, quantized.example.call)
            tensors |= {f"outputs/{name}": value for name, value in record.items()}
        header["samples"] = samples.header
        tensors |= {f"samples/{name}": value for name, value in samples.tensors.items()}
    write_archive(run / (QAT_FILE if quantized.report.training else CALIBRATED_FILE), _KIND, header, tensors)
    write_json(run / REPORT_FILE, {"format": FORMAT, **report})


@as_qtf_errors()
def load(run: Path | str, *, device: str | None = None, trained: bool = True) -> Quantized:
    """Open a run's latest model: the one from `qat` if that started from the present calibration and `trained`.

    If the run's data cannot be opened, the result can be run and exported, but not fine-tuned or scored.
    """
    run = Path(run)
    if not (run / CALIBRATED_FILE).is_file():
        raise QtfError(f"{run} holds no calibrated model. Run `qtf calibrate` first, or name its folder with --run.")
    header, tensors = calibrated_header, calibrated_tensors = read_archive(run / CALIBRATED_FILE, _KIND)
    if trained and (run / QAT_FILE).exists():
        header, tensors = _read_qat_file(run, header) or (header, tensors)
    with validating(run):
        report = Report.model_validate(header["report"])
    samples = None
    if "samples" in calibrated_header:
        samples = StoredSamples(calibrated_header["samples"], under("samples/", calibrated_tensors))
    sources = _locate_sources(header, run)
    example = None
    if "checkpoint" in header:
        checkpoint = Checkpoint.rebuild(header["checkpoint"], under("float/", tensors), run)
        task = _open_task(checkpoint, sources, report.settings, run, header["roles"], samples)
    else:
        module = load_model(sources.model)
        task = _open_task(module, sources, report.settings, run, None, samples)
        if fingerprint(task.model.state_dict()) != header["weights"]:
            raise QtfError(
                f"The weights of {sources.model} have changed since {run} was calibrated. Run `qtf calibrate` again."
            )
        # `qat` may have had other data, and the calibration's first batch fixes the graph's shapes.
        calibration_sources = replace(_locate_sources(calibrated_header, run), model=module)
        example = (
            decode_batches(samples).calibration[0]
            if samples
            else open_task(calibration_sources, report.settings, run).example
        )
    model = instrument(task, report.settings, pick_device(device), example)
    model.restore(under("quantized/", tensors))
    if example and samples and not matches_record(model, example.call, under("outputs/", calibrated_tensors)):
        raise QtfError(
            f"The code of {sources.model} has changed since {run} was calibrated: with the same weights, it gives "
            "other outputs. Run `qtf calibrate` again."
        )
    return Quantized(model, task, sources, report, run, example, header["calibration_id"])


def on_cpu(source: Quantized | Path | str) -> Quantized:
    """A model or a run folder's, where it is exported and checked."""
    if not isinstance(source, Quantized):
        return load(source, device="cpu")
    return source if source.model.device.type == "cpu" else source.with_model(source.model_on(pick_device("cpu")))


def read_fine_tuned_state(start: Quantized) -> tuple[Report, dict[str, Tensor]] | None:
    """Return the report and the state of the QAT result that the run of the calibrated model `start` has kept."""
    if start.run is None or not (start.run / QAT_FILE).exists():
        return None
    header, tensors = read_archive(start.run / QAT_FILE, _KIND)
    with validating(start.run):
        report = Report.model_validate(header["report"])
    is_current = header["calibration_id"] == start.calibration_id
    return (report, under("quantized/", tensors)) if is_current and report.fine_tuned else None


def _read_qat_file(run: Path, calibrated_header: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
    header, tensors = read_archive(run / QAT_FILE, _KIND)
    if header["calibration_id"] == calibrated_header["calibration_id"]:
        return header, tensors
    log.warning("Calibration was redone after QAT, so the calibrated model is used. Run `qtf qat` again.")
    return None


def _locate_sources(header: dict[str, Any], run: Path) -> Sources:
    return Sources(**header["sources"]).relocate(Path(header.get("directory", run.absolute())), run.absolute())


def _open_task(
    model: Checkpoint | nn.Module,
    sources: Sources,
    settings: Settings,
    run: Path,
    roles: Any,
    samples: StoredSamples | None,
) -> Task:
    try:
        task = open_task(replace(sources, model=model), settings, run, roles)
        if isinstance(task, ModuleTask):
            task.restore_held_out(decode_batches(samples).held_out if samples else [])
        task.has("test")
        task.example  # noqa: B018 (reads the data)
    except Exception as error:  # a user's data function raises anything when its files are gone
        if samples is None:
            raise
        log.warning("The run's data cannot be opened, so the samples stored in the run are used: %s", error)
        if isinstance(model, Checkpoint):
            return OfflineDetectorTask(model, settings.sweeps, roles, samples, str(error))
        return OfflineModuleTask(model, settings.submodule, samples, str(error))
    return task
