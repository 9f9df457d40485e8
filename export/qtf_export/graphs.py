"""Questions about an ONNX graph, and a way to add nodes to it."""

import math
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

WEIGHTED_OPERATORS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
REARRANGEMENTS = tuple("Reshape Transpose Squeeze Unsqueeze Flatten Expand Concat Split Slice Gather Pad".split())
_SELECTIONS = {"TopK", "ArgMax", "ArgMin"}


def producer(node: ir.Node, index: int = 0) -> ir.Node | None:
    value = node.inputs[index] if index < len(node.inputs) else None
    return value.producer() if value else None


def constant(node: ir.Node, index: int) -> Any:
    """The array that the node's input always is, or None."""
    value = node.inputs[index] if index < len(node.inputs) else None
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return None if tensor is None else tensor.numpy()


def shape(value: ir.Value | None) -> tuple[int, ...]:
    assert value is not None
    assert value.shape is not None
    return value.shape.numpy()


def get_data_input_indices(node: ir.Node) -> list[int]:
    """The inputs that have the type of the output. Resize's scales, for one, are fp32 whatever the data is."""
    assert node.graph is not None
    schema = onnx.defs.get_schema(node.op_type, node.graph.opset_imports[""])
    formal = [schema.inputs[min(index, len(schema.inputs) - 1)] for index in range(len(node.inputs))]
    return [i for i, item in enumerate(formal) if node.inputs[i] and item.type_str == schema.outputs[0].type_str]


def is_quantized(node: ir.Node | None) -> bool:
    """Whether a weighted node's weight comes from a DequantizeLinear."""
    source = producer(node, 1) if node else None
    return source is not None and source.op_type == DEQUANTIZE


def is_weight(node: ir.Node) -> bool:
    """Whether a Q or DQ node handles a constant."""
    source = producer(node)
    return constant(node, 0) is not None or (source is not None and source.op_type == QUANTIZE and is_weight(source))


def next_layer(node: ir.Node, layers: Collection[str]) -> str | None:
    """The nearest of the named nodes that `node` is, or feeds."""
    queue, seen = deque([node]), {node}
    while queue:
        if (current := queue.popleft()).name in layers:
            return current.name
        queue.extend(item for item in current.successors() if item not in seen)
        seen.update(current.successors())
    return None


def after_selection(graph: ir.Graph) -> set[ir.Value]:
    """What depends on a choice of the top few, whose order the least noise can change."""
    values: set[ir.Value] = set()
    for node in graph:
        if node.op_type in _SELECTIONS or not values.isdisjoint(node.inputs):
            values.update(node.outputs)
    return values


def multiply_adds(node: ir.Node) -> int:
    weight = shape(node.inputs[1])
    if node.op_type in ("MatMul", "Gemm"):
        return math.prod(shape(node.outputs[0])[:-1]) * math.prod(weight)
    applied_to = node.inputs[0] if node.op_type == "ConvTranspose" else node.outputs[0]
    return math.prod(shape(applied_to)) * math.prod(weight[1:])


def attention_blocks(graph: ir.Graph) -> int:
    """Softmax nodes that a product reads, perhaps through masking, reshaping or quantization."""

    def feeds_product(node: ir.Node) -> bool:
        between = {"Where", "Reshape", "Cast", "Expand", "Clip", QUANTIZE, DEQUANTIZE}
        return any(
            item.op_type == "MatMul" or (item.op_type in between and feeds_product(item)) for item in node.successors()
        )

    return sum(node.op_type == "Softmax" and feeds_product(node) for node in graph)


def insert(before: ir.Node, operator: str, inputs: Sequence[Any], like: ir.Value, **attributes: Any) -> ir.Value:
    """A new node whose output has the type and shape of `like`. An input that is an array becomes a constant."""
    graph = before.graph
    assert graph is not None
    node = ir.node(operator, [None] * len(inputs), attributes)
    node.meta.update(before.meta)
    graph.insert_before(before, node)
    for index, value in enumerate(inputs):
        if isinstance(value, np.ndarray):
            value = ir.val(f"{node.name}.{index}", const_value=ir.tensor(value))
            graph.register_initializer(value)
        node.replace_input_with(index, value)
    node.outputs[0].type, node.outputs[0].shape = like.type, like.shape
    return node.outputs[0]
