"""Finds what a caller's values can make an ONNX graph do: copy strings, or run for longer."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import onnx

# What operators do with strings.
_REPEATING = {"Expand", "Loop", "Tile"}
# These repeat one input as often as the size of another says, which matters if a caller sets both.
_PAIRING = {"Gather", "GatherElements", "GatherND", "StringConcat", "Where"}
_MAPPING = {"CategoryMapper", "LabelEncoder"}
_ENDING_STRINGS = {"Cast", "Equal", "OneHotEncoder", "RegexFullMatch", "Shape", "Size", *_MAPPING}
_ENDING_STRINGS |= {"TfIdfVectorizer"}
# What comes out of these is the model's choice, such as a class, and costs far more than its label.
_CHOOSING = {"ArgMax", "ArgMin", "TopK", "BeamSearch", "GreedySearch", "WhisperBeamSearch"}
_CHOOSING |= {"LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier", "NonMaxSuppression"}
_KEY_ATTRIBUTES = {"keys_strings", "keys_tensor"}
# An element takes this much of the run's block, so copies of no more than it can only double that.
STRING_BYTES = 32

# Operators whose time follows from their shapes. The second kind takes sizes after its data.
_ANY_VALUES = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization
    BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike Ceil Celu Clip Concat Constant
    Conv ConvInteger ConvTranspose Cos Cosh CumSum DepthToSpace DequantizeLinear Div Dropout
    DynamicQuantizeLinear Einsum Elu Equal Erf Exp Flatten Floor GRU Gather GatherElements GatherND
    Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GroupNormalization HardSigmoid
    HardSwish Hardmax Identity InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization
    LeakyRelu Less LessOrEqual Log LogSoftmax LpNormalization MatMul MatMulInteger Max MaxPool Mean
    Min Mish Mod Mul Neg Not Or PRelu Pow QLinearConv QLinearMatMul QuantizeLinear RNN Reciprocal
    Relu Round ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size Softmax
    Softplus Softsign SpaceToDepth Sqrt Sub Sum Tan Tanh ThresholdedRelu Transpose Trilu Where Xor
    ArrayFeatureExtractor Binarizer FeatureVectorizer Imputer LabelEncoder LinearClassifier
    LinearRegressor Normalizer OneHotEncoder SVMClassifier SVMRegressor Scaler TreeEnsemble
    TreeEnsembleClassifier TreeEnsembleRegressor
"""
_DATA_THEN_SIZES = """
    Expand OneHot Pad ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare Reshape Resize Slice Split Squeeze Tile TopK Unsqueeze
"""
# By operator, those of its inputs whose values decide a shape.
_SIZING_INPUTS = {
    **dict.fromkeys(_ANY_VALUES.split(), slice(0)),
    **dict.fromkeys(_DATA_THEN_SIZES.split(), slice(1, None)),
    **dict.fromkeys(("ConstantOfShape", "Range"), slice(None)),
}
_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")


class StringCopies(NamedTuple):
    """Which strings a caller can have a graph copy at will."""

    of_inputs: bool  # the caller's own
    constant_bytes: int  # the length of the longest such string of the graph's, or 0


def find_string_copies(
    graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto], constants: Collection[str]
) -> StringCopies:
    """Follows strings through `nodes`, which are all of the graph's, in order.

    ONNX Runtime keeps a string's characters on the heap, where no budget sees them. One long string
    and one large number would then ask for any amount of memory. `constants` are the weights.
    """
    lengths = {x.name: _longest(x.string_data) for x in graph.initializer}
    callers, fixed = {x.name for x in graph.input if x.name not in constants}, set(constants)
    texts = {x.name for x in graph.input if x.type.tensor_type.elem_type == onnx.TensorProto.STRING}
    repeats_inputs, longest = False, 0
    for node in nodes:
        lengths |= {
            x.name: _longest(x.string_data) for each in node.attribute for x in each.g.initializer
        }
        length = max((lengths.get(name, 0) for name in node.input), default=0)
        is_text = not texts.isdisjoint(node.input)
        if node.op_type == "Constant":
            fixed.update(node.output)
        if node.op_type in _ENDING_STRINGS:
            length = 0
        elif is_text:
            is_paired = node.op_type in _PAIRING and len(set(node.input) - fixed) > 1
            repeats_inputs |= is_paired or node.op_type in _REPEATING
            texts.update(node.output)
        gives_numbers = node.op_type == "CategoryMapper" and is_text
        if node.op_type in (*_MAPPING, "Constant") and not gives_numbers:
            values = (x for x in node.attribute if x.name not in _KEY_ATTRIBUTES)
            length = _longest(s for x in values for s in (x.s, *x.strings, *x.t.string_data))
        if not callers.isdisjoint(node.input) and node.op_type not in _CHOOSING:
            callers.update(node.output)
            callers.update(x.name for each in node.attribute for x in each.g.input)
            if node.op_type in _REPEATING | _PAIRING | _MAPPING:
                longest = max(longest, length)
        lengths |= dict.fromkeys(node.output, length)
    return StringCopies(repeats_inputs, longest if longest > STRING_BYTES else 0)


def _longest(strings: Iterable[bytes]) -> int:
    return max(map(len, strings), default=0)


def is_timed_by_shapes(model: onnx.ModelProto, constants: Collection[str]) -> bool:
    """Tells whether the inputs' shapes settle how long a run takes, whatever their values.

    Little memory doesn't mean little time: RoiAlign's grows with a box's area, and MatMul and Trilu
    step through the axes of an empty tensor. So only known operators pass, and no value of a
    caller's may decide a shape. `constants` are the weights that no request can replace.
    """
    settled = {"", *constants}  # tensors whose values follow from the inputs' shapes
    functions = {function.name for function in model.functions}
    for node in model.graph.node:
        sizing = _SIZING_INPUTS.get(node.op_type)
        if sizing is None or node.domain not in _DOMAINS or node.op_type in functions:
            return False
        if not settled.issuperset(node.input[sizing]):
            return False
        if node.op_type in ("Shape", "Size") or settled.issuperset(node.input):
            settled.update(node.output)
    return True
