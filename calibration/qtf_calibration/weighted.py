"""Finding the weighted layers of a graph, and folding into each the normalisation that follows it."""

import math

import torch
from torch import Tensor, fx

from qtf_calibration.errors import CalibrationError
from qtf_calibration.modules import Layer
from qtf_calibration.nodes import arguments, constant, has_static_shape, kind, module_path, shape, source, unique_name
from qtf_calibration.operation import Operation
from qtf_calibration.source_lines import SOURCE_LINE, format_location

_CONVOLUTIONS = {f"conv{variant}{n}d" for variant in ("", "_transpose") for n in (1, 2, 3)} | {"convolution"}
_BATCH_NORMS = {"batch_norm", "_native_batch_norm_legit_no_training"}


def extract_layers(module: fx.GraphModule) -> None:
    """Replace each product with a constant weight by a `Layer`. A weight that is used twice becomes two layers."""
    names: set[str] = set()
    for node in list(module.graph.nodes):
        found = _convolution(node) if kind(node) in _CONVOLUTIONS else _linear(node)
        if found is None or found[2].dtype != torch.float32:
            continue
        x, operation, native, bias = found
        if not has_static_shape(x):
            raise CalibrationError(
                f"The input of {module_path(node) or 'the layer'}{format_location(node.meta.get(SOURCE_LINE))} has a "
                "shape that depends on the data, and an engine's shapes are fixed. Apply the layer to all rows, and "
                "mask its output."
            )
        weight = operation.grouped(native)
        outputs = weight.shape[0] * weight.shape[1]
        applied_to = shape(x if operation.transposed else node)
        layer = Layer(
            unique_name(module_path(node) or "model", names),
            operation,
            weight,
            weight.new_zeros(outputs) if bias is None else bias.flatten().expand(outputs),
            math.prod(applied_to) // applied_to[operation.axis],
        )
        module.add_submodule(f"layer_{len(names)}", layer)
        inputs = (x, x, node.args[1]) if operation.taps else (x, x)
        node.op, node.target, node.args, node.kwargs = "call_module", f"layer_{len(names)}", inputs, {}
        while _fold_follower(node, layer):
            pass
        if _is_pixel_shuffle(operation):
            _rewrite_as_pixel_shuffle(module, node, layer)
    module.graph.eliminate_dead_code()


def _is_pixel_shuffle(operation: Operation) -> bool:
    square = operation.kernel[:1] * 2
    return operation == Operation(square, square, (0, 0), (1, 1), transposed=True, output_padding=(0, 0))


def _rewrite_as_pixel_shuffle(module: fx.GraphModule, node: fx.Node, layer: Layer) -> None:
    """The same function as a 1 x 1 convolution, which, unlike a transposed one, TensorRT runs in int8."""
    _, outputs, inputs, taps = layer.weight.shape
    operation, factor = Operation((1, 1), (1, 1), (0, 0), (1, 1), output_padding=(0, 0)), layer.operation.kernel[0]
    weight, bias = layer.weight.mT.reshape(1, outputs * taps, inputs, 1), layer.bias.repeat_interleave(taps)
    plain = Layer(layer.name, operation, weight, bias, layer.multiply_adds // weight.numel())
    plain.folded_gain, plain.was_transposed = layer.folded_gain.repeat_interleave(taps), True
    setattr(module, str(node.target), plain)
    with module.graph.inserting_after(node):
        shuffle = module.graph.call_function(torch.ops.aten.pixel_shuffle.default, (node, factor))
    node.replace_all_uses_with(shuffle, lambda user: user is not shuffle)
    shuffle.meta["val"] = node.meta["val"]
    node.meta["val"] = torch.pixel_unshuffle(torch.empty(shape(node), device="meta"), factor)


_Found = tuple[fx.Node, Operation, Tensor, Tensor | None]


def _linear(node: fx.Node) -> _Found | None:
    match kind(node), node.args:
        case "linear", (fx.Node() as x, weight, *rest):
            return _constant_operands(x, Operation(), constant(weight), rest[0] if rest else None)
        case "gather_linear", (fx.Node() as x, fx.Node() as table, weight):
            return _constant_operands(x, Operation(taps=shape(table)[1]), constant(weight), None)
        case "matmul" | "mm", (fx.Node() as x, weight):
            bias = None
        case "addmm", (fx.Node() as bias, fx.Node() as x, weight) if not node.kwargs and len(shape(bias)) == 1:
            pass
        case _:
            return None
    matrix = constant(weight)
    return _constant_operands(x, Operation(), matrix.T, bias) if matrix is not None and matrix.ndim == 2 else None


def _convolution(node: fx.Node) -> _Found | None:
    given = arguments(node)
    weight, x = constant(given["weight"]), given["input"]
    if weight is None:
        return None
    kernel = tuple(weight.shape[2:])

    def each(name: str) -> tuple[int, ...]:
        values = tuple(given.get(name, [0]))
        return values * len(kernel) if len(values) == 1 else values

    if isinstance(given["padding"], str):
        spans = [
            (size - 1) * gap * (given["padding"] == "same") for size, gap in zip(kernel, each("dilation"), strict=True)
        ]
        given["padding"] = [span // 2 for span in spans]
        x = _pad_ends(x, node, [span % 2 for span in spans])
    transposed = given.get("transposed", "transpose" in kind(node))
    operation = Operation(
        kernel, each("stride"), each("padding"), each("dilation"), transposed, each("output_padding"), given["groups"]
    )
    return _constant_operands(x, operation, weight, given["bias"])


def _pad_ends(x: fx.Node, user: fx.Node, amounts: list[int]) -> fx.Node:
    """'same' padding with an even kernel is one longer at the end."""
    if not any(amounts):
        return x
    sides = [side for amount in reversed(amounts) for side in (0, amount)]
    with x.graph.inserting_before(user):
        padded = x.graph.call_function(torch.ops.aten.pad.default, (x, sides))
    padded.meta["val"] = torch.ops.aten.pad(torch.empty(shape(x), device="meta"), sides)
    return padded


def _constant_operands(x: fx.Node, operation: Operation, weight: Tensor | None, bias: object) -> _Found | None:
    if weight is None or weight.ndim < 2 or (bias is not None and constant(bias) is None):
        return None
    return x, operation, weight, constant(bias)


def _fold_follower(node: fx.Node, layer: Layer) -> bool:
    """Fold the layer's only reader if that is a BatchNorm, or multiplies or adds one constant per channel."""
    if len(node.users) != 1:
        return False
    follower = result = next(iter(node.users))
    ones, zeros = torch.ones_like(layer.bias), torch.zeros_like(layer.bias)
    if kind(follower) in _BATCH_NORMS and len(shape(node)) + layer.operation.axis == 1:
        given = arguments(follower)
        if given.get("training") or source(follower) is not node:
            return False
        if kind(follower) != "batch_norm":  # it returns a tuple, of which the first item is read
            (result,) = follower.users
        weight, bias, mean, variance = (
            constant(given[key]) for key in ("weight", "bias", "running_mean", "running_var")
        )
        if mean is None or variance is None or any(constant(item) is None for item in follower.all_input_nodes[1:]):
            return False
        gain = (ones if weight is None else weight) * (variance + given["eps"]).rsqrt()
        layer.fold_output(gain, (zeros if bias is None else bias) - mean * gain)
    elif kind(follower) in ("mul", "add") and not follower.kwargs and shape(follower) == shape(node):
        values = _per_channel(next((item for item in follower.args if item is not node), None), layer)
        if values is None:
            return False
        layer.fold_output(*((values, zeros) if kind(follower) == "mul" else (ones, values)))
    else:
        return False
    result.replace_all_uses_with(node)
    for gone in dict.fromkeys((result, follower)):
        node.graph.erase_node(gone)
    return True


def _per_channel(node: object, layer: Layer) -> Tensor | None:
    values, axis = constant(node), layer.operation.axis
    if values is None or values.ndim < -axis or values.numel() != values.shape[axis] or not values.isfinite().all():
        return None
    return values.flatten().expand_as(layer.bias) if values.dtype == layer.bias.dtype else None
