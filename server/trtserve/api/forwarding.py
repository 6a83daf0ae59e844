"""Hands a request's headers to Python models as parameters, if the operator has asked for that."""

import json
from collections.abc import Iterable, Mapping

from trtserve.config.fields import header_pattern
from trtserve.config.server import ServerConfig
from trtserve.errors import InvalidRequestError
from trtserve.protocol.request import InferRequest, is_reserved


class HeaderForwarding:
    """Chooses the headers of one transport."""

    def __init__(self, pattern: str, config: ServerConfig) -> None:
        self._pattern = header_pattern(pattern)
        # A model could log its caller's key, or answer another caller with it.
        self._hidden = "authorization" if config.api_keys else None

    def select(self, headers: Iterable[tuple[str, str]]) -> dict[str, str]:
        search = self._pattern.search
        return {key: value for key, value in headers if search(key) and key.lower() != self._hidden}


def add_headers(request: InferRequest, headers: Mapping[str, str]) -> None:
    """Adds them to the request's parameters. They beat the body's, since a gateway may set them."""
    for name in filter(is_reserved, headers):
        raise InvalidRequestError(
            f"Header '{name}' is reserved for Triton usage and cannot be forwarded."
        )
    text = json.dumps(json.loads(request.extras.parameters) | dict(headers), separators=(",", ":"))
    request.extras = request.extras._replace(parameters=text)
