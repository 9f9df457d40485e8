"""A quantized model as a plain graph for export: ratios folded away, and one Q/DQ operator per rounding."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from qtf_calibration.model import QuantizedModel
from qtf_calibration.modules import Layer, Quantizer, Unit
from qtf_calibration.nodes import arguments, constant, kind, layer_at, source
from qtf_calibration.operation import Operation, along
from qtf_calibration.producers import Producer, find_producers
from qtf_calibration.source_lines import SOURCE_LINE

_INT8_TOP = 127


@torch.library.custom_op("qtf::quantize_dequantize", mutates_args=())
def quantize_dequantize(x: Tensor, scale: Tensor, axis: int) -> Tensor:
    """QuantizeLinear to int8 with zero point 0, then DequantizeLinear. `axis` counts if `scale` is a vector."""
    scale = along(scale, axis - x.ndim) if scale.ndim else scale
    return (x / scale).round().clamp(-_INT8_TOP - 1, _INT8_TOP) * scale


@quantize_dequantize.register_fake
def _(x: Tensor, scale: Tensor, axis: int) -> Tensor:
    return torch.empty_like(x)


class FrozenQuantizer(nn.Module):
    scale: Tensor
    gain: Tensor | None
    offset: Tensor | None

    def __init__(self, quantizer: Quantizer, *, folded: bool) -> None:
        super().__init__()
        explicit = quantizer.is_balanced and not folded
        offset = along(quantizer.offset, quantizer.axis)
        self.register_buffer("scale", quantizer.scale.clone())
        self.register_buffer("gain", along(1 / quantizer.ratio, quantizer.axis) if explicit else None)
        self.register_buffer("offset", offset if explicit and offset.any() else None)
        self._limits = None
        if quantizer.top < _INT8_TOP:  # narrower values travel in int8
            self._limits = float(self.scale * (-quantizer.top - 1)), float(self.scale * quantizer.top)

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.gain is None else x * self.gain
        x = x if self.offset is None else x + self.offset
        out: Tensor = quantize_dequantize(x.clamp(*self._limits) if self._limits else x, self.scale, 0)
        return out


class FrozenLayer(nn.Module):
    weight: Tensor
    scale: Tensor | None
    bias: Tensor

    def __init__(self, layer: Layer, gain: Tensor, offset: Tensor) -> None:
        """Its output is the layer's, times `gain` plus `offset`."""
        super().__init__()
        self.name = layer.name
        self._operation: Operation = layer.operation
        weight, bias = layer.quantized_parameters() if layer.quantizing else (layer.weight, layer.bias)
        weight = layer.operation.native(weight * gain.view(*weight.shape[:2], 1, 1))
        scale = layer.weight_scale.flatten() * gain
        weight = weight.mT.flatten(1) if layer.operation.taps else weight
        # MatMul wants (inputs, outputs); a Transpose after the DQ is one more thing for TensorRT to see through.
        self.register_buffer("weight", (weight if layer.operation.kernel else weight.T).contiguous())
        self.register_buffer("bias", bias * gain + offset)
        scale = scale[0].clone() if layer.operation.transposed or len(scale) == 1 else scale
        self.register_buffer("scale", scale if layer.quantizing else None)

    def forward(self, x: Tensor, table: Tensor | None = None) -> Tensor:
        x = x if table is None else F.embedding(table, x).flatten(1)
        axis = 0 if self._operation.kernel else 1
        weight = self.weight if self.scale is None else quantize_dequantize(self.weight, self.scale, axis)
        return self._operation.convolve(x, weight, self.bias) if self._operation.kernel else x @ weight + self.bias


@torch.no_grad()
def lower(model: QuantizedModel) -> fx.GraphModule:
    """Takes and returns flat tuples, in the order of `model.signature`. `model` is left as it is."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(model.graph.graph, {}))
    module = fx.GraphModule(model.graph, graph)
    for node in graph.nodes:
        # The rest is of the old trace.
        node.meta = {key: value for key, value in node.meta.items() if key in ("val", SOURCE_LINE)}
        node.target = _gather_and_sum if kind(node) == "gather_sum" else node.target
    calls = [(node, getattr(module, node.target)) for node in graph.nodes if node.op == "call_module"]
    for node, item in calls:
        if isinstance(item, Unit):
            node.args = (node.args[item.quantizing], *node.args[2:])
            if not isinstance(item, Layer):
                node.replace_all_uses_with(source(node))
    graph.eliminate_dead_code()
    calls = [(node, item) for node, item in calls if node.users]

    affines: dict[fx.Node, tuple[Tensor, Tensor]] = {}
    frozen: dict[fx.Node, nn.Module] = {}
    for node, item in calls:
        if isinstance(item, Quantizer):
            producers = _producers(node, item)
            for producer, channels in producers:
                assert producer not in affines  # `find_producers` follows only tensors with one reader
                affines[producer] = 1 / item.ratio[channels], item.offset[channels]
            frozen[node] = FrozenQuantizer(item, folded=bool(producers))
    for node, item in calls:
        if isinstance(item, Layer):
            unchanged = torch.ones_like(item.bias), torch.zeros_like(item.bias)
            frozen[node] = FrozenLayer(item, *affines.pop(node, unchanged))
    for node, (gain, offset) in affines.items():
        _fold_into_norm(module, node, gain, offset)
    for node, replacement in frozen.items():
        setattr(module, str(node.target), replacement)
    module.delete_all_unused_submodules()
    module.recompile()
    return copy.deepcopy(module).cpu()


def _gather_and_sum(rows: Tensor, table: Tensor) -> Tensor:
    return F.embedding(table, rows).sum(dim=1)


def _producers(site: fx.Node, quantizer: Quantizer) -> list[Producer]:
    x = source(site)
    if not quantizer.is_balanced or len(x.users) > 1:
        return []
    return find_producers(x, quantizer.axis, shifted=bool(quantizer.zero_point.any())) or []


def _fold_into_norm(module: fx.GraphModule, node: fx.Node, gain: Tensor, offset: Tensor) -> None:
    assert layer_at(node) is None
    given = arguments(node)
    for key, added in (("weight", 0), ("bias", offset)):
        value = constant(given[key])
        assert value is not None
        module.register_buffer(f"{node.name}_{key}", value * gain + added)  # the old one may be shared
        with module.graph.inserting_before(node):
            given[key] = module.graph.get_attr(f"{node.name}_{key}")
    node.args, node.kwargs = tuple(given.values()), {}
