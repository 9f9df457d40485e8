"""What `qtf demo` adds to the three steps."""

from pathlib import Path

from qtempfusion.errors import as_qtf_errors
from qtempfusion.outputs import save_picture
from qtempfusion.reporting.frames import frame_figure
from qtempfusion.workflow.detector_task import DetectorTask
from qtempfusion.workflow.opening import open_detector
from qtempfusion.workflow.quantized import Quantized


@as_qtf_errors()
def draw_detections(quantized: Quantized, deploy: Path, path: Path) -> Path:
    """What the exported ONNX file finds at the end of the first test scene."""
    assert isinstance(quantized.task, DetectorTask)
    data, scene = quantized.task.data, quantized.task.roles.test[0]
    detector = open_detector(deploy).detector
    for sample in scene.samples:
        found = detector(frame := data.frame(sample, detector.spec))
    title = f"int8 ONNX detections in the simulated scene {scene.name}"
    save_picture(frame_figure(data, sample, frame, {"int8": found}, detector.spec, title), path)
    return path
