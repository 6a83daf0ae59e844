"""Words the refusal of a model: each node that TensorRT blames, and what it lacks there.

Where the graph shows the cause better than TensorRT's message does, the graph's is given.
"""

import re
from collections.abc import Mapping, Sequence

import onnx
from onnx import NodeProto, TensorProto

from trtserve.backends.onnx.file import UNNAMED_NODE_PREFIX
from trtserve.backends.onnx.graph import Scope, all_graphs, is_standard, rewrite
from trtserve.backends.tensorrt.diagnosis import Fault, cause_in
from trtserve.errors import UnsupportedModelError

_MAX_LISTED_NODES = 5
_MAX_RANK = 8
_LACKED_TYPES = (TensorProto.INT16, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64)
_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
# By operator, the inputs whose values decide its output's shape.
_SHAPE_INPUTS = {"ConstantOfShape": (0,), "Range": (0, 1, 2), "Resize": (2, 3)}
_SHAPE_INPUTS |= dict.fromkeys(("Expand", "OneHot", "Reshape", "Tile", "Upsample"), (1,))
_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")
_INTEGER_ARITHMETIC = re.compile(r"DynamicQuantize\w+|\w+Integer\w*|QLinear\w+|QGemm|MatMulNBits")
_USE_FLOAT = "Serve the float model, and quantise it with `precision: int8`"


def located(fault: Fault, model: onnx.ModelProto) -> Fault:
    """Adds to a fault the node that it is about, which only the text of the message tells."""
    if fault.operator:
        return fault
    nodes = [node for graph in all_graphs(model.graph) for node in graph.node]
    named = [x for x in nodes if x.name in fault.said and _mentions(fault.said, x.name)]
    if fault.node:
        named = [node for node in nodes if node.name == fault.node]
    if "ForeignNode[" in fault.said and "..." in fault.said:
        named = []  # many nodes fused, of which it names the first and the last
    if not named and (kind := re.search(r"(\w+) operation was not supported", fault.said)):
        named = [node for node in nodes if node.op_type == kind[1]]
    if not named:
        return fault
    node = max(named, key=lambda each: len(each.name))
    return Fault(fault.said, node.op_type, node.name)


def _mentions(said: str, name: str) -> bool:
    """Tells whether a message names a node.

    A layer is named for its node, perhaps with a suffix. A short name may be a mere word.
    """
    own = rf"{re.escape(name)}(_\w+)?"
    return bool(re.search(rf"(Layer |[(\[]|for node ){own}[:\].]|\s{own} has no runners", said))


def refusal(
    lead: str,
    faults: Sequence[Fault],
    model: onnx.ModelProto,
    origins: Mapping[str, NodeProto],
    earlier: Mapping[str, Fault],
    *,
    has_ranges: bool,
) -> UnsupportedModelError:
    """Returns the error that lists each node that TensorRT refuses, with the cause.

    `model` has inferred types. `origins` has the file's node for each one that an edit made, and
    `earlier` each replaced operator's own fault. If an edit didn't help, that fault is the cause.
    """
    causes: dict[str, str] = {}
    by_node = {(each.node, each.operator): each for each in faults}

    def explain(node: NodeProto, scope: Scope) -> None:
        if (fault := by_node.get((node.name, node.op_type))) is not None:
            origin = origins.get(node.name, node)
            if origin is not node and origin.op_type in earlier and not fault.is_about_shapes:
                causes[node.name] = _line(origin, _cause(earlier[origin.op_type], origin, scope))
            else:
                causes[node.name] = _line(origin, _cause(fault, node, scope))

    rewrite(model, explain)
    listed = list(dict.fromkeys(causes.get(x.node) or _unplaced(x, model) for x in faults))
    if len(listed) > _MAX_LISTED_NODES:
        listed[_MAX_LISTED_NODES:] = [f"and {len(listed) - _MAX_LISTED_NODES} more nodes"]
    if has_ranges and all(each.is_about_shapes for each in faults):
        remedy = "Check that the model takes the min, opt and max shapes of every profile"
    elif any("lacks the operator" in line for line in listed):
        remedy = (
            "Export it without these nodes, list a library under `plugins:`, or use --device cpu"
        )
    else:
        remedy = "Export it without what is named here, or use --device cpu"
    return UnsupportedModelError(f"{lead}. {remedy}:" + "".join(f"\n    {x}" for x in listed))


def _line(node: NodeProto, cause: str) -> str:
    if node.name.startswith(UNNAMED_NODE_PREFIX) or not node.name:
        output = next(filter(None, node.output), "")
        return f"the {node.op_type} node that gives '{output}': {cause}"
    return f"node '{node.name}' ({node.op_type}): {cause}"


def _cause(fault: Fault, node: NodeProto, scope: Scope) -> str:
    # The parser ignores domains, and so takes ONNX Runtime's Attention for the standard's.
    if fault.lacks_operator or (not is_standard(node) and onnx.defs.has(node.op_type)):
        name = node.op_type if is_standard(node) else f"{node.domain}.{node.op_type}"
        text = f"this library lacks the operator {name}"
        if _INTEGER_ARITHMETIC.fullmatch(node.op_type):
            return f"{text}. {_USE_FLOAT}"
        if node.domain == "com.microsoft":
            return f"{text}. Serve the model as it was before ONNX Runtime optimised it"
        return text
    types = {name: scope.element_type(name) for name in (*node.input, *node.output) if name}
    unsigned = [name for name, kind in types.items() if kind == TensorProto.UINT8]
    if node.op_type in _QUANTIZING and (unsigned or "zero point" in fault.said):
        return f"TensorRT quantises only to signed types, with a zero point of 0. {_USE_FLOAT}"
    if unsigned:
        return (
            f"'{unsigned[0]}' is UINT8, which TensorRT takes only as an input that is cast before "
            "anything else, or as an output that is cast last"
        )
    for name, kind in types.items():
        if kind in _LACKED_TYPES:
            return f"'{name}' is {TensorProto.DataType.Name(kind)}, a type that TensorRT lacks"
    is_vague = re.search("is a shape tensor|symbolic execution|^$", cause_in(fault.said))
    if is_vague and (cause := _shape_cause(node, scope)):
        return cause
    if "Unsupported reduction type" in fault.said:
        return "this library lacks its form with a `reduction`"
    return _quoted(fault)


def _shape_cause(node: NodeProto, scope: Scope) -> str | None:
    """Names an input that decides the node's shape, and that TensorRT may not be able to follow."""
    given = (node.input[i] for i in _SHAPE_INPUTS.get(node.op_type, ()) if i < len(node.input))
    names = [name for name in given if name and scope.constant(name) is None]
    for name in names:
        if scope.element_type(name) in _FLOAT_TYPES:
            return (
                f"the values of '{name}' decide a shape, and TensorRT takes floats for that only "
                "as constants"
            )
        if scope.shape(name) == [None]:
            return f"the length of '{name}' decides a rank and may vary, and TensorRT's are fixed"
    if names:
        return f"the values of '{names[0]}' decide a shape, and TensorRT can't work them out"
    return None


def _unplaced(fault: Fault, model: onnx.ModelProto) -> str:
    """Words a fault that is at no node of the graph."""
    if fault.operator:
        lacked = f"this library lacks the operator {fault.operator}"
        return f"a {fault.operator} node: {lacked if fault.lacks_operator else _quoted(fault)}"
    for value in model.graph.input:
        if value.type.HasField("optional_type"):
            return f"input '{value.name}' is optional, and TensorRT has no optional inputs"
        if (rank := len(value.type.tensor_type.shape.dim)) > _MAX_RANK:
            return f"input '{value.name}' has {rank} axes, and TensorRT takes at most {_MAX_RANK}"
    return _quoted(fault)


def _quoted(fault: Fault) -> str:
    if cause := cause_in(fault.said):
        return f"TensorRT says: {cause}"
    return "TensorRT refuses it, and gives no reason"
