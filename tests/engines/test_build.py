"""Building engines, on the simulated machine of `fake_gpu` and with the real TensorRT-RTX."""

import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorrt_rtx

import fake_gpu
from fake_gpu import GEFORCE
from qtf_engines import builder, load_runner
from qtf_engines.backends import why_not
from qtf_engines.bench import bench
from qtf_engines.build import build, describe_build, ensure_engine
from qtf_engines.deployment import Deployment
from qtf_engines.errors import EngineError
from qtf_engines.plan import read_plan
from qtf_export.targets import TARGETS
from small_deployments import INPUT, create_model, write_deployment

FLAGS = {"fp16": True, "fp32_layers": ["norm"], "fp32_outputs": ["norm", "top"]}


def find(target):
    return builder.find_builder(vars(TARGETS[target]))


@pytest.mark.parametrize(
    ("gpu", "version", "target", "expected"),
    [
        (fake_gpu.ORIN, "10.3.0", "jetpack-6", "tensorrt"),
        (GEFORCE, "11.4.0", "desktop", "tensorrt"),
        (GEFORCE, "11.4.0", "drive-os-6", "tensorrt-rtx"),
        (None, "10.3.0", "desktop", "tensorrt-rtx"),
    ],
)
def test_standard_tensorrt_is_preferred_where_it_can_build(monkeypatch, gpu, version, target, expected):
    fake_gpu.install(monkeypatch, gpu, version)
    assert find(target).name == expected


def test_a_vehicle_with_another_tensorrt_or_a_host_without_a_gpu_is_explained(monkeypatch):
    fake_gpu.install(monkeypatch, version="8.6.12")
    with pytest.raises(EngineError, match=r"for jetpack-6, with TensorRT 10.3 or later, and this is 8.6.12"):
        find("jetpack-6")
    fake_gpu.install(monkeypatch, gpu=None)
    monkeypatch.setattr(builder, "find_spec", lambda name: name if name == "tensorrt" else None)
    with pytest.raises(EngineError, match=r"finds no GPU.*pip install tensorrt-rtx"):
        find("desktop")


@pytest.mark.parametrize(
    ("version", "target", "expected_flags"),
    [
        ("8.5.2", "jetpack-5", [(True, True), (False, True), (False, False)]),
        ("8.6.12", "drive-os-6", [(True, True), (False, True), (False, False)]),
        ("10.3.0", "drive-os-6", [(True, True), (False, True), (False, False)]),
        ("10.3.0", "jetpack-6", [(False, False)] * 3),
        ("11.4.0", "jetpack-7", [(False, False)] * 3),
    ],
)
def test_each_version_builds_the_int8_graph_and_the_float_baselines(
    monkeypatch, tmp_path, version, target, expected_flags
):
    machine = fake_gpu.install(monkeypatch, version=version)
    timings = bench(Deployment(write_deployment(tmp_path, target)), "tensorrt", frames=1)
    assert list(timings.graphs) == ["int8", "fp16", "fp32"]
    assert [(item.config.int8, item.config.fp16) for item in machine.builds] == expected_flags
    assert not any(item.config.tf32 for item in machine.builds)
    assert [bool(item.config.timing_cache_path) for item in machine.builds] == [False, False, True]


def test_fp32_constraints_skip_the_indices_of_top_k(monkeypatch, tmp_path):
    machine = fake_gpu.install(monkeypatch, version="8.5.2")
    build(Deployment(write_deployment(tmp_path, "jetpack-5")))
    (record,) = machine.builds
    float32 = tensorrt_rtx.float32
    assert record.config.precision_constraints == "obey"
    assert [layer.name for layer in record.network if layer.precision is not None] == ["norm"]
    output_types = {layer.name: layer.output_types for layer in record.network if layer.output_types}
    assert output_types == {"norm": {0: float32}, "top": {0: float32}}


@pytest.mark.parametrize(
    ("version", "quantized", "strongly_typed", "options", "message"),
    [
        ("8.6.1", False, False, {"int8": True}, "needs Q/DQ layers or a calibrator"),
        ("8.6.1", True, False, {"int8": False}, "INT8 flag is not set"),
        ("10.3.0", True, True, {"fp16": True}, "takes no precision flags"),
        ("8.6.1", True, True, {}, "no strongly typed"),
        ("11.4.0", True, False, {}, "only strongly typed"),
    ],
)
def test_the_simulated_builder_refuses_invalid_flags(
    monkeypatch, tmp_path, version, quantized, strongly_typed, options, message
):
    fake_gpu.install(monkeypatch, version=version)
    create_config = fake_gpu.backend.CreateConfig
    monkeypatch.setattr(fake_gpu.backend, "CreateConfig", lambda **given: create_config(**given | options))
    (tmp_path / "model").write_bytes(create_model(quantized=quantized))
    paths = (tmp_path / name for name in ("model", "engine", "log"))
    selected = builder.Builder("tensorrt", version, fake_gpu.ORIN)
    with pytest.raises(EngineError, match=message):
        builder.build_engine(selected, *paths, FLAGS, strongly_typed=strongly_typed)


def test_the_simulated_builder_refuses_fp32_indices(monkeypatch, tmp_path):
    def constrain_every_output(network, request, float32):
        network[-1].set_output_type(1, float32)

    fake_gpu.install(monkeypatch, version="8.5.2")
    monkeypatch.setattr("qtf_engines.polygraphy_build._constrain_to_fp32", constrain_every_output)
    with pytest.raises(EngineError, match="indices of top must be int32"):
        build(Deployment(write_deployment(tmp_path, "jetpack-5")))


def test_tensorrt_rtx_builds_for_a_gpu_outside_its_named_capabilities(monkeypatch, tmp_path):
    machine = fake_gpu.install(monkeypatch, fake_gpu.HOPPER, rtx=True)
    runner = load_runner(write_deployment(tmp_path, "desktop"), "tensorrt")
    runner({"x": INPUT})
    assert machine.builds[0].config.use_gpu
    assert machine.execution_counts == {0: 1}


def test_a_turing_gpu_does_not_fail_the_build(monkeypatch, tmp_path):
    machine = fake_gpu.install(monkeypatch, fake_gpu.TURING, rtx=True)
    deployment = Deployment(write_deployment(tmp_path, "desktop"))
    build(deployment)
    assert machine.builds[0].config.compute_capabilities == [(8, 0), (8, 6), (8, 9), (12, 0)]
    assert "below compute capability 8.0" in why_not("tensorrt", deployment)


def test_orin_modules_do_not_share_an_engine_or_a_timing_cache(monkeypatch, tmp_path):
    write_deployment(tmp_path)
    for gpu in (fake_gpu.ORIN, fake_gpu.ORIN_NANO):
        machine = fake_gpu.install(monkeypatch, gpu)
        load_runner(tmp_path, "tensorrt")
        assert len(machine.builds) == 1


def test_concurrent_ranks_build_one_engine(monkeypatch, tmp_path):
    machine = fake_gpu.install(monkeypatch)
    deployments = [Deployment(write_deployment(tmp_path)), Deployment(tmp_path), Deployment(tmp_path)]
    selected = find("jetpack-6")
    barrier = threading.Barrier(len(deployments))

    def build_on_rank(deployment):
        barrier.wait(timeout=30)
        return ensure_engine(deployment, selected)

    with ThreadPoolExecutor(len(deployments)) as executor:
        assert set(executor.map(build_on_rank, deployments)) == {tmp_path / "model.engine"}
    assert len(machine.builds) == 1


@pytest.mark.parametrize(("target", "command"), [("jetpack-5", "./trtexec.sh"), ("jetpack-6", "-m qtf_engines build")])
def test_a_host_check_names_a_command_that_the_vehicle_can_run(monkeypatch, tmp_path, target, command):
    fake_gpu.install(monkeypatch, None, rtx=True)
    deployment = Deployment(write_deployment(tmp_path, target))
    build(deployment, on_host=True)
    assert command in describe_build(deployment.manifest)[0]
    assert not deployment.engine().exists()


def test_the_trtexec_script_is_executable_and_searches_the_debian_directory(tmp_path):
    directory = write_deployment(tmp_path / "deploy", "jetpack-5")
    stub = tmp_path / "trtexec"
    stub.write_text('#!/bin/sh\necho "$PATH"\necho "$@"\n')
    stub.chmod(0o755)
    environment = {"PATH": os.pathsep.join([str(tmp_path), os.defpath])}
    output = subprocess.check_output([directory / "trtexec.sh"], env=environment, text=True)
    search_path, arguments, *_ = output.splitlines()
    assert "/usr/src/tensorrt/bin" in search_path.split(os.pathsep)
    assert {"--onnx=model.onnx", "--int8", "--fp16"} <= set(arguments.split())


def test_a_failed_build_leaves_a_log_and_no_engine(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"not a model")
    paths = (tmp_path / name for name in ("model.onnx", "model.engine", "log"))
    with pytest.raises(EngineError, match="could not build"):
        builder.build_engine(find("desktop"), *paths, FLAGS, strongly_typed=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log", "model.onnx"]


@pytest.mark.parametrize(("weight_type", "expected_share"), [("Int8", 0.75), ("Half", 0.0)])
def test_a_tensorrt_10_convolution_is_read_with_its_weights_field(weight_type, expected_share):
    tensor = "[ { Name: t, Location: Device, Dimensions: [1,64,8,8], Format/Datatype: Int8 }]"
    line = (
        f"Name: conv.weight + quantize + conv, LayerType: CaskConvolution, Inputs: {tensor}, Outputs: {tensor}, "
        f'ParameterType: Convolution, Kernel: [3,3], Weights: {{"Type": "{weight_type}", "Count": 36864}}, '
        'Bias: {"Type": "Float", "Count": 64}, Metadata: [ONNX Layer: quantize]\x1e[ONNX Layer: conv]'
    )
    assert read_plan(line, {"conv": 3, "head": 1}, ["head"]).int8_share == expected_share


def test_a_layer_is_int8_only_if_both_operands_are():
    def line(name, activation, weight, kernel="x"):
        operands = f"Inputs: [ {{ Datatype: {activation} }}], Constants: [ {{ Datatype: {weight} }}]"
        rest = f"Outputs: [ {{ Datatype: Int8 }}], Metadata: [ONNX Layer: {name}]"
        return f"Name: {kernel}, LayerType: gemm, {operands}, {rest}"

    log = "\n".join(
        [line("both", "Int8", "Int8"), line("weight only", "Float", "Int8"), line("a", "Half", "Half", "_mha_1")]
    )
    plan = read_plan(log, {"both": 6, "weight only": 3, "kept": 1}, ["kept"])
    assert (plan.int8_share, plan.float_layers, plan.demoted_layers) == (0.6, ["weight only", "kept"], ["weight only"])
    assert plan.fused_attention == 1
    assert read_plan("another builder's log", {"both": 6}, []) is None
