"""The commands that make a deploy folder, check it, time it and report on it."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Exit, Option

import qtempfusion
from qtempfusion.cli import printing
from qtempfusion.cli.options import DEFAULT_RUN, Device, Json, Run
from qtempfusion.errors import QtfError
from qtf_engines.quality import MIN_AGREEMENT, MIN_SNR
from qtf_export.targets import TARGETS

Folder = Annotated[Path, Option("--run", metavar="DIR", help="A run folder, or a deploy folder.")]


class Precision(StrEnum):
    FP32 = "fp32"
    FP16 = "fp16"


class Examples(StrEnum):
    REAL = "real"
    SYNTHETIC = "synthetic"


def export(
    trt: Annotated[bool, Option("--trt", help="Also build the engine, or for a vehicle check that it builds.")] = False,
    target: Annotated[str, Option(metavar="T", help=f"Where it will run: {', '.join(TARGETS)}.")] = "desktop",
    precision: Annotated[Precision, Option(help="The type of what is not int8.")] = Precision.FP16,
    capacity: Annotated[
        list[str] | None,
        Option(metavar="NAME=ROWS", help="Another length for one of the detector's tables. May be repeated."),
    ] = None,
    baselines: Annotated[bool, Option(help="Also write the unquantized model in fp16 and fp32, for bench.")] = True,
    examples: Annotated[
        Examples, Option(help="What verify runs: reduced calibration samples, or no recorded data.")
    ] = Examples.REAL,
    min_agreement: Annotated[float, Option(help="Refuse a detector that agrees less with float.")] = MIN_AGREEMENT,
    min_snr: Annotated[float, Option(metavar="DB", help="Refuse a model with a noisier output.")] = MIN_SNR,
    run: Run = DEFAULT_RUN,
    as_json: Json = False,
) -> None:
    """Write the run's model to DIR/deploy: Q/DQ ONNX, linted and checked, with its runtime."""
    rows = dict(map(_capacity, capacity or ()))
    exported = qtempfusion.export(
        run,
        trt=trt,
        target=target,
        precision=cast(Any, precision.value),
        capacity=rows,
        baselines=baselines,
        examples=cast(Any, examples.value),
        min_agreement=min_agreement,
        min_snr=min_snr,
    )
    if as_json:
        printing.as_json({"folder": str(exported.folder), **exported.manifest})
    else:
        printing.report(exported.report)
        printing.exported(exported)


def verify(
    run: Folder = DEFAULT_RUN,
    min_agreement: Annotated[
        float | None, Option(help="The least agreement with float. Default: the export's.")
    ] = None,
    min_snr: Annotated[float | None, Option(metavar="DB", help="The least SNR. Default: the export's.")] = None,
    as_json: Json = False,
) -> None:
    """Run the same frames through every stage, and name the first stage and layer that diverge."""
    verdict = qtempfusion.verify(run, min_agreement=min_agreement, min_snr=min_snr)
    printing.as_json(verdict.summary()) if as_json else print(verdict)
    if verdict.failure:
        raise Exit(1)


def bench(
    run: Folder = DEFAULT_RUN,
    backend: Annotated[str | None, Option(help="tensorrt, cuda or cpu. Default: the first that works here.")] = None,
    frames: Annotated[int | None, Option(min=1, help="Default: 200, or as many as take ten seconds.")] = None,
    as_json: Json = False,
) -> None:
    """Time pre-processing, copies, network and decoding, in int8, fp16 and fp32."""
    timings = qtempfusion.bench(run, backend=backend, frames=frames)
    printing.as_json(timings.summary()) if as_json else print(timings)


def report(
    run: Run = DEFAULT_RUN,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Default: DIR/report.html.")] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Write one self-contained HTML page on the run: the verdict, scores, sensitive layers and changed frames."""
    path = qtempfusion.report(run, output, device=device)
    printing.as_json({"report": str(path)}) if as_json else print(f"Wrote {path}.")


def _capacity(text: str) -> tuple[str, int]:
    name, _, rows = text.partition("=")
    try:
        return name.strip(), int(rows)
    except ValueError as error:
        raise QtfError(f"--capacity takes NAME=ROWS, such as pillars=30000, not '{text}'.") from error
