"""fp16 is used only where its resolution is enough."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import nn

import zoo
from idioms import calibrate_model, to_arrays
from oracles import built_plan, snr
from qtempfusion.deploying import graphs
from qtf_export.convert import to_onnx
from qtf_export.graphs import insert, is_quantized
from qtf_export.targets import DESKTOP, TARGETS

HEAD_NAMES = ("difference", "norm", "relative", "attended")


class Geometry(nn.Module):
    """Every output needs more than 11 significant bits somewhere on its path."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(16, 4)
        self.heads = nn.ModuleDict({name: nn.Linear(4, 4) for name in HEAD_NAMES})
        self.register_buffer("anchors", torch.linspace(0, 1600, 200).view(1, 50, 4))

    def forward(self, features, origin, pose, mask):
        offsets = self.encoder(features)
        points = offsets + origin
        scores = (offsets @ offsets.mT).masked_fill(~mask, -1e9)
        return {
            "points": torch.cat([points.flip(1), offsets], -1),
            "pixels": offsets.sigmoid() * 32 + self.anchors,
            "kilometers": (offsets / 500 + origin / 1000).mT,
            "posed": F.pad(offsets[..., :3], (0, 1), value=1.0) @ pose,
            "difference": self.heads["difference"](points.mT.mT - origin),
            "norm": self.heads["norm"](F.layer_norm(offsets + origin[..., :1], (4,))),
            "relative": self.heads["relative"]((offsets @ pose / 1000 + origin) + -origin),
            "attended": self.heads["attended"](scores.softmax(-1) @ offsets),
        }


def evaluate_graph(graph, inputs):
    """In NumPy, which rounds each fp16 result. ONNX Runtime on a CPU computes a chain of fp16 nodes in fp32."""
    proto = ir.to_proto(graph)
    proto.opset_import[0].version = max(proto.opset_import[0].version, 19)  # the oldest DequantizeLinear that it has
    for node in proto.graph.node:
        for axes in [item for item in node.attribute if node.op_type == "ReduceMean" and item.name == "axes"]:
            node.input.append(f"{node.name}.axes")
            proto.graph.initializer.append(numpy_helper.from_array(np.array(axes.ints), node.input[1]))
            node.attribute.remove(axes)
    evaluator = ReferenceEvaluator(proto)
    return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))


def round_unpinned_tensors(graph, flags):
    """What a weakly typed builder may do: round the operands and results of each node that `flags` leaves to it."""

    def round_value(reader, value):
        half = insert(reader, "Cast", [value], ir.val(None, ir.DataType.FLOAT16, value.shape), to=10)
        return insert(reader, "Cast", [half], value, to=1)

    def is_pinned(node):
        source = node.inputs[0].producer()
        is_bias = node.op_type == "Add" and source is not None and source.op_type == "MatMul" and is_quantized(source)
        return node.name in flags["fp32_layers"] or "Linear" in node.op_type or is_quantized(node) or is_bias

    for node in [node for node in graph.graph if node.outputs[0].dtype == ir.DataType.FLOAT and not is_pinned(node)]:
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype == ir.DataType.FLOAT:
                node.replace_input_with(index, round_value(node, value))


@pytest.mark.parametrize("target", [DESKTOP, TARGETS["jetpack-5"]], ids=lambda target: target.name)
def test_large_coordinates_and_near_differences_keep_their_resolution(target):
    pose = torch.eye(4)[None]
    pose[0, 3, :3] = torch.tensor([1200.3, 1700.7, 900.1])
    batch = {
        "features": torch.randn(1, 50, 16),
        "origin": 1000 + 1000 * torch.rand(1, 1, 4),
        "pose": pose,
        "mask": torch.ones(1, 50, 50, dtype=torch.bool),
    }
    graph = to_onnx(calibrate_model(Geometry(), batch), target)
    test_inputs = to_arrays(batch | {"mask": (torch.arange(50) > 9).view(1, 50, 1).repeat(1, 1, 50)})
    expected = evaluate_graph(graph, test_inputs)
    flags = graphs.halve(graph, target, [to_arrays(batch)])
    if not target.strongly_typed:
        round_unpinned_tensors(graph, flags)
    actual = evaluate_graph(graph, test_inputs)
    for name in ("points", "pixels", "kilometers", "posed"):
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-6, atol=1e-6, err_msg=name)
    for name in HEAD_NAMES:
        assert snr(expected[name], actual[name]) > 45, name


def test_a_vision_transformer_stays_in_fp16_with_fused_attention(tmp_path):
    model = zoo.calibrated("vit", search=False)
    graph = to_onnx(model)
    graphs.halve(graph, DESKTOP, [to_arrays(model.signature.flatten(zoo.batches("vit")[0].call))])
    nonlinear = [node for node in graph.graph if node.op_type in ("Softmax", "LayerNormalization", "Erf")]
    assert [node.outputs[0].dtype for node in nonlinear] == [ir.DataType.FLOAT16] * 9
    assert built_plan(graph, model.layers, tmp_path).fused_attention == 2
