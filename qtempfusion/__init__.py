"""From a camera-LiDAR 3D detector, or any PyTorch model, to a verified int8 TensorRT engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qtempfusion.errors import QtfError

if TYPE_CHECKING:
    from qtempfusion.deploying.checks import bench, verify
    from qtempfusion.deploying.export import export
    from qtempfusion.importing.importer import import_checkpoint
    from qtempfusion.reporting.page import report
    from qtempfusion.simulator.dataset import simulate
    from qtempfusion.sqs.pretrain import pretrain
    from qtempfusion.training.trainer import train
    from qtempfusion.workflow.amax_files import save_amax
    from qtempfusion.workflow.calibrate import calibrate
    from qtempfusion.workflow.evaluation import evaluate
    from qtempfusion.workflow.inference import infer
    from qtempfusion.workflow.qat import qat
    from qtempfusion.workflow.run import load
    from qtf_engines import Detector, Poses, load_runner

__version__ = "0.4.0"

__all__ = [
    "Detector",
    "Poses",
    "QtfError",
    "bench",
    "calibrate",
    "evaluate",
    "export",
    "import_checkpoint",
    "infer",
    "load",
    "load_runner",
    "pretrain",
    "qat",
    "report",
    "save_amax",
    "simulate",
    "train",
    "verify",
]

# Imported on first use: torch takes seconds, which `qtf --help` must not. The rest are the runtime's.
_HOMES = {
    "bench": "deploying.checks",
    "calibrate": "workflow.calibrate",
    "evaluate": "workflow.evaluation",
    "export": "deploying.export",
    "import_checkpoint": "importing.importer",
    "infer": "workflow.inference",
    "load": "workflow.run",
    "pretrain": "sqs.pretrain",
    "qat": "workflow.qat",
    "report": "reporting.page",
    "save_amax": "workflow.amax_files",
    "simulate": "simulator.dataset",
    "train": "training.trainer",
    "verify": "deploying.checks",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}" if name in _HOMES else "qtf_engines"), name)
