"""The headers of files that earlier releases stored, in today's format. Their tensors need no change."""

from typing import Any

from qtf_engines.migrations import remove_class_ranges, spec_from_format_1

_Fields = dict[str, Any]


def upgraded(header: _Fields) -> _Fields:
    if header["format"] == 1:
        for owner in (header, header.get("checkpoint", {})):
            if "config" in owner:
                owner["config"] = _config_from_format_1(owner["config"])
        if recipe := header.get("recipe"):
            provenance: _Fields = {key: recipe[key] for key in ("steps", "simulated", "scenes")} | {
                "splits": [],
                "origin": None,
            }
            recipe |= {"provenance": provenance, "config": _config_from_format_1(recipe)}
    if header["format"] < 4:
        remove_class_ranges(header)
        if "report" in header:
            header["calibration_id"] = header["report"]["calibration_hash"]
    return header


def _config_from_format_1(old: _Fields) -> _Fields:
    bev = dict(old["bev"])
    strides = [1, *[2] * (len(bev["widths"]) - 1)]
    return {
        "spec": spec_from_format_1(old["spec"]),
        "camera": {
            "encoder": old["image_encoder"] | {"pads_before_shift": False, "neck": "sum"},
            "channels": old["lift_channels"],
        },
        "lidar_channels": [old["pillar_channels"]],
        "fusion": {"channels": bev.pop("fused_channels"), "kernel": 1},
        "bev": bev | {"strides": strides, "neck": None, "channels": old["spec"]["state_channels"]},
    }
