"""PyTorch's exporter, taught Q/DQ, with its result checked and tidied."""

import ast
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops.core import aten_div_mode
from torch import fx

from qtf_calibration.capture import quiet_tracing
from qtf_calibration.lowering import FrozenLayer, lower
from qtf_calibration.model import QuantizedModel
from qtf_calibration.source_lines import format_location
from qtf_export.decompositions import decompose_operators
from qtf_export.errors import ExportError
from qtf_export.graphs import WEIGHTED_OPERATORS, is_quantized
from qtf_export.provenance import find_untranslated_line, record_provenance, tag_lowered_nodes
from qtf_export.rewrites import EXPORTER_OPSET, adapt
from qtf_export.targets import DESKTOP, Target

_MAX_BYTES = 2**31


def _quantize_dequantize(x: Any, scale: Any, axis: int) -> Any:
    op: Any = opset18
    zero = op.Constant(value=ir.tensor(np.zeros(tuple(scale.shape), np.int8)))
    return op.DequantizeLinear(op.QuantizeLinear(x, scale, zero, axis=axis), scale, zero, axis=axis)


def _divide_with_rounding(x: Any, divisor: Any, rounding_mode: str | None = None) -> Any:
    """PyTorch's exporter divides integers in float, which is inexact, and wrong for TopK's indices in TensorRT 8.5."""
    op: Any = opset18
    if rounding_mode is None or not x.dtype.is_integer():
        return aten_div_mode(x, divisor, rounding_mode)
    if rounding_mode == "floor":
        x = op.Sub(x, op.Mod(x, divisor))
    return op.Div(x, divisor)


def lower_for_export(model: QuantizedModel) -> fx.GraphModule:
    """The graph that PyTorch's exporter is given."""
    lowered = lower(model)
    decompose_operators(lowered)
    tag_lowered_nodes(lowered)
    return lowered


def to_onnx(
    model: QuantizedModel, target: Target = DESKTOP, shapes: Mapping[str, tuple[int, ...]] | None = None
) -> ir.Model:
    """An fp32 graph of fixed `shapes`, by default the captured ones. Weighted nodes are named by module path."""
    signature, lowered = model.signature, lower_for_export(model)
    shapes, opset = shapes or signature.shapes, max(target.opset, EXPORTER_OPSET)
    if sum(item.nbytes for item in lowered.buffers()) >= _MAX_BYTES:
        raise ExportError("The model's weights pass the 2 GB that one ONNX file holds. Export it by --submodule.")
    example = tuple(torch.zeros(shapes[name], dtype=dtype) for name, dtype in signature.dtypes.items())
    try:
        with quiet_tracing():
            program = torch.onnx.export(
                lowered.eval(),
                example,
                dynamo=True,
                verbose=False,
                opset_version=opset,
                input_names=signature.inputs.names,
                output_names=signature.outputs.names,
                custom_translation_table={
                    torch.ops.qtf.quantize_dequantize.default: _quantize_dequantize,
                    torch.ops.aten.div.Tensor_mode: _divide_with_rounding,
                },
            )
    except Exception as error:  # the exporter's optimizer raises errors of any type
        location = format_location(find_untranslated_line(str(error), lowered))
        raise ExportError(
            f"PyTorch cannot write the model as ONNX{location}: {_root_cause(error).rstrip('.')}. Rewrite that "
            "operation with other operators, or move it out of the model."
        ) from error
    assert program is not None
    exported: ir.Model = program.model
    _name_layers(exported, lowered)
    record_provenance(exported, lowered)
    _check(exported, lowered, opset)
    # The exporter's notes hold stack traces, with the paths of the machine that ran it.
    passes.ClearMetadataAndDocStringPass()(exported)
    for value in (*exported.graph.inputs, *exported.graph.initializers.values(), *_outputs(exported)):
        value.metadata_props.clear()
    adapt(exported, target)
    return exported


def _outputs(model: ir.Model) -> list[ir.Value]:
    return [value for node in model.graph for value in node.outputs]


def _root_cause(error: BaseException) -> str:
    return _root_cause(error.__cause__) if error.__cause__ else str(error).strip().partition("\n")[0]


def _name_layers(model: ir.Model, lowered: fx.GraphModule) -> None:
    names = {path: item.name for path, item in lowered.named_children() if isinstance(item, FrozenLayer)}
    for node in model.graph:
        if node.op_type in WEIGHTED_OPERATORS:
            scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
            node.name = next((names[scope] for scope in scopes if scope in names), node.name)


def _check(model: ir.Model, lowered: fx.GraphModule, wanted: int) -> None:
    """The exporter only warns when it cannot reach an opset, and its optimizer may fold a Q/DQ pair away."""
    if (opset := model.opset_imports[""]) != wanted:
        raise ExportError(f"The model needs ONNX opset {opset}, and could not be converted to {wanted}.")
    nodes = {node.name: node for node in model.graph}
    layers = [item for item in lowered.children() if isinstance(item, FrozenLayer) and item.scale is not None]
    exported = [layer for layer in layers if is_quantized(nodes.get(layer.name))]
    for layer in layers:
        if layer in exported:
            continue
        # The optimizer merges layers that apply equal weights to one tensor into the first of them.
        if layer.name in nodes or not any(torch.equal(layer.weight, other.weight) for other in exported):
            raise ExportError(f"The exporter lost the Q/DQ nodes of {layer.name}. Keep that layer in float.")
