"""Graphs large enough for each operator's parallel loop, and a program that sees who allocates.

Run as a module, it prints the operators that it has run, and the graphs that have allocated on
another thread than their own. It needs a process to itself, since it replaces the allocator.
"""

import ctypes
import json
import os
import sys
import tempfile
import threading
from ctypes import c_size_t, c_void_p
from pathlib import Path

import numpy as np
import onnx

from trtserve.backends.onnx.file import ELEMENT_TYPES
from trtserve.backends.onnxruntime import c_api
from trtserve.backends.onnxruntime.environment import Environment, Tuning

UNARY = """Abs Clip Erf Exp Gelu HardSigmoid Identity LeakyRelu Log Neg Reciprocal Relu Sigmoid
    Softmax Sqrt Tanh Flatten Transpose IsNaN ArgMax Shape ReduceL2 ReduceMax ReduceMean ReduceSum
    com.microsoft.Gelu com.microsoft.QuickGelu com.microsoft.FastGelu Cast<to=7>"""
BINARY = """Add Sub Mul Div Pow Max Min Equal Greater GreaterOrEqual Less LessOrEqual MatMul Gemm
    Concat<axis=1> com.microsoft.FusedMatMul<transB=1>
    com.microsoft.FusedGemm<activation="Relu">"""
REDUCING = "ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum"
# `x` is a matrix, `p` a picture, `v` a vector, and `i` holds indexes.
BODIES = [
    *(f"y = {each}(x)" for each in UNARY.split()),
    *(f"y = {each}(x, x)" for each in BINARY.split()),
    *(f"y = {each}(x, {axes})" for each in REDUCING for axes in ("zero", "one")),
    *(f"b = Greater(x, v) y = {each}" for each in ("And(b, b)", "Or(b, b)", "Not(b)")),
    "b = Greater(x, v) y = Where(b, x, v)",
    "y = Softmax<axis=0>(x)",
    "y = LayerNormalization(x, v, v)",
    "y = com.microsoft.SkipLayerNormalization(x, x, v, v, v)",
    "y = com.microsoft.BiasGelu(x, v)",
    "y = Gather(x, i)",
    "j = Unsqueeze(i, one) y = GatherND(x, j)",
    "j = Unsqueeze(x, zero) y = Squeeze(j, zero)",
    "k = Cast<to=7>(x) y = Div(k, two)",
    "s = Shape(x) y = Expand(v, s)",
    "s = Shape(x) y = ConstantOfShape(s)",
    "s = Shape(x) y = Reshape(x, s)",
    "a = Squeeze(zero) b = Squeeze(many) d = Squeeze(one) y = Range(a, b, d)",
    "a = Squeeze(one) y = CumSum(x, a)",
    "y = Slice(x, one, many, one, two)",
    "y, z = Split<num_outputs=2, axis=1>(x)",
    "r = Concat<axis=0>(two, two) y = Tile(x, r)",
    "r = Concat<axis=0>(two, two, two, two) y = Pad(x, r)",
    "y = BatchNormalization(p, c, c, c, c)",
    "y = Conv(p, w)",
    "y = Conv<strides=[2,2]>(p, w, c)",
    'y = com.microsoft.FusedConv<activation="Relu">(p, w)',
    *(f"y = {each}<kernel_shape=[3,3]>(p)" for each in ("MaxPool", "AveragePool")),
    "y = GlobalAveragePool(p)",
    *(f'y = Resize<mode="{each}">(p, "", twice)' for each in ("nearest", "linear", "cubic")),
]
# With these the optimiser changes to its blocked layout, where the processor has one.
BLOCKED = [
    "q = Conv(p, w) r = MaxPool<kernel_shape=[2,2]>(q) s = AveragePool<kernel_shape=[2,2]>(r) "
    't = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", '
    'nearest_mode="floor">(s, "", twice) y = GlobalAveragePool(t)'
]
UNSAFE = "h = Cast<to=10>(p) y = Attention(h, h, h)"  # which shows that the program sees it

_RANDOM = np.random.default_rng(0)
INPUTS = {
    "x": _RANDOM.random((768, 768), np.float32),
    "p": _RANDOM.random((2, 16, 160, 160), np.float32),
    "v": _RANDOM.random(768, np.float32),
    "i": _RANDOM.integers(0, 768, 2048),
}
CONSTANTS = {
    **{name: np.int64([x]) for name, x in {"zero": 0, "one": 1, "two": 2, "many": 10**6}.items()},
    "w": _RANDOM.random((16, 16, 3, 3), np.float32),
    "c": _RANDOM.random(16, np.float32),
    "twice": np.float32([1, 1, 2, 2]),
}


def model_of(body):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]> g (float[768,768] x, '
        f"float[2,16,160,160] p, float[768] v, int64[2048] i) => (y) {{{body}}}"
    )
    used = {name for node in model.graph.node for name in node.input} & CONSTANTS.keys()
    model.graph.initializer.extend(onnx.numpy_helper.from_array(CONSTANTS[x], x) for x in used)
    return model


def watching_environment(thread_ids):
    """Returns one whose allocator is ONNX Runtime's own, but notes the threads that call it."""

    def create_allocator(default):
        table = ctypes.cast(default, ctypes.POINTER(c_void_p))
        allocate = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t)

        def note(_, size_bytes):
            thread_ids.add(threading.get_ident())
            return allocate(table[1])(default, size_bytes)

        free, info = ctypes.CFUNCTYPE(None, c_void_p, c_void_p), ctypes.CFUNCTYPE(*[c_void_p] * 2)
        kept.append(allocate(note))
        kept.append(free(lambda _, address: free(table[2])(default, address)))
        kept.append(info(lambda _: info(table[3])(default)))
        addresses = [ctypes.cast(each, c_void_p) for each in kept]
        kept.append(own := (c_void_p * 5)(18, *addresses, addresses[0]))
        return ctypes.addressof(own)

    kept, c_api.create_allocator = [], create_allocator
    env = Environment(thread_count=4)
    env.kept = kept
    return env


def run(env, session):
    api, values = env.api, (c_void_p * len(INPUTS))()
    for index, array in enumerate(INPUTS.values()):
        shape = (ctypes.c_int64 * array.ndim)(*array.shape)
        kind = ELEMENT_TYPES["FP32" if array.dtype == np.float32 else "INT64"]
        given = env.memory_info, array.ctypes.data, array.nbytes, shape, array.ndim, kind
        values[index] = c_api.pointer_from(api.create_tensor_with_data, *given)
    names, result = (ctypes.c_char_p * 4)(*map(str.encode, INPUTS)), (c_void_p * 1)()
    api.run(session, None, names, values, len(INPUTS), (ctypes.c_char_p * 1)(b"y"), 1, result)
    for value in (*values, *result):
        api.release_value(value)


def main():
    thread_ids, operators, straying = set(), set(), []
    env = watching_environment(thread_ids)
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "source.onnx"), Path(folder, "target.onnx")
        for body in (*BODIES, *BLOCKED, UNSAFE):
            onnx.save(model_of(body), path := source)
            if body in BLOCKED:
                env.save_optimized(source, path := target, "weights", Tuning())
            nodes = onnx.load(path, load_external_data=False).graph.node
            operators |= {(each.domain, each.op_type) for each in nodes}
            session = env.create_session(path, prepacks=True, uses_threads=True)
            thread_ids.clear()
            # On a busy machine, the other threads may miss a run or two.
            for _ in range(200 if body == UNSAFE else 4):
                if len(thread_ids) < 2:
                    run(env, session)
            straying += [body] * (len(thread_ids) > 1)
            env.api.release_session(session)
    json.dump({"operators": sorted(operators), "straying": straying}, sys.stdout)
    sys.stdout.flush()
    os._exit(0)  # or the library would call the allocator after Python has gone


if __name__ == "__main__":
    main()
