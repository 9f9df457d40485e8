"""Replacements, in the lowered graph, of operators that PyTorch's exporter translates wrongly or not at all."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from qtf_calibration.attention import WRITTEN_OUT, split_mask
from qtf_calibration.nodes import arguments, constant, has_static_shape, kind, shape, source

aten = torch.ops.aten

_REARRANGEMENTS = {
    *"slice select narrow flip split split_with_sizes chunk unbind".split(),
    *"reshape flatten unflatten squeeze unsqueeze expand repeat permute transpose t".split(),
}


def decompose_operators(module: fx.GraphModule) -> None:
    """Rewrite `module` in place. Its outputs do not change."""
    replacements: list[tuple[fx.Node, Callable[..., Any], dict[str, Any]]] = []
    for node in module.graph.nodes:
        if kind(node) in ("sort", "argsort") and shape(source(node)) and has_static_shape(source(node)):
            replacements.append((node, _sort_partially, _get_sort_arguments(node)))
        elif node.target in WRITTEN_OUT and len(shape(node)) != 4:  # the only rank that the exporter takes
            replacements.append((node, WRITTEN_OUT[node.target], arguments(node)))
        elif node.target == aten.scaled_dot_product_attention.default and _may_mask_whole_row(node):
            replacements.append((node, _attend_with_mask, arguments(node)))
        elif node.target in _DECOMPOSITIONS:
            replacements.append((node, _DECOMPOSITIONS[node.target], arguments(node)))
    for node, function, named_arguments in replacements:
        node.target = function
        node.args = ()
        node.kwargs = {"x" if name == "self" else name: value for name, value in named_arguments.items()}
    module.recompile()


def _may_mask_whole_row(node: fx.Node) -> bool:
    mask = arguments(node)["attn_mask"]
    if mask is None:
        return False
    value = constant(mask)
    return value is None or bool(split_mask(value)[1].any())


def _attend_with_mask(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, **options: Any) -> Tensor:
    """For a query with no visible key PyTorch returns zeros, and its exporter the mean of `value` or NaN."""
    bias, is_row_masked = split_mask(attn_mask)
    return F.scaled_dot_product_attention(query, key, value, bias, **options).masked_fill(is_row_masked, 0)


def _get_sort_arguments(node: fx.Node) -> dict[str, Any]:
    named_arguments = arguments(node)
    x = named_arguments["self"]
    dim = named_arguments["dim"] % len(shape(x))
    size = shape(x)[dim]
    ranks = torch.arange(size).view(-1, *[1] * (len(shape(x)) - dim - 1)).expand(shape(x))
    is_used = torch.zeros(size, dtype=torch.bool)
    _mark_used_ranks(node, ranks if kind(node) == "argsort" else (ranks, ranks), is_used)
    used_ranks = is_used.nonzero().flatten().tolist() or [0]
    return {
        "x": x,
        "dim": dim,
        "descending": named_arguments["descending"],
        "leading_count": used_ranks[-1] + 1,
        "trailing_count": size - used_ranks[0],
        "indices_only": kind(node) == "argsort",
    }


def _mark_used_ranks(node: fx.Node, ranks: Any, is_used: Tensor) -> None:
    """`ranks` has the shape of `node`, and holds the position in the sorted order that each element depends on."""
    for user in node.users:
        user_ranks = _propagate_ranks(node, user, ranks)
        if user_ranks is not None:
            _mark_used_ranks(user, user_ranks, is_used)
            continue
        for tensor in torch.utils._pytree.tree_leaves(ranks):
            is_used[tensor.flatten()] = True


def _propagate_ranks(node: fx.Node, user: fx.Node, ranks: Any) -> Any:
    """The ranks of `user`, or None if one of its elements can depend on several elements of `node`."""
    name = kind(user)
    if user.target is operator.getitem or (name in _REARRANGEMENTS and user.all_input_nodes == [node]):
        return user.target(ranks, *user.args[1:], **user.kwargs)  # type: ignore[operator]
    if name in ("to", "_to_copy") and user.all_input_nodes == [node]:
        return ranks
    if not name or not isinstance(user.meta.get("val"), Tensor) or not has_static_shape(user):
        return None
    if user.all_input_nodes[0] is node:
        return None
    if name in ("gather", "take_along_dim") and ranks.ndim == len(shape(user)):
        return ranks.expand(shape(user))
    if name == "index_select":
        first_dim = arguments(user)["dim"] % len(shape(user))
    elif name == "index" and sum(index is not None for index in arguments(user)["indices"]) == 1:
        first_dim = arguments(user)["indices"].index(node)
    else:
        return None
    trailing_dims = [1] * (len(shape(user)) - first_dim - ranks.ndim)
    return ranks.reshape(*ranks.shape, *trailing_dims).expand(shape(user))


def _sort_partially(
    x: Tensor, dim: int, descending: bool, leading_count: int, trailing_count: int, indices_only: bool
) -> Any:
    """A sort as the smallest TopK that yields either its first `leading_count` or its last `trailing_count` elements.

    TensorRT limits k. The other elements, which nothing reads, are zero. Ties are in the order of a stable sort.
    """
    size = x.shape[dim]
    if leading_count <= trailing_count:
        values, indices = x.topk(leading_count, dim, largest=descending)
        padding = (0, size - leading_count)
    else:
        values, indices = x.flip(dim).topk(trailing_count, dim, largest=not descending)
        values = values.flip(dim)
        indices = size - 1 - indices.flip(dim)
        padding = (size - trailing_count, 0)
    indices = _pad_with_zeros(indices, dim, *padding)
    return indices if indices_only else (_pad_with_zeros(values, dim, *padding), indices)


def _pad_with_zeros(x: Tensor, dim: int, before: int, after: int) -> Tensor:
    """By concatenation, since TensorRT 8 does not pad integers."""
    if before == after == 0:
        return x
    zeros = x.new_zeros(*x.shape[:dim], before + after, *x.shape[dim + 1 :])
    return torch.cat([zeros, x] if before else [x, zeros], dim)


def _widen_indices(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """GatherND and ScatterND take int64 indices only."""
    return [index.long() if index is not None and index.dtype == torch.int32 else index for index in indices]


def _read_indexed(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return aten.index.Tensor(x, _widen_indices(indices))


def _write_indexed(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Any:
    return aten.index_put.default(x, _widen_indices(indices), values, accumulate)


def _select_kth_value(x: Tensor, k: int, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    results = (item.narrow(dim, k - 1, 1) for item in x.topk(k, dim, largest=False))
    return tuple(item if keepdim else item.squeeze(dim) for item in results)


def _select_median(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    return _select_kth_value(x, (x.shape[dim] + 1) // 2, dim, keepdim)


def _reduce_maximum(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    """The exporter does not take an empty `dim`, which means all axes."""
    return x.amax(dim or list(range(x.ndim)), keepdim)


def _reduce_minimum(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    return x.amin(dim or list(range(x.ndim)), keepdim)


def _compute_hypotenuse(x: Tensor, other: Tensor) -> Tensor:
    return (x.square() + other.square()).sqrt()


def _compute_distances(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Any:
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, dim=-1)


_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.index.Tensor: _read_indexed,
    aten.index_put.default: _write_indexed,
    aten.kthvalue.default: _select_kth_value,
    aten.median.dim: _select_median,
    aten.amax.default: _reduce_maximum,
    aten.amin.default: _reduce_minimum,
    aten.hypot.default: _compute_hypotenuse,
    aten.cdist.default: _compute_distances,
}
