"""Pictures of what one or two forms of a model find in a frame."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from qtempfusion.data.dataroot import Dataroot, Scene
from qtempfusion.outputs import save_picture
from qtf_engines.agreement import MIN_SCORE, twins
from qtf_engines.arrays import Array
from qtf_engines.boxes import Boxes
from qtf_engines.decoding import Found
from qtf_engines.detector import Detector
from qtf_engines.frame import Camera, Frame
from qtf_engines.spec import OccupancyHead, Spec
from qtf_engines.sweeps import merge_sweeps

FLOAT_COLOUR, INT8_COLOUR = "#1f6fd0", "#f07800"
_LABEL_COLOUR, _CHANGE_COLOUR = "0.6", "#d0102f"
_NEAREST = 0.5
_SHOWN_WIDTH = 400
_SIGNS = np.array([[x, y, z] for z in (-1, 1) for x, y in ((1, 1), (1, -1), (-1, -1), (-1, 1))])
_FOOTPRINT = [0, 1, 2, 3, 0]
_EDGES = [0, 1, 2, 3, 0, 4, 5, 1, 5, 6, 2, 6, 7, 3, 7, 4]


def shown(
    results: Iterable[tuple[str, Found]],
    in_float: Detector | None,
    data: Dataroot,
    scenes: Sequence[Scene],
    spec: Spec,
    folder: Path,
) -> Iterator[tuple[str, Found]]:
    """Passes `results` on, and writes a picture of each."""
    places = {sample: (scene.name, index) for scene in scenes for index, sample in enumerate(scene.samples)}
    for sample, found in results:
        frame, (scene, index) = data.frame(sample, spec), places[sample]
        stages = {"float": in_float(frame), "int8": found} if in_float else {"model": found}
        stem = re.sub(r"[^\w-]", "_", scene)[:100]
        figure = frame_figure(data, sample, frame, stages, spec, f"{scene}, frame {index}")
        save_picture(figure, folder / f"{stem}-{index:03}.png")
        yield sample, found


def frame_figure(
    data: Dataroot, sample: str, frame: Frame, stages: Mapping[str, Any], spec: Spec, title: str
) -> Figure:
    """The view from above, beside each camera. Of two `stages`, the first is the float model."""
    figure, rows = Figure(figsize=(16, 7.6), dpi=90), -(-len(frame.cameras) // 2)
    views = figure.add_gridspec(
        max(rows, 1), 2, left=0.48, right=0.995, top=0.91, bottom=0.07, wspace=0.02, hspace=0.14
    )
    cameras = [(figure.add_subplot(views[index]), *pair) for index, pair in enumerate(frame.cameras.items())]
    for axes, name, camera in cameras:
        (height, width), step = camera.image.shape[:2], max(camera.image.shape[1] // _SHOWN_WIDTH, 1)
        axes.imshow(camera.image[::step, ::step], extent=(0, width, height, 0))
        axes.set_title(name, fontsize=9, pad=2, parse_math=False)
        axes.set_axis_off()
    above = figure.add_gridspec(left=0.04, right=0.46 if rows else 0.96, top=0.92, bottom=0.12)[0]
    if isinstance(spec.head, OccupancyHead):
        known = data.has_labels(spec) and data.occupancy_file(sample).is_file()
        grids = ({"labels": data.occupancy(sample, spec.head)} if known else {}) | dict(stages)
        keys = _draw_voxels(figure, above.subgridspec(2, 2, hspace=0.12, wspace=0.03), grids, spec.head)
    else:
        labels, axes = data.annotations(sample).detectable, figure.add_subplot(above)
        keys = _draw_boxes(axes, [(item[0], item[2]) for item in cameras], frame, stages, labels, spec)
        title += f" (scores from {MIN_SCORE})"
    handles = [Line2D([], [], color=colour, label=name, linewidth=4) for name, colour in keys.items()]
    legend = figure.legend(handles=handles, loc="lower center", ncols=min(len(handles), 11), frameon=False, fontsize=9)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.suptitle(title, parse_math=False)
    return figure


def _draw_voxels(figure: Figure, panels: Any, grids: Mapping[str, Array], head: OccupancyHead) -> dict[str, Any]:
    """The highest occupied voxel of each column, in the LiDAR's frame."""
    colours: list[Any] = [colormaps["tab20"](index % 20) for index in range(len(head.classes))]
    palette = ListedColormap(["black", *colours, "white"])
    for index, (name, voxels) in enumerate(grids.items()):
        (axes := figure.add_subplot(panels[index])).set_axis_off()
        downwards = voxels[..., ::-1]
        top = np.take_along_axis(downwards, (downwards != head.empty).argmax(axis=2)[..., None], axis=2)[..., 0]
        axes.imshow(top.T, cmap=palette, vmin=0, vmax=head.empty, origin="lower", interpolation="nearest")
        axes.set_title(name, fontsize=10, pad=2)
    return dict(zip(head.classes, colours, strict=True))


def _draw_boxes(
    axes: Any,
    cameras: Sequence[tuple[Any, Camera]],
    frame: Frame,
    stages: Mapping[str, Boxes],
    labels: Boxes,
    spec: Spec,
) -> dict[str, Any]:
    """With the ego heading up. One stage is coloured by class, and two by stage."""
    ego_from_global, extent = np.linalg.inv(frame.global_from_ego), spec.grid.extent
    cloud = merge_sweeps(frame, ego_from_global, spec.lidar, spec.grid)
    hit = np.histogram2d(cloud[:, 0], cloud[:, 1], 560, [[-extent, extent]] * 2)[0] > 0
    axes.imshow(hit, cmap="Greys", vmin=0, vmax=3.5, origin="lower", extent=(-extent, extent) * 2)
    axes.add_collection(PolyCollection(_footprints(labels, ego_from_global), color=_LABEL_COLOUR, alpha=0.6, lw=0))
    axes.plot(0, 0, "k^")
    axes.set(xlim=(extent, -extent), ylim=(-extent, extent), xlabel="left (m)", ylabel="ahead (m)")
    paired = len(stages) > 1
    by_class = {name: colormaps["tab10"](index % 10) for index, name in enumerate(spec.class_names)}
    keys: dict[str, Any] = dict(zip(stages, (FLOAT_COLOUR, INT8_COLOUR), strict=True)) if paired else by_class
    for index, (stage, found) in enumerate(stages.items()):
        boxes = found[found.score >= MIN_SCORE]
        colours = np.array([keys[stage if paired else name] for name in boxes.name])
        width = 3.2 if paired and not index else 1.2
        axes.add_collection(LineCollection(_footprints(boxes, ego_from_global), colors=colours, lw=width))
        for view, camera in cameras:
            projection = camera.intrinsics @ np.linalg.inv(camera.global_from_camera)[:3]
            points = _corners(boxes)[:, _EDGES] @ projection[:, :3].T + projection[:, 3]
            ahead = (points[..., 2] > _NEAREST).all(axis=1)
            lines = LineCollection(points[ahead, :, :2] / points[ahead, :, 2:], colors=colours[ahead], lw=0.8 * width)
            view.add_collection(lines, autolim=False)
        if paired:
            changed = boxes[~twins(found, list(stages.values())[1 - index], spec)].transformed(ego_from_global)
            axes.scatter(*changed.centre[:, [1, 0]].T, s=420, facecolors="none", edgecolors=_CHANGE_COLOUR, lw=1.2)
    return {"labels": _LABEL_COLOUR, **keys, **({"changed": _CHANGE_COLOUR} if paired else {})}


def _corners(boxes: Boxes) -> Array:
    """(n, 8, 3): the bottom face from the front left corner, then the top."""
    local = _SIGNS * boxes.size[:, None] / 2
    turned = (local[..., 0] + 1j * local[..., 1]) * np.exp(1j * boxes.yaw)[:, None]
    return np.asarray(np.stack([turned.real, turned.imag, local[..., 2]], axis=-1) + boxes.centre[:, None])


def _footprints(boxes: Boxes, ego_from_global: Array) -> list[Array]:
    return list(_corners(boxes.transformed(ego_from_global))[:, _FOOTPRINT][..., [1, 0]])
