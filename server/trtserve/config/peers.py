"""The names under which a fleet's replicas find each other."""

import re
from urllib.parse import urlsplit

_PEER = re.compile(r"(?a)([\w-]{1,63}(\.[\w-]{1,63})*\.?|\[[0-9a-fA-F:.]+\])(:[1-9][0-9]*)?")


def split_peer(text: str, own_port: int) -> tuple[str, int]:
    """Reads HOST or HOST:PORT, or raises ValueError."""
    if not _PEER.fullmatch(text):
        raise ValueError(f"got {text!r}, expected HOST or HOST:PORT, such as trtserve-replicas")
    parts = urlsplit(f"//{text}")
    if not (port := parts.port or own_port):
        raise ValueError(f"got {text!r}, with no port, and this server's own is 0. Write HOST:PORT")
    return parts.hostname or "", port
