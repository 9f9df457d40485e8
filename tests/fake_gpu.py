"""A simulated GPU machine that refuses what TensorRT refuses, on the driver in `fake_cuda`.

The builder process is replaced by an in-process call of `polygraphy_build.build_serialized_engine`, with Polygraphy's
real configuration classes. An engine is a JSON header and its ONNX file, which ONNX Runtime executes at the addresses
that were bound.
"""

import inspect
import json
import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import tensorrt_rtx as real
from cuda.bindings.driver import CUresult
from polygraphy.backend import trt as backend

from fake_cuda import Driver
from qtf_engines import builder, polygraphy_build
from qtf_engines.gpu import Gpu

ORIN = Gpu("Orin", "8.7", True, 16, 61)
ORIN_NANO = Gpu("Orin", "8.7", True, 8, 7)
THOR = Gpu("Thor", "11.0", True, 20, 123)
GEFORCE = Gpu("NVIDIA GeForce RTX 4090", "8.9", False, 128, 24)
HOPPER = Gpu("NVIDIA H100", "9.0", False, 132, 79)
TURING = Gpu("Tesla T4", "7.5", False, 40, 15)

_PLUGIN_OPERATORS = {"InstanceNormalization": (9,), "RoiAlign": (11, 5)}
"""The first TensorRT version in which each is not a plugin."""
_LAYER_TYPES = {"QuantizeLinear": real.LayerType.QUANTIZE, "DequantizeLinear": real.LayerType.DEQUANTIZE}


class BuildError(Exception):
    """TensorRT refuses a network or a builder configuration."""


class Layer:
    def __init__(self, node):
        self.name = node.name
        self.type = _LAYER_TYPES.get(node.op_type, real.LayerType.IDENTITY)
        self.num_outputs = len(node.output)
        self.precision = None
        self.output_types = {}
        self._op_type = node.op_type

    def get_output(self, index):
        return SimpleNamespace(dtype=real.int32 if (self._op_type, index) == ("TopK", 1) else real.float32)

    def set_output_type(self, index, dtype):
        self.output_types[index] = dtype


class Network(list):
    def __init__(self, path, strongly_typed):
        self.content = Path(path).read_bytes()
        nodes = onnx.load_from_string(self.content).graph.node
        super().__init__(map(Layer, nodes))
        self.op_types = {node.op_type for node in nodes}
        self.strongly_typed = strongly_typed


@dataclass
class Machine:
    """The simulated TensorRT, and a record of its use."""

    driver: Driver
    module_name: str
    version: str
    builds: list = field(default_factory=list)
    """Each with its `request`, `network`, `config` and `device_index`."""
    execution_counts: Counter = field(default_factory=Counter)
    """By device index."""
    has_plugins: bool = False
    """Whether the process that runs engines has initialized them."""

    @property
    def is_rtx(self):
        return self.module_name == "tensorrt_rtx"

    @property
    def version_numbers(self):
        return tuple(map(int, self.version.split(".")))

    def create_module(self):
        module = ModuleType(self.module_name)
        module.__spec__ = ModuleSpec(self.module_name, None)
        module.__version__ = self.version
        for name in ("Logger", "TensorIOMode", "LayerType", "ProfilingVerbosity", "float32"):
            setattr(module, name, getattr(real, name))
        module.init_libnvinfer_plugins = lambda logger, namespace: setattr(self, "has_plugins", True)
        module.Runtime = lambda logger: mock.Mock(spec_set=real.Runtime, deserialize_cuda_engine=self.load_engine)
        return module

    def run_builder_process(self, command, input, env, stdout, stderr):
        assert command[1:] == ["-m", polygraphy_build.__name__]
        assert env["POLYGRAPHY_USE_TENSORRT_RTX"] == str(int(self.is_rtx))
        request = polygraphy_build.Request(*json.loads(input))
        replacements = {
            "network_from_onnx_path": self._parse_network,
            "engine_bytes_from_network": lambda *args, **kwargs: self._build_engine(request, *args, **kwargs),
        }
        with ExitStack() as stack:
            stack.enter_context(mock.patch("polygraphy.config.USE_TENSORRT_RTX", self.is_rtx))
            stack.enter_context(mock.patch("polygraphy.backend.tensorrt_rtx.config.trt", real))
            for name, replacement in replacements.items():
                stack.enter_context(mock.patch.object(backend, name, _check_signature(name, replacement)))
            try:
                polygraphy_build.build_serialized_engine(request, sys.modules[self.module_name])
            except BuildError as error:
                stdout.write(f"[E] {error}\n".encode())
                stdout.flush()
                return SimpleNamespace(returncode=1)
        return SimpleNamespace(returncode=0)

    def _parse_network(self, path, strongly_typed=False):
        if not self.is_rtx and strongly_typed and self.version_numbers < (10,):
            raise BuildError("This version has no strongly typed networks.")
        if not strongly_typed and (self.is_rtx or self.version_numbers >= (11,)):
            raise BuildError("This version has only strongly typed networks.")
        return "builder", Network(path, strongly_typed), "parser"

    def _build_engine(self, request, network, config, save_timing_cache=None):
        _, network, _ = network
        self._check_precisions(network, config)
        device_index = self.driver.current_device_index or 0  # without a context, CUDA's runtime uses device 0
        header = {"version": self.version, "targets": self._get_targets(config, device_index), "plugins": False}
        if not self.is_rtx:
            plugin_op_types = network.op_types & _PLUGIN_OPERATORS.keys()
            header["plugins"] = any(self.version_numbers < _PLUGIN_OPERATORS[name] for name in plugin_op_types)
        timing_cache = json.dumps([self.version, header["targets"]])
        if config.timing_cache_path and Path(config.timing_cache_path).read_text() != timing_cache:
            raise BuildError("The timing cache is from another version or GPU.")
        if save_timing_cache:
            Path(save_timing_cache).write_text(timing_cache)
        self.builds.append(SimpleNamespace(request=request, network=network, config=config, device_index=device_index))
        return json.dumps(header).encode() + b"\n" + network.content

    def _check_precisions(self, network, config):
        int8 = getattr(config, "int8", False)
        is_constrained = any(layer.precision is not None or layer.output_types for layer in network)
        has_qdq = bool(network.op_types & _LAYER_TYPES.keys())
        if network.strongly_typed:
            if int8 or getattr(config, "fp16", False) or config.precision_constraints or is_constrained:
                raise BuildError("A strongly typed network takes no precision flags or constraints.")
        elif int8 and not has_qdq and config.calibrator is None:
            raise BuildError("The INT8 flag needs Q/DQ layers or a calibrator.")
        elif has_qdq and not int8 and self.version_numbers < (10,):
            raise BuildError("The network has Q/DQ layers, but the INT8 flag is not set.")
        for layer in network:
            if any(layer.get_output(index).dtype == real.int32 != dtype for index, dtype in layer.output_types.items()):
                raise BuildError(f"The indices of {layer.name} must be int32.")

    def _get_targets(self, config, device_index):
        """TensorRT builds for one GPU model, and TensorRT-RTX for compute capabilities."""
        if self.is_rtx and config.compute_capabilities:
            targets = [f"{major}.{minor}" for major, minor in config.compute_capabilities]
        elif not self.driver.gpus:
            raise BuildError("There is no CUDA device.")
        elif self.is_rtx and not config.use_gpu:
            targets = ["8.0", "8.6", "8.9", "12.0"]
        else:
            targets = [self._identify_gpu(device_index)]
        if self.is_rtx and "7.5" in targets:
            raise BuildError("Compute capability 7.5 has no int8 and no fp32 matrix product.")
        return targets

    def _identify_gpu(self, device_index):
        gpu = self.driver.gpus[device_index]
        return gpu.capability if self.is_rtx else repr(gpu)

    def load_engine(self, content):
        """Return None for an engine that TensorRT would not deserialize."""
        header, _, model = bytes(content).partition(b"\n")
        device_index = self.driver.current_device_index or 0
        if not header.startswith(b'{"version"'):
            return None
        header = json.loads(header)
        if header["version"] != self.version or self._identify_gpu(device_index) not in header["targets"]:
            return None
        if header["plugins"] and not self.has_plugins:
            return None
        return self.create_engine(model, device_index)

    def create_engine(self, model, device_index):
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        inputs = [item.name for item in session.get_inputs()]
        outputs = [item.name for item in session.get_outputs()]
        tensors = {item.name: item for item in (*session.get_inputs(), *session.get_outputs())}
        dtypes = {name: item.type[len("tensor(") : -1] for name, item in tensors.items()}
        dtypes = {name: "float32" if dtype == "float" else dtype for name, dtype in dtypes.items()}
        addresses = {}

        def execute_async_v3(stream_handle):
            arrays = {}
            for name, item in tensors.items():
                byte_count = int(np.prod(item.shape)) * np.dtype(dtypes[name]).itemsize
                memory = self.driver.get_memory(addresses.get(name), byte_count)
                if memory is None or self.driver.current_device_index != device_index:
                    return False
                arrays[name] = memory.view(dtypes[name]).reshape(item.shape)

            def execute_model():
                results = session.run(outputs, {name: arrays[name] for name in inputs})
                for name, result in zip(outputs, results, strict=True):
                    arrays[name][...] = result
                self.execution_counts[device_index] += 1

            return self.driver.enqueue_operation(stream_handle, execute_model) == (CUresult.CUDA_SUCCESS,)

        # With a spec, a method that TensorRT's own classes lack is an error.
        context = mock.Mock(
            spec_set=real.IExecutionContext, set_tensor_address=addresses.__setitem__, execute_async_v3=execute_async_v3
        )
        return mock.Mock(
            spec_set=real.ICudaEngine,
            create_execution_context=lambda: context,
            num_io_tensors=len(tensors),
            get_tensor_name=list(tensors).__getitem__,
            get_tensor_shape=lambda name: real.Dims(tensors[name].shape),
            get_tensor_dtype=lambda name: getattr(real, dtypes[name]),
            get_tensor_mode=lambda name: real.TensorIOMode.INPUT if name in inputs else real.TensorIOMode.OUTPUT,
        )


def _check_signature(function_name, replacement):
    """Return `replacement`, which then accepts only the arguments that Polygraphy's function does."""
    signature = inspect.signature(getattr(backend, function_name))

    def call_replacement(*args, **kwargs):
        signature.bind(*args, **kwargs)
        return replacement(*args, **kwargs)

    return call_replacement


def install(monkeypatch, gpu=ORIN, version="10.3.0", *, rtx=False):
    """Return a `Machine` with `gpu`, which may also be a list or None.

    It has TensorRT `version` beside the real TensorRT-RTX, or with `rtx`, only a simulated TensorRT-RTX.
    """
    driver = Driver(gpu if isinstance(gpu, list) else [gpu] if gpu else [])
    machine = Machine(driver, "tensorrt_rtx", real.__version__) if rtx else Machine(driver, "tensorrt", version)
    monkeypatch.setitem(sys.modules, machine.module_name, machine.create_module())
    monkeypatch.setattr(builder, "find_spec", lambda name: None if rtx and name == "tensorrt" else find_spec(name))
    monkeypatch.setattr(builder, "subprocess", SimpleNamespace(run=machine.run_builder_process))
    monkeypatch.setattr("qtf_engines.gpu._load_driver", lambda: driver)
    monkeypatch.setattr("qtf_engines.gpu._initializing_process_id", None)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    return machine
