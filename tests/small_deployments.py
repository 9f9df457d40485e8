"""Deploy directories that take no calibration or export to make."""

import json
import os
import shutil
import signal
import time
import warnings
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from qtempfusion.deploying.folder import add_runtime
from qtf_engines.examples import Example
from qtf_engines.files import FORMAT, sha256
from qtf_export.targets import TARGETS

INPUT = np.linspace(-2, 2, 16, dtype=np.float32).reshape(1, 2, 8)
_STORED = Path(__file__).parent / "stored"


def copy_stored_detector(directory, file_format=3):
    """Return a copy of the deploy directory of a very small detector, as an earlier release wrote it."""
    return shutil.copytree(_STORED / f"format-{file_format}/run/deploy", directory / "deploy")


def create_model(*, quantized):
    """Return an ONNX file with a plugin operator and a TopK, for the input `x`."""
    constants = {"scale": np.float32(0.02), "zero": np.int8(0), "k": np.array([3]), "ones": np.ones(2, np.float32)}
    nodes = [helper.make_node("Identity", ["x"], ["rounded"], "identity")]
    if quantized:
        nodes = [
            helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["integers"], "quantize"),
            helper.make_node("DequantizeLinear", ["integers", "scale", "zero"], ["rounded"], "dequantize"),
        ]
    nodes += [
        helper.make_node("InstanceNormalization", ["rounded", "ones", "ones"], ["normalized"], "norm"),
        helper.make_node("TopK", ["normalized", "k"], ["y", "indices"], "top"),
    ]
    graph = helper.make_graph(
        nodes,
        "model",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, INPUT.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, (1, 2, 3))],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def compute_output(x):
    """Return `y` of the unquantized model."""
    normalized = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) + 1
    return -np.sort(-normalized)[..., :3]


def write_deployment(directory, target_name="jetpack-6"):
    """Write `create_model` with its baselines, one example and the runtime, and return `directory`."""
    target = TARGETS[target_name]
    (directory / "baselines").mkdir(parents=True)

    def write_graph(file_name, *, quantized, fp16):
        (directory / file_name).write_bytes(create_model(quantized=quantized))
        has_flags = fp16 and not target.strongly_typed
        entry = {"file": file_name, "sha256": sha256(directory / file_name), "fp16": has_flags}
        entry |= {"fp32_layers": ["norm"] if has_flags else [], "fp32_outputs": ["norm", "top"] if has_flags else []}
        entry |= {"float_layers": [], "multiply_adds": {}, "attention_blocks": 0, "int8_share": float(quantized)}
        return {"onnx": entry, "engine": None}

    Example(directory, 0).write_tensors({"x": INPUT, "y": compute_output(INPUT)})
    manifest = write_graph("model.onnx", quantized=True, fp16=True) | {
        "format": FORMAT,
        "target": {name: getattr(target, name) for name in ("name", "tensorrt", "strongly_typed", "vehicle")},
        "host_check": None,
        "inputs": [{"name": "x", "type": "float32", "shape": INPUT.shape}],
        "outputs": [{"name": "y", "type": "float32", "shape": (1, 2, 3)}],
        "baselines": {
            name: write_graph(f"baselines/{name}.onnx", quantized=False, fp16=name == "fp16")
            for name in ("fp16", "fp32")
        },
        "cost": {"padded_multiply_adds": 0, "useful_multiply_adds": 0},
        "examples": {"frames": [{"limits": {"y": 0.05}}], "unordered": [], "row_counts": {}, "taps": []},
        "quality": {"stage": "onnx", "held_out": True, "agreement": None, "snr": 40.0},
        "files": {},
    }
    add_runtime(directory, manifest)
    (directory / "manifest.json").write_text(json.dumps(manifest))
    return directory


def run_in_fork(function, timeout=30):
    """Call `function` in a forked child. Return "ok", the type and message of its exception, or "timeout"."""
    read_descriptor, write_descriptor = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        process_id = os.fork()
    if not process_id:
        try:
            function()
            os.write(write_descriptor, b"ok")
        except BaseException as error:
            os.write(write_descriptor, f"{type(error).__name__}: {error}".encode()[:1000])
        finally:
            os._exit(0)
    os.close(write_descriptor)
    deadline = time.monotonic() + timeout
    with os.fdopen(read_descriptor) as pipe:
        while not os.waitpid(process_id, os.WNOHANG)[0]:
            if time.monotonic() > deadline:
                os.kill(process_id, signal.SIGKILL)
                os.waitpid(process_id, 0)
                return "timeout"
            time.sleep(0.01)
        return pipe.read()
