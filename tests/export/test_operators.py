"""Operators that need a rewrite, compared with the eager module without quantization noise."""

import inspect
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import idioms
import qtempfusion as qtf
from idioms import ParallelIdioms, calibrate_model, capture_model, run_graph, to_arrays
from oracles import built_plan, snr
from qtempfusion.deploying import graphs
from qtempfusion.models.heads import Queries
from qtf_calibration.errors import CalibrationError
from qtf_engines.spec import QueryHead
from qtf_export import half
from qtf_export.convert import to_onnx
from qtf_export.errors import ExportError
from qtf_export.graphs import after_selection, constant
from qtf_export.lint import lint
from qtf_export.targets import DESKTOP, TARGETS

TENSORRT_8 = TARGETS["jetpack-5"]
TARGET_KINDS = pytest.mark.parametrize("target", [DESKTOP, TENSORRT_8], ids=lambda target: target.name)


def find_line_number(function, code):
    lines, first_number = inspect.getsourcelines(function)
    return first_number + next(index for index, line in enumerate(lines) if code in line)


@TARGET_KINDS
def test_every_idiom_is_exact_in_float_and_passes_the_lint(target, tmp_path):
    functions = [idiom for idiom in idioms.SUPPORTED if inspect.isfunction(idiom)]
    model = ParallelIdioms(*functions)
    batch = idioms.create_batch()
    quantized = capture_model(model, batch)
    with quantized.in_float(), torch.no_grad():
        graph = to_onnx(quantized, target)
        results = zip(functions, model(**batch), quantized(**batch), run_graph(graph, batch), strict=True)
    for function, expected, captured, exported in results:
        np.testing.assert_allclose(captured, expected, atol=5e-4, err_msg=function.__name__)
        np.testing.assert_allclose(exported, expected, atol=5e-4, err_msg=function.__name__)
    onnx.checker.check_model(ir.to_proto(graph), full_check=True)
    assert lint(graph, target) == []
    assert max(constant(node, 1).item() for node in graph.graph if node.op_type == "TopK") == 16
    assert b"idioms.py" not in ir.to_proto(graph).SerializeToString()
    if target is DESKTOP:
        assert built_plan(graph, quantized.layers, tmp_path) is not None


def test_a_partial_sort_breaks_ties_as_a_stable_sort_does():
    def select_both_ends(x, indices):
        keys = x * 0 + torch.arange(16) // 6
        orders = [keys.argsort(dim=-1, descending=descending, stable=True) for descending in (False, True) * 2]
        return torch.cat([orders[0][..., :3], orders[1][..., :3], orders[2][..., -3:], orders[3][..., -3:]], -1).float()

    batch = idioms.create_batch()
    quantized = capture_model(ParallelIdioms(select_both_ends), batch)
    with quantized.in_float():
        (order,) = run_graph(to_onnx(quantized), batch)
    assert order[0, 0].tolist() == [0, 1, 2, 12, 13, 14, 13, 14, 15, 3, 4, 5]


def test_rows_from_a_sliced_argsort_count_as_selected():
    def select_rows(x, indices):
        return x[:, x[0, :, 0].argsort(descending=True)[:3]]

    quantized = capture_model(ParallelIdioms(select_rows), idioms.create_batch())
    assert list(quantized.row_counts.values()) == [3]


def test_layers_that_the_exporter_merges_run_in_int8(tmp_path):
    batch = idioms.create_batch()
    quantized = calibrate_model(idioms.RepeatedLayer(), batch)
    graph = to_onnx(quantized)
    assert snr(quantized(**batch), run_graph(graph, batch)[0]) > 80
    layers = [layer for layer in quantized.layers if layer.name in graphs.layer_nodes(graph, quantized)]
    assert built_plan(graph, layers, tmp_path).float_layers == []


@pytest.mark.parametrize(
    "functions",
    [
        (idioms.add_to_slice, idioms.fill_diagonals, idioms.apply_step_functions, idioms.discard_nan_branch),
        (lambda x, indices: (x + 100) // 64 + indices[..., None],),
    ],
    ids=["some gradient", "no gradient"],
)
def test_qat_accepts_operators_without_a_derivative(functions):
    model = ParallelIdioms(*functions)
    quantized = qtf.calibrate(model, [idioms.create_batch() for _ in range(8)], search=False)
    batch = idioms.create_batch()
    with torch.no_grad():
        expected = model(**batch)
    actual = qtf.qat(quantized, steps=6)(**batch)
    assert all(snr(*pair) > 30 for pair in zip(expected, actual, strict=True))


def test_slice_assignment_passes_the_gradient_on():
    batch = idioms.create_batch()
    quantized = capture_model(ParallelIdioms(idioms.fill_empty_tensor), batch)
    with quantized.in_float():
        (gradient,) = torch.autograd.grad(quantized(batch["x"].requires_grad_(), batch["indices"])[0].sum(), batch["x"])
    torch.testing.assert_close(gradient[0, 0], quantized.layers[0].weight.sum(dim=1).flatten())


def test_as_strided_outside_its_tensor_is_refused():
    model = ParallelIdioms(lambda x, indices: x[:, :1].as_strided((32,), (1,)))
    with pytest.raises(CalibrationError, match=r"as_strided at .*test_operators\.py, line"):
        capture_model(model, idioms.create_batch())


class MaskedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, tokens, mask):
        return F.scaled_dot_product_attention(*self.qkv(tokens)[:, None].chunk(3, -1), mask)


@pytest.mark.parametrize("attention", [False, True])
@pytest.mark.parametrize("additive", [False, True])
def test_a_fully_masked_row_is_zero_in_fp16_though_calibration_has_none(attention, additive):
    def create_batch(masked_row_count):
        mask = (torch.rand(1, 1, 20, 20) < 0.7) | torch.eye(20, dtype=torch.bool)
        mask[:, :, :masked_row_count] = False
        return {"tokens": tokens, "mask": torch.where(mask, 0.0, -torch.inf) if additive else mask}

    tokens = torch.randn(1, 20, 16)
    model = MaskedAttention()
    quantized = calibrate_model(model, create_batch(0), attention=attention)
    graph = to_onnx(quantized)
    graphs.halve(graph, DESKTOP, [to_arrays(create_batch(0))])
    assert [node.outputs[0].dtype for node in graph.graph if node.op_type == "Softmax"] == [ir.DataType.FLOAT16]
    batch = create_batch(8)
    assert half.first_overflow(graph, graphs.peaks(graph, [to_arrays(batch)]), None) is None
    for actual in (quantized(**batch).numpy(), run_graph(graph, batch)[0]):
        assert not actual[:, :, :8].any()
        assert snr(model(**batch).detach(), actual) > 28


def test_unsupported_operators_are_refused_with_their_source_line():
    def resize(x, indices):
        return F.interpolate(x[None], (4, 8), mode="bilinear", antialias=True)

    def find_maxima(x, indices):
        return F.max_pool2d(x[None], 2, return_indices=True)[1].int()

    def rank_integers(x, indices):
        return indices.topk(3).values

    def cast_to_bfloat16(x, indices):
        return x.bfloat16().float()

    cases = [
        (idioms.pool_with_dilation, "max_pool2d", "pooling"),
        (find_maxima, "max_pool2d", "pooling"),
        (resize, "interpolate", "antialias"),
        (rank_integers, "topk", "top-k-type"),
        (cast_to_bfloat16, "x.bfloat16", "typing"),
    ]
    quantized = capture_model(ParallelIdioms(*(case[0] for case in cases)), idioms.create_batch())
    with quantized.in_float():
        findings = lint(to_onnx(quantized, TENSORRT_8), TENSORRT_8)
    for function, code, rule in cases:
        location = f"{inspect.getfile(function)}, line {find_line_number(function, code)}, `"
        assert {finding.rule for finding in findings if location in str(finding)} == {rule}


def test_a_data_dependent_shape_is_refused_with_its_source_line():
    def normalize_selected_rows(x, indices):
        rows = F.layer_norm(x[indices > 2], (16,))
        rows[:, :2] = indices[0, :2]
        return sum(rows.sort(0).values.chunk(2, -1)).floor_divide(2).sum(0)

    def project_selected_rows(x, indices):
        return F.linear(x[indices > 2], torch.eye(16)).sum(0)

    batch = idioms.create_batch()
    with pytest.raises(CalibrationError, match=r"`return F.linear.*` has a shape that depends on the data"):
        capture_model(ParallelIdioms(project_selected_rows), batch)
    quantized = calibrate_model(ParallelIdioms(normalize_selected_rows), batch)
    with pytest.raises(qtf.QtfError, match=r"`rows = F.layer_norm.*` breaks the rule data-dependent"):
        graphs.require_clean(to_onnx(quantized, TENSORRT_8), TENSORRT_8, quantized)


def test_an_operator_without_translation_names_its_source_line():
    quantized = capture_model(ParallelIdioms(idioms.accumulate_maximum), idioms.create_batch())
    with pytest.raises(ExportError, match=r"idioms\.py, line \d+, `return x.cummax\(1\).values`"), quantized.in_float():
        to_onnx(quantized)


def test_the_query_head_keeps_top_k_indices_in_integers_for_tensorrt_8():
    spec = SimpleNamespace(classes="abc", class_names="abc", grid=SimpleNamespace(cells=8))
    query_head = Queries(spec, QueryHead(5, ("c",), (60.0, 10.0), 0.2), 32, 16)
    batch = {"features": torch.randn(1, 32, *query_head.interior.shape)}
    quantized = capture_model(query_head, batch)
    with quantized.in_float():
        graph = to_onnx(quantized, TENSORRT_8)
    assert lint(graph, TENSORRT_8) == []
    selected = after_selection(graph.graph)
    casts = [node for node in graph.graph if node.op_type == "Cast" and node.inputs[0] in selected]
    assert all(node.outputs[0].dtype.is_integer() for node in casts if node.inputs[0].dtype.is_integer())
    with torch.no_grad():
        for expected, actual in zip(query_head(**batch).values(), run_graph(graph, batch), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4)
    flags = graphs.halve(graph, TENSORRT_8, [to_arrays(batch)])
    (top_k,) = (node.name for node in graph.graph if node.op_type == "TopK")
    assert top_k in flags["fp32_layers"]
    assert top_k not in flags["fp32_outputs"]
