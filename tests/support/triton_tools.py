"""Models and calls that the tests of Triton's extensions, gRPC and command line share."""

import time

from tests.support.harness import write_model

NEGATE = "g (float[N, 4] x) => (float[N, 4] y) {y = Neg(x)}"
# A lone row waits in the queue until a second one fills its batch.
HELD = {"max_batch_size": 2, "batching": {"max_delay": "1h"}}


def adding(number):
    """Its answer tells which file it came from."""
    return f"g (float[N, 4] x) => (float[N, 4] y) <float c = {{{number}}}> {{y = Add(x, c)}}"


def write_triton_model(repository, name, model, pbtxt, files=()):
    write_model(repository, name, model)
    for file, text in {"config.pbtxt": pbtxt, **dict(files)}.items():
        (repository / name / file).write_text(text)


def until(condition):
    """For a state that the server reaches by itself, and that nothing announces."""
    give_up_s = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up_s, "it never came about"
        time.sleep(0.02)


def statistics(server, model):
    (found,) = server.http.get(f"/v2/models/{model}/stats").raise_for_status().json()["model_stats"]
    return found


def index(server):
    rows = server.http.post("/v2/repository/index").raise_for_status().json()
    return {row["name"]: row for row in rows}
