"""What runs on the vehicle: pre-processing, runners, decoding, and the engine's build and checks. No torch."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from qtf_engines.errors import QtfError

if TYPE_CHECKING:
    from qtf_engines.backends import load_runner
    from qtf_engines.boxes import Boxes
    from qtf_engines.detector import Detector
    from qtf_engines.frame import Poses

# Importing onnxruntime otherwise starts a telemetry thread, and a forked child then hangs at exit, joining it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["Boxes", "Detector", "Poses", "QtfError", "load_runner"]

# Imported on first use, which keeps `qtf --help` quick.
_HOMES = {"Boxes": "boxes", "Detector": "detector", "Poses": "frame", "load_runner": "backends"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
