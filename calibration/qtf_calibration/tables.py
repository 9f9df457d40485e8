"""Operators on rows that an int32 table picks, for models whose data-dependent steps are tables made on the host.

Each is one node in a captured graph, so it runs at any number of rows. What it gathers is never held whole: it is
made in blocks that fit the cache, and made again for the backward pass.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qtf_calibration.kernels import fast_linear

_BLOCK_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 27}


def _blocks(table: Tensor, channels: int) -> Iterator[slice]:
    size = max(_BLOCK_ELEMENTS[table.device.type] // (table.shape[1] * channels), 1)
    return (slice(start, start + size) for start in range(0, len(table), size))


def _flat(weight: Tensor) -> Tensor:
    return weight.mT.reshape(len(weight), -1)


@torch.library.custom_op("qtf::gather_linear", mutates_args=())
def gather_linear(rows: Tensor, table: Tensor, weight: Tensor) -> Tensor:
    """A sparse convolution: (m, outputs), the sum over taps t of `weight[:, :, t] @ rows[table[m, t]]`."""
    out, flat = rows.new_empty(len(table), len(weight)), _flat(weight)
    for block in _blocks(table, rows.shape[1]):
        out[block] = fast_linear(F.embedding(table[block], rows).flatten(1), flat, None)
    return out


@gather_linear.register_fake
def _(rows: Tensor, table: Tensor, weight: Tensor) -> Tensor:
    return rows.new_empty(table.shape[0], weight.shape[0])


def _gather_linear_backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (rows, table, weight), (needs_rows, _, needs_weight) = context.saved_tensors, context.needs_input_grad
    for_rows, transposed = torch.zeros_like(rows), _flat(weight).T.contiguous()
    for_weight = torch.zeros_like(transposed)
    for block in _blocks(table, rows.shape[1]):
        if needs_rows:
            spread = fast_linear(gradient[block], transposed, None).reshape(-1, rows.shape[1])
            for_rows.index_add_(0, table[block].flatten().long(), spread)
        if needs_weight:
            for_weight.addmm_(F.embedding(table[block], rows).flatten(1).T, gradient[block])
    for_weight = for_weight.view(table.shape[1], rows.shape[1], -1).permute(2, 1, 0)
    return for_rows if needs_rows else None, None, for_weight if needs_weight else None


@torch.library.custom_op("qtf::gather_sum", mutates_args=())
def gather_sum(rows: Tensor, table: Tensor) -> Tensor:
    """(m, channels): the sum over t of `rows[table[m, t]]`."""
    return F.embedding_bag(table, rows, mode="sum")


@gather_sum.register_fake
def _(rows: Tensor, table: Tensor) -> Tensor:
    return rows.new_empty(table.shape[0], rows.shape[1])


def _gather_sum_backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    for_rows = gradient.new_zeros(context.rows, gradient.shape[1])
    for block in _blocks(context.table, gradient.shape[1]):
        spread = gradient[block].repeat_interleave(context.table.shape[1], dim=0)
        for_rows.index_add_(0, context.table[block].flatten().long(), spread)
    return for_rows, None


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _keep_table(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.rows, ctx.table = len(inputs[0]), inputs[1]


gather_linear.register_autograd(_gather_linear_backward, setup_context=_keep_inputs)
gather_sum.register_autograd(_gather_sum_backward, setup_context=_keep_table)
for _device in _BLOCK_ELEMENTS:
    gather_linear.register_autocast(_device, torch.float32)
