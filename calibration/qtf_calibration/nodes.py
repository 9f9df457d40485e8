"""Questions about the nodes of a captured graph."""

from typing import Any

from torch import Tensor, fx

from qtf_calibration.modules import Layer


def kind(node: Any) -> str:
    """The operator's name without namespace or overload, such as `conv2d`; empty for what is not an operator."""
    if not isinstance(node, fx.Node) or node.op != "call_function":
        return ""
    return str(getattr(node.target, "overloadpacket", node.target).__name__)  # type: ignore[union-attr]


def arguments(node: fx.Node) -> dict[str, Any]:
    """An ATen operator's arguments by their names in its schema, defaults included."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {item.name: item.default_value for item in schema}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def source(node: fx.Node) -> fx.Node:
    """The node's first input."""
    return node.all_input_nodes[0]


def shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(node.meta["val"].shape)


def has_static_shape(node: fx.Node) -> bool:
    """False after an operator such as `nonzero` or a boolean index."""
    return all(isinstance(size, int) for size in shape(node))


def constant(node: Any) -> Tensor | None:
    if not isinstance(node, fx.Node) or node.op != "get_attr":
        return None
    value: Tensor = getattr(node.graph.owning_module, str(node.target))
    return value


def layer_at(node: Any) -> Layer | None:
    if not isinstance(node, fx.Node) or node.op != "call_module":
        return None
    module = getattr(node.graph.owning_module, str(node.target))
    return module if isinstance(module, Layer) else None


def is_convolution(node: Any) -> bool:
    layer = layer_at(node)
    return layer is not None and bool(layer.operation.kernel)


def module_path(node: fx.Node) -> str:
    """Of the innermost module of the user's model that was running. Empty for the model itself."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return str(paths[-1]).removeprefix("model").removeprefix(".") if paths else ""


def unique_name(name: str, taken: set[str]) -> str:
    """`name`, then `name#2` and so on for a module that runs again or holds several layers. Adds it to `taken`."""
    result, count = name, 1
    while result in taken:
        count += 1
        result = f"{name}#{count}"
    taken.add(result)
    return result
