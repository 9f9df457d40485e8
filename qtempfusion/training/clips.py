"""Training batches for a recurrent detector.

Several lanes each play one clip after another, and a step takes the next frame of a few of them. So every
frame meets the state that its predecessor really left, at the cost of one forward pass. No gradient flows
back through the state. A lane belongs to one rank, so a clip never leaves it.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtempfusion.data.dataroot import Dataroot, Scene
from qtempfusion.data.poses import euler_transform
from qtempfusion.training.collate import collate_inputs, collate_targets
from qtempfusion.training.loading import loaded
from qtempfusion.training.loop import Batch
from qtempfusion.training.loss import build_targets
from qtf_calibration import ranks
from qtf_engines.arrays import Array, Tensors
from qtf_engines.layout import padded_shapes
from qtf_engines.preprocess import Preprocessor
from qtf_engines.spec import Spec
from qtf_engines.temporal import Moment

_TURNS = 8
"""A lane is in every eighth step, so that steps in a row show different scenes."""
_MAX_TURN = 0.4
_LATE_STARTS = 0.4
_MAX_REPEATS = 4


class _Cue(NamedTuple):
    sample: str
    previous: Moment | None
    turn: Array


class ClipStream:
    """A step's frames depend on the seed, the step and `batch_size` alone: not on ranks, workers or a resume."""

    def __init__(
        self,
        data: Dataroot,
        scenes: Sequence[Scene],
        spec: Spec,
        *,
        batch_size: int,
        seed: int,
        workers: int = 0,
        singly: bool = False,
    ) -> None:
        """A batch holds this rank's frames of a step; or `singly`, one of them after another."""
        self._data, self._scenes, self._spec, self._workers = data, scenes, spec, workers
        self._batch_size, self._seed, own = batch_size, seed, batch_size // ranks.size()
        self._frames, self._batches_per_step = (1, own) if singly else (own, 1)
        self.states = torch.zeros(_TURNS, own, *padded_shapes(spec).get("state", (1, 0))[1:])

    def batches(self, first_step: int = 0) -> Iterator[Batch]:
        """Endless. Call `remember` with each batch's outputs before taking the next."""
        steps = (cues[ranks.rank() :: ranks.size()] for cues in islice(self._cues(), first_step, None))
        jobs = (own[start : start + self._frames] for own in steps for start in range(0, len(own), self._frames))
        results = loaded(_Loader(self._data, self._spec), jobs, self._workers)
        slots = self.states.flatten(0, 1).split(self._frames)
        for index, ((inputs, targets), resets) in enumerate(results, first_step * self._batches_per_step):
            self._slot = slots[index % len(slots)]
            self._slot[resets] = 0
            yield Batch(inputs | ({"state": self._slot.clone()} if self._spec.state else {}), targets)

    def remember(self, outputs: Mapping[str, Tensor]) -> None:
        if self._spec.state:
            self._slot.copy_(outputs["next_state"].detach())

    def _cues(self) -> Iterator[list[_Cue]]:
        clips = self._clips(np.random.default_rng(self._seed))
        lanes: list[list[list[_Cue]]] = [[[] for _ in range(self._batch_size)] for _ in range(_TURNS)]
        while True:
            for group in lanes:
                for lane in group:
                    lane += [] if lane else next(clips)
                yield [lane.pop(0) for lane in group]

    def _clips(self, rng: np.random.Generator) -> Iterator[list[_Cue]]:
        """One turn and mirroring of the grid holds for a whole clip: its cameras, LiDAR, labels and state."""
        repeats = scene_repeats(self._data, self._scenes, self._spec)
        while True:
            epoch = np.repeat(np.arange(len(repeats)), (repeats + rng.random(len(repeats))).astype(int))
            for scene in (self._scenes[index] for index in rng.permutation(epoch)):
                samples = scene.samples[rng.integers(len(scene.samples)) if rng.random() < _LATE_STARTS else 0 :]
                turn = euler_transform((0, 0, 0), rng.uniform(-_MAX_TURN, _MAX_TURN))
                turn *= [*rng.choice([-1, 1], 2), 1, 1]
                poses = (self._data.global_from_grid(sample, self._spec.grid) @ turn for sample in samples)
                moments = [
                    Moment(scene.token, *pair) for pair in zip(map(self._data.time, samples), poses, strict=True)
                ]
                yield [_Cue(*pair, turn) for pair in zip(samples, [None, *moments], strict=False)]


def scene_repeats(data: Dataroot, scenes: Sequence[Scene], spec: Spec) -> Array:
    """How often each scene comes in an epoch: once at least, and more often for rare classes.

    This is CBGS's balance (Zhu et al., 2019), where a frame counts the inverse frequency of each of its classes,
    averaged over a scene so that clips stay whole.
    """
    found = ([set(data.class_names(sample).tolist()) for sample in scene.samples] for scene in scenes)
    shares = np.array(
        [[sum(name in own for own in frames) / len(frames) for name in spec.class_names] for frames in found]
    )
    weights = (shares / np.maximum(shares.mean(axis=0), 1e-9)).sum(axis=1)
    return np.asarray((weights / max(np.quantile(weights, 0.25), 1.0)).clip(1, _MAX_REPEATS))


class _Loader:
    def __init__(self, data: Dataroot, spec: Spec) -> None:
        self._data, self._spec = data, spec

    @cached_property
    def _prepare(self) -> Preprocessor:
        """Made in the process that uses it, since its threads would not survive a fork."""
        return Preprocessor(self._spec, pad=False)

    def __call__(self, cues: Sequence[_Cue]) -> tuple[Batch, list[bool]]:
        inputs, targets, resets = zip(*map(self._frame, cues), strict=True)
        return Batch(collate_inputs(inputs, self._spec), collate_targets(targets)), list(resets)

    def _frame(self, cue: _Cue) -> tuple[Tensors, Tensors, bool]:
        inputs, moment, reset, _ = self._prepare(self._data.frame(cue.sample, self._spec), cue.previous, cue.turn)
        return inputs, build_targets(self._data, cue.sample, moment.global_from_grid, self._spec), reset
