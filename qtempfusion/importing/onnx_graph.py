"""Reading layers out of an ONNX graph by following its data flow, whatever its node names and order."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from qtempfusion.errors import QtfError
from qtf_engines.files import refuse_lfs_pointer


class GraphReader:
    """Each `get_` method raises `QtfError` where the graph differs from the expected architecture."""

    def __init__(self, path: Path, architecture: str) -> None:
        if not path.is_file():
            raise QtfError(f"There is no ONNX file at {path}.")
        try:
            self.graph = ir.from_proto(onnx.load(path, format="protobuf")).graph
        except (DecodeError, ValueError, ir.serde.SerdeError, onnx.checker.ValidationError) as error:
            with path.open("rb") as file:
                refuse_lfs_pointer(file.read(64), path)
            raise QtfError(f"{path} is truncated, or is not an ONNX file: {error}") from error
        self.path, self._architecture = path, architecture
        self._unread_nodes = {node for node in self.graph if node.op_type != "Constant"}

    def make_error(self, difference: str) -> QtfError:
        return QtfError(f"{self.path} differs from {self._architecture}: {difference}.")

    def get_producer(self, value: ir.Value | None, operator: str, **attributes: tuple[Any, Any]) -> ir.Node:
        """Return the node that computes `value`. Each of `attributes` is its expected value, then ONNX's default."""
        node = value.producer() if value else None
        if node is None or node.op_type != operator:
            actual = f"{node.op_type} node {node.name}" if node else "a graph input"
            raise self.make_error(f"expected {operator}, and found {actual}")
        for name, (expected, default) in attributes.items():
            actual = node.attributes[name].value if name in node.attributes else default
            if not np.array_equal(actual, expected):
                raise self.make_error(f"{name} of the node {node.name} is {actual}, not {expected}")
        self._unread_nodes.discard(node)
        return node

    def get_constant(self, node: ir.Node, index: int, shape: tuple[int, ...]) -> Tensor:
        """Return a constant input as float32. An absent one, such as a bias, is zero."""
        value = node.inputs[index] if index < len(node.inputs) else None
        if value is None:
            return torch.zeros(shape)
        tensor = ir.convenience.get_const_tensor(value)
        if tensor is None or tuple(tensor.shape) != shape:
            actual = "is not a constant" if tensor is None else f"has the shape {tensor.shape}, not {list(shape)}"
            raise self.make_error(f"the input {value.name} of the node {node.name} {actual}")
        array = tensor.numpy().astype(np.float32)
        if not np.isfinite(array).all():
            raise QtfError(f"In {self.path}, {value.name} holds NaN or infinity.")
        return torch.from_numpy(array)

    def require_complete(self, first_value: ir.Value | None) -> None:
        """Check that the layers that were read start at the graph's input, and that no node was left out."""
        if first_value is None or not first_value.is_graph_input():
            raise self.make_error("it has more layers before the first expected one")
        if self._unread_nodes:
            raise self.make_error(f"it has the further node {min(str(node.name) for node in self._unread_nodes)}")
