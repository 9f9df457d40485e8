"""Where things are put along a street, in road coordinates: metres along it, and to the left of its middle."""

from dataclasses import dataclass

import numpy as np

from qtempfusion.simulator.catalogue import KINDS, Kind
from qtf_engines.arrays import Array

LANE_WIDTH = 3.5
KERB, PAVEMENT = 9.0, 3.5
EGO_LANE = -LANE_WIDTH / 2
_MARGIN = 62.0
_ATTEMPTS = 12


@dataclass(frozen=True)
class Actor:
    kind: Kind
    size: Array
    start: Array
    """Road coordinates at time zero."""
    heading: float
    """Radians from the road's direction. It moves that way."""
    speed: float
    in_use: bool
    """Driven, ridden or walking, even if it waits."""


def populate(rng: np.random.Generator, duration: float, ego_speed: float) -> list[Actor]:
    """Actors that keep clear of each other and of the ego, which starts at 0 in `EGO_LANE`."""
    times = np.linspace(0, duration, int(4 * duration) + 2)
    first, last = -_MARGIN, ego_speed * duration + _MARGIN
    tracks = np.stack([1.4 + ego_speed * times, np.full_like(times, EGO_LANE)], axis=1)[None]
    extents = np.array([[3.5, 1.2]])
    actors = []
    for kind in KINDS:
        remaining = rng.poisson(kind.per_100_m * (last - first) / 100 * rng.uniform(0.6, 1.4))
        while remaining > 0:
            count = min(remaining, int(rng.integers(1, kind.group + 1)))
            remaining -= count
            in_use = rng.random() < kind.moving
            for _ in range(_ATTEMPTS):
                group = _group(rng, kind, count, rng.uniform(first, last), in_use, duration)
                new_tracks = np.stack([_track(actor, times) for actor in group])
                new_extents = np.stack([_extent(actor) for actor in group])
                gaps = np.abs(new_tracks[:, None] - tracks) - (new_extents[:, None] + extents)[:, :, None]
                if not (gaps < 0).all(axis=-1).any():
                    tracks, extents = np.vstack([tracks, new_tracks]), np.vstack([extents, new_extents])
                    actors += group
                    break
    return actors


def _group(
    rng: np.random.Generator, kind: Kind, count: int, along: float, in_use: bool, duration: float
) -> list[Actor]:
    """A row of actors that are around `along` halfway through the scene."""
    across, heading = _spot(rng, kind, in_use)
    waits = kind.habit == "vehicle" and rng.random() < 0.2
    speed = rng.uniform(*kind.speed) if in_use and not waits else 0.0
    position = np.array([along, across]) - speed * duration / 2 * np.array([np.cos(heading), np.sin(heading)])
    group = []
    for _ in range(count):
        size = np.array(kind.size) * np.exp(kind.size_spread * (0.7 * rng.normal() + 0.7 * rng.normal(size=3)))
        askew = 0.0 if speed else rng.normal(0, 0.05)
        reach = _extent(Actor(kind, size, position, heading + askew, speed, in_use)) * [1, 0]
        group.append(Actor(kind, size, position + reach, heading + askew, speed, in_use))
        gap = rng.uniform(3, 9) if in_use and kind.habit != "walker" else rng.uniform(0.3, 1.3)
        position = position + 2 * reach + [gap, 0]
    return group


def _spot(rng: np.random.Generator, kind: Kind, in_use: bool) -> tuple[float, float]:
    """The offset to the left, and the heading. Traffic keeps right."""
    side = float(rng.choice([-1, 1]))
    with_traffic = np.pi if side > 0 else 0.0
    anywhere = rng.uniform(-np.pi, np.pi)
    square = np.pi / 2 * float(rng.integers(4))
    match kind.habit:
        case "vehicle" | "cycle" if in_use:
            return side * LANE_WIDTH * float(rng.choice([0.5, 1.5])) + rng.normal(0, 0.2), with_traffic
        case "vehicle" if rng.random() < 0.3:
            return side * (KERB - 0.9 + rng.normal(0, 0.2)), with_traffic
        case "vehicle":
            return side * (KERB + 5.5 + rng.exponential(8)), square if rng.random() < 0.8 else anywhere
        case "cycle":
            return side * (KERB - 1 + rng.exponential(4)), square + rng.normal(0, 0.25)
        case "walker":
            along_pavement = rng.choice([0, np.pi]) + rng.normal(0, 0.1)
            return side * (KERB + rng.exponential(4)), along_pavement if rng.random() < 0.75 else anywhere
        case "roadworks":
            return side * (LANE_WIDTH + 0.3 + rng.exponential(4)), np.pi / 2
        case "roadside":
            return side * (KERB + 0.5 + rng.exponential(7)), square
        case "building":
            return side * rng.uniform(KERB + 13, KERB + 40), square


def _track(actor: Actor, times: Array) -> Array:
    direction = np.array([np.cos(actor.heading), np.sin(actor.heading)])
    return np.asarray(actor.start + actor.speed * times[:, None] * direction)


def _extent(actor: Actor) -> Array:
    """Half the footprint along and across the road."""
    cos, sin = abs(np.cos(actor.heading)), abs(np.sin(actor.heading))
    return np.asarray(np.array([[cos, sin], [sin, cos]]) @ actor.size[:2] / 2)
