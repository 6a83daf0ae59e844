"""Adds pooling to a text model: the nodes that make one vector of a text's tokens."""

from dataclasses import dataclass
from itertools import count

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trtserve.backends.onnx.graph import all_graphs, opset_of
from trtserve.config.fields import suggest
from trtserve.config.model import ModelConfig
from trtserve.errors import ConfigError, UnsupportedModelError
from trtserve.spec.embedding import Embedding
from trtserve.spec.tensors import FLOAT_DATATYPES, Array, Axis, Signature, TensorSpec

NODE_PREFIX = "trtserve/pooling/"  # nodes so named stay in FP32, whatever the precision

_NAME = "embedding"
_UNFINISHED_NAME = "pooled"  # so that no client takes it for the model's vector
_MASK = "attention_mask"
_OUTPUT_KEY = ("text", "output")
# The clamps of sentence-transformers.
_LEAST_TOKEN_COUNT = 1e-9
_LEAST_NORM = 1e-12
_FIRST_OPSET_WITH_BROADCASTING = 7
_FIRST_OPSET_WITH_LAST_INDEX = 12
_FIRST_OPSET_WITH_OPERAND_AS_INPUT = {
    "Clip": 11,
    "ReduceSum": 13,
    "Unsqueeze": 13,
    "ReduceL2": 18,
    "ReduceMean": 18,
}


@dataclass(frozen=True)
class Pooling:
    """What is appended to a graph. Its `repr` is part of a cache key."""

    source: str
    target: TensorSpec
    method: str | None  # None: the source has one vector a text already
    mask: str | None
    normalizes: bool


def text_output(signature: Signature, config: ModelConfig) -> TensorSpec | None:
    """Returns the model's own output that its `text` task uses, or None if it has no such task."""
    if config.text is None:
        return None
    outputs = {spec.name: spec for spec in signature.outputs}
    if (name := config.text.output) is None:
        preferred = (each for each in config.text.graph_steps.preferred_outputs if each in outputs)
        name = next(preferred, next(iter(outputs)))
    if name not in outputs:
        text = f"the model has no such output. {suggest(name, list(outputs))}"
        raise ConfigError.at((_OUTPUT_KEY, text))
    return outputs[name]


def plan_embedding(
    signature: Signature, config: ModelConfig, *, is_plan: bool
) -> tuple[Embedding | None, Pooling | None]:
    """Works out where a model's vectors come from, and which nodes must be added for them.

    The signature is the model's own. There is no Pooling if its graph stays as it is.
    """
    spec, text = text_output(signature, config), config.text
    if spec is None or text is None or text.task != "embed":
        return None, None
    axes = _vector_axes(spec, signature, config)
    is_pooled, steps = len(axes) == 2, text.graph_steps
    method = None if is_pooled else steps.pooling
    if is_plan or not (method or (is_pooled and steps.normalizes)):
        return Embedding(spec.name, is_pooled, False, spec.name), None
    taken = {each.name for each in (*signature.inputs, *signature.outputs)}
    stem = _NAME if steps.is_complete else _UNFINISHED_NAME
    names = (f"{stem}_{number}" if number else stem for number in count())
    target = TensorSpec(next(x for x in names if x not in taken), "FP32", (axes[0], axes[-1]))
    mask = _mask_of(signature, method) if method in ("mean", "last") else None
    return (
        Embedding(target.name, True, steps.normalizes, spec.name),
        Pooling(spec.name, target, method, mask, steps.normalizes),
    )


def append_nodes(model: onnx.ModelProto, pooling: Pooling) -> None:
    least_opset, subject = _FIRST_OPSET_WITH_BROADCASTING, "`text: {task: embed}`"
    if pooling.method == "last":
        least_opset, subject = _FIRST_OPSET_WITH_LAST_INDEX, "pooling by the last token"
    if (opset := opset_of(model)) < least_opset:
        raise UnsupportedModelError(
            f"{subject} needs opset {least_opset} or later, and the model has {opset}. "
            "Export it again"
        )
    graph, target = model.graph, pooling.target
    _rename(graph, target.name, f"{NODE_PREFIX}displaced")

    def add(operator: str, *inputs: str, **attributes: object) -> str:
        name = f"{NODE_PREFIX}{len(graph.node)}"
        node = helper.make_node(operator, inputs, [name], name)
        node.attribute.extend(map(helper.make_attribute, attributes, attributes.values()))
        graph.node.append(node)
        return name

    def constant(value: Array) -> str:
        return add("Constant", value=numpy_helper.from_array(value))

    def along(operator: str, source: str, axis: int, **attributes: object) -> str:
        if opset < _FIRST_OPSET_WITH_OPERAND_AS_INPUT[operator]:
            return add(operator, source, axes=[axis], **attributes)
        return add(operator, source, constant(np.array([axis], np.int64)), **attributes)

    def at_least(source: str, least: float) -> str:
        if opset < _FIRST_OPSET_WITH_OPERAND_AS_INPUT["Clip"]:
            return add("Clip", source, min=least)
        return add("Clip", source, constant(np.array(least, np.float32)))

    vectors = pooling.source
    if pooling.method == "first":
        vectors = add("Gather", vectors, constant(np.array(0, np.int64)), axis=1)
    elif pooling.method == "last" and pooling.mask:
        mask = add("Cast", pooling.mask, to=onnx.TensorProto.FLOAT)
        last = add("ArgMax", mask, axis=1, keepdims=1, select_last_index=1)
        vectors = add("GatherND", vectors, last, batch_dims=1)
    elif pooling.method == "last":
        vectors = add("Gather", vectors, constant(np.array(-1, np.int64)), axis=1)
    vectors = add("Cast", vectors, to=onnx.TensorProto.FLOAT)
    if pooling.method == "mean" and pooling.mask:
        weights = along("Unsqueeze", add("Cast", pooling.mask, to=onnx.TensorProto.FLOAT), 1)
        # A product, since masking first would hold a second copy of the tokens.
        sums = along("ReduceSum", add("MatMul", weights, vectors), 1, keepdims=0)
        counts = along("ReduceSum", weights, 2, keepdims=0)
        vectors = add("Div", sums, at_least(counts, _LEAST_TOKEN_COUNT))
    elif pooling.method == "mean":
        vectors = along("ReduceMean", vectors, 1, keepdims=0)
    if pooling.normalizes:
        add("Div", vectors, at_least(along("ReduceL2", vectors, 1, keepdims=1), _LEAST_NORM))
    graph.node[-1].output[0] = target.name
    sizes = [axis.name if axis.size is None else axis.size for axis in target.axes or ()]
    graph.output.append(helper.make_tensor_value_info(target.name, onnx.TensorProto.FLOAT, sizes))


def _vector_axes(spec: TensorSpec, signature: Signature, config: ModelConfig) -> tuple[Axis, ...]:
    axes = spec.axes
    if axes is None and spec.name in config.axes:
        axes = (Axis(None),) * len(config.axes[spec.name])
    if axes is None:
        text = (
            f"the model doesn't declare the shape of output '{spec.name}'. Name its axes, as in "
            f"`axes: {{{spec.name}: [batch, tokens, width]}}`"
        )
        raise ConfigError.at((_OUTPUT_KEY, text))
    if spec.datatype not in FLOAT_DATATYPES or len(axes) not in (2, 3) or spec.optional:
        outputs = ", ".join(f"'{x.name}' {x.datatype} {x.wire_shape}" for x in signature.outputs)
        text = (
            f"output '{spec.name}' isn't floats of the shape [batch, tokens, width] or "
            f"[batch, width]. The model has {outputs}"
        )
        raise ConfigError.at((_OUTPUT_KEY, text))
    return axes


def _mask_of(signature: Signature, method: str | None) -> str | None:
    spec = next((each for each in signature.required_inputs if each.name == _MASK), None)
    if spec and spec.axes is not None and len(spec.axes) != 2:
        text = (
            f"`{method}` needs an '{_MASK}' of the shape [batch, tokens], and the model's is "
            f"{spec.wire_shape}. Use `first`, or export the model again"
        )
        raise ConfigError.at((("text", "pooling"), text))
    return spec.name if spec else None


def _rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    """Renames a tensor everywhere, since an inner value or a weight may have the output's name."""
    for each in all_graphs(graph):
        for node in each.node:
            for names in (node.input, node.output):
                names[:] = [new if name == old else name for name in names]
        values: list[onnx.ValueInfoProto | onnx.TensorProto] = [*each.input, *each.output]
        values += [*each.value_info, *each.initializer]
        for value in (*values, *(tensor.values for tensor in each.sparse_initializer)):
            if value.name == old:
                value.name = new
