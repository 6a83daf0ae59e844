"""Decides who may call what, on one port."""

from trtserve.api.auth.hosts import HostCheck
from trtserve.api.auth.keys import KeyFile, Role
from trtserve.errors import ForbiddenError, UnauthorizedError


class Gate:
    def __init__(self, keys: KeyFile | None, hosts: HostCheck, *, trusts_callers: bool) -> None:
        """Sets up one port's checks. With `trusts_callers` and no keys, anyone is an admin."""
        self.has_keys = keys is not None
        self.hosts = hosts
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
