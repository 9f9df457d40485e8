"""Runs the benchmarks, and prints each as a Markdown table. The photos are read from QTF_TEST_DATA."""

import argparse
import logging
import os
import tempfile
import warnings
from importlib import import_module
from pathlib import Path

from qtempfusion.progress import console

SECTIONS = {
    "trained": "trained:measure_stages",
    "trained-quick": "trained:measure_quick_calibration",
    "engines": "engines:measure_engines",
    "noise": "backbones:noise",
    "six-bits": "backbones:six_bits",
    "quick-calibration": "speed:quick_calibration",
    "memory": "speed:memory",
    "qat-step": "speed:qat_step",
    "coverage": "coverage:coverage",
    "world": "detector:world",
    "detector": "detector:accuracy",
    "ablation": "detector:ablation",
    "imported": "deployment:imported",
    "targets": "deployment:targets",
    "arithmetic": "deployment:arithmetic",
    "host": "host:host",
    "tables": "host:tables",
    "camera-drift": "host:camera_drift",
    "endurance": "deployment:endurance",
    "rasterizer": "splatting:rasterizer",
    "pretraining": "splatting:pretraining",
    "sqs-occupancy": "transfer:occupancy",
    "sqs-detection": "transfer:detection",
    "sqs-int8": "transfer:int8",
    "sqs-cost": "transfer:cost",
    "fusion": "fusion:table",
    "opening": "scale:opening",
    "workers": "scale:workers",
    "scoring": "scale:scoring",
    "commands": "commands:commands",
    "frames": "commands:frames",
    "gpu": "gpu:commands",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; all by default")
    parser.add_argument("--scratch", help="keep data and trained models here, so that a long run can be resumed")
    options = parser.parse_args()
    sections = options.sections or SECTIONS
    if unknown := set(sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    console.quiet = True
    with tempfile.TemporaryDirectory(prefix="qtf-benchmarks-") as temporary:
        (scratch := Path(options.scratch or temporary).absolute()).mkdir(parents=True, exist_ok=True)
        os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
        for section in sections:
            module, function = SECTIONS[section].split(":")
            print(f"\n## {section}\n")
            for index, row in enumerate(getattr(import_module(f"benchmarks.{module}"), function)(scratch)):
                if index == 0:
                    print("|", " | ".join(row), "|\n|" + "---|" * len(row))
                print("|", " | ".join(row.values()), "|", flush=True)


if __name__ == "__main__":
    main()
