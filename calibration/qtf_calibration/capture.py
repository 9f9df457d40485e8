"""A model to a graph without side effects, whose constant parts are already computed."""

import gc
import logging
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import torch
from torch import Tensor, fx, nn

from qtf_calibration.canonicalization import TRACED_INPUTS, canonicalize_graph
from qtf_calibration.errors import CalibrationError
from qtf_calibration.signature import Signature
from qtf_calibration.source_lines import (
    SOURCE_LINE,
    annotate_with_caller,
    find_error_line,
    find_node_line,
    format_location,
)

aten = torch.ops.aten

_COPIES = {
    aten.contiguous.default,
    aten.clone.default,
    aten.alias.default,
    aten.detach.default,
    aten.lift_fresh_copy.default,
}
_VIEWS = {aten.view.default: aten.reshape.default, aten._unsafe_view.default: aten.reshape.default}
"""A view depends on strides, which decompositions and quantizers may change."""
_OUT_OF_PLACE = {aten.relu_.default: aten.relu.default, aten.add_.Tensor: aten.add.Tensor}
_FRESH = {aten.batch_norm.default, aten.conv2d.default, aten.linear.default}
_REPLACED = _VIEWS | _OUT_OF_PLACE


class CaptureError(CalibrationError):
    """`torch.export` cannot follow the model."""


class _TracingMode(torch.overrides.TorchFunctionMode):
    """Records each operator's source line. Replaces `tensor.data`, which `torch.export` loses, by `detach()`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with annotate_with_caller():
            if getattr(function, "__self__", None) is Tensor.data and function.__name__ == "__get__":
                return args[0].detach()
            return function(*args, **kwargs or {})


class _Flat(nn.Module):
    def __init__(self, model: nn.Module, signature: Signature) -> None:
        super().__init__()
        self.model, self._signature = model, signature

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        call = self._signature.call(tensors)
        with _TracingMode(), fx.traceback.preserve_node_meta():
            leaves = torch.utils._pytree.tree_leaves(self.model(*call.args, **call.kwargs))
        return tuple(leaf for leaf in leaves if isinstance(leaf, Tensor))


def capture(
    model: nn.Module, signature: Signature, example: Mapping[str, Tensor], decompositions: dict[Any, Callable[..., Any]]
) -> fx.GraphModule:
    """The graph takes and returns flat tuples. Each constant is a buffer, and `meta['val']` has every shape."""
    try:
        with quiet_tracing(), _plain_attention(), torch.no_grad():
            inputs = tuple(tensor.clone() for tensor in example.values())  # one tensor given twice would be one input
            program = torch.export.export(_Flat(model, signature), inputs)
            if decompositions or not all(map(_is_pure, program.graph.nodes)):  # a second trace, and a slower one
                for node in program.graph.nodes:
                    node.target = _VIEWS.get(node.target, node.target)
                program.graph_module.recompile()
                program = program.run_decompositions(decompositions)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise CaptureError(
            f"PyTorch cannot capture the model{format_location(find_error_line(error))}: {reason}"
        ) from error
    if changed := list(program.graph_signature.buffers_to_mutate.values()):
        raise CaptureError(
            f"The model changes its buffer {changed[0].removeprefix('model.')} as it runs, which an engine cannot "
            "do. Make that state an input and an output."
        )
    return _simplify(program)


def _is_pure(node: fx.Node) -> bool:
    if node.op != "call_function" or node.target is operator.getitem:
        return True
    if node.target in _OUT_OF_PLACE:  # harmless if nothing else can see the tensor that it overwrites
        target: Any = node.args[0]
        return len(target.users) == 1 and (target.target in _OUT_OF_PLACE or target.target in _FRESH)
    return isinstance(node.target, torch._ops.OpOverload) and not node.target._schema.is_mutable


@contextmanager
def quiet_tracing() -> Iterator[None]:
    """PyTorch's tracers print graphs and deprecation notes that say nothing to a user. Errors still raise."""
    previous, collecting = logging.root.manager.disable, gc.isenabled()
    gc.disable()  # tracing makes enough objects to set off several full collections
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)
        if collecting:
            gc.enable()


@contextmanager
def _plain_attention() -> Iterator[None]:
    """The fast path of `nn.MultiheadAttention` is one opaque operator that hides its linear layers."""
    previous = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(previous)


def _simplify(program: torch.export.ExportedProgram) -> fx.GraphModule:
    """Copy the program's graph, computing what does not depend on the inputs and dropping copies and checks."""
    stored = {**program.state_dict, **program.constants}
    sources = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    root, graph = nn.Module(), fx.Graph()
    known: dict[fx.Node, Any] = {}
    copied: dict[fx.Node, fx.Node] = {}

    def argument(node: fx.Node) -> Any:
        if node in known and not isinstance(known[node], Tensor):
            return known[node]
        if node not in copied:
            root.register_buffer(f"constant_{node.name}", known[node].detach().contiguous(), persistent=False)
            copied[node] = graph.get_attr(f"constant_{node.name}")
            copied[node].meta["val"] = known[node].to("meta")
        return copied[node]

    for node in program.graph.nodes:
        if node.op == "placeholder" and (source := sources[node.name]) is not None:
            known[node] = stored[source]
        elif node.op == "output":
            wanted = set(program.graph_signature.user_outputs)
            graph.output(tuple(argument(item) for item in node.args[0] if item.name in wanted))
        elif node.op == "get_attr":
            raise CaptureError("The model holds control flow, such as torch.cond, which cannot be quantized.")
        elif node.op == "call_function" and "assert" in str(node.target):
            continue
        elif node.op == "call_function" and _is_constant(node, known):
            args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            with torch.no_grad():
                known[node] = _REPLACED.get(node.target, node.target)(*args, **kwargs)
        elif node.target in _COPIES or (node.target == aten.dropout.default and not node.args[2]):
            copied[node] = argument(node.args[0])
        else:
            copied[node] = graph.node_copy(node, argument)
            copied[node].target = _REPLACED.get(node.target, node.target)
            copied[node].meta[SOURCE_LINE] = find_node_line(node)
            # A copy that is dropped here may have other strides than its source.
            copied[node].meta[TRACED_INPUTS] = [item.meta.get("val") for item in node.all_input_nodes]
    module = fx.GraphModule(root, graph)
    module.graph.eliminate_dead_code()
    canonicalize_graph(module)
    return module


def _is_constant(node: fx.Node, known: Mapping[fx.Node, Any]) -> bool:
    random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and "attention" not in node.name
    return not random and all(source in known for source in node.all_input_nodes)
