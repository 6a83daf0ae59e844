"""Graphs that TensorRT builds only after an edit."""

ROWS = "(float[N, 6] x) => (float[] y)"
# By name: a graph, and what the edits must take out of it. test_build_refusals.py builds them.
EDITED = {
    "unread_nodes": (f"{ROWS} {{y = Neg(x) i = NonZero(x) j = Neg(i)}}", "NonZero"),
    "constants": (
        f"""{ROWS} {{n = Shape<start=1>(x) ones = ConstantOfShape<value=int64[1] {{1}}>(n)
        range = NonZero(ones) f = Cast<to=1>(range) y = Add(x, f)}}""",
        "NonZero",
    ),
    "split_evenly": (
        f"""{ROWS} <int64 size = {{4}}, int64 i = {{1}}>
        {{s = SplitToSequence<axis=1>(x, size) y = SequenceAt(s, i)}}""",
        "SplitToSequence",
    ),
    "split_by_lengths": (
        f"""{ROWS} <int64[3] sizes = {{1, 3, 2}}, int64 i = {{-2}}>
        {{s = SplitToSequence<axis=-1>(x, sizes) y = SequenceAt(s, i)}}""",
        "SplitToSequence",
    ),
    "unbind": (
        f"""{ROWS} <int64 i = {{-1}}>
        {{s = SplitToSequence<axis=1, keepdims=0>(x) y = SequenceAt(s, i)}}""",
        "SplitToSequence",
    ),
    "stack": (
        f"""{ROWS} {{n = Neg(x) a = SequenceConstruct(x, n) b = SequenceInsert(a, x)
        count = SequenceLength(b) k = Cast<to=1>(count)
        all = ConcatFromSequence<axis=-1, new_axis=1>(b) y = Mul(all, k)}}""",
        "SequenceConstruct",
    ),
    "definition": (
        """(float[N, 6] x) => (float[] y) <int64[1] size = {4}>
        {y = CenterCropPad<axes=[1]>(x, size)}""",
        "CenterCropPad",
    ),
}
