"""The schema of what the runtime reads in a deploy directory's manifest. Other keys are ignored."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Annotated, Any, TypedDict, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from qtf_engines.layout import check_capacities, padded_shapes
from qtf_engines.quality import Quality
from qtf_engines.spec import CentreHead, Spec

_Count = Annotated[int, Meta(ge=0)]
_Length = Annotated[int, Meta(gt=0)]
_NonNegative = Annotated[float, Meta(ge=0)]
_FileName = Annotated[str, Meta(pattern=r"^[^\x00]*[^\x00./]$")]
_Version = Annotated[str, Meta(pattern=r"^\d+(\.\d+)*$")]
_Matrix3 = Annotated[list[tuple[float, float, float]], Meta(min_length=3, max_length=3)]
_Matrix4 = Annotated[list[tuple[float, float, float, float]], Meta(min_length=4, max_length=4)]


class CameraMount(TypedDict):
    image_size: tuple[_Length, _Length]
    """Height and width."""
    intrinsics: _Matrix3
    ego_from_camera: _Matrix4


class Rig(TypedDict):
    ego_from_lidar: _Matrix4 | None
    cameras: dict[str, CameraMount]


class CloudStatistics(TypedDict):
    """The lowest and the highest 95th percentile among the calibration sweeps."""

    range: tuple[_NonNegative, _NonNegative]
    intensity: tuple[_NonNegative, _NonNegative]


class _Target(TypedDict):
    name: str
    tensorrt: tuple[_Version, _Version | None]
    strongly_typed: bool
    vehicle: bool


class _OnnxFile(TypedDict):
    file: _FileName
    sha256: str
    fp16: bool
    fp32_layers: list[str]
    fp32_outputs: list[str]
    float_layers: list[str]
    multiply_adds: dict[str, _Count]
    attention_blocks: _Count


class _OptionalPlanFields(TypedDict, total=False):
    int8_layers: list[str]
    demoted_layers: list[str]


class _Plan(_OptionalPlanFields):
    int8_share: float
    fused_attention: _Count


class _Build(TypedDict):
    source: str
    builder: str
    version: str
    gpu: str | None
    gpus: str
    capabilities: list[str]
    plan: _Plan | None


class _Engine(_Build):
    sha256: str


class _Graph(TypedDict):
    onnx: _OnnxFile
    engine: _Engine | None


class _Tensor(TypedDict):
    name: str
    type: Annotated[str, Meta(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64))$")]
    shape: list[_Count]


class _ExampleFrame(TypedDict):
    limits: dict[str, _NonNegative]


class _Tap(TypedDict):
    layer: str
    part: str
    count: _Count
    ordered: bool
    limit: _NonNegative


class _Examples(TypedDict):
    frames: Annotated[list[_ExampleFrame], Meta(min_length=1)]
    unordered: list[str]
    row_counts: dict[str, _Count]
    taps: list[_Tap]


class _Manifest(_Graph):
    target: _Target
    host_check: _Build | None
    inputs: list[_Tensor]
    outputs: list[_Tensor]
    baselines: dict[str, _Graph]
    examples: _Examples | None
    files: dict[_FileName, str]


class _Cost(TypedDict):
    padded_multiply_adds: _Count
    useful_multiply_adds: _Count


class _DetectorExampleFrame(TypedDict):
    lost_boxes: _NonNegative


class _DetectorExamples(TypedDict):
    frames: list[_DetectorExampleFrame]


class _OptionalDetectorFields(TypedDict, total=False):
    rig: Rig | None
    cloud_statistics: CloudStatistics | None


class _DetectorFields(_OptionalDetectorFields):
    spec: dict[str, Any]
    seen_scenes: list[str]
    seen_splits: list[str]
    examples: _DetectorExamples | None


def parse_manifest(manifest: Mapping[str, Any]) -> Spec | None:
    """Validate a manifest of the current format, and return its spec, or None if the model is not qtf's detector.

    Raises:
        ValueError: It names the key that is missing, has the wrong type or contradicts another.
    """
    _convert_value(manifest, _Manifest, "$")
    if manifest["examples"]:
        _convert_value(manifest.get("cost"), _Cost, "$.cost")
        _convert_value(manifest["cost"], dict[str, _Count], "$.cost")
        _convert_dataclass(manifest.get("quality"), Quality, "$.quality")
        _check_example_outputs(manifest["examples"], {item["name"] for item in manifest["outputs"]})
    if "spec" not in manifest and "seen_scenes" not in manifest:
        return None
    _convert_value(manifest, _DetectorFields, "$")
    spec: Spec = _convert_dataclass(manifest["spec"], Spec, "$.spec")
    spec.check_head()
    check_capacities(spec)
    _check_tensor_shapes(spec, manifest)
    if (rig := manifest.get("rig")) and not all(item["intrinsics"][0][0] > 0 for item in rig["cameras"].values()):
        raise ValueError("`$.rig.cameras` has a focal length that is not positive")
    return spec


def _check_example_outputs(examples: _Examples, output_names: set[str]) -> None:
    names = set(examples["row_counts"]).union(*(frame["limits"] for frame in examples["frames"]))
    if unknown_names := names - output_names:
        raise ValueError(f"`$.examples` names the output '{min(unknown_names)}' that `$.outputs` lacks")


def _check_tensor_shapes(spec: Spec, manifest: Mapping[str, Any]) -> None:
    input_shapes = {item["name"]: tuple(item["shape"]) for item in manifest["inputs"]}
    expected_shapes = padded_shapes(spec)
    for name in expected_shapes | input_shapes:
        if input_shapes.get(name) != expected_shapes.get(name):
            raise ValueError(
                f"the input '{name}' has the shape {input_shapes.get(name)} in `$.inputs`, "
                f"and {expected_shapes.get(name)} by `$.spec`"
            )
    channel_counts = {"heatmap": len(spec.classes)}
    if isinstance(spec.head, CentreHead) and spec.attribute_names:
        channel_counts["attributes"] = len(spec.attribute_names)
    for item in manifest["outputs"]:
        if (count := channel_counts.get(item["name"])) and item["shape"][1:2] != [count]:
            raise ValueError(f"the output '{item['name']}' lacks the {count} channels of `$.spec.classes`")


def _convert_value(value: Any, annotation: Any, path: str) -> Any:
    """`path` is the JSON path of `value`."""
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError as error:
        message, _, subpath = str(error).partition(" - at `$")
        raise ValueError(f"{message} at `{path}{subpath.rstrip('`')}`") from error


def _convert_dataclass(value: Any, annotation: Any, path: str) -> Any:
    """The inverse of `dataclasses.asdict`. msgspec cannot choose among dataclasses, so `kind` does that here."""
    options: list[Any] = [item for item in (annotation, *get_args(annotation)) if is_dataclass(item)]
    if not options:
        return _convert_value(value, annotation, path)
    if get_origin(annotation) is tuple:
        items = enumerate(_convert_value(value, list, path))
        return tuple(_convert_dataclass(item, options[0], f"{path}[{index}]") for index, item in items)
    if value is None and type(None) in get_args(annotation):
        return None
    fields = _convert_value(value, dict[str, Any], path)
    chosen = next((item for item in options if getattr(item, "kind", None) == fields.get("kind")), None)
    if chosen is None:
        raise ValueError(f"Invalid kind {fields.get('kind')!r} at `{path}`")
    annotations = get_type_hints(chosen)
    if unknown_names := fields.keys() - annotations.keys():
        raise ValueError(f"Unknown field `{min(unknown_names)}` at `{path}`")
    arguments = {name: _convert_dataclass(item, annotations[name], f"{path}.{name}") for name, item in fields.items()}
    try:
        return chosen(**arguments)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{error} at `{path}`") from error
