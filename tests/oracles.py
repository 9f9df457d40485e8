"""References that several test files compare with."""

import numpy as np
import onnx
import onnx_ir as ir
import torch

from qtempfusion.metrics.tally import BoxTally
from qtf_calibration.lowering import FrozenQuantizer, lower
from qtf_engines.builder import build_engine, find_builder
from qtf_engines.centres import BOX_CHANNELS
from qtf_engines.onnx_session import OnnxSession
from qtf_engines.plan import read_plan


def built_plan(graph, layers, folder):
    """What TensorRT-RTX makes of an ONNX graph."""
    ir.save(graph, folder / "model.onnx")
    builder, flags = (
        find_builder({"tensorrt": ("99", None), "name": "RTX"}),
        {"fp16": False, "fp32_layers": [], "fp32_outputs": []},
    )
    build_engine(builder, folder / "model.onnx", folder / "model.engine", folder / "log", flags, strongly_typed=True)
    return read_plan((folder / "log").read_text(), {layer.name: layer.multiply_adds for layer in layers}, ())


def perfect_outputs(targets, spec):
    (_, rows, columns), labels = targets["cells"].T, targets["labels"]
    outputs = {"heatmap": np.where(targets["heatmap"] == 1, 5, -9).astype(np.float32)}
    code = targets["boxes"].copy()
    if spec.head.kind == "centres":
        outputs |= {"boxes": np.zeros((1, BOX_CHANNELS, 128, 128)), "attributes": np.zeros((1, 8, 128, 128))}
        outputs["boxes"][0, :, rows, columns] = np.nan_to_num(code)
        outputs["attributes"][0, targets["attributes"], rows, columns] = 1
        return outputs
    code = np.nan_to_num(code - np.pad(np.stack([columns, rows], axis=1), ((0, 0), (0, 8))))
    if spec.head.kind == "tasks":
        maps = np.zeros((6, 10, 128, 128))
        maps[np.repeat(range(6), spec.head.sizes)[labels], :, rows, columns] = code
        return outputs | {"boxes": maps.reshape(1, 60, 128, 128)}
    return outputs | {
        "queries": np.ravel_multi_index((labels, rows, columns), (10, 128, 128))[None],
        "query_scores": np.ones((1, len(code))),
        "query_logits": 18 * np.eye(10)[labels][None] - 9,
        "query_boxes": code[None],
    }


def tallied(predictions, data):
    tally = BoxTally(data)
    for sample, boxes in predictions.items():
        tally.add(sample, boxes)
    return tally


def snr(reference, other):
    reference, other = np.asarray(reference, np.float64), np.asarray(other, np.float64)
    return 10 * np.log10((reference**2).sum() / (((reference - other) ** 2).sum() + 1e-30))


def worst_layer_disagreement(model, proto, inputs):
    """Given ONNX Runtime's own int8 tensors as each layer's input, how far is the simulation from the next ones?

    Returns the largest difference in steps, and the largest share of one tensor's values that differ.
    """
    constants = {item.name for item in proto.graph.initializer}
    rounded = [n.output[0] for n in proto.graph.node if n.op_type == "QuantizeLinear" and n.input[0] not in constants]
    watched = onnx.ModelProto.FromString(proto.SerializeToString())
    watched.graph.output.extend(onnx.helper.make_tensor_value_info(n, onnx.TensorProto.INT8, None) for n in rounded)
    outputs = OnnxSession(watched.SerializeToString())({name: value.numpy() for name, value in inputs.items()})
    quantizers = [item for item in model.quantizers if item.active]
    assert len(quantizers) == len(rounded) == sum(isinstance(m, FrozenQuantizer) for m in lower(model).children())
    differences = []

    def compare_and_replace(quantizer, args, result):
        theirs = torch.from_numpy(outputs[rounded[quantizers.index(quantizer)]]).float()
        differences.append(((result / quantizer.scale).round() - theirs).abs())
        return theirs * quantizer.scale

    hooks = [item.register_forward_hook(compare_and_replace) for item in quantizers]
    final = model.run(inputs)
    for hook in hooks:
        hook.remove()
    assert min(snr(value, outputs[name]) for name, value in final.items()) > 80
    return max(float(item.max()) for item in differences), max(float(item.mean()) for item in differences)
