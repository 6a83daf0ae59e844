"""Calls from Python models to other models, and those that can never be answered."""

import pytest

from tests.support.harness import at_once, serving, write_model
from tests.support.python_models import (
    COUNT,
    DOUBLE,
    ask,
    each_request,
    eventually,
    write_chain,
    write_python,
    y_in,
)

NEVER = "the call can never be answered"
NEGATE = "g (float[n] x) => (float[n] y) { y = Neg(x) }"
WAYS = {
    "exec": "return answer(y_of(to({}, x - 1).exec()) if x[0] else x)",
    "async": "return answer(y_of(await to({}, x - 1).async_exec()) if x[0] else x)",
    "thread": """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(1) as pool:
            return answer(y_of(pool.submit(to({}, x - 1).exec).result()) if x[0] else x)
    """,
    "iterator": "return answer(y_of(next(to({}, x - 1).exec(decoupled=True))) if x[0] else x)",
}
BODIES = {
    "calls": """
        ys = [y_of(to(model, x).exec()) for model in ("negate", "double", "chain")]
        return answer(np.concatenate(ys))
    """,
    "large": """
        x = np.random.default_rng(0).random(3_000_000, np.float32)
        kept = [y_of(to("double", x + index).exec()) for index in range(3)]
        return answer([np.array_equal(y, 2 * (x + index)) for index, y in enumerate(kept)])
    """,
    "hoards": """
        kept = [y_of(to("negate", np.full(10_000, index)).exec()) for index in range(100)]
        return answer([(y == -index).all() for index, y in enumerate(kept)])
    """,
    "threads": """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(8) as pool:
            ys = list(pool.map(lambda n: y_of(to("negate", [n]).exec()), range(200)))
        return answer(np.concatenate(ys))
    """,
    "own-loop": """
        async def both():
            return await asyncio.gather(to("negate", x).async_exec(), to("double", x).async_exec())
        return answer(np.concatenate([y_of(each) for each in asyncio.run(both())]))
    """,
    "errors": """
        requests = [to("absent", x), to("negate", [x]), to("count", x)]
        requests.append(to("double", x, model_version=9))
        errors = [each.exec().error() for each in requests]
        print([each.message() for each in errors])
        return answer([each.code() for each in errors])
    """,
    "iterates": """
        responses = list(to("count", x).exec(decoupled=True))
        return answer([y_of(each)[0] if each.output_tensors() else -1 for each in responses])
    """,
    "iterates-twice": """
        responses, seen = to("count", x).exec(decoupled=True), []
        try:
            for _ in range(2):
                seen += [y_of(each)[0] for each in responses if each.output_tensors()]
        except pb_utils.TritonModelException as error:
            seen = [len(seen), "can be read only once" in str(error)]
        return answer(seen)
    """,
    "names-in-bytes": """
        pb_utils.Logger.log_info(b"a line")
        call = pb_utils.InferenceRequest(
            b"id", 0, [pb_utils.Tensor(b"x", x)], np.array([b"y"], object), b"negate"
        )
        return answer([*y_of(call.exec()), pb_utils.TritonError(b"text").message() == "text"])
    """,
    "zips": """
        first, second = (to("count", [8, 250_000]).exec(decoupled=True) for _ in range(2))
        pairs = [(b, a) for b, a in zip(second, first) if a.output_tensors()]
        return answer([y_of(b)[0] + y_of(a)[0] for b, a in pairs])
    """,
    "cancels": """
        responses = to("count", [1e9]).exec(decoupled=True)
        next(responses)
        responses.cancel()
        *_, last = responses
        return answer([last.error().code() == pb_utils.TritonError.CANCELLED])
    """,
    "times-out": """
        busy = to("sleeps", [1]).exec(decoupled=True)
        return answer([to("sleeps", [0], timeout=100_000).exec().error().code()])
    """,
    "sleeps": "time.sleep(float(x[0]))\nreturn answer(x)",
    "controls": """
        states = [pb_utils.is_model_ready("spare")]
        pb_utils.unload_model("spare")
        states.append(pb_utils.is_model_ready("spare"))
        pb_utils.load_model("spare")
        states += [pb_utils.is_model_ready("spare", "1"), pb_utils.is_model_ready("spare", "2")]
        try:
            pb_utils.load_model("absent")
        except pb_utils.TritonModelException as error:
            states.append("is not found" in str(error))
        return answer(states)
    """,
    "unloads-itself": "pb_utils.unload_model('unloads-itself')\nreturn answer(x)",
    "through": "return answer(y_of(to('around', x).exec()))",
    "ping": WAYS["exec"].format("'pong'"),
    "pong": WAYS["exec"].format("'ping'"),
    "calls-back": "return next(to('blocks-its-loop', [0]).exec(decoupled=True))",
    "patient": "return answer(y_of(to('sleeps', x).exec()))",
}

STREAMING = {
    "blocks-its-loop": (
        """
await asyncio.sleep(0.05)
sender.send(answer(y_of(to("calls-back", x).exec()) if x[0] else x), FINAL)""",
        True,
    ),
    "iterates-itself": (
        """
await asyncio.sleep(0.05)
sender.send(next(to("iterates-itself", [0]).exec(decoupled=True)) if x[0] else answer(x), FINAL)""",
        True,
    ),
    "awaits-itself": (
        """
responses = await to("awaits-itself", [0]).async_exec(True) if x[0] else iter([answer([7])])
sender.send(next(responses), FINAL)""",
        True,
    ),
    "works-meanwhile": (
        """
if not x[0]: return sender.send(answer([7]), FINAL)
call = lambda: sender.send(next(to("works-meanwhile", [0]).exec(decoupled=True)), FINAL)
threading.Thread(target=call).start()
time.sleep(1.2)""",
        False,
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model(folder, "negate", NEGATE)
    write_model(folder, "spare", NEGATE)
    write_python(folder, "double", DOUBLE)
    count = COUNT.replace(
        "sender.send(answer", "if sender.is_cancelled(): break\n        sender.send(answer"
    )
    write_python(folder, "count", count, decoupled=True)
    write_chain(folder, "chain", "double", "negate")
    write_chain(folder, "around", "through")
    for name, body in BODIES.items():
        write_python(folder, name, each_request(body))
    for way, body in WAYS.items():
        methods = each_request(body.format(repr(f"self-{way}")), is_async=way == "async")
        write_python(folder, f"self-{way}", methods, instances=2)
    gather = """
        responses = await asyncio.gather(*(to("double", [n]).async_exec() for n in range(50)))
        stream = await to("count", [3]).async_exec(decoupled=True)
        return answer([y_of(each)[0] for each in [*responses, *stream] if each.output_tensors()])
    """
    write_python(folder, "gathers", each_request(gather, is_async=True))
    for name, (body, is_async) in STREAMING.items():
        methods = each_request(f"sender = request.get_response_sender(){body}", is_async=is_async)
        write_python(folder, name, methods, decoupled=True)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    (folder / ".server.yaml").write_text("load: on-demand\nrun_timeout: 20s\n")
    with serving(folder, "--config", folder / ".server.yaml", logs_tracebacks=True) as server:
        yield server


@pytest.mark.parametrize(
    ("model", "x", "expected"),
    [
        ("calls", [3], [-3, 6, -6]),
        ("large", [0], [1, 1, 1]),
        ("hoards", [0], [1] * 100),
        ("threads", [0], [-n for n in range(200)]),
        ("own-loop", [3], [-3, 6]),
        ("gathers", [0], [*range(0, 100, 2), 0, 1, 2]),
        ("errors", [1], [2, 3, 5, 2]),  # NOT_FOUND, INVALID_ARG, UNSUPPORTED
        ("iterates", [3], [0, 1, 2, -1]),
        ("iterates", [3000], [*range(3000), -1]),
        ("iterates-twice", [2], [0, 1, 0, 1]),
        ("iterates-twice", [10, 250_000], [10, 1]),
        ("names-in-bytes", [2], [-2, 1]),
        ("zips", [0], list(range(0, 16, 2))),
        ("cancels", [0], [1]),
        ("controls", [0], [1, 0, 1, 0, 1]),
        ("unloads-itself", [5], [5]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_call_gets_its_answer(server, model, x, expected):
    assert y_in(ask(server, model, *x)) == expected


def test_a_call_is_counted_for_the_model_that_it_calls(server):
    before = server.metric("requests_total", model="chain", outcome="success")
    ask(server, "calls", 1).raise_for_status()
    assert server.metric("requests_total", model="chain", outcome="success") == before + 1


def test_a_calls_timeout_bounds_its_wait(server):
    ask(server, "sleeps", 0).raise_for_status()
    assert y_in(ask(server, "times-out", 0)) == [4]  # UNAVAILABLE


@pytest.mark.parametrize("way", WAYS)
def test_a_model_may_call_itself_as_deep_as_it_has_processes(server, way):
    assert y_in(ask(server, f"self-{way}", 1)) == [0]
    response = ask(server, f"self-{way}", 2)
    assert (response.status_code, NEVER in response.text) == (500, True), response.text
    assert y_in(ask(server, f"self-{way}", 1)) == [0]
    assert server.metric("process_restarts_total", model=f"self-{way}") == 0


def test_a_circle_of_two_models_or_through_an_ensemble_is_found(server):
    assert "among 'ping', 'pong'" in ask(server, "ping", 5).text
    assert f"step 1 ('through'): {NEVER}" in ask(server, "around", 1).text


def test_callers_who_take_every_process_between_them_all_get_an_answer_or_that_error(server):
    responses = at_once(lambda x: ask(server, ["ping", "pong"][x % 2], 1), range(12))
    assert [x.text for x in responses if x.status_code != 200 and NEVER not in x.text] == []
    assert 200 in [each.status_code for each in responses]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("blocks-its-loop", NEVER),
        ("iterates-itself", NEVER),
        ("awaits-itself", '"y":7.0'),
        ("works-meanwhile", '"y":7.0'),
    ],
)
def test_a_decoupled_models_circle_fails_only_if_it_can_never_end(server, model, expected):
    assert expected in server.http.post(f"/v2/models/{model}/generate", json={"x": 1}).text
    assert server.http.post(f"/v2/models/{model}/generate", json={"x": 0}).status_code == 200


def test_a_call_that_only_waits_long_is_left_alone(server):
    models = ["sleeps", "patient", "patient"]
    assert at_once(lambda model: y_in(ask(server, model, 0.75)), models) == [[0.75]] * 3


def test_calls_that_would_wait_for_the_callers_own_load_are_refused(server, folder):
    def starting(line):
        return f"{DOUBLE}def initialize(self, args):\n    {line}\n"

    write_python(folder, "early", starting("y_of(to('negate', [1]).exec())"))
    write_python(folder, "first", starting("pb_utils.load_model('second')"))
    write_python(folder, "second", starting("pb_utils.load_model('first')"))
    warmup = [{"inputs": {"x": {"dims": [1]}}}]
    write_python(folder, "warm", each_request("y_of(to('warm', x).exec())"), warmup=warmup)
    for name, cause in [
        ("early", "BLS is only supported during the 'execute' function"),
        ("first", "would wait for this model's own"),
        ("warm", "its warm-up has called it"),
    ]:
        assert cause in server.http.post(f"/v2/repository/models/{name}/load").text
    eventually(lambda: not any(each["in_flight"] for each in server.memory()["models"]))
