"""One drive through a `World`, recorded as sensor files and table rows."""

import hashlib
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image

from qtempfusion.data.dataroot import SIMULATED_VEHICLE
from qtempfusion.data.occupancy import FOLDERS, label_file, write_occupancy
from qtempfusion.data.poses import to_row
from qtempfusion.data.tables import Row
from qtempfusion.data.taxonomy import LIDAR, OCCUPANCY
from qtempfusion.simulator.labels import attribute, labels
from qtempfusion.simulator.occupancy import voxel_classes
from qtempfusion.simulator.rig import Lidar, Pinhole, mount_cameras
from qtempfusion.simulator.world import World
from qtf_engines.arrays import Array

_SWEEPS_PER_KEYFRAME = 10
_SWEEP_MICROSECONDS = 50_000
_EPOCH_MICROSECONDS = 1_600_000_000_000_000


def token(*names: object) -> str:
    return hashlib.sha256("/".join(map(str, names)).encode()).hexdigest()[:32]


class Recording:
    """Scene number `index` of a seed. Its token depends on those two alone."""

    def __init__(self, root: Path, seed: int, index: int, frames: int, image_width: int) -> None:
        self._root, self._name = root, f"sim-{seed}-{index:04}"
        self._rng = np.random.default_rng([seed, index])
        self._sweeps = (frames - 1) * _SWEEPS_PER_KEYFRAME + 1
        self._start = _EPOCH_MICROSECONDS + index * (self._sweeps + 1000) * _SWEEP_MICROSECONDS
        self._world = World(self._rng, self._sweeps * _SWEEP_MICROSECONDS * 1e-6)
        self._lidar = Lidar(self._rng)
        self._cameras = mount_cameras(self._rng, image_width)
        self._tables: dict[str, list[Row]] = defaultdict(list)
        self._streams: dict[str, list[Row]] = defaultdict(list)
        self._tracks: dict[int, list[Row]] = defaultdict(list)

    def write(self) -> dict[str, list[Row]]:
        """Write the sensor files, and return the rows to add to each table."""
        for sweep in range(self._sweeps):
            stamp = sweep * _SWEEP_MICROSECONDS
            sample = token(self._name, "sample", -(-sweep // _SWEEPS_PER_KEYFRAME))
            is_key = sweep % _SWEEPS_PER_KEYFRAME == 0
            points = self._lidar.record(self._world, stamp * 1e-6, self._rng)
            (cloud := self._add_file(LIDAR, sample, stamp, is_key)).write_bytes(points.tobytes())
            if is_key:
                self._add_keyframe(sample, stamp, points, cloud)
        self._add_calibrations()
        self._add_instances()
        self._add_scene()
        for rows in self._streams.values():
            self._tables["sample_data"] += _linked(rows)
        return self._tables

    def _add_keyframe(self, sample: str, stamp: int, points: Array, cloud: Path) -> None:
        self._tables["sample"].append(
            {"token": sample, "timestamp": self._start + stamp, "scene_token": token(self._name)}
        )
        for name, camera in self._cameras.items():
            fired = stamp - round(camera.lead * 1e6)
            image = Image.fromarray(camera.record(self._world, fired * 1e-6, self._rng))
            image.save(self._add_file(name, sample, fired, True, camera), quality=88)
        global_from_lidar = self._world.global_from_ego(stamp * 1e-6) @ self._lidar.ego_from_sensor
        voxels = voxel_classes(self._world, stamp * 1e-6, global_from_lidar)
        write_occupancy(label_file(self._root / FOLDERS[0], cloud), voxels, OCCUPANCY)
        for index, box in labels(self._world, stamp * 1e-6, points, global_from_lidar):
            state = attribute(self._world.actors[index])
            links = {
                "token": token(sample, index),
                "sample_token": sample,
                "instance_token": token(self._name, "instance", index),
                "visibility_token": "",
                "attribute_tokens": [token(state)] if state else [],
            }
            self._tracks[index].append(links | box)

    def _add_file(self, channel: str, sample: str, stamp: int, is_key: bool, camera: Pinhole | None = None) -> Path:
        own, timestamp = token(self._name, channel, stamp), self._start + stamp
        folder, suffix = "samples" if is_key else "sweeps", "jpg" if camera else "pcd.bin"
        filename = f"{folder}/{channel}/{self._name}__{channel}__{timestamp}.{suffix}"
        pose = to_row(self._world.global_from_ego(stamp * 1e-6))
        self._tables["ego_pose"].append({"token": own, "timestamp": timestamp, **pose})
        self._streams[channel].append(
            {
                "token": own,
                "sample_token": sample,
                "ego_pose_token": own,
                "calibrated_sensor_token": token(self._name, channel),
                "timestamp": timestamp,
                "fileformat": suffix.split(".")[0],
                "is_key_frame": is_key,
                "height": camera.height if camera else 0,
                "width": camera.width if camera else 0,
                "filename": filename,
            }
        )
        (self._root / filename).parent.mkdir(parents=True, exist_ok=True)
        return self._root / filename

    def _add_calibrations(self) -> None:
        sensors: dict[str, Lidar | Pinhole] = {LIDAR: self._lidar, **self._cameras}
        self._tables["calibrated_sensor"] = [
            {
                "token": token(self._name, channel),
                "sensor_token": token(channel),
                "camera_intrinsic": sensor.intrinsics.tolist() if isinstance(sensor, Pinhole) else [],
                **to_row(sensor.ego_from_sensor),
            }
            for channel, sensor in sensors.items()
        ]

    def _add_instances(self) -> None:
        for index, rows in self._tracks.items():
            # As in nuScenes, an object that the LiDAR never saw is not annotated.
            if any(row["num_lidar_pts"] for row in rows):
                self._tables["sample_annotation"] += _linked(rows)
                self._tables["instance"].append(
                    {
                        "token": rows[0]["instance_token"],
                        "category_token": token(self._world.actors[index].kind.category),
                        "nbr_annotations": len(rows),
                        "first_annotation_token": rows[0]["token"],
                        "last_annotation_token": rows[-1]["token"],
                    }
                )

    def _add_scene(self) -> None:
        samples, log = _linked(self._tables["sample"]), token(self._name, "log")
        self._tables["log"].append(
            {"token": log, "logfile": self._name, "vehicle": SIMULATED_VEHICLE, "date_captured": "", "location": ""}
        )
        self._tables["scene"].append(
            {
                "token": token(self._name),
                "log_token": log,
                "nbr_samples": len(samples),
                "first_sample_token": samples[0]["token"],
                "last_sample_token": samples[-1]["token"],
                "name": self._name,
                "description": f"Simulated, ego at {self._world.ego_speed:.1f} m/s",
            }
        )


def _linked(rows: list[Row]) -> list[Row]:
    rows[0]["prev"] = rows[-1]["next"] = ""
    for earlier, later in pairwise(rows):
        earlier["next"], later["prev"] = later["token"], earlier["token"]
    return rows
