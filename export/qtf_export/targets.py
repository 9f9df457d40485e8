"""The platforms that a graph can be exported for. All that qtf knows of TensorRT's versions is here."""

from dataclasses import dataclass, replace

_OPERATORS_8_5 = frozenset(
    """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast Ceil Celu Clip
    Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace DequantizeLinear Div Dropout Einsum
    Elu Equal Erf Exp Expand EyeLike Flatten Floor GRU Gather GatherElements GatherND Gemm GlobalAveragePool
    GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample HardSigmoid HardSwish Identity If
    InstanceNormalization IsNaN LRN LSTM LeakyRelu Less LessOrEqual Log LogSoftmax Loop LpNormalization LpPool MatMul
    Max MaxPool Mean MeanVarianceNormalization Min Mod Mul Neg NonMaxSuppression NonZero Not OneHot Or PRelu Pad Pow
    QuantizeLinear RNN RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2
    ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize
    ReverseSequence RoiAlign Round Scan ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size Slice
    Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Trilu
    Unsqueeze Where Xor""".split()
)
_OPERATORS_10 = _OPERATORS_8_5 | {"CastLike", "GroupNormalization", "Hardmax", "IsInf", "LayerNormalization", "Mish"}
_OPERATORS_10_5 = _OPERATORS_10 | {"BlackmanWindow", "HammingWindow", "HannWindow", "STFT"}
MAX_TOP_K = 3840
_CIRCULAR_PAD_OPSET = 19


@dataclass(frozen=True)
class Target:
    name: str
    ships: str
    """The TensorRT that the platform comes with."""
    tensorrt: tuple[str, str | None]
    """The oldest version that builds its graphs, and the first that no longer does."""
    opset: int
    ir_version: int
    strongly_typed: bool
    """If so, fp16 is written into the graph. If not, the graph is fp32, and the builder gets flags and exceptions."""
    has_int64: bool
    vehicle: bool
    """Whether engines must be built on the platform itself."""
    operators: frozenset[str]

    @property
    def has_circular_pad(self) -> bool:
        return self.opset >= _CIRCULAR_PAD_OPSET


_JETPACK_6 = Target("jetpack-6", "10.3", ("10.3", None), 19, 9, True, True, True, _OPERATORS_10)

TARGETS = {
    target.name: target
    for target in (
        replace(_JETPACK_6, name="desktop", ships="any", vehicle=False),
        Target("drive-os-6", "8.5 to 8.6", ("8.5", "11"), 17, 8, False, False, True, _OPERATORS_8_5),
        replace(_JETPACK_6, name="drive-thor", ships="10.10 to 11.0", operators=_OPERATORS_10_5),
        Target("jetpack-5", "8.5", ("8.5", "11"), 17, 8, False, False, True, _OPERATORS_8_5),
        _JETPACK_6,
        replace(_JETPACK_6, name="jetpack-7", ships="11.4", operators=_OPERATORS_10_5),
    )
}
DESKTOP = TARGETS["desktop"]
