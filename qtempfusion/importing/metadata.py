"""The training configuration that an mmdetection3d checkpoint records, compared with the one that qtf assumes.

Tensor shapes do not depend on the class order, point range or voxel size, so only `meta` can show a difference.
"""

import ast
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qtempfusion.errors import QtfError
from qtf_engines.spec import PointPillars, Spec, TaskHeads, Voxels

_CONFIG_KEYS = ("cfg", "config")
"""mmengine's and mmcv's."""
_TRAINING_DATASETS = ("train_dataloader.", "data.train.")
_VARIABLES = {"point_cloud_range": "point_cloud_range", "voxel_size": "voxel_size", "class_names": "classes"}
"""Top-level variables, and the setting that each conventionally holds."""


class _Setting(NamedTuple):
    key: str
    """The full path, such as `meta.cfg.model.pts_voxel_encoder.voxel_size`."""
    name: str
    value: Any


def list_differences(metadata: Any, spec: Spec, source: Path) -> list[str]:
    """Describe each setting of `metadata`, the checkpoint's `meta` entry, that differs from `spec`."""
    expected = _get_expected_settings(spec)
    differences: dict[tuple[str, str], str] = {}
    for key, name, value in _find_settings(metadata, source) if isinstance(metadata, Mapping) else ():
        if name in expected and value is not None and not _is_equal(value, expected[name]):
            differences.setdefault((name, str(value)), f"{key} is {value}, not {expected[name]}")
    return list(differences.values())


def _get_expected_settings(spec: Spec) -> dict[str, Any]:
    cloud = spec.lidar.cloud
    assert isinstance(cloud, PointPillars | Voxels)
    extent = spec.grid.extent
    min_z, max_z = spec.lidar.z_range
    point_range = [-extent, -extent, min_z, extent, extent, max_z]
    voxel_width = round(spec.grid.cell_size / cloud.per_cell, 6)
    layer_count = cloud.layers if isinstance(cloud, Voxels) else 1
    expected = {
        "classes": spec.class_names,
        "point_cloud_range": point_range,
        "pc_range": point_range,
        "voxel_size": [voxel_width, voxel_width, (max_z - min_z) / layer_count],
        "out_size_factor": cloud.per_cell,
        "max_num_points": cloud.points,
    }
    if isinstance(spec.head, TaskHeads):
        groups = np.split(np.array(spec.class_names), np.cumsum(spec.head.sizes)[:-1])
        expected |= {"tasks": [group.tolist() for group in groups], "legacy": False, "norm_bbox": True}
    return expected


def _find_settings(metadata: Mapping[Any, Any], source: Path) -> list[_Setting]:
    """A head's channels follow the class order of the training dataset, whatever names its tasks list.

    Dataset wrappers, validation datasets, pipelines and top-level variables keep unused values of `_base_` files.
    They are ignored, except that a variable counts where nothing else records its setting.
    """
    settings = [
        _Setting(f"meta.{path}", "classes", value)
        for path, value in _flatten(metadata)
        if path in ("CLASSES", "dataset_meta.classes", "dataset_meta.CLASSES") and value is not None
    ]
    variables = []
    for config_key in _CONFIG_KEYS:
        config = dict(_flatten(_parse_config(metadata.get(config_key), f"{source}: meta.{config_key}")))
        class_paths = [path for path in config if path.startswith(_TRAINING_DATASETS) and path.endswith(".classes")]
        innermost_path = max(class_paths, key=lambda path: path.split(".").count("dataset"), default=None)
        for path, value in config.items():
            key = f"meta.{config_key}.{path}"
            name = path.rpartition(".")[2]
            if path.startswith("model.") or path == innermost_path:
                settings.append(_Setting(key, name, _get_task_classes(value) if name == "tasks" else value))
            elif path in _VARIABLES:
                variables.append(_Setting(key, _VARIABLES[path], value))
    recorded_names = {setting.name for setting in settings}
    return settings + [variable for variable in variables if variable.name not in recorded_names]


def _get_task_classes(tasks: Any) -> Any:
    if not isinstance(tasks, list | tuple):
        return tasks
    return [task.get("class_names") if isinstance(task, Mapping) else task for task in tasks]


def _flatten(mapping: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _is_equal(actual: Any, expected: Any) -> bool:
    if isinstance(expected, list):
        if not isinstance(actual, list | tuple):
            return False
        if len(actual) == 2 and isinstance(expected[0], float):  # box coders record x and y only
            expected = expected[:2]
        return len(actual) == len(expected) and all(map(_is_equal, actual, expected))
    if isinstance(expected, float):
        return isinstance(actual, int | float) and abs(actual - expected) < 1e-5
    return bool(actual == expected)


def _parse_config(config: Any, description: str) -> Mapping[Any, Any]:
    """Return the top-level assignments of `config`, which is Python source text. It is parsed and never executed."""
    if not isinstance(config, str):
        return config if isinstance(config, Mapping) else {}
    variables: dict[str, Any] = {}
    try:
        for statement in ast.parse(config).body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    variables[name] = _evaluate(value, variables)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise QtfError(
            f"{description} is not a valid configuration ({error}), so its classes, range and voxel size are unknown. "
            "If they are the published ones, save the checkpoint's `state_dict` alone and import that file."
        ) from error
    return variables


def _evaluate(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    """Evaluate literals, `dict(...)`, variables and `variable[:n]`. Any other expression gives its source text."""
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return {keyword.arg: _evaluate(keyword.value, variables) for keyword in keywords}
        case ast.Dict(keys=keys, values=values):
            items = zip(keys, values, strict=True)
            return {key.value: _evaluate(value, variables) for key, value in items if isinstance(key, ast.Constant)}
        case ast.List(elts=elements) | ast.Tuple(elts=elements):
            return [_evaluate(element, variables) for element in elements]
        case ast.Name(id=name) if name in variables:
            return variables[name]
        case ast.Subscript(ast.Name(id=name), ast.Slice(None, ast.Constant(int(stop)), None)):
            if isinstance(variables.get(name), list):
                return variables[name][:stop]
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return ast.unparse(node)
