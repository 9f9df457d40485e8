"""A rig like nuScenes': a 32-beam roof LiDAR and six cameras, and what each records of a `World`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qtempfusion.data.poses import euler_transform, transform
from qtempfusion.simulator.layout import KERB, LANE_WIDTH, PAVEMENT
from qtempfusion.simulator.raycast import GROUND, MAX_RANGE, NOTHING, cast
from qtempfusion.simulator.world import World
from qtf_engines.arrays import Array, kernel

_BEAMS, _FIRINGS = 32, 1084
_RANGE_NOISE = 0.02
_EGO_FROM_OPTICAL = transform(np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]]), (0, 0, 0))
_CAMERAS = {
    # Position, yaw in degrees, focal length in image widths, seconds before the LiDAR's timestamp.
    "CAM_FRONT": ((1.70, 0.0, 1.51), 0, 0.79, 0.035),
    "CAM_FRONT_RIGHT": ((1.55, -0.49, 1.50), -56, 0.79, 0.028),
    "CAM_FRONT_LEFT": ((1.52, 0.49, 1.51), 55, 0.79, 0.043),
    "CAM_BACK": ((0.03, 0.0, 1.58), 180, 0.506, 0.010),
    "CAM_BACK_LEFT": ((1.04, 0.48, 1.59), 109, 0.79, 0.001),
    "CAM_BACK_RIGHT": ((1.01, -0.48, 1.56), -111, 0.79, 0.020),
}


class Lidar:
    def __init__(self, rng: np.random.Generator) -> None:
        self.ego_from_sensor = euler_transform((0.94, 0, 1.84), -np.pi / 2, *rng.normal(0, 0.008, 2))
        azimuth = np.repeat(np.linspace(np.pi, -np.pi, _FIRINGS, endpoint=False), _BEAMS)
        self._ring = np.tile(np.arange(_BEAMS), _FIRINGS)
        elevation = np.radians(np.linspace(-30.67, 10.67, _BEAMS))[self._ring]
        flat = np.cos(elevation)
        self._rays = np.stack([flat * np.cos(azimuth), flat * np.sin(azimuth), np.sin(elevation)], axis=1)

    def record(self, world: World, time: float, rng: np.random.Generator) -> Array:
        """(n, 5) float32 in the sensor's frame: x, y, z, intensity, ring. Far and dark things lose returns."""
        pose = world.global_from_ego(time) @ self.ego_from_sensor
        phase = euler_transform((0, 0, 0), rng.uniform(0, 2 * np.pi / _FIRINGS))[:3, :3]
        rays = _rotate(self._rays, phase)
        distance, hit, _ = cast(pose[:3, 3].copy(), _rotate(rays, pose[:3, :3]), world.blocks(time))
        # NOTHING and GROUND are negative, so they index the two added entries.
        echo = np.append(world.echo, [0.0, 0.95])[hit] * (1 - (distance / MAX_RANGE) ** 1.5)
        back = np.flatnonzero(rng.random(len(hit)) < echo)
        noise = rng.standard_normal((2, len(back)), np.float32)
        points = np.empty((len(back), 5), np.float32)
        points[:, :3] = rays[back] * (distance[back] + _RANGE_NOISE * noise[0])[:, None]
        intensity = np.append(world.intensity, [0.0, 10.0])[hit[back]] * np.exp(0.4 * noise[1])
        points[:, 3], points[:, 4] = np.minimum(intensity.round(), 255), self._ring[back]
        return points


@dataclass(frozen=True)
class Pinhole:
    ego_from_sensor: Array
    intrinsics: Array
    height: int
    width: int
    lead: float
    """Seconds by which it fires before the LiDAR's timestamp."""

    @cached_property
    def _rays(self) -> Array:
        rows, columns = np.indices((self.height, self.width)).reshape(2, -1)
        rays = _rotate(np.stack([columns, rows, np.ones(len(rows))], axis=1), np.linalg.inv(self.intrinsics))
        return np.asarray(rays / np.linalg.norm(rays, axis=1, keepdims=True))

    def record(self, world: World, time: float, rng: np.random.Generator) -> Array:
        """(height, width, 3) uint8."""
        pose = world.global_from_ego(time) @ self.ego_from_sensor
        origin, rays, blocks = pose[:3, 3].copy(), _rotate(self._rays, pose[:3, :3]), world.blocks(time)
        from_sun = np.arctan2(blocks[:, 3], blocks[:, 2]) - world.sun
        shade = 0.7 + 0.3 * np.abs(np.stack([np.cos(from_sun), np.sin(from_sun), np.ones(len(blocks))], axis=1))
        pixels = _shade(
            *cast(origin, rays, blocks),
            rays,
            origin[:2] - world.pivot,
            abs(world.radius),
            world.colours,
            shade,
            world.light * rng.uniform(0.92, 1.08),
            rng.integers(-7, 8, len(rays), np.int8),
        )
        return pixels.reshape(self.height, self.width, 3)


def mount_cameras(rng: np.random.Generator, width: int) -> dict[str, Pinhole]:
    """Each vehicle's calibration differs a little."""
    height = width * 9 // 16
    cameras = {}
    for name, (position, yaw, focal, lead) in _CAMERAS.items():
        angles = np.radians(np.array([yaw, 0, 0]) + rng.normal(0, 0.5, 3))
        focal_x = focal * width * rng.uniform(0.99, 1.01)
        intrinsics = np.array([[focal_x, 0, 0.51 * width], [0, focal_x, 0.545 * height], [0, 0, 1]])
        cameras[name] = Pinhole(euler_transform(position, *angles) @ _EGO_FROM_OPTICAL, intrinsics, height, width, lead)
    return cameras


@kernel
def _rotate(rays: Array, m: Array) -> Array:
    """`rays @ m.T` without BLAS, whose threads would fight those that simulate other scenes."""
    out = np.empty_like(rays)
    for i in range(len(rays)):
        for axis in range(3):
            out[i, axis] = m[axis, 0] * rays[i, 0] + m[axis, 1] * rays[i, 1] + m[axis, 2] * rays[i, 2]
    return out


@kernel
def _ground_colour(offset: float) -> tuple[float, float, float]:
    """`offset` is the distance from the road's middle line."""
    if offset > KERB + PAVEMENT:
        return 105.0, 112.0, 92.0
    if offset > KERB:
        return 155.0, 150.0, 142.0
    return (215.0, 215.0, 205.0) if (offset + 0.08) % LANE_WIDTH < 0.16 else (82.0, 82.0, 86.0)


@kernel
def _shade(
    distance: Array,
    hit: Array,
    face: Array,
    rays: Array,
    from_pivot: Array,
    radius: float,
    colours: Array,
    shade: Array,
    light: Array,
    noise: Array,
) -> Array:
    pixels = np.empty((len(rays), 3), np.uint8)
    for i in range(len(rays)):
        block, haze, gain = hit[i], 0.3 * distance[i] / MAX_RANGE, 1.0
        if block == NOTHING and rays[i, 2] > 0:
            colour = 175 - 150 * rays[i, 2], 200 - 100 * rays[i, 2], 235.0
        elif block in (GROUND, NOTHING):
            x, y = from_pivot[0] + distance[i] * rays[i, 0], from_pivot[1] + distance[i] * rays[i, 1]
            colour = _ground_colour(abs(np.sqrt(x * x + y * y) - radius))
        else:
            colour, gain = (colours[block, 0], colours[block, 1], colours[block, 2]), shade[block, face[i]]
        for channel in range(3):
            value = (colour[channel] * gain * (1 - haze) + 195 * haze) * light[channel] + noise[i]
            pixels[i, channel] = min(max(value, 0.0), 255.0)
    return pixels
