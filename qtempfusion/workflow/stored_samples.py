"""The few calibration samples that a run stores, so that it opens and exports without its dataset."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from qtempfusion.data.dataroot import Dataroot, Scene
from qtempfusion.models.checkpoint import Checkpoint
from qtempfusion.workflow.detector_task import DetectorTask
from qtempfusion.workflow.module_task import ModuleTask
from qtempfusion.workflow.roles import Roles, StoredRoles
from qtempfusion.workflow.sampling import Draw
from qtempfusion.workflow.task import Task
from qtf_calibration.eager import count_tensor_bytes
from qtf_calibration.objective import Batch
from qtf_calibration.signature import Call
from qtf_engines.frame import Camera, Frame, Sweep
from qtf_engines.minimization import minimize_frame
from qtf_engines.spec import Spec

_MAX_BATCHES, _MAX_BYTES = 16, 2**26
_MAX_HELD_OUT_BYTES = 2**28
_EXAMPLE_SCENE, _DENSEST_SCENE = "example", "densest"


class StoredSamples(NamedTuple):
    header: dict[str, Any]
    """`samples`, as JSON that refers to `tensors`; and the task's `description` and `notes`."""
    tensors: dict[str, Tensor]

    def decode_samples(self) -> Any:
        return _decode(self.header["samples"], self.tensors)


def collect_samples(task: Task) -> StoredSamples | None:
    """Return None for a module whose arguments hold objects that only a pickle could store."""
    tensors: dict[str, Tensor] = {}
    try:
        samples = _encode(_collect_clips(task) if isinstance(task, DetectorTask) else _collect_calls(task), tensors)
    except _NotStorableError:
        return None
    return StoredSamples({"samples": samples, "description": task.describe(), "notes": task.notes()}, tensors)


def _collect_calls(task: Task) -> dict[str, list[tuple[Any, ...]]]:
    """The example, which fixes the graph's shapes, batches from all over the calibration data, and held-out ones."""
    assert isinstance(task, ModuleTask)
    batches = task.calibration
    batch_bytes = max(count_tensor_bytes(task.example.call), 1)
    count = min(_MAX_BATCHES, len(batches), max(_MAX_BYTES // batch_bytes, 2))
    indices = np.linspace(0, len(batches) - 1, count).round().astype(int)
    held_out = task.held_out if len(task.held_out) * batch_bytes <= _MAX_HELD_OUT_BYTES else []
    return {
        "calibration": [tuple(batches[index].call) for index in indices],
        "held_out": [tuple(batch.call) for batch in held_out],
    }


def _collect_clips(task: DetectorTask) -> dict[str, list[dict[str, Any]]]:
    """The frames of the examples, and the one with the most points, which tests the capacities."""

    def count_cloud_bytes(sample: str) -> int:
        return sum(path.stat().st_size for path in task.data.files(sample, task.spec)[1] if path and path.exists())

    densest = max((sample for clip in task.clips for sample in clip), key=count_cloud_bytes)
    clips = {_EXAMPLE_SCENE: task.example_clip} | ({} if densest in task.example_clip else {_DENSEST_SCENE: [densest]})
    return {
        name: [_frame_to_fields(minimize_frame(frame, task.spec)) for _, frame in task.data.frames(clip, task.spec)]
        for name, clip in clips.items()
    }


def _frame_to_fields(frame: Frame) -> dict[str, Any]:
    cameras = {name: vars(camera) for name, camera in frame.cameras.items()}
    return vars(frame) | {"cameras": cameras, "sweeps": list(map(vars, frame.sweeps))}


class _NotStorableError(TypeError):
    pass


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Return JSON for nested containers, and move their tensors and arrays into `tensors`."""
    if isinstance(value, Tensor | np.ndarray):
        key = str(len(tensors))
        tensors[key] = value if isinstance(value, Tensor) else torch.tensor(value)
        return {"tensor" if isinstance(value, Tensor) else "array": key}
    if type(value) in (list, tuple):
        return {type(value).__name__: [_encode(item, tensors) for item in value]}
    if type(value) is dict:
        return {"dict": [_encode(item, tensors) for item in value.items()]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise _NotStorableError


def _decode(encoded: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(encoded, dict):
        return encoded
    ((kind, content),) = encoded.items()
    if kind in ("tensor", "array"):
        return tensors[content] if kind == "tensor" else tensors[content].numpy()
    return {"list": list, "tuple": tuple, "dict": dict}[kind](_decode(item, tensors) for item in content)


def decode_batches(samples: StoredSamples) -> Draw:
    stored = samples.decode_samples()
    return Draw(*([Batch(Call(*call)) for call in stored[role]] for role in Draw._fields))


class _StoredFrames:
    """The part of `Dataroot` that exporting uses, over stored frames."""

    def __init__(self, clips: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
        self._frames: dict[str, Frame] = {}
        self.scenes = []
        for name, clip in clips.items():
            self.scenes.append(Scene(name, name, tuple(f"{name}-{index}" for index in range(len(clip)))))
            for sample, fields in zip(self.scenes[-1].samples, clip, strict=True):
                cameras = {key: Camera(**camera) for key, camera in fields["cameras"].items()}
                sweeps = [Sweep(**sweep) for sweep in fields["sweeps"]]
                self._frames[sample] = Frame(name, fields["time"], fields["global_from_ego"], cameras, sweeps)

    def has_labels(self, spec: Spec | None = None) -> bool:
        return False

    def frame(self, sample: str, spec: Spec) -> Frame:
        return self._frames[sample]

    def frames(self, samples: Iterable[str], spec: Spec) -> Iterator[tuple[str, Frame]]:
        return ((sample, self._frames[sample]) for sample in samples)


class OfflineTask:
    """A task over a run's stored samples. It has no validation data, and cannot be trained on."""

    def __init__(self, samples: StoredSamples, reason: str) -> None:
        self._header = samples.header
        self.reason = reason
        """Why the run's data could not be opened."""

    def describe(self) -> dict[str, Any]:
        return dict(self._header["description"])

    def notes(self) -> list[str]:
        return [*self._header["notes"], "The run's data is not available, so the samples stored in the run were used."]


class OfflineDetectorTask(OfflineTask, DetectorTask):
    def __init__(
        self, checkpoint: Checkpoint, sweeps: int | None, stored_roles: StoredRoles, samples: StoredSamples, reason: str
    ) -> None:
        OfflineTask.__init__(self, samples, reason)
        self.stored_roles = stored_roles
        frames = _StoredFrames(samples.decode_samples())
        DetectorTask.__init__(self, checkpoint, cast(Dataroot, frames), Roles(frames.scenes, [], []), None, (), sweeps)

    @property
    def seen_scenes(self) -> list[str]:
        return list(self.describe()["seen_scenes"])


class OfflineModuleTask(OfflineTask, ModuleTask):
    def __init__(self, model: nn.Module, part: str | None, samples: StoredSamples, reason: str) -> None:
        OfflineTask.__init__(self, samples, reason)
        ModuleTask.__init__(self, model, [], val_data=None, loss=None, metric=None, part=part, frames=None)
        self._draw = decode_batches(samples)
