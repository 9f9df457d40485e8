import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import zoo
from qtf_calibration.capture import CaptureError
from qtf_calibration.errors import CalibrationError
from qtf_calibration.model import QuantizedModel
from qtf_calibration.signature import Call


def captured(name, **options):
    return QuantizedModel(zoo.build(name), zoo.batches(name)[0].call, **options)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("name", "attention"), [*((name, False) for name in zoo.MODELS), ("vit", True), ("encoder", True)]
)
def test_in_float_it_is_the_original_at_any_batch_size(name, attention):
    model, x = captured(name, attention=attention), torch.randn(7, *zoo.MODELS[name][1])
    with model.in_float():
        torch.testing.assert_close(model(x), zoo.build(name)(x), atol=2e-4, rtol=1e-4)


@settings(max_examples=10)
@given(seed=st.integers(0, 999), groups=st.sampled_from([1, 2, 4]), transposed=st.booleans(), bias=st.booleans())
def test_folding_a_batch_norm_keeps_the_function(seed, groups, transposed, bias):
    torch.manual_seed(seed)
    layer = (nn.ConvTranspose2d if transposed else nn.Conv2d)(4, 8, 2, 1 + seed % 2, groups=groups, bias=bias)
    model, x = nn.Sequential(layer, norm := nn.BatchNorm2d(8)).eval(), torch.randn(2, 4, 6, 6)
    for item in (norm.weight, norm.bias, norm.running_mean):
        item.data.normal_()
    norm.running_var.uniform_(0.01, 4)
    captured = QuantizedModel(model, Call((x,), {}))
    assert "batch_norm" not in str(captured.graph.graph)
    with captured.in_float():
        torch.testing.assert_close(captured(x), model(x), atol=1e-4, rtol=1e-4)


def test_placement_in_a_residual_network():
    assert captured("residual").placement().splitlines() == [
        "stem.0 <- ratio",
        "a.0, b.0.shortcut <- none",
        "b.0 <- ratio",
        "last.0 <- none",
        "fc <- ratio_and_shift",
    ]


def test_placement_with_shared_weights_and_shared_inputs():
    assert [layer.name for layer in captured("shared").layers] == ["inner", "inner#2", "model"]
    assert captured("concat").placement().splitlines() == ["loud.0, quiet.0 <- ratio", "mix <- ratio"]


@pytest.mark.parametrize(("name", "blocks"), [("vit", 2), ("swin", 3), ("encoder", 2)])
def test_attention_products_are_quantized_only_on_request(name, blocks):
    def operands(**options):
        return [unit.name.split(".")[-1] for unit in captured(name, **options).units if not hasattr(unit, "weight")]

    assert operands() == []
    assert operands(attention=True) == ["query", "key", "weights", "value"] * blocks


def test_attention_that_tensorrt_cannot_fuse_stays_in_float():
    wide_heads = nn.TransformerEncoderLayer(24, 1, 8, batch_first=True)
    model = QuantizedModel(wide_heads, Call((torch.randn(1, 5, 24),), {}), attention=True)
    assert model.units == model.layers


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", ["residual", "convolutions", "shared"])
def test_multiply_adds_equal_pytorchs_count(name):
    with FlopCounterMode(display=False) as counter:
        zoo.build(name)(*zoo.batches(name)[0].call.args)
    assert 2 * sum(layer.multiply_adds for layer in captured(name).layers) == counter.get_total_flops()


def test_the_callers_model_is_untouched():
    model = zoo.Residual().train()
    before = copy.deepcopy(model.state_dict())
    QuantizedModel(model, zoo.batches("residual")[0].call)
    assert model.training
    assert all(item.requires_grad for item in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


class Branching(nn.Linear):
    def forward(self, x):
        if x.sum() > 0:
            return super().forward(x)
        return x


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("total", torch.zeros(1, 3))

    def forward(self, x):
        self.total += x
        return super().forward(self.total)


def test_a_failed_capture_names_the_line():
    with pytest.raises(CaptureError, match=r"test_capture\.py, line \d+, `if x.sum\(\) > 0:`"):
        QuantizedModel(Branching(3, 3), Call((torch.ones(1, 3),), {}))


def test_hidden_state_is_refused():
    with pytest.raises(CaptureError, match="buffer total"):
        QuantizedModel(Counting(), Call((torch.ones(1, 3),), {}))


def test_data_of_the_wrong_shape_is_explained():
    with pytest.raises(CalibrationError, match=r"fails on the first batch \(input \[1, 4\]"):
        QuantizedModel(nn.Linear(3, 3), Call((torch.ones(1, 4),), {}))
    with pytest.raises(CalibrationError, match="fixed shapes"):
        captured("residual")(torch.zeros(4, 3, 20, 20))


def test_keep_float_takes_whole_modules_and_refuses_strangers():
    model = captured("residual")
    model.keep_float("b")
    assert [unit.name for unit in model.units if unit.kept_float] == ["b.0", "b.0.shortcut"]
    with pytest.raises(CalibrationError, match=r"'stme\.0' matches no layer.*stem\.0"):
        model.keep_float("stme.0")
