"""Running an ONNX file on ONNX Runtime, computing what the file says and nothing else."""

from pathlib import Path
from typing import Any

import numpy as np

from qtf_engines.arrays import Array
from qtf_engines.errors import EngineError
from qtf_engines.runners import Session, TensorType

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_FATAL_ONLY = 4
_DTYPES = {"float": "float32", "double": "float64"}


class OnnxSession(Session[Any]):
    def __init__(self, model: Path | bytes, device: str = "cpu", device_index: int = 0) -> None:
        import onnxruntime

        self._model = model if isinstance(model, bytes) else Path(model).absolute()
        self._device = device
        self._device_index = device_index
        self._values = onnxruntime.OrtValue
        self._create_session()
        self._file_version = self._get_file_version()
        backend = f"ONNX Runtime {onnxruntime.__version__} ({device.upper()})"
        super().__init__(backend, _types(self._session.get_inputs()), _types(self._session.get_outputs()))

    def _create_session(self) -> None:
        import onnxruntime

        provider = PROVIDERS[self._device]
        options = onnxruntime.SessionOptions()
        # Its Q/DQ rewrites round biases to int32, and use kernels that saturate on CPUs without VNNI.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        # The file's own order. The default, depth first, can keep every intermediate tensor alive.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.log_severity_level = _FATAL_ONLY
        # Spinning workers would take the cores from pre-processing.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # TF32, the provider's default, keeps 10 of float32's 23 mantissa bits.
        provider_options = {"device_id": self._device_index, "use_tf32": 0} if self._device == "cuda" else {}
        try:
            self._session = onnxruntime.InferenceSession(self._model, options, [(provider, provider_options)])
        except Exception as error:  # its errors share no other base
            raise EngineError(f"ONNX Runtime cannot load the model: {error}") from error
        if provider not in self._session.get_providers():
            raise EngineError("ONNX Runtime could not start its CUDA provider. Check its CUDA and cuDNN libraries.")
        self._session.disable_fallback()
        self._binding = self._session.io_binding()

    def _get_file_version(self) -> tuple[int, int] | None:
        if isinstance(self._model, bytes) or not self._model.is_file():
            return None
        status = self._model.stat()
        return status.st_ino, status.st_mtime_ns

    def _reopen_after_fork(self) -> None:
        """The buffers are plain memory, and keep the temporal state. The session's thread pool is gone."""
        if self._device != "cpu":
            super()._reopen_after_fork()
        if self._get_file_version() != self._file_version:
            raise EngineError(f"{self._model!s} changed after the parent process loaded it. Load it in this process.")
        self._create_session()

    def _allocate(self, kind: TensorType) -> Any:
        return self._values.ortvalue_from_numpy(np.zeros(*kind), self._device, self._device_index)

    def _write(self, buffer: Any, array: Array) -> None:
        buffer.update_inplace(array)

    def _read(self, buffer: Any, array: Array) -> None:
        array[...] = buffer.numpy()

    def _execute(self) -> None:
        for name, value in self._inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        for name, value in self._outputs.items():
            self._binding.bind_ortvalue_output(name, value)
        try:
            self._session.run_with_iobinding(self._binding)
        except RuntimeError as error:
            raise EngineError(f"ONNX Runtime failed: {error}") from error

    def _synchronize(self) -> None:
        self._binding.synchronize_outputs()


def _types(tensors: list[Any]) -> dict[str, TensorType]:
    if open_ended := [item.name for item in tensors if not all(isinstance(size, int) for size in item.shape)]:
        raise EngineError(f"The shape of '{open_ended[0]}' depends on the data, and an engine's shapes are fixed.")
    names = {item.name: item.type.removeprefix("tensor(").removesuffix(")") for item in tensors}
    return {
        item.name: TensorType(tuple(item.shape), _DTYPES.get(names[item.name], names[item.name])) for item in tensors
    }
