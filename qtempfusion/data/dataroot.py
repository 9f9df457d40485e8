"""A nuScenes dataroot, as scenes of samples in time order."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qtempfusion.data import poses
from qtempfusion.data.annotations import Annotations
from qtempfusion.data.cache import open_index
from qtempfusion.data.camera_model import DISTORTION_LENGTHS, fit_intrinsics, undistort_image
from qtempfusion.data.classes import GivenClassMap, classes_of, read_class_map, select_attribute
from qtempfusion.data.index import CUT, NONE
from qtempfusion.data.occupancy import FOLDERS, find_labels, label_file, read_occupancy
from qtempfusion.data.sensors import read_image, read_points
from qtempfusion.data.splits import Split, scene_names
from qtempfusion.data.tables import find_tables
from qtempfusion.data.taxonomy import CLASS_NAMES, LIDAR, UNSCORED_CATEGORIES
from qtempfusion.errors import QtfError
from qtf_engines.arrays import Array
from qtf_engines.boxes import Boxes
from qtf_engines.frame import Camera, Frame, Sweep
from qtf_engines.spec import GridSpec, OccupancyHead, Spec

SIMULATED_VEHICLE = "qtf-simulator"
_READ_AHEAD = 3


@dataclass(frozen=True)
class Scene:
    token: str
    name: str
    samples: tuple[str, ...]
    """Sample tokens in time order."""


def samples_of(scenes: Iterable[Scene]) -> list[str]:
    return [sample for scene in scenes for sample in scene.samples]


class Dataroot:
    """Opens the tables' index at once, and a sensor file only when its frame is asked for."""

    def __init__(self, path: Path | str, class_map: GivenClassMap = None, split: Split | None = None) -> None:
        """`split` only tells which version is meant, where there are several."""
        self.tables, self.class_map = find_tables(Path(path), split), read_class_map(class_map)
        self.root, self._index = self.tables.parent, open_index(self.tables)
        index, tokens = self._index, self._index["sample_tokens"].tolist()
        self._rows = {token: row for row, token in enumerate(tokens)}
        self._lidar, *self.cameras = index["channels"].tolist()
        self.simulated = SIMULATED_VEHICLE in index["vehicles"].tolist()
        self._occupancy = find_labels(self.root)
        starts = np.searchsorted(index["sample_scenes"], range(len(index["scene_tokens"]) + 1))
        scenes = zip(index["scene_tokens"].tolist(), index["scene_names"].tolist(), starts, starts[1:], strict=False)
        self.scenes = [Scene(token, name, tuple(tokens[start:end])) for token, name, start, end in scenes]
        classes, states = classes_of(index["categories"].tolist(), self.class_map or {}), index["attributes"].tolist()
        self._classes = np.array(classes, str)
        attribute_sets = [[states[i] for i in members if i != NONE] for members in index["attribute_sets"].tolist()]
        self._attributes = np.array([[select_attribute(name, own) for own in attribute_sets] for name in classes], str)
        self.conversions: list[str] = index["conversions"].tolist()
        """Describes each value that is read differently from how the tables state it."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process maps the index for itself."""
        return Dataroot, (self.tables, self.class_map)

    def has_labels(self, spec: Spec | None = None) -> bool:
        if spec and isinstance(spec.head, OccupancyHead):
            return self._occupancy is not None
        return bool(len(self._index["label_categories"]))

    def require_labels(self, spec: Spec | None, purpose: str) -> None:
        if self.has_labels(spec):
            return
        if spec and isinstance(spec.head, OccupancyHead):
            raise QtfError(f"There are no occupancy labels to {purpose}. Unpack them as {self.root / FOLDERS[0]}.")
        raise QtfError(f"{self.tables} has no annotations to {purpose}.")

    def find_labeled_classes(self, scenes: Iterable[Scene]) -> set[str]:
        """Return the detection classes that at least one label of `scenes` maps to."""
        categories = [self._index["label_categories"][self._labels(sample)] for sample in samples_of(scenes)]
        return set(self._classes[np.unique(np.concatenate(categories))].tolist()).intersection(CLASS_NAMES)

    def require_labeled_class(self, scenes: Sequence[Scene], class_names: Sequence[str] = CLASS_NAMES) -> None:
        if self.find_labeled_classes(scenes).isdisjoint(class_names):
            categories = self._index["categories"][np.unique(self._index["label_categories"])]
            raise QtfError(
                f"No label of the {len(scenes)} selected scenes maps to any of the classes {', '.join(class_names)}. "
                f"The labels in {self.tables} have the categories {', '.join(categories)}. Map them to those classes "
                "with --class-map, or select labeled scenes."
            )

    def class_notes(self, scenes: Sequence[Scene] = (), class_names: Sequence[str] = CLASS_NAMES) -> list[str]:
        """Describe the conversions, the `class_names` without a label in `scenes` or anywhere, and unmapped labels."""
        notes = list(self.conversions)
        labeled = self.find_labeled_classes(scenes or self.scenes)
        if labeled and (unlabeled := [name for name in class_names if name not in labeled]):
            notes.append(
                f"No label maps to the classes {', '.join(unlabeled)}: these scenes cannot train or score them, and "
                "each counts as AP 0 in mAP and NDS."
            )
        used = set(self._index["categories"][np.unique(self._index["label_categories"])].tolist())
        known = {name for name, own in zip(self._index["categories"], self._classes, strict=True) if own in CLASS_NAMES}
        strangers = sorted(used - known - set(UNSCORED_CATEGORIES) - set(self.class_map or ()))
        if strangers:
            notes.append(f"Left out, having no class: {', '.join(strangers)}. --class-map can give them one.")
        return notes

    def split_names(self, split: Split) -> set[str]:
        """Of the whole split, present here or not."""
        return scene_names(split, self.tables, [scene.name for scene in self.scenes])

    def within(self, split: Split) -> list[Scene]:
        """The scenes of a split that this dataroot holds, which may be none."""
        wanted = self.split_names(split)
        return [scene for scene in self.scenes if scene.name in wanted]

    def split(self, split: Split | None) -> list[Scene]:
        """The scenes that a user asked for: all of them for None, and never none."""
        if scenes := self.scenes if split is None else self.within(split):
            return scenes
        raise QtfError(f"None of the scenes in {self.tables} belongs to the split '{split}'.")

    def among(self, tokens: Iterable[str], official_splits: Iterable[str]) -> set[str]:
        """`tokens`, and those of this dataroot's scenes in the splits. A simulated one has splits of its own."""
        return {
            *tokens,
            *(scene.token for name in official_splits if not self.simulated for scene in self.within(name)),
        }

    def time(self, sample: str) -> float:
        return float(self._index["times"][self._reference(sample)])

    def global_from_ego(self, sample: str) -> Array:
        """At the time of the sample's LiDAR sweep, or without a LiDAR, of its first camera's image."""
        return poses.from_vector(self._index["ego_poses"][self._reference(sample)])

    def global_from_grid(self, sample: str, grid: GridSpec) -> Array:
        """What `qtf_engines.preprocess.grid_pose` gives, without reading the frame."""
        return self.global_from_ego(sample) if grid.frame == "ego" else self.sensor_pose(sample, LIDAR)

    def sensor_pose(self, sample: str, channel: str) -> Array:
        """Global from sensor, at the time when it fired. `LIDAR` stands for the LiDAR, whatever its name."""
        return self._global_from_sensor(self._keyframe(sample, channel))

    def frame(self, sample: str, spec: Spec) -> Frame:
        """The cameras and sweeps that `spec` asks for. If it reads no points, an empty sweep gives the LiDAR's pose."""
        if spec.lidar.cloud:
            sweeps = self.sweeps(sample, spec.lidar.sweeps)
        else:
            placed = [self.sensor_pose(sample, LIDAR)] if self._lidar else []
            sweeps = [Sweep(np.empty((0, 5), np.float32), pose, self.time(sample)) for pose in placed]
        return Frame(
            scene=str(self._index["scene_tokens"][self._index["sample_scenes"][self._rows[sample]]]),
            time=self.time(sample),
            global_from_ego=self.global_from_ego(sample),
            cameras={name: self.camera(sample, name) for name in spec.camera_names},
            sweeps=sweeps,
        )

    def frames(self, samples: Iterable[str], spec: Spec) -> Iterator[tuple[str, Frame]]:
        """Other threads read a few ahead."""
        pending: deque[tuple[str, Future[Frame]]] = deque()
        with ThreadPoolExecutor(_READ_AHEAD) as threads:
            for sample in samples:
                pending.append((sample, threads.submit(self.frame, sample, spec)))
                if len(pending) > _READ_AHEAD:
                    yield pending[0][0], pending.popleft()[1].result()
            yield from ((sample, job.result()) for sample, job in pending)

    def camera(self, sample: str, name: str) -> Camera:
        """An undistorted image, with the intrinsics for its size."""
        row = self._get_valid_keyframe(sample, name)
        path = self._file(row)
        image = read_image(path)
        image_size = np.array([image.shape[1], image.shape[0]])
        intrinsics = fit_intrinsics(self.intrinsics(sample, name), self._index["image_sizes"][row], image_size, path)
        distortion = self._index["distortions"][self._index["mounts"][row]]
        if not np.isfinite(distortion).all():
            raise QtfError(
                f"{self.tables / 'calibrated_sensor.json'}: camera_distortion of {name} is invalid. Give OpenCV's "
                f"coefficients, as finite numbers in a list whose length is one of {DISTORTION_LENGTHS}."
            )
        return Camera(undistort_image(image, intrinsics, distortion), intrinsics, self._global_from_sensor(row))

    def intrinsics(self, sample: str, name: str) -> Array:
        """As the table states them."""
        matrix = np.array(self._index["intrinsics"][self._index["mounts"][self._keyframe(sample, name)]])
        if not (np.isfinite(matrix).all() and np.linalg.det(matrix)):
            table = self.tables / "calibrated_sensor.json"
            raise QtfError(f"{table}: the intrinsics of {name} are singular. Give an invertible 3 x 3 matrix.")
        return matrix

    def sweeps(self, sample: str, count: int) -> list[Sweep]:
        """The keyframe's sweep and those before it that are on disk, newest first."""
        newest, *earlier = self._sweep_rows(sample, count)
        rows = [newest, *(row for row in earlier if row != CUT and self._file(row).exists())]
        times = self._index["times"]
        return [Sweep(read_points(self._file(row)), self._global_from_sensor(row), float(times[row])) for row in rows]

    def files(self, sample: str, spec: Spec) -> tuple[list[Path], list[Path | None]]:
        """The images and the sweeps that `frame` would read. A sweep that is invalid or has no row is None."""
        sweeps = self._sweep_rows(sample, spec.lidar.sweeps) if spec.lidar.cloud else []
        images = [self._file(self._get_valid_keyframe(sample, name)) for name in spec.camera_names]
        return images, [None if row == CUT else self._file(row) for row in sweeps]

    def class_names(self, sample: str) -> Array:
        return np.asarray(self._classes[self._index["label_categories"][self._labels(sample)]])

    def annotations(self, sample: str) -> Annotations:
        def column(name: str) -> Array:
            return np.array(self._index[f"label_{name}"][self._labels(sample)])

        placed, kinds = column("poses"), column("categories")
        rotation = poses.rotations(placed[:, 3:])
        boxes = Boxes(
            centre=placed[:, :3],
            size=column("sizes"),
            yaw=poses.yaws(rotation),
            velocity=column("velocities"),
            name=self._classes[kinds],
            attribute=self._attributes[kinds, column("attributes")] if len(kinds) else self._classes[kinds],
            score=np.ones(len(kinds)),
        )
        return Annotations(boxes, rotation, column("lidar_points"), column("radar_points"))

    def occupancy_file(self, sample: str, folder: Path | None = None) -> Path:
        """In `folder`, or among the labels."""
        cloud = self._file(self._keyframe(sample, LIDAR))
        return label_file(folder or self._occupancy or self.root / FOLDERS[0], cloud)

    def occupancy(self, sample: str, head: OccupancyHead) -> Array:
        return read_occupancy(self.occupancy_file(sample), head)

    def _labels(self, sample: str) -> slice:
        row = self._rows[sample]
        return slice(*self._index["first_labels"][row : row + 2])

    def _reference(self, sample: str) -> int:
        return self._keyframe(sample, LIDAR if self._lidar or not self.cameras else self.cameras[0])

    def _keyframe(self, sample: str, channel: str) -> int:
        rows = dict(zip((LIDAR, *self.cameras), self._index["keyframes"][self._rows[sample]].tolist(), strict=True))
        if rows.get(channel, NONE) == NONE:
            present = ", ".join(name for name, row in rows.items() if row != NONE) or "none"
            raise MissingSensor(
                f"Sample {sample} in {self.tables} has no {channel}. Its sensors are: {present}. "
                "For other sensors, train with --cameras, +camera-only or +lidar-only."
            )
        return int(rows[channel])

    def _get_valid_keyframe(self, sample: str, channel: str) -> int:
        row = self._keyframe(sample, channel)
        if not self._index["is_valid"][row]:
            raise MissingSensor(f"{self.tables / 'sample_data.json'}: is_valid is false for {channel} of {sample}.")
        return row

    def _sweep_rows(self, sample: str, count: int) -> list[int]:
        rows, earlier = [self._get_valid_keyframe(sample, LIDAR)], self._index["earlier"]
        while len(rows) < count and rows[-1] != CUT and earlier[rows[-1]] != NONE:
            rows.append(int(earlier[rows[-1]]))
        return [row if row == CUT or self._index["is_valid"][row] else CUT for row in rows]

    def _file(self, row: int) -> Path:
        return self.root / str(self._index["files"][row].decode())

    def _global_from_sensor(self, row: int) -> Array:
        ego_from_sensor = poses.from_vector(self._index["mount_poses"][self._index["mounts"][row]])
        return np.asarray(poses.from_vector(self._index["ego_poses"][row]) @ ego_from_sensor)


class MissingSensor(QtfError):
    """A sample lacks a sensor that the model reads."""
