"""Which frames calibrate, which choose between models, and which give the score that is reported."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qtempfusion.data.dataroot import Dataroot, Scene
from qtempfusion.errors import QtfError

StoredRoles = Mapping[str, Sequence[str | Sequence[str]]]
"""By role, each scene's token with its first and last sample; before format 4, the token alone."""

_MAX_TEST_SCENES = 8
_MAX_SELECTION_SCENES = 3
_MAX_TEST_TAIL, _MAX_SELECTION_TAIL = 40, 8
_MIN_FRAMES_FOR_SELECTION_TAIL = 10
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Roles(NamedTuple):
    """No frame has two roles. A scene is divided only if there are too few scenes."""

    calibration: list[Scene]
    """QAT trains on these too."""
    selection: list[Scene]
    test: list[Scene]

    def serialize(self) -> StoredRoles:
        return {
            role: [(scene.token, scene.samples[0], scene.samples[-1]) for scene in scenes]
            for role, scenes in self._asdict().items()
        }

    @staticmethod
    def deserialize(stored: StoredRoles, data: Dataroot, present: Sequence[Scene]) -> "Roles":
        scenes = {scene.token: scene for scene in present}

        def find_scene(entry: str | Sequence[str]) -> Scene:
            if isinstance(entry, str):
                return scenes[entry]
            samples = scenes[entry[0]].samples
            return replace(scenes[entry[0]], samples=samples[samples.index(entry[1]) : samples.index(entry[2]) + 1])

        try:
            return Roles(**{role: list(map(find_scene, entries)) for role, entries in stored.items()})
        except (KeyError, ValueError) as error:
            raise QtfError(f"{data.tables} no longer holds the scenes of this run.") from error


def assign_roles(data: Dataroot, present: Sequence[Scene], trained_on: Collection[str], seed: int) -> Roles:
    """Test scenes are those that the model was not trained on, from the validation split first, or else any."""
    scenes = [present[index] for index in np.random.default_rng(seed).permutation(len(present))]
    validation, trained = {scene.token for scene in data.within("val")}, set(trained_on)
    candidates = [scene for scene in scenes if scene.token not in trained] or list(scenes)
    candidates.sort(key=lambda scene: scene.token not in validation)
    test = candidates[: min(_MAX_TEST_SCENES, len(scenes) // 2)]
    spare_count = len(scenes) - len(test) - 1
    selection = candidates[len(test) :][: min(_MAX_SELECTION_SCENES, max(len(scenes) // 5, 1), spare_count)]
    rest = [scene for scene in scenes if scene not in test and scene not in selection]
    calibration = [scene for scene in rest if scene.token not in validation] or rest
    if not test and (frame_count := len(calibration[0].samples)) > 1:
        test = [_hold_out_tail(calibration, min(max(frame_count // 4, 1), _MAX_TEST_TAIL))]
    if not selection and (frame_count := len(calibration[-1].samples)) >= _MIN_FRAMES_FOR_SELECTION_TAIL:
        selection = [_hold_out_tail(calibration, min(frame_count // 5, _MAX_SELECTION_TAIL))]
    return Roles(calibration, selection, test)


def _hold_out_tail(scenes: list[Scene], frame_count: int) -> Scene:
    """Remove the last frames from the last of `scenes`, and return them."""
    scene = scenes[-1]
    scenes[-1] = replace(scene, samples=scene.samples[:-frame_count])
    return replace(scene, samples=scene.samples[-frame_count:])


def sample_clips(scenes: Sequence[Scene], frame_count: int, clip_length: int) -> list[Sequence[str]]:
    """Return runs of consecutive samples, `frame_count` in all, spread evenly over all frames of `scenes`."""
    candidates = [
        scene.samples[start : start + clip_length]
        for scene in scenes
        for start in range(0, len(scene.samples), clip_length)
    ]
    # Every prefix of this order is spread evenly.
    order = np.argsort(np.arange(len(candidates)) * _GOLDEN_RATIO % 1, kind="stable")
    clips: list[Sequence[str]] = []
    for clip in sorted((candidates[index] for index in order), key=len, reverse=True):
        if frame_count > 0:
            clips.append(clip[:frame_count])
            frame_count -= len(clip)
    return clips
