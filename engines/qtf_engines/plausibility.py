"""Sensor data that is well formed but implausible: wrong units, transform directions or image sizes.

These checks give entries of `Detector.problems`. What is malformed is refused in `frame`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qtf_engines.arrays import Array
from qtf_engines.frame import Camera, Frame, Sweep
from qtf_engines.manifest import CameraMount, CloudStatistics, Rig
from qtf_engines.spec import LidarSpec, Pillars
from qtf_engines.sweeps import select_sweeps

_MAX_SENSOR_DISTANCE_METERS = 25.0
"""From the ego origin: the length of a truck with its trailer."""
_MAX_SPEED_METERS_PER_SECOND = 100.0
_MAX_HEIGHT_CHANGE_METERS = 2.5
_MAX_ROTATION_DEGREES = 45.0
_MAX_PRINCIPAL_POINT_OFFSET = np.array([0.07, 0.15])
"""From the image center, as fractions of the width and the height."""
_CAMERA_TOLERANCE = 0.03
_IMAGE_SCALE_TOLERANCE = 0.08

_SAMPLED_POINT_COUNT = 512
_MIN_POINT_COUNT = 64
_PERCENTILE = 95
_MAX_RANGE_METERS = 1000.0
_MAX_SCALE_FACTOR = 8.0
"""Scenes and LiDAR models differ by less. Units differ by 16 (12-bit intensity) to 1,000 (millimeters)."""
_MAX_RANGE_REDUCTION = 32.0
"""Ranges are much shorter in a garage than on a road."""


@dataclass(frozen=True)
class SensorReference:
    """What is known of the calibration data. Without a part of it, only the absolute limits apply."""

    rig: Rig | None = None
    cloud_statistics: CloudStatistics | None = None


def compute_cloud_statistics(frames: Iterable[Frame]) -> CloudStatistics | None:
    """Return the manifest's `cloud_statistics` for the sweeps of `frames`, or None if none has enough points."""
    percentiles = [item for frame in frames for sweep in frame.sweeps if (item := _compute_percentiles(sweep.points))]
    if not percentiles:
        return None
    ranges, intensities = zip(*percentiles, strict=True)
    return {"range": (min(ranges), max(ranges)), "intensity": (min(intensities), max(intensities))}


def _compute_percentiles(points: Array) -> tuple[float, float] | None:
    """Return `_PERCENTILE` of the range and of the absolute intensity, from a sample of the valid returns."""
    # An odd stride visits every beam of a cloud that is stored in firing order.
    sample = np.array(points[:: (len(points) // _SAMPLED_POINT_COUNT) | 1, :4], np.float64)
    ranges = np.sqrt(np.einsum("ij,ij->i", sample[:, :3], sample[:, :3]))
    is_return = (ranges > 0) & np.isfinite(ranges + sample[:, 3])
    values = np.stack([ranges[is_return], np.abs(sample[is_return, 3])])
    if values.shape[1] < _MIN_POINT_COUNT:
        return None
    index = values.shape[1] * _PERCENTILE // 100
    values.partition(index)
    return float(values[0, index]), float(values[1, index])


def find_cloud_problems(frame: Frame, lidar: LidarSpec, reference: SensorReference) -> list[str]:
    """Describe the first of the merged sweeps whose ranges or intensities are far from the calibration data's."""
    for sweep in select_sweeps(frame, lidar) if lidar.cloud else ():
        percentiles = _compute_percentiles(sweep.points)
        if percentiles and (problems := list(_compare_percentiles(*percentiles, lidar, reference.cloud_statistics))):
            return problems
    return []


def _compare_percentiles(
    point_range: float, intensity: float, lidar: LidarSpec, statistics: CloudStatistics | None
) -> Iterator[str]:
    range_problem = f"A cloud's {_PERCENTILE}th percentile of range is {point_range:.3g}"
    intensity_problem = f"A cloud's {_PERCENTILE}th percentile of intensity is {intensity:.3g}"
    range_remedy = "Give x, y and z in meters, in the LiDAR's frame."
    intensity_remedy = "Give intensity in column 3, on the scale of the calibration data."
    if statistics is None:
        if point_range > _MAX_RANGE_METERS:
            yield f"{range_problem}. {range_remedy}"
        if isinstance(lidar.cloud, Pillars) and intensity > 2 * lidar.cloud.max_intensity:
            yield f"{intensity_problem}, and max_intensity is {lidar.cloud.max_intensity:g}. {intensity_remedy}"
        return
    low, high = statistics["range"]
    if not low / _MAX_RANGE_REDUCTION <= point_range <= high * _MAX_SCALE_FACTOR:
        yield f"{range_problem}, and was {low:.3g} to {high:.3g} in calibration. {range_remedy}"
    low, high = statistics["intensity"]
    if not low / _MAX_SCALE_FACTOR <= intensity <= high * _MAX_SCALE_FACTOR:
        yield f"{intensity_problem}, and was {low:.3g} to {high:.3g} in calibration. {intensity_remedy}"


def find_geometry_problems(frame: Frame, lidar: LidarSpec, reference: SensorReference) -> list[str]:
    """Describe the poses and intrinsics of `frame` that do not fit its vehicle or its images."""
    ego_from_global = np.linalg.inv(frame.global_from_ego)
    mounts: Mapping[str, CameraMount] = reference.rig["cameras"] if reference.rig else {}
    problems = [_find_lidar_problem(select_sweeps(frame, lidar), frame.time, ego_from_global, reference.rig)]
    for name, camera in frame.cameras.items():
        problems.append(_find_camera_pose_problem(name, ego_from_global @ camera.global_from_camera, mounts.get(name)))
        problems.append(_find_intrinsics_problem(name, camera, mounts.get(name)))
    return [problem for problem in problems if problem]


def _describe_pose_problem(sensor_name: str, parameter_name: str, finding: str) -> str:
    return (
        f"The pose of {sensor_name} {finding}. Check that {parameter_name} and global_from_ego are in meters, "
        "map to the same global frame, and are neither inverted nor transposed."
    )


def _find_mount_error(ego_from_sensor: Array, expected: Sequence[Sequence[float]] | None, age: float) -> str | None:
    """`expected` is `ego_from_sensor` in calibration. `age` is the time from the sensor's pose to the ego's."""
    distance = np.linalg.norm(ego_from_sensor[:3, 3])
    if distance > _MAX_SENSOR_DISTANCE_METERS + _MAX_SPEED_METERS_PER_SECOND * age:
        return f"is {distance:.0f} m from the vehicle"
    if np.linalg.det(ego_from_sensor) < 0:
        return "is mirrored relative to the vehicle"
    if expected and not age and abs(ego_from_sensor[2, 3] - expected[2][3]) > _MAX_HEIGHT_CHANGE_METERS:
        return f"is at z = {ego_from_sensor[2, 3]:.1f} m on the vehicle, and was at {expected[2][3]:.1f} in calibration"
    return None


def _find_lidar_problem(sweeps: Sequence[Sweep], time: float, ego_from_global: Array, rig: Rig | None) -> str | None:
    """A LiDAR's rotation is not compared with the rig's: its axes differ from one vehicle to the next."""
    for index, sweep in enumerate(sweeps):
        age = abs(time - sweep.time) if index else 0.0
        if finding := _find_mount_error(ego_from_global @ sweep.global_from_lidar, rig and rig["ego_from_lidar"], age):
            sensor_name = f"the sweep of {age:.2f} s ago" if index else "the LiDAR"
            return _describe_pose_problem(sensor_name, "global_from_lidar", finding)
    return None


def _find_camera_pose_problem(name: str, ego_from_camera: Array, mount: CameraMount | None) -> str | None:
    expected = mount["ego_from_camera"] if mount else None
    finding = _find_mount_error(ego_from_camera, expected, 0.0)
    if expected and not finding:
        trace = np.vdot(ego_from_camera[:3, :3], np.array(expected)[:3, :3])
        degrees = np.degrees(np.arccos(min(max((trace - 1) / 2, -1), 1)))
        if degrees > _MAX_ROTATION_DEGREES:
            finding = f"is rotated by {degrees:.0f} degrees from its mount in calibration"
    return finding and _describe_pose_problem(name, "global_from_camera", finding)


def _find_intrinsics_problem(name: str, camera: Camera, mount: CameraMount | None) -> str | None:
    image_size = np.array(camera.image.shape[1::-1])
    principal_point = camera.intrinsics[:2, 2]
    if _fits_image(camera.intrinsics, image_size, mount):
        return None
    return (
        f"The intrinsics of {name}, with the principal point ({principal_point[0]:.4g}, {principal_point[1]:.4g}), "
        f"are not for its image of {image_size[0]} x {image_size[1]} pixels. Scale or crop them with the image."
    )


def _fits_image(intrinsics: Array, image_size: Array, mount: CameraMount | None) -> bool:
    """`image_size` is the width and the height."""
    relative_principal_point = intrinsics[:2, 2] / image_size
    if mount:
        expected = np.array(mount["intrinsics"])
        expected_size = np.array(mount["image_size"][::-1])
        if np.abs(relative_principal_point - expected[:2, 2] / expected_size).max() <= _CAMERA_TOLERANCE:
            return True
        # The calibration camera at another resolution, where the image was scaled by another factor.
        scale = intrinsics[0, 0] / expected[0, 0]
        is_same_camera = np.abs(intrinsics[:2] / scale - expected[:2]).max() <= _CAMERA_TOLERANCE * expected[0, 0]
        if is_same_camera and (np.abs(image_size / expected_size / scale - 1) > _IMAGE_SCALE_TOLERANCE).all():
            return False
    return bool((np.abs(relative_principal_point - 0.5) <= _MAX_PRINCIPAL_POINT_OFFSET).all())
