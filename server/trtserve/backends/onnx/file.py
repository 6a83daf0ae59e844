"""Reads ONNX files: their signatures, operators and graphs, mostly without their weights."""

import functools
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

from trtserve.backends.contract import Compiler, ModelFile, Recipe
from trtserve.backends.hashed_files import FileChangedError, Stamp, opened_unchanged, stamp_of
from trtserve.backends.onnx.analysis import (
    find_probability_outputs,
    find_sizing_inputs,
    find_string_copies,
    is_timed_by_shapes,
)
from trtserve.backends.onnx.graph import all_graphs, all_nodes
from trtserve.backends.ultralytics import as_literal
from trtserve.config.document import refuse_lfs_pointer
from trtserve.errors import ConfigError, UnsupportedModelError
from trtserve.protocol.protobuf_wire import FIXED_BYTES, LENGTH_FIRST, VARINT, varint
from trtserve.spec.tensors import DATATYPES, Axis, Signature, TensorSpec

# By protocol name, the element type's number in ONNX and in ONNX Runtime's C API alike.
ELEMENT_TYPES = {
    name: int(onnx.helper.np_dtype_to_tensor_dtype(dtype)) for dtype, name in DATATYPES.items()
}
_DATATYPES = {element_type: name for name, element_type in ELEMENT_TYPES.items()}

UNNAMED_NODE_PREFIX = "node_of_"
# Before this IR version every weight had to be listed as an input, and none can be overridden.
_FIRST_IR_WITH_DEFAULTS = 4
# The server's own checks inline local functions, with no cap on their memory.
_MAX_INLINED_NODES = 1_000_000

_SMALL_BYTES = 1 << 16  # `skim` keeps any field up to this size

# By field number in onnx.proto: the fields of that message to look into, or None to drop it.
_Fields = Mapping[int, "_Fields | None"]
_TENSOR: _Fields = dict.fromkeys((4, 5, 7, 9, 10, 11))  # all data but strings
_GRAPH: dict[int, _Fields | None] = {5: _TENSOR}
_GRAPH[1] = {5: {5: _TENSOR, 6: _GRAPH}}  # a node's attributes: a constant, or a branch
_MODEL: _Fields = {7: _GRAPH}


def read_onnx_file(path: Path) -> ModelFile:
    model, stamp = _parse(path, skim)
    _require_inlinable(path, model)
    if not all(output.type.WhichOneof("value") for output in model.graph.output):
        model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    weights |= {sparse.values.name for sparse in graph.sparse_initializer}
    inputs = tuple(
        _spec(path, "input", value, has_default=value.name in weights)
        for value in graph.input
        if value.name not in weights or model.ir_version >= _FIRST_IR_WITH_DEFAULTS
    )
    outputs = {value.name: _spec(path, "output", value) for value in graph.output}
    signature = Signature(inputs, tuple(outputs.values()))
    nodes = list(all_nodes(graph.node))
    nodes += [node for function in model.functions for node in all_nodes(function.node)]
    functions = {function.name for function in model.functions}
    operators: dict[str, str] = {}
    for node in nodes:
        if node.op_type not in operators and node.op_type not in functions:
            operators[node.op_type] = _label(node)
    metadata = as_literal({each.key: each.value for each in model.metadata_props})
    external_files = _external_files(path, graph, nodes)
    constants = weights - {spec.name for spec in inputs}
    copies = find_string_copies(graph, nodes, constants)
    return ModelFile(
        path,
        signature,
        external_files,
        operators,
        metadata=metadata,
        is_timed_by_shapes=is_timed_by_shapes(model, constants),
        sizing_inputs=find_sizing_inputs(model, [spec.name for spec in inputs]),
        probability_outputs=find_probability_outputs(graph),
        repeats_strings=copies.of_inputs,
        repeated_constant_bytes=copies.constant_bytes,
        sparse_bytes=sum(map(_dense_bytes, _sparse_tensors(graph, nodes))),
        declared=signature,
        stamp=stamp,
    )


def read_skimmed_graph(path: Path) -> onnx.GraphProto:
    """Reads a file's graph, without its large weights' data."""
    return _parse(path, skim)[0].graph


def read_graph(file: ModelFile) -> bytes:
    """Returns the model without its weights' data, as it was when it was inspected.

    If the file has been replaced since, that comes from the copy in its cache entry.
    """
    is_intact = file.hashed and file.hashed.are_intact()  # though it may have been written again
    stamp = file.hashed.stamps[file.path] if file.hashed and is_intact else file.stamp
    with suppress(OSError, FileChangedError), opened_unchanged(file.path, stamp) as opened:
        return skim(opened)
    if file.stored_graph:
        with suppress(OSError, zlib.error):
            return zlib.decompress(file.stored_graph.read_bytes())
    raise FileChangedError.of(file.path)


def store_graph(file: ModelFile, target: Path) -> None:
    """Stores the graph for `read_graph`.

    It is compressed, mostly for the checksum that this adds.
    """
    with file.read_path.open("rb") as opened:
        target.write_bytes(zlib.compress(skim(opened), 1))


def require_operators(compiler: Compiler, recipe: Recipe) -> None:
    file, capabilities = recipe.file, compiler.capabilities
    if missing := compiler.missing_operators(recipe):
        listed = (
            f"\n    {each}, in {node}" for each, node in file.operators.items() if each in missing
        )
        raise UnsupportedModelError(
            f"{file.path}: {capabilities.name} {capabilities.version} lacks these operators. "
            f"Export the model without them, or for TensorRT list their `plugins`:{''.join(listed)}"
        )


def read_model(file: ModelFile) -> onnx.ModelProto:
    """Reads a model, all but its external weights, and names the nodes that have no name."""
    model, _ = _parse(file.read_path, lambda opened: opened.read(), file.path)
    name_nodes(model)
    return model


def name_nodes(model: onnx.ModelProto) -> None:
    """Names unnamed nodes as TensorRT's parser would, so that its messages lead back to them."""
    for node in all_nodes(model.graph.node):
        node.name = node.name or UNNAMED_NODE_PREFIX + next(filter(None, node.output), "")


def table_lengths(path: Path) -> set[int]:
    """Returns the lengths of the constants that a Gather reads, as they are or once widened."""
    graph = read_skimmed_graph(path)
    nodes = list(all_nodes(graph.node))
    tensors = {x.name: x for each in all_graphs(graph) for x in each.initializer}
    tensors |= {x.output[0]: x.attribute[0].t for x in nodes if x.op_type == "Constant"}
    read = (x.input[0] for x in nodes if x.op_type in ("Gather", "Cast", "DequantizeLinear"))
    return {length for name in read if name in tensors for length in tensors[name].dims[:1]}


def _parse(
    read_path: Path, read: Callable[[BinaryIO], bytes], path: Path | None = None
) -> tuple[onnx.ModelProto, Stamp]:
    """Returns the model, and the stamp of the file that it came from. Messages name `path`."""
    path = path or read_path
    try:
        with opened_unchanged(read_path, None) as file:
            content, stamp = read(file), stamp_of(os.fstat(file.fileno()))
    except OSError as error:
        raise ConfigError(f"{path}: can't be read: {error.strerror}") from None
    refuse_lfs_pointer(content, path, "a model")
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        raise ConfigError(
            f"{path}: is not an ONNX model, or is cut short ({stamp.size_bytes} bytes). "
            "Export or download it again"
        )
    return model, stamp


def _spec(
    path: Path, role: str, value: onnx.ValueInfoProto, *, has_default: bool = False
) -> TensorSpec:
    is_optional = value.type.HasField("optional_type")
    declared = value.type.optional_type.elem_type if is_optional else value.type
    if not declared.HasField("tensor_type"):
        kind = (declared.WhichOneof("value") or "unknown_type").replace("_", " ")
        raise UnsupportedModelError(
            f"{path}: {role} '{value.name}' is of {kind}, and the protocol carries only tensors. "
            "Export the model with tensor inputs and outputs (for scikit-learn, zipmap=False)"
        )
    tensor = declared.tensor_type
    if tensor.elem_type not in _DATATYPES:
        names = {number: name for name, number in onnx.TensorProto.DataType.items()}
        raise UnsupportedModelError(
            f"{path}: {role} '{value.name}' holds {names.get(tensor.elem_type, tensor.elem_type)}, "
            "for which the protocol has no datatype. Cast it inside the model"
        )
    axes = tuple(map(axis_of, tensor.shape.dim)) if tensor.HasField("shape") else None
    return TensorSpec(value.name, _DATATYPES[tensor.elem_type], axes, is_optional or has_default)


def axis_of(dim: onnx.TensorShapeProto.Dimension) -> Axis:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return Axis(dim.dim_value)
    # Exporters write these for "no name"; two such axes have nothing in common.
    return Axis(None, None if dim.dim_param in ("", "?", "-1", "None") else dim.dim_param)


def _external_files(
    path: Path, graph: onnx.GraphProto, nodes: list[onnx.NodeProto]
) -> tuple[str, ...]:
    attributes = [attribute for node in nodes for attribute in node.attribute]
    tensors = [tensor for each in attributes for tensor in (each.t, *each.tensors)]
    for each in (graph, *(attribute.g for attribute in attributes if attribute.HasField("g"))):
        tensors += each.initializer
    tensors += [x for each in _sparse_tensors(graph, nodes) for x in (each.values, each.indices)]
    names = {
        entry.value
        for tensor in tensors
        if tensor.data_location == onnx.TensorProto.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location"
    }
    for name in names:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ConfigError(
                f"{path}: its weights '{name}' lie outside its folder. "
                "Save the model again with its external data beside it"
            )
    return tuple(sorted(names))


def _sparse_tensors(
    graph: onnx.GraphProto, nodes: list[onnx.NodeProto]
) -> Iterator[onnx.SparseTensorProto]:
    yield from graph.sparse_initializer
    for attribute in (each for node in nodes for each in node.attribute):
        yield from (*attribute.g.sparse_initializer, *attribute.sparse_tensors)
        if attribute.HasField("sparse_tensor"):
            yield attribute.sparse_tensor


def _dense_bytes(tensor: onnx.SparseTensorProto) -> int:
    try:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.values.data_type)
    except KeyError:  # which the backend refuses
        return 0
    return abs(math.prod(tensor.dims)) * dtype.itemsize


def _require_inlinable(path: Path, model: onnx.ModelProto) -> None:
    """Refuses local functions that call each other without end, or that multiply into millions."""
    bodies = {(each.domain, each.name, each.overload): each.node for each in model.functions}

    @functools.cache
    def count_of(call: tuple[str, str, str]) -> int:
        return count_in(bodies[call])

    def count_in(nodes: Iterable[onnx.NodeProto]) -> int:
        calls = ((each.domain, each.op_type, each.overload) for each in all_nodes(nodes))
        return sum(count_of(each) if each in bodies else 1 for each in calls)

    with suppress(RecursionError):
        if not bodies or count_in(model.graph.node) <= _MAX_INLINED_NODES:
            return
    raise UnsupportedModelError(
        f"{path}: its local functions expand to more than {_MAX_INLINED_NODES:,} nodes. Export it "
        "again, with a Loop for what repeats"
    )


def _label(node: onnx.NodeProto) -> str:
    if node.name or not node.output:
        return f"node '{node.name}'"
    return f"the node that gives '{node.output[0]}'"


def skim(file: BinaryIO) -> bytes:
    """Reads a model without its weights' data. If it isn't sound protobuf, returns its start.

    The protobuf library can only parse it all, which takes twice the file's size in memory that the
    budget knows nothing of. So the large fields are stepped over here, and it gets the rest.
    """
    size_bytes = os.fstat(file.fileno()).st_size
    if size_bytes <= _SMALL_BYTES:
        return file.read()
    try:
        return _Reader(file).message(size_bytes, _MODEL)
    except (ValueError, RecursionError):
        file.seek(0)
        return file.read(64) + b"\xff"  # which no parser takes for a whole message


class _Reader:
    """Reads protobuf fields from a file's start.

    It counts its own position, since `tell` gives up the GIL for a system call at every field.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._position = 0

    def message(self, end: int, fields: _Fields) -> bytes:
        """Returns the message that runs up to `end`, without its large `fields`."""
        kept = bytearray()
        while self._position < end:
            tag = self._varint()
            number, wire_type = tag >> 3, tag & 7
            if number == 0:  # as in a file that has been sized, and not yet filled
                raise ValueError("no field has that number")
            if wire_type == VARINT:
                kept += varint(tag) + varint(self._varint())
                continue
            is_sized = wire_type == LENGTH_FIRST
            size_bytes = self._varint() if is_sized else FIXED_BYTES.get(wire_type, end)
            if (field_end := self._position + size_bytes) > end:
                raise ValueError("cut short")
            if size_bytes <= _SMALL_BYTES or number not in fields:
                content, self._position = self._file.read(size_bytes), field_end
            elif (inner := fields[number]) is not None:
                content = self.message(field_end, inner)
            else:
                self._position = self._file.seek(field_end)
                continue
            kept += varint(tag) + (varint(len(content)) if is_sized else b"") + content
        return bytes(kept)

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            (byte,) = self._file.read(1)  # a ValueError at the end of the file
            self._position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("no varint")
