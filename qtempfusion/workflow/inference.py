"""`qtf infer`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from qtempfusion.data.dataroot import Dataroot, samples_of
from qtempfusion.data.occupancy import write_occupancy
from qtempfusion.data.splits import Split
from qtempfusion.data.submission import submission_writer
from qtempfusion.data.usable import usable
from qtempfusion.errors import QtfError, as_qtf_errors
from qtempfusion.outputs import OutputKind, require_replaceable
from qtempfusion.workflow.opening import detections, open_detector
from qtf_calibration import ranks
from qtf_engines.decoding import Found
from qtf_engines.files import staged
from qtf_engines.spec import OccupancyHead, Spec

_MAX_PICTURES = 2000


@as_qtf_errors()
def infer(
    model: Any,
    data: Path | str,
    output: Path | str | None = None,
    *,
    split: Split | None = None,
    sweeps: int | None = None,
    device: str | None = None,
    freeze_lift: bool = False,
    show: Path | str | None = None,
) -> dict[str, Any]:
    """Global boxes, or each voxel's class, by sample token, for a split or every sample.

    `output` takes them as a nuScenes submission, or as a folder of SurroundOcc's files. `show` is a folder for a
    picture of each frame, in which a quantized model is drawn beside the float one. `sweeps` replaces the model's
    number of merged LiDAR sweeps.
    """
    return dict(
        stream(model, data, output, split=split, sweeps=sweeps, device=device, freeze_lift=freeze_lift, show=show)
    )


def stream(
    model: Any,
    data: Path | str,
    output: Path | str | None,
    *,
    split: Split | None,
    sweeps: int | None,
    device: str | None,
    freeze_lift: bool,
    show: Path | str | None,
) -> Iterator[tuple[str, Found]]:
    """`infer`, keeping nothing in memory. The output appears once the last sample has been taken."""
    dataroot = Dataroot(data, split=split)
    if output is not None and not Path(output).is_dir():
        require_replaceable(Path(output), OutputKind.SUBMISSION, [model, split])
    scenes = dataroot.split(split)
    opened = open_detector(model, device, sweeps=sweeps, freeze_lift=freeze_lift, twin=bool(show))
    spec = opened.detector.spec
    scenes = usable(dataroot, scenes, spec, with_labels=False).scenes
    results = detections(opened.detector, dataroot, scenes)
    if show and (count := len(samples_of(scenes))) > _MAX_PICTURES:
        raise QtfError(f"--show draws up to {_MAX_PICTURES} frames, not {count}. Name some scenes with --split.")
    if show and not ranks.rank():
        from qtempfusion.reporting.frames import shown

        results = shown(results, opened.in_float, dataroot, scenes, spec, Path(show))
    yield from results if output is None or ranks.rank() else _written(results, Path(output), dataroot, spec)


def _written(results: Iterable[Any], output: Path, data: Dataroot, spec: Spec) -> Iterator[tuple[str, Found]]:
    if isinstance(spec.head, OccupancyHead):
        if output.exists() and (output.is_file() or any(output.iterdir())):
            raise QtfError(f"Occupancy is written as a new folder, and {output} exists. Choose another, or remove it.")
        with staged(output) as draft:
            for sample, voxels in results:
                write_occupancy(data.occupancy_file(sample, draft), voxels, spec.head)
                yield sample, voxels
    elif output.is_dir():
        raise QtfError(f"{output} is a folder. Name the file to write, such as {output / 'results.json'}.")
    else:
        with submission_writer(output, spec) as write:
            for sample, boxes in results:
                write(sample, boxes)
                yield sample, boxes
