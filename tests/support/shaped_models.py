"""Small models that run only certain shapes, as real ones do, though their files don't say so."""

import numpy as np
from onnx import numpy_helper

from tests.support.harness import parse_model

WIDTH = 64
POSITIONS = 300


def _with(graph, **weights):
    model = parse_model(graph)
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def doubling(gain=2):
    """It runs any length."""
    graph = f"g (float[batch, length, {WIDTH}] x) => (float[batch, length, {WIDTH}] y)"
    return _with(f"{graph} {{ a = Mul(x, gain) y = Relu(a) }}", gain=np.float32(gain))


def values(length, rows=1):
    count = rows * length * WIDTH
    return (np.arange(count, dtype=np.float32) % 7).reshape(rows, length, WIDTH)


def positioned(count=POSITIONS):
    """Like BERT, it has a table of positions, and so a longest length."""
    return _with(
        f"""g (float[batch, length, {WIDTH}] x) => (float[batch, length, {WIDTH}] y) {{
        length = Shape<start = 1, end = 2>(x)
        own = Slice(table, zero, length, zero)
        y = Add(x, own) }}""",
        table=np.ones((count, WIDTH), np.float32),
        zero=np.array([0]),
    )


def counting_positions():
    """Like MPNet, it counts only the ids that aren't 1, which is its padding."""
    return _with(
        f"""g (int64[batch, length] ids) => (float[batch, length, {WIDTH}] y) {{
        is_pad = Equal(ids, one) is_word = Not(is_pad) words = Cast<to = 7>(is_word)
        places = CumSum(words, one) y = Gather(table, places) }}""",
        table=np.ones((POSITIONS, WIDTH), np.float32),
        one=np.array(1),
    )


def listing_words(*, has_table=True):
    """It lists its ids that are 0, so values decide a size. Without a table, it indexes that list.

    Made-up ids then leave the list too short for a long row, where a caller's needn't.
    """
    source = "table" if has_table else "listed"
    return _with(
        f"""g (int64[batch, length] ids) => (float[batch, length, 2] y, int64[2, n] at) {{
        is_zero = Equal(ids, zero) at = NonZero(is_zero) pairs = Transpose(at)
        found = Cast<to = 1>(pairs) listed = Concat<axis = 0>(lead, found)
        is_word = Not(is_zero) words = Cast<to = 7>(is_word)
        places = CumSum(words, one) y = Gather({source}, places) }}""",
        table=np.ones((POSITIONS, 2), np.float32),
        lead=np.ones((20, 2), np.float32),
        zero=np.array(0),
        one=np.array(1),
    )


def pyramid():
    """Like a detector, it needs 3 channels, and sides that are multiples of 32."""
    return _with(
        """g (float[n, c, height, width] x) => (float[n, 2, height, width] y) {
        a = Conv(x, kernel)
        small = MaxPool<kernel_shape = [32, 32], strides = [32, 32]>(a)
        large = Resize(small, , scales)
        y = Add(a, large) }""",
        kernel=np.ones((2, 3, 1, 1), np.float32),
        scales=np.array([1, 1, 32, 32], np.float32),
    )


def listening():
    """Like wav2vec2, it needs 400 samples at least."""
    return _with(
        """g (float[batch, samples] x) => (float[batch, 4, frames] y) {
        wave = Unsqueeze(x, one) y = Conv<strides = [320]>(wave, kernel) }""",
        kernel=np.ones((4, 1, 400), np.float32),
        one=np.array([1]),
    )


def whispering():
    """Like Whisper's encoder, it runs only 80 by 3000, whatever its file says."""
    return _with(
        """g (float[batch, features, frames] x) => (float[batch, 2, 1500] y) {
        a = Conv<strides = [2]>(x, kernel) y = Add(a, places) }""",
        kernel=np.ones((2, 80, 1), np.float32),
        places=np.ones((2, 1500), np.float32),
    )


MASKED = """g (float[?, ?] x, float[?, ?] mask) => (float[?, 2, ?] y) {
    one = Constant<value = int64[1] {1}>()
    a = Unsqueeze(x, one) b = Unsqueeze(mask, one) y = Concat<axis = 1>(a, b) }"""
WITH_PAST = """g (float[batch, new] x, float[batch, past] old, float[batch, total] mask)
    => (float[batch, 2, total] y) {
    one = Constant<value = int64[1] {1}>() all = Concat<axis = 1>(old, x)
    a = Unsqueeze(all, one) b = Unsqueeze(mask, one) y = Concat<axis = 1>(a, b) }"""
FEW_ROWS = """g (float[batch, n] x) => (float[batch, n] y) {
    rows = Shape<end = 1>(x) zero = Constant<value = int64[1] {0}>()
    table = Constant<value = float[6, 1] {1, 2, 3, 4, 5, 6}>()
    own = Slice(table, zero, rows, zero) y = Add(x, own) }"""
# It limits the product of its sides, which no one of them shows.
LIMITED_AREA = """g (float[batch, height, width] x) => (float[batch, area] y) {
    flat = Flatten(x) area = Shape<start = 1>(flat) zero = Constant<value = int64[1] {0}>()
    size = Constant<value = int64[1] {65536}>() table = ConstantOfShape(size)
    own = Slice(table, zero, area) y = Add(flat, own) }"""
