"""What models' code does with its tensors and its process, none of which may harm a caller."""

import json

import pytest

from tests.support.harness import at_once, serving, tensor
from tests.support.python_models import ask, each_request, logged, write_python, y_in

MODELS = {
    "forks": """
        import multiprocessing
        if x[0] == 1:  # the child reads its input only once a later request has come
            self.parent, child = multiprocessing.Pipe()
            read = lambda: child.send(child.recv() and float(x.max()))
            multiprocessing.get_context("fork").Process(target=read).start()
        elif x[0] == 9:
            self.parent.send(True)
            return answer([self.parent.recv()])
        return answer([0])
    """,
    "logs-its-garbage": """
        class Noisy:
            def __del__(self):
                pb_utils.Logger.log_verbose("gone")
        import gc
        gc.set_threshold(int(x[0]))
        noisy = Noisy()
        noisy.cycle = noisy
        return answer(x)
    """,
    "measures": "return answer([len(json.loads(request.parameters())['text']) // 1000])",
}
REUSES = """
def execute(self, requests):
    scratch, responses = np.zeros((1, 4), np.float32), []
    for request in requests:
        scratch[:] = x_of(request)[0, 0]
        responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("y", scratch[:, ::2])]))
    return responses
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, body in MODELS.items():
        write_python(folder, name, each_request(body))
    batching = {"enabled": True, "max_delay": "5s"}
    write_python(folder, "reuses", REUSES, max_batch_size=2, batching=batching)
    ends = "def finalize(self):\n    print('ended', asyncio.run(asyncio.sleep(0, 'well')))\n"
    write_python(folder, "ends", each_request("return answer(x)", is_async=True) + ends)
    with serving(folder, "--load", "on-demand") as server:
        yield server


def test_a_view_of_a_buffer_that_is_used_again_keeps_its_values(server):
    def send(value):
        return y_in(server.post("reuses", tensor("x", "FP32", [1, 1], [value])))

    assert at_once(send, [1, 2]) == [[1, 1], [2, 2]]


def test_a_forked_child_never_sees_a_later_requests_input(server):
    for value in (1, 2, 3, 4):
        ask(server, "forks", *[value] * 20_000).raise_for_status()
    assert y_in(ask(server, "forks", 9)) == [1]


def test_garbage_may_log_whenever_it_is_collected(server):
    for threshold in range(1, 120):
        assert y_in(ask(server, "logs-its-garbage", threshold)) == [threshold]


def test_parameters_may_grow_many_times_over_when_they_are_escaped(server):
    body = json.dumps({"x": 0, "text": "\x7f" * 10_000_000}, ensure_ascii=False)
    assert server.http.post("/v2/models/measures/generate", content=body).json()["y"] == 10_000


def test_an_async_models_finalize_may_run_a_loop_of_its_own(server):
    ask(server, "ends", 1).raise_for_status()
    server.http.post("/v2/repository/models/ends/unload").raise_for_status()
    assert logged(server, "ended well")
