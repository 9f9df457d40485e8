"""The commands that import a detector, make data for it, run it and score it."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import qtempfusion
from qtempfusion.cli import printing
from qtempfusion.cli.options import ClassMap, Dataroot, FreezeLift, Json, ModelDevice, Seed, Split, Sweeps

_MODEL_HELP = "A checkpoint or `tiny` (float), a run folder (simulated int8) or a deploy folder (as deployed)."


def simulate(
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The dataroot to make.")],
    scenes: Annotated[int, Option(help="The last fifth are the split `val`.")] = 10,
    frames: Annotated[int, Option(help="Keyframes per scene, two a second. Each takes about 5 MB.")] = 20,
    image_width: Annotated[int, Option(help="Pixels. Images are 16:9.")] = 400,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Write a seeded, simulated driving dataset in the nuScenes format."""
    qtempfusion.simulate(output, scenes=scenes, frames=frames, seed=seed, image_width=image_width)
    if as_json:
        printing.as_json({"dataroot": str(output), "scenes": scenes, "samples": scenes * frames})
    else:
        print(f"Wrote {scenes} simulated scenes of {frames} keyframes to {output}.")


def infer(
    model: Annotated[str, Option(metavar="M", help=_MODEL_HELP)],
    data: Dataroot,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The submission to write.")],
    split: Split = None,
    sweeps: Sweeps = None,
    device: ModelDevice = None,
    freeze_lift: FreezeLift = False,
    show: Annotated[bool, Option("--show", help="Also draw each frame, into FILE.pictures.")] = False,
    as_json: Json = False,
) -> None:
    """Detect objects in a split, or in every sample, and write a nuScenes submission; or occupancy, as a folder."""
    from qtempfusion.workflow.inference import stream
    from qtf_engines.boxes import Boxes

    pictures = Path(f"{output}.pictures") if show else None
    results = stream(
        model, data, output, split=split, sweeps=sweeps, device=device, freeze_lift=freeze_lift, show=pictures
    )
    counts = [len(found) if isinstance(found, Boxes) else None for _, found in results]
    boxes = None if None in counts else sum(filter(None, counts))
    if as_json:
        drawn = {"pictures": str(pictures)} if show else {}
        printing.as_json({"results": str(output), "samples": len(counts), "boxes": boxes, **drawn})
    else:
        what, drawn_to = "occupancy" if boxes is None else f"{boxes} boxes", f", and pictures to {pictures}" * show
        print(f"Wrote {what} for {len(counts)} samples to {output}{drawn_to}.")


def evaluate(
    data: Dataroot,
    results: Annotated[Path | None, Option(metavar="FILE", help="A submission, as .json or .json.gz.")] = None,
    model: Annotated[str | None, Option(metavar="M", help=_MODEL_HELP)] = None,
    against: Annotated[
        str | None, Option(metavar="M", help="A second model or submission, for an interval of the difference.")
    ] = None,
    split: Split = None,
    sweeps: Sweeps = None,
    class_map: ClassMap = None,
    official: Annotated[bool, Option("--official", help="Let nuscenes-devkit score a whole split.")] = False,
    device: ModelDevice = None,
    freeze_lift: FreezeLift = False,
    as_json: Json = False,
) -> None:
    """Give mAP, NDS and the five error terms of a submission or a model; or for occupancy, IoU and mIoU."""
    options = dict(locals())
    del options["as_json"]
    evaluation = qtempfusion.evaluate(**options)
    if as_json:
        printing.as_json(evaluation.summary())
    else:
        printing.evaluation(evaluation)


def import_checkpoint(
    files: Annotated[list[Path], Argument(help="mmdetection3d's .pth file, or CUDA-CenterPoint's two .onnx files.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The checkpoint to write.")],
    temporal: Annotated[
        bool, Option("--temporal", help="Add the temporal state, idle until it is fine-tuned.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Convert mmdetection3d's BEVFusion or CenterPoint-pillar, or NVIDIA's CenterPoint-voxel."""
    result = qtempfusion.import_checkpoint(files, output, temporal=temporal)
    if as_json:
        printing.as_json(vars(result) | {"checkpoint": str(output)})
        return
    print(f"Wrote {result.architecture}{' with a temporal state' * temporal} to {output}. No key was missing.")
    if result.unexpected_keys:
        print(f"Unexpected keys, which belong to no part of it and were left out: {', '.join(result.unexpected_keys)}")


COMMANDS: dict[str, Callable[..., None]] = {
    "import": import_checkpoint,
    "infer": infer,
    "eval": evaluate,
    "simulate": simulate,
}
