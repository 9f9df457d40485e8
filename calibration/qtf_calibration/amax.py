"""pytorch-quantization's `_amax` state, which modelopt spells without the quantizer's leading underscore."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from qtf_calibration.errors import CalibrationError
from qtf_calibration.model import QuantizedModel
from qtf_calibration.modules import Layer
from qtf_calibration.ranges import RangeMethod, Ranges, max_min
from qtf_calibration.signature import Tensors
from qtf_calibration.statistics import Statistics
from qtf_calibration.windows import Window

_KEY = re.compile(r"(?:module\.)?(?:(.*)\.)?_?(input|weight)_quantizer\._amax")
_TRANSFORM_KEY = re.compile(r".*_quantizer\.(?:\d+\.)?_(?:pre_quant_scale|bias_value)")
"""modelopt scales or shifts a tensor by these buffers, and its `_amax` is the range of the result."""


def ranges_from_amax(model: QuantizedModel, state: Mapping[str, Tensor]) -> RangeMethod:
    """Layers that `state` does not mention get max-min."""
    if transform_key := next((key for key in state if _TRANSFORM_KEY.fullmatch(str(key))), None):
        raise CalibrationError(
            f"The amax state has {transform_key}, so its ranges are for scaled or shifted tensors (as in SmoothQuant "
            "and AWQ), not for this model's. Calibrate the original float model without amax, which computes "
            "per-channel scales too, or save the ranges from modelopt's INT8_DEFAULT_CFG."
        )
    matches = [match for key in state if (match := _KEY.fullmatch(str(key)))]
    if invalid_key := next((match.string for match in matches if not isinstance(state[match.string], Tensor)), None):
        raise CalibrationError(f"{invalid_key} is not a tensor. Save `model.state_dict()` as the amax state.")
    found = {(match[1] or "model", match[2]): state[match.string] for match in matches}
    names = {layer.name for layer in model.layers}
    found = {key: value.detach().float().to(model.device) for key, value in found.items() if key[0] in names}
    if not found:
        raise CalibrationError(
            f"No _amax entry names a layer of this model. Expected keys like {min(names)}._input_quantizer._amax."
        )
    for (name, role), value in found.items():
        if not (value.isfinite() & (value >= 0)).all() or (role == "input" and value.numel() > 1):
            raise CalibrationError(f"The {role} _amax of {name} is negative, not finite, or per channel for an input.")
    limits = {
        layer: _weight_limits(layer, found[layer.name, "weight"])
        for layer in model.layers
        if (layer.name, "weight") in found
    }

    def method(model: QuantizedModel, statistics: Statistics) -> Ranges:
        windows = dict(max_min(model, statistics).windows)
        for quantizer in model.quantizers:
            if given := [found[unit.name, "input"].max() for unit in quantizer.units if (unit.name, "input") in found]:
                windows[quantizer] = Window.symmetric(torch.stack(given).max().expand_as(quantizer.ratio))
        return Ranges(windows, weight_limits=limits)

    return method


def _weight_limits(layer: Layer, amax: Tensor) -> Tensor:
    """Their ranges are for the weight before BatchNorm was folded into it."""
    gain = layer.folded_gain.abs()
    if layer.was_transposed:
        return layer.row_limits((amax.max() * gain).view_as(layer.weight_scale))
    if amax.numel() not in (1, len(gain)) or (amax.ndim and amax.numel() != len(amax)):
        raise CalibrationError(f"The weight _amax of {layer.name} is neither one value nor one per output channel.")
    return (amax.flatten() * gain).view_as(layer.weight_scale)


def amax_state(model: QuantizedModel) -> Tensors:
    """Ranges for the original float model. They cannot hold per-channel ratios, so they cover the widest channel."""
    state = {}
    for layer in model.layers:
        if layer.kept_float or "#" in layer.name:
            continue
        quantizer, stem = layer.quantizer, "" if layer.name == "model" else f"{layer.name}."
        reach = quantizer.ratio * quantizer.scale * (quantizer.top + quantizer.zero_point.abs())
        limits = layer.row_limits(layer.weight) if quantizer.is_balanced else layer.weight_scale * quantizer.top
        gain = layer.folded_gain.abs().clamp(min=1e-12)
        unfolded = (
            (layer.weight.abs().amax(dim=(2, 3)).flatten() / gain).max()
            if layer.was_transposed
            else limits.flatten() / gain
        )
        shape = () if layer.was_transposed else (-1, 1, *[1] * len(layer.operation.kernel))
        state[f"{stem}_input_quantizer._amax"] = reach.max().cpu()
        state[f"{stem}_weight_quantizer._amax"] = unfolded.view(shape).cpu()
    return state
