"""Where quantizers go, by NVIDIA's rules and from the graph's structure alone.

The inputs of weighted layers are quantized, never their outputs. Readers of one tensor share one quantizer.
A residual add that TensorRT can fuse into a convolution has its shortcut quantized, and so have the
rows that a table gathers and sums.
"""

from torch import fx

from qtf_calibration.attention import fusable_products
from qtf_calibration.modules import Freedom, Layer, Operand, Quantizer, Unit
from qtf_calibration.nodes import is_convolution, kind, layer_at, module_path, shape, source, unique_name
from qtf_calibration.producers import find_producers
from qtf_calibration.source_lines import SOURCE_LINE

_FUSED_AFTER_CONVOLUTION = {"relu", "leaky_relu", "max_pool1d", "max_pool2d", "max_pool3d"}


def place_quantizers(module: fx.GraphModule, top: int, *, attention: bool) -> None:
    placer = _Placer(module, top)
    for node in list(module.graph.nodes):
        if layer := layer_at(node):
            placer.feed(node, layer, layer.operation.axis)
    for node in list(module.graph.nodes):
        if found := _residual(node):
            position, layer = found
            placer.add_operand(node, position, f"{layer.name}.shortcut", layer.operation.axis)
        elif kind(node) == "gather_sum":
            placer.add_operand(node, 0, f"{module_path(node)}.rows".lstrip("."), -1)
    for first, second in fusable_products(module.graph) if attention else ():
        stem = f"{module_path(second)}.".lstrip(".")
        for product, position, role in (
            (first, -2, "query"),
            (first, -1, "key"),
            (second, 0, "weights"),
            (second, 1, "value"),
        ):
            placer.add_operand(product, position % len(product.args), stem + role, -1)
        placer.fused_outputs.add(second)
    placer.finish()


class _Placer:
    def __init__(self, module: fx.GraphModule, top: int) -> None:
        self._module, self._top = module, top
        self._sites: dict[tuple[fx.Node, int], tuple[fx.Node, Quantizer]] = {}
        self._names = {item.name for item in module.children() if isinstance(item, Unit)}
        self.fused_outputs: set[fx.Node] = set()

    def feed(self, node: fx.Node, unit: Unit, axis: int) -> None:
        """Give the unit at `node` the quantized form of its input beside the raw one."""
        x = source(node)
        if (x, axis) not in self._sites:
            target, quantizer = f"quantizer_{len(self._sites)}", Quantizer(shape(x)[axis], axis, self._top)
            self._module.add_submodule(target, quantizer)
            with x.graph.inserting_before(node):
                self._sites[x, axis] = x.graph.call_module(target, (x,)), quantizer
            self._sites[x, axis][0].meta = {"val": x.meta["val"], SOURCE_LINE: node.meta.get(SOURCE_LINE)}
        site, quantizer = self._sites[x, axis]
        if site > node:
            node.prepend(site)
        node.args = (x, site, *node.args[2:])
        unit.connect(quantizer)

    def add_operand(self, user: fx.Node, position: int, name: str, axis: int) -> None:
        x, operand = user.args[position], Operand(unique_name(name, self._names))
        assert isinstance(x, fx.Node)
        target = f"operand_{len(self._names)}"
        self._module.add_submodule(target, operand)
        with user.graph.inserting_before(user):
            node = user.graph.call_module(target, (x, x))
        node.meta["val"] = x.meta["val"]
        user.update_arg(position, node)
        self.feed(node, operand, axis)

    def finish(self) -> None:
        for (x, axis), (site, quantizer) in self._sites.items():
            layers = [unit for unit in quantizer.units if isinstance(unit, Layer)]
            if len(layers) < len(quantizer.units) or _origin(x) in self.fused_outputs:
                continue
            if not _leaves_a_convolution(x):
                # A Mul and an Add, where no producer takes them, join the pointwise kernel that quantizes.
                shiftable = all(layer.operation.absorbs_shift for layer in layers)
                quantizer.freedom = Freedom.RATIO_AND_SHIFT if shiftable else Freedom.RATIO
            elif kind(x) == "cat" or (set(x.users) == {site, *site.users} and find_producers(x, axis, shifted=False)):
                quantizer.freedom = Freedom.RATIO
        self._module.recompile()


def _origin(node: fx.Node) -> fx.Node:
    is_transparent = kind(node) in ("reshape", "flatten", "permute", "transpose", "masked_fill")
    return _origin(source(node)) if is_transparent else node


def _leaves_a_convolution(node: fx.Node) -> bool:
    """Whether a convolution's own kernel can write this tensor in int8, which an added operator would stop."""
    if kind(node) in _FUSED_AFTER_CONVOLUTION:
        return _leaves_a_convolution(source(node))
    if kind(node) == "cat":
        return all(map(_leaves_a_convolution, node.all_input_nodes))
    return is_convolution(node) or (kind(node) == "add" and any(map(is_convolution, node.args)))


def _residual(node: fx.Node) -> tuple[int, Layer] | None:
    """For an add between convolutions: which argument is the shortcut, and the layer that makes the other."""
    if kind(node) != "add" or node.kwargs or len(node.all_input_nodes) != 2:
        return None
    if any(item.op == "get_attr" or shape(item) != shape(node) for item in node.all_input_nodes):
        return None
    readers = [last for user in node.users for last in (user.users if kind(user) == "relu" else [user])]
    for position, branch in enumerate(node.all_input_nodes):
        layer = layer_at(branch)
        if layer and is_convolution(branch) and len(branch.users) == 1 and any(map(is_convolution, readers)):
            return 1 - position, layer
    return None
