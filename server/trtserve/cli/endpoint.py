"""A running server, as the commands call it: its URL, its key, and what to say when that fails."""

import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import SplitResult, quote, urlsplit

from trtserve.errors import ConfigError, TrtserveError

KEY_VARIABLE = "TRTSERVE_API_KEY"
_TIMEOUT_S = 10
_ASIDE_TIMEOUT_S = 3
_MAX_ERROR_CHARACTERS = 2000

Json = dict[str, Any]


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class Endpoint:
    """Calls one server over HTTP. Any thread may use it."""

    def __init__(self, url: str, key: str | None, *, is_direct: bool = False) -> None:
        """Parses a server's URL, and checks the key.

        Unless it is direct or on this machine, calls go through the environment's proxy.
        """
        parts = _split(url)
        self.key = (key or "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise ConfigError(f"{KEY_VARIABLE}: expected a key in ASCII, on one line")
        self.is_tls = parts.scheme == "https"
        self.host, self.authority = parts.hostname or "", parts.netloc
        self.port = parts.port or (443 if self.is_tls else 80)
        self.prefix = quote(parts.path.rstrip("/"), safe="/%:@", errors="surrogateescape")
        self.url = f"{parts.scheme}://{self.authority}{self.prefix}"
        self.is_direct = is_direct or self.host in ("localhost", "127.0.0.1", "::1")

    @property
    def key_headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    def call(
        self,
        path: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        timeout_s: float = _TIMEOUT_S,
    ) -> Answer:
        """Sends a GET, or with a body a POST.

        Raises only if there is no answer, or the key is refused.
        """
        proxies = urllib.request.ProxyHandler({} if self.is_direct else None)
        try:
            request = urllib.request.Request(self.url + path, body, dict(headers or {}))
            for name, value in self.key_headers.items():
                request.add_unredirected_header(name, value)
            try:
                response = urllib.request.build_opener(proxies).open(request, timeout=timeout_s)
            except urllib.error.HTTPError as refusal:
                response = refusal
            with response:
                answer = Answer(response.status, response.headers, response.read())
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise self._unreadable(path, getattr(error, "reason", error)) from None
        if answer.status == 401:
            raise TrtserveError(f"{self.url} needs a key. Put one of its own in {KEY_VARIABLE}")
        return answer

    def read(self, path: str, timeout_s: float = _TIMEOUT_S) -> Json:
        return self._document(path, self.call(path, timeout_s=timeout_s))

    def read_unless_missing(self, path: str) -> Json | None:
        """Returns None for a 404, and raises for any other failure."""
        answer = self.call(path)
        return None if answer.status == 404 else self._document(path, answer)

    def _document(self, path: str, answer: Answer) -> Json:
        document = _json_object(answer.body)
        is_astray = answer.status == 404 and not path.startswith("/v2/models/")
        if answer.status != 200 and document and "error" in document:
            cause = f"{answer.status}: {error_text(answer.body)}"
            if is_astray:
                raise self._unreadable(path, cause)
            raise TrtserveError(f"can't read {self.url}{path}: {cause}")
        if answer.status != 200:
            raise self._unreadable(path, f"it answers with the status {answer.status}")
        if document is None:
            raise self._unreadable(path, "its answer is not a JSON object")
        return document

    def read_if_there(self, path: str) -> Json:
        """Reads a route that a server may lack, and returns an empty object if it does."""
        try:
            return self.read(path, _ASIDE_TIMEOUT_S)
        except TrtserveError:
            return {}

    def _unreadable(self, path: str, cause: object) -> TrtserveError:
        return TrtserveError(
            f"can't read {self.url}{path}: {cause}. Is trtserve running there? Name another "
            "address with --url"
        )


def error_text(body: bytes) -> str:
    """Returns what the body of a refusal says, on one line."""
    text = str((_json_object(body) or {}).get("error") or body.decode(errors="replace"))
    return printable(" ".join(text[:_MAX_ERROR_CHARACTERS].split())) or "(no message)"


def printable(text: str) -> str:
    """Escapes a server's text if it has control characters, which could steer the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def _json_object(body: bytes) -> Json | None:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


def _split(url: str) -> SplitResult:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if "@" in parts.netloc:
            raise ConfigError(f"--url: takes no user or password. Put a key in {KEY_VARIABLE}")
        has_address = parts.hostname and parts.netloc.isascii() and parts.port != 0
        if parts.scheme in ("http", "https") and has_address and not parts.query:
            return parts
    except ValueError:
        pass
    raise ConfigError(f"--url: got {url!r}, expected one such as http://127.0.0.1:8000")
