"""Nodes that sample what each layer reads, holds and writes, so that a wrong result can be traced to its layer."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from qtf_export.graphs import QUANTIZE, after_selection, is_weight, next_layer, shape

_SAMPLES = {"weight": 256, "input": 4096, "output": 4096}


def build_taps(model: ir.Model, layers: Collection[str], output: str) -> tuple[bytes, list[dict[str, Any]]]:
    """Part of a model, to be appended to the file's bytes, whose `output` holds all samples; and what each tap is.

    Quantized tensors are sampled as integers, which a wrong scale changes even where its DQ undoes it.
    """
    graph, taps, unordered = onnx.GraphProto(), [], after_selection(model.graph)

    def add(operator: str, inputs: list[Any], **attributes: Any) -> str:
        name = f"{output}.{len(graph.node)}"
        for index, item in enumerate(inputs):
            if not isinstance(item, str):
                inputs[index] = f"{name}.{index}"
                graph.initializer.append(numpy_helper.from_array(np.asarray(item), inputs[index]))
        graph.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    samples = []
    for layer, part, value in _watched(model.graph, layers):
        size = math.prod(shape(value))
        step = next(
            n for n in range(-(-size // _SAMPLES[part]), size + 2) if math.gcd(n, size) == 1
        )  # meets every channel
        if value.dtype == ir.DataType.INT8:
            as_float = add("DequantizeLinear", [value.name, np.float32(1), np.int8(0)])
        else:
            as_float = add("Cast", [value.name], to=onnx.TensorProto.FLOAT)
        samples.append(add("Slice", [add("Reshape", [as_float, [-1]]), [0], [size], [0], [step]]))
        taps.append({"layer": layer, "part": part, "count": -(-size // step), "ordered": value not in unordered})
    graph.node.append(helper.make_node("Concat", samples, [output], output, axis=0))
    total = sum(tap["count"] for tap in taps)  # type: ignore[misc]
    graph.output.append(helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, [total]))
    return onnx.ModelProto(graph=graph).SerializeToString(), taps


def _watched(graph: ir.Graph, layers: Collection[str]) -> Iterator[tuple[str, str, ir.Value]]:
    for node in graph:
        if node.op_type == QUANTIZE:
            yield next_layer(node, layers) or str(node.name), "weight" if is_weight(node) else "input", node.outputs[0]
        elif node.name in layers:
            yield str(node.name), "output", node.outputs[0]
