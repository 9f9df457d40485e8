"""qtf's one binary file type: safetensors with a JSON header that names its kind and format number."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from qtempfusion.errors import QtfError
from qtempfusion.migrations import upgraded
from qtf_engines.files import FORMAT, check_format, parse_json, refuse_lfs_pointer, staged


def write_archive(path: Path, kind: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    metadata = {"qtf": json.dumps({"kind": kind, "format": FORMAT, **header})}
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with staged(path) as draft:
        draft.write_bytes(save(copies, metadata))


def read_archive(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not path.is_file():
        raise QtfError(f"There is no {kind} at {path}.")
    try:
        with safe_open(path, "pt") as file:
            header = parse_json((file.metadata() or {}).get("qtf", "{}").encode(), path)
            if (found := header.get("kind")) != kind:
                raise QtfError(f"{path} is not a qtf {kind}" + (f": it holds a {found}." if found else "."))
            check_format(header, path)
            header = upgraded(header)
            del header["kind"], header["format"]
            return header, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        with path.open("rb") as raw:
            refuse_lfs_pointer(start := raw.read(64), path)
        pickled = start.startswith((b"PK", b"\x80"))
        remedy = "A pickle can carry code, so only `qtf import` reads one." if pickled else "Copy or make it again."
        raise QtfError(f"{path} is cut short, or is not a qtf {kind}. {remedy}") from error


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
