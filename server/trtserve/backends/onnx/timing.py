"""Whether the shapes of a model's inputs settle how long it runs, whatever their values.

Little memory doesn't mean little time: RoiAlign's grows with a box's area, and MatMul and Trilu
step through the axes of an empty tensor. So only known operators pass, and no value of a caller's
may decide a shape.
"""

from collections.abc import Collection

import onnx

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


def is_timed_by_shapes(model: onnx.ModelProto, constants: Collection[str]) -> bool:
    """`constants` are the weights that no request can replace."""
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
