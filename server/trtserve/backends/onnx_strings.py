"""Whether a graph can make many copies of a caller's strings.

ONNX Runtime keeps a string's characters on the heap, where no budget sees them. One long string
and one large number would then ask for any amount of memory.
"""

from collections.abc import Collection, Iterable

import onnx

_REPEATING = {"Expand", "Loop", "Tile"}
# These repeat one input as often as the size of another says, which matters if a caller sets both.
_PAIRING = {"Gather", "GatherElements", "GatherND", "StringConcat", "Where"}
_ENDING_STRINGS = {"Cast", "CategoryMapper", "Equal", "LabelEncoder", "OneHotEncoder"}
_ENDING_STRINGS |= {"RegexFullMatch", "Shape", "Size", "TfIdfVectorizer"}


def repeats_strings(
    graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto], constants: Collection[str]
) -> bool:
    """`nodes` are all of the graph's, in order. `constants` are the weights."""
    strings = {
        x.name for x in graph.input if x.type.tensor_type.elem_type == onnx.TensorProto.STRING
    }
    fixed = set(constants)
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
