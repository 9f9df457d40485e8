"""The GPU of this process, through the CUDA driver alone: neither torch nor the CUDA runtime library is needed."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple

from qtf_engines.arrays import Array
from qtf_engines.errors import EngineError

_MAX_NAME_BYTES = 256
_initializing_process_id: int | None = None


class Gpu(NamedTuple):
    name: str
    capability: str
    """Compute capability, such as 8.7."""
    integrated: bool
    """True on Jetson and DRIVE."""
    multiprocessor_count: int
    memory_gib: int
    device_index: int = 0

    @property
    def model(self) -> str:
        """Identifies the GPUs that share an engine. Every Orin module has the name "Orin"."""
        return f"{self.name} ({self.multiprocessor_count} SMs, {self.memory_gib} GiB)"


def _load_driver() -> Any:
    return import_module("cuda.bindings.driver")


def _call_driver(function_name: str, *arguments: Any) -> Any:
    """Return the result of a driver function, or raise `EngineError` for its status."""
    status, *results = getattr(_load_driver(), function_name)(*arguments)
    if status:
        raise EngineError(f"The CUDA driver's {function_name} failed with {status.name}.")
    return results[0] if results else None


def get_gpu() -> Gpu | None:
    """Return the GPU of this process's `LOCAL_RANK`, or None without a driver or a visible device.

    Raises:
        EngineError: This process cannot find out, because it lacks cuda-bindings or inherited CUDA through a fork.
    """
    global _initializing_process_id
    if _initializing_process_id not in (None, os.getpid()):
        raise EngineError(
            "CUDA was initialized before this process was forked, and does not work across a fork. "
            "Start the process with the 'spawn' method."
        )
    try:
        _call_driver("cuInit", 0)
    except ImportError as error:
        raise EngineError("cuda-bindings is not installed. Run `pip install -r requirements.txt`.") from error
    except (RuntimeError, EngineError):  # cuda-bindings raises RuntimeError without libcuda
        return None
    _initializing_process_id = os.getpid()
    device_index = int(os.environ.get("LOCAL_RANK", 0)) % _call_driver("cuDeviceGetCount")
    device = _call_driver("cuDeviceGet", device_index)

    def get_attribute(name: str) -> int:
        attribute = getattr(_load_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call_driver("cuDeviceGetAttribute", attribute, device))

    return Gpu(
        name=_call_driver("cuDeviceGetName", _MAX_NAME_BYTES, device).partition(b"\0")[0].decode(),
        capability=f"{get_attribute('COMPUTE_CAPABILITY_MAJOR')}.{get_attribute('COMPUTE_CAPABILITY_MINOR')}",
        integrated=bool(get_attribute("INTEGRATED")),
        multiprocessor_count=get_attribute("MULTIPROCESSOR_COUNT"),
        memory_gib=round(_call_driver("cuDeviceTotalMem", device) / 2**30),
        device_index=device_index,
    )


class CudaStream:
    """A stream in a GPU's primary context, which owns the device memory allocated through it.

    Call its methods, and TensorRT, inside `activate_context`.
    """

    def __init__(self, device_index: int) -> None:
        _call_driver("cuInit", 0)
        self._context = _call_driver("cuDevicePrimaryCtxRetain", _call_driver("cuDeviceGet", device_index))
        self._addresses: list[int] = []
        with self.activate_context():
            self.handle = int(_call_driver("cuStreamCreate", 0))
        finalizer = weakref.finalize(self, _release_stream, _load_driver(), self._context, self.handle, self._addresses)
        finalizer.atexit = False

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        """Make the context current in the calling thread."""
        _call_driver("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _call_driver("cuCtxPopCurrent")

    def allocate_memory(self, byte_count: int) -> int:
        """Return the address of uninitialized device memory."""
        self._addresses.append(int(_call_driver("cuMemAlloc", max(byte_count, 1))))
        return self._addresses[-1]

    def copy_to_device(self, address: int, array: Array) -> None:
        """Enqueue a copy. The contiguous `array` must stay alive and unchanged until `synchronize`."""
        _call_driver("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self.handle)

    def copy_to_host(self, address: int, array: Array) -> None:
        """Enqueue a copy. The contiguous `array` is valid after `synchronize`."""
        _call_driver("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self.handle)

    def synchronize(self) -> None:
        _call_driver("cuStreamSynchronize", self.handle)


def _release_stream(driver: Any, context: Any, handle: int, addresses: list[int]) -> None:
    driver.cuCtxPushCurrent(context)
    for address in addresses:
        driver.cuMemFree(address)
    driver.cuStreamDestroy(handle)
    driver.cuCtxPopCurrent()
