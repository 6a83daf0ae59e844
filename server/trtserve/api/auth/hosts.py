"""Keeps web pages from calling a port that has no keys.

Any page that a user opens can send requests to their loopback. The browser then names the page in
`Origin`. A page can also point its own name at 127.0.0.1 and so read the answers; that name is then
in `Host`. An IP address and `localhost` can't be pointed anywhere, so they are always ours.
"""

import ipaddress
import re
from collections.abc import Iterable

from trtserve.errors import ConfigError, ForbiddenError
from trtserve.protocol.json_data import show

_AUTHORITY = re.compile(r"(?P<name>\[[0-9a-f:.]+\]|[a-z0-9_.-]{1,253}?)\.?(?P<port>:[0-9]{0,5})?")
_MAX_PASSED = 64


class HostCheck:
    """Judges the `Host` and `Origin` of one port's requests."""

    def __init__(
        self, allowed_hosts: Iterable[str], address: str, name: str, *, has_keys: bool
    ) -> None:
        """Sets up the check for a port on `address`, to which the configured `name` resolved."""
        # Values of `Host` that have passed, so that the fast path needs only a look-up.
        self.passed: set[bytes | None] = {None}
        self._allowed = parse_allowed_hosts(allowed_hosts)
        self._name = name.lower().removesuffix(".")
        self._has_keys = has_keys
        # A container listens on every address even if only the host's loopback leads there. It
        # can't tell that, so giving any name turns the check on.
        is_wanted = is_loopback(address) or bool(self._allowed)
        self.is_on = is_wanted and not has_keys and "*" not in self._allowed

    def require(self, host: bytes | None, origin: bytes | None) -> None:
        """Raises ForbiddenError for a foreign name, or a call from another site's page."""
        if host is not None and host not in self.passed:
            if self.is_on and not self._is_own(host):
                raise _refusal("Host", host)
            if len(self.passed) < _MAX_PASSED and _AUTHORITY.fullmatch(_text(host)):
                self.passed.add(host)
        if self.is_on and origin is not None:
            page = origin.partition(b"://")[2]
            if not (_is_same_origin(origin, host) or self._is_allowed(page)):
                raise _refusal("Origin", origin)

    def require_own_page(self, host: bytes | None, origin: bytes | None) -> None:
        """Refuses an admin's call from any page but the server's own, even with the check off."""
        if origin is None:
            return
        if not (_is_same_origin(origin, host) and (self._has_keys or self._is_own(host or b""))):
            raise ForbiddenError("a web page can't make this call: its Origin isn't this server")

    def _is_own(self, host: bytes) -> bool:
        """Says whether no stranger's page can have that name."""
        if not (found := _AUTHORITY.fullmatch(_text(host))):
            return False
        name = found["name"]
        is_local = name in ("localhost", self._name) or name.endswith(".localhost")
        return is_local or _is_address(name.strip("[]")) or self._is_allowed(host)

    def _is_allowed(self, authority: bytes) -> bool:
        if not (found := _AUTHORITY.fullmatch(_text(authority))):
            return False
        forms = found["name"], found["name"] + (found["port"] or "")
        domains = tuple(each[1:] for each in self._allowed if each.startswith("*."))
        return any(each in self._allowed or each.endswith(domains) for each in forms)


def _is_same_origin(origin: bytes, host: bytes | None) -> bool:
    """Says whether the calling page came from the address that it calls."""
    page = _text(origin.partition(b"://")[2])
    return page == _text(host or b"") and _AUTHORITY.fullmatch(page) is not None


def is_loopback(address: str) -> bool:
    """Says whether only this machine can reach a port that listens on that address."""
    if not _is_address(address):
        return address == "localhost"
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def parse_allowed_hosts(given: Iterable[str]) -> frozenset[str]:
    """Splits each value at commas and spaces, since a variable holds several names in one."""
    names = set()
    for each in " ".join(given).lower().replace(",", " ").split():
        wildcard = "*." if each.startswith("*.") else ""
        if each == "*":
            names.add(each)
        elif found := _AUTHORITY.fullmatch(each.removeprefix(wildcard)):
            names.add(wildcard + found["name"] + (found["port"] or ""))
        elif _is_address(each):
            names.add(f"[{each}]")
        else:
            raise ConfigError(
                f"--allowed-hosts: got {each!r}, expected a name in ASCII with no scheme or path, "
                "such as models.example.com, *.example.com or localhost:3000"
            )
    return frozenset(names)


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _text(header: bytes) -> str:
    return header.decode("latin-1").strip(" \t").lower()


def _refusal(header: str, value: bytes) -> ForbiddenError:
    return ForbiddenError(
        f"the {header} {show(value.decode('latin-1'))} isn't this server's, and a port with no "
        "keys answers no other site's web page. If the name is yours, add it to --allowed-hosts"
    )
