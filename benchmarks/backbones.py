"""Noise and calibration time on pretrained image backbones."""

import os
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor, nn

import qtempfusion as qtf
from benchmarks import peers
from benchmarks.common import (
    CALIBRATION,
    RESNET_50,
    SCORED,
    SWIN_T,
    UNTUNED,
    VIT_S,
    Rows,
    backbone,
    export_without_limits,
    onnx_logits,
    snr,
    timed,
    torch_logits,
)
from qtempfusion.workflow.quantized import Quantized

_Result = tuple[str, Tensor, float, float]
"""The tool, its logits, its int8 share and the seconds that it took to calibrate."""


def noise(scratch: Path) -> Rows:
    """QTF_BENCHMARK_MODELS may name other timm models, separated by commas."""
    chosen = os.environ.get("QTF_BENCHMARK_MODELS")
    for name in chosen.split(",") if chosen else (VIT_S, SWIN_T, RESNET_50, *UNTUNED):
        model, images = backbone(name)
        reference = torch_logits(model, images[SCORED])
        for tool in (_peers, _ours):
            for label, logits, share, seconds in tool(model, images, scratch):
                yield {
                    "Model": name.split(".")[0],
                    "Tool": label,
                    "SNR dB": f"{snr(reference, logits):.1f}",
                    "int8 share": f"{share:.1%}",
                    "Seconds": f"{seconds:.1f}",
                }


def _exported(quantized: Quantized, scratch: Path) -> Path:
    return export_without_limits(quantized, scratch / "deploy", baselines=False).onnx


def _ours(model: nn.Module, images: Tensor, scratch: Path) -> Iterator[_Result]:
    settings = {"qtf max-min": {"search": False, "outliers": False}, "qtf --no-search": {"search": False}, "qtf": {}}
    for label, options in settings.items():
        quantized, seconds = timed(lambda options=options: qtf.calibrate(model, images[CALIBRATION], **options))
        path = _exported(quantized, scratch)
        yield label, onnx_logits(path, images[SCORED]), peers.onnx_int8_share(path), seconds


def _peers(model: nn.Module, images: Tensor, scratch: Path) -> Iterator[_Result]:
    """The ONNX tools' times leave out the export of the float model that they need first."""
    data, path = images[CALIBRATION], scratch / "peer.onnx"
    source = peers.float_onnx(model, images[:1], scratch / "float.onnx")
    transformer = any(isinstance(module, nn.LayerNorm) for module in model.modules())
    for label, work in {
        "onnxruntime": lambda: peers.with_onnxruntime(source, data, path),
        "NNCF": lambda: peers.with_nncf(source, data, path, transformer=transformer),
    }.items():
        _, seconds = timed(work)
        yield label, onnx_logits(path, images[SCORED]), peers.onnx_int8_share(path), seconds
    for label, config in peers.MODELOPT.items():
        simulated, seconds = timed(lambda c=config: peers.with_modelopt(model, c, lambda m: torch_logits(m, data)))
        yield label, torch_logits(simulated, images[SCORED]), peers.modelopt_int8_share(simulated, data[:1]), seconds


def six_bits(scratch: Path) -> Rows:
    model, images = backbone(VIT_S)
    reference = torch_logits(model, images[SCORED])
    plain = qtf.calibrate(model, images[CALIBRATION], bits=6, search=False, outliers=False)
    default = qtf.calibrate(model, images[CALIBRATION], bits=6)
    for label, quantized in {"max-min": plain, "calibrate": default, "calibrate, qat": qtf.qat(default)}.items():
        logits = onnx_logits(_exported(quantized, scratch), images[SCORED])
        yield {
            "ViT-S at W6A6": label,
            "Top-1 agreement": f"{(logits.argmax(1) == reference.argmax(1)).float().mean():.1%}",
            "SNR dB": f"{snr(reference, logits):.1f}",
            "Quantized share": f"{quantized.report.int8_share:.1%}",
        }
