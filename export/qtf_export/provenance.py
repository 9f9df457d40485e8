"""Which node of the lowered graph, and which line of the user's code, each ONNX node comes from.

Both are kept in `ir.Node.meta`, which is never serialized, so that no local path reaches the file.
"""

import itertools
import re

import onnx_ir as ir
from torch import fx

from qtf_calibration.nodes import kind
from qtf_calibration.source_lines import SOURCE_LINE

LOWERED_NODE = "lowered_node"
_TAG_PATTERN = re.compile(r"<lowered node (\w+)>")


def tag_lowered_nodes(lowered: fx.GraphModule) -> None:
    """The exporter copies a node's `stack_trace` to every node that it derives from it."""
    for node in lowered.graph.nodes:
        node.meta["stack_trace"] = f"<lowered node {node.name}>"


def record_provenance(model: ir.Model, lowered: fx.GraphModule) -> None:
    """Read the tags of `tag_lowered_nodes` from the exporter's metadata."""
    source_lines = {node.name: node.meta.get(SOURCE_LINE) for node in lowered.graph.nodes}
    for node in model.graph:
        if match := _TAG_PATTERN.search(node.metadata_props.get("pkg.torch.onnx.stack_trace", "")):
            node.meta[LOWERED_NODE] = match[1]
            node.meta[SOURCE_LINE] = source_lines[match[1]]


def get_source_line(node: ir.Node) -> str | None:
    """None for a graph that was read from a file."""
    source_line: str | None = node.meta.get(SOURCE_LINE)
    return source_line


def find_untranslated_line(message: str, lowered: fx.GraphModule) -> str | None:
    """The source line of the first operator that the exporter's error `message` names, perhaps by a variant."""
    names = [name.lstrip("_") for name in re.findall(r"target=torch\.ops\.\w+\.(\w+)", message)]
    nodes = [node for node in lowered.graph.nodes if kind(node)]
    exact = (node for node in nodes if kind(node).lstrip("_") in names)
    variants = (node for node in nodes if any(name.startswith(f"{kind(node)}_") for name in names))
    return next((node.meta.get(SOURCE_LINE) for node in itertools.chain(exact, variants)), None)
