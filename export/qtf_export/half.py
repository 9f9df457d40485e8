"""Running in fp16 what is not int8, wherever that is safe.

The int8 layers keep fp32 scales and biases, which cost nothing in an int8 kernel and keep its arithmetic exactly
the simulated one. Graph inputs and outputs keep their types.
"""

from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from qtf_export.graphs import (
    DEQUANTIZE,
    QUANTIZE,
    REARRANGEMENTS,
    WEIGHTED_OPERATORS,
    get_data_input_indices,
    is_quantized,
)
from qtf_export.resolution import build_noise_nodes, find_logit_values, find_precise_nodes

_FP16_MAX = 65504.0
_SAFE_PEAK = _FP16_MAX / 4
"""New data may go higher than the calibration data did."""
_LEAST_PEAK = 1e-3
"""Below 6e-5 fp16 loses digits, and an epsilon can vanish altogether."""
_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_HALVED = {
    *WEIGHTED_OPERATORS,
    *"Add Sub Mul Div Neg Erf Tanh Sigmoid Relu LeakyRelu HardSigmoid HardSwish Clip Softmax Where".split(),
    *"MaxPool AveragePool GlobalAveragePool ReduceMax Resize DepthToSpace LayerNormalization".split(),
    *REARRANGEMENTS,
}
"""Sums, powers and roots are absent: they overflow or lose their small terms."""
_UNTYPED = {QUANTIZE, DEQUANTIZE, "Constant", "Cast", "Identity"}
"""They take no precision constraint: their types follow their neighbours'."""
_EPILOGUE = {"Add", "Mul", "Relu", "Clip"}
_STATISTIC_SUFFIXES = (".peak", ".noise", ".norm")


def with_peak_outputs(model: ir.Model, *, measure_noise: bool = False) -> onnx.ModelProto:
    """A copy whose outputs are, for each float tensor `NAME`, its largest magnitude as `NAME.peak`.

    The -inf of an attention mask, which fp16 holds, does not count. `measure_noise` adds the outputs of
    `build_noise_nodes`.
    """
    proto = ir.to_proto(model)
    logit_values = find_logit_values(model.graph)
    nodes = _peak_nodes(model.graph.inputs, logit_values)
    measuring_nodes = list(nodes)
    for node, node_proto in zip(model.graph, proto.graph.node, strict=True):
        added = _peak_nodes(node.outputs, logit_values) + (build_noise_nodes(node) if measure_noise else [])
        nodes += [node_proto, *added]  # each at once, so that no tensor has to be kept for it
        measuring_nodes += added
    names = [node.output[0] for node in measuring_nodes if node.output[0].endswith(_STATISTIC_SUFFIXES)]
    outputs = [onnx.helper.make_tensor_value_info(name, _FLOAT, []) for name in names]
    graph = onnx.helper.make_graph(nodes, "peaks", proto.graph.input, outputs, proto.graph.initializer)
    return onnx.helper.make_model(graph, opset_imports=proto.opset_import, ir_version=proto.ir_version)


def _peak_nodes(values: Iterable[ir.Value], logit_values: Collection[ir.Value]) -> list[onnx.NodeProto]:
    nodes, make = [], onnx.helper.make_node
    for value in values:
        if value.dtype not in (_FLOAT, _HALF) or not (name := value.name):
            continue
        nodes.append(make("Cast", [name], [f"{name}.wide"], to=int(_FLOAT)))
        if value in logit_values:
            nodes += [
                make("Constant", [], [f"{name}.zero"], value_float=0.0),
                make("IsInf", [f"{name}.wide"], [f"{name}.is_masked"], detect_positive=0),
                make("Where", [f"{name}.is_masked", f"{name}.zero", f"{name}.wide"], [f"{name}.visible"]),
            ]
        nodes += [
            make("Abs", nodes[-1].output, [f"{name}.abs"]),
            make("ReduceMax", [f"{name}.abs"], [f"{name}.peak"], keepdims=0),
        ]
    return nodes


def fp32_exceptions(model: ir.Model, peaks: Mapping[str, float]) -> tuple[list[str], list[str]]:
    """For a builder that chooses fp16 itself: the nodes that must compute in fp32, and those that must write it."""
    graph = model.graph
    floats = [node for node in graph if node.op_type not in _UNTYPED and node.outputs[0].dtype == _FLOAT]
    safe = _find_fp16_nodes(graph, peaks)
    unsafe = [node for node in floats if node not in safe]
    # A precision constraint would split an int8 kernel. Arithmetic that only precedes a quantizer is in none.
    kernels = _int8_kernels(graph)
    fused: set[ir.Node] = set()
    for node in graph:
        if node in kernels and (is_quantized(node) or not fused.isdisjoint(node.predecessors())):
            fused.add(node)
    # trtexec gives a node's output type to all of its outputs, and TopK's indices must remain int32.
    float_only = [node for node in unsafe if all(value.dtype == _FLOAT for value in node.outputs)]
    return [str(node.name) for node in unsafe if node not in fused], [str(node.name) for node in float_only]


def _find_fp16_nodes(graph: ir.Graph, peaks: Mapping[str, float]) -> set[ir.Node]:
    """The nodes for which fp16 has both the range and the resolution."""
    in_range = {node for node in graph if node.op_type in _HALVED and _fits(node, peaks)}
    return in_range - find_precise_nodes(graph, peaks)


def first_overflow(
    model: ir.Model, peaks: Mapping[str, float], fp32_outputs: Collection[str] | None
) -> tuple[ir.Node, float] | None:
    """`fp32_outputs` is for a builder that may make any other tensor fp16."""
    for node in model.graph:
        builder_decides = fp32_outputs is not None and node.name not in fp32_outputs and node.op_type not in _UNTYPED
        for value in node.outputs:
            if (value.dtype == _HALF or builder_decides) and not (
                peak := peaks.get(f"{value.name}.peak", 0)
            ) <= _FP16_MAX:
                return node, peak
    return None


def to_half(model: ir.Model, peaks: Mapping[str, float]) -> None:
    """Convert in place. `peaks` holds the outputs of `with_peak_outputs` over the calibration data."""
    graph = model.graph
    halved = _find_fp16_nodes(graph, peaks) - _int8_kernels(graph)
    twins: dict[ir.Value, ir.Value] = {}
    for node in list(graph):
        if node not in halved:
            continue
        for index in get_data_input_indices(node):
            value = node.inputs[index]
            assert value is not None
            if value not in twins:
                twins[value] = _halve(value, node)
            node.replace_input_with(index, twins[value])
        for half in node.outputs:
            # Whoever reads the tensor now reads a cast of it; fp16 readers are pointed back as their turn comes.
            full = ir.Value(name=half.name, shape=half.shape, type=ir.TensorType(_FLOAT))
            half.replace_all_uses_with(full, replace_graph_outputs=True)
            half.name, half.type = f"{full.name}.fp16", ir.TensorType(_HALF)
            graph.insert_after(node, ir.node("Cast", [half], {"to": int(_FLOAT)}, outputs=[full]))
            twins[full] = half
    passes.RemoveUnusedNodesPass()(model)


def _halve(value: ir.Value, reader: ir.Node) -> ir.Value:
    half = ir.Value(name=f"{value.name}.fp16", shape=value.shape, type=ir.TensorType(_HALF))
    assert reader.graph is not None
    if value.const_value is None:
        reader.graph.insert_before(reader, ir.node("Cast", [value], {"to": int(_HALF)}, outputs=[half]))
    else:
        half.const_value = ir.tensor(value.const_value.numpy().astype(np.float16), name=half.name)
        reader.graph.register_initializer(half)
    return half


def _fits(node: ir.Node, peaks: Mapping[str, float]) -> bool:
    def peak(value: ir.Value | None) -> float:
        assert value is not None
        if value.const_value is not None:
            array = value.const_value.numpy()
            return float(np.abs(array).max(initial=0, where=array != -np.inf))
        return peaks.get(f"{value.name}.peak", np.inf)

    values = [*(node.inputs[index] for index in get_data_input_indices(node)), *node.outputs]
    if not all(value is not None and value.dtype == _FLOAT for value in values):
        return False
    return all(found == 0 or _LEAST_PEAK < found < _SAFE_PEAK for found in map(peak, values))


def _int8_kernels(graph: ir.Graph) -> set[ir.Node]:
    """Quantized products, and the bias, activation and rescaling that TensorRT fuses into them."""
    nodes = {node for node in graph if node.op_type in WEIGHTED_OPERATORS and is_quantized(node)}
    for node in graph:
        if node.op_type == "Add" and any(item.op_type == "MatMul" and item in nodes for item in node.predecessors()):
            nodes.add(node)
    for node in reversed(graph):
        feeds = (
            item.op_type == "QuantizeLinear" or (item in nodes and item.op_type in _EPILOGUE)
            for item in node.successors()
        )
        if node.op_type in _EPILOGUE and any(feeds):
            nodes.add(node)
    return nodes
