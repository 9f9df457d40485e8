"""det3d's CenterPoint-voxel, from the two ONNX files of NVIDIA's CUDA-CenterPoint.

Both graphs are read backwards from their outputs. Each `_load_` function takes the value that a module computes,
fills in the module's weights, and returns the value that the module reads.
"""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from qtempfusion.errors import QtfError
from qtempfusion.importing.architectures import CENTERPOINT_VOXEL
from qtempfusion.importing.onnx_graph import GraphReader
from qtempfusion.importing.weights import reorder_lidar_channels
from qtempfusion.models.detector import FusionDetector
from qtf_engines.sites import SUBMANIFOLD
from qtf_engines.spec import SparseStep, Voxels

ARCHITECTURE = "centerpoint-voxel"
_SPARSE_CONVOLUTION = "SparseConvolution"
_BRANCHES = {"offset": "reg", "z": "height", "size": "dim", "yaw": "rot", "velocity": "vel"}
_Value = ir.Value | None


@torch.no_grad()
def read_centerpoint_voxel(paths: Sequence[Path]) -> FusionDetector:
    """`paths` are the sparse encoder's file and that of the backbone and head, in either order."""
    readers = [GraphReader(path, f"NVIDIA's {ARCHITECTURE}") for path in paths]
    sparse = [item for item in readers if any(node.op_type == _SPARSE_CONVOLUTION for node in item.graph)]
    dense = [item for item in readers if item not in sparse]
    if len(sparse) != 1 or len(dense) != 1:
        raise QtfError(
            f"{ARCHITECTURE} is imported from two ONNX files: one with {_SPARSE_CONVOLUTION} nodes "
            f"(centerpoint.scn.onnx) and one without (rpn_centerhead_sim.onnx). Of the files given, {len(sparse)} "
            f"have such nodes and {len(dense)} do not."
        )
    model = FusionDetector(CENTERPOINT_VOXEL).eval()
    _load_sparse_encoder(sparse[0], model)
    _load_backbone(dense[0], model, _load_head(dense[0], model.head))
    _convert_conventions(model)
    return model


def _load_sparse_encoder(reader: GraphReader, model: Any) -> None:
    spec = model.config.spec
    voxels: Voxels = spec.lidar.cloud
    sizes = voxels.sizes(spec.grid.cells)
    if len(reader.graph.outputs) != 1:
        raise reader.make_error(f"it has {len(reader.graph.outputs)} outputs, not 1")
    value = reader.get_producer(reader.graph.outputs[0], "Reshape").inputs[0]
    value = reader.get_producer(value, "ScatterDense", format=("zyx", "zyx")).inputs[0]
    for level, step, size in reversed(list(zip(model.lidar.levels, voxels.steps, sizes, strict=False))):
        value = _load_sparse_unit(reader, level.step, value, size, step)
        for index in reversed(range(0, len(level.units), 2)):
            add = reader.get_producer(reader.get_producer(value, "Relu").inputs[0], "Add")
            value = _load_sparse_unit(reader, level.units[index + 1], add.inputs[0], size, activation="None")
            value = _load_sparse_unit(reader, level.units[index], value, size)
            if value is not add.inputs[1]:
                raise reader.make_error(f"the node {add.name} does not add its block's input")
    reader.require_complete(_load_sparse_unit(reader, model.lidar.stem, value, sizes[0]))


def _load_sparse_unit(
    reader: GraphReader,
    unit: Any,
    value: _Value,
    grid_size: tuple[int, ...],
    step: SparseStep = SUBMANIFOLD,
    activation: str = "ReLU",
) -> _Value:
    """`grid_size` and `step` are in x, y, z order, and the file's attributes in z, y, x order."""
    is_submanifold = step is SUBMANIFOLD
    # A submanifold kernel is centered whatever its padding attribute says.
    padding: dict[str, Any] = {} if is_submanifold else {"padding": (step.padding[::-1], None)}
    node = reader.get_producer(
        value,
        _SPARSE_CONVOLUTION,
        subm=(int(is_submanifold), 0),
        activation=(activation, "None"),
        input_spatial_shape=(grid_size[::-1], None),
        stride=(step.stride[::-1], None),
        dilation=((1, 1, 1), (1, 1, 1)),
        inverse=(0, 0),
        transposed=(0, 0),
        **padding,
    )
    output_count, input_count, _ = unit.conv.weight.shape
    weight = reader.get_constant(node, 1, (output_count, *step.kernel[::-1], input_count))
    unit.conv.weight.copy_(weight.permute(0, 4, 3, 2, 1).flatten(2))
    _set_affine(unit.norm, torch.ones(output_count), reader.get_constant(node, 2, (output_count,)))
    return node.inputs[0]


def _load_head(reader: GraphReader, head: Any) -> _Value:
    branches = {f"hm_{task}": branch for task, branch in enumerate(head.classes)}
    for task, box_branches in enumerate(head.boxes):
        branches |= {f"{name}_{task}": box_branches[key] for key, name in _BRANCHES.items()}
    outputs = {str(value.name): value for value in reader.graph.outputs}
    if differing := sorted(outputs.keys() ^ branches.keys()):
        raise reader.make_error(f"its outputs differ in {', '.join(differing[:6])}")
    inputs = set()
    for name, (hidden, last) in branches.items():
        value, bias = _load_convolution(reader, last, outputs[name])
        last.bias.copy_(bias)
        inputs.add(_load_dense_unit(reader, hidden, value))
    if len(inputs) != 1:
        raise reader.make_error("the head's branches do not read one tensor")
    return inputs.pop()


def _load_backbone(reader: GraphReader, model: Any, value: _Value) -> None:
    backbone = model.backbone
    concat = reader.get_producer(_load_dense_unit(reader, backbone.shared, value), "Concat", axis=(1, None))
    if len(concat.inputs) != len(backbone.laterals):
        raise reader.make_error(f"its neck has {len(concat.inputs)} levels, not {len(backbone.laterals)}")
    stage_outputs = [_load_dense_unit(reader, *pair) for pair in zip(backbone.laterals, concat.inputs, strict=True)]
    value = stage_outputs[-1]
    for stage, stage_output in reversed(list(zip(backbone.stages, stage_outputs, strict=True))):
        if value is not stage_output:
            raise reader.make_error("its backbone's stages have other depths")
        for unit in reversed(stage):
            value = _load_dense_unit(reader, unit, value)
    reader.require_complete(value)


def _load_dense_unit(reader: GraphReader, unit: Any, value: _Value) -> _Value:
    """A convolution, a BatchNormalization unless the exporter folded it, and a ReLU."""
    value = reader.get_producer(value, "Relu").inputs[0]
    shape = (unit.norm.num_features,)
    gain, offset = torch.ones(shape), torch.zeros(shape)
    if value and (node := value.producer()) and node.op_type == "BatchNormalization":
        node = reader.get_producer(value, "BatchNormalization")
        weight, bias, mean, variance = (reader.get_constant(node, index, shape) for index in range(1, 5))
        gain = weight * (variance + node.attributes.get_float("epsilon", 1e-5)).rsqrt()
        offset = bias - mean * gain
        value = node.inputs[0]
    value, bias = _load_convolution(reader, unit.conv, value)
    _set_affine(unit.norm, gain, offset + gain * bias)
    return value


def _load_convolution(reader: GraphReader, convolution: Any, value: _Value) -> tuple[_Value, Tensor]:
    """Also returns the node's bias."""
    node = reader.get_producer(
        value,
        "ConvTranspose" if isinstance(convolution, nn.ConvTranspose2d) else "Conv",
        strides=(convolution.stride, (1, 1)),
        pads=(convolution.padding * 2, (0, 0, 0, 0)),
        dilations=((1, 1), (1, 1)),
        group=(1, 1),
    )
    convolution.weight.copy_(reader.get_constant(node, 1, tuple(convolution.weight.shape)))
    return node.inputs[0], reader.get_constant(node, 2, (convolution.out_channels,))


def _set_affine(norm: Any, gain: Tensor, offset: Tensor) -> None:
    """Make a new BatchNorm compute `x * gain + offset` in evaluation mode."""
    norm.running_var.fill_(1 - norm.eps)
    norm.weight.copy_(gain)
    norm.bias.copy_(offset)


def _convert_conventions(model: Any) -> None:
    """From det3d's channel order and box code to those of `qtf_engines.proposals`."""
    first_weight = model.backbone.stages[0][0].conv.weight
    first_weight.copy_(reorder_lidar_channels(first_weight, model))
    for branches in model.head.boxes:
        branches["offset"][1].bias -= 0.5  # from a cell's corner to its center
        # (width, length) becomes (length, width), and the angle r becomes the yaw -r - pi / 2.
        for parameter in chain(branches["size"][1].parameters(), branches["yaw"][1].parameters()):
            parameter[:2] = parameter[:2].flip(0)
        for parameter in branches["yaw"][1].parameters():
            parameter.neg_()
