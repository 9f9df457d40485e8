"""Finding the outputs whose rows come from a top-k selection or a sort."""

from torch import Tensor, fx

from qtf_calibration.nodes import arguments, has_static_shape, kind, shape

_SELECTIONS = {"topk", "sort", "argsort"}


def find_selected_row_counts(graph: fx.Graph) -> list[int | None]:
    """For each output, the k of the last selection that it depends on, if it has an axis of that length."""
    row_counts: dict[fx.Node, list[int]] = {}
    for node in graph.nodes:
        counts = [count for source in node.all_input_nodes for count in row_counts[source]]
        if kind(node) in _SELECTIONS:
            value = node.meta["val"]
            result = value if isinstance(value, Tensor) else value[0]
            counts.append(result.shape[arguments(node)["dim"]] if result.ndim else 1)
        elif kind(node) in ("slice", "narrow") and has_static_shape(operand := node.all_input_nodes[0]):
            dim = arguments(node)["dim"]
            if shape(operand)[dim] in counts:  # as in `scores.argsort()[:k]`
                counts.append(shape(node)[dim])
        row_counts[node] = list(dict.fromkeys(count for count in counts if isinstance(count, int)))
    (output,) = graph.find_nodes(op="output")
    return [
        next((count for count in reversed(row_counts[node]) if count > 1 and count in node.meta["val"].shape), None)
        for node in output.args[0]
    ]
