"""One of qtf's own models on a nuScenes dataroot."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice, starmap
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from qtempfusion.data.dataroot import Dataroot
from qtempfusion.errors import QtfError
from qtempfusion.metrics.agreement import create_agreement_evaluator
from qtempfusion.metrics.bootstrap import difference_interval
from qtempfusion.metrics.tally import tally_for
from qtempfusion.models.checkpoint import Checkpoint
from qtempfusion.models.lidar import RAW_POINT_LAYERS
from qtempfusion.progress import track
from qtempfusion.training.clips import ClipStream
from qtempfusion.training.loss import build_targets, model_loss
from qtempfusion.workflow.emphasis import detector_objective
from qtempfusion.workflow.roles import Roles, sample_clips
from qtempfusion.workflow.spool import Spool
from qtempfusion.workflow.task import FLOAT, Lessons, NoiseMeter, Sample, Split, StageScore, TorchRunner, to_tensors
from qtf_calibration import ranks
from qtf_calibration.model import QuantizedModel
from qtf_calibration.objective import Batch, Judged, judge
from qtf_calibration.signature import Call
from qtf_engines.arrays import Tensors
from qtf_engines.decoding import Found, decode
from qtf_engines.detector import Detector
from qtf_engines.frame import Frame
from qtf_engines.layout import fitted_to, padded_shapes
from qtf_engines.plausibility import compute_cloud_statistics
from qtf_engines.preprocess import Preprocessor, reports_overflow
from qtf_engines.runners import NEXT_STATE, STATE, Runner
from qtf_engines.spec import Spec

DEFAULT_FRAMES = 32
_CLIP_FRAMES = 8
_SCORED_FRAMES, _MIN_SCORED_FRAMES = 20, 40
"""Of each selection and test scene, and of a lone one. `qtf eval` scores whole splits."""
_EXAMPLE_FRAMES = 3


class Seen(NamedTuple):
    sample: str
    found: dict[str, Found]
    powers: dict[str, Tensor]
    """For a `NoiseMeter`. Like `found`, by stage."""


class DetectorTask:
    qat_lr = 2e-4  # each frame holds thousands of positions, so its gradient is steady

    def __init__(
        self,
        checkpoint: Checkpoint,
        data: Dataroot,
        roles: Roles,
        frames: int | None,
        notes: Sequence[str] = (),
        sweeps: int | None = None,
    ) -> None:
        self.checkpoint, self.data, self.roles, self._notes = checkpoint, data, roles, notes
        self.model: nn.Module = checkpoint.model
        self.spec = spec = checkpoint.model.config.spec.with_sweeps(sweeps)
        self.fragile: Sequence[str] = RAW_POINT_LAYERS.get(spec.lidar.cloud.kind, ()) if spec.lidar.cloud else ()
        self.clips = sample_clips(roles.calibration, frames or DEFAULT_FRAMES, _CLIP_FRAMES if spec.state else 1)
        self.objective = detector_objective(
            spec, model_loss(data, roles.calibration, spec) if self.has_metric else None
        )

    @property
    def has_metric(self) -> bool:
        return self.data.has_labels(self.spec)

    @property
    def seen_scenes(self) -> list[str]:
        used = (scene.token for scene in (*self.roles.calibration, *self.roles.selection))
        return list(dict.fromkeys([*self.checkpoint.provenance.scenes, *used]))

    def has_held_out_labels(self, split: Split) -> bool:
        """Whether `split` has labels that the model was not trained on."""
        provenance = self.checkpoint.provenance
        if split == "calibration" or not self.has_metric:
            return False
        trained_on = self.data.among(provenance.scenes, provenance.splits)
        return all(scene.token not in trained_on for scene in getattr(self.roles, split))

    def has(self, split: Split) -> bool:
        return bool(self.scored(split))

    @property
    def example(self) -> Batch:
        return next(self._calibration_batches(self.clips[:1]))

    @cached_property
    def calibration(self) -> Sequence[Batch]:
        return Spool(self._calibration_batches(track(self.clips, "Running the float model")))

    def _in_float(self, frames: Iterable[tuple[str, Frame]], *, repeat: bool) -> Iterator[tuple[str, Frame, Tensors]]:
        """Each sample of a clip with its frame and the inputs that the float model gets.

        With `repeat`, each comes again with its own state: one frame would calibrate the state on zeros alone.
        """
        # A model with no state need not be run.
        detector = Detector(TorchRunner(self.model) if self.spec.state else lambda inputs: {}, self.spec)
        for sample, frame in frames:
            inputs, outputs = detector.step(frame)
            yield sample, frame, inputs
            if repeat and self.spec.state:
                yield sample, frame, inputs | {STATE: outputs[NEXT_STATE]}

    def _calibration_batches(self, clips: Iterable[Sequence[str]]) -> Iterator[Batch]:
        for clip in clips:
            for sample, _, inputs in self._in_float(self.data.frames(clip, self.spec), repeat=len(clip) == 1):
                target = None
                if self.has_metric:
                    pose = self.data.global_from_grid(sample, self.spec.grid)
                    target = to_tensors(build_targets(self.data, sample, pose, self.spec))
                yield Batch(Call((), to_tensors(inputs)), target)

    def samples(self, model: QuantizedModel, count: int, spec: Spec | None) -> Iterator[Sample]:
        clips = (self.prepare_clip(self.data.frames(clip, self.spec), spec or self.spec) for clip in self.clips)
        return islice(chain.from_iterable(clips), count)

    def prepare_clip(self, frames: Iterable[tuple[str, Frame]], spec: Spec) -> Iterator[Sample]:
        """Consecutive frames as inputs of the graph that is exported for `spec`, with the float model's state."""
        prepare, previous = Preprocessor(spec, pad=True), None
        for _, frame, unpadded in self._in_float(frames, repeat=False):
            inputs, previous, _, _ = prepare(frame, previous)
            state = {STATE: unpadded[STATE]} if self.spec.state else {}
            yield Sample({name: array.copy() for name, array in inputs.items()} | state, frame)

    @property
    def example_clip(self) -> Sequence[str]:
        """The consecutive samples from which a deploy directory's examples are made."""
        return max((scene.samples[:_EXAMPLE_FRAMES] for scene in self.roles.calibration), key=len)

    def require_capacities(self, spec: Spec) -> None:
        """Raise `QtfError` if a calibration frame overflows a table of `spec`."""
        prepare = Preprocessor(spec, pad=True)
        for sample, frame in self.data.frames(chain.from_iterable(self.clips), spec):
            if problem := next(filter(reports_overflow, prepare(frame, None).problems), None):
                inputs = Preprocessor(spec, pad=False)(frame, None).inputs
                required = fitted_to(spec, padded_shapes(spec) | {name: item.shape for name, item in inputs.items()})
                names = [f"{key}={rows}" for key, rows in required.capacities.items() if rows > spec.capacities[key]]
                raise QtfError(
                    f"The calibration frame {sample} overflows a table. {problem} It needs {', '.join(names)}."
                )

    def lessons(self, model: QuantizedModel, seed: int, batch_size: int, workers: int) -> Lessons:
        options = {"batch_size": batch_size, "seed": seed, "workers": workers}
        stream = ClipStream(self.data, self.roles.calibration, self.spec, singly=True, **options)

        def from_step(step: int) -> Iterator[Judged]:
            for inputs, targets in stream.batches(step):
                judged = judge(model, Batch(Call((), inputs), targets if self.has_metric else None))
                stream.remember(judged.reference)
                yield judged

        return Lessons(stream.states, from_step)

    def scored(self, split: Split) -> list[Sequence[str]]:
        if split == "calibration":
            return self.clips
        scenes = getattr(self.roles, split)
        return [scene.samples[: max(_SCORED_FRAMES, _MIN_SCORED_FRAMES // len(scenes))] for scene in scenes]

    def play(self, runners: Mapping[str, Runner], clips: Sequence[Sequence[str]], description: str) -> Iterator[Seen]:
        """Each stage carries its own temporal state, as it would on the road. The ranks share the clips out."""
        detectors = {stage: Detector(runner, self.spec) for stage, runner in runners.items()}

        def see(sample: str, frame: Frame) -> Seen:
            outputs = {stage: detector.step(frame)[1] for stage, detector in detectors.items()}
            found = {stage: decode(maps, self.spec, frame) for stage, maps in outputs.items()}
            return Seen(sample, found, NoiseMeter(self.objective).measure(outputs))

        def see_clip(clip: Sequence[str]) -> list[Seen]:
            for detector in detectors.values():
                detector.reset()
            return list(starmap(see, self.data.frames(clip, self.spec)))

        return track(chain.from_iterable(ranks.mapped(see_clip, clips)), description, sum(map(len, clips)))

    def evaluate(self, model: QuantizedModel, stages: Mapping[str, Runner], split: Split) -> dict[str, StageScore]:
        if not (clips := self.scored(split)):
            return {}
        runners, meter = {FLOAT: TorchRunner(model, in_float=True), **stages}, NoiseMeter(self.objective)
        tallies = {stage: tally_for(self.data, self.spec) for stage in runners if self.has_held_out_labels(split)}
        agreements = {stage: create_agreement_evaluator(self.spec) for stage in runners}
        for sample, found, powers in self.play(runners, clips, f"Scoring on {split} frames"):
            meter.merge(powers)
            for stage, tally in tallies.items():
                tally.add(sample, found[stage])
            for stage, agreement in agreements.items():
                agreement.add_frame(found[FLOAT], found[stage])
        results = {}
        for stage, agreement in agreements.items():
            value, reference_count = agreement.compute_score()
            results[stage] = StageScore(snr=meter.snr(stage), agreement=value, reference_count=reference_count)
        for stage, tally in tallies.items():
            scores, result = tally.scores(), results[stage]
            summary = scores.summary()
            result.metric, result.mean_ap, result.iou = scores.headline, summary.get("mean_ap"), summary.get("iou")
            if stage != FLOAT and split == "test":
                result.loss_interval = difference_interval(tallies[FLOAT], tally, clips)
        return results

    def describe(self) -> dict[str, Any]:
        return {
            "rig": _rig(self.data.frame(self.clips[0][0], self.spec)),
            "cloud_statistics": compute_cloud_statistics(self.data.frame(clip[0], self.spec) for clip in self.clips),
            "simulated_data": self.data.simulated,
            "calibration_frames": [sample for clip in self.clips for sample in clip],
            "seen_scenes": self.seen_scenes,
            "seen_splits": list(self.checkpoint.provenance.splits),
        }

    def notes(self) -> list[str]:
        has_label_scores = self.has("test") and self.has_held_out_labels("test")
        scored_classes = self.spec.class_names if has_label_scores else ()
        notes = [*self._notes, *self.data.class_notes(self.roles.test, scored_classes)]
        if self.data.simulated:
            notes.append("The data is simulated: these scores say nothing about real roads.")
        elif self.checkpoint.provenance.simulated:
            notes.append("The model was trained on simulated data alone: do not trust its detections on real roads.")
        if not (test := self.scored("test")):
            return [*notes, "One frame is too few for a held-out score. No accuracy was measured."]
        frame_count, scene = sum(map(len, test)), self.roles.test[0]
        if any(item.token == scene.token for item in self.roles.calibration):
            notes.append(
                f"There is one scene, so its last {frame_count} frames were held out from calibration for the scores. "
                "They resemble the calibration frames: another scene is a harder test."
            )
        else:
            scenes = scene.name if len(test) == 1 else f"{len(test)} scenes"
            notes.append(f"Scores are from {frame_count} frames of {scenes} that nothing was fitted or chosen on.")
        if self.has_metric and not self.has_held_out_labels("test"):
            notes.append("The float model was trained on every scene, so the labels were not used for the scores.")
        return notes


def _rig(frame: Frame) -> dict[str, Any]:
    """For the record: every frame brings its own. A camera's pose includes the ego's motion until it fired."""
    ego_from_global = np.linalg.inv(frame.global_from_ego)
    cameras = {
        name: {
            "image_size": camera.image.shape[:2],
            "intrinsics": camera.intrinsics.tolist(),
            "ego_from_camera": (ego_from_global @ camera.global_from_camera).tolist(),
        }
        for name, camera in frame.cameras.items()
    }
    lidar = (ego_from_global @ frame.sweeps[0].global_from_lidar).tolist() if frame.sweeps else None
    return {"ego_from_lidar": lidar, "cameras": cameras}
