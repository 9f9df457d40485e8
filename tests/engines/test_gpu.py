"""Running engines, on the simulated machine of `fake_gpu`."""

import gc
import itertools
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import torch
from filelock import FileLock, Timeout
from packaging.requirements import Requirement

import fake_gpu
from qtempfusion.sqs import rasterizer
from qtf_engines import backends, load_runner
from qtf_engines.builder import find_builder
from qtf_engines.deployment import Deployment
from qtf_engines.errors import EngineError
from qtf_engines.gpu import CudaStream, get_gpu
from qtf_engines.tensorrt_session import TensorRtSession
from qtf_engines.verify import verify_stages
from small_deployments import INPUT, compute_output, copy_stored_detector, run_in_fork, write_deployment

ROOT = Path(__file__).parents[2]


@pytest.fixture
def directory(tmp_path):
    return write_deployment(tmp_path / "deploy")


def assert_correct_output(runner, x=INPUT):
    np.testing.assert_allclose(runner({"x": x})["y"], compute_output(x), atol=0.05)


def get_stages(directory):
    return {stage.name: stage for stage in verify_stages(Deployment(directory))}


def test_device_memory_starts_as_garbage_and_copies_wait_for_a_synchronization(monkeypatch):
    fake_gpu.install(monkeypatch)
    stream = CudaStream(0)
    result = np.zeros(4, np.float32)
    with pytest.raises(EngineError, match="cuMemAlloc failed with CUDA_ERROR_INVALID_CONTEXT"):
        stream.allocate_memory(result.nbytes)
    with stream.activate_context():
        stream.copy_to_host(stream.allocate_memory(result.nbytes), result)
        assert not result.any()
        stream.synchronize()
    assert (result > 1e30).all()


@pytest.mark.parametrize(
    ("is_kept", "expected_status"),
    [((True, True, True), "ok"), ((True, True, False), "failed"), ((False, False, False), "failed")],
)
def test_verify_fails_without_the_synchronization_after_the_outputs(monkeypatch, tmp_path, is_kept, expected_status):
    fake_gpu.install(monkeypatch, fake_gpu.GEFORCE)
    synchronize = CudaStream.synchronize
    pattern = itertools.cycle(is_kept)
    monkeypatch.setattr(CudaStream, "synchronize", lambda stream: next(pattern) and synchronize(stream))
    assert get_stages(copy_stored_detector(tmp_path))["TensorRT"].status == expected_status


def test_each_timed_part_of_a_run_has_finished_when_its_time_is_taken(monkeypatch, directory):
    driver = fake_gpu.install(monkeypatch).driver
    runner = load_runner(directory, "tensorrt")
    pending_counts = []

    def record_pending_count():
        pending_counts.append(sum(len(stream.operations) for stream in driver.streams.values() if stream))
        return 0.0

    monkeypatch.setattr("qtf_engines.runners.time", SimpleNamespace(perf_counter=record_pending_count))
    assert_correct_output(runner)
    assert pending_counts == [0, 0, 0, 0]


def test_an_engine_runs_without_the_cuda_runtime_library(monkeypatch, directory):
    fake_gpu.install(monkeypatch)
    monkeypatch.setattr("polygraphy.cuda.cuda.G_CUDA", None)
    monkeypatch.setattr("polygraphy.cuda.cuda.Cuda", mock.Mock(side_effect=OSError("libcudart.so was not found")))
    assert_correct_output(load_runner(directory, "tensorrt"))


def test_plugins_are_initialized_before_an_engine_is_loaded(monkeypatch, tmp_path):
    write_deployment(tmp_path, "jetpack-5")
    machine = fake_gpu.install(monkeypatch, version="8.5.2")
    assert_correct_output(load_runner(tmp_path, "tensorrt"))
    machine.has_plugins = False
    with pytest.raises(EngineError, match="cannot load the engine"):
        load_runner(tmp_path, "tensorrt")


@pytest.mark.parametrize("machine", [{"version": "10.7.0"}, {"gpu": fake_gpu.ORIN_NANO}])
def test_an_engine_of_another_version_or_gpu_is_an_error(monkeypatch, directory, machine):
    fake_gpu.install(monkeypatch)
    load_runner(directory, "tensorrt")
    fake_gpu.install(monkeypatch, **machine)
    deployment = Deployment(directory)
    with pytest.raises(EngineError, match="cannot load the engine on Orin"):
        TensorRtSession(deployment.engine().read_bytes(), find_builder(deployment.manifest["target"]))


@pytest.mark.parametrize("rtx", [False, True])
def test_a_rank_builds_and_runs_on_its_own_gpu(monkeypatch, directory, rtx):
    machine = fake_gpu.install(monkeypatch, [fake_gpu.GEFORCE, fake_gpu.HOPPER], rtx=rtx)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert get_gpu() == fake_gpu.HOPPER._replace(device_index=1)
    assert_correct_output(load_runner(directory, "tensorrt"))
    assert [item.device_index for item in machine.builds] == [1]
    assert machine.execution_counts == {1: 1}


def test_threads_share_an_engine_and_its_memory_is_freed(monkeypatch, directory):
    driver = fake_gpu.install(monkeypatch).driver
    runners = [load_runner(directory, "tensorrt")] * 200
    inputs = np.random.default_rng(0).uniform(-2, 2, (len(runners), *INPUT.shape)).astype(np.float32)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(assert_correct_output, runners, inputs))
    runners.clear()
    gc.collect()
    assert [allocation.is_freed for allocation in driver.allocations.values()] == [True, True]


def test_a_forked_child_is_refused_cuda_and_can_use_the_cpu(monkeypatch, directory):
    fake_gpu.install(monkeypatch)
    runner = load_runner(directory, "tensorrt")
    for function in (lambda: runner({"x": INPUT}), lambda: load_runner(directory, "tensorrt")):
        result = run_in_fork(function)
        assert result.startswith("EngineError")
        assert "'spawn'" in result
    assert run_in_fork(lambda: assert_correct_output(load_runner(directory, "cpu"))) == "ok"
    assert_correct_output(runner)


def test_a_read_only_directory_gets_a_temporary_engine_or_reuses_its_own(monkeypatch, directory):
    def load_read_only():
        files = {path: path.stat().st_mtime_ns for path in directory.rglob("*")}
        with mock.patch("os.access", return_value=False):
            assert_correct_output(load_runner(directory, "tensorrt"))
        assert {path: path.stat().st_mtime_ns for path in directory.rglob("*")} == files

    machine = fake_gpu.install(monkeypatch)
    load_read_only()
    load_runner(directory, "tensorrt")
    load_read_only()
    assert len(machine.builds) == 2


def test_the_cpu_backend_needs_no_cuda_bindings(monkeypatch, directory):
    monkeypatch.setattr("qtf_engines.gpu._load_driver", mock.Mock(side_effect=ModuleNotFoundError("cuda")))
    assert_correct_output(load_runner(directory))
    with pytest.raises(EngineError, match="cuda-bindings is not installed"):
        load_runner(directory, "tensorrt")


def test_the_cuda_provider_gets_the_ranks_gpu_and_no_tf32(monkeypatch, directory):
    fake_gpu.install(monkeypatch, [fake_gpu.GEFORCE] * 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    session_class = mock.Mock(side_effect=RuntimeError("no CUDA provider"))
    monkeypatch.setattr(onnxruntime, "InferenceSession", session_class)
    with pytest.raises(EngineError):
        backends.open_session(Deployment(directory), "cuda", "fp32")
    assert session_class.call_args.args[2] == [("CUDAExecutionProvider", {"device_id": 1, "use_tf32": 0})]


def test_verify_reaches_tensorrt_where_importing_onnxruntime_aborts(monkeypatch, directory, tmp_path):
    fake_gpu.install(monkeypatch)
    (tmp_path / "onnxruntime.py").write_text("raise SystemExit(134)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.setattr(backends, "_can_import_onnxruntime", backends._can_import_onnxruntime.__wrapped__)
    stages = get_stages(directory)
    assert stages["TensorRT"].status == "ok"
    assert "importing onnxruntime crashes" in stages["ONNX Runtime (CPU)"].detail


def test_no_extra_installs_a_second_onnxruntime_distribution():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extra in project["optional-dependencies"].values():
        names = {Requirement(item).name for item in (*project["dependencies"], *extra)}
        assert len({name for name in names if name.startswith("onnxruntime")}) == 1


@pytest.mark.parametrize("has_nvcc", [False, True])
def test_gsplat_is_used_only_if_its_kernels_compile_and_they_compile_under_a_lock(monkeypatch, tmp_path, has_nvcc):
    class Backend:
        @property
        def _C(self):
            with pytest.raises(Timeout):
                FileLock(tmp_path / "qtf-gsplat.lock").acquire(timeout=0)
            return object() if has_nvcc else None

    rasterization = mock.Mock(return_value=(torch.zeros(1, 4), torch.zeros(1, 1), None))
    gsplat = SimpleNamespace(__spec__=ModuleSpec("gsplat", None), rasterization=rasterization)
    monkeypatch.setitem(sys.modules, "gsplat", gsplat)
    monkeypatch.setitem(sys.modules, "gsplat.cuda._backend", Backend())
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setattr(rasterizer, "_load_gsplat_kernels", rasterizer._load_gsplat_kernels.__wrapped__)
    monkeypatch.setattr(rasterizer, "project", mock.Mock(side_effect=NotImplementedError))
    with nullcontext() if has_nvcc else pytest.raises(NotImplementedError):
        rasterizer.render(mock.MagicMock(), mock.MagicMock(intrinsics=[None]))
    assert rasterization.called == has_nvcc
