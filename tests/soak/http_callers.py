"""The soak's HTTP callers. Each function takes one turn, on a connection that it is lent."""

import asyncio
import gzip
import random
import zlib

import numpy as np
import orjson

from benchmarks.common.raw_http import HEADER_LENGTH, connect, get, post, with_binary
from tests.soak.models import (
    BUSY,
    DESERTED,
    HELD,
    LARGE,
    LONG,
    MAX_ROWS,
    MODELS,
    PINNED,
    RARE,
    ROWS,
    replace,
)
from tests.soak.tally import Question

MAX_REQUEST_BYTES = 1 << 20
UNKNOWN = "(unknown)"  # the server's label for names and versions that it lacks
_PACK = {b"gzip": gzip.compress, b"deflate": zlib.compress}
_UNPACK = {b"gzip": gzip.decompress, b"deflate": zlib.decompress}
_BOMB = gzip.compress(bytes(16 * MAX_REQUEST_BYTES))
_GZIP = b"content-encoding: gzip\r\n"


def _path(question):
    version = question.version and f"/versions/{question.version}"
    return f"/v2/models/{question.model.name}{version}/infer"


def _document(question, **changes):
    tensor = {"name": "x", "datatype": "INT32", "shape": question.shape, "data": question.values}
    return {"id": question.id, "inputs": [tensor | changes]}


def _dumps(document):
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def _request(question, **parameters):
    return post(_path(question), _dumps(_document(question) | {"parameters": parameters}))


def _judge(tally, kind, question, response):
    status, headers, body = response
    if encoding := headers.get(b"content-encoding"):
        body = _UNPACK[encoding](body)
    json_bytes = int(headers.get(HEADER_LENGTH, len(body)))
    document = orjson.loads(body[:json_bytes])
    if status != 200:
        if status == 503 and b"retry-after" not in headers:
            tally.fault("status", kind, "a 503 without Retry-After")
        return tally.refused(kind, question, status, document["error"])
    (output,) = document["outputs"]
    if "data" in output:
        values = np.array(output["data"], np.float32)
    else:
        values = np.frombuffer(body, np.float32, offset=json_bytes)
    names = document.get("id"), document["model_name"], document["model_version"]
    return tally.answered(kind, question, *names, output["shape"], values)


async def _ask(tally, connection, kind, question, **parameters):
    _judge(tally, kind, question, await connection.send(_request(question, **parameters)))


async def plain(tally, connection):
    await _ask(tally, connection, "JSON", Question(random.choice(BUSY)))


async def binary(tally, connection):
    question = Question(random.choice(BUSY))
    content = question.values.tobytes()
    document = _document(question, data=None, parameters={"binary_data_size": len(content)})
    document["parameters"] = {"binary_data_output": True}
    request = post(_path(question), *with_binary(document, content))
    _judge(tally, "binary", question, await connection.send(request))


async def with_priority(tally, connection):
    question = Question(random.choice(BUSY))
    await _ask(tally, connection, "priority", question, priority=random.randint(1, 3))


async def compressed(tally, connection):
    question, encoding = Question(random.choice(BUSY)), random.choice(list(_PACK))
    headers = b"content-encoding: %s\r\naccept-encoding: %s\r\n" % (encoding, encoding)
    request = post(_path(question), _PACK[encoding](_dumps(_document(question))), headers)
    _judge(tally, "compressed", question, await connection.send(request))


async def pipelined(tally, connection):
    questions = [Question(random.choice(BUSY)) for _ in range(3)]
    responses = await asyncio.gather(*(connection.send(_request(each)) for each in questions))
    for question, response in zip(questions, responses, strict=True):
        _judge(tally, "pipelined", question, response)


async def large(tally, connection):
    question = Question(PINNED, (random.randint(4, MAX_ROWS), LARGE))
    data = random.choice([question.values, question.values.reshape(question.shape)])
    headers = random.choice([b"", b"accept-encoding: gzip\r\n"])
    request = post(_path(question), _dumps(_document(question, data=data)), headers)
    _judge(tally, "large JSON", question, await connection.send(request))


async def rare(tally, connection):
    await _ask(tally, connection, "rare model", Question(random.choice(RARE)))


async def with_timeout(tally, connection):
    """It runs out while waiting for a batch, a stream or a load, or just as the wait ends."""
    question = Question(random.choice([HELD, *MODELS]), timeout_us=int(10 ** random.uniform(2, 5)))
    await _ask(tally, connection, "timeout", question, timeout=question.timeout_us)


def _port(connection):
    return connection.transport.get_extra_info("peername")[1]


async def burst(tally, connection):
    """More at once than the queue takes."""

    async def one():
        with await connect(_port(connection), tally.stray) as own:
            await _ask(tally, own, "burst", Question(HELD, (1, 4)))

    await asyncio.gather(*(one() for _ in range(2 * HELD.config["queue"]["max_size"])))


async def leave(tally, connection):
    question, is_whole = Question(random.choice(DESERTED)), random.random() < 0.5
    request = _request(question)
    with await connect(_port(connection)) as own:
        own.transport.write(request if is_whole else request[: -random.randint(1, 40)])
        await asyncio.sleep(random.uniform(0, 0.03))
    tally.abandon("left while queued" if is_whole else "left mid-body", question)


def _bad_requests(question):
    """By name: the status, the model that it is counted under, and how to make it."""
    path, name, good = _path(question), question.model.name, _dumps(_document(question))
    too_large = [LONG, 1] if question.model.limits_rows else [1, LARGE + 1]

    def tensor(**changes):
        return 400, name, lambda: post(path, _dumps(_document(question, **changes)))

    def body(status, content, headers=b""):
        return status, name, lambda: post(path, content, headers)

    return {
        "cut short": body(400, good[:-9]),
        "empty": body(400, b""),
        "not text": body(400, random.randbytes(64)),
        "deep": body(400, good.replace(b'"data":', b'"data":' + b"[" * 2000)),
        "no inputs": body(400, b'{"inputs": []}'),
        "unknown input": tensor(name="z"),
        "wrong datatype": tensor(datatype="INT64"),
        "negative shape": tensor(shape=[-1, 4]),
        "vast shape": tensor(shape=[1 << 32, 1 << 32], data=[]),
        "too few values": tensor(data=[1]),
        "fractions": tensor(data=[1.9] * 4),
        "ragged": tensor(shape=[2, 2], data=[[1], [2, 3, 4]]),
        "too large": tensor(shape=too_large, data=[1] * max(too_large)),
        "fails its run": tensor(data=[1, 2, ROWS, 3]),  # in a batch with sound ones
        "unknown output": body(400, good[:-1] + b',"outputs":[{"name":"z"}]}'),
        "header length": body(400, good, b"%s: 99999\r\n" % HEADER_LENGTH),
        "not gzip": body(400, good, _GZIP),
        "unknown encoding": body(501, good, b"content-encoding: br\r\n"),
        "bomb": body(413, _BOMB, _GZIP),
        "oversized": (413, name, lambda: post(path, bytes(MAX_REQUEST_BYTES + 1))),
        "unknown model": (404, UNKNOWN, lambda: post(f"/v2/models/m{question.id}/infer", good)),
        "unknown version": (
            404,
            UNKNOWN,
            lambda: post(f"/v2/models/{name}/versions/9{question.id}/infer", good),
        ),
        "wrong method": (405, None, lambda: get(path)),
        "unknown route": (404, None, lambda: get(f"/{question.id}")),
        "huge header": (431, None, lambda: post(path, b"", b"x: %s\r\n" % (b"x" * 66_000))),
        "not HTTP": (400, None, lambda: b"\x16\x03\x01 hello\r\n\r\n"),
    }


async def bad(tally, connection):
    flaw, (status, name, make) = random.choice([*_bad_requests(Question(PINNED, (1, 4))).items()])
    if name:
        response = await connection.send(make())
    else:  # the server may close the connection
        with await connect(_port(connection), tally.stray) as own:
            response = await own.send(make())
    tally.count("bad", name, name and "invalid")
    if response.status != status or not orjson.loads(response.body)["error"]:
        tally.fault("status", flaw, f"{response.status} {response.body}, expected {status}")


async def _call(tally, connection, request, status=200):
    response = await connection.send(request)
    if response.status != status:
        tally.fault("status", request.split()[1].decode(), f"{response.status} {response.body}")


async def watch(tally, connection):
    paths = "/metrics", "/v2/memory", "/v2/health/ready", "/v2/models/stats", "/v2/models/pinned"
    await _call(tally, connection, random.choice([*map(get, paths), post("/v2/repository/index")]))


def control(model, action):
    return post(f"/v2/repository/models/{model.name}/{action}")


class Operator:
    """Its turns come one at a time, so that it knows which revisions may answer."""

    def __init__(self, repository):
        self._repository = repository

    async def reload(self, tally, connection):
        model = random.choice(MODELS)
        model.written += 1
        model.write(self._repository)
        await _call(tally, connection, control(model, "load"))
        model.loaded = model.written
        tally.calls["reloads"] += 1

    async def reload_broken(self, tally, connection):
        """Only a model that is never evicted can serve on without its file."""
        path = PINNED.file(self._repository, "1")
        content = path.read_bytes()
        replace(path, content[: len(content) // 2])
        await _call(tally, connection, control(PINNED, "load"), 400)
        replace(path, content)
        tally.calls["reloads of a broken file"] += 1

    async def unload(self, tally, connection):
        model = random.choice([each for each in MODELS if each not in (PINNED, *DESERTED)])
        for action in ("unload", "load"):
            model.phase += 1
            await _call(tally, connection, control(model, action))
            model.phase += 1
            await asyncio.sleep(0.05)
        tally.calls["unloads and loads"] += 1

    async def trim(self, tally, connection):
        await _call(tally, connection, post("/v2/memory/trim"))
        tally.calls["trims"] += 1
