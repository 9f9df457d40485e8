"""The line of the user's code that a graph node, or a failed capture, comes from."""

import contextlib
import linecache
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import fx

SOURCE_LINE = "source_line"
"""The key in a node's `meta`."""
_LIBRARY_PREFIXES = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parent}{os.sep}",
    contextlib.__file__,
)


def find_error_line(error: BaseException) -> str | None:
    frames = traceback.extract_tb(error.__traceback__)
    return _format_user_frame([(frame.filename, frame.lineno, frame.line) for frame in reversed(frames)])


def annotate_with_caller() -> contextlib.AbstractContextManager[Any]:
    """Nodes that are traced within the block record the line of the user's code that is running.

    `torch.export` itself records only the lines of methods named `forward`.
    """
    frames = (
        (frame.f_code.co_filename, line_number, linecache.getline(frame.f_code.co_filename, line_number).strip())
        for frame, line_number in traceback.walk_stack(sys._getframe())
    )
    context: contextlib.AbstractContextManager[Any] = fx.traceback.annotate({SOURCE_LINE: _format_user_frame(frames)})
    return context


def find_node_line(node: fx.Node) -> str | None:
    """For a node that was traced within `annotate_with_caller`."""
    source_line: str | None = node.meta.get("custom", {}).get(SOURCE_LINE)
    return source_line


def format_location(source_line: str | None) -> str:
    """A phrase to append to a message's subject; empty if `source_line` is None."""
    return f" at {source_line}" if source_line else ""


def _format_user_frame(frames: Iterable[tuple[str, object, str | None]]) -> str | None:
    """The first of `frames` outside PyTorch and this package. Each is a path, a line number and its code."""
    for path, line_number, code in frames:
        if not path.startswith(_LIBRARY_PREFIXES):
            return f"{path}, line {line_number}, `{code}`" if code else f"{path}, line {line_number}"
    return None
