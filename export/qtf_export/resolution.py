"""Finding the nodes that need more than the 11 significant bits of fp16.

Range does not show them: 1500.25 m fits in fp16 and is stored as 1500. Rounding is harmless before an int8 quantizer,
which keeps fewer bits. It is harmful where an output exposes it, and where an operator amplifies it.
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import onnx
import onnx_ir as ir

from qtf_export.graphs import (
    DEQUANTIZE,
    REARRANGEMENTS,
    WEIGHTED_OPERATORS,
    constant,
    get_data_input_indices,
    is_quantized,
    producer,
)

_FLOAT = ir.DataType.FLOAT
_HALF = ir.DataType.FLOAT16
_MAX_RELATIVE_NOISE = 2.0**-7
"""About 40 times the error of one rounding to fp16, and the error of one to int8."""
_LARGE_MAGNITUDE = 64.0
"""Above it, fp16 values are 1/16 or more apart."""
_LARGE_MASK_VALUE = 1000.0
_AMPLIFYING_OPERATORS = {
    *WEIGHTED_OPERATORS,
    *"Add Sub Sum Einsum CumSum ReduceSum ReduceMean AveragePool GlobalAveragePool Softmax LogSoftmax".split(),
    *"BatchNormalization InstanceNormalization LayerNormalization Exp Log Pow Tan Acos Asin Atanh".split(),
}
_MASK_OPERATORS = {*REARRANGEMENTS, "Add", "Sub", "Mul", "Div", "Where", "Cast", "Identity"}
_EXACT_OPERATORS = {
    *"Floor Ceil Round Mod Equal Less LessOrEqual Greater GreaterOrEqual Sin Cos TopK ArgMax ArgMin".split(),
    # TensorRT-RTX 1.7 fails to build a recurrent layer whose input is cast from fp16 after a transposition.
    *"LSTM GRU RNN".split(),
}


def build_noise_nodes(node: ir.Node) -> list[onnx.NodeProto]:
    """Nodes that evaluate `node` again on inputs rounded to fp16, if it can amplify that rounding.

    For its output `NAME`, they write the norm of the change as `NAME.noise` and its own norm as `NAME.norm`.
    """
    if node.op_type not in _AMPLIFYING_OPERATORS or node.outputs[0].dtype != _FLOAT or is_quantized(node):
        return []
    name = node.outputs[0].name
    nodes: list[onnx.NodeProto] = []

    def add_node(operator: str, inputs: list[str], suffix: str, **attributes: int) -> str:
        nodes.append(onnx.helper.make_node(operator, inputs, [f"{name}.{suffix}"], **attributes))  # type: ignore[arg-type]
        return f"{name}.{suffix}"

    duplicate = ir.to_proto(node)
    duplicate.name = f"{name}.perturbed"
    duplicate.output[:] = [duplicate.name]
    for index in get_data_input_indices(node):
        rounded = add_node("Cast", [duplicate.input[index]], f"half_{index}", to=int(_HALF))
        duplicate.input[index] = add_node("Cast", [rounded], f"rounded_{index}", to=int(_FLOAT))
    nodes.append(duplicate)
    difference = add_node("Sub", [duplicate.name, str(name)], "difference")
    add_node("ReduceL2", [difference], "noise", keepdims=0)
    add_node("ReduceL2", [str(name)], "norm", keepdims=0)
    return nodes


def find_precise_nodes(graph: ir.Graph, statistics: Mapping[str, float]) -> set[ir.Node]:
    """The nodes that must compute in fp32. `statistics` holds the outputs of `with_peak_outputs`."""
    return (
        _find_coordinate_nodes(graph)
        | _find_output_nodes(graph, statistics)
        | _find_amplified_nodes(graph, statistics)
        | _find_finite_mask_nodes(graph)
    )


def find_logit_values(graph: ir.Graph) -> set[ir.Value]:
    """The inputs of each Softmax, and the scores and masks that they are combined from."""
    nodes = _collect_logit_nodes(node for node in graph if node.op_type == "Softmax")
    return {value for node in nodes for value in node.inputs if value}


def _collect_producers(values: Iterable[ir.Value | None], is_traversed: Callable[[ir.Node], bool]) -> set[ir.Node]:
    """The producers of `values`, and recursively those of the inputs of each node that `is_traversed` accepts."""
    nodes: set[ir.Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        node = value.producer() if value else None
        if node is not None and node not in nodes:
            nodes.add(node)
            pending.extend(node.inputs if is_traversed(node) else ())
    return nodes


def _collect_logit_nodes(softmax_nodes: Iterable[ir.Node]) -> set[ir.Node]:
    roots = set(softmax_nodes)
    nodes = _collect_producers((node.inputs[0] for node in roots), lambda node: node.op_type in _MASK_OPERATORS)
    return roots | {node for node in nodes if node.op_type in _MASK_OPERATORS}


def _is_layer(node: ir.Node) -> bool:
    """Whether it multiplies by constant weights or attention weights, unlike a product of points and a pose."""
    if node.op_type not in WEIGHTED_OPERATORS:
        return False
    if is_quantized(node) or constant(node, 1) is not None:
        return True
    source = producer(node)
    while source is not None and source.op_type in _MASK_OPERATORS:
        source = producer(source, len(source.inputs) - 1 if source.op_type == "Where" else 0)
    return source is not None and source.op_type == "Softmax"


def _find_coordinate_nodes(graph: ir.Graph) -> set[ir.Node]:
    """All that computes a sampling grid, an index or a threshold, back to the nearest layer."""
    values: list[ir.Value | None] = []
    for node in graph:
        is_integer_cast = node.op_type == "Cast" and node.outputs[0].dtype not in (_FLOAT, _HALF)
        if node.op_type == "GridSample":
            values += node.inputs[1:]
        elif is_integer_cast or node.op_type in _EXACT_OPERATORS:
            values += node.inputs
    return _collect_producers(values, lambda node: not _is_layer(node))


def _find_output_nodes(graph: ir.Graph, statistics: Mapping[str, float]) -> set[ir.Node]:
    """All that decodes an output from the last feature maps. An output's unit, and so its tolerance, is unknown."""

    def is_decoding(node: ir.Node) -> bool:
        makes_features = _is_layer(node) or node.op_type in ("LayerNormalization", "GridSample", "Softmax")
        return not makes_features or statistics.get(f"{node.outputs[0].name}.peak", 0) > _LARGE_MAGNITUDE

    def is_traversed(node: ir.Node) -> bool:
        if node.op_type == DEQUANTIZE or is_quantized(node) or not is_decoding(node):
            return False
        input_peak = statistics.get(f"{node.inputs[0].name}.peak", 0) if _is_layer(node) and node.inputs[0] else np.inf
        return input_peak > _LARGE_MAGNITUDE

    outputs = (value for value in graph.outputs if value.dtype == _FLOAT)
    return set(filter(is_decoding, _collect_producers(outputs, is_traversed)))


def _find_amplified_nodes(graph: ir.Graph, statistics: Mapping[str, float]) -> set[ir.Node]:
    """Differences of near values and the like, with all that computes their operands from the last int8 tensors.

    In a graph without int8 tensors, which is only a baseline for timing, the search ends at the nearest layer.
    """

    def is_amplifying(node: ir.Node) -> bool:
        name = node.outputs[0].name
        return statistics.get(f"{name}.noise", 0) > _MAX_RELATIVE_NOISE * statistics.get(f"{name}.norm", 0)

    has_int8 = any(node.op_type == DEQUANTIZE for node in graph)
    amplifying = set(filter(is_amplifying, graph))
    operands = (value for node in amplifying for value in node.inputs)
    return amplifying | _collect_producers(
        operands, lambda node: node.op_type != DEQUANTIZE if has_int8 else not _is_layer(node)
    )


def _find_finite_mask_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Each Softmax that is masked with a finite value such as -1e9, even if the calibration data masks nothing.

    In a fully masked row, fp16 would lose the scores to that value, or turn it into -inf and the row into NaN.
    """
    nodes: set[ir.Node] = set()
    for softmax in (node for node in graph if node.op_type == "Softmax"):
        logit_nodes = _collect_logit_nodes([softmax])
        arrays = (constant(node, index) for node in logit_nodes for index in range(len(node.inputs)))
        scalars = (abs(array.item()) for array in arrays if array is not None and array.shape == ())
        if any(isinstance(scalar, float) and _LARGE_MASK_VALUE <= scalar < np.inf for scalar in scalars):
            nodes |= logit_nodes
    return nodes
