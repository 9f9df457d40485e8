"""A dataset's own categories and attributes, as nuScenes' detection classes and theirs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from qtempfusion.data.taxonomy import ATTRIBUTES, CLASS_NAMES, CLASS_OF_CATEGORY, CLASSES
from qtempfusion.errors import QtfError, unknown
from qtf_engines.files import read_json

ClassMap = dict[str, str | None]
"""From a category to its class, or to None to leave it out."""
GivenClassMap = Mapping[str, str | None] | Path | str | None

_T4 = {
    "vehicle.bus": "bus",
    "motorbike": "motorcycle",
    "movable_object.traffic_cone": "traffic_cone",
    **{f"pedestrian.{kind}": "pedestrian" for kind in ("adult", "child", "construction_worker", "police_officer")},
}
_USUAL = CLASS_OF_CATEGORY | _T4 | {name: name for name in CLASS_NAMES}


def read_class_map(given: GivenClassMap) -> ClassMap | None:
    if given is None:
        return None
    content = read_json(Path(given)) if isinstance(given, str | Path) else given
    if not isinstance(content, Mapping):
        raise QtfError(f'{given} must map categories to classes, as in {{"other_vehicle": "truck", "animal": null}}.')
    for name in content.values():
        if name is not None and name not in CLASS_NAMES:
            raise unknown("class", str(name), CLASS_NAMES)
    return dict(content)


def classes_of(categories: list[str], class_map: ClassMap) -> list[str]:
    """A category without a class keeps a name that no class has."""
    for name in class_map.keys() - set(categories):
        raise unknown("category", name, categories)
    return [(_USUAL | class_map).get(name, name) or f"{name} (left out)" for name in categories]


def select_attribute(class_name: str, attributes: Sequence[str]) -> str:
    """Return the nuScenes attribute of a box that has `attributes`, in any order, or an empty string.

    T4's `vehicle_state.moving` and Lyft's `object_action_parked` match by their suffix. Without a match for the class,
    a nuScenes attribute of another class is kept, as in nuscenes-devkit.
    """
    candidates = next((item.attributes for item in CLASSES if item.name == class_name), ())
    matches = [name for name in attributes if name in candidates]
    for name in attributes:
        if name not in ATTRIBUTES:
            matches += [item for item in candidates if name.endswith(item.partition(".")[2])]
    return next(iter(matches + [name for name in attributes if name in ATTRIBUTES]), "")
