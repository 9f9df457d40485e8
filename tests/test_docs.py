"""The manual's commands and examples, run in order on small stand-ins for what they name."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import qtempfusion as qtf
from qtempfusion.models.configuring import configure

ROOT = Path(__file__).parent.parent
PAGES = {path.stem: path for path in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md"))}
SMALLER = {
    "calibrate": "--frames 2",
    "qat": "--steps 2",
    "pretrain": "--steps 1 --gaussians 64",
    "train": "--steps 1 --batch-size 2",
    "simulate": "--scenes 2 --frames 1 --image-width 64",
}
STAND_INS = {
    "/data/drives": "/data/nuscenes",
    "/data/nuscenes": "data",
    "scene-0103": "sim-3-0000",
    "--preset base": "--preset tiny",
    "--device tensorrt": "--device cpu",
}
QUICK = [("detector", "datasets", "deploy"), ("training",), ("own-model",)]
SLOW = [("README",), ("published",)]


def blocks(page, language=""):
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)
    return [text for kind, text in found if kind == language]


def commands(page):
    text = "".join(blocks(page)).replace("\\\n", "")
    for named, small in STAND_INS.items():
        text = text.replace(named, small)
    return list(map(shlex.split, re.findall(r"^(?:qtf|torchrun) .*", text, re.MULTILINE)))


def test_every_page_with_commands_is_run():
    assert set(filter(commands, PAGES)) == {page for pages in QUICK + SLOW for page in pages}


@pytest.mark.parametrize("pages", [*QUICK, *(pytest.param(own, marks=pytest.mark.slow) for own in SLOW)], ids="-".join)
def test_the_commands_run(cli, project, micro, request, pages):
    qtf.simulate("data", scenes=5, frames=2, seed=3, image_width=64)
    shutil.copy(micro, "my.safetensors")
    shutil.copy("val.npz", "samples.npz")
    if "published" in pages:
        shutil.copy(request.getfixturevalue("stand_in")("centerpoint-pillar"), "bevfusion_lidar-cam_voxel0075.pth")
    for program, *words in (line for page in pages for line in commands(page)):
        words += next((SMALLER[word] for word in words if word in SMALLER), "").split()
        if "published" in pages and words[0] == "export":  # the untrained stand-in is under the default limits
            words += ["--min-agreement=0", "--min-snr=0"]
        if program == "torchrun":
            subprocess.run([Path(sys.executable).with_name(program), "--standalone", *words], check=True)
        else:
            assert cli(*words)
        assert "-o" not in words or Path(words[words.index("-o") + 1]).exists()


def test_the_python_example_builds_an_engine(project):
    exec(*blocks("own-model", "python"), {})
    assert (project / "deploy/model.engine").is_file()


def test_the_configuration_example_is_valid(tmp_path):
    (tmp_path / "my.toml").write_text(*blocks("training", "toml"))
    assert configure(tmp_path / "my.toml").spec.grid.cell_size == pytest.approx(0.8)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^:)#]*)#?([\w-]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / (file or PAGES[page].name)
        assert target.exists(), file
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], file
