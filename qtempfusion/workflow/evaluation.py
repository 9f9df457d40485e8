"""`qtf eval`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from qtempfusion.data.classes import GivenClassMap
from qtempfusion.data.dataroot import Dataroot, Scene, samples_of
from qtempfusion.data.splits import Split, known_splits
from qtempfusion.data.submission import parse_boxes, read_submission
from qtempfusion.data.usable import usable
from qtempfusion.errors import QtfError, as_qtf_errors
from qtempfusion.metrics.bootstrap import MIN_SCENES, Interval, difference_interval
from qtempfusion.metrics.occupancy import OccupancyScores
from qtempfusion.metrics.official import devkit_split, official_scores
from qtempfusion.metrics.scores import Scores
from qtempfusion.metrics.tally import BoxTally, Tally, tally_for
from qtempfusion.workflow.opening import detections, open_detector
from qtf_calibration import ranks
from qtf_engines.spec import OccupancyHead, Spec

_BLOCK = 10
"""Frames that are redrawn together where there are too few scenes."""


class Difference(NamedTuple):
    """In NDS or mIoU."""

    other: float
    difference: float
    interval: Interval | None


@dataclass(frozen=True)
class Evaluation:
    scores: Scores | OccupancyScores
    samples: int
    notes: list[str]
    """Whatever keeps these scores from being the benchmark's own."""
    by_distance: dict[str, dict[str, Any]] = field(default_factory=dict)
    against: Difference | None = None

    def summary(self) -> dict[str, Any]:
        extras = {"by_distance": self.by_distance, "against": self.against and self.against._asdict()}
        return self.scores.summary() | extras | {"samples": self.samples, "notes": self.notes}


@as_qtf_errors()
def evaluate(
    data: Path | str,
    *,
    results: Path | str | None = None,
    model: Any = None,
    against: Any = None,
    split: Split | None = None,
    sweeps: int | None = None,
    class_map: GivenClassMap = None,
    official: bool = False,
    device: str | None = None,
    freeze_lift: bool = False,
) -> Evaluation:
    """Score a submission file or a model. Without `split`, a file is scored on the samples that it lists.

    `against` is a second file or model, scored on the same samples, for a paired interval of the difference.
    With `official`, nuscenes-devkit gives the scores. `sweeps` replaces a model's number of merged LiDAR sweeps.
    """
    if (results is None) == (model is None):
        raise QtfError("Give either --results or --model.")
    dataroot = Dataroot(data, class_map, split)
    if official:
        split = devkit_split(dataroot, split)
    scoring = _Scoring(dataroot, split, sweeps)
    sides = [scoring.add_file(Path(results)) if results else scoring.add_model(model, device, freeze_lift)]
    if against is not None:
        is_file = isinstance(against, str | Path) and Path(against).suffix.lower() in (".json", ".gz")
        sides.append(scoring.add_file(Path(against)) if is_file else scoring.add_model(against, device, freeze_lift))
    return scoring.finish(sides, official)


class _Side(NamedTuple):
    spec: Spec | None
    source: Any
    """A file's boxes by sample, or a detector."""


class _Scoring:
    """Each side can narrow the scenes, so all are added before any is run."""

    def __init__(self, data: Dataroot, split: Split | None, sweeps: int | None) -> None:
        self._sweeps = sweeps
        self._data, self._split, self._scenes = data, split, data.split(split)
        self._notes, self._narrowed = ["The data is simulated."] * data.simulated, split is not None

    def add_model(self, model: Any, device: str | None, freeze_lift: bool) -> _Side:
        detector, seen_scenes, seen_splits, _ = open_detector(
            model, device, sweeps=self._sweeps, freeze_lift=freeze_lift
        )
        self._data.require_labels(detector.spec, "score against")
        self._scenes, notes = usable(self._data, self._scenes, detector.spec)
        tokens, self._narrowed = {scene.token for scene in self._scenes}, True
        if reused := len(tokens & self._data.among(seen_scenes, seen_splits)):
            notes.append(f"NOT a held-out score: {reused} of these {len(tokens)} scenes trained or tuned the model.")
        self._notes += notes
        return _Side(detector.spec, detector)

    def add_file(self, path: Path) -> _Side:
        self._data.require_labels(None, "score against")
        boxes = read_submission(path)
        if strangers := boxes.keys() - set(samples_of(self._data.scenes)):
            raise QtfError(f"{path} lists {len(strangers)} samples that {self._data.tables} lacks: {min(strangers)}.")
        if boxes and not self._narrowed:
            listed = (Scene(s.token, s.name, tuple(filter(boxes.__contains__, s.samples))) for s in self._scenes)
            self._scenes, self._narrowed = [scene for scene in listed if scene.samples], True
        wanted = samples_of(self._scenes)
        missing = [sample for sample in wanted if sample not in boxes]
        if boxes and len(missing) == len(wanted):
            raise QtfError(f"{path} lists none of the samples to be scored. Check --split.")
        if missing:
            self._notes.append(f"{len(missing)} samples are not in {path.name}, and count as having no detections.")
        self._data.require_labeled_class(self._scenes)
        return _Side(None, boxes | dict.fromkeys(missing, parse_boxes([])))

    def _found(self, side: _Side) -> Iterable[tuple[str, Any]]:
        """A file keeps its own order, by which the benchmark breaks ties."""
        if side.spec:
            return detections(side.source, self._data, self._scenes)
        wanted = set(samples_of(self._scenes))
        return (pair for pair in side.source.items() if pair[0] in wanted)

    def finish(self, sides: Sequence[_Side], official: bool) -> Evaluation:
        voxels = {bool(side.spec and isinstance(side.spec.head, OccupancyHead)) for side in sides}
        if len(voxels) > 1 or (official and voxels == {True}):
            raise QtfError("Occupancy is compared with occupancy alone, and the devkit does not score it.")
        samples, tallies = samples_of(self._scenes), [tally_for(self._data, side.spec) for side in sides]
        found = list(self._found(sides[0])) if official else self._found(sides[0])
        for tally, pairs in zip(tallies, [found, *map(self._found, sides[1:])], strict=True):
            for sample, result in pairs:
                tally.add(sample, result)
        scores, first = tallies[0].scores(), tallies[0]
        if official:
            scores = ranks.on_first(lambda: official_scores(self._data, found, str(self._split)))
            self._notes.append("These scores are nuscenes-devkit's.")
        against = self._difference(*tallies) if len(tallies) > 1 else None
        by_distance = first.by_distance() if isinstance(first, BoxTally) else {}
        class_notes = self._data.class_notes(self._scenes) if voxels == {False} else []
        notes = [*self._notes, *self._subset_notes(len(samples)), *class_notes]
        return Evaluation(scores, len(samples), list(dict.fromkeys(notes)), by_distance, against)

    def _difference(self, first: Tally, second: Tally) -> Difference:
        groups = [scene.samples for scene in self._scenes]
        if len(groups) < MIN_SCENES:
            groups = [own[start : start + _BLOCK] for own in groups for start in range(0, len(own), _BLOCK)]
            self._notes.append(
                f"With fewer than {MIN_SCENES} scenes, the interval redraws runs of {_BLOCK} frames, and needs "
                f"{MIN_SCENES} of them. It says nothing of other scenes."
            )
        other = second.scores().headline
        return Difference(other, first.scores().headline - other, difference_interval(first, second, groups))

    def _subset_notes(self, samples: int) -> list[str]:
        data, split = self._data, self._split
        if isinstance(split, str) and split in known_splits(data.tables):
            if len(self._scenes) < (total := len(data.split_names(split))):
                return [f"This is a subset: {len(self._scenes)} of the {total} scenes of '{split}'."]
            whole, name = len(samples_of(data.split(split))), "split"
        else:
            whole, name = len(samples_of(data.scenes)), "dataroot"
        return [f"This is a subset: {samples} of the {name}'s {whole} samples."] * (samples < whole)
