import json
import re
import shutil
from collections import OrderedDict
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import qtempfusion as qtf
from edits import edit_table

MARKUP = "<script>alert(1)</script> $\\x$ &amp; ../é"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += f" {data}"


@pytest.fixture
def run(deployed, tmp_path):
    return shutil.copytree(deployed.parent, tmp_path / "run")


def test_the_page_opens_with_the_verdict_and_needs_no_other_file(cli, run):
    cli("report", "--run", run)
    page, scores = Page(run / "report.html"), json.loads((run / "deploy/manifest.json").read_text())["scores"]
    verdict = page.text.partition("Stage scores")[0]
    assert f"Accuracy kept {scores['ONNX Runtime']['metric'] / scores['float']['metric']:.1%}" in verdict
    assert "Share in int8 100.0%" in verdict
    assert "ran and passed Not verified: " in verdict
    assert f"int8 against float {scores['ONNX Runtime']['agreement']:.3f} agreement" in verdict.partition("Accuracy")[0]
    assert f"fp16 {scores['fp16']['agreement']:.4f}" in verdict
    assert re.search(r"Model: the built-in tiny detector. Data: a drivé. Calibrated on \S{10} with qtf 0.4", verdict)
    assert "construction_vehicle" in page.text
    assert "The search was not run." in page.text
    assert len(page.links) >= 6
    assert all(link.startswith("data:image/") for link in page.links)


def test_an_export_that_is_stale_or_broken_is_not_called_verified(run, drive_path):
    with (run / "deploy/trtexec.sh").open("a") as file:
        file.write("#")
    assert "Failed First in files, at trtexec.sh" in Page(qtf.report(run)).text
    qtf.calibrate(data=drive_path, run=run, frames=2, search=False)
    text = Page(qtf.report(run)).text
    assert "Not verified The run has changed since its export" in text
    assert "ONNX Runtime" not in text


def test_scene_names_stay_text_and_inside_their_folder(cli, small, micro, tmp_path):
    edit_table(small, "scene", lambda rows: [row | {"name": MARKUP} for row in rows])
    run = qtf.calibrate(micro, small, run=tmp_path / "run").run
    page = Page(qtf.report(run))
    assert MARKUP in page.text
    assert "script" not in page.tags
    assert "held out from calibration" in page.text
    cli("infer", "--model", run, "--data", small, "-o", tmp_path / "out.json", "--show")
    assert [path.read_bytes()[:4] for path in (tmp_path / "out.json.pictures").iterdir()] == [b"\x89PNG"] * 2


def test_layer_names_stay_text(tmp_path):
    name, x = MARKUP.replace(".", ""), torch.randn(6, 8, 4)
    model = nn.Sequential(OrderedDict([(name, nn.Linear(4, 8)), (f"b{name}", nn.Linear(8, 2))]))
    quantized = qtf.qat(qtf.calibrate(model, list(x[:4]), val_data=list(x[4:]), keep_float="<*"), steps=2)
    page = Page(qtf.report(quantized, tmp_path / "page.html"))
    assert "In float: <script>alert(1)</script>" in page.text
    assert "script" not in page.tags
    assert len(page.links) == 4


def test_a_collapsed_model_does_not_open_green(deployed, tmp_path):
    quantized = qtf.load(deployed.parent)
    quantized.run = None
    quantized.report.scores["calibrated"].agreement = 0.01
    text = qtf.report(quantized, tmp_path / "page.html").read_text().partition("Stage scores")[0]
    assert '<b class="failed">Collapsed: 0.010 agreement' in text
    assert '<b class="ok">' not in text
