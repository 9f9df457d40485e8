"""The TensorRT build itself. `builder` runs it as a program, and keeps what it prints as the build log.

Polygraphy binds to one TensorRT package when it is imported, so the choice is made in the environment.
"""

import ctypes
import json
import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from qtf_engines.gpu import CudaStream

_PR_SET_PDEATHSIG = 1


class Request(NamedTuple):
    model: str
    engine: str
    timing_cache: str | None
    rtx: bool
    device_index: int | None
    """The GPU to build for. With None, TensorRT-RTX builds for `capabilities`."""
    capabilities: list[str]
    strongly_typed: bool
    fp16: bool
    fp32_layers: list[str]
    fp32_outputs: list[str]
    """The last three apply only if `strongly_typed` is false."""


def build_serialized_engine(request: Request, trt: Any) -> None:
    """Write `request.engine`. `trt` is the TensorRT module that Polygraphy is bound to."""
    from polygraphy.backend import trt as backend

    with nullcontext() if request.device_index is None else CudaStream(request.device_index).activate_context():
        builder, network, parser = backend.network_from_onnx_path(request.model, strongly_typed=request.strongly_typed)
        options: dict[str, Any] = {"profiling_verbosity": trt.ProfilingVerbosity.DETAILED}
        if request.timing_cache and Path(request.timing_cache).exists():
            options["load_timing_cache"] = request.timing_cache
        if not request.strongly_typed:
            # Without Q/DQ layers, the INT8 flag requires a calibrator.
            is_quantized = any(layer.type in (trt.LayerType.QUANTIZE, trt.LayerType.DEQUANTIZE) for layer in network)
            options |= {"int8": is_quantized, "fp16": request.fp16, "precision_constraints": "obey"}
            _constrain_to_fp32(network, request, trt.float32)
        config = _create_rtx_config(request, options) if request.rtx else backend.CreateConfig(**options)
        engine = backend.engine_bytes_from_network(
            (builder, network, parser), config, save_timing_cache=request.timing_cache
        )
        Path(request.engine).write_bytes(engine)


def _create_rtx_config(request: Request, options: dict[str, Any]) -> Any:
    from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

    if request.device_index is not None:
        return CreateConfigRTX(use_gpu=True, **options)
    capabilities = [tuple(map(int, item.split("."))) for item in request.capabilities]
    return CreateConfigRTX(compute_capabilities=capabilities, **options)


def _constrain_to_fp32(network: Any, request: Request, float32: Any) -> None:
    layers, outputs = set(request.fp32_layers), set(request.fp32_outputs)
    for layer in network:
        if layer.name in layers:
            layer.precision = float32
        for index in range(layer.num_outputs if layer.name in outputs else 0):
            if layer.get_output(index).dtype == float32:  # TopK's indices must remain int32
                layer.set_output_type(index, float32)


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a terminated qtf leaves no builder running

    from polygraphy.logger import G_LOGGER
    from polygraphy.mod.trt_importer import lazy_import_trt

    G_LOGGER.module_severity, G_LOGGER.colors = G_LOGGER.EXTRA_VERBOSE, False
    build_serialized_engine(Request(*json.load(sys.stdin)), lazy_import_trt())
