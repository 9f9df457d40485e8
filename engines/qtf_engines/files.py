"""Reading JSON, and writing files and folders so that a reader sees the old one or the whole new one."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from qtf_engines.errors import QtfError

FORMAT = 4
"""The version of every file that qtf stores."""


def check_format(header: Any, source: Path) -> None:
    found = header.get("format") if isinstance(header, dict) else None
    if not isinstance(found, int):
        raise QtfError(f"{source} was not written by qtf: it has no format number.")
    if found > FORMAT:
        raise QtfError(f"{source} has format {found}, and this qtf reads up to {FORMAT}. Upgrade qtempfusion.")


def refuse_lfs_pointer(content: bytes, source: Path) -> None:
    if content.startswith(b"version https://git-lfs"):
        raise QtfError(f"{source} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")


def parse_json(content: bytes, source: Path) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        refuse_lfs_pointer(content, source)
        raise QtfError(f"{source} is not valid JSON: {error}.") from error


def read_text(path: Path) -> str:
    """UTF-8, or what a byte order mark says."""
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise QtfError(f"{path} is not UTF-8 text. Save it as that.") from error


def read_json(path: Path) -> Any:
    return parse_json(path.read_bytes(), path)


def write_json(path: Path, content: Any, *, indent: int | None = 2) -> None:
    with staged(path) as draft:
        draft.write_text(json.dumps(content, indent=indent) + "\n", encoding="utf-8")


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


@contextmanager
def staged(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields a free path to write a file or folder at. On success it replaces a file or an empty folder."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise QtfError(f"{path} is a device or a pipe. Name an ordinary file to write.")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with scratch_for(path, path.parent, f".{path.name}.") as scratch:
        yield (draft := scratch / path.name)
        if durable and draft.is_file():
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
        replace_keeping_mode(draft, path)


def replace_keeping_mode(source: Path, destination: Path) -> None:
    """Rename `source` to `destination`. If that exists, its permission bits stay."""
    with suppress(FileNotFoundError):
        shutil.copymode(destination, source)
    source.replace(destination)


@contextmanager
def scratch_for(path: Path, parent: Path, prefix: str) -> Iterator[Path]:
    """A temporary folder in `parent`. A failure to write there names `path`, which is what the user knows."""
    scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    try:
        yield scratch
    except OSError as error:
        if error.errno and (error.filename is None or scratch in Path(os.fsdecode(error.filename)).parents):
            error.filename = str(path)  # a full disk names no file
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
