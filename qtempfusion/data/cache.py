"""The index of large tables, kept in the user's cache folder and mapped, so that all processes share its memory."""

import hashlib
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from qtempfusion.data.index import TABLES, build_index
from qtf_engines.arrays import Tensors
from qtf_engines.files import read_json, staged, write_json

log = logging.getLogger(__name__)

_LAYOUT = 2
"""Of the index. Another number makes every cached one stale."""
_WORTH_CACHING = 2**23
"""Bytes of tables. Fewer are read in a tenth of a second."""


def open_index(tables: Path) -> Tensors:
    found = [path.stat() for name in TABLES if (path := tables / f"{name}.json").is_file()]
    if sum(item.st_size for item in found) < _WORTH_CACHING:
        return build_index(tables)
    # The change time moves with any write, even one that restores the size and the modification time.
    version = _digest([_LAYOUT, *((item.st_size, item.st_mtime_ns, item.st_ctime_ns) for item in found)])
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "qtf", _digest(tables.resolve()))
    index = None
    try:
        home.mkdir(parents=True, exist_ok=True, mode=0o700)
        with FileLock(home / "lock"):  # of several processes, one builds it
            with suppress(OSError, ValueError, EOFError):
                return _load(home / version)
            log.info("Indexing %s, which is done once.", tables)
            _store(index := build_index(tables), home / version)
            return _load(home / version)
    except OSError as error:
        log.warning("The index cannot be kept in %s (%s). Set XDG_CACHE_HOME to another folder.", home, error.strerror)
        return index or build_index(tables)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


def _load(folder: Path) -> Tensors:
    return {name: np.asarray(np.load(folder / f"{name}.npy", "r")) for name in read_json(folder / "names.json")}


def _store(index: Tensors, folder: Path) -> None:
    for stale in folder.parent.glob("*/"):
        shutil.rmtree(stale, ignore_errors=True)
    with staged(folder) as draft:
        write_json(draft / "names.json", list(index))
        for name, array in index.items():
            np.save(draft / f"{name}.npy", array)
