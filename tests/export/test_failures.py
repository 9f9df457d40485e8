"""A failed export names its cause, its source line and a remedy."""

import numpy as np
import onnx_ir as ir
import pytest
import torch

import idioms
import qtempfusion as qtf
from idioms import IdiomModel, create_batch, to_arrays
from qtempfusion.deploying import graphs
from qtempfusion.deploying.mismatch import describe_mismatch
from qtempfusion.errors import as_qtf_errors
from qtf_export import half
from qtf_export.convert import to_onnx
from qtf_export.errors import ExportError
from qtf_export.graphs import producer


def find_node(graph, op_type):
    return next(node for node in graph.graph if node.op_type == op_type)


@pytest.fixture(scope="module")
def quantized():
    torch.manual_seed(0)
    model = IdiomModel([idioms.apply_mish, idioms.subtract_near_values])
    return qtf.calibrate(model, [create_batch() for _ in range(8)], search=False)


def test_a_mistranslated_operator_is_named_and_fp32_is_not_suggested(quantized, tmp_path, monkeypatch):
    def mistranslate(*args):
        graph = to_onnx(*args)
        find_node(graph, "Mish").op_type = "Softsign"
        return graph

    monkeypatch.setattr("qtempfusion.deploying.export.to_onnx", mistranslate)
    monkeypatch.setattr("qtempfusion.deploying.mismatch.to_onnx", lambda model, shapes: mistranslate(model))
    pattern = r"Softsign node .* at .*idioms\.py, line \d+, `return F.mish\(3 \* x\)`\. .*rewrite it"
    with pytest.raises(qtf.QtfError, match=pattern) as failure:
        qtf.export(quantized, tmp_path, baselines=False)
    assert "fp32" not in str(failure.value)


def test_a_mismatch_from_fp16_suggests_fp32(tmp_path, monkeypatch):
    def overflow_fp16(x, indices):
        scaled = x * (indices[..., None] + 1) * 1e6
        return scaled / 1e6

    quantized = qtf.calibrate(IdiomModel([overflow_fp16]), [create_batch() for _ in range(8)], search=False)
    monkeypatch.setattr(half, "_find_fp16_nodes", lambda graph, peaks: {n for n in graph if n.op_type == "Mul"})
    pattern = r"Mul node .*`scaled = x .*`\. .*--precision fp32"
    with pytest.raises(qtf.QtfError, match=pattern), np.errstate(over="ignore"):
        qtf.export(quantized, tmp_path, baselines=False)


def test_a_mismatch_in_a_layer_suggests_keeping_it_in_float(quantized):
    graph = to_onnx(quantized.model)
    weight = producer(producer(graphs.layer_nodes(graph, quantized.model)["last"], 1)).inputs[0]
    weight.const_value = ir.tensor(-weight.const_value.numpy())
    message = describe_mismatch(graph, quantized.model, [to_arrays(create_batch())])
    assert "self.last(results[-1])" in message
    assert message.endswith("--keep-float last.")


def test_an_invalid_graph_names_its_source_line(quantized, tmp_path):
    graph = to_onnx(quantized.model)
    find_node(graph, "Mish").op_type = "Not"
    with pytest.raises(qtf.QtfError, match=r"invalid ONNX graph .*`return F.mish\(3 \* x\)`"):
        graphs.save(graph, quantized.model, tmp_path, "model.onnx", {})


def raise_gpu_failure():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.50 GiB. GPU 0 has a total capacity of 8 GiB")


def raise_wrapped_failure():
    raise ExportError("PyTorch cannot write the model as ONNX") from MemoryError()


@pytest.mark.parametrize(
    ("allocate", "expected"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), f"Out of memory while allocating {2**60} bytes"),
        (lambda: np.empty(2**60, np.uint8), "Out of memory while allocating 1.00 EiB"),
        (raise_gpu_failure, "Out of GPU memory while allocating 2.50 GiB"),
        (raise_wrapped_failure, "Out of memory"),
    ],
)
def test_an_allocation_failure_becomes_a_qtf_error(allocate, expected):
    with pytest.raises(qtf.QtfError, match=f"^{expected}. Use smaller batches"), as_qtf_errors():
        allocate()


def test_another_runtime_error_is_not_hidden():
    with pytest.raises(RuntimeError, match="must match the size") as failure, as_qtf_errors():
        torch.ones(2) + torch.ones(3)
    assert not isinstance(failure.value, qtf.QtfError)
