"""The samples of an `.npz` file, read one at a time so that memory does not grow with the file."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from qtempfusion.errors import QtfError
from qtf_engines.arrays import Array, Tensors

_MAX_SAMPLE_BYTES = 2**30


def read_npz(path: Path, select_indices: Callable[[int], Iterable[int]] = range) -> Iterator[Tensors]:
    """Each array's samples lie along axis 0. Yields batches of one.

    `select_indices` takes the sample count, and returns the indices to read in ascending order.
    """
    try:
        with zipfile.ZipFile(path) as archive, ExitStack() as stack:
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            opened = {
                name[:-4]: _open(stack.enter_context(archive.open(name)), f"{path}: {name[:-4]}") for name in names
            }
            lengths = {name: length for name, (length, _) in opened.items()}
            if len(set(lengths.values())) != 1 or 0 in lengths.values():
                raise QtfError(f"{path} must hold arrays with equally many samples along axis 0, but has {lengths}.")
            for index in select_indices(max(lengths.values())):
                yield {name: read_sample(index) for name, (_, read_sample) in opened.items()}
    except QtfError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise QtfError(f"{path} is cut short, or is not an .npz file: {error}.") from error


def _open(file: IO[bytes], label: str) -> tuple[int, Callable[[int], Array]]:
    """Return the sample count, and a function from a sample's index to that sample."""
    version = np.lib.format.read_magic(file)
    read_header: Callable[[IO[bytes]], Any] = (
        np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    )
    shape, by_column, dtype = read_header(file)
    if not shape or dtype.kind not in "biuf":
        raise QtfError(f"{label} must be an array of numbers with samples along axis 0, not {dtype} of shape {shape}.")

    sample_bytes = math.prod(shape[1:]) * dtype.itemsize
    if sample_bytes > _MAX_SAMPLE_BYTES:
        raise QtfError(f"{label} has samples of shape {shape[1:]}, over the 1 GB that one may take. Shrink them.")

    start = file.tell()
    # In column-major order the samples are interleaved, so they cannot be streamed.
    whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F") if by_column else None

    def read_sample(index: int) -> Array:
        if whole is None:
            file.seek(start + index * sample_bytes)
            sample = np.frombuffer(file.read(sample_bytes), dtype).reshape(1, *shape[1:])
        else:
            sample = whole[index : index + 1]
        return sample.astype(dtype.newbyteorder("="), order="C")

    return shape[0], read_sample
