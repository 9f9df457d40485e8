"""What stands and moves in the simulated world: shapes, sizes, colours and how common each is.

Counts and sizes follow the nuScenes `mini_val` scenes, with the classes that are rare or absent there added.
Trucks and construction vehicles, motorcycles and bicycles, and cones and bollards differ in paint alone.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

Colour = tuple[int, int, int]
Habit = Literal["vehicle", "cycle", "walker", "roadworks", "roadside", "building"]


class Part(NamedTuple):
    """A solid block. Spans are shares of the object's length (rear to front), width and height."""

    length: tuple[float, float]
    width: float
    height: tuple[float, float]
    colour: Colour | None = None
    """None takes the object's paint."""
    echo: float = 1.0
    """The chance that a LiDAR ray comes back, relative to the object's."""


@dataclass(frozen=True)
class Kind:
    category: str | None
    """None is clutter, which is not annotated."""
    per_100_m: float
    size: tuple[float, float, float]
    """Typical length, width and height."""
    parts: tuple[Part, ...]
    paints: tuple[Colour, ...]
    habit: Habit
    moving: float = 0.0
    """The share that is under way."""
    speed: tuple[float, float] = (0, 0)
    size_spread: float = 0.08
    echo: tuple[float, float] = (0.6, 1.0)
    intensity: float = 15.0
    group: int = 1
    """The most that stand in one row."""
    scenery: str = "manmade"
    """The occupancy class of clutter."""


_GLASS, _TYRE, _SKIN, _WHITE = (35, 45, 60), (25, 25, 25), (200, 160, 130), (235, 235, 235)
_CLOTHES = ((40, 50, 90), (150, 40, 50), (220, 220, 210), (45, 45, 45), (70, 130, 170), (120, 90, 140))
_CAR_PAINTS = (_WHITE, (170, 172, 178), (40, 40, 45), (95, 98, 105), (140, 30, 35), (35, 60, 130))
_GREENS = ((50, 95, 45), (75, 110, 50), (95, 105, 60))
_GREYS = ((120, 120, 120), (80, 85, 90), (150, 145, 135))
_BLOCK = (Part((0, 1), 1, (0, 1)),)
_LIGHTS = (Part((0.985, 1), 0.95, (0.25, 0.42), (255, 250, 215)), Part((0, 0.015), 0.95, (0.25, 0.45), (210, 20, 20)))
_WHEELS = (Part((0.12, 0.26), 1, (0, 0.2), _TYRE, 0.6), Part((0.72, 0.86), 1, (0, 0.2), _TYRE, 0.6))
RIDER = (Part((0.3, 0.55), 0.8, (0.45, 0.88)), Part((0.42, 0.55), 0.35, (0.88, 1), _SKIN))
RIDER_HEIGHT = 1.35
"""A cycle with a rider is this many times as tall."""

_TRUCK = Kind(
    "vehicle.truck",
    2.6,
    (6.2, 2.4, 2.8),
    (Part((0.01, 0.7), 1, (0.2, 1)), Part((0.74, 0.99), 0.92, (0.15, 0.72)), *_WHEELS, *_LIGHTS),
    (_WHITE, (60, 90, 150), (150, 155, 160)),
    "vehicle",
    moving=0.2,
    speed=(2, 9),
    size_spread=0.12,
    echo=(0.4, 0.9),
)
_MOTORCYCLE = Kind(
    "vehicle.motorcycle",
    3.2,
    (1.95, 0.65, 1.25),
    (Part((0, 1), 0.25, (0, 0.45), _TYRE, 0.6), Part((0.1, 0.8), 0.65, (0.25, 0.75)), Part((0.7, 0.85), 1, (0.7, 1))),
    ((190, 30, 40), (160, 40, 150)),
    "cycle",
    moving=0.25,
    speed=(2, 7),
    echo=(0.45, 0.9),
    group=2,
)
_CONE = Kind(
    "movable_object.trafficcone",
    4.0,
    (0.38, 0.38, 0.9),
    (Part((0, 1), 1, (0, 0.35)), Part((0.15, 0.85), 0.7, (0.35, 0.7)), Part((0.3, 0.7), 0.4, (0.7, 1))),
    ((255, 105, 15),),
    "roadworks",
    echo=(0.85, 1.0),
    intensity=50,
    group=4,
)

KINDS = (
    Kind(
        None,
        7,
        (16, 10, 9),
        _BLOCK,
        ((175, 160, 140), (140, 90, 75), (190, 190, 195), (100, 110, 125)),
        "building",
        size_spread=0.3,
    ),
    Kind(
        "vehicle.bus.rigid",
        1.1,
        (11.5, 2.9, 3.4),
        (
            Part((0.01, 0.99), 1, (0.1, 0.52)),
            Part((0.01, 0.99), 0.98, (0.52, 0.82), _GLASS, 0.4),
            Part((0.01, 0.99), 1, (0.82, 0.93)),
            Part((0.03, 0.35), 0.7, (0.93, 1)),
            *_WHEELS,
            *_LIGHTS,
        ),
        ((60, 150, 90), (180, 50, 50), _WHITE),
        "vehicle",
        moving=0.5,
        speed=(2, 9),
        echo=(0.4, 0.9),
    ),
    Kind(
        "vehicle.trailer",
        1.2,
        (11.0, 2.8, 3.7),
        (Part((0.01, 1), 1, (0.3, 1)), Part((0.05, 0.3), 1, (0, 0.3), _TYRE), _LIGHTS[1]),
        (_WHITE, (130, 70, 45), (70, 100, 140)),
        "vehicle",
        size_spread=0.12,
        echo=(0.4, 0.9),
    ),
    _TRUCK,
    replace(_TRUCK, category="vehicle.construction", per_100_m=1.6, paints=((240, 190, 20), (235, 160, 25))),
    Kind(
        "movable_object.barrier",
        5.0,
        (0.55, 2.3, 1.0),
        (Part((0, 1), 1, (0, 0.3), (170, 170, 165)), Part((0.3, 0.7), 1, (0.3, 1))),
        ((225, 70, 50), (225, 220, 210)),
        "roadworks",
        intensity=30,
        group=5,
    ),
    Kind(
        "vehicle.car",
        30,
        (4.53, 1.85, 1.67),
        (
            Part((0.01, 0.99), 1, (0.14, 0.6)),
            Part((0.08, 0.68), 0.88, (0.6, 0.94), _GLASS, 0.35),
            Part((0.1, 0.62), 0.84, (0.94, 1)),
            *_WHEELS,
            *_LIGHTS,
        ),
        _CAR_PAINTS,
        "vehicle",
        moving=0.15,
        speed=(2, 11),
        echo=(0.2, 0.8),
        group=5,
    ),
    _MOTORCYCLE,
    replace(_MOTORCYCLE, category="vehicle.bicycle", per_100_m=2.4, paints=((30, 190, 200), (40, 90, 230))),
    _CONE,
    replace(_CONE, category=None, per_100_m=2.0, paints=_GREYS),
    Kind(
        "human.pedestrian.adult",
        16,
        (0.68, 0.63, 1.74),
        (
            Part((0.2, 0.8), 0.65, (0, 0.48), (45, 50, 70), 0.85),
            Part((0.2, 0.75), 0.95, (0.48, 0.85)),
            Part((0.35, 0.55), 0.32, (0.85, 1), (50, 35, 25)),
            Part((0.55, 0.7), 0.3, (0.85, 0.98), _SKIN),
        ),
        _CLOTHES,
        "walker",
        moving=0.7,
        speed=(0.8, 1.7),
        echo=(0.85, 1.0),
        intensity=10,
        group=2,
    ),
    Kind(
        "movable_object.pushable_pullable", 1.0, (0.7, 0.6, 1.15), _BLOCK, _GREYS + _GREENS, "roadside", size_spread=0.2
    ),
    Kind(None, 8, (0.25, 0.25, 5), _BLOCK, _GREYS, "roadside", size_spread=0.3),
    Kind(
        None, 8, (2.4, 1.3, 1.1), _BLOCK, _GREENS, "roadside", size_spread=0.35, echo=(0.4, 0.8), scenery="vegetation"
    ),
    Kind(None, 2, (7, 0.3, 1.6), _BLOCK, _GREYS, "roadside", size_spread=0.3),
    Kind(
        None,
        7,
        (3, 3, 6.5),
        (Part((0.44, 0.56), 0.12, (0, 0.5), (85, 65, 45)), Part((0, 1), 1, (0.5, 1), None, 0.6)),
        _GREENS,
        "roadside",
        size_spread=0.2,
        scenery="vegetation",
    ),
)
