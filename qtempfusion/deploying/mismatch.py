"""Finding the first node at which an ONNX graph departs from the simulation."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor, fx

from qtf_calibration.lowering import FrozenLayer, FrozenQuantizer
from qtf_calibration.model import QuantizedModel
from qtf_calibration.source_lines import format_location
from qtf_engines.arrays import Array, Tensors
from qtf_engines.onnx_session import OnnxSession
from qtf_export.convert import lower_for_export, to_onnx
from qtf_export.graphs import next_layer, shape
from qtf_export.provenance import LOWERED_NODE, get_source_line

_MAX_FETCHED_ELEMENTS = 2**26
_MIN_ERROR = 1e-4
"""Relative errors below it are float32 arithmetic in another order."""
_LARGE_ERROR = 0.05
_COMPARED_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)


class _NodeError(NamedTuple):
    node: ir.Node
    relative_error: float
    module: object
    """The layer or quantizer that the node is part of, or None."""


def describe_mismatch(graph: ir.Model, model: QuantizedModel, batches: Sequence[Tensors]) -> str:
    """Sentences that name the first node of `graph` that differs from `model`, its source line and a remedy.

    `graph` is from `to_onnx`, with or without fp16, and `batches` have its input shapes.
    """
    errors = _measure_node_errors(graph, model, batches)
    largest_error = max((item.relative_error for item in errors.values()), default=0.0)
    if largest_error < _MIN_ERROR:
        return "No single node differs, so the model amplifies rounding errors. Keep more layers in float."
    threshold = min(_LARGE_ERROR, largest_error / 2)
    name, first = next(item for item in errors.items() if item[1].relative_error >= threshold)
    if _is_caused_by_fp16(graph, model, batches, name, threshold):
        remedy = "It matches in fp32: export with --precision fp32."
    elif isinstance(first.module, FrozenLayer):
        remedy = f"Calibrate again with --keep-float {first.module.name}."
    elif first.module is not None and (layer := next_layer(first.node, {layer.name for layer in model.layers})):
        remedy = f"Calibrate again with --keep-float {layer}."
    else:
        remedy = "ONNX computes that operation differently from PyTorch: rewrite it with other operators."
    return (
        f"The first difference, a relative error of {first.relative_error:.2g}, is in the {first.node.op_type} node "
        f"{first.node.name}{format_location(get_source_line(first.node))}. {remedy}"
    )


def _is_caused_by_fp16(
    graph: ir.Model, model: QuantizedModel, batches: Sequence[Tensors], name: str, threshold: float
) -> bool:
    if not any(node.outputs[0].dtype == ir.DataType.FLOAT16 for node in graph.graph):
        return False
    fp32_graph = to_onnx(model, shapes={str(value.name): shape(value) for value in graph.graph.inputs})
    fp32_error = _measure_node_errors(fp32_graph, model, batches).get(name)
    return fp32_error is not None and fp32_error.relative_error < threshold / 2


@torch.no_grad()
def _measure_node_errors(graph: ir.Model, model: QuantizedModel, batches: Sequence[Tensors]) -> dict[str, _NodeError]:
    """The largest error over `batches` for each node of the lowered graph, by name and in execution order."""
    comparison = _Comparison(lower_for_export(model), graph)
    for inputs in batches:
        comparison.compare_batch(inputs)
    return comparison.errors


class _Comparison(fx.Interpreter):
    """Runs the lowered graph, and compares each result with that of the last ONNX node derived from the same node."""

    def __init__(self, lowered: fx.GraphModule, graph: ir.Model) -> None:
        super().__init__(lowered)
        self._onnx_graph = graph
        last_nodes = {node.meta.get(LOWERED_NODE): node for node in graph.graph if _is_comparable(node.outputs[0])}
        self._onnx_nodes = {node.name: last_nodes[node.name] for node in lowered.graph.nodes if node.name in last_nodes}
        self._arrays: Iterator[Array] = iter(())
        self.errors: dict[str, _NodeError] = {}

    def compare_batch(self, inputs: Tensors) -> None:
        self._arrays = _fetch_values(self._onnx_graph, [node.outputs[0] for node in self._onnx_nodes.values()], inputs)
        self.run(*(torch.tensor(inputs[str(value.name)]) for value in self._onnx_graph.graph.inputs))

    def run_node(self, n: fx.Node) -> Any:
        expected = super().run_node(n)
        if n.name not in self._onnx_nodes:
            return expected
        actual = torch.tensor(next(self._arrays))
        if not isinstance(expected, Tensor) or expected.shape != actual.shape:
            return expected
        module = self.fetch_attr(str(n.target)) if n.op == "call_module" else None
        # A value on a rounding boundary may fall either way.
        tolerance = 1.5 * float(module.scale) if isinstance(module, FrozenQuantizer) else 0.0
        error = _compute_relative_error(expected, actual, tolerance)
        if n.name not in self.errors or error > self.errors[n.name].relative_error:
            self.errors[n.name] = _NodeError(self._onnx_nodes[n.name], error, module)
        return actual.to(expected.dtype) if isinstance(module, FrozenQuantizer) else expected


def _is_comparable(value: ir.Value) -> bool:
    return value.dtype in _COMPARED_TYPES and value.shape is not None and value.shape.is_static()


def _fetch_values(graph: ir.Model, values: Sequence[ir.Value], inputs: Tensors) -> Iterator[Array]:
    """Yields the array of each of `values`. To bound memory, the graph runs once for each group of them."""
    groups: list[list[ir.Value]] = []
    element_count = math.inf
    for value in values:
        if element_count > _MAX_FETCHED_ELEMENTS:
            groups.append([])
            element_count = 0
        groups[-1].append(value)
        element_count += math.prod(shape(value))
    proto = ir.to_proto(graph)
    for group in groups:
        del proto.graph.output[:]
        for value in group:
            assert value.dtype is not None
            proto.graph.output.append(onnx.helper.make_tensor_value_info(str(value.name), value.dtype, shape(value)))
        arrays = OnnxSession(proto.SerializeToString())(inputs)
        yield from (arrays[str(value.name)] for value in group)


def _compute_relative_error(expected: Tensor, actual: Tensor, tolerance: float) -> float:
    """Differences up to `tolerance` are ignored. Infinite if NaN or infinity is in one tensor only."""
    expected = expected.double()
    is_equal = torch.isclose(actual.double(), expected, rtol=0, atol=tolerance, equal_nan=True)
    noise = float((actual - expected).masked_fill(is_equal, 0).norm())
    signal = float(expected.nan_to_num(0, 0, 0).norm())
    return math.inf if math.isnan(noise) else noise / max(signal, float(np.finfo(np.float32).tiny))
