"""What TensorRT would refuse in a graph, or worse, accept and get wrong. It needs no GPU."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qtf_calibration.source_lines import format_location
from qtf_export.graphs import DEQUANTIZE, QUANTIZE, WEIGHTED_OPERATORS, constant, is_weight, next_layer, producer
from qtf_export.provenance import get_source_line
from qtf_export.targets import MAX_TOP_K, Target

_Type = ir.DataType
_MOVES = {"Gather", "Reshape", "Flatten"}
_INT32 = np.iinfo(np.int32)


class Finding(NamedTuple):
    rule: str
    node: str
    layer: str | None
    """The nearest weighted layer that the node is, or feeds."""
    problem: str
    remedy: str
    source_line: str | None = None

    def __str__(self) -> str:
        near = f" (before {self.layer})" if self.layer not in (None, self.node) else ""
        location = format_location(self.source_line)
        return f"{self.node}{near}{location} breaks the rule {self.rule}: {self.problem}. {self.remedy}"


def lint(model: ir.Model, target: Target, layers: Collection[str] = ()) -> list[Finding]:
    findings = list(_whole_model(model, target))
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        for rule, (check, remedy) in NODE_RULES.items():
            if problem := check(node, target):
                layer = next_layer(node, layers)
                findings.append(Finding(rule, node.name or node.op_type, layer, problem, remedy, get_source_line(node)))
    return findings


def _whole_model(model: ir.Model, target: Target) -> Iterator[Finding]:
    if (opset := model.opset_imports[""]) > target.opset:
        problem = f"it has opset {opset}, and {target.name} takes {target.opset}"
        yield Finding("opset", "The graph", None, problem, f"Export with --target {target.name}.")
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.shape is None or not value.shape.is_static():
            remedy = "Pad it to a fixed size, and pass a mask or a table in."
            yield Finding("fixed-shapes", str(value.name), None, "its shape is not fixed", remedy)
        if value.dtype == _Type.DOUBLE or (value.dtype == _Type.INT64 and not target.has_int64):
            problem = f"TensorRT would bind this {value.dtype.name.lower()} tensor with half the bytes"
            yield Finding("binding-type", str(value.name), None, problem, "Make it float32 or int32 in the model.")


def _rounds(node: ir.Node) -> bool:
    return node.op_type in (QUANTIZE, DEQUANTIZE)


def _types(node: ir.Node) -> set[_Type | None]:
    return {value.dtype for value in (*node.inputs, *node.outputs) if value}


def _operator(node: ir.Node, target: Target) -> str | None:
    known = not node.domain and node.op_type in target.operators
    return None if known else f"TensorRT on {target.name} has no {node.op_type} without a plugin"


def _data_dependent(node: ir.Node, target: Target) -> str | None:
    return (
        f"the shape of {node.op_type} depends on the data" if node.op_type in ("NonZero", "NonMaxSuppression") else None
    )


def _scatter_reduction(node: ir.Node, target: Target) -> str | None:
    reduction = node.attributes.get_string("reduction", "none") if node.op_type.startswith("Scatter") else "none"
    return (
        None
        if reduction == "none"
        else f"TensorRT 8 silently ignores the reduction '{reduction}', and later ones refuse it"
    )


def _top_k(node: ir.Node, target: Target) -> str | None:
    if node.op_type != "TopK" or ((k := constant(node, 1)) is not None and k.item() <= MAX_TOP_K):
        return None
    return f"k must be a constant of at most {MAX_TOP_K}"


def _check_top_k_type(node: ir.Node, target: Target) -> str | None:
    dtype = node.outputs[0].dtype
    if node.op_type == "TopK" and not target.has_int64 and dtype is not None and dtype.is_integer():
        return "TensorRT 8.5 has no TopK of integers"
    return None


def _check_pad_mode(node: ir.Node, target: Target) -> str | None:
    if node.op_type == "Pad" and node.attributes.get_string("mode", "") == "wrap" and not target.has_circular_pad:
        return "TensorRT 8 has no circular padding"
    return None


def _check_pooling(node: ir.Node, target: Target) -> str | None:
    if node.op_type not in ("MaxPool", "AveragePool", "LpPool"):
        return None
    if any(dilation != 1 for dilation in node.attributes.get_ints("dilations", ())):
        return "TensorRT has no dilated pooling"
    return "TensorRT does not return a pooling's indices" if any(value.name for value in node.outputs[1:]) else None


def _check_antialiasing(node: ir.Node, target: Target) -> str | None:
    if node.op_type == "Resize" and node.attributes.get_int("antialias"):
        return "TensorRT has no antialiased resizing"
    return None


def _grid_sample(node: ir.Node, target: Target) -> str | None:
    ranks = (
        {len(value.shape) for value in node.inputs if value and value.shape} if node.op_type == "GridSample" else {4}
    )
    return "TensorRT samples 4-dimensional tensors only" if ranks - {4} else None


def _uint8(node: ir.Node, target: Target) -> str | None:
    misused = _Type.UINT8 in _types(node) and node.op_type != "Cast" and not _rounds(node)
    return "uint8 is for graph inputs and outputs only" if misused else None


def _int64(node: ir.Node, target: Target) -> str | None:
    if target.has_int64 or node.op_type == "Slice":  # which clamps its bounds anyway
        return None
    arrays = (constant(node, index) for index in range(len(node.inputs)))
    wide = (item for item in arrays if item is not None and item.dtype == np.int64)
    return (
        "a constant would be clamped to int32"
        if any((item.clip(_INT32.min, _INT32.max) != item).any() for item in wide)
        else None
    )


def _typing(node: ir.Node, target: Target) -> str | None:
    if not target.strongly_typed and _Type.BFLOAT16 in _types(node):
        return f"TensorRT on {target.name} has no bfloat16"
    written = not target.strongly_typed and _Type.FLOAT16 in _types(node)
    return f"on {target.name}, fp16 is a builder flag and not part of the graph" if written else None


def _zero_point(node: ir.Node, target: Target) -> str | None:
    if not _rounds(node) or _int32_bias(node, target):
        return None
    zero = constant(node, 2)
    if zero is None or zero.dtype != np.int8:
        return "its zero point must be given, as a constant int8"
    return "its zero point is not 0" if zero.any() else None


def _int32_bias(node: ir.Node, target: Target) -> str | None:
    return "it dequantizes int32" if node.op_type == DEQUANTIZE and _Type.INT32 in _types(node) else None


def _scale(node: ir.Node, target: Target) -> str | None:
    if not _rounds(node):
        return None
    if (scale := constant(node, 1)) is None:
        return "its scale is not a constant"
    with np.errstate(over="ignore"):
        return (
            None if (np.isfinite(scale) & (scale.astype(np.float16) > 0)).all() else "its scale is not positive in fp16"
        )


def _scale_pair(node: ir.Node, target: Target) -> str | None:
    source = producer(node) if node.op_type == DEQUANTIZE else None
    while source is not None and source.op_type in _MOVES:
        source = producer(source)
    if source is None or source.op_type != QUANTIZE or np.array_equal(constant(node, 1), constant(source, 1)):
        return None
    return f"its scale is not that of {source.name}, which quantized its input"


def _per_channel(node: ir.Node) -> bool:
    return _rounds(node) and np.size(constant(node, 1)) > 1


def _activation_scale(node: ir.Node, target: Target) -> str | None:
    return "an activation has a scale per channel" if _per_channel(node) and not is_weight(node) else None


def _weight_axis(node: ir.Node, target: Target) -> str | None:
    source = producer(node, 1) if node.op_type in WEIGHTED_OPERATORS else None
    if source is None or not _per_channel(source) or not is_weight(source):
        return None
    if node.op_type == "ConvTranspose":
        return "its weight has a scale per channel, on whose axis NVIDIA's tools disagree"
    rank = len(node.inputs[1].shape or ()) or 2  # type: ignore[union-attr]
    wanted = 0 if node.op_type == "Conv" or node.attributes.get_int("transB", 0) == 1 else rank - 1
    given = source.attributes.get_int("axis", 1) % rank
    return None if given == wanted else f"its weight has scales along axis {given}, and its outputs are axis {wanted}"


_EXPORT_AGAIN = "Export again; if the file was not edited, keep that layer in float with --keep-float."
_USE_A_TABLE = "Build a table of indices on the host, and gather with it."

NODE_RULES: dict[str, tuple[Callable[[ir.Node, Target], str | None], str]] = {
    "operator": (_operator, "Rewrite it with other operators, or move it out of the model."),
    "data-dependent": (_data_dependent, _USE_A_TABLE),
    "scatter-reduction": (_scatter_reduction, _USE_A_TABLE),
    "top-k": (_top_k, "Take fewer, or sort on the host."),
    "top-k-type": (_check_top_k_type, "Rank floating-point values, or choose a newer --target."),
    "pad-mode": (_check_pad_mode, "Concatenate slices of the tensor, or choose a newer --target."),
    "pooling": (_check_pooling, "Pool without dilation and without return_indices."),
    "antialias": (_check_antialiasing, "Resize with antialias=False, after an average pooling if needed."),
    "grid-sample": (_grid_sample, "Fold the depth into the batch or the channels."),
    "uint8": (_uint8, "Cast it to float first."),
    "int64": (_int64, "Keep integers within 32 bits, or choose a newer --target."),
    "typing": (_typing, "Remove the model's casts to 16-bit floats, or export again for this target."),
    "zero-point": (_zero_point, _EXPORT_AGAIN),
    "int32-bias": (_int32_bias, "Keep the bias in float."),
    "scale": (_scale, _EXPORT_AGAIN),
    "scale-pair": (_scale_pair, _EXPORT_AGAIN),
    "activation-scale": (
        _activation_scale,
        "Use one scale, and fold the channels' ratios into the neighbouring layers.",
    ),
    "weight-axis": (_weight_axis, "Give it one scale per output channel, or one in all if it is transposed."),
}
