"""Models of other families, for which qtf holds no code."""

from pathlib import Path

import torch
import torchvision
from torch import nn
from transformers import DetrForObjectDetection

import qtempfusion as qtf
from benchmarks.common import Rows, backbone, export_without_limits, photos


def _segmentation() -> nn.Module:
    """Its weights are random, with BatchNorm fitted to the photos."""
    torch.manual_seed(0)
    model = torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(weights=None, weights_backbone=None)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(photos()[-16:])
    return model


MODELS = {
    "ConvNeXt-T": lambda: backbone("convnext_tiny.fb_in1k")[0],
    "MobileNetV3-L": lambda: backbone("mobilenetv3_large_100.ra_in1k")[0],
    "DeepLabV3 (torchvision, untrained)": _segmentation,
    "DETR (Hugging Face)": lambda: DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50"),
}


def coverage(scratch: Path) -> Rows:
    images = photos()
    for name, build in MODELS.items():
        quantized = qtf.calibrate(build(), images[:32], val_data=images[64:128])
        exported = export_without_limits(quantized, scratch / "deploy", trt=True, baselines=False)
        scores = exported.report.scores
        yield {
            "Model": name,
            "Max-min dB": f"{scores['max-min'].snr:.1f}",
            "ONNX dB": f"{scores['ONNX Runtime'].snr:.1f}",
            "Quantized share": f"{exported.report.int8_share:.1%}",
            "int8 in the plan": f"{exported.manifest['engine']['plan']['int8_share']:.1%}",
        }
