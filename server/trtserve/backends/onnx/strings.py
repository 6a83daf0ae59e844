"""Whether a caller can have a graph make many copies of a string, the caller's or its own.

ONNX Runtime keeps a string's characters on the heap, where no budget sees them. One long string
and one large number would then ask for any amount of memory.
"""

from collections.abc import Collection, Iterable

import onnx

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


def repeats_strings(
    graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto], constants: Collection[str]
) -> bool:
    """Of the caller's. `nodes` are all of the graph's, in order. `constants` are the weights."""
    strings, fixed = _string_inputs(graph), set(constants)
    for node in nodes:
        if node.op_type == "Constant":
            fixed.update(node.output)
        if node.op_type in _ENDING_STRINGS or strings.isdisjoint(node.input):
            continue
        is_paired = node.op_type in _PAIRING and len(set(node.input) - fixed) > 1
        if is_paired or node.op_type in _REPEATING:
            return True
        strings.update(node.output)
    return False


def longest_repeated_constant(
    graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto], constants: Collection[str]
) -> int:
    """The length of the longest of its own strings that a caller can have copied at will, or 0."""
    lengths = {x.name: _longest(x.string_data) for x in graph.initializer}
    callers = {x.name for x in graph.input if x.name not in constants}
    texts, longest = _string_inputs(graph), 0
    for node in nodes:
        lengths |= {
            x.name: _longest(x.string_data) for each in node.attribute for x in each.g.initializer
        }
        length = max((lengths.get(name, 0) for name in node.input), default=0)
        is_text = not texts.isdisjoint(node.input)
        if node.op_type in _ENDING_STRINGS:
            length = 0
        elif is_text:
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
    return longest if longest > STRING_BYTES else 0


def _string_inputs(graph: onnx.GraphProto) -> set[str]:
    return {x.name for x in graph.input if x.type.tensor_type.elem_type == onnx.TensorProto.STRING}


def _longest(strings: Iterable[bytes]) -> int:
    return max(map(len, strings), default=0)
