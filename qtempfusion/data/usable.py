"""Which samples of a partial download a model can run on. It also finds broken files before any long work."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from qtempfusion.data.dataroot import Dataroot, MissingSensor, Scene, samples_of
from qtempfusion.data.sensors import POINT_BYTES, read_image, read_points
from qtempfusion.data.taxonomy import CLASS_NAMES
from qtempfusion.errors import QtfError
from qtf_engines.spec import OccupancyHead, Spec

log = logging.getLogger(__name__)

_SUSPECT_BYTES = 256
"""An empty file and a Git LFS pointer are smaller."""
_MAX_TRUNCATED_FRACTION = 0.01
"""Of the clouds, if more than one is truncated. More indicate another point layout, or a damaged download."""


class Usable(NamedTuple):
    scenes: list[Scene]
    notes: list[str]


def usable(data: Dataroot, scenes: Sequence[Scene], spec: Spec, *, with_labels: bool = True) -> Usable:
    """A sample needs its images, its newest sweep and, `with_labels`, its file of the dataroot's occupancy labels."""
    survey = _Survey(data, spec, with_labels and isinstance(spec.head, OccupancyHead) and data.has_labels(spec))
    kept = [replace(scene, samples=own) for scene in scenes if (own := tuple(filter(survey.has, scene.samples)))]
    found, total, notes = len(samples_of(kept)), len(samples_of(scenes)), []
    if not kept:
        raise QtfError(f"None of the {total} samples is usable. {survey.first_lack}")
    for scene in kept:
        for name in spec.camera_names:
            data.intrinsics(scene.samples[0], name)
    data.frame(kept[0].samples[0], spec)
    if found < total:
        notes.append(f"Only {found} of {total} samples, in {len(kept)} scenes, are usable. {survey.first_lack}")
    if survey.thin:
        notes.append(f"{survey.thin} of the {found} samples lack earlier sweeps, so the model sees thinner clouds.")
    notes += survey.check_truncated_clouds(found)
    if with_labels and data.has_labels() and not isinstance(spec.head, OccupancyHead):
        data.require_labeled_class(kept, spec.class_names)
        if unknown_classes := [name for name in spec.class_names if name not in CLASS_NAMES]:
            notes.append(f"No label can map to the model's classes {', '.join(unknown_classes)}: they are not scored.")
    for note in notes:
        log.warning("%s", note)
    return Usable(kept, notes)


class _Survey:
    def __init__(self, data: Dataroot, spec: Spec, needs_occupancy: bool) -> None:
        self._data, self._spec, self._needs_occupancy = data, spec, needs_occupancy
        self.first_lack, self.thin = "", 0
        self._truncated_clouds: set[Path] = set()

    def has(self, sample: str) -> bool:
        try:
            images, sweeps = self._data.files(sample, self._spec)
            labels = [self._data.occupancy_file(sample)] if self._needs_occupancy else []
        except MissingSensor as error:
            self.first_lack = self.first_lack or str(error)
            return False
        absent = [path for path in images if not self._is_present(path, read_image, 1)]
        absent += [path for path in sweeps[:1] if path and not self._is_present(path, read_points, POINT_BYTES)]
        absent += [path for path in labels if not path.is_file()]
        if absent:
            self.first_lack = self.first_lack or f"The file {absent[0]} is missing: unpack the rest of the dataset."
            return False
        self.thin += (
            sum(bool(path and self._is_present(path, read_points, POINT_BYTES)) for path in sweeps[1:])
            < len(sweeps) - 1
        )
        return True

    def check_truncated_clouds(self, sample_count: int) -> list[str]:
        """Return a note on a few clouds that end inside a point, and raise `QtfError` for many."""
        if not self._truncated_clouds:
            return []
        count = len(self._truncated_clouds)
        message = f"{count} of the clouds, such as {min(self._truncated_clouds)}, end inside a point"
        if count > max(1, _MAX_TRUNCATED_FRACTION * sample_count):
            raise QtfError(f"{message}: they are truncated, or not rows of five float32 values. Copy or convert them.")
        return [f"{message}. Only the complete points of a truncated cloud are read."]

    def _is_present(self, path: Path, read: Callable[[Path], object], unit: int) -> bool:
        try:
            size = path.stat().st_size
        except FileNotFoundError:
            return False
        if size < _SUSPECT_BYTES or size % unit:
            read(path)
        if size % unit:
            self._truncated_clouds.add(path)
        return True
