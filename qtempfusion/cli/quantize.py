"""The commands that quantize and export."""

from enum import StrEnum
from typing import Annotated, Any

from typer import Exit, Option

import qtempfusion
from qtempfusion.cli import printing
from qtempfusion.cli.options import (
    DEFAULT_RUN,
    ClassMap,
    Device,
    Json,
    Loss,
    Metric,
    Run,
    SaveAmax,
    Seed,
    Split,
    Sweeps,
    ValData,
    Workers,
)
from qtempfusion.outputs import OutputKind, require_replaceable
from qtf_calibration import ranks


class Ranges(StrEnum):
    MAX_MIN = "max-min"
    PERCENTILE = "percentile"
    MSE = "mse"


def demo(run: Run = DEFAULT_RUN) -> None:
    """Run calibrate, qat, export --trt, verify and report on the built-in detector and a simulated drive."""
    from qtempfusion.workflow.demo import draw_detections

    picture_path = run / "detections.png"
    require_replaceable(picture_path, OutputKind.PICTURE)
    printing.heading("qtf calibrate")
    calibrated = qtempfusion.calibrate(run=run)
    printing.heading("qtf qat --bits 8")
    tuned = qtempfusion.qat(calibrated, bits=8)
    printing.heading("qtf export --trt")
    exported = qtempfusion.export(tuned, trt=True)
    printing.heading("qtf verify")
    verdict = qtempfusion.verify(run, source=tuned)
    printing.heading("qtf report")
    page, picture = (
        qtempfusion.report(tuned, verdict=verdict),
        draw_detections(tuned, exported.folder, picture_path),
    )
    printing.report(exported.report)
    print(f"\n{verdict}\n\nReport:  {page}\nPicture: {picture}")
    printing.exported(exported)
    if verdict.failure:
        raise Exit(1)


def calibrate(
    model: Annotated[
        str | None, Option(metavar="M", help="A checkpoint, timm:NAME or FILE.py:F. Default: the built-in detector.")
    ] = None,
    data: Annotated[
        str | None, Option(metavar="D", help="A dataroot, an .npz file or FILE.py:F. Default: a simulated drive.")
    ] = None,
    run: Run = DEFAULT_RUN,
    bits: Annotated[int, Option(min=4, max=8, help="For weights and activations.")] = 8,
    frames: Annotated[int | None, Option(min=1, help="Samples to use. Default: 32 frames, or 128 samples.")] = None,
    search: Annotated[bool, Option(help="Grid search and refinements, scored on the model's output.")] = True,
    ranges: Annotated[Ranges, Option(help="How far each range reaches.")] = Ranges.MAX_MIN,
    outliers: Annotated[bool, Option(help="Fold per-channel ratios and shifts into neighbouring layers.")] = True,
    rounding: Annotated[bool, Option(help="Compensate rounding errors in weights and biases.")] = True,
    attention: Annotated[bool, Option(help="Quantize attention products where TensorRT fuses them.")] = False,
    keep_float: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Leave these modules in float. May be repeated.")
    ] = None,
    float_budget: Annotated[
        float, Option(min=0, max=1, help="Share of multiply-adds that may stay in float for the noisiest layers.")
    ] = 0.03,
    max_drop: Annotated[
        float | None, Option(min=0, help="Return layers to float until the metric is this close.")
    ] = None,
    min_snr: Annotated[float | None, Option(metavar="DB", help="The same, for the outputs' signal to noise.")] = None,
    submodule: Annotated[str | None, Option(metavar="NAME", help="Quantize this part of the model alone.")] = None,
    amax: Annotated[str | None, Option(metavar="FILE", help="Starting ranges from pytorch-quantization.")] = None,
    class_map: ClassMap = None,
    split: Split = None,
    sweeps: Sweeps = None,
    save_amax: SaveAmax = None,
    val_data: ValData = None,
    loss: Loss = None,
    metric: Metric = None,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Find int8 ranges for a model: max-min, outlier channels, then a grid search."""
    options: dict[str, Any] = locals() | {"keep_float": keep_float or (), "ranges": ranges.value}
    del options["save_amax"], options["as_json"]
    if save_amax:
        require_replaceable(save_amax, OutputKind.RANGES, [model, data, val_data, amax])
    _finish(qtempfusion.calibrate(**options), save_amax, as_json, "qtf qat, or qtf export --trt")


def qat(
    bits: Annotated[int | None, Option(min=4, max=8, help="Calibrates again if it differs from the run's.")] = None,
    run: Run = DEFAULT_RUN,
    steps: Annotated[int, Option(min=1, help="After an interruption, the same command resumes.")] = 150,
    batch_size: Annotated[int | None, Option(help="Frames or batches a step. Default: one per process.")] = None,
    lr: Annotated[float | None, Option(help="Peak learning rate. The default grows as the bits fall.")] = None,
    data: Annotated[str | None, Option(metavar="D", help="Other data for your own model, or a moved dataroot.")] = None,
    val_data: ValData = None,
    loss: Loss = None,
    metric: Metric = None,
    save_amax: SaveAmax = None,
    seed: Seed = 0,
    device: Device = None,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Fine-tune the calibrated model, and keep the better of the two."""
    options = dict(locals())
    del options["run"], options["save_amax"], options["as_json"]
    if save_amax:
        require_replaceable(save_amax, OutputKind.RANGES, [data, val_data])
    _finish(qtempfusion.qat(run, **options), save_amax, as_json, "qtf export --trt")


def _finish(quantized: Any, save_amax: Any, as_json: bool, next_step: str) -> None:
    if save_amax and not ranks.rank():
        qtempfusion.save_amax(quantized, save_amax)
    if as_json:
        printing.as_json(quantized.report.model_dump(mode="json"))
    else:
        printing.report(quantized.report)
        print(f"Saved in {quantized.run}. Next: {next_step}.")
