import onnx
import onnx_ir as ir
import pytest

from qtf_export.lint import NODE_RULES, lint
from qtf_export.targets import TARGETS


def graph(body, constants="", signature="(float[1,2,4,4] x) => (float[1,2,4,4] y)", opset=17):
    stored = ", ".join(filter(None, ["float s = {0.5}", "int8 z = {0}", constants]))
    proto = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": {opset}]> g {signature} <{stored}> {{ {body} }}'
    )
    for node in proto.graph.node:
        node.name = node.output[0]
    return ir.from_proto(onnx.shape_inference.infer_shapes(proto))


def pair(scale="s", zero="z", source="x", out="y", axis=1):
    call = f"<axis={axis}>({{}}, {scale}, {zero})"
    return f"q = QuantizeLinear{call.format(source)} {out} = DequantizeLinear{call.format('q')}"


VECTORS = "float[2] v = {0.5, 0.25}, int8[2] zs = {0, 0}"
WEIGHT = f"{VECTORS}, float[2,2,1,1] w = {{1, 2, 3, 4}}"
BROKEN = [
    ("opset", "The graph", graph("y = Relu(x)", opset=19)),
    ("fixed-shapes", "x", graph("y = Relu(x)", signature="(float[n] x) => (float[n] y)")),
    ("binding-type", "x", graph("y = Cast<to=1>(x)", signature="(int64[2] x) => (float[2] y)")),
    ("operator", "y", graph("y = LayerNormalization(x, w)", "float[4] w = {1, 1, 1, 1}")),
    ("data-dependent", "i", graph("i = NonZero(x) y = Relu(x)")),
    ("scatter-reduction", "y", graph('i = Cast<to=7>(x) y = ScatterElements<reduction="add">(x, i, x)')),
    ("top-k", "y", graph("y, i = TopK(x, k)", "int64[1] k = {3841}", "(float[5000] x) => (float[3841] y)")),
    ("top-k-type", "y", graph("y, i = TopK(x, k)", "int64[1] k = {2}", "(int32[5] x) => (int32[2] y)")),
    ("pad-mode", "y", graph('y = Pad<mode="wrap">(x, p)', "int64[2] p = {1, 1}", "(float[2] x) => (float[4] y)")),
    ("pooling", "y", graph("y = MaxPool<kernel_shape=[2,2], dilations=[2,2], pads=[1,1,1,1]>(x)")),
    ("pooling", "y", graph("y, i = MaxPool<kernel_shape=[1,1]>(x)")),
    ("antialias", "y", graph('y = Resize<mode="linear", antialias=1>(x, , f)', "float[4] f = {1, 1, 1, 1}")),
    ("grid-sample", "y", graph("y = GridSample(x, x)", signature="(float[1,2,2,2,3] x) => (float[1,2,2,2,2] y)")),
    ("uint8", "t", graph("t = Transpose(x) y = Cast<to=1>(t)", signature="(uint8[2,2] x) => (float[2,2] y)")),
    ("int64", "m", graph("i = Cast<to=7>(x) m = Mul(i, k) y = Cast<to=1>(m)", "int64 k = {5000000000}")),
    ("typing", "h", graph("h = Cast<to=10>(x) y = Cast<to=1>(h)")),
    ("zero-point", "q", graph(pair(zero="k"), "int8 k = {3}")),
    ("zero-point", "q", graph(pair(zero="k"), "uint8 k = {0}")),
    ("zero-point", "q", graph("q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)")),
    ("int32-bias", "b", graph("b = DequantizeLinear(k, s) y = Add(x, b)", "int32[1] k = {7}")),
    ("scale", "q", graph(pair(scale="k"), "float k = {0}")),
    ("scale", "q", graph(pair(scale="k"), "float k = {1e-9}")),
    ("scale", "q", graph("k = ReduceMax<keepdims=0>(x) " + pair(scale="k"))),
    ("scale-pair", "y", graph("q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, k, z)", "float k = {0.6}")),
    ("activation-scale", "q", graph(pair("v", "zs"), VECTORS)),
    ("weight-axis", "y", graph(pair("v", "zs", "w", "d", axis=1) + " y = Conv(x, d)", WEIGHT)),
    ("weight-axis", "y", graph(pair("v", "zs", "w", "d", axis=1) + " y = ConvTranspose(x, d)", WEIGHT)),
    (
        "weight-axis",
        "y",
        graph(
            pair("v", "zs", "w", "d", axis=0) + " y = MatMul(x, d)",
            f"{VECTORS}, float[2,2] w = {{1, 2, 3, 4}}",
            "(float[3,2] x) => (float[3,2] y)",
        ),
    ),
]


@pytest.mark.parametrize(("rule", "node", "model"), BROKEN, ids=[case[0] for case in BROKEN])
def test_a_broken_rule_is_named_with_its_node_and_remedy(rule, node, model):
    findings = lint(model, TARGETS["drive-os-6"])
    assert {finding.rule for finding in findings} == {rule}
    assert str(findings[0]).startswith(f"{node} breaks the rule {rule}: ")
    assert str(findings[0]).endswith(findings[0].remedy)


def test_every_rule_has_a_broken_graph():
    assert {case[0] for case in BROKEN} == {*NODE_RULES, "opset", "fixed-shapes", "binding-type"}


def test_a_newer_target_lifts_the_rules_of_tensorrt_8_alone():
    lifted = {rule for rule, _, model in BROKEN if not lint(model, TARGETS["jetpack-6"])}
    assert lifted == {"opset", "binding-type", "operator", "int64", "typing", "top-k-type", "pad-mode"}


@pytest.mark.parametrize("body", ["w = HannWindow(n)", "w = STFT(x, n, , n)"])
def test_window_operators_need_tensorrt_10_5(body):
    model = graph(f"{body} y = Relu(x)", "int64 n = {4}", "(float[1,8,1] x) => (float[1,8,1] y)")
    assert {name for name, target in TARGETS.items() if not lint(model, target)} == {"drive-thor", "jetpack-7"}


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_a_right_graph_passes_and_tensorrt_rtx_knows_every_allowed_operator(target):
    import tensorrt_rtx as trt

    assert lint(graph(pair("v", "zs", "w", "d", axis=0) + " y = Conv(x, d)", WEIGHT), target) == []
    network = trt.Builder(logger := trt.Logger()).create_network()
    parser = trt.OnnxParser(network, logger)
    assert [name for name in target.operators if not parser.supports_operator(name)] == []
