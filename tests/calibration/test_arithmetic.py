import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qtf_calibration.arithmetic import fake_quantize, round_weights, top_level
from qtf_calibration.errors import CalibrationError
from qtf_calibration.operation import Operation


def test_ties_round_to_even_and_the_ends_clamp():
    x = torch.tensor([0.25, 0.75, 1.25, -0.25, -0.75, 100, -100])
    assert fake_quantize(x, torch.tensor(0.5), 127).tolist() == [0, 1, 1, 0, -1, 63.5, -64]


@pytest.mark.parametrize("bits", [3, 9])
def test_other_widths_are_refused(bits):
    with pytest.raises(CalibrationError, match="from 4 to 8"):
        top_level(bits)


@given(bits=st.integers(4, 8), seed=st.integers(0, 999), balanced=st.booleans())
def test_gradients_equal_those_of_a_straight_through_estimator(bits, seed, balanced):
    torch.manual_seed(seed)
    top = top_level(bits)
    x = torch.randn(4, 6, 5, dtype=torch.float64).transpose(0, 2).requires_grad_()
    scale = torch.tensor(1.5 / top, dtype=torch.float64, requires_grad=True)
    gain, zero_point = torch.rand(6, 1).double() + 0.5, torch.randint(-3, 4, (6, 1)).double()
    steps = x * gain / scale + zero_point if balanced else x / scale
    rounded = steps.round().detach()
    expected = torch.where(
        rounded == rounded.clamp(-top - 1, top), steps + (rounded - steps).detach(), rounded.clamp(-top - 1, top)
    )
    expected = expected * scale
    actual = fake_quantize(x, scale, top, *((gain, zero_point) if balanced else ()))
    upstream = torch.randn_like(x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, (x, scale), upstream), torch.autograd.grad(expected, (x, scale), upstream)
    )


@given(
    sizes=st.lists(st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(0, 2), st.integers(1, 2)), max_size=3),
    groups=st.sampled_from([1, 2]),
)
def test_patches_times_weights_give_the_convolution(sizes, groups):
    operation = (
        Operation(*zip(*sizes, strict=True), output_padding=(0,) * len(sizes), groups=groups) if sizes else Operation()
    )
    x = torch.randn(2, 4, *[6] * len(sizes))
    native = torch.randn(6, 4 // operation.groups, *operation.kernel)
    expected = operation.run(x, operation.grouped(native), torch.zeros(6), None).movedim(1, -1).reshape(-1, 6)
    products = operation.patches(x, torch.arange(len(expected)), None) @ operation.grouped(native).flatten(2).mT
    torch.testing.assert_close(products.transpose(0, 1).flatten(1), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("groups", [1, 2])
def test_weight_gradients_equal_autograds(groups):
    steps, level = (torch.randn(groups, 3, 4, 9) * 20).requires_grad_(), torch.randn(4 * groups, requires_grad=True)
    scale = torch.rand(groups, 3, 1, 1)
    weight = (steps + (steps.round() - steps).detach()) * scale
    expected = weight, (weight * level.view(groups, 1, 4, 1)).sum(dim=(2, 3)).flatten()
    assert_same_with_gradients(round_weights(steps, scale, level, 127), expected, (steps, level))


def test_the_fast_linear_kernel_equals_pytorchs():
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((7, 5, 6), (1, 4, 6, 1), (4,)))
    expected = torch.nn.functional.linear(x.transpose(0, 1), weight[0, ..., 0], bias)
    actual = Operation().run(x.transpose(0, 1), weight, bias, None)
    assert_same_with_gradients([actual], [expected], (x, weight, bias))


def assert_same_with_gradients(actual, expected, inputs):
    upstream = [torch.randn_like(item) for item in expected]
    ours, theirs = ([*side, *torch.autograd.grad(side, inputs, upstream)] for side in (actual, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)
