"""Batches kept on disk, so that they can be read several times without memory growing with their number."""

import io
import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from qtf_calibration.objective import Batch


class Spool(Sequence[Batch]):
    """The file has no name, so it disappears with the process, however that ends."""

    def __init__(self, batches: Iterable[Batch] = ()) -> None:
        self._file = tempfile.TemporaryFile(prefix="qtf-", buffering=0)  # noqa: SIM115 (closed by the finalizer)
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._extents: list[tuple[int, int]] = []
        """The offset and the size of each batch, in bytes."""
        for batch in batches:
            self.append(batch)

    def append(self, batch: Batch) -> None:
        # A slice would otherwise be saved with all of the tensor that it was cut from.
        compact = torch.utils._pytree.tree_map_only(torch.Tensor, lambda item: item.detach().clone(), batch)
        torch.save(compact, content := io.BytesIO())  # torch's own writer does not say that a disk is full
        remaining = content.getbuffer()
        with self._lock:
            extent = self._file.seek(0, io.SEEK_END), len(remaining)
            try:
                while remaining:
                    remaining = remaining[self._file.write(remaining) :]
            except OSError as error:
                error.filename = tempfile.gettempdir()
                raise
            self._extents.append(extent)

    def __len__(self) -> int:
        return len(self._extents)

    def __getitem__(self, index: Any) -> Any:
        offset, size = self._extents[index]
        content = io.BytesIO()
        with self._lock:
            self._file.seek(offset)
            while content.tell() < size and (chunk := self._file.read(size - content.tell())):
                content.write(chunk)
        content.seek(0)
        # A target may be any object. The file is this process's own, and no other can open it.
        return torch.load(content, weights_only=False)
