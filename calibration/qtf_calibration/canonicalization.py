"""Rewrites of a captured graph that make every operator differentiable and independent of memory layout."""

from typing import Any

import torch
from torch import Tensor, fx

from qtf_calibration.errors import CalibrationError
from qtf_calibration.nodes import arguments, constant, has_static_shape, kind, shape
from qtf_calibration.source_lines import SOURCE_LINE, format_location

aten = torch.ops.aten

TRACED_INPUTS = "traced_inputs"
"""The key, in a node's `meta`, of its input tensors as they were traced, with their strides."""
_STRIDED_OPERATORS = {"as_strided", "as_strided_scatter", "diagonal_scatter"}
_MISSING_DERIVATIVE_MESSAGES = ("derivative for", "no autograd formula")


def canonicalize_graph(module: fx.GraphModule) -> None:
    """Rewrite `module` in place. Its outputs do not change."""
    derivative_cache: dict[tuple[Any, ...], bool] = {}
    for node in list(module.graph.nodes):
        with module.graph.inserting_before(node):
            if node.target == aten.copy.default:
                node.replace_all_uses_with(_broadcast_assigned_value(node))
            elif kind(node) in _STRIDED_OPERATORS:
                node.replace_all_uses_with(_gather_strided_elements(module, node))
            elif kind(node) == "masked_fill" and (mask := constant(node.args[1])) is not None and not mask.any():
                node.replace_all_uses_with(_broadcast_to_result(node, node.args[0]))
            elif isinstance(node.target, torch._ops.OpOverload):
                _detach_if_no_derivative(node, derivative_cache)
    module.graph.eliminate_dead_code()


def _create_meta_tensor(node: fx.Node) -> Any:
    """A size that depends on the data is taken as 1."""
    value = node.meta["val"]
    if not isinstance(value, Tensor):
        return value
    return torch.empty([size if isinstance(size, int) else 1 for size in value.shape], dtype=value.dtype, device="meta")


def _insert_call(origin: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node with the module path and source line of `origin`."""
    node = origin.graph.call_function(target, args, kwargs)
    if all(map(has_static_shape, node.all_input_nodes)):
        meta_args: Any = fx.map_arg(args, _create_meta_tensor)
        node.meta = origin.meta | {"val": target(*meta_args, **kwargs)}
    else:  # only `detach` and casts are inserted there, and they keep the shape
        node.meta = origin.meta | {"val": args[0].meta["val"]}
    return node


def _broadcast_to_result(node: fx.Node, value: Any) -> fx.Node:
    result: fx.Node = value
    if not has_static_shape(node):
        expanded = node.graph.call_function(aten.expand_as.default, (result, node.args[0]))
        expanded.meta = dict(node.meta)
        return expanded
    return result if shape(result) == shape(node) else _insert_call(node, aten.expand.default, result, shape(node))


def _broadcast_assigned_value(node: fx.Node) -> fx.Node:
    """`x[index] = value` is traced as `copy`, which has no derivative. It only converts and broadcasts `value`."""
    value: Any = node.args[1]
    dtype = node.meta["val"].dtype
    if value.meta["val"].dtype != dtype:
        value = _insert_call(node, aten._to_copy.default, value, dtype=dtype)
    return _broadcast_to_result(node, value)


def _gather_strided_elements(module: fx.GraphModule, node: fx.Node) -> fx.Node:
    """Replace an operator that addresses storage by a gather, since quantized layers change the strides.

    The gather's indices are the operator's result on tensors that hold their own element numbers.
    """
    named_arguments = arguments(node)
    operands = [named_arguments.pop(name) for name in ("self", "src") if name in named_arguments]
    base = node.meta[TRACED_INPUTS][0]
    layout = (base.shape, base.stride(), base.storage_offset())
    storage = torch.full((base.untyped_storage().nbytes() // base.element_size(),), -1)
    # Unlike `copy_`, an indexed assignment accepts an expanded tensor, whose elements overlap.
    storage[torch.arange(len(storage)).as_strided(*layout).flatten()] = torch.arange(base.numel())
    numbered = [storage.as_strided(*layout)]
    numbered += [base.numel() + torch.arange(item.meta["val"].numel()).view(shape(item)) for item in operands[1:]]
    indices = node.target(*numbered, **named_arguments).flatten().clone()  # type: ignore[operator]
    if (indices < 0).any():
        raise CalibrationError(
            f"The model calls as_strided{format_location(node.meta.get(SOURCE_LINE))} to read elements outside the "
            "tensor that it is given. Call it on the tensor that owns those elements."
        )
    module.register_buffer(f"indices_{node.name}", indices.to(base.device), persistent=False)
    index_node = module.graph.get_attr(f"indices_{node.name}")
    index_node.meta["val"] = indices.to("meta")
    flattened = [_insert_call(node, aten.reshape.default, item, [-1]) for item in operands]
    gathered = _insert_call(
        node, aten.index_select.default, _insert_call(node, aten.cat.default, flattened), 0, index_node
    )
    return _insert_call(node, aten.reshape.default, gathered, shape(node))


def _detach_if_no_derivative(node: fx.Node, cache: dict[tuple[Any, ...], bool]) -> None:
    """Calibration and QAT differentiate the graph. They treat such an operator as piecewise constant."""
    for position, operand in enumerate(node.all_input_nodes):
        value = operand.meta.get("val")
        if operand.op == "get_attr" or not isinstance(value, Tensor) or not value.is_floating_point():
            continue
        key = (node.target, position, len(node.all_input_nodes))
        if key not in cache:
            cache[key] = _has_derivative(node, operand)
        if not cache[key]:
            node.replace_input_with(operand, _insert_call(node, aten.detach.default, operand))


def _has_derivative(node: fx.Node, operand: fx.Node) -> bool:
    """PyTorch reports a missing derivative only in the backward pass, so run one on tensors without data."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            values = {item: _create_meta_tensor(item) for item in node.all_input_nodes}
            values[operand].requires_grad_()
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            leaves = torch.utils._pytree.tree_leaves(node.target(*args, **kwargs))  # type: ignore[operator]
            outputs = [leaf.sum() for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
            torch.autograd.grad(outputs, values[operand], allow_unused=True)
    except Exception as error:  # any other failure is of the meta device, and says nothing about the derivative
        return not any(message in str(error) for message in _MISSING_DERIVATIVE_MESSAGES)
    return True
