"""Batches from worker processes, in the order of their jobs."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from qtempfusion.errors import QtfError

_USUAL_WORKERS, _MAX_WORKERS = 8, 256


def worker_count(workers: int | None, device: torch.device) -> int:
    """By default none on a CPU, whose cores the network needs, and else this rank's share of them."""
    if workers is None:
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return 0 if device.type == "cpu" else min(max(cores - 1, 1), _USUAL_WORKERS)
    if not 0 <= workers <= _MAX_WORKERS:
        raise QtfError(f"--workers must be from 0 to {_MAX_WORKERS}, not {workers}.")
    return workers


def loaded[Job, Batch](load: Callable[[Job], Batch], jobs: Iterator[Job], workers: int) -> Iterator[Batch]:
    if not workers:
        yield from map(load, jobs)
        return
    # With a generator of its own, the loader leaves the model's random numbers alone.
    options: dict[str, Any] = {"num_workers": workers, "collate_fn": _unchanged, "generator": torch.Generator()}
    # Python's default way to start a worker would run the user's script again, and give each its own copy of torch.
    for result in DataLoader(_Results(load), batch_size=None, sampler=jobs, multiprocessing_context="fork", **options):
        if isinstance(result, Exception):
            raise result
        yield result


class _Results(Dataset[Any]):
    def __init__(self, load: Callable[[Any], Any]) -> None:
        self._load = load

    def __getitem__(self, job: Any) -> Any:
        try:
            return self._load(job)
        except (QtfError, OSError) as error:  # raised here, its message would become a traceback
            return error


def _unchanged(batch: Any) -> Any:
    return batch
