"""Choosing the device that PyTorch computes on."""

import os
from collections.abc import Mapping

import torch
from torch import Tensor

from qtempfusion.errors import QtfError
from qtf_calibration import ranks


def pick_device(name: str | None) -> torch.device:
    """None is CUDA where there is one. Under `torchrun`, `cuda` is the GPU of this process's local rank."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
    except RuntimeError as error:
        raise QtfError(f"'{name}' is not a device. Use cpu, cuda or cuda:N.") from error
    if device.type != "cpu" and (device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count()):
        raise QtfError(f"PyTorch finds no device '{device}' here. Use --device cpu.")
    if device.type == "cuda":
        # By default cuDNN keeps 10 bits of a float's 23, which moves the float reference's boxes by centimetres.
        torch.backends.cudnn.allow_tf32 = False
        if ranks.size() > 1:
            torch.cuda.set_device(device)
    return device


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())


def moved(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    return {name: tensor.to(device) for name, tensor in tensors.items()}
