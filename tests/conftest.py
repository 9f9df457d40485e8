import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

import qtempfusion as qtf
import zoo
from qtempfusion.data.dataroot import Dataroot
from qtempfusion.models.presets import preset

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("QTF_TEST_DATA"):
        pytest.skip("QTF_TEST_DATA is not set")
    return Path(os.environ["QTF_TEST_DATA"])


@pytest.fixture(scope="session")
def stand_in(real_data, tmp_path_factory):
    """A checkpoint in the layout that mmdetection3d publishes, with seeded weights."""
    folder = tmp_path_factory.mktemp("published")

    @cache
    def make(model, *flags):
        path = folder / f"{model}{''.join(flags)}.pth"
        subprocess.run([sys.executable, real_data / "mmdet3d/make_checkpoint.py", model, path, *flags], check=True)
        return path

    return make


@pytest.fixture(scope="session")
def drive_path(tmp_path_factory):
    return qtf.simulate(tmp_path_factory.mktemp("data") / "a drivé", scenes=5, frames=4, seed=4)


@pytest.fixture(scope="session")
def short_drive(tmp_path_factory):
    return qtf.simulate(tmp_path_factory.mktemp("short") / "data", scenes=1, frames=2, seed=5)


@pytest.fixture
def small(tmp_path):
    """A dataroot that the test may change."""
    return qtf.simulate(tmp_path / "small", scenes=1, frames=2, image_width=64)


@pytest.fixture(scope="session")
def micro():
    """A checkpoint of a very small detector."""
    return Path(__file__).parent / "stored/format-2/checkpoint.safetensors"


@pytest.fixture(scope="session")
def drive(drive_path):
    return Dataroot(drive_path)


@pytest.fixture(scope="session")
def spec():
    return preset("tiny").spec


@pytest.fixture(scope="session")
def deployed(drive_path, tmp_path_factory):
    """The built-in detector's deploy folder for a vehicle, inside its run folder."""
    run = tmp_path_factory.mktemp("deployed")
    return qtf.export(qtf.calibrate(data=drive_path, run=run, frames=8, search=False), target="jetpack-6").folder


@pytest.fixture
def own_deployed(deployed, tmp_path):
    return shutil.copytree(deployed, tmp_path / "deploy")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder, with a user's model and data."""
    folder = tmp_path / "my project"
    folder.mkdir()
    (folder / "neighbour.py").write_text("WIDTH = 32")
    (folder / "net.py").write_text(zoo.USER_FILE, "utf-8-sig", newline="\r\n")
    x = np.random.default_rng(0).normal(size=(40, 8))
    np.savez(folder / "val.npz", input=x, labels=x[:, :4].argmax(1))
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs `qtf ARGS` in this process. Returns stdout, or with `fails` the error message."""
    from qtempfusion.cli import main

    def run(*args, fails=False):
        monkeypatch.setattr("sys.argv", ["qtf", *map(str, args)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        assert bool(stop.value.code) == fails, stop.value.code
        return str(stop.value.code) if fails else capsys.readouterr().out

    return run
