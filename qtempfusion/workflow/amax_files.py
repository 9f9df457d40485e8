"""Files of pytorch-quantization's `_amax` ranges."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from qtempfusion.errors import QtfError
from qtempfusion.importing.unpickling import is_inert, load_pickle
from qtempfusion.outputs import AMAX_MARKER, OutputKind, require_replaceable
from qtempfusion.workflow.quantized import Quantized
from qtf_calibration.amax import amax_state
from qtf_engines.files import staged


def read_amax(source: Any) -> Mapping[str, Tensor]:
    """A state dict, or the file that `torch.save`, modelopt's `save` or safetensors wrote. No code in it is run."""
    state = source
    if isinstance(source, str | Path):
        message = f"{source} is not a file of plain tensors. Save `model.state_dict()` to it."
        try:
            state = load_file(source) if Path(source).suffix.lower() == ".safetensors" else load_pickle(Path(source))
        except SafetensorError as error:
            raise QtfError(message) from error
        if is_inert(state):
            raise QtfError(message)
    if not isinstance(state, Mapping):
        raise QtfError(f"{source} holds a {type(state).__name__}, not a state dict.")
    wrapper_keys = ("model_state_dict", "state_dict", "model")
    return next((state[key] for key in wrapper_keys if isinstance(state.get(key), Mapping)), state)


def save_amax(quantized: Quantized, path: Path | str) -> None:
    """Write ranges that pytorch-quantization loads with `strict=False`: safetensors by suffix, else `torch.save`."""
    path, state = Path(path), amax_state(quantized.model)
    require_replaceable(path, OutputKind.RANGES, vars(quantized.sources).values())
    with staged(path) as temporary_path:
        if path.suffix.lower() == ".safetensors":
            temporary_path.write_bytes(save(state, {"generator": AMAX_MARKER}))
        else:
            archive = temporary_path.with_name(f"{AMAX_MARKER}.pth")  # torch names the entries after the file
            torch.save(state, archive)
            archive.replace(temporary_path)
