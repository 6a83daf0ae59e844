"""Models whose rows can't be batched, each with the reason that a load should give."""

ROWS = "g (float[N, 4] x) => (float[N, 4] y)"
AXIS_0 = "<int64[1] axis = {0}>"
PICKY = """g (int64[N] i) => (float[N] y) <int64 ten = {1000}, float[2] table = {5, 7}> {
    j = Sub(i, ten) y = Gather(table, j)}"""
# By name: a graph whose rows depend on each other or on chance, and what the check says of it.
UNBATCHABLE = {
    "sum": (f"g (float[N, 4] x) => (float[1, 4] y) {AXIS_0} {{y = ReduceSum(x, axis)}}", "split"),
    "nonzero": ("g (float[N, 4] x) => (int64[2, M] y) {y = NonZero(x)}", "split"),
    "first_row_only": (
        ROWS
        + """{rows = Shape<end=1>(x) ones = ConstantOfShape<value=float[1] {1}>(rows)
        zero = Constant<value_int=0>() index = CumSum<exclusive=1>(ones, zero)
        later = Cast<to=9>(index) first = Not(later) mask = Cast<to=1>(first)
        one = Constant<value_ints=[1]>() column = Unsqueeze(mask, one) y = Mul(x, column)}""",
        "changes in a batch",
    ),
    "time": (ROWS + "<int64 axis = {0}> {y = CumSum(x, axis)}", "changes in a batch"),
    "softmax": (ROWS + "{y = Softmax<axis=0>(x)}", "changes in a batch"),
    "faint_leak": (
        ROWS
        + """<int64[1] axis = {0}, float small = {0.00001}> {
        mean = ReduceMean(x, axis) leak = Mul(mean, small) y = Add(x, leak)}""",
        "with its batch-mates",
    ),
    "leak_beside_a_huge_value": (
        ROWS
        + """<int64 axis = {0}, float[4] mask = {0, 0, 0, -1000000000}> {
        sums = CumSum(x, axis) y = Add(sums, mask)}""",
        "changes in a batch",
    ),
    "trimmed_to_the_longest": (
        """g (float[N, L] x, int64[N, L] mask) => (float[N, M] y) <int64[1] zero = {0}> {
        used = ReduceMax<keepdims=0>(mask, zero) keep = Cast<to=9>(used)
        y = Compress<axis=1>(x, keep)}""",
        "with its batch-mates",
    ),
    "scaled_difference": (
        """g (float[N, 4] a, float[N, 4] b) => (float[N, 4] y) {
        d = Sub(a, b) most = ReduceMax(d) scaled = Mul(d, most) y = Add(b, scaled)}""",
        "changes in a batch",
    ),
    "rescaled_if_bright": (
        ROWS
        + """<float limit = {128}, float full = {255}, float one = {1}> {most = ReduceMax(x)
        bright = Greater(most, limit) scale = Where(bright, full, one) y = Div(x, scale)}""",
        "with its batch-mates",
    ),
    "split_words": (
        "g (string[N] x) => (string[N, M] y, int64[N] n) {y, n = StringSplit(x)}",
        "with its batch-mates",
    ),
    "quantised": (
        ROWS + "{q, scale, zero = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, zero)}",
        "DynamicQuantizeLinear",
    ),
    "unique": ("g (float[N] x) => (float[M] y) {y = Unique<sorted=0>(x)}", "split"),
    "one_row": (
        "g (float[N, 4] x) => (float[1, 4] y) <int64[2] s = {1, 4}> {y = Reshape(x, s)}",
        "input of 3 rows",
    ),
    "state_on_axis_1": (
        "g (float[N, 4] x, float[2, N, 4] h) => (float[2, N, 4] y) {y = Add(x, h)}",
        "input 'h'",
    ),
    "shared_input": (
        "g (float[N, 4] x, float[4] b) => (float[N, 4] y) {y = Add(x, b)}",
        "input 'b'",
    ),
}
