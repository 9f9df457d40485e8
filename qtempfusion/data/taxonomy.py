"""nuScenes' sensor names, detection classes and attributes."""

from qtf_engines.spec import ObjectClass, OccupancyHead

LIDAR = "LIDAR_TOP"
LIDARS = (LIDAR, "LIDAR_CONCAT")
"""Of several, the one that is read. T4 joins its LiDARs into the second."""
CAMERAS = ("CAM_FRONT", "CAM_FRONT_RIGHT", "CAM_FRONT_LEFT", "CAM_BACK", "CAM_BACK_LEFT", "CAM_BACK_RIGHT")

VEHICLE = ("vehicle.moving", "vehicle.stopped", "vehicle.parked")
CYCLE = ("cycle.with_rider", "cycle.without_rider")
PEDESTRIAN = ("pedestrian.moving", "pedestrian.standing", "pedestrian.sitting_lying_down")
ATTRIBUTES = (*VEHICLE, *CYCLE, *PEDESTRIAN)

CLASSES = (
    ObjectClass("car", VEHICLE),
    ObjectClass("truck", VEHICLE),
    ObjectClass("bus", VEHICLE),
    ObjectClass("trailer", VEHICLE),
    ObjectClass("construction_vehicle", VEHICLE),
    ObjectClass("pedestrian", PEDESTRIAN),
    ObjectClass("motorcycle", CYCLE),
    ObjectClass("bicycle", CYCLE),
    ObjectClass("traffic_cone"),
    ObjectClass("barrier"),
)
CLASS_NAMES = tuple(item.name for item in CLASSES)

_PARKS = ("vehicle.moving", "vehicle.parked")
PUBLISHED_CLASSES = (
    ObjectClass("car", _PARKS),
    ObjectClass("truck", _PARKS),
    ObjectClass("construction_vehicle", _PARKS),
    ObjectClass("bus", ("vehicle.moving", "vehicle.stopped")),
    ObjectClass("trailer", _PARKS),
    ObjectClass("barrier"),
    ObjectClass("motorcycle", CYCLE),
    ObjectClass("bicycle", CYCLE),
    ObjectClass("pedestrian", PEDESTRIAN[:2]),
    ObjectClass("traffic_cone"),
)
"""In the order of mmdetection3d's models, which choose an attribute by speed."""

_SCENERY = "driveable_surface", "other_flat", "sidewalk", "terrain", "manmade", "vegetation"
OCCUPANCY = OccupancyHead(
    classes=(*sorted(CLASS_NAMES), *_SCENERY), corner=(-50.0, -50.0, -5.0), voxel_size=0.5, shape=(200, 200, 16)
)
"""SurroundOcc's grid and classes."""

BICYCLE_RACK = "static_object.bicycle_rack"
UNSCORED_CATEGORIES = (
    "animal",
    BICYCLE_RACK,
    *(f"human.pedestrian.{kind}" for kind in ("personal_mobility", "stroller", "wheelchair")),
    *(f"movable_object.{kind}" for kind in ("debris", "pushable_pullable")),
    *(f"vehicle.emergency.{kind}" for kind in ("ambulance", "police")),
)
CLASS_OF_CATEGORY = {
    "vehicle.car": "car",
    "vehicle.truck": "truck",
    "vehicle.bus.bendy": "bus",
    "vehicle.bus.rigid": "bus",
    "vehicle.trailer": "trailer",
    "vehicle.construction": "construction_vehicle",
    "human.pedestrian.adult": "pedestrian",
    "human.pedestrian.child": "pedestrian",
    "human.pedestrian.construction_worker": "pedestrian",
    "human.pedestrian.police_officer": "pedestrian",
    "vehicle.motorcycle": "motorcycle",
    "vehicle.bicycle": "bicycle",
    "movable_object.trafficcone": "traffic_cone",
    "movable_object.barrier": "barrier",
}
