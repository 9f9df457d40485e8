"""The commands that use CUDA, through their Python calls. No accuracy is measured here."""

import shutil
from collections.abc import Callable
from pathlib import Path

import torch

import qtempfusion as qtf
from benchmarks.common import Rows, kept, timed
from benchmarks.deployment import stand_in
from qtempfusion.models.configuring import configure
from qtf_engines.files import write_json

_STEPS = 50


def _cost(work: Callable[[], object]) -> str:
    torch.cuda.reset_peak_memory_stats()
    seconds = timed(work)[1]
    return f"{seconds:.0f} s, {torch.cuda.max_memory_allocated() / 2**30:.1f} GB"


def commands(scratch: Path) -> Rows:
    if not torch.cuda.is_available():
        return
    data = kept(scratch / "gpu-data", lambda path: qtf.simulate(path, scenes=6, frames=8, seed=109, image_width=800))
    shutil.rmtree(work := scratch / "gpu", ignore_errors=True)
    write_json(work / "base.json", {"preset": "base", "camera": {"encoder": {"pretrained": False}}})
    qtf.train(data, work / "warm-up", steps=2)
    for name, preset in {"tiny": "tiny", "base": work / "base.json", "bevfusion": None}.items():
        yield {"Model": name} | _row(data, work / name, preset and configure(preset), scratch)


def _row(data: Path, folder: Path, preset: object, scratch: Path) -> dict[str, str]:
    """Without a preset it is the imported model, which has no pre-training and learns from two frames a step."""
    start = {"preset": preset} if preset else {"init": stand_in(scratch, folder.name), "batch_size": 2}
    model, run = folder / "model", folder / "run"
    return {
        "pretrain": _cost(lambda: qtf.pretrain(data, folder / "sqs", preset=preset, steps=_STEPS)) if preset else "",
        "train": _cost(lambda: qtf.train(data, model, steps=_STEPS, **start)),
        "calibrate": _cost(lambda: qtf.calibrate(model, data, run=run)),
        "qat": _cost(lambda: qtf.qat(run, steps=_STEPS)),
        "eval": _cost(lambda: qtf.evaluate(data, model=model)),
    }
