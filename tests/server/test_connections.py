"""One HTTP connection, byte by byte: its head, its pace, its pipeline and its end."""

import gc
import json
import weakref

import pytest

from tests.support.harness import tensor, write_model
from tests.support.listening import EXPAND, ROW, Wire, expanding, head, listening, post
from tests.support.triton_tools import HELD, NEGATE, until

MAX_BODY, MAX_HEAD = 1 << 20, 1 << 16
FLOOD = 24 << 20  # more than the sockets' buffers hold
LIVE = b"GET /v2/health/live HTTP/1.1"
CHUNKED = b"transfer-encoding: chunked"
H2C = b"connection: Upgrade, HTTP2-Settings", b"upgrade: h2c", b"http2-settings: AAMAAABkAAQAAP__"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model(folder, "negate", NEGATE)
    write_model(folder, "held", NEGATE, HELD)
    write_model(folder, "expand", EXPAND)
    limits = {"max_request_size": MAX_BODY, "max_response_size": FLOOD + 1000}
    with listening(folder, tmp_path_factory.mktemp("cache"), **limits) as server:
        yield server


@pytest.fixture(params=["new", "used"])
def either(server, request):
    with Wire(server) as wire:
        if request.param == "used":
            wire.send(post())
            assert wire.status() == 200
        yield wire


@pytest.fixture
def wire(server):
    with Wire(server) as wire:
        until(lambda: server.connection_of(wire))
        yield wire


def feed(server, wire, *reads):
    """As if the server had read each by itself, which a socket can't promise."""
    until(lambda: server.connection_of(wire))
    connection = server.connection_of(wire)
    server.call(lambda: list(map(connection.data_received, reads)))


def numbered(number, *headers, size=0):
    body = json.dumps({"id": str(number), **json.loads(ROW)}).encode()
    return post(body.ljust(size), *headers)


def number_of(wire):
    return int(json.loads(wire.response()[2])["id"])


def hold(server, wire, then=b""):
    feed(server, wire, post(model=b"held") + then)
    until(lambda: server.intake.replies)


def release(server):
    assert server.http.post("/v2/models/held/infer", content=ROW).status_code == 200


# The head


LARGE_HEADS = {
    "one header": lambda size: head(b"cookie: " + b"c" * size, line=LIVE),
    "many headers": lambda size: head(*[b"a: bbbbb"] * (size // 10), line=LIVE),
    "a URL": lambda size: head(line=b"GET /v2/health/live?" + b"q" * size + b" HTTP/1.1"),
}


@pytest.mark.parametrize("kind", LARGE_HEADS)
def test_a_head_may_have_64_kib_however_it_is_cut(server, either, kind):
    fits, exceeds = (LARGE_HEADS[kind](MAX_HEAD + each) for each in (-100, 100))
    feed(server, either, fits[:30], fits[30:-1], fits[-1:])
    assert either.status() == 200
    feed(server, either, exceeds[:-10], exceeds[-10:])
    assert either.refusal() == (431, "the headers exceed the maximum allowed, 65536 bytes")
    assert either.has_ended()


@pytest.mark.parametrize("kind", LARGE_HEADS)
def test_a_huge_head_is_refused_before_its_end_and_its_sender_is_told(wire, kind):
    wire.send(LARGE_HEADS[kind](FLOOD)[:-20])
    assert wire.status() == 431


def test_trailers_have_the_limit_of_headers(wire):
    wire.send(head(CHUNKED) + b"0\r\nlong: " + b"t" * FLOOD)
    assert wire.status() == 431


def test_so_have_those_of_a_request_that_was_refused(wire):
    wire.send(head(CHUNKED, line=b"POST /nowhere HTTP/1.1"))
    assert wire.status() == 404
    wire.send(b"0\r\nlong: " + b"t" * MAX_BODY)
    assert wire.has_ended()


def test_a_trailer_is_no_header(wire):
    wire.send(head(CHUNKED) + b"%x\r\n%s\r\n0\r\ncontent-encoding: gzip\r\n\r\n" % (len(ROW), ROW))
    assert wire.status() == 200


def test_the_framing_of_many_chunks_is_no_head(server, wire):
    reads = [x for byte in ROW.ljust(20_000) for x in (b"1\r\n", bytes([byte]), b"\r\n")]
    feed(server, wire, head(CHUNKED), *reads, b"0\r\n\r\n")
    assert wire.status() == 200


def test_nor_is_the_body_before_a_head(server, wire):
    first, second = numbered(1, size=3 * MAX_HEAD), numbered(2)
    feed(server, wire, first[:200], first[200:] + second[:20], second[20:])
    assert [number_of(wire), number_of(wire)] == [1, 2]


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"\x16\x03\x01\x02\x00\x01", 400),  # TLS
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),  # gRPC
        (head(line="GET /v2/models/café HTTP/1.1".encode()), 400),
        (head(line=b"GET http://test HTTP/1.1"), 400),
        (head(line=b"GET http://test:port/v2 HTTP/1.1"), 400),
        (head(b"content-length: -1"), 400),
        (head(b"content-length: 1", b"content-length: 2"), 400),
        (head(b"content-length: 1", CHUNKED), 400),
        (head(b"connection: upgrade", b"upgrade : h2c"), 400),
        (head(CHUNKED, b"expect: 100-continue") + b"size\r\n", 400),
        (head(line=b"CONNECT test:80 HTTP/1.1"), 405),
    ],
)
def test_what_is_not_http_is_refused_in_json(either, request_bytes, status):
    either.send(request_bytes)
    assert either.refusal()[0] == status
    assert either.has_ended()


def test_a_length_may_have_any_number_of_leading_zeros(wire):
    wire.send(head(b"content-length: %05000d" % len(ROW)) + ROW)
    assert wire.status() == 200


# A refusal while the body is still arriving


def test_the_rest_of_a_refused_body_is_thrown_away_and_the_connection_goes_on(server, wire):
    wire.send(post(bytes(FLOOD)))
    assert wire.status() == 413
    assert server.connection_of(wire).cycle.body == b""
    wire.send(post())
    assert wire.status() == 200


@pytest.mark.parametrize("closing", [b"HTTP/1.1\r\nconnection: close", b"HTTP/1.0"])
def test_a_caller_that_wants_the_connection_closed_still_gets_its_refusal(wire, closing):
    """As Python's urllib does, and nginx."""
    wire.send(post(bytes(FLOOD)).replace(b"HTTP/1.1", closing, 1))
    assert wire.status() == 413
    assert wire.has_ended()


def test_a_refused_caller_that_stays_is_let_go(server, wire):
    wire.send(b"nonsense\r\n")
    assert wire.status() == 400
    server.sweep(wire, 3)
    until(lambda: not server.connection_of(wire))


def test_a_caller_that_asks_first_is_told_to_go_on(wire):
    for _ in range(2):
        wire.send(post(ROW, b"expect: 100-continue").removesuffix(ROW))
        assert wire.status() == 100
        wire.send(ROW)
        assert wire.status() == 200


def test_or_is_refused_before_it_sends_the_body(wire):
    wire.send(head(b"content-length: %d" % FLOOD, b"expect: 100-continue"))
    status, headers, _ = wire.response()
    assert (status, headers["connection"]) == (413, "close")
    assert wire.has_ended()


# Pipelining and upgrades


@pytest.mark.parametrize("offer", [(), H2C])
def test_pipelined_requests_are_answered_in_order_whatever_they_offer(wire, offer):
    wire.send(b"".join(numbered(x, *offer, size=100_000 * (x % 10 == 0)) for x in range(50)))
    assert [number_of(wire) for _ in range(50)] == list(range(50))


@pytest.mark.parametrize("bad", [b"nonsense\r\n", head(CHUNKED) + b"size\r\n"])
def test_those_before_a_bad_one_are_answered_first(server, wire, bad):
    feed(server, wire, numbered(1) + numbered(2) + bad)
    assert [number_of(wire), number_of(wire), wire.status()] == [1, 2, 400]
    assert wire.has_ended()


def test_a_pipeline_has_a_limit(server, wire):
    feed(server, wire, b"".join(map(numbered, range(300))))
    assert [number_of(wire) for _ in range(257)] == list(range(257))
    assert wire.refusal() == (429, "more than 256 requests are pipelined on one connection")
    assert wire.has_ended()


# Time


@pytest.mark.parametrize(("limit_s", "allowed_s"), [(10, 10), (60, 20), (0, 75)])
def test_a_silent_connection_is_closed_without_a_word(server, wire, limit_s, allowed_s):
    server.sweep(wire, allowed_s - 5, limit_s)
    assert not server.connection_of(wire).transport.is_closing()
    server.sweep(wire, allowed_s + 1, limit_s)
    assert wire.has_ended()


def test_an_idle_connection_outlasts_the_read_timeout_and_common_proxies(server, wire):
    for _ in range(2):
        server.sweep(wire, 0)
        wire.send(post())
        assert wire.status() == 200
        server.sweep(wire, 65, limit_s=10)
    server.sweep(wire, 76)
    assert wire.has_ended()


@pytest.mark.parametrize("sent_bytes", [20, -20], ids=["head", "body"])
@pytest.mark.parametrize(("limit_s", "later_s"), [(10, 11), (60, 21)], ids=["slow", "stalled"])
def test_a_request_that_takes_too_long_gets_408(server, either, sent_bytes, limit_s, later_s):
    feed(server, either, post(ROW.ljust(MAX_BODY))[:sent_bytes])
    server.sweep(either, later_s, limit_s)
    assert either.refusal() == (408, "the request took too long to arrive")
    assert either.has_ended()
    until(lambda: not server.intake.reading.held_bytes and not server.intake.call_count)


@pytest.mark.parametrize("sent_bytes", [20, -20], ids=["head", "body"])
@pytest.mark.parametrize(("limit_s", "later_s"), [(10, 5), (60, 15), (0, 1e6)])
def test_one_that_is_in_time_does_not(server, wire, sent_bytes, limit_s, later_s):
    feed(server, wire, post()[:sent_bytes])
    server.sweep(wire, later_s, limit_s)
    wire.send(post()[sent_bytes:])
    assert wire.status() == 200


@pytest.mark.parametrize("sent_bytes", [0, 20, -20, 1000])
def test_a_slow_answer_is_never_cut_off_and_nor_is_the_request_behind_it(server, wire, sent_bytes):
    hold(server, wire, then=post()[:sent_bytes])
    server.sweep(wire, 1e6)
    release(server)
    assert wire.status() == 200
    wire.send(post()[sent_bytes:])
    assert wire.status() == 200


def test_a_caller_that_stops_reading_is_cut_off_and_its_response_freed(server, wire):
    wire.send(post(expanding(FLOOD // 4), model=b"expand"))
    until(lambda: server.connection_of(wire).flow.write_paused)
    assert server.intake.pending.held_bytes >= FLOOD
    clock_s = iter(range(0, 10**6, 21))
    connection = server.connection_of(wire)

    def is_cut_off():
        server.call(lambda: connection.sweep(connection.loop.time() + next(clock_s), 60))
        return connection.transport.is_closing()

    until(is_cut_off)
    until(lambda: not server.intake.pending.held_bytes)


def test_one_that_reads_slowly_is_not(server, wire):
    wire.send(post(expanding(FLOOD // 4), model=b"expand"))
    until(lambda: server.connection_of(wire).flow.write_paused)
    for later_s in (1000, 1015):
        server.sweep(wire, later_s)
    status, _, body = wire.response()
    assert (status, len(body) > FLOOD) == (200, True)


# Memory


def test_an_idle_connection_keeps_no_outputs(server, wire):
    wire.send(post(expanding(FLOOD // 4 + 1000), model=b"expand"))
    assert wire.status() == 400
    assert server.connection_of(wire).awaited is None


@pytest.mark.parametrize("sent", [post(), post() * 3, post()[:-20], b"nonsense\r\n"])
def test_a_lost_connection_is_freed_without_the_cycle_collector(server, sent):
    gc.disable()
    try:
        with Wire(server) as wire:
            feed(server, wire, sent)
            connection = weakref.ref(server.connection_of(wire))
        until(lambda: connection() is None)
    finally:
        gc.enable()


def test_a_caller_that_leaves_takes_its_whole_pipeline_along(server):
    with Wire(server) as wire:
        hold(server, wire, then=post(model=b"held") * 3)
    until(lambda: not server.intake.call_count)
    rows = json.dumps({"inputs": [tensor("x", "FP32", [2, 4], [0] * 8)]})
    assert server.http.post("/v2/models/held/infer", content=rows).status_code == 200
    assert server.repository.servables["held"].queue_depths().total() == 0
