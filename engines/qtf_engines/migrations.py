"""What earlier releases stored, in today's format."""

from typing import Any

from qtf_engines.files import FORMAT

Fields = dict[str, Any]


def migrate_manifest(manifest: Fields) -> Fields:
    """Return a manifest of any format in the current one."""
    if manifest["format"] == 1:
        manifest = _manifest_from_format_1(manifest)
    if manifest["format"] < 4:
        remove_class_ranges(manifest)
        manifest |= {"origin": None, "quality": None}
        if examples := manifest["examples"]:
            manifest["quality"] = {"stage": "simulated", "held_out": False, "agreement": None, "snr": examples["snr"]}
            # These formats did not store a selection's k. Their limits are for outputs that are compared sorted.
            examples |= {"kind": "real", "row_counts": {}}
    return manifest | {"format": FORMAT}


def remove_class_ranges(fields: Any) -> None:
    """Formats 2 and 3 stored nuScenes' scoring range in each class of each `spec` under `fields`."""
    if isinstance(fields, dict):
        for object_class in fields.get("spec", {}).get("classes", ()):
            object_class.pop("max_range", None)
        for value in fields.values():
            remove_class_ranges(value)


def spec_from_format_1(old: Fields) -> Fields:
    cameras, lidar = dict(old["cameras"]), dict(old["lidar"])
    lift = {"heights": cameras.pop("lift_heights"), "kind": "heights"}
    cloud = {
        "per_cell": lidar.pop("pillars_per_cell"),
        "points": lidar.pop("points_per_pillar"),
        "max_intensity": lidar.pop("max_intensity"),
        "kind": "pillars",
    }
    capacities = {"pillars": lidar.pop("max_pillars")}
    return {
        "cameras": cameras | {"scaled_width": cameras["width"], "resampling": "triangle", "lift": lift},
        "lidar": lidar | {"keeps_newest_body": False, "cloud": cloud},
        "grid": old["grid"] | {"frame": "ego"},
        "classes": old["classes"],
        "head": {"min_score": old["min_score"], "max_boxes": old["max_boxes"], "kind": "centres"},
        "state": {"channels": old["state_channels"], "max_time_gap": old["max_time_gap"]},
        "capacities": capacities,
    }


def _manifest_from_format_1(old: Fields) -> Fields:
    """Such a folder has no frames to verify with, and does not say which GPU its engine is for."""
    target = {"name": "desktop", "tensorrt": ["10.0", None], "strongly_typed": True, "vehicle": False}
    graph = {"file": "model.onnx", "fp16": False, "fp32_layers": [], "fp32_outputs": [], "multiply_adds": {}}
    spec = {"spec": spec_from_format_1(old["spec"]), "seen_splits": []} if "spec" in old else {}
    engine = old["engine"] and old["engine"] | {"source": old["onnx"]["sha256"], "gpu": None, "capabilities": []}
    if engine and engine["plan"]:
        engine["plan"] = engine["plan"] | {"fused_attention": 0}
    return (
        old
        | spec
        | {
            "format": 2,
            "target": target,
            "onnx": old["onnx"] | graph | {"attention_blocks": 0},
            "engine": engine,
            "host_check": None,
            "baselines": {},
            "examples": None,
            "files": {"model.onnx": old["onnx"]["sha256"]},
        }
    )
