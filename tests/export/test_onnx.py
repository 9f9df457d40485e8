import onnx
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qtempfusion as qtf
import zoo
from oracles import built_plan, snr, worst_layer_disagreement
from qtf_calibration.calibration import Options, calibrate
from qtf_calibration.model import QuantizedModel
from qtf_calibration.objective import Batch, Objective
from qtf_calibration.signature import Call
from qtf_engines.onnx_session import OnnxSession
from qtf_export.convert import to_onnx
from qtf_export.half import fp32_exceptions, to_half, with_peak_outputs
from qtf_export.lint import lint
from qtf_export.targets import DESKTOP, TARGETS

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

CASES = [(name, {}) for name in zoo.MODELS] + [("residual", {"bits": 5}), ("vit", {"attention": True})]


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_the_file_computes_the_simulation_and_obeys_tensorrts_rules(name, options, tmp_path):
    model = zoo.calibrated(name, **options)
    graph = to_onnx(model)
    proto = ir.to_proto(graph)
    onnx.checker.check_model(proto, full_check=True)
    inputs = model.signature.flatten(zoo.batches(name, seed=7)[0].call)
    steps, share = worst_layer_disagreement(model, proto, inputs)
    assert steps <= 1
    assert share < 0.005

    assert lint(graph, DESKTOP) == []
    assert b"site-packages" not in proto.SerializeToString()
    transposed = {layer.name for layer in model.layers if layer.operation.transposed}
    assert set(built_plan(graph, model.layers, tmp_path).float_layers) <= transposed


@pytest.mark.parametrize("name", ["swin", "convolutions", "encoder"])
def test_the_graph_for_tensorrt_8_computes_the_same(name):
    model, target = zoo.calibrated(name, search=False), TARGETS["drive-os-6"]
    graph = to_onnx(model, target)
    proto = ir.to_proto(graph)
    onnx.checker.check_model(proto, full_check=True)
    assert (lint(graph, target), proto.opset_import[0].version, proto.ir_version) == ([], 17, 8)
    assert worst_layer_disagreement(model, proto, model.signature.flatten(zoo.batches(name)[0].call))[0] <= 1


@pytest.mark.parametrize(("name", "unfolded"), [("concat", 1), ("residual", 2), ("vit", 6)])
def test_ratios_fold_into_producers_where_there_is_one(name, unfolded):
    """What stays a Mul: graph inputs, and the outputs of pooling, attention, GELU and token selection."""
    graph = to_onnx(zoo.calibrated(name, search=False)).graph
    assert sum(name.endswith(".gain") for name in graph.initializers) == unfolded


def test_a_float_layer_beside_a_quantized_one_gets_the_raw_tensor(tmp_path):
    model = zoo.calibrated("concat")
    model.keep_float("quiet")
    graph = to_onnx(model)
    inputs = model.signature.flatten(zoo.batches("concat")[0].call)
    assert worst_layer_disagreement(model, ir.to_proto(graph), inputs)[0] <= 1
    assert built_plan(graph, model.layers, tmp_path).float_layers == ["quiet.0"]


class Fragile(nn.Module):
    """One branch overflows fp16, one underflows it, and one computes a sampling grid."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 1)

    def forward(self, x, grid):
        y = self.conv(x)
        return (y * 1e6).relu() / 1e6, y * 1e-7, F.grid_sample(y.tanh(), grid * 0.999 + 1e-3, align_corners=False)


def test_fp16_spares_what_it_would_break(tmp_path):
    batch = Batch(Call((torch.randn(1, 2, 4, 900), torch.rand(1, 8, 8, 2) * 2 - 1), {}))
    model = QuantizedModel(Fragile(), batch.call)
    calibrate(model, [batch], Objective(), Options(search=False))
    inputs, graph = model.signature.flatten(batch.call), to_onnx(model)
    arrays = {name: value.numpy() for name, value in inputs.items()}
    peaks = OnnxSession(with_peak_outputs(graph).SerializeToString())(arrays)
    pinned = fp32_exceptions(graph, peaks)[0]
    assert sorted(n.op_type for n in graph.graph if n.name in pinned) == [
        "Add",
        "Div",
        "GridSample",
        "Mul",
        "Mul",
        "Mul",
        "Relu",
    ]
    to_half(graph, peaks)
    onnx.checker.check_model(ir.to_proto(graph), full_check=True)
    assert [n.op_type for n in graph.graph if n.outputs[0].dtype == ir.DataType.FLOAT16] == ["Cast", "Tanh"]
    outputs = OnnxSession(ir.to_proto(graph).SerializeToString())(arrays)
    assert min(snr(value, outputs[name]) for name, value in model.run(inputs).items()) > 45
    assert built_plan(graph, model.layers, tmp_path) is not None


def test_a_recurrent_layer_builds_with_fp16(tmp_path):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.memory, self.out = nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 4)

        def forward(self, x):
            return self.out(self.memory(x.tanh())[0])

    quantized = qtf.calibrate(Recurrent(), torch.randn(4, 5, 8), search=False)
    assert qtf.export(quantized, tmp_path, trt=True, baselines=False).engine.is_file()
