"""A model whose need depends on a caller's values, and samples for it."""

import json

import numpy as np

from tests.support.harness import parse_model, tensor


def finder(width):
    """It lists where its input is above 1, so that made-up ones and zeros need the least."""
    return parse_model(f"""g (float[N, {width}] x) => (int64[2, F] y) <float one = {{1}}> {{
        above = Greater(x, one) y = NonZero(above)}}""")


def marked(rows, width, share):
    """Returns an input in which that share of each row is found."""
    x = np.zeros((rows, width), np.float32)
    x[:, : int(width * share)] = 2
    return x


def found_in(x):
    return np.count_nonzero(x > 1)


def write_samples(folder, arrays):
    """Writes a sample of `x` for each array, and returns the value for `samples`."""
    bodies = ({"inputs": [tensor("x", "FP32", x.shape, x.ravel().tolist())]} for x in arrays)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "samples.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    return "samples.jsonl"
