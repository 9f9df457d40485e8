import copy
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import qtempfusion as qtf
import zoo
from oracles import snr
from qtempfusion.workflow.batches import read_batches
from qtf_engines.onnx_session import OnnxSession


def test_the_three_commands_on_a_users_files(cli, project, monkeypatch):
    own = "--loss", "net.py:loss", "--metric", "net.py:accuracy", "--val-data", "val.npz"
    report = json.loads(cli("calibrate", "--model", "net.py:build", "--data", "net.py:batches", *own, "--json"))
    assert all(point[3] > 0 for point in report["findings"]["grid"])
    assert (report["demo"], 0 < report["scores"]["float"]["metric"] < 1) == (False, True)
    monkeypatch.chdir(project.parent)
    assert "gains no speed" in cli("qat", "--bits", 6, "--steps", 10, "--run", project / "qtf-run")
    manifest = json.loads(cli("export", "--trt", "--run", project / "qtf-run", "--json"))
    assert (manifest["bits"], manifest["inputs"]) == (6, [{"name": "input", "type": "float32", "shape": [8, 8]}])
    assert manifest["scores"]["ONNX Runtime"]["snr"] > 20
    assert "your own" in cli("demo", "--run", project / "qtf-run", fails=True)

    (project / "net.py").write_text(zoo.USER_FILE.replace("def build():", "def build():\n    torch.manual_seed(5)"))
    assert "have changed" in cli("export", "--run", project / "qtf-run", fails=True)


def test_an_npz_exports_a_batch_of_one_and_amax_files_go_both_ways(cli, project):
    plain = "calibrate", "--model", "net.py:build", "--data", "val.npz", "--no-search", "--no-outliers"
    cli(*plain, "--frames", 3, "--save-amax", "first.pth")
    cli(*plain, "--amax", "first.pth", "--save-amax", "second.pth")
    torch.testing.assert_close(torch.load("first.pth"), torch.load("second.pth"))
    narrow = {key: value / 3 if "input" in key else value for key, value in torch.load("first.pth").items()}
    torch.save(narrow, "narrow.pth")
    cli(*plain, "--amax", "narrow.pth")
    assert "has collapsed" in cli("export", fails=True)
    assert json.loads(cli("export", "--json", "--min-snr", 0))["inputs"][0]["shape"] == [1, 8]
    torch.save(nn.Linear(1, 1), "code.pth")
    assert "not a file of plain tensors" in cli(*plain, "--amax", "code.pth", fails=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--model", "net.py:biuld"), "Did you mean 'build'"),
        (("--model", "net.py"), "Name the function"),
        (("--model", "absent.py:build"), "There is no file"),
        (("--model", "net.py:batches"), "not a torch.nn.Module"),
        (("--model", "timm:no_such_model"), "timm cannot load"),
        (("--model", "net.py:build", "--keep-float", "head*"), "matches no layer"),
        (("--model", "net.py:build", "--max-drop", "0.01"), "use --min-snr"),
        (("--model", "net.py:build", "--metric", "net.py:accuracy"), "needs --val-data"),
        (("--model", "net.py:build", "--device", "cuda:99"), "no device 'cuda:99'"),
    ],
)
def test_mistakes_are_explained(cli, project, arguments, message):
    assert message in cli("calibrate", "--data", "val.npz", *arguments, fails=True)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.image, self.head = nn.Embedding(9, 16), nn.Linear(6, 16), nn.Linear(16, 3)

    def forward(self, sensors, tokens, temperature=1.0):
        hidden = self.image(sensors["left"] - sensors["right"]) + self.embed(tokens)
        logits = self.head(hidden) / temperature
        return {"logits": logits, "extra": (hidden, logits.argmax(1)), "nothing": None}


def two_input_batches(sizes):
    for size in sizes:
        sensors = {"left": torch.randn(size, 6), "right": torch.randn(size, 6)}
        yield {"sensors": sensors, "tokens": torch.randint(9, (size,)), "temperature": 2.0}


def test_nested_inputs_and_outputs_from_a_generator_with_a_short_last_batch(tmp_path):
    model = TwoInputs()
    before = copy.deepcopy(model.state_dict())
    calibrated = qtf.calibrate(model, two_input_batches([8, 8, 8, 3]))
    state = calibrated.model.snapshot()
    tuned = qtf.qat(calibrated, steps=8)
    exported = qtf.export(tuned, tmp_path)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    torch.testing.assert_close(calibrated.model.snapshot(), state, atol=0, rtol=0)

    batch = next(two_input_batches([8]))
    result = tuned(**batch)
    assert result["nothing"] is None
    assert snr(model(**batch)["logits"].detach(), result["logits"]) > 30
    arrays = {
        "sensors_left": batch["sensors"]["left"],
        "sensors_right": batch["sensors"]["right"],
        "tokens": batch["tokens"],
    }
    outputs = OnnxSession(exported.onnx)({name: value.numpy() for name, value in arrays.items()})
    assert list(outputs) == ["logits", "extra_0", "extra_1"]
    assert snr(result["logits"], outputs["logits"]) > 45


class Masked(nn.Linear):
    def forward(self, x, mask=None):
        raise NotImplementedError


X, MASK, LABELS = torch.ones(2, 3), torch.ones(2, 3, dtype=torch.bool), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("batch", "labelled", "inputs", "has_target"),
    [
        (X, False, 1, False),
        ([X, LABELS], False, 1, True),
        ((X, MASK), False, 2, False),
        ((X, X), True, 1, True),
        ((X, MASK, X), False, 2, True),
        (({"x": X, "mask": MASK}, LABELS), False, 2, True),
        ({"x": X, "mask": MASK, "labels": LABELS}, False, 2, True),
        ({"images": X.double().numpy(), "y": LABELS}, False, 1, True),
    ],
)
def test_inputs_are_told_from_targets(batch, labelled, inputs, has_target):
    ((call, target),) = read_batches([batch], Masked(3, 3), labelled=labelled)
    assert (len(call.args) + len(call.kwargs), target is not None) == (inputs, has_target)


def test_qat_that_harms_is_undone():
    data = [batch.call.args[0] for batch in zoo.batches("residual")]
    calibrated = qtf.calibrate(zoo.build("residual"), data[:4], val_data=data[4:])
    tuned = qtf.qat(calibrated, steps=5, lr=0.1)
    assert not tuned.report.training.kept
    assert tuned.report.scores["QAT"].snr < tuned.report.scores["searched"].snr
    assert torch.equal(tuned(data[0]), calibrated(data[0]))


def test_qat_follows_the_task_loss():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)), torch.randn(64, 4)
    data = [(part, model(part).detach() + 0.02) for part in x.split(8)]
    options = {"loss": nn.functional.mse_loss, "metric": lambda out, wanted: -nn.functional.mse_loss(out, wanted)}
    tuned = qtf.qat(qtf.calibrate(model, data[:4], val_data=data[4:], **options), steps=30, lr=1e-3)
    assert tuned.report.training.kept
    assert (tuned(x) - model(x)).mean() > 0.01


@pytest.mark.parametrize("budget", [{"min_snr": 30}, {"max_drop": 0.004}])
def test_a_budget_is_met_with_some_layers_still_quantized(budget):
    model = zoo.build("vit")
    data = [(batch.call.args[0], model(*batch.call.args).detach()) for batch in zoo.batches("vit", count=12)]
    options = {"val_data": data[6:], "metric": lambda out, wanted: -(out - wanted).abs().mean(), **zoo.PLAIN}
    loose, tight = (qtf.calibrate(model, data[:6], **options), qtf.calibrate(model, data[:6], **options, **budget))
    assert 0 < tight.report.int8_share < 1
    assert loose.report.scores["calibrated"].snr < 25 < 29 < tight.report.scores["calibrated"].snr


class Uncapturable(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList([nn.Linear(4, 8), nn.Linear(8, 2)])

    def forward(self, x):
        hidden = self.parts[0](x)
        return self.parts[1](hidden if hidden.sum() > 0 else -hidden)


def test_parts_of_an_uncapturable_model_are_offered_and_can_be_put_back():
    model, x = Uncapturable(), torch.randn(32, 4)
    with pytest.raises(qtf.QtfError, match=r"(?s)test_own_model\.py, line.*--submodule: parts\.0, parts\.1"):
        qtf.calibrate(model, x)
    expected = model(x[:1]).detach()
    model.parts[1] = qtf.calibrate(model, x, submodule="parts.1")
    model.parts[0] = qtf.calibrate(model, iter(x.split(1)), submodule="parts.0")
    assert 25 < snr(expected, copy.deepcopy(model)(x[:1]).detach()) < 100


def test_validation_data_that_calibrated_is_called_out():
    x = torch.randn(12, 4)
    notes = qtf.calibrate(nn.Linear(4, 2), x[:8].split(4), val_data=x[6:].split(2)).report.notes
    assert notes == ["NOT a held-out score: 2 validation samples are calibration samples too."]


def test_help_does_not_load_torch():
    check = "import sys, qtempfusion.cli; sys.exit('torch' in sys.modules or 'numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
