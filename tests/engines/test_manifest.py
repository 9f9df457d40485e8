"""Damaged manifests and impossible configuration values."""

import copy
import json
import math
from contextlib import suppress
from functools import reduce
from operator import getitem

import pytest

import fake_gpu
from qtempfusion.models.configuring import configure
from qtf_engines import Detector, QtfError
from qtf_engines.bench import bench
from qtf_engines.build import build, describe_build
from qtf_engines.deployment import Deployment
from qtf_engines.files import FORMAT
from qtf_engines.verify import verify_stages
from small_deployments import copy_stored_detector

MISSING = object()


def list_paths(value, path=()):
    """Yield the keys that lead to each value, with only the first item of a list or of a table of names."""
    if path:
        yield path
    keys = list(value) if isinstance(value, dict) else [0] if isinstance(value, list) and value else []
    for key in keys[:1] if path[-1:] in [("files",), ("multiply_adds",), ("cameras",)] and "spec" not in path else keys:
        yield from list_paths(value[key], (*path, key))


def write_changed_manifest(directory, manifest, path, value):
    changed = copy.deepcopy(manifest)
    parent = reduce(getitem, path[:-1], changed)
    if value is MISSING:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    (directory / "manifest.json").write_text(json.dumps(changed))


def use_deployment(directory):
    deployment = Deployment(directory)
    for operation in (
        lambda: describe_build(deployment.manifest),
        lambda: Detector.load(directory, "cpu"),
        lambda: list(verify_stages(deployment)),
        lambda: str(bench(deployment, "tensorrt", frames=1)),
    ):
        with suppress(QtfError):
            operation()


def test_a_missing_or_mistyped_key_is_refused_or_never_read(tmp_path, monkeypatch):
    fake_gpu.install(monkeypatch, fake_gpu.GEFORCE)
    directory = copy_stored_detector(tmp_path)
    build(Deployment(directory))
    manifest = json.loads((directory / "manifest.json").read_text())
    assert manifest["format"] == FORMAT  # so that no migration supplies a missing key
    for value in (MISSING, None, "text", [[]]):
        accepted_paths = []
        for path in list_paths(manifest):
            write_changed_manifest(directory, manifest, path, value)
            with suppress(QtfError):
                Deployment(directory)
                accepted_paths.append(path)
        assert 0 < len(accepted_paths) < len(list(list_paths(manifest))) * 0.6
        # Running the model for each accepted change would take minutes, so they are combined, innermost first.
        combined = manifest
        for path in reversed(accepted_paths):
            if path not in [("examples",), ("engine",)]:
                write_changed_manifest(directory, combined, path, value)
                with suppress(QtfError):
                    Deployment(directory)
                    combined = json.loads((directory / "manifest.json").read_text())
        (directory / "manifest.json").write_text(json.dumps(combined))
        use_deployment(directory)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("target",), MISSING, "missing required field `target`"),
        (("spec",), MISSING, "missing required field `spec`"),
        (("onnx", "sha256"), MISSING, r"`sha256` at `\$.onnx`"),
        (("target", "tensorrt"), "10.3", r"Expected `array`, got `str` at `\$.target.tensorrt`"),
        (("inputs", 0, "type"), "real", r"\$.inputs\[0\].type"),
        (("examples", "frames", 0, "limits", "extra"), 0.1, r"that `\$.outputs` lacks"),
        (("examples", "taps", 0, "limit"), math.nan, r"\$.examples.taps\[0\].limit"),
        (("cloud_statistics",), {"range": [1, 2]}, "`intensity`"),
        (("spec", "grid", "cells"), 16.5, r"Expected `int`, got `float` at `\$.spec.grid.cells`"),
        (("spec", "grid", "cells"), 32, "the input 'lift' has the shape"),
        (("spec", "grid", "frame"), "world", r"\$.spec.grid.frame"),
        (("spec", "head", "kind"), "other", "Invalid kind 'other'"),
        (("spec", "head", "min_score"), 1.0, r"less than 1, not 1.0 at `\$.spec.head`"),
        (("spec", "classes", 0), MISSING, "'heatmap' lacks the 9 channels"),
        (("spec", "capacities"), {}, "every table needs its capacity"),
    ],
)
def test_the_message_names_the_damaged_key(tmp_path, path, value, message):
    directory = copy_stored_detector(tmp_path)
    write_changed_manifest(directory, json.loads((directory / "manifest.json").read_text()), path, value)
    with pytest.raises(QtfError, match=f"manifest.json is damaged: .*{message}"):
        Detector.load(directory, "cpu")


@pytest.mark.parametrize("file_format", [1, 2, 3])
def test_unknown_keys_are_kept(tmp_path, file_format):
    directory = copy_stored_detector(tmp_path, file_format)
    write_changed_manifest(directory, json.loads((directory / "manifest.json").read_text()), ("onnx", "extra"), [1])
    assert Deployment(directory).manifest["onnx"]["extra"] == [1]


def test_a_format_1_engine_record_is_valid(tmp_path):
    directory = copy_stored_detector(tmp_path, 1)
    record = {"sha256": "0", "builder": "tensorrt-rtx", "version": "1.7", "gpus": "desktop GPUs"}
    record["plan"] = {"int8_share": 0.5, "float_layers": []}
    write_changed_manifest(directory, json.loads((directory / "manifest.json").read_text()), ("engine",), record)
    assert "50.0%" in describe_build(Deployment(directory).manifest)[1]


def configure_with_change(tmp_path, preset_name, keys, value):
    changes = reduce(lambda inner, key: {key: inner}, reversed(keys), value)
    (tmp_path / "config.json").write_text(json.dumps({"preset": preset_name} | changes))
    return configure(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("preset_name", "key", "value"),
    [
        *((name, "spec.head.min_score", value) for name in ("tiny", "tiny+tasks", "tiny+sparse") for value in (0, 1)),
        ("tiny", "spec.lidar.z_range", [4.5, -1.5]),
        ("tiny", "spec.lidar.z_range", [1, 1]),
        ("tiny", "spec.lidar.body_radius", -1),
        ("tiny", "spec.cameras.std", [58, 0, 57]),
        ("tiny", "spec.cameras.crop_centre", 1.5),
        ("tiny", "spec.cameras.lift.heights", []),
        ("tiny", "spec.classes", []),
        ("tiny", "spec.classes", [{"name": "car"}, {"name": "car"}]),
        ("tiny", "camera.encoder.taps", []),
        ("tiny", "camera.encoder.overrides", {"depth": -1}),
        ("tiny+depth", "spec.cameras.lift.first_depth", -1),
        ("tiny+depth", "spec.cameras.lift.widths", [4, 2, 16, 64]),
        ("tiny+voxels", "spec.lidar.cloud.steps", [{"kernel": [3] * 3, "stride": [0] * 3, "padding": [1] * 3}]),
        ("tiny+tasks", "spec.head.iou_threshold", 1.5),
        ("tiny+tasks", "spec.head.candidates", 0),
        ("tiny+tasks", "spec.head.sizes", [11, -1]),
        ("tiny+queries", "spec.head.limits", [-61.2, 10]),
        ("tiny+queries", "spec.head.queries", 10**6),
        ("tiny+occupancy", "spec.head.classes", []),
    ],
)
def test_an_impossible_configuration_value_is_named(tmp_path, preset_name, key, value):
    keys = key.split(".")
    with pytest.raises(QtfError, match=keys[-1]):
        configure_with_change(tmp_path, preset_name, keys, value)


@pytest.mark.parametrize("preset_name", ["tiny+depth+voxels+queries", "tiny+tasks", "tiny+sparse", "tiny+occupancy"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_no_number_of_a_configuration_may_be_non_finite(tmp_path, preset_name, value):
    fields = configure(preset_name).model_dump(mode="json")
    for path in list_paths(fields):
        if type(reduce(getitem, path, fields)) in (int, float):
            write_changed_manifest(tmp_path, fields | {"preset": preset_name}, path, value)
            with pytest.raises(QtfError, match="is not valid"):
                configure(tmp_path / "manifest.json")
