"""Checking that a captured graph computes what the user's eager module does, call after call."""

import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain, pairwise

import numpy as np
import torch
from torch import Tensor, nn

from qtf_calibration.eager import (
    TOLERANCE,
    are_close,
    cast_to_float32,
    copy_module,
    copy_reference,
    is_close,
    perturb_inputs,
    run_eager,
)
from qtf_calibration.errors import CalibrationError
from qtf_calibration.model import QuantizedModel
from qtf_calibration.signature import Call, Tensors
from qtf_calibration.state import COUNTER_VALUES, list_changed_paths, perturb_state, snapshot_state

_MAX_NAMED = 4
_RECORDED_VALUES = 4096
_RECORD_TOLERANCE = 5 * TOLERANCE
"""A record is compared on other devices, and under other releases of PyTorch."""


def check_equivalence(model: QuantizedModel, module: nn.Module, calls: Sequence[Call]) -> None:
    """Raise `CalibrationError` with the cause unless `model` in float equals `module` on `calls`, made in order.

    `calls` begins with consecutive batches of the data. `module` is left untouched.
    """
    reference = copy_reference(module).to(model.device)
    calls = _order_calls(model, reference, calls)
    snapshots = [snapshot_state(reference)]
    for call in calls:
        try:
            expected = run_eager(reference, call)
        except Exception as error:
            changed = list_changed_paths(snapshots[0], snapshots[-1])
            remedy = f"Earlier calls changed {_join_names(changed)}." if changed else "Check the data."
            raise CalibrationError(f"The float model fails on a calibration batch: {error}. {remedy}") from error
        snapshots.append(snapshot_state(reference))
        if output_name := _find_differing_output(model, expected, _run_graph(model, call)):
            changed = list_changed_paths(snapshots[0], snapshots[1]) + list_changed_paths(snapshots[1], snapshots[-1])
            raise CalibrationError(_explain_difference(model, module, call, output_name, changed))
    # A counter or a slow average need not show within a few calls. What only the first call set is a constant.
    changing = list(chain.from_iterable(list_changed_paths(*pair) for pair in pairwise(snapshots[1:])))
    if changing and _depends_on_state(reference, changing, calls[-1], expected):
        causes = [path for path in dict.fromkeys(changing) if _depends_on_state(reference, [path], calls[-1], expected)]
        raise CalibrationError(_describe_state(causes or changing))


def _order_calls(model: QuantizedModel, reference: nn.Module, calls: Sequence[Call]) -> list[Call]:
    """Return two or more calls in the captured shapes. The first differs from the one that capture may have cached."""
    signature = model.signature

    def has_captured_shapes(call: Call) -> bool:
        return {name: tuple(tensor.shape) for name, tensor in signature.flatten(call).items()} == signature.shapes

    first, *others = [call for call in calls if has_captured_shapes(call)] or calls[:1]
    if len(others) > 1:
        return others
    if others:
        return [*others, first]
    with suppress(Exception):  # made-up values can be invalid for the model
        run_eager(copy_module(reference, share_parameters=True), perturb_inputs(first))
        return [perturb_inputs(first), first]
    return [first, first]


@torch.no_grad()
def _run_graph(model: QuantizedModel, call: Call) -> Tensors:
    with model.in_float():
        return model.run({name: tensor.clone() for name, tensor in model.signature.flatten(call).items()})


def _find_differing_output(model: QuantizedModel, expected: Sequence[Tensor], actual: Tensors) -> str | None:
    if len(expected) != len(actual):
        return next(iter(actual))
    for (name, value), reference in zip(actual.items(), expected, strict=True):
        if not (is_close(reference, value) or (name in model.row_counts and _is_reordered(reference, value))):
            return name
    return None


def _is_reordered(expected: Tensor, actual: Tensor) -> bool:
    """Rounding noise swaps near ties in a selection, and exchanges its last rows. Most values then still occur."""
    if expected.shape != actual.shape:
        return False
    candidates = actual.flatten().double().nan_to_num().sort().values
    values = expected.flatten().double().nan_to_num().to(candidates.device)
    upper = torch.searchsorted(candidates, values).clamp(max=len(candidates) - 1)
    distances = torch.minimum((candidates[upper] - values).abs(), (candidates[(upper - 1).clamp(min=0)] - values).abs())
    return float((distances <= 0.1 * TOLERANCE * (values.abs() + values.abs().median())).double().mean()) >= 0.9


def _depends_on_state(reference: nn.Module, paths: Sequence[str], call: Call, expected: Sequence[Tensor]) -> bool:
    for counter_value in COUNTER_VALUES:
        perturbed = copy_module(reference, share_parameters=True)
        perturb_state(perturbed, paths, counter_value)
        try:
            if not are_close(expected, run_eager(perturbed, call)):
                return True
        except Exception:  # then the model reads the state
            return True
    return False


def _explain_difference(
    model: QuantizedModel, module: nn.Module, call: Call, output_name: str, changed_paths: Sequence[str]
) -> str:
    def run_fresh_copy(*, in_float32: bool = False) -> list[Tensor]:
        fresh = copy_reference(module).to(model.device)
        return run_eager(fresh.float(), cast_to_float32(call)) if in_float32 else run_eager(fresh, call)

    random_state = _get_random_state(model.device)
    expected = run_fresh_copy()
    draws_random_numbers = _get_random_state(model.device) != random_state
    if not are_close(expected, run_fresh_copy(), TOLERANCE / 100):
        if draws_random_numbers:
            return (
                f"The model draws random numbers in evaluation mode, so its output '{output_name}' differs from call "
                "to call, which an engine cannot reproduce. Pass `training=self.training` to a functional dropout, "
                "or make the random values an input."
            )
        if not changed_paths:
            return (
                f"The model's output '{output_name}' differs between two calls on the same inputs. It depends on "
                "something outside the module, such as a global variable, a class attribute, a random generator or "
                "the clock. Make that value an input."
            )
    elif (float64_names := _list_float64_names(model, module, call)) and not are_close(
        expected, run_fresh_copy(in_float32=True)
    ):
        return (
            f"The model's output '{output_name}' needs the float64 precision of {_join_names(float64_names)}, and an "
            "engine computes in float32. Subtract the origin of timestamps and global coordinates before the model, "
            "and pass the differences as float32."
        )
    if changed_paths:
        return _describe_state(changed_paths)
    return (
        f"The captured graph's output '{output_name}' differs from the model's own. `forward` depends on something "
        "that torch.export does not record, such as a Python branch on whether it is being traced, or a write "
        "through `.data` or NumPy. Rewrite that, or quantize a part of the model with --submodule."
    )


def _get_random_state(device: torch.device) -> tuple[object, ...]:
    torch_states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    _, numpy_key, numpy_position, *_ = np.random.get_state()
    return [state.tolist() for state in torch_states], list(numpy_key), numpy_position, random.getstate()


def _list_float64_names(model: QuantizedModel, module: nn.Module, call: Call) -> list[str]:
    tensors = chain(model.signature.flatten(call).items(), module.named_buffers(), module.named_parameters())
    return [name for name, tensor in tensors if tensor.dtype == torch.float64]


def _describe_state(paths: Sequence[str]) -> str:
    return (
        f"The model keeps state between calls in {_join_names(paths)}, and its outputs depend on that state. An "
        "engine would hold it as a constant. Make the state an input and an output of `forward`."
    )


def _join_names(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    listed = ", ".join(f"'{name}'" for name in distinct[:_MAX_NAMED])
    return listed if len(distinct) <= _MAX_NAMED else f"{listed} and {len(distinct) - _MAX_NAMED} more"


def record_outputs(model: QuantizedModel, call: Call) -> Tensors:
    """Return a fingerprint of the model's behavior: a few thousand values of each float output for `call`.

    It is the same after a comment edit or a PyTorch upgrade, up to the noise that `matches_record` tolerates.
    """
    record = {}
    for name, output in _run_graph(model, call).items():
        if output.is_floating_point():
            values = output.flatten().sort().values if name in model.row_counts else output.flatten()
            indices = np.linspace(0, len(values) - 1, min(len(values), _RECORDED_VALUES)).round().astype(np.int64)
            record[name] = values.cpu()[torch.from_numpy(indices)]
    return record


def matches_record(model: QuantizedModel, call: Call, record: Mapping[str, Tensor]) -> bool:
    """Return whether the model in float still gives the outputs that `record_outputs` returned for `call`."""
    current = record_outputs(model, call)
    return current.keys() == record.keys() and all(
        is_close(record[name], values, _RECORD_TOLERANCE)
        or (name in model.row_counts and _is_reordered(record[name], values))
        for name, values in current.items()
    )
