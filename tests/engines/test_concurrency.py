"""The runtime under threads, forks and read-only directories."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from numba.core.compiler_lock import global_compiler_lock

from qtf_engines import Detector, load_runner
from qtf_engines.arrays import kernel
from qtf_engines.examples import Example
from small_deployments import INPUT, compute_output, copy_stored_detector, run_in_fork, write_deployment

FORK_AND_EXIT = """
import os, signal, sys
import numpy as np
from qtf_engines import load_runner

runner = load_runner(sys.argv[1], "cpu")
inputs = {"x": np.ones((1, 2, 8), np.float32)}
runner(inputs)
if os.fork():
    sys.exit(os.wait()[1] != 0)
signal.alarm(30)
runner(inputs)
del runner
"""


@pytest.fixture
def directory(tmp_path):
    return copy_stored_detector(tmp_path)


@pytest.fixture
def frames(directory):
    return [Example(directory, index).frame() for index in range(2)]


@contextmanager
def hold_in_another_thread(lock, timeout):
    is_held = threading.Event()
    is_done = threading.Event()

    def hold_lock():
        with lock:
            is_held.set()
            is_done.wait(timeout)

    with ThreadPoolExecutor(1) as executor:
        executor.submit(hold_lock)
        is_held.wait(30)
        yield
        is_done.set()


def test_threads_that_share_a_runner_get_their_own_outputs(tmp_path):
    runner = load_runner(write_deployment(tmp_path), "cpu")
    inputs = np.random.default_rng(0).uniform(-2, 2, (2000, *INPUT.shape)).astype(np.float32)
    with ThreadPoolExecutor(4) as executor:
        outputs = list(executor.map(lambda x: runner({"x": x})["y"], inputs))
    np.testing.assert_allclose(outputs, compute_output(inputs), atol=0.05)


def test_threads_that_share_a_detector_get_their_own_boxes_and_problems(directory, frames):
    detector = Detector.load(directory, "cpu")
    variants = [frames[0], replace(frames[1], cameras={})]
    barrier = threading.Barrier(2)

    def detect_scene(index):
        boxes = detector(replace(variants[index % 2], scene=str(index)))
        return boxes.score.tolist(), detector.problems

    def detect_concurrently(index):
        scores, _ = detect_scene(index)
        barrier.wait(30)  # both threads have now run a frame
        problems = detector.problems
        barrier.wait(30)
        return scores, problems

    expected = [detect_scene(index) for index in (-2, -1)]
    assert expected[0][1] != expected[1][1]
    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(detect_concurrently, range(20))) == expected * 10


def test_a_forked_child_continues_the_drive_with_the_parents_state(directory, frames):
    reference = Detector.load(directory, "cpu")
    expected = [reference(frame).score for frame in frames][-1]
    detector = Detector.load(directory, "cpu")
    detector(frames[0])

    def check_next_frame():
        np.testing.assert_array_equal(detector(frames[1]).score, expected)
        gc.collect()

    assert run_in_fork(check_next_frame) == "ok"
    check_next_frame()


def test_a_forked_child_can_destroy_an_inherited_runner_and_exit(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    command = [sys.executable, "-c", FORK_AND_EXIT, write_deployment(tmp_path)]
    subprocess.run(command, env=environment, check=True, timeout=60)


def test_a_fork_during_another_threads_run_gives_the_child_an_error(tmp_path):
    runner = load_runner(write_deployment(tmp_path), "cpu")
    with hold_in_another_thread(runner.lock, timeout=60):
        assert "Load the model again" in run_in_fork(lambda: runner({"x": INPUT}))
        assert run_in_fork(lambda: load_runner(tmp_path, "cpu")({"x": INPUT})) == "ok"


def test_a_forked_child_does_not_run_a_replaced_model(tmp_path):
    runner = load_runner(write_deployment(tmp_path), "cpu")
    (tmp_path / "baselines/fp32.onnx").replace(tmp_path / "model.onnx")
    assert "changed after the parent process loaded it" in run_in_fork(lambda: runner({"x": INPUT}))


def test_a_fork_during_another_threads_compilation_leaves_the_compiler_usable():
    with hold_in_another_thread(global_compiler_lock, timeout=0.3):
        assert run_in_fork(global_compiler_lock.acquire, timeout=5) == "ok"


def test_a_kernel_compiles_where_no_cache_directory_is_writable():
    def add_one(value):
        return value + 1

    with mock.patch("tempfile.TemporaryFile", side_effect=PermissionError) as create_file:
        compiled = kernel(add_one)
        assert compiled(1) == 2
    assert create_file.called
    assert compiled.signatures
