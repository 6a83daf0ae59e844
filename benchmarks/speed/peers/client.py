"""A closed loop over a list of requests, where wrk won't do: it keeps the answers, and ends on one.

It writes prepared bytes to bare sockets, since on MiniLM it shares the server's cores.
"""

import asyncio
import time

import uvloop

ANSWER_LIMIT_S = 60


def message(route, headers, body):
    headers = {"Host": "127.0.0.1", "Content-Length": len(body), **headers}
    lines = [f"POST {route} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode() + body


def whole_passes(items, seconds):
    """Goes through all the items, again and again, until the time is up."""
    deadline_s = time.monotonic() + seconds
    while True:
        yield from items
        if time.monotonic() >= deadline_s:
            return


def exchange(port, messages, connections):
    """Returns the status, headers and body of each answer, in the order of the messages."""
    numbered, answers = enumerate(messages), {}

    async def converse():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            for index, each in numbered:
                writer.write(each)
                async with asyncio.timeout(ANSWER_LIMIT_S):
                    answers[index] = await _read_answer(reader)
        finally:
            writer.close()

    async def converse_on_all():
        await asyncio.gather(*(converse() for _ in range(connections)))

    uvloop.run(converse_on_all())
    return [answers[index] for index in range(len(answers))]


async def _read_answer(reader):
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().strip().split("\r\n")
    headers = dict(line.split(": ", 1) for line in lines)
    return int(first.split()[1]), headers, await reader.readexactly(int(headers["content-length"]))
