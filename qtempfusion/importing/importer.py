"""`qtf import`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from qtempfusion.errors import QtfError
from qtempfusion.importing import det3d_onnx
from qtempfusion.importing.architectures import ARCHITECTURES
from qtempfusion.importing.metadata import list_differences
from qtempfusion.importing.names import module_names, their_key
from qtempfusion.importing.unpickling import get_state_dict, load_pickle
from qtempfusion.importing.weights import CLASS_BIAS, convert, fixed_buffers
from qtempfusion.models.checkpoint import Checkpoint, Provenance
from qtempfusion.models.detector import FusionDetector
from qtempfusion.models.parts import with_state
from qtempfusion.outputs import require_replaceable

_COUNTER = "num_batches_tracked"
_MOST_LISTED = 12


@dataclass(frozen=True)
class Imported:
    checkpoint: Path
    architecture: str
    unexpected_keys: list[str]
    """They belong to no module that the detector has, and were left out."""


def import_checkpoint(
    checkpoint: Path | str | Sequence[Path | str], output: Path | str, *, temporal: bool = False
) -> Imported:
    """Write another project's trained detector as a qtf checkpoint.

    Args:
        checkpoint: mmdetection3d's BEVFusion or CenterPoint-pillar `.pth` file, or the two `.onnx` files of NVIDIA's
            CenterPoint-voxel in either order.
        output: The checkpoint to write.
        temporal: Add the temporal state, with zero weights: the boxes stay the same until it is fine-tuned.
    """
    paths = [Path(checkpoint)] if isinstance(checkpoint, str | Path) else list(map(Path, checkpoint))
    output = Path(output)
    require_replaceable(output)
    unexpected: list[str] = []
    if len(paths) != 1 or paths[0].suffix.lower() == ".onnx":
        architecture = det3d_onnx.ARCHITECTURE
        model = det3d_onnx.read_centerpoint_voxel(paths)
    else:
        content = load_pickle(paths[0])
        state = get_state_dict(content)
        architecture = _recognise(state, paths[0])
        config = ARCHITECTURES[architecture][0]
        preamble = f"{paths[0]} looks like {architecture}, but"
        if differences := list_differences(content.get("meta"), config.spec, paths[0]):
            raise QtfError(
                f"{preamble} was trained with another configuration: {'; '.join(differences)}. Its boxes would be "
                "wrong. Import a checkpoint of the published configuration, or quantize your own module with "
                "`qtf calibrate --model FILE.py:FUNCTION`."
            )
        model = FusionDetector(config)
        unexpected = _load(model, state, preamble)
    provenance = Provenance(splits=("train",), origin=architecture)
    Checkpoint(_add_state(model) if temporal else model, provenance).save(output)
    return Imported(output, architecture, unexpected)


def _listed(keys: Iterable[str]) -> str:
    keys = list(keys)
    return ", ".join(keys[:_MOST_LISTED]) + f" and {len(keys) - _MOST_LISTED} more" * (len(keys) > _MOST_LISTED)


def _recognise(state: Mapping[str, Tensor], source: Path) -> str:
    for name, (_, marks) in ARCHITECTURES.items():
        if all(any(key.startswith(mark) for key in state) for mark in marks):
            return name
    modules = _listed(dict.fromkeys(key.partition(".")[0] for key in state)) or "none"
    raise QtfError(f"{source} is none of mmdetection3d's {', '.join(ARCHITECTURES)}. Its modules are: {modules}.")


def _load(model: FusionDetector, state: Mapping[str, Tensor], preamble: str) -> list[str]:
    """Returns the keys that can safely be left out."""
    modules, own = module_names(model.config), model.state_dict()
    keys = {their_key(key, modules): key for key in own if not key.endswith(_COUNTER)}
    needed = [*keys, *([CLASS_BIAS] if "head.class_embedding.weight" in own else [])]
    fixed = fixed_buffers(model.config.spec, model, modules)
    unexpected = [key for key in state if key not in needed and key not in fixed and not key.endswith(_COUNTER)]
    roots = {key.partition(".")[0] for key in needed} | {"img_backbone", "img_neck", "fusion_layer"}
    faults = {
        "Missing keys": [key for key in needed if key not in state],
        # Inside a module that we have, a further tensor means a further layer, and so other boxes.
        "Unexpected keys": [key for key in unexpected if key.partition(".")[0] in roots],
        "Made for another geometry": [key for key in fixed if key in state and not _same(state[key], fixed[key])],
        "Not finite": [key for key in needed if key in state and not state[key].isfinite().all()],
    }
    if not any(faults.values()):
        faults["Of another shape"] = [key for key, ours in keys.items() if not _copy(key, state, model, own[ours])]
    if problems := [f"{kind}: {_listed(found)}." for kind, found in faults.items() if found]:
        raise QtfError(" ".join([f"{preamble} differs from the published configuration.", *problems]))
    return unexpected


def _same(stored: Tensor, derived: Tensor) -> bool:
    return stored.shape == derived.shape and torch.allclose(stored.float(), derived.float(), rtol=1e-3, atol=1e-4)


def _copy(key: str, state: Mapping[str, Tensor], model: FusionDetector, into: Tensor) -> bool:
    try:
        value = convert(key, state, model)
    except (RuntimeError, IndexError):
        return False
    if value.shape == into.shape:
        into.copy_(value)
    return value.shape == into.shape


def _add_state(model: FusionDetector) -> FusionDetector:
    temporal, weights = FusionDetector(with_state(model.config)), model.state_dict()
    if model.fusion:
        key = "fusion.mix.conv.weight"
        weights[key] = F.pad(weights[key], (0, 0, 0, 0, 0, model.config.bev.channels))
    temporal.load_state_dict(temporal.state_dict() | weights)
    return temporal
