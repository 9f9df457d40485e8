"""The commands that train."""

from enum import StrEnum
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from typer import Option

import qtempfusion
from qtempfusion.cli import printing
from qtempfusion.cli.options import ClassMap, Dataroot, Device, Json, Seed, Split, Workers

Output = Annotated[Path, Option("--output", "-o", metavar="FILE", help="The checkpoint to write.")]
Steps = Annotated[int, Option(min=0, help="0 writes the untrained model.")]
Cameras = Annotated[str | None, Option(metavar="A,B", help="The cameras' names, if they are not nuScenes' six.")]
_PARTS = "voxels, depth, queries, tasks, deformable, self-attention, camera-only, lidar-only"


class SqsMode(StrEnum):
    ENCODER = "encoder"
    SHARED = "shared"
    FULL = "full"


def pretrain(
    data: Dataroot,
    output: Output,
    preset: Annotated[str, Option(help="tiny, base or a configuration file.")] = "tiny",
    cameras: Cameras = None,
    gaussians: Annotated[int | None, Option(help="Queries. Default: 3,200 in tiny and 25,600 in base.")] = None,
    split: Split = None,
    steps: Steps = 2000,
    batch_size: Annotated[int | None, Option(help="Frames per step, over all processes. Default: one each.")] = None,
    lr: Annotated[float, Option(help="Peak learning rate.")] = 3e-3,
    seed: Seed = 0,
    device: Device = None,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Pre-train the image encoder with SQS, without labels. After an interruption, the same command resumes."""
    options = dict(locals())
    del options["as_json"]
    result = qtempfusion.pretrain(**options)
    _finish(result, as_json, picture=str(result.picture))


def train(
    data: Dataroot,
    output: Output,
    preset: Annotated[
        str | None,
        Option(
            help=f"tiny (the default) or base, then +PART for any of {_PARTS}; or +sparse or +occupancy; "
            "or a .toml or .json file of changes to one."
        ),
    ] = None,
    cameras: Cameras = None,
    sqs: Annotated[Path | None, Option(metavar="FILE", help="Start from what `qtf pretrain` wrote.")] = None,
    sqs_mode: Annotated[
        SqsMode, Option(help="encoder loads its backbone and neck; the others add query interaction.")
    ] = SqsMode.ENCODER,
    init: Annotated[str | None, Option(metavar="FILE", help="Start from this checkpoint, or from `tiny`.")] = None,
    split: Split = None,
    class_map: ClassMap = None,
    steps: Steps = 2000,
    batch_size: Annotated[int | None, Option(help="Frames per step, over all processes. Default: 4.")] = None,
    lr: Annotated[
        float | None,
        Option(help="Peak learning rate. Default: 4e-3, 1e-4 with --init alone, or 1e-3 with both it and a change."),
    ] = None,
    seed: Seed = 0,
    device: Device = None,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Train a detector or an occupancy model. After an interruption, the same command resumes."""
    options: dict[str, Any] = locals() | {"sqs_mode": sqs_mode.value}
    del options["as_json"]
    _finish(qtempfusion.train(**options), as_json)


def _finish(result: Any, as_json: bool, **files: str) -> None:
    """The losses are means over the first and the last twentieth of the steps."""
    losses, files = result.losses, {"checkpoint": str(result.checkpoint), **files}
    span = max(len(losses) // 20, 1)
    start, end = (fmean(part) if part else None for part in (losses[:span], losses[-span:]))
    if as_json:
        printing.as_json({**files, "steps": len(losses), "loss_start": start, "loss_end": end})
    else:
        print(
            f"Wrote {' and '.join(files.values())}."
            + (f" The loss went from {start:.2f} to {end:.2f}." if losses else "")
        )
