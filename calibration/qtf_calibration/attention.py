"""Finding the attention blocks that TensorRT can fuse in int8."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from qtf_calibration.nodes import kind, shape

_HEAD_SIZES = (16, 32, 64)
_MAX_TOKENS = 512
_PRODUCTS = {"matmul", "bmm"}
_BETWEEN = {"reshape", "expand", "add", "mul", "div", "masked_fill", "_to_copy"}


def split_mask(mask: Tensor) -> tuple[Tensor, Tensor]:
    """From a boolean or additive attention `mask`: an additive one, and which rows have no visible key.

    Those rows are not masked in the result, so that a softmax gives no NaN. The caller sets their output to zero, as
    `scaled_dot_product_attention` does.
    """
    is_visible = mask if mask.dtype == torch.bool else mask != -torch.inf
    is_row_masked = is_visible.float().amax(dim=-1, keepdim=True) < 1
    bias = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
    return torch.where(is_row_masked, 0.0, bias), is_row_masked


def _write_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`scaled_dot_product_attention` as two products and a softmax, whose operands can then be quantized."""
    if enable_gqa:
        key, value = (item.repeat_interleave(query.shape[-3] // item.shape[-3], -3) for item in (key, value))
    scores = (query @ key.mT) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores + torch.full(scores.shape[-2:], -torch.inf, device=scores.device).triu(1)
    if attn_mask is None:
        return scores.softmax(-1) @ value
    bias, is_row_masked = split_mask(attn_mask)
    return ((scores + bias).softmax(-1) @ value).masked_fill(is_row_masked, 0)


WRITTEN_OUT: dict[Any, Callable[..., Any]] = {torch.ops.aten.scaled_dot_product_attention.default: _write_out}
"""Decompositions for `capture`."""


def fusable_products(graph: fx.Graph) -> Iterator[tuple[fx.Node, fx.Node]]:
    """The query-key and the weights-value product of each such block."""
    for second in list(graph.nodes):
        softmax = _reach(second.args[0], {"softmax", "_softmax"}) if kind(second) in _PRODUCTS else None
        first = _reach(softmax.args[0], _PRODUCTS | {"baddbmm"}) if softmax else None
        if first and shape(second)[-1] in _HEAD_SIZES and max(shape(first)[-2:]) <= _MAX_TOKENS:
            yield first, second


def _reach(node: Any, wanted: set[str]) -> fx.Node | None:
    if kind(node) in wanted:
        return node if isinstance(node, fx.Node) else None
    sources = node.all_input_nodes if kind(node) in _BETWEEN else ()
    return next(filter(None, (_reach(item, wanted) for item in sources)), None)
