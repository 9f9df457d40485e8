"""Several frames as one batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qtf_engines.arrays import Array, Tensors
from qtf_engines.layout import layout
from qtf_engines.spec import Spec


def collate_inputs(frames: Sequence[Tensors], spec: Spec) -> dict[str, Tensor]:
    """Each table is renumbered for where its frame's rows come to lie."""
    inputs, batch = layout(spec), {}
    for name in frames[0]:
        parts, rows_of = [frame[name] for frame in frames], inputs[name].rows_of
        if rows_of and len(frames) > 1:
            parts = [_new_numbers(frames, index, rows_of)[part] for index, part in enumerate(parts)]
        batch[name] = _concatenate(parts)
    return batch


def collate_targets(frames: Sequence[Tensors]) -> dict[str, Tensor]:
    for index, frame in enumerate(filter(None, frames)):
        frame["cells"][:, 0] = index
    return {name: _concatenate([frame[name] for frame in frames]) for name in frames[0]}


def _new_numbers(frames: Sequence[Tensors], index: int, rows_of: tuple[str, ...] | int) -> Array:
    """For 0 and each row of one frame, its number in the batch."""
    if isinstance(rows_of, int):
        return np.asarray(np.r_[0, 1 + index * rows_of : 1 + (index + 1) * rows_of], np.int32)
    numbers, start = [np.array([-1])], 0
    for name in rows_of:
        shapes = np.array([frame[name].shape[:2] for frame in frames])
        rows = start + shapes[:index, 0].sum() + np.arange(shapes[index, 0])
        # Each entry of `runs` makes a row, and the batch has as many slots as its fullest frame.
        numbers.append(
            np.ravel(rows[:, None] * shapes[:, 1].max() + range(shapes[index, 1])) if name == "runs" else rows
        )
        start += shapes[:, 0].sum()
    return np.asarray(np.concatenate(numbers) + 1, np.int32)


def _concatenate(parts: list[Array]) -> Tensor:
    if parts[0].ndim == 2:
        width = max(part.shape[1] for part in parts)
        parts = [
            np.pad(part, ((0, 0), (0, width - part.shape[1]))) if part.shape[1] < width else part for part in parts
        ]
    return torch.from_numpy(np.concatenate(parts))
