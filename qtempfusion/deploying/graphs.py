"""A deploy folder's ONNX files, and their entries in the manifest."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from qtempfusion.errors import QtfError
from qtf_calibration.model import QuantizedModel
from qtf_calibration.source_lines import format_location
from qtf_engines.arrays import Tensors
from qtf_engines.files import sha256
from qtf_engines.onnx_session import OnnxSession
from qtf_export.graphs import WEIGHTED_OPERATORS, attention_blocks, is_quantized, multiply_adds, shape
from qtf_export.half import fp32_exceptions, to_half, with_peak_outputs
from qtf_export.lint import lint
from qtf_export.provenance import get_source_line
from qtf_export.targets import Target

_MOST_FINDINGS = 8


def layer_nodes(graph: ir.Model, model: QuantizedModel) -> dict[str, ir.Node]:
    names = {layer.name for layer in model.layers}
    return {node.name: node for node in graph.graph if node.name in names and node.op_type in WEIGHTED_OPERATORS}


def require_clean(graph: ir.Model, target: Target, model: QuantizedModel) -> None:
    if findings := lint(graph, target, layer_nodes(graph, model)):
        more = [f"And {len(findings) - _MOST_FINDINGS} more."] * (len(findings) > _MOST_FINDINGS)
        lines = [f"TensorRT on {target.name} would refuse this graph, or get it wrong. Nothing was written."]
        raise QtfError("\n".join([*lines, *map(str, findings[:_MOST_FINDINGS]), *more]))


def peaks(graph: ir.Model, batches: Iterable[Tensors], *, measure_noise: bool = False) -> dict[str, float]:
    run = OnnxSession(with_peak_outputs(graph, measure_noise=measure_noise).SerializeToString())
    found = list(map(run, batches))
    return {name: float(np.max([item[name] for item in found])) for name in found[0]}


def halve(graph: ir.Model, target: Target, batches: Iterable[Tensors]) -> dict[str, Any]:
    """Arrange for fp16 in the target's way. Returns what the builder must then be told."""
    found = peaks(graph, batches, measure_noise=True)
    if target.strongly_typed:
        to_half(graph, found)
        return {}
    return {"fp16": True, **dict(zip(("fp32_layers", "fp32_outputs"), fp32_exceptions(graph, found), strict=True))}


def save(graph: ir.Model, model: QuantizedModel, folder: Path, name: str, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the file's `onnx` entry."""
    (folder / name).parent.mkdir(exist_ok=True)
    ir.save(graph, folder / name, format="protobuf")
    _require_valid_onnx(graph, folder / name)
    layers = layer_nodes(graph, model)
    return {
        "file": name,
        "sha256": sha256(folder / name),
        "opset": graph.opset_imports[""],
        "float_layers": [layer for layer, node in layers.items() if not is_quantized(node)],
        "attention_blocks": attention_blocks(graph.graph),
        "multiply_adds": {layer: multiply_adds(node) for layer, node in layers.items()},
        **{"fp16": False, "fp32_layers": [], "fp32_outputs": []} | dict(flags),
    }


def _require_valid_onnx(graph: ir.Model, path: Path) -> None:
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise QtfError(_describe_invalid_graph(graph, error)) from error


def _describe_invalid_graph(graph: ir.Model, error: Exception) -> str:
    reason = " ".join(str(error).split()).rstrip(".")
    words = set(re.findall(r"[\w.#]+", reason))
    source_line = next((get_source_line(node) for node in graph.graph if node.name in words), None)
    return (
        f"PyTorch's exporter wrote an invalid ONNX graph for the operation{format_location(source_line)}: {reason}. "
        "Rewrite that operation with other operators or types."
    )


def tensor_list(values: Iterable[ir.Value]) -> list[dict[str, Any]]:
    return [{"name": item.name, "type": item.dtype.numpy().name, "shape": list(shape(item))} for item in values]  # type: ignore[union-attr]


def cost(graph: ir.Model, model: QuantizedModel) -> dict[str, int]:
    """`layers_bytes` is what the weighted layers read and write, apart from their weights, if none is fused."""
    layers = layer_nodes(graph, model).values()

    def size(value: Any, in_int8: bool = False) -> int:
        return math.prod(shape(value)) * (1 if in_int8 else int(value.dtype.itemsize))

    return {
        "padded_multiply_adds": sum(map(multiply_adds, layers)),
        "useful_multiply_adds": sum(layer.multiply_adds for layer in model.layers),
        "weights_bytes": sum(size(node.inputs[1], is_quantized(node)) for node in layers),
        "inputs_bytes": sum(map(size, graph.graph.inputs)),
        "outputs_bytes": sum(map(size, graph.graph.outputs)),
        "layers_bytes": sum(size(node.inputs[0], is_quantized(node)) + size(node.outputs[0]) for node in layers),
    }
