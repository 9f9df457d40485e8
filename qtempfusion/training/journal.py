"""What a training leaves as it goes: a file to resume from, and TensorBoard's log."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from qtempfusion.archive import read_archive, write_archive
from qtempfusion.errors import QtfError
from qtf_calibration import ranks

log = logging.getLogger(__name__)

_KIND = "training state"
_SAVE_EVERY_SECONDS = 120
_Tensors = dict[str, Tensor]


class OtherSettings(QtfError):
    """The unfinished training is not the one that was asked for."""


class Journal:
    """Only the first rank writes. `discard` the file once the result is stored."""

    def __init__(self, path: Path, logs: Path, settings: Mapping[str, Any], states: Tensor) -> None:
        """`states` is this rank's share of the temporal states, along axis 1. It is saved and restored in place."""
        self._path, self._logs, self._settings, self._states = path, logs, settings, states
        self._saved_at, self._saved_step = time.monotonic(), 0
        self._board: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        if self._board:
            self._board.close()

    def resume(self) -> tuple[list[float], _Tensors] | None:
        """The losses so far and the tensors, if there is an unfinished training."""
        if not ranks.on_first(self._path.exists):
            return None
        header, tensors = read_archive(self._path, _KIND)
        if not header["losses"]:
            return None
        if changed := [key for key, value in self._settings.items() if not _same(header["recipe"].get(key), value)]:
            raise OtherSettings(
                f"{self._path} is an unfinished training with other settings ({', '.join(changed)}). "
                "Repeat its command to finish it, or remove it to start again."
            )
        if (states := tensors.pop("states")).numel():
            self._states.copy_(states[:, ranks.rank() :: ranks.size()])
        self._saved_step = len(header["losses"])
        log.info("Resuming at step %d.", self._saved_step)
        return header["losses"], tensors

    def record(self, losses: list[float], tensors: Callable[[], _Tensors]) -> None:
        """Call it after each step."""
        if not ranks.rank():
            if self._board is None:
                from tensorboardX import SummaryWriter

                self._board = SummaryWriter(str(self._logs.absolute()), purge_step=len(losses), flush_secs=30)
            self._board.add_scalar("loss", losses[-1], len(losses))
        if ranks.gathered(time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS)[0]:
            recent = fmean(losses[self._saved_step :])
            self.save(losses, tensors())
            log.info("Step %d of %d: loss %.3f", len(losses), self._settings["steps"], recent)

    def save(self, losses: list[float], tensors: _Tensors) -> None:
        recipe = {
            key: value.model_dump(mode="json") if isinstance(value, BaseModel) else value
            for key, value in self._settings.items()
        }
        tensors = tensors | {"states": torch.stack(ranks.gathered(self._states), dim=2).flatten(1, 2)}
        ranks.on_first(lambda: write_archive(self._path, _KIND, {"recipe": recipe, "losses": losses}, tensors))
        self._saved_at, self._saved_step = time.monotonic(), len(losses)


def discard(path: Path) -> None:
    ranks.on_first(lambda: path.unlink(missing_ok=True))


def _same(stored: Any, value: Any) -> bool:
    """An earlier release stored fewer fields, whose defaults come back in validation."""
    with suppress(ValidationError):
        stored = type(value).model_validate(stored) if isinstance(value, BaseModel) else stored
    return bool(stored == value)
