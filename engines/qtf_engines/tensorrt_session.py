"""Running a TensorRT engine on one CUDA stream."""

from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from qtf_engines.arrays import Array
from qtf_engines.builder import Builder
from qtf_engines.errors import EngineError
from qtf_engines.gpu import CudaStream
from qtf_engines.runners import Session, TensorType

_DTYPES = {"FLOAT": "float32", "HALF": "float16"}
"""The other types are named as in NumPy. `tensorrt.nptype` is of no use: in 8.5 it needs a NumPy before 1.24."""


@cache
def _get_logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, which must therefore outlive every session."""
    logger = trt.Logger(trt.Logger.WARNING)
    # InstanceNormalization and RoiAlign are stock plugins in some versions.
    trt.init_libnvinfer_plugins(logger, "")
    return logger


class TensorRtSession(Session[int]):
    def __init__(self, serialized_engine: bytes, builder: Builder) -> None:
        assert builder.gpu
        trt = import_module(builder.module)
        self._stream = CudaStream(builder.gpu.device_index)
        with self._stream.activate_context():
            self._runtime = trt.Runtime(_get_logger(trt))
            self._engine = engine = self._runtime.deserialize_cuda_engine(serialized_engine)
            self._context: Any = None if engine is None else engine.create_execution_context()
            if self._context is None:
                raise EngineError(
                    f"{builder.name} cannot load the engine on {builder.gpu.name}; its log above gives the cause. "
                    "Remove the .engine file to build it again."
                )
            inputs: dict[str, TensorType] = {}
            outputs: dict[str, TensorType] = {}
            for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
                dtype = engine.get_tensor_dtype(name).name
                types = inputs if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT else outputs
                types[name] = TensorType(tuple(engine.get_tensor_shape(name)), _DTYPES.get(dtype, dtype.lower()))
            super().__init__(f"{builder.name} {builder.version}", inputs, outputs)

    def _activate_device(self) -> AbstractContextManager[None]:
        return self._stream.activate_context()

    def _allocate(self, kind: TensorType) -> int:
        return self._stream.allocate_memory(int(np.prod(kind.shape)) * np.dtype(kind.dtype).itemsize)

    def _write(self, buffer: int, array: Array) -> None:
        self._stream.copy_to_device(buffer, array)

    def _read(self, buffer: int, array: Array) -> None:
        self._stream.copy_to_host(buffer, array)

    def _execute(self) -> None:
        for name, address in (self._inputs | self._outputs).items():
            self._context.set_tensor_address(name, address)
        if not self._context.execute_async_v3(self._stream.handle):
            raise EngineError("TensorRT could not run the engine; its log above gives the cause.")

    def _synchronize(self) -> None:
        self._stream.synchronize()
