"""Drawing calibration and held-out samples from all of a user's data, in one pass and in bounded memory."""

import heapq
import logging
import math
import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import batched, chain, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from qtempfusion.workflow.sources import fingerprint
from qtempfusion.workflow.spool import Spool
from qtf_calibration.eager import cast_to_float32, list_tensors
from qtf_calibration.errors import CalibrationError
from qtf_calibration.objective import Batch
from qtf_calibration.signature import Signature

log = logging.getLogger(__name__)

HELD_OUT_SAMPLES = 32


class Draw(NamedTuple):
    calibration: Sequence[Batch]
    held_out: Sequence[Batch]


class Reservoir:
    """A uniform random sample of up to `capacity` of the rows that are added, kept on disk.

    Each row gets a random priority, and the highest stay. The file grows with the logarithm of the row count.
    """

    def __init__(self, capacity: int, seed: int) -> None:
        self._capacity = capacity
        self._generator = random.Random(seed)
        self._records = Spool()
        self._heap: list[tuple[float, int, int]] = []
        """The priority, the record's index and the row within that record."""
        self._whole_records: set[int] = set()
        self.added_count = 0

    def add(self, batch: Batch, row_count: int = 1) -> None:
        """With a `row_count` of 1 the batch is kept or dropped whole."""
        self.added_count += row_count
        rows: list[int] = []
        for row in range(row_count):
            entry = self._generator.random(), len(self._records), len(rows)
            if len(self._heap) < self._capacity:
                heapq.heappush(self._heap, entry)
            elif heapq.heappushpop(self._heap, entry) is entry:
                continue
            rows.append(row)
        if rows and row_count == 1:
            self._whole_records.add(len(self._records))
            self._records.append(batch)
        elif rows:
            self._records.append(select_rows(batch, rows))

    def list_rows(self) -> list[tuple[int, int]]:
        """Return each kept row as its record's index and its row there, in random order."""
        return [(record, row) for _, record, row in sorted(self._heap)]

    def read_batches(self, *, shuffled: bool) -> Iterator[Batch]:
        """Yield the batches that were kept whole."""
        rows = self.list_rows()
        return (self._records[record] for record, _ in (rows if shuffled else sorted(rows)))

    def assemble_batches(self, rows: Sequence[tuple[int, int]], batch_size: int) -> Iterator[Batch]:
        """Yield `rows`, from `list_rows`, in batches of `batch_size`."""
        for group in batched(rows, batch_size):
            parts = []
            for index, entries in groupby(sorted(group), key=lambda entry: entry[0]):
                record = self._records[index]
                is_whole = index in self._whole_records
                parts.append(record if is_whole else select_rows(record, [row for _, row in entries]))
            yield _concatenate_batches(parts)


def draw_samples(batches: Iterable[Batch], signature: Signature, frames: int, seed: int, *, hold_out: bool) -> Draw:
    """Return `frames` samples, rounded up to whole batches of the first one's size, or all if there are no more.

    With `hold_out`, up to half of the other samples, and at most `HELD_OUT_SAMPLES`, are returned too.
    """
    sample_limit = math.ceil(frames / signature.batch_size) * signature.batch_size
    remaining = iter(batches)
    head = Spool()
    sample_count = 0
    for batch in remaining:
        head.append(batch)
        if (sample_count := sample_count + count_samples(batch, signature)) > sample_limit:
            break
    else:
        return Draw(head, [])

    reservoir = Reservoir(sample_limit + HELD_OUT_SAMPLES if hold_out else sample_limit, seed)
    for batch in chain(head, remaining):
        reservoir.add(batch, count_samples(batch, signature))
    rows = reservoir.list_rows()
    calibration = Spool(reservoir.assemble_batches(rows[:sample_limit], signature.batch_size))
    held_out_rows = rows[sample_limit:][: math.ceil((reservoir.added_count - sample_limit) / 2)]
    held_out = reservoir.assemble_batches(held_out_rows, signature.batch_size)
    # Data that cycles or holds duplicates can repeat a calibration sample.
    return Draw(calibration, Spool(exclude_samples(held_out, hash_all_samples(calibration, signature), signature)))


def require_fitting_shapes(
    batches: Iterable[Batch], signature: Signature, *, skip_short: bool = False
) -> Iterator[Batch]:
    """Yield `batches`, and raise `CalibrationError` at one that the graph cannot take.

    A short last one is left out instead. With `skip_short`, for shuffled batches, it need not come last.
    """
    remaining = iter(batches)
    for batch in remaining:
        inputs = signature.flatten(batch.call)
        try:
            signature.require_shapes(inputs)
        except CalibrationError:
            shapes = [(tuple(inputs[name].shape), captured) for name, captured in signature.shapes.items()]
            is_short = all(shape[1:] == captured[1:] and shape <= captured for shape, captured in shapes)
            if not is_short or (not skip_short and next(remaining, None) is not None):
                raise
            log.info("The last batch is smaller than the first and cannot be padded for this model: it is left out.")
        else:
            yield batch


def count_samples(batch: Batch, signature: Signature) -> int:
    return len(list_tensors(batch.call)[0]) if signature.has_batch_axis else 1


def hash_samples(batch: Batch, signature: Signature) -> list[str]:
    tensors = list(cast_to_float32(signature.flatten(batch.call)).values())
    samples: Iterable[Sequence[Tensor]] = zip(*tensors, strict=False) if signature.has_batch_axis else [tensors]
    return [fingerprint({str(index): tensor for index, tensor in enumerate(sample)}) for sample in samples]


def hash_all_samples(batches: Iterable[Batch], signature: Signature) -> set[str]:
    return {key for batch in batches for key in hash_samples(batch, signature)}


def exclude_samples(batches: Iterable[Batch], hashes: Collection[str], signature: Signature) -> Iterator[Batch]:
    """Yield `batches` without the samples that have one of `hashes`. They are found by content, as loaders shuffle."""
    for batch in batches:
        keys = hash_samples(batch, signature) if hashes else []
        rows = [row for row, key in enumerate(keys) if key not in hashes]
        if len(rows) == len(keys):
            yield batch
        elif rows:
            yield select_rows(batch, rows)


def select_rows(batch: Batch, rows: list[int]) -> Batch:
    """Return those samples of `batch`. A target without one entry per sample cannot be split, and becomes None."""
    sample_count = len(list_tensors(batch.call)[0])

    def is_list_of_samples(item: Any) -> bool:
        is_sized_list = isinstance(item, list) and len(item) == sample_count
        return is_sized_list and not all(map(is_tensor_of_samples, item))

    def is_tensor_of_samples(item: Any) -> bool:
        return isinstance(item, Tensor) and item.shape[:1] == (sample_count,)

    def select(item: Any) -> Any:
        return [item[row] for row in rows] if isinstance(item, list) else item[rows]

    call = pytree.tree_map_only(Tensor, select, batch.call)
    leaves, structure = pytree.tree_flatten(batch.target, is_leaf=is_list_of_samples)
    if not all(is_list_of_samples(leaf) or is_tensor_of_samples(leaf) for leaf in leaves):
        return Batch(call)
    return Batch(call, pytree.tree_unflatten(map(select, leaves), structure))


def _concatenate_batches(parts: Sequence[Batch]) -> Batch:
    def concatenate(*leaves: Any) -> Any:
        return torch.cat(leaves) if isinstance(leaves[0], Tensor) else leaves[0]

    if len(parts) == 1:
        return parts[0]
    call = pytree.tree_map(concatenate, *(part.call for part in parts))
    try:
        if all(isinstance(leaf, Tensor) for part in parts for leaf in pytree.tree_leaves(part.target)):
            target = pytree.tree_map(concatenate, *(part.target for part in parts))
            if all(len(leaf) == len(list_tensors(call)[0]) for leaf in list_tensors(target)):
                return Batch(call, target)
    except (RuntimeError, ValueError):  # targets of several shapes; the loss only breaks ties in the grid search
        pass
    return Batch(call)
