"""A dataroot's tables as a few arrays, with every token replaced by a row number."""

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from qtempfusion.data import tables as rows
from qtempfusion.data.camera_model import DISTORTION_LENGTHS
from qtempfusion.data.tables import read_rows
from qtempfusion.data.taxonomy import LIDARS
from qtempfusion.data.timestamps import convert_to_microseconds
from qtempfusion.errors import QtfError
from qtf_engines.arrays import Array, Tensors

TABLES = (
    "attribute calibrated_sensor category ego_pose instance log sample sample_annotation sample_data scene sensor"
).split()
NONE, CUT = -1, -2
"""In place of a row number: no link, and a link to a row that was left out when the dataset was cut down."""
UNKNOWN_COUNT = -1
"""Lyft's `num_lidar_pts` for a box whose points were not counted."""
_MAX_VELOCITY_GAP = 1.5


def build_index(folder: Path) -> Tensors:
    """Samples are in the order of their scenes, and then of time. Poses are a translation and a quaternion."""
    builder = _Builder(folder)
    builder.add_samples()
    builder.add_records(*builder.add_sensors())
    builder.add_labels()
    return builder.index | {"conversions": np.array(builder.conversions, str)}


def _column(items: Iterable[Any], field: str, kind: Any = np.float64) -> Array:
    return np.array(list(map(attrgetter(field), items)), kind)


def _numbered(items: Iterable[rows.Token]) -> dict[str, int]:
    return {item.token: number for number, item in enumerate(items)}


def _links(items: Iterable[Any], field: str, numbers: Mapping[str, int]) -> Array:
    return np.array([numbers.get(token, CUT) if token else NONE for token in map(attrgetter(field), items)], np.int32)


class _Builder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.index: Tensors = {}
        self.conversions: list[str] = []
        """Describes each value that the index holds differently from the tables."""

    def _path(self, table: str) -> Path:
        return self._folder / f"{table}.json"

    def _read(self, table: str, kind: Any) -> list[Any]:
        return list(read_rows(self._path(table), kind))

    def _dangling(self, token: str, table: str, source: str) -> QtfError:
        return QtfError(
            f"{self._path(table)} has no row with the token '{token}', which {source}.json refers to. "
            "Unpack the tables again, all from one version."
        )

    def _resolve(self, items: Iterable[Any], source: str, table: str, numbers: Mapping[str, int]) -> Array:
        try:
            return np.fromiter(map(numbers.__getitem__, map(attrgetter(f"{table}_token"), items)), np.int32)
        except KeyError as error:
            raise self._dangling(error.args[0], table, source) from None

    def _poses(self, items: Sequence[rows.Placed], table: str) -> Array:
        poses = np.hstack([_column(items, "translation").reshape(-1, 3), _column(items, "rotation").reshape(-1, 4)])
        if len(bad := np.flatnonzero(~np.isfinite(poses).all(axis=1) | (np.abs(poses[:, 3:]).sum(axis=1) < 1e-6))):
            raise QtfError(
                f"{self._path(table)}: the pose of {items[bad[0]].token} is singular. "
                "Give it a finite translation and a unit quaternion."
            )
        return poses

    def _read_timestamps(self, items: Sequence[Any], consecutive: Array, table: str) -> Array:
        """In microseconds."""
        written = _column(items, "timestamp")
        converted = convert_to_microseconds(written, consecutive, self._path(table))
        if not np.array_equal(written, converted):
            self.conversions.append(f"The timestamps of {table}.json were converted to microseconds.")
        return converted

    def add_samples(self) -> None:
        scenes, samples = self._read("scene", rows.Named), self._read("sample", rows.Sample)
        if not samples:
            raise QtfError(f"{self._path('sample')} lists no samples.")
        scene_indices = self._resolve(samples, "sample", "scene", _numbered(scenes))
        scene_order = np.lexsort((_column(samples, "timestamp"), scene_indices))
        timestamps = self._read_timestamps(samples, scene_order[_pair_samples(scene_indices[scene_order])], "sample")
        time_order = np.argsort(timestamps, kind="stable")
        owners = scene_indices[time_order].tolist()
        places = {owner: place for place, owner in enumerate(dict.fromkeys(owners))}
        own_places = np.array([places[owner] for owner in owners])
        order = time_order[np.argsort(own_places, kind="stable")]
        self._samples = [samples[row] for row in order]
        self._sample_times = timestamps[order] * 1e-6
        scenes = [scenes[owner] for owner in places]
        self.index |= {
            "scene_tokens": _column(scenes, "token", str),
            "scene_names": _column(scenes, "name", str),
            "sample_tokens": _column(self._samples, "token", str),
            "sample_scenes": np.sort(own_places),
            "vehicles": np.array([row.vehicle or "" for row in self._read("log", rows.Log)], str),
        }

    def add_sensors(self) -> tuple[dict[str, int], list[int]]:
        """Keeps the cameras and one LiDAR, which comes first. Returns the calibrations' numbers and channels."""
        sensors, calibrations = self._read("sensor", rows.Sensor), self._read("calibrated_sensor", rows.Calibration)
        owners = self._resolve(calibrations, "calibrated_sensor", "sensor", _numbered(sensors))
        kinds = {sensors[row].channel: (sensors[row].modality or sensors[row].channel)[:3].lower() for row in owners}
        lidar = next((name for name in (*LIDARS, *kinds) if kinds.get(name) == "lid"), "")
        channels = [lidar, *(name for name, kind in kinds.items() if kind == "cam")]
        intrinsics = np.full((len(calibrations), 3, 3), np.nan)
        distortions = np.zeros((len(calibrations), max(DISTORTION_LENGTHS)))
        for row, item in enumerate(calibrations):
            if list(map(len, item.camera_intrinsic or ())) == [3, 3, 3]:
                intrinsics[row] = item.camera_intrinsic
            coefficients = np.array(item.camera_distortion or (), np.float64)
            if len(coefficients) in DISTORTION_LENGTHS:
                distortions[row, : len(coefficients)] = coefficients
            elif coefficients.any():
                distortions[row] = np.nan
        self._calibrations = calibrations
        self.index |= {"channels": np.array(channels), "intrinsics": intrinsics, "distortions": distortions}
        names = (sensors[row].channel for row in owners)
        return _numbered(calibrations), [channels.index(name) if name in channels else NONE for name in names]

    def add_records(self, calibrations: Mapping[str, int], channels: list[int]) -> None:
        """Every sweep of the LiDAR, and the cameras' keyframes: a fifth of nuScenes' rows."""
        channel_of = {token: channels[row] for token, row in calibrations.items()}
        records = [
            row
            for row in read_rows(self._path("sample_data"), rows.Record)
            if (channel := channel_of.get(row.calibrated_sensor_token, 0)) == 0 or (channel > 0 and row.is_key_frame)
        ]
        mounts = self._resolve(records, "sample_data", "calibrated_sensor", calibrations)
        wanted = {row.ego_pose_token for row in records}
        poses = [row for row in read_rows(self._path("ego_pose"), rows.Placed) if row.token in wanted]
        keyframes = self._find_keyframes(records, np.array(channels, int)[mounts])
        consecutive = keyframes[_pair_samples(self.index["sample_scenes"])].reshape(2, -1)
        timestamps = self._read_timestamps(records, consecutive[:, (consecutive != NONE).all(axis=0)], "sample_data")
        used, mount_poses = np.unique(mounts), np.zeros((len(channels), 7))
        mount_poses[used] = self._poses([self._calibrations[row] for row in used], "calibrated_sensor")
        ego_rows = self._resolve(records, "sample_data", "ego_pose", _numbered(poses))
        self.index |= {
            "keyframes": keyframes,
            "files": np.array([row.filename.encode() for row in records], bytes),
            "times": timestamps * 1e-6,
            "is_valid": _column(records, "is_valid", bool),
            "image_sizes": np.array([(row.width or 0, row.height or 0) for row in records], np.int64),
            "earlier": _links(records, "prev", _numbered(records)),
            "ego_poses": self._poses(poses, "ego_pose")[ego_rows],
            "mounts": mounts,
            "mount_poses": mount_poses,
        }

    def _find_keyframes(self, records: list[rows.Record], channels: Array) -> Array:
        """(samples, channels) indices into `records`. An invalid record is kept for its pose if no valid one exists."""
        sample_indices = _numbered(self._samples)
        keyframes = np.full((len(self._samples), len(self.index["channels"])), NONE, np.int32)
        is_keyframe = _column(records, "is_key_frame", bool)
        is_valid = _column(records, "is_valid", bool)
        has_sample = _links(records, "sample_token", sample_indices) >= 0
        for indices in map(np.flatnonzero, (is_keyframe & ~is_valid & has_sample, is_keyframe & is_valid)):
            samples = self._resolve((records[index] for index in indices), "sample_data", "sample", sample_indices)
            keyframes[samples, channels[indices]] = indices
        return keyframes

    def _read_lidar_counts(self, labels: Sequence[rows.Label], scenes: Array) -> Array:
        """Exporters that count no points write 0, which would exclude every box from training and scoring."""
        counts = _column(labels, "num_lidar_pts", np.int64)
        is_uncounted = (counts == 0) & ~np.isin(scenes, scenes[counts > 0])
        if is_uncounted.any():
            self.conversions.append(
                f"In {len(np.unique(scenes[is_uncounted]))} scenes no box has a positive num_lidar_pts, so 0 is read "
                "as not counted, and boxes without points are kept."
            )
        return np.where(is_uncounted, UNKNOWN_COUNT, counts)

    def add_labels(self) -> None:
        categories, attributes = self._read("category", rows.Named), self._read("attribute", rows.Named)
        instances, labels = self._read("instance", rows.Instance), self._read("sample_annotation", rows.Label)
        kinds = self._resolve(instances, "instance", "category", _numbered(categories))
        samples = self._resolve(labels, "sample_annotation", "sample", _numbered(self._samples))
        states = _numbered(attributes)
        attribute_sets = {tokens: i for i, tokens in enumerate(dict.fromkeys(row.attribute_tokens for row in labels))}
        set_members = np.full((len(attribute_sets), max(map(len, attribute_sets), default=0)), NONE, np.int32)
        try:
            for tokens, index in attribute_sets.items():
                set_members[index, : len(tokens)] = [states[token] for token in tokens]
        except KeyError as error:
            raise self._dangling(error.args[0], "attribute", "sample_annotation") from None
        poses = self._poses(labels, "sample_annotation")
        columns = {
            "label_poses": poses,
            "label_sizes": _column(labels, "size").reshape(-1, 3)[:, [1, 0, 2]],
            "label_velocities": _velocities(labels, poses[:, :2], self._sample_times[samples]),
            "label_categories": kinds[self._resolve(labels, "sample_annotation", "instance", _numbered(instances))],
            "label_attributes": np.array([attribute_sets[row.attribute_tokens] for row in labels], np.int32),
            "label_lidar_points": self._read_lidar_counts(labels, self.index["sample_scenes"][samples]),
            "label_radar_points": _column(labels, "num_radar_pts", np.int64),
        }
        order = np.argsort(samples, kind="stable")
        self.index |= {name: column[order] for name, column in columns.items()} | {
            "first_labels": np.searchsorted(samples[order], np.arange(len(self._samples) + 1)),
            "categories": _column(categories, "name", str),
            "attributes": _column(attributes, "name", str),
            "attribute_sets": set_members,
        }


def _pair_samples(scenes: Array) -> Array:
    """(2, n) indices of each sample and the next one of its scene. `scenes` holds each sample's scene, sorted."""
    first = np.flatnonzero(scenes[:-1] == scenes[1:])
    return np.stack([first, first + 1])


def _velocities(labels: Sequence[rows.Label], places: Array, times: Array) -> Array:
    """From each instance's neighbouring annotations, as the benchmark defines it."""
    numbers = _numbered(labels)
    links = np.stack([_links(labels, field, numbers) for field in ("prev", "next")])
    first, last = np.where(links >= 0, links, np.arange(len(labels)))
    span = times[last] - times[first]
    known = (span > 0) & (span <= _MAX_VELOCITY_GAP * (links >= 0).sum(axis=0))
    return np.asarray((places[last] - places[first]) / np.where(known, span, np.nan)[:, None])
