"""Models and functions that are named by a string."""

import hashlib
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from qtempfusion.errors import QtfError, unknown
from qtempfusion.models.checkpoint import TINY, Checkpoint

_TIMM = "timm:"
_FUNCTION = re.compile(r"(?P<file>.+\.py):(?P<name>\w+)", re.IGNORECASE)


def names_function(source: object) -> bool:
    return isinstance(source, str) and _FUNCTION.fullmatch(source) is not None


def get_source_path(source: str) -> Path:
    """Return the file or directory that `source` names, without a function's name."""
    match = _FUNCTION.fullmatch(source)
    return Path(match["file"] if match else source)


def anchored(source: str) -> str:
    """`source` as it can be found from any working directory."""
    return source if source == TINY or source.startswith(_TIMM) else str(Path(source).absolute())


def load_function(source: str) -> Callable[..., Any]:
    """`path/file.py:name`. The file can import its neighbours, as it could if it were run."""
    match = _FUNCTION.fullmatch(source)
    if not match:
        raise QtfError(f"'{source}' does not name a function. Write it as path/file.py:function.")
    path = Path(match["file"]).absolute()
    if not path.is_file():
        raise QtfError(f"There is no file {path}.")
    content = path.read_bytes()
    name = f"qtf_user_{hashlib.sha256(bytes(path) + content).hexdigest()[:16]}"
    if name not in sys.modules:
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, origin=str(path)))
        module.__file__ = str(path)
        sys.path.append(str(path.parent))
        sys.modules[name] = module
        try:
            exec(compile(content, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    members = vars(sys.modules[name])
    if not callable(function := members.get(match["name"])):
        own = (key for key, value in members.items() if getattr(value, "__module__", None) == name)
        raise unknown(f"function in {path} named", match["name"], own)
    return cast(Callable[..., Any], function)


def load_model(source: str) -> nn.Module | Checkpoint:
    if source.startswith(_TIMM):
        return _timm_model(source.removeprefix(_TIMM))
    if names_function(source):
        with torch.random.fork_rng():
            torch.manual_seed(0)  # later steps must get the same weights from a function that draws them
            model = load_function(source)()
        if not isinstance(model, nn.Module):
            raise QtfError(f"{source} returned a {type(model).__name__}, not a torch.nn.Module.")
        return model
    if source.lower().endswith(".py"):
        raise QtfError(f"Name the function that returns the model, as in {source}:build_model.")
    return Checkpoint.load(source)


def _timm_model(name: str) -> nn.Module:
    import timm

    try:
        return timm.create_model(name, pretrained=True)
    except (RuntimeError, OSError) as error:
        raise QtfError(f"timm cannot load '{name}': {str(error).partition(chr(10))[0]}") from error


def fingerprint(tensors: Mapping[str, object]) -> str:
    """Changes when any of the values does."""
    digest = hashlib.sha256()
    for value in tensors.values():
        if isinstance(value, torch.Tensor):
            digest.update(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
