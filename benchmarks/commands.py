"""Every command at a usual size and at ten times that, from the start of its process."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median

import qtempfusion as qtf
from benchmarks.common import Cost, Rows, command_cost, kept, timed
from benchmarks.deployment import stand_in, untrained_base
from qtempfusion.data.dataroot import Dataroot
from qtempfusion.workflow.opening import open_detector


def _cell(cost: Cost) -> str:
    return f"{cost.seconds:.1f} s ({cost.call_seconds:.1f}), {cost.megabytes / 1024:.2f} GB"


def commands(scratch: Path) -> Rows:
    shutil.rmtree(work := scratch / "commands", ignore_errors=True)
    tuning = kept(scratch / "commands-tuning", lambda path: qtf.simulate(path, scenes=44, frames=10, seed=106))
    lines = {
        "simulate, 40 frames": "simulate -o {own}/data --scenes {4} --frames 10 --seed 107",
        "pretrain, 10 steps": "pretrain --data {own}/data --steps {10} -o {own}/sqs",
        "train, 10 steps": "train --data {own}/data --steps {10} -o {own}/model",
        "calibrate, 32 frames": "calibrate --model tiny --data {tuning} --frames {32} --run {own}/run",
        "qat, 15 steps": "qat --steps {15} --run {own}/run",
        "export --trt": "export --trt --run {own}/run",
        "verify": "verify --run {own}/run",
        "bench, 5 frames": "bench --frames {5} --run {own}/run",
        "report": "report --run {own}/run",
        "infer, 40 frames": "infer --model tiny --data {own}/data -o {own}/results.json",
        "eval --results, 40 frames": "eval --results {own}/results.json --data {own}/data",
    }
    for label, line in lines.items():
        row = {"Command": label}
        for title, times in {"Usual": 1, "Ten times": 10}.items():
            words = (
                word.format(*range(0, 40 * times, times), own=work / title, tuning=tuning) for word in line.split()
            )
            row[title] = _cell(command_cost(list(words)))
        yield row
    asking = [sys.executable, "-m", "qtempfusion", "--help"]
    seconds = median(timed(lambda: subprocess.check_output(asking))[1] for _ in range(5))
    yield {"Command": "--help", "Usual": f"{seconds:.2f} s", "Ten times": ""}


def frames(scratch: Path) -> Rows:
    """Where a frame's time goes in `infer`, on full-size images."""
    path = kept(scratch / "wide", lambda path: qtf.simulate(path, scenes=1, frames=4, seed=108, image_width=1600))
    models = {"`tiny`": "tiny", "`base`": untrained_base(scratch), "BEVFusion": stand_in(scratch, "bevfusion")}
    data = Dataroot(path)
    for name, model in models.items():
        detector = open_detector(model).detector
        for sweeps in (1, detector.spec.lidar.sweeps):
            spec, parts = replace(detector.spec, lidar=replace(detector.spec.lidar, sweeps=sweeps)), []
            detector.reset()
            for sample in data.scenes[0].samples:
                frame, reading = timed(lambda sample=sample, spec=spec: data.frame(sample, spec))
                whole = timed(lambda frame=frame, detector=detector: detector(frame))[1]
                parts.append(
                    {"reading": reading, **detector.seconds, "network": whole - sum(detector.seconds.values())}
                )
            found = {f"{part}, ms": f"{1000 * median(own[part] for own in parts[1:]):.0f}" for part in parts[0]}
            yield {"Model": name, "Sweeps": str(sweeps)} | found
