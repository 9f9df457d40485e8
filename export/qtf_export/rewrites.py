"""Changes to an exported graph that leave its function as it is, for the sake of a target."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from qtf_calibration.source_lines import format_location
from qtf_export.errors import ExportError
from qtf_export.graphs import DEQUANTIZE, QUANTIZE, constant, insert, is_weight, producer, shape
from qtf_export.provenance import get_source_line
from qtf_export.targets import Target

EXPORTER_OPSET = 18
"""The oldest that PyTorch writes."""
_ADDED_IN_18 = {"antialias": 0, "keep_aspect_ratio_policy": "stretch", "noop_with_empty_axes": 0, "dilations": None}


def adapt(model: ir.Model, target: Target) -> None:
    for node in filter(_has_static_shapes, list(model.graph)):  # the lint refuses the others
        if node.op_type == "Gather":
            _gather_in_int8(node, paired=not target.strongly_typed)
        if node.op_type == "LayerNormalization" and node.op_type not in target.operators:
            _spell_out_norm(node)
        if node.op_type in _EXPANSIONS and node.op_type not in target.operators:
            _replace_node(node, _EXPANSIONS[node.op_type](node))
        if node.op_type == "Pad" and node.attributes.get_string("mode", "") == "wrap" and not target.has_circular_pad:
            _expand_circular_pad(node)
    passes.RemoveUnusedNodesPass()(model)
    if target.opset < EXPORTER_OPSET:
        for node in model.graph:
            if node.op_type != "Split" or _has_static_shapes(node):
                _to_opset_17(node)
        model.opset_imports[""] = target.opset
        passes.RemoveUnusedNodesPass()(model)
    model.ir_version = target.ir_version


def _has_static_shapes(node: ir.Node) -> bool:
    return all(value.shape is None or value.shape.is_static() for value in node.outputs)


def _gather_in_int8(gather: ir.Node, *, paired: bool) -> None:
    """Dequantize after a gather, not before, so that it moves a quarter of the bytes.

    A weakly typed network has int8 only between a Q and its DQ. There the gather gets a second pair of the same
    scale, which changes no value, and TensorRT drops the two nodes in the middle.
    """
    source = producer(gather)
    if source is None or source.op_type != DEQUANTIZE or is_weight(source):
        return
    moved = [gather]
    while len(readers := moved[-1].successors()) == 1 and readers[0].op_type in ("Reshape", "Flatten"):
        moved.append(readers[0])
    last = moved[-1].outputs[0]
    if last.is_graph_output():
        return
    uses, levels, reader = list(last.uses()), last, next(node for node in gather.graph or () if last in node.inputs)
    as_float, as_int8 = (ir.val(None, dtype, last.shape) for dtype in (ir.DataType.FLOAT, ir.DataType.INT8))
    if paired:
        levels = insert(reader, QUANTIZE, [last, *source.inputs[1:]], as_int8)
    else:
        gather.replace_input_with(0, source.inputs[0])
        for node in moved:
            node.outputs[0].type = as_int8.type
    restored = insert(reader, DEQUANTIZE, [levels, *source.inputs[1:]], as_float)
    for user, index in uses:
        user.replace_input_with(index, restored)


def _spell_out_norm(node: ir.Node) -> None:
    x, weight, *bias = node.inputs
    assert x is not None
    first = node.attributes.get_int("axis", -1) % len(shape(x))
    axes = np.arange(first, len(shape(x)))
    reduced = ir.val(None, x.dtype, [size if axis < first else 1 for axis, size in enumerate(shape(x))])
    centred = insert(node, "Sub", [x, insert(node, "ReduceMean", [x, axes], reduced)], x)
    variance = insert(node, "ReduceMean", [insert(node, "Pow", [centred, np.array(2, "f4")], x), axes], reduced)
    padded = insert(node, "Add", [variance, np.array(node.attributes.get_float("epsilon", 1e-5), "f4")], reduced)
    result = insert(
        node, "Mul", [insert(node, "Div", [centred, insert(node, "Sqrt", [padded], reduced)], x), weight], x
    )
    result = insert(node, "Add", [result, *bias], x) if any(bias) else result
    _replace_node(node, result)


def _replace_node(node: ir.Node, result: ir.Value) -> None:
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], [], node.outputs[:1], [result])  # type: ignore[arg-type]


def _expand_mish(node: ir.Node) -> ir.Value:
    x = node.inputs[0]
    result = node.outputs[0]
    return insert(node, "Mul", [x, insert(node, "Tanh", [insert(node, "Softplus", [x], result)], result)], result)


def _expand_is_inf(node: ir.Node) -> ir.Value:
    x = node.inputs[0]
    assert x is not None
    assert x.dtype is not None
    if not node.attributes.get_int("detect_positive", 1):
        x = insert(node, "Neg", [x], x)
    elif node.attributes.get_int("detect_negative", 1):
        x = insert(node, "Abs", [x], x)
    assert x.dtype is not None
    return insert(node, "Greater", [x, np.array(x.dtype.max, x.dtype.numpy())], node.outputs[0])


_EXPANSIONS = {"Mish": _expand_mish, "IsInf": _expand_is_inf}


def _expand_circular_pad(node: ir.Node) -> None:
    """One gather for each padded axis."""
    result = node.inputs[0]
    pads = constant(node, 1)
    if result is None or pads is None or any(node.inputs[3:]):
        return
    sizes = list(shape(result))
    for axis, (before, after) in enumerate(pads.reshape(2, -1).T):
        if before or after:
            indices = np.arange(-before, sizes[axis] + after) % sizes[axis]
            sizes[axis] = len(indices)
            result = insert(node, "Gather", [result, indices], ir.val(None, result.dtype, sizes), axis=axis)
    if result is not node.inputs[0]:
        _replace_node(node, result)


def _to_opset_17(node: ir.Node) -> None:
    """ONNX's own converter has no way down for Split, Pad or Resize."""
    node.version = 17
    if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
        if (axes := constant(node, 1)) is not None and axes.size:
            node.attributes["axes"] = ir.AttrInt64s("axes", axes.tolist())
        elif axes is None and any(node.inputs[1:]):
            raise _too_new(node, "axes that are not constant")
        node.resize_inputs(1)
    elif node.op_type == "Split" and "num_outputs" in node.attributes:
        del node.attributes["num_outputs"]
        sizes = np.array([shape(value)[node.attributes.get_int("axis", 0)] for value in node.outputs])
        node.resize_inputs(2)
        node.replace_input_with(1, ir.val(f"{node.name}.sizes", const_value=ir.tensor(sizes)))
        node.graph.register_initializer(node.inputs[1])  # type: ignore[union-attr, arg-type]
    elif (node.op_type == "Pad" and any(node.inputs[3:])) or (node.op_type == "Resize" and "axes" in node.attributes):
        raise _too_new(node, "a list of axes")
    elif node.op_type not in ("Resize", "LpPool", "ScatterElements"):
        return
    if node.attributes.get_int("antialias"):
        return  # no target has it, and the lint gives the remedy
    for name, default in _ADDED_IN_18.items():
        if (attribute := node.attributes.pop(name, None)) is not None and attribute.value != default:
            raise _too_new(node, name)


def _too_new(node: ir.Node, feature: str) -> ExportError:
    return ExportError(
        f"The {node.op_type} node {node.name}{format_location(get_source_line(node))} uses {feature}, which opset 17 "
        "lacks. Choose a newer --target."
    )
