"""Reading the tensors of a PyTorch file, whatever else it holds, without running any of its code."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from qtempfusion.errors import QtfError

_TENSOR_MAKERS = {"_rebuild_tensor_v2", "_rebuild_parameter"}


class _Inert(dict[Any, Any]):
    """Stands for any other class or function: it takes whatever pickle does to it, and does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __call__(self, *args: Any) -> "_Inert":
        return self

    __setstate__ = append = extend = __init__
    __hash__ = object.__hash__  # type: ignore[assignment]


class _Unpickler(pickle.Unpickler):
    """`weights_only` refuses a whole file for one stranger, such as mmengine's training log."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name in _TENSOR_MAKERS:
            return lambda *args: getattr(torch._utils, name)(*args)
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else type("Inert", (_Inert,), {})


_PICKLE = SimpleNamespace(
    __name__=__name__, Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
)


def load_pickle(path: Path) -> Any:
    """Return what `torch.save` wrote to `path`. Objects other than tensors and built-in values are inert."""
    if not path.is_file():
        raise QtfError(f"There is no checkpoint at {path}.")
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if any(name.endswith("constants.pkl") for name in archive.namelist()):
                    raise ValueError("it is TorchScript, which is code")
        with path.open("rb") as file:
            return torch.load(file, "cpu", _PICKLE, weights_only=False)
    except Exception as error:
        reason = str(error).partition("\n")[0].partition(". ")[0] or "it ends early"
        raise QtfError(f"{path} is cut short, or is not a PyTorch checkpoint: {reason}.") from error


def is_inert(value: object) -> bool:
    """Whether `value` replaces an object that `load_pickle` did not construct."""
    return isinstance(value, _Inert)


def read_state_dict(path: Path) -> dict[str, Tensor]:
    return get_state_dict(load_pickle(path))


def get_state_dict(content: Any) -> dict[str, Tensor]:
    state = content.get("state_dict", content) if isinstance(content, dict) else None
    items = state.items() if isinstance(state, dict) else ()
    return {str(key).removeprefix("module."): value.detach() for key, value in items if isinstance(value, Tensor)}
