"""One writing process at a time."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from qtempfusion.errors import QtfError
from qtf_calibration import ranks

_LOCK = ".qtf-lock"


@contextmanager
def exclusive(folder: Path | None) -> Iterator[None]:
    """Makes `folder`, and removes it again if it stays empty. The lock ends with its process, however that ends."""
    if folder is None or ranks.rank():
        yield
        return
    if folder.is_file():
        raise QtfError(f"{folder} is a file, where a folder is needed. Name another.")
    fresh, lock = not folder.exists(), FileLock(folder / _LOCK, timeout=0)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire()
    except Timeout:
        raise QtfError(f"Another qtf process is writing to {folder}. Wait for it, or name another place.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / _LOCK).unlink()  # while it is held, so that it cannot be another process's by now
            if fresh:
                folder.rmdir()
        lock.release()
