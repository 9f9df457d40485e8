"""The guard of every writer: an output never replaces an input, or a file that qtf did not write."""

import gzip
import re
import zlib
from collections.abc import Iterable
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING

from qtempfusion.errors import QtfError
from qtf_engines.files import staged

if TYPE_CHECKING:
    from matplotlib.figure import Figure

AMAX_MARKER = "qtf-ranges"
_HEADER_BYTES = 1024


class OutputKind(Enum):
    """Each value matches the start of such a file as qtf writes it."""

    SUBMISSION = rb'\A\{"meta":\{"use_camera":\w+,"use_lidar":\w+,"use_radar":false,"use_map":false,"use_external":'
    REPORT_PAGE = rb"(?s)\A<!doctype html>.*<title>qtf report: "
    PICTURE = rb"(?s)\A\x89PNG.*tEXtSoftware\0qtf"
    RANGES = AMAX_MARKER.encode()
    RUN_STATE = rb'\{"__metadata__":\{"qtf":"\{\\"kind\\": \\"quantized model\\"'
    RUN_REPORT = rb'\A\{\s*"format": \d+,\s*"settings": '


def require_replaceable(output: Path, kind: OutputKind | None = None, inputs: Iterable[object] = ()) -> None:
    """Raise `QtfError` unless `output` is new, is empty, or is qtf's own earlier output of `kind` and no input.

    Items of `inputs` that are not paths are ignored. Without a `kind`, no existing file is replaceable.
    """
    if not output.exists():
        return
    if any(isinstance(item, str | Path) and Path(item).exists() and output.samefile(item) for item in inputs):
        raise QtfError(f"{output} is an input of this command, and would be overwritten. Choose another output.")
    if kind is None:
        raise QtfError(f"{output} exists. Choose another output, or remove it.")
    if output.is_dir():
        raise QtfError(f"{output} is a directory. Name the file to write.")
    if output.is_file() and output.stat().st_size and not re.search(kind.value, _read_header(output)):
        description = kind.name.lower().replace("_", " ")
        raise QtfError(
            f"{output} exists, and is not qtf's own {description} file. Choose another output, or remove it."
        )


def save_picture(figure: "Figure", path: Path) -> None:
    """Write a PNG file that `OutputKind.PICTURE` recognizes."""
    require_replaceable(path, OutputKind.PICTURE)
    with staged(path) as temporary_path:
        figure.savefig(temporary_path, metadata={"Software": "qtf"}, pil_kwargs={"compress_level": 1})


def _read_header(path: Path) -> bytes:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            return file.read(_HEADER_BYTES)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return b""
