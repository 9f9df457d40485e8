"""Running the user's own module, which is the reference for its captured graph, and comparing outputs."""

import copy
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

TOLERANCE = 1e-3
"""Relative to an output's spread. That is 60 dB: far above float32's rounding, and below any int8 noise."""
_OFFSET_TOLERANCE = 0.01
"""The share of the tolerance that applies to an output's magnitude, which rounding errors grow with."""
_MIN_EQUAL_SHARE = 0.999
"""A threshold or a rounding in the model turns float32's noise into a few large errors."""
_MIN_EQUAL_INTEGER_SHARE = 0.9
_MIN_VALUES_FOR_SPREAD = 8


def copy_module(model: nn.Module, *, share_parameters: bool = False) -> nn.Module:
    """Return a copy in evaluation mode. `deepcopy` alone refuses computed attributes, as `weight_norm` leaves."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    holders = [value for value in attributes if isinstance(value, Tensor) or type(value) in (list, tuple, dict)]
    memo = {id(leaf): leaf.detach().clone() for leaf in list_tensors(holders) if leaf.grad_fn}
    if share_parameters:
        memo |= {id(parameter): parameter for parameter in model.parameters()}
    return copy.deepcopy(model, memo).eval()


def copy_reference(model: nn.Module) -> nn.Module:
    """Return a copy in evaluation mode that keeps its float64 tensors, and has float32 in place of 16-bit ones."""
    reference = copy_module(model)
    for tensor in chain(reference.parameters(), reference.buffers()):
        tensor.data = widen_half_precision(tensor.data)
    return reference


def widen_half_precision(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def cast_to_float32(nest: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda item: item.float() if item.is_floating_point() else item, nest)


def move_tensors(nest: Any, device: torch.device | str) -> Any:
    """Return a copy of `nest` with its tensors on `device`."""
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), nest)


def get_device(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def list_tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, Tensor)]


@torch.no_grad()
def run_eager(model: nn.Module, call: tuple[tuple[Any, ...], dict[str, Any]]) -> list[Tensor]:
    """Return the output tensors for `call`, which is (args, kwargs). They share no memory with it or with `model`."""
    args, kwargs = move_tensors(call, get_device(model))
    return [tensor.clone() for tensor in list_tensors(model(*args, **kwargs))]


def is_close(expected: Tensor, actual: Tensor, tolerance: float = TOLERANCE) -> bool:
    """Return whether the two differ by no more than floating-point noise. Equal infinities and NaNs match."""
    if expected.shape != actual.shape:
        return False
    if not expected.numel():
        return True
    actual = actual.to(expected.device)
    if not expected.is_floating_point():
        return float((expected == actual).float().mean()) >= _MIN_EQUAL_INTEGER_SHARE
    expected = expected.double()
    equal = (expected == actual) | (expected.isnan() & actual.isnan())
    errors = (expected - actual).abs().masked_fill(equal, 0)
    # Large fill values, as in masked scores, are equal in both, and must not widen the tolerance for the rest.
    finite = expected.nan_to_num(0, 0, 0)
    differing = finite[~equal]
    spread = differing.std() if len(differing) >= _MIN_VALUES_FOR_SPREAD else finite.square().mean().sqrt()
    limits = tolerance * (spread + _OFFSET_TOLERANCE * finite.abs())
    return float((equal | (errors <= limits)).double().mean()) >= _MIN_EQUAL_SHARE


def are_close(expected: Iterable[Tensor], actual: Iterable[Tensor], tolerance: float = TOLERANCE) -> bool:
    expected = list(expected)
    actual = list(actual)
    return len(expected) == len(actual) and all(map(is_close, expected, actual, [tolerance] * len(expected)))


def perturb_inputs(nest: Any) -> Any:
    """Return other inputs of the same shapes, whose values stay within the range of those in `nest` or of [0, 1]."""
    generator = torch.Generator().manual_seed(0)

    def perturb(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor.flatten().roll(1).view_as(tensor)
        factors = (0.25 + 0.75 * torch.rand(tensor.shape, generator=generator)).to(tensor)
        return tensor * factors if tensor.any() else factors

    return pytree.tree_map_only(Tensor, perturb, nest)


def count_tensor_bytes(nest: Any) -> int:
    return sum(tensor.nbytes for tensor in list_tensors(nest))
