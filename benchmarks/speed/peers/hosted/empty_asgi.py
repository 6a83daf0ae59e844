"""The ceiling for ASGI on uvicorn: it reads the body, and sends a constant."""

HEADERS = [(b"content-type", b"application/json"), (b"content-length", b"2")]
START = {"type": "http.response.start", "status": 200, "headers": HEADERS}
BODY = {"type": "http.response.body", "body": b"{}"}


async def app(scope, receive, send):
    while (await receive()).get("more_body"):
        pass
    await send(START)
    await send(BODY)
