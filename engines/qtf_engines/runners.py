"""Named arrays in, named arrays out: the interface that every stage of a model shares."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from qtf_engines.arrays import Array, Tensors
from qtf_engines.concurrency import ForkAwareLock, leak_reference, register_fork_handler
from qtf_engines.errors import EngineError, QtfError

STATE, NEXT_STATE = "state", "next_state"
Buffer = TypeVar("Buffer")


class Runner(Protocol):
    def __call__(self, inputs: Tensors, /) -> Tensors: ...


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


class Session(ABC, Generic[Buffer]):
    """A runner of fixed shapes, whose buffers are allocated once, on its device. Threads may share it."""

    def __init__(self, backend: str, inputs: Mapping[str, TensorType], outputs: Mapping[str, TensorType]) -> None:
        self.backend, self.input_types = backend, dict(inputs)
        self.seconds: dict[str, float] = {}
        """What each part of the last run took."""
        self._inputs = {name: self._allocate(item) for name, item in inputs.items()}
        self._outputs = {name: self._allocate(item) for name, item in outputs.items()}
        self._results = {name: np.zeros(*item) for name, item in outputs.items()}
        self.lock = ForkAwareLock()
        """Hold it from `run` until its results are consumed."""
        self._is_inherited = False
        register_fork_handler(self, Session._mark_inherited)

    def _mark_inherited(self) -> None:
        leak_reference(dict(vars(self)))
        self._is_inherited = True

    def _reopen_after_fork(self) -> None:
        """Replace the native objects that belong to the parent process, or raise `EngineError`."""
        raise EngineError(
            f"{self.backend} was loaded before this process was forked, and CUDA does not work across a fork. "
            "Start the process with the 'spawn' method, and load the model in it."
        )

    def __call__(self, inputs: Tensors, /) -> Tensors:
        if inputs.keys() != self.input_types.keys():
            raise QtfError(f"The model takes {', '.join(self.input_types)}, but was given {', '.join(inputs)}.")
        with self.lock:
            return {name: array.copy() for name, array in self.run(inputs).items()}

    def run(self, inputs: Tensors, leave: str | None = None) -> Tensors:
        """Inputs that are not given stay as they were, and the output `leave` stays on the device.

        The next run overwrites the arrays that this returns.
        """
        with self.lock:
            if self._is_inherited:
                self._reopen_after_fork()
                self._is_inherited = False
            with self._activate_device():
                return self._run_on_device(inputs, leave)

    def _activate_device(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _run_on_device(self, inputs: Tensors, leave: str | None) -> Tensors:
        marks = [time.perf_counter()]
        arrays = {name: self._fitted(name, np.asarray(array)) for name, array in inputs.items()}
        for name, array in arrays.items():
            self._write(self._inputs[name], array)
        self._synchronize()
        marks.append(time.perf_counter())
        self._execute()
        self._synchronize()
        marks.append(time.perf_counter())
        results = {name: array for name, array in self._results.items() if name != leave}
        for name, array in results.items():
            self._read(self._outputs[name], array)
        self._synchronize()
        marks.append(time.perf_counter())
        self.seconds = dict(zip(("copy in", "network", "copy out"), np.diff(marks).tolist(), strict=True))
        return results

    def carry_state(self) -> None:
        """The last run's next state becomes the state, with no copy."""
        self._inputs[STATE], self._outputs[NEXT_STATE] = self._outputs[NEXT_STATE], self._inputs[STATE]

    def _fitted(self, name: str, array: Array) -> Array:
        shape, dtype = self.input_types[name]
        if array.shape != shape or not np.can_cast(array.dtype, dtype, "same_kind"):
            raise QtfError(f"The input '{name}' must be {np.dtype(dtype)} {shape}, not {array.dtype} {array.shape}.")
        return np.asarray(array, dtype, order="C")

    @abstractmethod
    def _allocate(self, kind: TensorType) -> Buffer: ...

    @abstractmethod
    def _write(self, buffer: Buffer, array: Array) -> None: ...

    @abstractmethod
    def _read(self, buffer: Buffer, array: Array) -> None: ...

    @abstractmethod
    def _execute(self) -> None: ...

    @abstractmethod
    def _synchronize(self) -> None:
        """Wait until the copies and executions so far have finished."""
