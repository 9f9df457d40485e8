"""The inputs that a deploy directory stores for `verify`: reduced calibration samples, or synthetic ones."""

from dataclasses import replace
from typing import Literal

import numpy as np

from qtempfusion.workflow.detector_task import DetectorTask
from qtempfusion.workflow.quantized import Quantized
from qtempfusion.workflow.task import Sample
from qtf_engines.arrays import Array
from qtf_engines.frame import Camera, Frame, Sweep
from qtf_engines.minimization import minimize_frame
from qtf_engines.spec import Spec

ExampleKind = Literal["real", "synthetic"]

_EXAMPLE_COUNT = 3
_FRAME_PERIOD, _SWEEP_PERIOD, _SPEED = 0.5, 0.05, 2.0
_IMAGE_BLOCK = 16
_OBJECT_COUNT, _OBJECT_SIZE = 24, (4.5, 1.9, 1.6)
_MAX_POINTS = 8000


def create_examples(source: Quantized, spec: Spec | None, kind: ExampleKind) -> list[Sample]:
    """`spec` is a detector's, with the capacities of the export."""
    task, generator = source.task, np.random.default_rng(0)
    if not isinstance(task, DetectorTask):
        samples = list(task.samples(source.model, _EXAMPLE_COUNT, None))
        return samples if kind == "real" else [_synthesize_sample(sample, generator) for sample in samples]
    assert spec
    frames = [frame for _, frame in task.data.frames(task.example_clip, spec)]
    if kind == "real":
        frames = [minimize_frame(frame, spec, frames[0]) for frame in frames]
    else:
        frames = [_synthesize_frame(frames[0], index, spec) for index in range(_EXAMPLE_COUNT)]
    return list(task.prepare_clip((("", frame) for frame in frames), spec))


def describe_examples(kind: ExampleKind, count: int, spec: Spec | None) -> str:
    """One sentence on the data that the directory holds."""
    if kind == "synthetic":
        return "Its examples are synthetic: it holds no recorded sample."
    if spec is None:
        content = f"{count} calibration batches as they are"
    else:
        sensors = ["the network's crop of the images"] if spec.cameras else []
        sensors += ["the clouds"] if spec.lidar.cloud else []
        content = f"{' and '.join(sensors)} of {count} calibration frames, with relative poses and times"
    return f"Its examples hold {content}. For a directory without recorded data, export with --examples synthetic."


def _synthesize_sample(sample: Sample, generator: np.random.Generator) -> Sample:
    return Sample({name: _synthesize_array(array, generator) for name, array in sample.inputs.items()})


def _synthesize_array(array: Array, generator: np.random.Generator) -> Array:
    """Random values that share only a mean, a standard deviation and bounds with `array`, so indices stay valid."""
    if array.dtype.kind == "b":
        return np.asarray(generator.random(array.shape) < array.mean())
    if array.dtype.kind != "f":
        return np.asarray(generator.integers(min(array.min(), 1), array.max(), array.shape, array.dtype, endpoint=True))
    finite = array[np.isfinite(array)].astype(np.float64)
    # Two significant digits, so that a lone value such as a timestamp or a position is not disclosed.
    mean, std, low, high = (
        float(f"{value:.2g}") for value in (finite.mean(), finite.std(), finite.min(), finite.max())
    )
    return np.asarray(generator.normal(mean, std, array.shape).clip(low, high), array.dtype)


def _synthesize_frame(template: Frame, index: int, spec: Spec) -> Frame:
    """Frame `index` of a straight drive past boxes on flat ground, with the sensor mounting of `template`."""
    generator, time = np.random.default_rng(index), index * _FRAME_PERIOD
    ego_from_global = np.linalg.inv(template.global_from_ego)

    def compute_ego_pose(seconds: float) -> Array:
        pose = np.eye(4)
        pose[0, 3] = _SPEED * seconds
        return pose

    cameras = {}
    for name, camera in template.cameras.items():
        height, width = camera.image.shape[:2]
        blocks = generator.integers(0, 256, (height // _IMAGE_BLOCK + 1, width // _IMAGE_BLOCK + 1, 3), np.uint8)
        image = blocks.repeat(_IMAGE_BLOCK, axis=0).repeat(_IMAGE_BLOCK, axis=1)[:height, :width]
        pose = compute_ego_pose(time) @ ego_from_global @ camera.global_from_camera
        cameras[name] = Camera(np.ascontiguousarray(image), camera.intrinsics, pose)
    sweeps = []
    for age, sweep in enumerate(list(template.sweeps[:1]) * min(spec.lidar.sweeps, 2)):
        sweep_time = time - age * _SWEEP_PERIOD
        pose = compute_ego_pose(sweep_time) @ ego_from_global @ sweep.global_from_lidar
        sweeps.append(Sweep(_synthesize_points(sweep, np.linalg.inv(pose), spec, generator), pose, sweep_time))
    return replace(
        template, scene="", time=time, global_from_ego=compute_ego_pose(time), cameras=cameras, sweeps=sweeps
    )


def _synthesize_points(template: Sweep, lidar_from_global: Array, spec: Spec, generator: np.random.Generator) -> Array:
    """(n, 4): half on the ground and half on the boxes, few enough for any capacity that holds `template`."""
    count = min(len(template.points) // 32, _MAX_POINTS // 2)
    if not count:
        return np.empty((0, 4), np.float32)
    extent = spec.grid.extent / 2
    ground = generator.uniform([-extent, -extent, 0], [extent, extent, 0.05], (count, 3))
    corners = np.random.default_rng(0).uniform([-extent, -extent, 0], [extent, extent, 0], (_OBJECT_COUNT, 3))
    surface = generator.random((count, 3))
    surface[np.arange(count), generator.integers(0, 3, count)] = 1
    points = np.vstack([ground, corners[generator.integers(0, _OBJECT_COUNT, count)] + surface * _OBJECT_SIZE])
    intensity = generator.uniform(0, 2 * np.nanmean(template.points[:, 3]), len(points))
    return np.column_stack([points @ lidar_from_global[:3, :3].T + lidar_from_global[:3, 3], intensity]).astype("f4")
