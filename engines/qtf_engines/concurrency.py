"""Objects that are shared by threads, or inherited by a forked process."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from qtf_engines.errors import EngineError

_Owner = TypeVar("_Owner")
_fork_handlers: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def register_fork_handler(owner: _Owner, handler: Callable[[_Owner], None]) -> None:
    """Call `handler(owner)` in each child that is forked while `owner` is alive. `handler` must not refer to it."""
    _fork_handlers[owner] = handler


def _run_fork_handlers() -> None:
    for owner, handler in list(_fork_handlers.items()):
        handler(owner)


os.register_at_fork(after_in_child=_run_fork_handlers)


def leak_reference(value: object) -> None:
    """Keep `value` from being destroyed, also at interpreter exit.

    A native destructor that joins the parent's threads, or calls its CUDA context, hangs or crashes a forked child.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


class ForkAwareLock:
    """A reentrant lock. In a child that was forked while another thread held it, it raises instead of blocking."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_abandoned = False
        register_fork_handler(self, ForkAwareLock._detect_abandonment)

    def _detect_abandonment(self) -> None:
        self._is_abandoned = not self._lock.acquire(blocking=False)
        if not self._is_abandoned:
            self._lock.release()

    def __enter__(self) -> None:
        if self._is_abandoned:
            raise EngineError(
                "This process was forked while another thread was running the model, so its buffers are inconsistent. "
                "Load the model again in this process."
            )
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
