"""What TensorRT's build log says of the precision in which each layer runs."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

_LAYER = re.compile(r"Name: (?P<name>.*?), LayerType: (?P<type>\w+), Inputs: (?P<operands>.*?), Outputs: (?P<rest>.*)")
_TENSOR_FORMAT = re.compile(r"[Dd]atatype: ([^,}]*)")
_INT8_WEIGHTS = re.compile(r'Weights: \{"Type": "Int8"')
_SOURCE = re.compile(r"\[ONNX Layer: (.*?)\](?=\[|\x1e|\x1f|\s*$)")
_FUSED_NAME_SEPARATOR = re.compile(r" \+ | \|\| ")
_WEIGHTED_TYPE = re.compile(r"correlation|conv|gemm|fusion|matrixmultiply", re.IGNORECASE)
"""TensorRT-RTX has `correlation` and `gemm`, where TensorRT has `CaskConvolution` and `CaskGemmConvolution`."""


@dataclass(frozen=True)
class Plan:
    int8_share: float
    """Of the convolutions' and linear layers' multiply-adds."""
    int8_layers: list[str]
    float_layers: list[str]
    demoted_layers: list[str]
    """Those of `float_layers` that were quantized: they have int8's noise without its speed."""
    fused_attention: int


def read_plan(log: str, multiply_adds: Mapping[str, int], kept_float: Collection[str]) -> Plan | None:
    """`multiply_adds` is by ONNX node name. None if the log does not list each layer's operand types.

    A node counts as int8 only if it is part of a product whose activation and weight are both int8.
    """
    in_int8: set[str] = set()
    listed, fused = False, 0
    for line in log.split("\n"):
        if "LayerType: " in line and (layer := _LAYER.search(line)):
            if layer["type"] == "Myelin" and not multiply_adds.keys().isdisjoint(_SOURCE.findall(layer["rest"])):
                return None  # an opaque subgraph, whose inner types TensorRT does not log
            listed, fused = True, fused + ("_mha" in layer["name"])
            int8_count = sum("Int8" in item for item in _TENSOR_FORMAT.findall(layer["operands"]))
            int8_count += bool(_INT8_WEIGHTS.search(layer["rest"]))
            if _WEIGHTED_TYPE.search(layer["type"]) and int8_count >= 2:
                in_int8.update(_SOURCE.findall(layer["rest"]), _FUSED_NAME_SEPARATOR.split(layer["name"]))
    if not listed or not multiply_adds:
        return None
    in_float = [name for name in multiply_adds if name not in in_int8]
    return Plan(
        int8_share=1 - sum(multiply_adds[name] for name in in_float) / sum(multiply_adds.values()),
        int8_layers=[name for name in multiply_adds if name in in_int8],
        float_layers=in_float,
        demoted_layers=[name for name in in_float if name not in kept_float],
        fused_attention=fused,
    )
