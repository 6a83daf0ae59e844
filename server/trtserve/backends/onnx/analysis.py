"""Finds what a caller's values can make an ONNX graph do: copy strings, run longer, take more."""

from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx

from trtserve.backends.onnx.graph import subgraphs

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

_KEEPING_VALUES = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}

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

# With these the values of any input can decide a size, or how often something is done.
_SIZED_BY_ALL = """
    BeamSearch BlackmanWindow DynamicTimeWarping GreedySearch HammingWindow HannWindow If
    ImageDecoder NonMaxSuppression NonZero Sampling StringNormalizer StringSplit Tokenizer Unique
    WhisperBeamSearch
"""
_SIZED_BY_ALL_BUT_DATA = """
    AffineGrid CenterCropPad Col2Im Compress DFT DynamicSlice ExpandDims RemovePadding SequenceAt
    SequenceErase SplitToSequence Upsample
"""
# As `_SIZING_INPUTS`, but exact, and for every operator that has such inputs.
_DECIDING_INPUTS = {
    **_SIZING_INPUTS,
    **dict.fromkeys(_SIZED_BY_ALL.split(), slice(None)),
    **dict.fromkeys(_SIZED_BY_ALL_BUT_DATA.split(), slice(1, None)),
    **dict.fromkeys(("Loop", "MelWeightMatrix"), slice(2)),
    **dict.fromkeys(("MaxUnpool", "SequenceInsert"), slice(2, 3)),
    **dict.fromkeys(("Pad", "STFT"), slice(1, None, 2)),  # between them lie a filler, or a window
    "CropAndResize": slice(3, 4),
    "GroupQueryAttention": slice(6, 7),
    "OneHot": slice(1, 2),
}
# By operator, the inputs whose values reach its outputs' values, where not all do.
_PASSED_INPUTS = {
    **dict.fromkeys(("EyeLike", "Shape", "Size", "SequenceLength", "OptionalHasElement"), slice(0)),
    "CastLike": slice(1),
}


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


def find_sizing_inputs(model: onnx.ModelProto, inputs: Sequence[str]) -> tuple[str, ...]:
    """Returns the `inputs` whose values can decide a tensor's size, a loop's count or a branch.

    What follows from shapes alone doesn't count, and an unknown operator is taken to be sized by
    its inputs' shapes. The model's local functions must not call each other without end.
    """
    body = _Flow(model.functions).summarise(inputs, model.graph.node, outputs=())
    return tuple(inputs[index] for index in body.deciding)


@dataclass(eq=False, slots=True)
class _Values:
    """A tensor's values, with those that they are computed from."""

    sources: list["_Values"] = field(default_factory=list)


class _Summary(NamedTuple):
    """What a graph or a function does with its inputs' values. Inputs go by their indexes."""

    deciding: list[int]
    passed: list[list[int]]  # for each output


class _Flow:
    """Links each tensor's values to their sources, and follows the links back from every size.

    So the order of nodes doesn't matter, and no loop or function is gone through twice.
    """

    def __init__(self, functions: Iterable[onnx.FunctionProto]) -> None:
        self._functions = {(x.domain, x.name, x.overload): x for x in functions}
        self._summaries: dict[tuple[str, str, str], _Summary] = {}

    def summarise(
        self, inputs: Sequence[str], nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]
    ) -> _Summary:
        names = [*inputs, *(name for node in nodes for name in node.output if name)]
        scope, sizes = ChainMap({name: _Values() for name in names}), _Values()
        for node in nodes:
            self._link(node, scope, sizes)

        def inputs_behind(values: _Values) -> list[int]:
            found, due = {values}, [values]
            while due:
                new = set(due.pop().sources) - found
                found |= new
                due += new
            return [index for index, name in enumerate(inputs) if scope[name] in found]

        return _Summary(inputs_behind(sizes), list(map(inputs_behind, _look_up(outputs, scope))))

    def _link(self, node: onnx.NodeProto, scope: ChainMap[str, _Values], sizes: _Values) -> None:
        given, made = _look_up(node.input, scope), _look_up(node.output, scope)
        graphs = subgraphs(node)
        if (key := (node.domain, node.op_type, node.overload)) in self._functions:
            if key not in self._summaries:
                own = self._functions[key]
                self._summaries[key] = self.summarise(own.input, own.node, own.output)
            deciding, passed = self._summaries[key]
            sizes.sources += (given[index] for index in deciding if index < len(given))
            for values, indexes in zip(made, passed, strict=False):
                values.sources += (given[index] for index in indexes if index < len(given))
        else:
            sizes.sources += given[_DECIDING_INPUTS.get(node.op_type, slice(0))]
            for values in () if graphs else made:
                values.sources += given[_PASSED_INPUTS.get(node.op_type, slice(None))]
        for graph in graphs:
            own_names = [x.name for x in graph.input] + [x.name for x in graph.initializer]
            own_names += (name for each in graph.node for name in each.output if name)
            inner = scope.new_child({name: _Values() for name in own_names})
            for each in graph.node:
                self._link(each, inner, sizes)
            taken = _look_up([x.name for x in graph.input], inner)
            results = _look_up([x.name for x in graph.output], inner)
            for values, source in _links_of_body(node, given, made, taken, results, sizes):
                values.sources.append(source)


def _look_up(names: Iterable[str], scope: Mapping[str, _Values]) -> list[_Values]:
    """Returns each name's values. A weight, or an input that is left out, has no sources."""
    return [scope.get(name) or _Values() for name in names]


def _links_of_body(
    node: onnx.NodeProto,
    given: list[_Values],
    made: list[_Values],
    taken: list[_Values],
    results: list[_Values],
    sizes: _Values,
) -> list[tuple[_Values, _Values]]:
    """Joins a node's inputs and outputs to those that its subgraph has `taken` and gives.

    Each pair is of some values and their source.
    """
    if node.op_type == "If":
        return list(zip(made, results, strict=False))
    if node.op_type == "Loop":  # its body takes the count first, and gives the condition first
        carried = zip(taken[2:], results[1:], strict=False)
        starts, ends = zip(taken, given, strict=False), zip(made, results[1:], strict=False)
        unchanged = zip(made, given[2:], strict=False)  # if it makes no turn
        return [*starts, *carried, *ends, *unchanged, *((sizes, each) for each in results[:1])]
    if node.op_type == "Scan" and len(given) == len(taken):
        count = sum(each.i for each in node.attribute if each.name == "num_scan_inputs")
        carried = zip(taken[: len(taken) - count], results, strict=False)
        return [*zip(taken, given, strict=True), *carried, *zip(made, results, strict=False)]
    anything = _Values([*given, *results])
    return [(each, anything) for each in (*taken, *made)]


def find_probability_outputs(graph: onnx.GraphProto) -> frozenset[str]:
    """Names the outputs that a softmax or a sigmoid makes, with at most a new shape or type."""
    names: set[str] = set()
    for node in graph.node:
        is_passed_on = node.op_type in _KEEPING_VALUES and names.intersection(node.input[:1])
        if is_passed_on or node.op_type in ("Softmax", "Sigmoid"):
            names.update(node.output)
    return frozenset(names.intersection(each.name for each in graph.output))
