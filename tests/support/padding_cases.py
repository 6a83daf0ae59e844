"""Models whose answers padding would change."""

PAD = {"pad": {"axis": "L"}}
AXIS_1 = "<int64[1] axis = {1}>"
REDUCED = "g (float[N, L] x) => (float[N, 1] y)" + AXIS_1
# By name: a graph whose answer depends on the padding.
UNPADDABLE = {
    "mean": REDUCED + "{y = ReduceMean(x, axis)}",
    "max": REDUCED + "{y = ReduceMax(x, axis)}",
    "min": REDUCED + "{y = ReduceMin(x, axis)}",
    "softmax": "g (float[N, L] x) => (float[N, L] y) {y = Softmax(x)}",
    "last": "g (float[N, L] x) => (float[N, 1] y) <int64[1] i = {-1}> {y = Gather<axis=1>(x, i)}",
    "twice": "g (float[N, L] x) => (float[N, M] y) {y = Concat<axis=1>(x, x)}",
    "first_four": """g (float[N, L] x) => (float[N, M] y) <int64[1] start = {0}, int64[1] end = {4},
        int64[1] axis = {1}> {y = Slice(x, start, end, axis)}""",
    "ignores_its_mask": f"""g (float[N, L] x, float[N, L] mask) => (float[N, 1] y) {AXIS_1} {{
        kept = Mul(x, mask) y = ReduceMax(kept, axis)}}""",
    "index_out_of_range": """g (int64[N, L] x) => (float[N, L] y)
        <int64 k = {3}, float[2] table = {5, 7}> {
        s = Sign(x) t = Mul(s, k) i = Sub(t, k) y = Gather(table, i)}""",
}


def dims(rows, length):
    return {"dims": {"N": rows, "L": length}}
