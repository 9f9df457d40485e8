"""Quantizing one part of a model that cannot be captured whole."""

import copy
from collections.abc import Iterable, Iterator

from torch import nn

from qtempfusion.errors import QtfError, unknown
from qtf_calibration.eager import copy_reference, move_tensors, run_eager
from qtf_calibration.errors import CalibrationError
from qtf_calibration.model import QuantizedModel
from qtf_calibration.objective import Batch
from qtf_calibration.signature import Call

_MOST_SUGGESTED = 8


def submodule(model: nn.Module, name: str) -> nn.Module:
    modules: dict[str, nn.Module] = dict(model.named_modules())
    if name not in modules:
        raise unknown("submodule", name, (key for key in modules if key and key.count(".") <= name.count(".")))
    return modules[name]


def calls_of(model: nn.Module, name: str, batches: Iterable[Batch]) -> Iterator[Batch]:
    """What the submodule is given while the whole model runs on `batches`."""
    model = copy_reference(model)
    calls: list[Call] = []
    submodule(model, name).register_forward_pre_hook(
        lambda _, args, kwargs: calls.append(move_tensors(copy.deepcopy(Call(args, kwargs)), "cpu")), with_kwargs=True
    )
    reached = False
    for batch in batches:
        run_eager(model, batch.call)
        reached |= bool(calls)
        yield from map(Batch, calls)
        calls.clear()
    if not reached:
        raise QtfError(f"The submodule '{name}' never runs on this data.")


def capturable(model: nn.Module, example: Batch, prefix: str = "") -> list[str]:
    """The names of the largest parts that can be quantized alone."""
    found: list[str] = []
    for child, module in (submodule(model, prefix[:-1]) if prefix else model).named_children():
        if len(found) < _MOST_SUGGESTED and any(item.ndim > 1 for item in module.parameters()):
            try:
                QuantizedModel(module, next(calls_of(model, prefix + child, [example])).call)
                found.append(prefix + child)
            except (CalibrationError, QtfError):
                found += capturable(model, example, f"{prefix}{child}.")
    return found
