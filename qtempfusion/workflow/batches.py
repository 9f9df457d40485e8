"""A user's data as calls of their model, and the targets that go with them."""

import inspect
import logging
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, islice, pairwise, product
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, Dataset, IterableDataset

from qtempfusion.data.npz import read_npz
from qtempfusion.errors import QtfError
from qtempfusion.workflow.sources import load_function, names_function
from qtf_calibration.eager import (
    are_close,
    cast_to_float32,
    copy_module,
    copy_reference,
    count_tensor_bytes,
    run_eager,
    widen_half_precision,
)
from qtf_calibration.objective import Batch
from qtf_calibration.signature import Call

log = logging.getLogger(__name__)

CONSECUTIVE_BATCHES = 3
"""The first batches, which are always read: they fix the shapes, and reveal state that the model keeps."""
MAX_STREAMED_BATCHES = 20_000
MAX_STREAMED_BYTES = 2**33
"""Where sampling stops in data of unknown length, which may be endless."""
_MAX_TRIED_CONVERSIONS = 243
_LABEL_NAMES = ("label", "labels")
_TARGET_NAMES = (*_LABEL_NAMES, "target", "targets", "y")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def read_batches(
    data: Any, model: nn.Module, *, labelled: bool, limit: int | None = None, seed: int = 0
) -> Iterator[Batch]:
    """`labelled` says that a loss or metric expects targets, which settles what a batch's last item is.

    With `limit`, data with random access gives about that many batches from all over it, drawn by `seed`. Data of
    unknown length then gives up to `MAX_STREAMED_BATCHES` or `MAX_STREAMED_BYTES`, and `limit` batches in any case.
    """
    parser = _BatchParser(model, labelled=labelled)
    data = load_function(data)() if names_function(data) else data
    items = _items(data, range if limit is None else partial(_select_indices, limit=limit, seed=seed), seed)
    is_bounded = limit is not None and _get_length(data) is None and not isinstance(data, str | Path)
    byte_count = 0
    for batch_count, item in enumerate(items, 1):
        batch = parser.parse(item)
        yield batch
        byte_count += count_tensor_bytes(batch.call) if is_bounded else 0
        is_at_bound = batch_count >= MAX_STREAMED_BATCHES or byte_count >= MAX_STREAMED_BYTES
        if is_bounded and is_at_bound and batch_count > (limit or 0) + CONSECUTIVE_BATCHES:
            log.warning(
                "The data has no length and may be endless, so samples are drawn from its first %d batches. "
                "A list, a DataLoader or an .npz file is sampled throughout.",
                batch_count,
            )
            return


def _get_length(data: Any) -> int | None:
    with suppress(TypeError):  # a DataLoader has `__len__` even if its dataset has none
        return len(data)
    return None


def _select_indices(count: int, limit: int, seed: int) -> Sequence[int]:
    """Return the first indices, and a random one from each of `limit` equal intervals of the rest."""
    if count <= limit + CONSECUTIVE_BATCHES:
        return range(count)
    generator = random.Random(seed)
    bounds = (CONSECUTIVE_BATCHES + (count - CONSECUTIVE_BATCHES) * index // limit for index in range(limit + 1))
    return [*range(CONSECUTIVE_BATCHES), *(generator.randrange(start, stop) for start, stop in pairwise(bounds))]


class _BatchParser:
    """Tells inputs from targets, and converts dtypes. What is ambiguous is tried on the model, for the first batch."""

    def __init__(self, model: nn.Module, *, labelled: bool) -> None:
        self._model = model
        self._labelled = labelled
        self._parameters = inspect.signature(model.forward).parameters
        self._is_input: dict[str | int, bool] = {}
        """By key or position."""
        self._dtypes: dict[int, torch.dtype] | None = None

    @cached_property
    def _reference(self) -> nn.Module:
        return copy_reference(self._model)

    def parse(self, item: Any) -> Batch:
        item = pytree.tree_map(_as_tensor, dict(item) if isinstance(item, Mapping) else item)
        if isinstance(item, dict):
            batch = self._parse_mapping(item)
        else:
            batch = self._parse_sequence(tuple(item) if isinstance(item, tuple | list) else (item,))
        if self._dtypes is None:
            self._dtypes = self._find_dtypes(batch.call)
            leaves = pytree.tree_leaves(batch.call)
            if any(
                dtype.is_floating_point > leaves[index].is_floating_point() for index, dtype in self._dtypes.items()
            ):
                log.info("The model takes floats, so the data's integers are converted. They are not scaled.")
        return Batch(_converted(batch.call, self._dtypes), cast_to_float32(batch.target))

    def _parse_mapping(self, item: dict[str, Any]) -> Batch:
        """Keys that name parameters of `forward` are inputs. Those named like labels are the target, if unused."""
        required = _required(self._parameters)
        targets = {key: item.pop(key) for key in _TARGET_NAMES if key in item and key not in required}
        for key in [key for key in targets if key not in _LABEL_NAMES]:
            if self._labelled and len(targets) == 1:
                break
            if key not in self._is_input:
                self._is_input[key] = self._is_used_key(item, key, targets[key])
            if self._is_input[key]:
                item[key] = targets.pop(key)
        target = next(iter(targets.values())) if len(targets) == 1 else targets or None
        return Batch(_call_from_mapping(item, self._parameters), target)

    def _is_used_key(self, inputs: dict[str, Any], key: str, value: Any) -> bool:
        def build_call(given: Any) -> Call:
            return _call_from_mapping(inputs | {key: given}, self._parameters)

        try:
            build_call(value)
        except QtfError:
            return False
        return self._affects_outputs(_call_from_mapping(inputs, self._parameters), build_call, value)

    def _parse_sequence(self, items: tuple[Any, ...]) -> Batch:
        """`(x, ...)`, `(x, ..., target)` or `(inputs, target)`, where `inputs` is a tuple or a dict."""
        required = len(_required(self._parameters))
        if len(items) == 2 and isinstance(items[0], dict) and set(items[0]) <= set(self._parameters):
            return Batch(Call((), items[0]), items[1])
        if len(items) == 2 and isinstance(items[0], tuple | list) and len(items[0]) == required > 1:
            return Batch(Call(tuple(items[0]), {}), items[1])
        if len(items) not in self._is_input:
            self._is_input[len(items)] = len(items) <= max(required, 1) or self._is_optional_input(items)
        return Batch(Call(items, {})) if self._is_input[len(items)] else Batch(Call(items[:-1], {}), items[-1])

    def _is_optional_input(self, items: tuple[Any, ...]) -> bool:
        """Return whether the last of `items`, which `forward` does not require, is an input and not the target."""
        *inputs, last = items
        parameters = list(self._parameters.values())
        variadic = any(parameter.kind is inspect.Parameter.VAR_POSITIONAL for parameter in parameters)
        if self._labelled or (len(items) > len(parameters) and not variadic):
            return False
        if isinstance(last, Tensor) and (last.ndim > 1 or last.is_floating_point()):
            return True
        parameter = parameters[min(len(inputs), len(parameters) - 1)]
        is_flag = isinstance(parameter.default, bool | str) and isinstance(last, Tensor | list | tuple)
        if parameter.name in _LABEL_NAMES or is_flag:
            return False
        return self._affects_outputs(Call(tuple(inputs), {}), lambda given: Call((*inputs, given), {}), last)

    def _affects_outputs(self, plain_call: Call, build_call: Callable[[Any], Call], value: Any) -> bool:
        """Return whether the model runs with `value`, and gives other values than for `plain_call`.

        A label that makes it return a loss changes the outputs' shapes, and does not count.
        """
        given_outputs = self._try_call(build_call(value))
        if given_outputs is None:
            return False
        plain_outputs = self._try_call(plain_call)
        if plain_outputs is None:
            return True
        if [item.shape for item in plain_outputs] != [item.shape for item in given_outputs]:
            return not any(item.ndim == 0 for item in given_outputs)
        # The first batch's value can equal the default, as full lengths or a mask that hides nothing do.
        variants = (pytree.tree_map_only(Tensor, fill, value) for fill in (torch.zeros_like, torch.ones_like))
        outputs = chain([given_outputs], (self._try_call(build_call(variant)) for variant in variants))
        return any(item is not None and not are_close(plain_outputs, item) for item in outputs)

    def _try_call(self, call: Call) -> list[Tensor] | None:
        return next((outputs for _, outputs in self._run_conversions(call)), None)

    def _find_dtypes(self, call: Call) -> dict[int, torch.dtype]:
        """Return the fewest conversions that the model runs on, by leaf index. If none does, the capture says why."""
        conversions = self._list_conversions(call)
        if len(conversions) == 1:
            return conversions[0]
        return next((dtypes for dtypes, _ in self._run_conversions(call)), {})

    def _list_conversions(self, call: Call) -> list[dict[int, torch.dtype]]:
        """Integers may be indices, or values that were stored compactly. float64 may be needed, or NumPy's default."""
        has_float64 = any(parameter.dtype == torch.float64 for parameter in self._model.parameters())
        floats = [torch.float32, torch.float64] if has_float64 else [torch.float32]
        tensors = {index: leaf for index, leaf in enumerate(pytree.tree_leaves(call)) if isinstance(leaf, Tensor)}
        choices = [
            dict.fromkeys(
                [tensor.dtype, *floats] if tensor.is_floating_point() else [tensor.dtype, *floats, torch.int32]
            )
            for tensor in tensors.values()
        ]
        all_floats = [floats[-1] if tensor.is_floating_point() else tensor.dtype for tensor in tensors.values()]
        assignments = dict.fromkeys([*islice(product(*choices), _MAX_TRIED_CONVERSIONS), tuple(all_floats)])
        conversions = [
            {index: dtype for index, dtype in zip(tensors, dtypes, strict=True) if dtype != tensors[index].dtype}
            for dtypes in assignments
        ]
        return sorted(conversions, key=len)

    def _run_conversions(self, call: Call) -> Iterator[tuple[dict[int, torch.dtype], list[Tensor]]]:
        """Yield each conversion that the model runs on, with its outputs."""
        for dtypes in self._list_conversions(call):
            outputs = None
            with suppress(Exception):
                outputs = run_eager(copy_module(self._reference, share_parameters=True), _converted(call, dtypes))
            if outputs is not None:
                yield dtypes, outputs


def _converted(call: Call, types: Mapping[int, torch.dtype]) -> Call:
    if not types:
        return call
    leaves, structure = pytree.tree_flatten(call)
    changed = (leaf.to(types[index]) if index in types else leaf for index, leaf in enumerate(leaves))
    return cast(Call, pytree.tree_unflatten(changed, structure))


def _items(data: Any, select_indices: Callable[[int], Sequence[int]], seed: int) -> Iterable[Any]:
    """`select_indices` takes the length of data with random access, and returns the batches to read."""
    if isinstance(data, str | Path):
        if Path(data).suffix.lower() != ".npz":
            raise QtfError(f"For a model of your own, the data is an .npz file or path/file.py:function, not {data}.")
        return read_npz(Path(data), select_indices)
    if isinstance(data, Tensor | np.ndarray):
        return (data[index : index + 1] for index in select_indices(len(data)))
    if isinstance(data, Mapping | Dataset) and not isinstance(data, IterableDataset):
        raise QtfError(f"The data is a {type(data).__name__}. Give an iterable of batches: a list or a DataLoader.")
    if not isinstance(data, Iterable):
        raise QtfError(f"The data must be an iterable of batches, not a {type(data).__name__}.")
    if isinstance(data, Sequence):
        return (data[index] for index in select_indices(len(data)))
    if type(data) is DataLoader and not isinstance(data.dataset, IterableDataset) and _get_length(data):
        return _select_from_loader(data, select_indices(len(data)), seed)
    return islice(data, _get_length(data) or None)  # a loader may have a length and yet cycle


def _select_from_loader(loader: DataLoader[Any], indices: Sequence[int], seed: int) -> DataLoader[Any]:
    """Return a loader that reads only the batches at `indices`. `seed` fixes its shuffling, on every rank."""
    selected = set(indices)
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        keys = [key for index, key in enumerate(islice(sampler, len(loader))) if index in selected]
    options: dict[str, Any] = {"batch_sampler": keys}
    if loader.batch_sampler is None:
        options = {"sampler": keys, "batch_size": None}
    for name in ("num_workers", "collate_fn", "timeout", "worker_init_fn", "multiprocessing_context"):
        options[name] = getattr(loader, name)
    return DataLoader(loader.dataset, **options)


def _as_tensor(leaf: Any) -> Any:
    tensor = torch.from_numpy(leaf.copy()) if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf" else leaf
    return widen_half_precision(tensor) if isinstance(tensor, Tensor) else tensor


def _required(parameters: Mapping[str, inspect.Parameter]) -> list[str]:
    """The first parameter counts even with a default, as in `forward(self, pixel_values=None)`."""
    named = [item for item in parameters.values() if item.kind not in _VARIADIC]
    return [item.name for index, item in enumerate(named) if item.default is item.empty or not index]


def _call_from_mapping(item: dict[str, Any], parameters: Mapping[str, inspect.Parameter]) -> Call:
    required = _required(parameters)
    takes_any = any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in parameters.values())
    strangers = [key for key in item if key not in parameters]
    if not strangers or (takes_any and set(required) <= set(item)):
        return Call((), item)
    if list(item) == [f"arr_{index}" for index in range(len(item))]:  # np.savez without names
        return Call(tuple(item.values()), {})
    if len(required) <= 1 and len(strangers) == len(item):
        return Call((item if len(item) > 1 else item[strangers[0]],), {})
    raise QtfError(
        f"The data has {', '.join(map(str, strangers))}, but the model's forward takes {', '.join(parameters)}. "
        f"Name inputs after its parameters, and the target one of {', '.join(_TARGET_NAMES)}."
    )
