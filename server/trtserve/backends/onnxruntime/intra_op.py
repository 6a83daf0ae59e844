"""Lets a lone run use the idle cores, on ONNX Runtime's intra-op threads.

Those threads know nothing of a run's block, and an exception or a trap inside a parallel loop ends
the process. So only graphs in which neither can arise get them.
"""

import atexit
import ctypes
import threading
from ctypes import c_size_t, c_void_p

import onnx
from onnx import TensorProto, numpy_helper

from trtserve.backends.onnxruntime.c_api import Api

# A run gains little from more, and each of its loops is cut into pieces for all of them.
MAX_THREAD_COUNT = 8

# Their FP32 and integer kernels allocate, and check their inputs, only outside their parallel
# loops. tests/unit/backends/test_intra_op.py tries each on the library.
_STANDARD = """
    Abs Add And ArgMax AveragePool BatchNormalization Cast Clip Concat ConstantOfShape Conv CumSum
    Div Equal Erf Exp Expand Flatten Gather GatherND Gelu Gemm GlobalAveragePool Greater
    GreaterOrEqual HardSigmoid Identity IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log
    MatMul Max MaxPool Min Mul Neg Not Or Pad Pow Range Reciprocal ReduceL2 ReduceMax ReduceMean
    ReduceSum Relu Reshape Resize Shape Sigmoid Slice Softmax Split Sqrt Squeeze Sub Tanh Tile
    Transpose Unsqueeze Where
"""
_FUSED = """
    BiasGelu FastGelu FusedConv FusedGemm FusedMatMul Gelu QuickGelu SkipLayerNormalization
"""
_BLOCKED = "AveragePool Conv GlobalAveragePool MaxPool ReorderInput ReorderOutput Upsample"
OPERATORS = frozenset(
    (domain, name)
    for domain, names in (
        ("", _STANDARD),
        ("com.microsoft", _FUSED),
        ("com.microsoft.nchwc", _BLOCKED),
    )
    for name in names.split()
)
# An FP16 kernel may convert its operands inside its loop, into memory of its own.
_TYPES = {TensorProto.FLOAT, TensorProto.BOOL, TensorProto.UINT8, TensorProto.INT8}
_TYPES |= {TensorProto.INT32, TensorProto.INT64}
_GIVE_NO_FLOATS = {"ArgMax", "Equal", "Greater", "GreaterOrEqual", "IsNaN", "Less", "LessOrEqual"}
_GIVE_NO_FLOATS |= {"Shape"}
_FOLLOW_FIRST_INPUT = {"Pow", "Resize"}

_MAX_OPEN_HOLDS = 64
_EXIT_WAIT_S = 5
_Callback = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_size_t, c_void_p)


def may_use_threads(graph: onnx.GraphProto) -> bool:
    """Says whether an optimised graph is safe on them. Its large weights needn't be loaded."""
    types = {each.name: each.data_type for each in graph.initializer}
    constants = {each.name: each for each in graph.initializer}
    for each in graph.input:
        types[each.name] = each.type.tensor_type.elem_type
        constants.pop(each.name, None)  # a request may replace it
    if graph.sparse_initializer or not _TYPES.issuperset(types.values()):
        return False
    floats = {name for name, each in types.items() if each == TensorProto.FLOAT}
    for node in graph.node:
        if (node.domain, node.op_type) not in OPERATORS:
            return False
        if node.op_type in ("Cast", "ConstantOfShape"):
            given = (x.i or x.t.data_type for x in node.attribute if x.name in ("to", "value"))
            if (made := next(given, TensorProto.FLOAT)) not in _TYPES:
                return False
            is_float = made == TensorProto.FLOAT
        else:
            inputs = node.input[:1] if node.op_type in _FOLLOW_FIRST_INPUT else node.input
            is_float = node.op_type not in _GIVE_NO_FLOATS and not floats.isdisjoint(inputs)
        if is_float:
            floats.add(node.output[0])
        elif node.op_type == "Div" and not _never_traps(constants.get(node.input[1])):
            return False
        if node.op_type == "Resize" and not (is_float and _is_plain_resize(node)):
            return False
    return True


def _is_plain_resize(node: onnx.NodeProto) -> bool:
    """The others narrow a value or a coordinate inside their loops, which may throw."""
    return not any(
        (each.name == "antialias" and each.i) or each.s == b"tf_crop_and_resize"
        for each in node.attribute
    )


def _never_traps(divisor: TensorProto | None) -> bool:
    if divisor is None or divisor.data_location == TensorProto.EXTERNAL:
        return False
    return bool((numpy_helper.to_array(divisor) > 0).all())


class IntraOpThreads:
    """Keeps the threads from working while runs already occupy the cores. Any thread may call.

    A run spins until they have done the pieces that they began, so one that loses its core stalls
    it. The library has no switch for a single run. But a run takes back the pieces that no thread
    has begun, and `RunAsync` calls back on one of those threads, where it can be held.
    """

    def __init__(self, api: Api, session: int, thread_count: int, core_count: int) -> None:
        """`session` is any that uses the threads. `thread_count` includes a run's own."""
        self.running: set[object] = set()  # something for each run under way, with them or not
        self._api, self._session = api, session
        self._count = thread_count - 1
        self._max_run_count = core_count - self._count
        self._changed = threading.Condition()
        self._may_work = True
        self._open_count = self._held_count = 0  # of holds: not yet ended, and begun
        self._sender_id: int | None = None
        self._callback = _Callback(self._hold)
        atexit.register(self._release)  # or one would come back into a Python that has gone

    def adjust(self) -> None:
        """Holds or releases them, for a run that is about to start and is among `running`."""
        may_work = len(self.running) <= self._max_run_count
        if may_work == self._may_work and (may_work or self._held_count == self._count):
            return
        with self._changed:
            self._may_work, self._sender_id = may_work, threading.get_ident()
            self._changed.notify_all()
            # Each goes to a random thread, so with several it may take a few runs to hold all.
            room = _MAX_OPEN_HOLDS - self._open_count
            for _ in range(0 if may_work else min(self._count - self._held_count, room)):
                # It names no output, so that thread only refuses it.
                self._api.run_async(
                    self._session, None, None, None, 0, None, 0, None, self._callback, None
                )
                self._open_count += 1
            self._sender_id = None

    def _hold(self, data: int, outputs: int, output_count: int, status: int) -> None:
        self._api.release_status(status)
        with self._changed:
            if self._sender_id != threading.get_ident():  # as it is if that thread's queue was full
                self._held_count += 1
                self._changed.wait_for(lambda: self._may_work)
                self._held_count -= 1
            self._open_count -= 1
            self._changed.notify_all()

    def _release(self) -> None:
        with self._changed:
            self._may_work, self._max_run_count = True, 1 << 30
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._open_count, _EXIT_WAIT_S)
