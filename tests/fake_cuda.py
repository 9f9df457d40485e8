"""A simulated CUDA driver.

Copies and executions are deferred until their stream is synchronized, device memory starts as garbage, and calls need a
current context on the right device.
"""

import ctypes
import os
import threading
from types import SimpleNamespace

import numpy as np
from cuda.bindings.driver import CUdevice_attribute, CUresult

_GARBAGE_BYTE = 0x7B
"""Repeated, it is 1.3e36 in float32, and far out of range as an index."""
_SUCCESS = CUresult.CUDA_SUCCESS


class Driver:
    """The functions of `cuda.bindings.driver`. Each returns a status, and then its results."""

    CUdevice_attribute = CUdevice_attribute

    def __init__(self, gpus):
        self.gpus = gpus
        self.allocations = {}
        """By address: `device_index`, `data` and `is_freed`."""
        self.copy_sizes = []
        self.streams = {}
        self._process_id = None
        self._thread_state = threading.local()

    @property
    def _context_stack(self):
        return vars(self._thread_state).setdefault("contexts", [])

    @property
    def current_device_index(self):
        return self._context_stack[-1].device_index if self._context_stack else None

    def get_memory(self, address, byte_count):
        """Return device memory, or None unless it is allocated on the current device."""
        allocation = self.allocations.get(address)
        if not allocation or allocation.is_freed or allocation.device_index != self.current_device_index:
            return None
        return allocation.data[:byte_count] if byte_count <= len(allocation.data) else None

    def enqueue_operation(self, stream_handle, operation):
        stream = self.streams.get(stream_handle)
        if not stream or stream.device_index != self.current_device_index:
            return (CUresult.CUDA_ERROR_INVALID_HANDLE,)
        stream.operations.append(operation)
        return (_SUCCESS,)

    def __getattr__(self, name):
        if not name.startswith("cu"):
            raise AttributeError(name)
        implementation = getattr(self, f"_{name}")

        def call_function(*arguments):
            is_first_initialization = name == "cuInit" and self._process_id is None
            if not is_first_initialization and self._process_id != os.getpid():
                return (CUresult.CUDA_ERROR_NOT_INITIALIZED,)
            if name.startswith(("cuMem", "cuStream", "cuCtxPop")) and not self._context_stack:
                return (CUresult.CUDA_ERROR_INVALID_CONTEXT,)
            return implementation(*arguments)

        return call_function

    def _cuInit(self, flags):
        if not self.gpus:
            return (CUresult.CUDA_ERROR_NO_DEVICE,)
        self._process_id = os.getpid()
        return (_SUCCESS,)

    def _cuDeviceGetCount(self):
        return _SUCCESS, len(self.gpus)

    def _cuDeviceGet(self, ordinal):
        return (_SUCCESS, ordinal) if 0 <= ordinal < len(self.gpus) else (CUresult.CUDA_ERROR_INVALID_DEVICE, None)

    def _cuDeviceGetName(self, length, device):
        return _SUCCESS, (self.gpus[device].name.encode() + b"\0").ljust(length, b"\xff")

    def _cuDeviceTotalMem(self, device):
        return _SUCCESS, self.gpus[device].memory_gib * 2**30

    def _cuDeviceGetAttribute(self, attribute, device):
        gpu = self.gpus[device]
        major, minor = map(int, gpu.capability.split("."))
        values = {
            "COMPUTE_CAPABILITY_MAJOR": major,
            "COMPUTE_CAPABILITY_MINOR": minor,
            "INTEGRATED": int(gpu.integrated),
            "MULTIPROCESSOR_COUNT": gpu.multiprocessor_count,
        }
        return _SUCCESS, values[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def _cuDevicePrimaryCtxRetain(self, device):
        return _SUCCESS, SimpleNamespace(device_index=device)

    def _cuCtxPushCurrent(self, context):
        self._context_stack.append(context)
        return (_SUCCESS,)

    def _cuCtxPopCurrent(self):
        return _SUCCESS, self._context_stack.pop()

    def _cuStreamCreate(self, flags):
        handle = len(self.streams) + 1
        self.streams[handle] = SimpleNamespace(device_index=self.current_device_index, operations=[])
        return _SUCCESS, handle

    def _cuStreamDestroy(self, handle):
        self.streams[handle] = None
        return (_SUCCESS,)

    def _cuStreamSynchronize(self, handle):
        operations = self.streams[handle].operations
        while operations:
            operations.pop(0)()
        return (_SUCCESS,)

    def _cuMemAlloc(self, byte_count):
        if not byte_count:
            return CUresult.CUDA_ERROR_INVALID_VALUE, None
        address = (len(self.allocations) + 1) << 40
        data = np.full(byte_count, _GARBAGE_BYTE, np.uint8)
        self.allocations[address] = SimpleNamespace(device_index=self.current_device_index, data=data, is_freed=False)
        return _SUCCESS, address

    def _cuMemFree(self, address):
        self.allocations[address].is_freed = True
        return (_SUCCESS,)

    def _cuMemcpyHtoDAsync(self, device_address, host_address, byte_count, stream_handle):
        return self._enqueue_copy(device_address, host_address, byte_count, stream_handle, to_device=True)

    def _cuMemcpyDtoHAsync(self, host_address, device_address, byte_count, stream_handle):
        return self._enqueue_copy(device_address, host_address, byte_count, stream_handle, to_device=False)

    def _enqueue_copy(self, device_address, host_address, byte_count, stream_handle, *, to_device):
        memory = self.get_memory(device_address, byte_count)
        if memory is None:
            return (CUresult.CUDA_ERROR_INVALID_VALUE,)
        self.copy_sizes.append(byte_count)
        addresses = (memory.ctypes.data, host_address) if to_device else (host_address, memory.ctypes.data)
        return self.enqueue_operation(stream_handle, lambda: ctypes.memmove(*addresses, byte_count))
