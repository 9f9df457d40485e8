"""Failures whose message is meant for the user."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from qtf_calibration.errors import CalibrationError
from qtf_engines.errors import QtfError, unknown
from qtf_export.errors import ExportError

__all__ = ["QtfError", "as_qtf_errors", "unknown", "validating"]

_ALLOCATION_FAILURE = re.compile(r"DefaultCPUAllocator|out of memory|bad_alloc|Failed to allocate memory")
"""PyTorch's CPU allocator and ONNX Runtime raise no dedicated exception type."""


@contextmanager
def as_qtf_errors() -> Iterator[None]:
    """Decorates the public functions, so that users have one exception to catch."""
    try:
        yield
    except Exception as error:
        if (cause := _find_allocation_failure(error)) is not None:
            raise QtfError(_describe_allocation_failure(cause)) from None
        if isinstance(error, CalibrationError | ExportError):
            raise QtfError(str(error)) from error
        raise


def _find_allocation_failure(error: BaseException | None) -> BaseException | None:
    """`error` or the nearest of its causes that is an out-of-memory error."""
    while error is not None:
        is_native_failure = not isinstance(error, QtfError) and _ALLOCATION_FAILURE.search(str(error))
        if type(error).__name__ == "OutOfMemoryError" or isinstance(error, MemoryError) or is_native_failure:
            return error
        error = error.__cause__
    return None


def _describe_allocation_failure(error: BaseException) -> str:
    size = re.search(r"allocate (\d[\d.]* \w+)", str(error))
    request = f" while allocating {size[1]}" if size else ""
    if "CUDA" in str(error):
        return f"Out of GPU memory{request}. Use smaller batches or inputs, free the GPU, or use --device cpu."
    return f"Out of memory{request}. Use smaller batches or inputs, fewer workers, or a machine with more memory."


@contextmanager
def validating(source: object) -> Iterator[None]:
    """Says what is wrong with the settings or the header that the block builds from `source`."""
    from pydantic import ValidationError

    try:
        yield
    except ValidationError as error:
        # A union reports each of its members, and those of another `kind` would bury the cause.
        errors = error.errors()
        other_kinds = [item["loc"][:-1] for item in errors if item["loc"][-1:] == ("kind",)]
        relevant = [item for item in errors if not any(item["loc"][: len(path)] == path for path in other_kinds)]
        problems = (
            ": ".join(filter(None, [".".join(map(str, item["loc"])), item["msg"].removeprefix("Value error, ")]))
            for item in (relevant or errors)[:5]
        )
        raise QtfError(f"{source} is not valid. {'; '.join(problems)}.") from error
