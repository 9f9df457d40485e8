"""Between a model's own nested inputs and outputs, and the flat, named tensors of a graph."""

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from qtf_calibration.eager import are_close, copy_module, perturb_inputs, run_eager
from qtf_calibration.errors import CalibrationError

Tensors = dict[str, Tensor]
_EXTREME_GAIN = 8.0


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Structure:
    """A nest of tensors and constants, with the tensors taken out."""

    spec: Any
    constants: dict[int, Any]
    names: tuple[str, ...]

    @staticmethod
    def of(nest: Any, stem: str) -> "Structure":
        leaves, spec = pytree.tree_flatten_with_path(nest)
        constants = {index: leaf for index, (_, leaf) in enumerate(leaves) if not isinstance(leaf, Tensor)}
        paths = [pytree.keystr(path) for path, leaf in leaves if isinstance(leaf, Tensor)]
        return Structure(spec, constants, _distinct(_name(path, stem) for path in paths))

    def flatten(self, nest: Any) -> Tensors:
        leaves, spec = pytree.tree_flatten(nest)
        constants = {index: leaf for index, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}
        if spec != self.spec or constants != self.constants:
            raise CalibrationError(
                f"Every batch must be laid out like the first, with the tensors {', '.join(self.names)} and the "
                "same values for whatever is not a tensor: the graph is fixed."
            )
        return dict(zip(self.names, (leaf for leaf in leaves if isinstance(leaf, Tensor)), strict=True))

    def rebuild(self, tensors: Iterable[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [self.constants[i] if i in self.constants else next(remaining) for i in range(self.spec.num_leaves)]
        return pytree.tree_unflatten(leaves, self.spec)


def _name(path: str, stem: str) -> str:
    name = re.sub(r"\W+", "_", path).strip("_")
    return f"{stem}_{name}".rstrip("_") if not name or name[0].isdigit() else name


def _distinct(names: Iterable[str], taken: Sequence[str] = ()) -> tuple[str, ...]:
    result: list[str] = []
    for name in names:
        while name in result or name in taken:
            name += "_"
        result.append(name)
    return tuple(result)


class NamedInputs(nn.Module):
    """A model that takes tensors by keyword alone, and in any order.

    The inputs named in `ragged` may change size from call to call. `forward` must then never read their sizes,
    which capture would turn into constants.
    """

    ragged: frozenset[str] = frozenset()


class Signature:
    """Inputs are named after the parameters of `forward`, and outputs after their keys or positions."""

    def __init__(self, model: nn.Module, example: Call) -> None:
        self._parameters = inspect.signature(model.forward)
        self._keys = tuple(example.kwargs) if isinstance(model, NamedInputs) else ()
        self.ragged = model.ragged if isinstance(model, NamedInputs) else frozenset()
        self.inputs = Structure.of(self._arguments(example), "input")
        flat = self.flatten(example)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in flat.items()}
        self.dtypes = {name: tensor.dtype for name, tensor in flat.items()}
        unused_model = None if self._keys else copy_module(model, share_parameters=True)
        try:
            with torch.no_grad():
                call = self.call(tensor.clone() for tensor in flat.values())
                result = model(*call.args, **call.kwargs)
        except Exception as error:
            given = ", ".join(f"{name} {list(self.shapes[name])} {self.dtypes[name]}" for name in flat)
            raise CalibrationError(f"The float model fails on the first batch ({given}): {error}") from error
        outputs = Structure.of(result, "output")
        self.outputs = Structure(outputs.spec, outputs.constants, _distinct(outputs.names, self.inputs.names))
        if not any(tensor.is_floating_point() for tensor in outputs.flatten(result).values()):
            raise CalibrationError(
                "The model returns no floating-point tensor in a tuple, list or dict, so there is no output to "
                "keep close to float. Return the scores, and take the argmax afterwards."
            )
        leading = {shape[:1] for shape in self.shapes.values()}
        has_common_axis = len(leading) == 1 and leading.isdisjoint({(), (0,)}) and not self.ragged
        self.has_batch_axis: bool = has_common_axis and (
            unused_model is None or self._has_independent_rows(unused_model, flat, outputs.flatten(result))
        )
        """Whether axis 0 of every input and output holds samples that do not affect each other."""
        self.batch_size: int = leading.pop()[0] if self.has_batch_axis else 1
        """The number of samples in the captured shapes."""

    def _has_independent_rows(self, model: nn.Module, inputs: Tensors, outputs: Tensors) -> bool:
        """Return whether the last and the first row of `inputs` give their `outputs` again, between other rows."""
        row_count = len(next(iter(inputs.values())))
        if any(output.shape[:1] != (row_count,) for output in outputs.values()):
            return False
        rows = sorted({0, row_count - 1}, reverse=True)
        first = {name: tensor[:1] for name, tensor in inputs.items()}
        perturbed = perturb_inputs(first)
        # Rows far outside the data on both sides would win a maximum or a minimum over axis 0.
        extremes = [
            {name: gain * row if row.is_floating_point() else row for name, row in perturbed.items()}
            for gain in (_EXTREME_GAIN, -_EXTREME_GAIN)
        ]
        for before, after in (extremes, (perturbed, perturbed), (first, first)):
            mixed = [torch.cat([before[name], tensor[rows], after[name]]) for name, tensor in inputs.items()]
            with suppress(Exception):  # the made-up rows are invalid, or the model takes no other size
                actual = run_eager(model, self.call(mixed))
                return are_close((output[rows] for output in outputs.values()), (item[1:-1] for item in actual))
        return False

    def _arguments(self, call: Call) -> dict[str, Any]:
        if self._keys:
            return {key: call.kwargs[key] for key in self._keys if key in call.kwargs} | call.kwargs
        try:
            return dict(self._parameters.bind(*call.args, **call.kwargs).arguments)
        except TypeError as error:
            raise CalibrationError(f"The data does not fit forward{self._parameters}: {error}.") from error

    def flatten(self, call: Call) -> Tensors:
        return self.inputs.flatten(self._arguments(call))

    def call(self, tensors: Iterable[Tensor]) -> Call:
        if self._keys:
            return Call((), self.inputs.rebuild(tensors))
        bound = inspect.BoundArguments(self._parameters, self.inputs.rebuild(tensors))
        return Call(bound.args, bound.kwargs)

    def require_shapes(self, inputs: Mapping[str, Tensor]) -> None:
        """Raise `CalibrationError` unless `inputs` have the captured shapes, or differ only in the batch size."""
        if self._has_captured_shapes(inputs):
            return
        shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        leading = {shape[:1] for shape in shapes.values()}
        differs_only_in_axis_0 = all(shapes[name][1:] == shape[1:] for name, shape in self.shapes.items())
        if differs_only_in_axis_0 and self.has_batch_axis and len(leading) == 1 and leading.isdisjoint({(), (0,)}):
            return
        cause = ""
        if differs_only_in_axis_0 and not self.has_batch_axis:
            cause = (
                "Axis 0 cannot be split or padded: the model's rows affect each other (as points, time steps or "
                "cameras do), or not every input and output has that axis. "
            )
        raise CalibrationError(
            f"The graph was captured for the shapes {self.shapes}, but a batch has {shapes}. {cause}"
            "An engine has fixed shapes: pad or resize the data."
        )

    def _has_captured_shapes(self, inputs: Mapping[str, Tensor]) -> bool:
        return all(inputs[name].shape == shape or name in self.ragged for name, shape in self.shapes.items())

    def pieces(self, inputs: Mapping[str, Tensor]) -> list[tuple[Tensors, int | None]]:
        """`inputs` in the captured shapes. Another batch size is cut up, and the last piece filled by repetition.

        With each piece comes the number of its real rows, or None if `inputs` fit as they were.
        """
        inputs = {name: inputs[name].to(dtype) for name, dtype in self.dtypes.items()}
        if self._has_captured_shapes(inputs):
            return [(dict(inputs), None)]
        self.require_shapes(inputs)
        row_count = len(next(iter(inputs.values())))
        pieces: list[tuple[Tensors, int | None]] = []
        for start in range(0, row_count, self.batch_size):
            real = min(self.batch_size, row_count - start)
            rows = start + torch.arange(self.batch_size) % real
            pieces.append(({name: tensor[rows] for name, tensor in inputs.items()}, real))
        return pieces
