"""The array types and the kernel compiler that all host-side code shares."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numba.extending
import numpy.typing as npt
from numba.core.compiler_lock import global_compiler_lock

Array = npt.NDArray[Any]
Tensors = dict[str, Array]

_Function = TypeVar("_Function", bound=Callable[..., Any])

# A child that is forked during another thread's compilation would wait forever for the compiler.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


def kernel(function: _Function) -> _Function:
    """Compile `function` on first use, and keep the result on disk if a directory is writable. It releases the GIL."""
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError, AttributeError):  # no writable cache directory, or NUMBA_DISABLE_JIT
        dispatcher.enable_caching()
    return cast(_Function, dispatcher)


def _population_count(context: Any, word: Any) -> Any:
    return numba.int64(numba.int64), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


count_bits: Callable[[Any], int] = numba.extending.intrinsic(_population_count)
"""Of a 64-bit word, in one instruction. For use inside kernels."""
