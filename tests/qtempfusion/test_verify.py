import json
import shlex
import shutil

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

import fake_gpu
import qtempfusion as qtf
from oracles import built_plan
from qtempfusion.workflow import run as runs
from qtf_engines.deployment import Deployment
from qtf_engines.deviation import tapped_model
from qtf_engines.verify import Verdict, verify_stages

LAYER = "backbone.stages.1.2.conv"


@pytest.fixture
def edit(own_deployed):
    """Changes the folder's graph, given its nodes by name and by output."""

    def apply(change):
        model = onnx.load(own_deployed / "model.onnx")
        change(model.graph, {key: node for node in model.graph.node for key in (node.name, *node.output)})
        onnx.save(model, own_deployed / "model.onnx")

    return apply


def on_the_vehicle(folder):
    return Verdict(list(verify_stages(Deployment(folder))))


def rescale(operand, factor):
    def change(graph, nodes):
        name = nodes[nodes[LAYER].input[operand]].input[1]
        (scale,) = (item for item in graph.initializer if item.name == name)
        scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) * np.float32(factor), name))

    return change


def test_a_sound_folder_passes_and_says_what_did_not_run(cli, deployed):
    stages = {stage["name"]: stage for stage in json.loads(cli("verify", "--run", deployed.parent, "--json"))["stages"]}
    ran = ["simulated int8", "lint", "fp16 range", "pre-processing", "ONNX Runtime (CPU)", "files"]
    assert [stages[name]["status"] for name in ran] == ["ok"] * 6
    assert stages["TensorRT"]["status"] == "ok" or "GPU" in stages["TensorRT"]["detail"]


@pytest.mark.parametrize(("operand", "factor"), [(0, 4), (0, 0.25), (0, 1.5), (1, 2)])
def test_a_wrong_scale_is_traced_to_its_layer(own_deployed, edit, operand, factor):
    edit(rescale(operand, factor))
    failure = on_the_vehicle(own_deployed).failure
    assert (failure.name, failure.place) == ("ONNX Runtime (CPU)", LAYER)
    assert ("input", "weight")[operand] in failure.detail


def test_a_wrong_engine_is_traced_too(cli, own_deployed, edit, monkeypatch):
    sound = (own_deployed / "model.onnx").read_bytes()
    edit(rescale(0, 0.05))
    assert cli("verify", "--run", own_deployed, fails=True) == "1"
    wrong = (own_deployed / "model.onnx").read_bytes()
    (own_deployed / "model.onnx").write_bytes(sound)
    machine = fake_gpu.install(monkeypatch)
    create_engine = machine.create_engine
    machine.create_engine = lambda model, device_index: create_engine(model.replace(sound, wrong), device_index)
    failure = on_the_vehicle(own_deployed).failure
    assert (failure.name, failure.place) == ("TensorRT", LAYER)


def test_the_tapped_graph_builds_and_a_strangers_engine_is_noticed(own_deployed, tmp_path, monkeypatch):
    monkeypatch.setattr("qtf_engines.backends.get_gpu", lambda: None)
    built_plan(ir.from_proto(onnx.load_from_string(tapped_model(Deployment(own_deployed)))), [], tmp_path)
    shutil.copy(tmp_path / "model.engine", own_deployed)
    assert on_the_vehicle(own_deployed).failure.place == "model.engine"


def test_an_fp16_overflow_is_traced_to_its_node(own_deployed, edit):
    def change(graph, nodes):
        quantize = nodes[nodes[nodes[LAYER].input[0]].input[0]]
        graph.initializer.append(numpy_helper.from_array(np.float16(60000), "large"))
        planted = [
            helper.make_node("Cast", quantize.input[:1], ["half"], to=onnx.TensorProto.FLOAT16),
            helper.make_node("Mul", ["half", "large"], ["grown"], "planted"),
            helper.make_node("Div", ["grown", "large"], ["shrunk"]),
            helper.make_node("Cast", ["shrunk"], ["full"], to=onnx.TensorProto.FLOAT),
        ]
        quantize.input[0], at = "full", list(graph.node).index(quantize)
        for node in reversed(planted):
            graph.node.insert(at, node)

    edit(change)
    failure = qtf.verify(own_deployed).failure
    assert (failure.name, failure.place) == ("fp16 range", f"planted, before {LAYER}")


def test_swapped_cameras_and_damaged_files_are_named(own_deployed):
    path = own_deployed / "examples/1/images.bin"
    np.fromfile(path, "<f4").reshape(6, -1)[[1, 0, 2, 3, 4, 5]].tofile(path)
    stages = [(stage.name, stage.place) for stage in on_the_vehicle(own_deployed).stages if stage.status == "failed"]
    assert (stages[0], stages[-1]) == (("pre-processing", "images"), ("files", "examples/1/images.bin"))
    (own_deployed / "model.onnx").write_bytes(b"version https://git-lfs.github.com/spec/v1")
    assert "is not ONNX" in qtf.verify(own_deployed).failure.detail


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, left, right):
        return self.a(left) - self.b(right).relu()


@pytest.fixture
def pair():
    return qtf.calibrate(Pair(), [(torch.randn(4, 16), torch.randn(4, 16)) for _ in range(8)])


def test_swapped_inputs_of_a_users_model_are_named(pair, tmp_path):
    exported, inputs = qtf.export(pair, tmp_path), {name: np.ones((4, 16)) for name in ("left", "right")}
    np.testing.assert_allclose(qtf.load_runner(tmp_path)(inputs)["output"], pair(*[torch.ones(4, 16)] * 2), atol=0.02)
    with pytest.raises(qtf.QtfError, match=r"'left' must be float32 \(4, 16\)"):
        qtf.load_runner(tmp_path)(inputs | {"left": np.ones((1, 16))})
    model = onnx.load(exported.onnx)
    for node in model.graph.node:
        node.input[:] = [{"left": "right", "right": "left"}.get(name, name) for name in node.input]
    onnx.save(model, exported.onnx)
    assert qtf.verify(tmp_path).failure.detail == "The inputs 'left' and 'right' are swapped."


def test_a_wrong_scale_in_the_run_itself_is_traced(deployed, tmp_path):
    quantized = qtf.load(shutil.copytree(deployed.parent, tmp_path / "run"))
    next(layer for layer in quantized.model.layers if layer.name == LAYER).weight_scale *= 1.5
    runs.save(quantized)
    failure = qtf.verify(quantized.run).failure
    assert (failure.name, failure.place) == ("simulated int8", LAYER)


def test_export_keeps_a_users_files_and_refuses_what_tensorrt_would_get_wrong(pair, tmp_path):
    (tmp_path / "requirements.txt").write_text("mine")
    with pytest.raises(qtf.QtfError, match=r"would overwrite .*requirements\.txt"):
        qtf.export(pair, tmp_path)

    class Scatter(nn.Linear):
        def forward(self, x, index):
            return x.scatter_add(0, index.long(), super().forward(x))

    quantized = qtf.calibrate(Scatter(4, 4), [{"x": torch.randn(3, 4), "index": torch.ones(3, 4).int()}], search=False)
    with pytest.raises(qtf.QtfError, match=r"breaks the rule scatter-reduction.*table"):
        qtf.export(quantized, tmp_path / "new", target="drive-os-6")
    assert not (tmp_path / "new").exists()


def test_the_trtexec_script_names_the_targets_flags_and_the_raw_files(pair, tmp_path):
    for target, flag in {"drive-os-6": "--fp16", "jetpack-6": "--stronglyTyped"}.items():
        qtf.export(pair, tmp_path, target=target, baselines=False)
        build, run = map(shlex.split, (tmp_path / "trtexec.sh").read_text().splitlines()[-2:])
        assert flag in build
        files = dict(item.split(":") for item in run[2].removeprefix("--loadInputs=").split(","))
        assert {name: (tmp_path / path).stat().st_size for name, path in files.items()} == {"left": 256, "right": 256}


def test_bench_times_each_part_beside_the_baselines(cli, deployed):
    result = json.loads(cli("bench", "--run", deployed, "--frames", 2, "--backend", "cpu", "--json"))
    assert list(result["graphs"]) == ["int8", "fp16", "fp32"]
    parts = result["graphs"]["fp16"]["milliseconds"]
    assert list(parts) == ["pre-processing", "copy in", "network", "copy out", "decoding", "total"]
    assert all(0 < item["median"] <= item["p99"] for item in parts.values())
    assert 2.0e9 < result["cost"]["useful_multiply_adds"] < result["cost"]["padded_multiply_adds"] < 2.2e9
    assert "say nothing about an engine" in cli("bench", "--run", deployed, "--frames", 1, "--backend", "cpu")
