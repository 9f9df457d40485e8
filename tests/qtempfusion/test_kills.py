import json
import random
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import killing
import qtempfusion as qtf
from qtempfusion.archive import read_archive
from qtempfusion.workflow.sources import fingerprint
from qtf_engines.deployment import Deployment
from qtf_engines.files import sha256


@pytest.mark.parametrize("command", ["train", "qat"])
def test_a_run_that_is_killed_in_mid_epoch_resumes_to_the_same_weights(drive_path, micro, tmp_path, command):
    if command == "train":
        arguments, result, unfinished = ["--init", micro, "--data", drive_path, "-o", "out"], "out", "out.resume"
    else:
        arguments, result, unfinished = ["--run", "run"], "run/qat.safetensors", "run/qat.resume"
    arguments = [command, *arguments, "--steps", 14, "--batch-size", 1]
    qtf.calibrate(micro, drive_path, frames=2, search=False, run=tmp_path / "whole/run")
    whole, broken = tmp_path / "whole", shutil.copytree(tmp_path / "whole", tmp_path / "broken")
    changes = killing.run(arguments, whole)[2]
    assert killing.run(arguments, broken, change=changes * 2 // 3)[0] == -signal.SIGKILL
    assert 8 < len(read_archive(broken / unfinished, "training state")[0]["losses"]) < 14
    code, _, left = killing.run(arguments, broken)
    assert (code, left < changes * 2 // 3, (broken / unfinished).exists()) == (0, True, False)
    torch.testing.assert_close(load_file(broken / result), load_file(whole / result), atol=0, rtol=0)
    kind = "checkpoint" if command == "train" else "quantized model"
    actual, expected = (read_archive(directory / result, kind)[0] for directory in (broken, whole))
    assert actual | {"directory": None} == expected | {"directory": None}


def deployed(path):
    """A folder may be half replaced, as long as it is refused and its files are then seen to have changed."""
    try:
        qtf.Detector.load(path, "cpu")
    except qtf.QtfError:
        return None
    return None if Deployment(path).changed_files() else sha256(path / "model.onnx")


def tree(path):
    return str(sorted((item.relative_to(path), sha256(item)) for item in path.rglob("*") if item.is_file()))


def stored_run(path):
    return fingerprint(qtf.load(path).model.state()), json.loads((path / "report.json").read_text())["format"]


COMMANDS = {
    "simulate -o out --scenes 2 --frames 1 --image-width 64": ("out", tree),
    "pretrain --data data -o out --steps 3 --gaussians 64": ("out", sha256),
    "train --data data -o out --steps 3 --init model": ("out", sha256),
    "import published.pth -o out": ("out", sha256),
    "infer --model model --data data -o earlier.json": ("earlier.json", sha256),
    "calibrate --model model --data data --run run --bits 7 --no-search": ("run", stored_run),
    "qat --run run --steps 3": ("run", stored_run),
    "export --run run --precision fp32 --no-baselines --trt": ("run/deploy", deployed),
    "report --run unexported -o earlier.html": ("earlier.html", sha256),
}


@pytest.fixture(scope="module")
def earlier(short_drive, micro, tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    quantized = qtf.calibrate(micro, short_drive, search=False, run=folder / "run")
    shutil.copytree(folder / "run", folder / "unexported")
    qtf.export(quantized, baselines=False)
    for name in ("earlier.json", "earlier.html"):
        (folder / name).write_text("earlier")
    (folder / "data").symlink_to(short_drive)
    (folder / "model").symlink_to(micro)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("line", COMMANDS)
def test_twenty_kills_leave_the_earlier_result_the_new_one_or_none(earlier, tmp_path, request, line):
    """Ten at a random time, and since those seldom meet a write, ten at a random change to the files."""
    (name, look), arguments, rng = COMMANDS[line], line.split(), random.Random(0)
    if "import" in arguments:
        arguments[1] = request.getfixturevalue("stand_in")("centerpoint-pillar")

    def attempt(**kill):
        shutil.rmtree(folder := tmp_path / "attempt", ignore_errors=True)
        return folder, killing.run(arguments, shutil.copytree(earlier, folder, symlinks=True), **kill)

    def result(folder):
        return look(folder / name) if (folder / name).exists() else None

    folder, (code, seconds, changes) = attempt()
    allowed = {result(earlier), new := result(folder), *([None] if look is deployed else [])}
    assert (code, new is None) == (0, False)
    kills = [{"seconds": rng.uniform(0, seconds)} for _ in range(10)] + [
        {"change": rng.randint(1, changes)} for _ in range(10)
    ]
    codes = []
    for kill in kills:
        folder, (code, *_) = attempt(**kill)
        codes.append(code)
        assert result(folder) in allowed, kill
    assert codes.count(-signal.SIGKILL) >= 12
    if not Path(folder, "out").exists():
        assert (killing.run(arguments, folder)[0], result(folder)) == (0, new)
