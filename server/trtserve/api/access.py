"""Who may call what, on one port."""

import ipaddress
from urllib.parse import urlsplit

from trtserve.api.keys import KeyFile, Role
from trtserve.errors import ForbiddenError, UnauthorizedError


class Gate:
    def __init__(self, keys: KeyFile | None, *, trusts_callers: bool) -> None:
        """`trusts_callers` says whether anyone is an admin where there are no keys."""
        self.has_keys = keys is not None
        self._keys = keys
        self._trusts_callers = trusts_callers

    def require(self, role: Role, authorization: bytes | None) -> None:
        if role is Role.NONE:
            return
        if self._keys is None:
            if role is Role.ADMIN and not self._trusts_callers:
                raise ForbiddenError(
                    "on an address other than loopback, this call needs an admin key. Start the "
                    "server with --api-keys, or with --allow-remote-admin"
                )
            return
        scheme, _, key = (authorization or b"").strip().partition(b" ")
        if scheme.lower() != b"bearer":
            raise UnauthorizedError("a key is needed, in the header `Authorization: Bearer KEY`")
        if (held := self._keys.role_of(key.strip())) is Role.NONE:
            raise UnauthorizedError("the key is wrong")
        if held < role:
            raise ForbiddenError("this call needs an admin key")

    def require_own_page(self, origin: bytes | None, host: bytes | None) -> None:
        """A browser names the page that makes a call. Only /docs, which is ours, may be an admin.

        A page can point its own name at this server, so without a key a name proves nothing.
        """
        if origin is None:
            return
        try:
            page = urlsplit(origin.decode().lower())
            is_own = page.netloc == (host or b"").decode().lower() != ""
            if is_own and not self.has_keys and page.hostname != "localhost":
                ipaddress.ip_address(page.hostname or "")
        except ValueError:
            is_own = False
        if not is_own:
            raise ForbiddenError("a web page can't make this call: its Origin isn't this server")
