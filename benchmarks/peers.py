"""The other quantizers, at W8A8 with symmetric, per-tensor activations and per-channel weights."""

import copy
import io
import math
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import modelopt.torch.quantization as mtq
import nncf
import onnx
import onnx_ir as ir
import torch
from onnxruntime import quantization as ort
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from qtf_calibration.capture import quiet_tracing

MODELOPT = {"modelopt": mtq.INT8_DEFAULT_CFG, "modelopt SmoothQuant": mtq.INT8_SMOOTHQUANT_CFG}
_WEIGHTED = ["Conv", "MatMul", "Gemm"]


def float_onnx(model: nn.Module, example: Tensor, path: Path) -> Path:
    with quiet_tracing():
        torch.onnx.export(
            model, (example,), path, input_names=["x"], opset_version=19, external_data=False, verbose=False
        )
    return path


def with_modelopt(model: nn.Module, config: dict, feed: Callable[[nn.Module], object]) -> nn.Module:
    with redirect_stdout(io.StringIO()), torch.no_grad():
        return mtq.quantize(copy.deepcopy(model), config, feed)


def with_onnxruntime(source: Path, images: Tensor, path: Path) -> Path:
    """Min-max on the inputs of the weighted layers."""
    samples = iter(images.split(1))

    class Reader(ort.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(({"x": image.numpy()} for image in samples), None)

    options = {"ActivationSymmetric": True, "OpTypesToExcludeOutputQuantization": _WEIGHTED, "MatMulConstBOnly": True}
    activations = [
        node.name for node in ir.load(source).graph if node.op_type == "MatMul" and node.inputs[1].const_value is None
    ]
    ort.quantize_static(
        source,
        path,
        Reader(),
        op_types_to_quantize=_WEIGHTED,
        nodes_to_exclude=activations,
        per_channel=True,
        extra_options=options | {"QuantizeBias": False},
    )
    return path


def with_nncf(source: Path, images: Tensor, path: Path, *, transformer: bool) -> Path:
    with redirect_stdout(io.StringIO()):
        quantized = nncf.quantize(
            onnx.load(source),
            nncf.Dataset(images.split(1), lambda image: {"x": image.numpy()}),
            subset_size=len(images),
            preset=nncf.QuantizationPreset.PERFORMANCE,
            model_type=nncf.ModelType.TRANSFORMER if transformer else None,
            advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.DISABLE),
        )
    onnx.save(quantized, path)
    return path


def onnx_int8_share(path: Path) -> float:
    """Of the multiply-adds of products with a constant weight: those whose two operands are dequantized."""
    graph = ir.from_proto(onnx.shape_inference.infer_shapes(onnx.load(path))).graph
    fixed = set(graph.initializers.values())
    totals = {True: 0, False: 0}
    for node in graph:
        if all(value is None or value in fixed for value in node.inputs):
            fixed.update(node.outputs)
        elif node.op_type in _WEIGHTED and node.inputs[1] in fixed:
            x, weight = (value.shape.numpy() for value in node.inputs[:2])
            per_output = math.prod(weight[1:]) if node.op_type == "Conv" else x[-1]
            totals[all(map(_dequantized, node.inputs[:2]))] += per_output * math.prod(node.outputs[0].shape.numpy())
    return totals[True] / sum(totals.values())


def _dequantized(value: ir.Value) -> bool:
    node = value.producer()
    if node is not None and node.op_type in ("Reshape", "Transpose", "Flatten", "MaxPool", "Pad", "Gather"):
        return _dequantized(node.inputs[0])
    return node is not None and node.op_type == "DequantizeLinear"


def modelopt_int8_share(model: nn.Module, example: Tensor) -> float:
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(example)
    counts, totals = counter.get_flop_counts(), {True: 0, False: 0}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            quantized = module.input_quantizer.is_enabled and module.weight_quantizer.is_enabled
            totals[quantized] += sum(counts[f"{type(model).__name__}.{name}"].values())
    return totals[True] / sum(totals.values())
