"""The server's certificate, for HTTP and for gRPC. It is read once, at the start."""

import ssl
from pathlib import Path
from typing import NamedTuple

from trtserve.config.document import read_bytes
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError

# By a word in OpenSSL's reason.
_CAUSES = {
    "MISMATCH": "they don't match",
    "NO_CERTIFICATE_ASSIGNED": "they don't match",
    "TOO_SMALL": "a key is too short to be safe",
    "TOO_WEAK": "a signature is too weak to be safe",
}


class Tls(NamedTuple):
    http: ssl.SSLContext
    grpc: ssl.SSLContext  # which offers HTTP/2


def read_tls(config: ServerConfig) -> Tls | None:
    """Reads the certificate's files, if there are any."""
    if (certificate := config.tls_cert) is None:
        return None
    files = certificate, config.tls_key or certificate, config.tls_client_ca
    for path in filter(None, files):
        read_bytes(path)  # OpenSSL wouldn't say which of them can't be read
    tls = Tls(_context(*files), _context(*files))
    tls.grpc.set_alpn_protocols(["h2"])
    return tls


def _context(certificate: Path, key: Path, client_ca: Path | None) -> ssl.SSLContext:
    def refuse_password() -> bytes:
        raise ConfigError(f"{key}: is encrypted. Save the key without a password")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError as error:
        causes = (cause for word, cause in _CAUSES.items() if word in (error.reason or ""))
        cause = next(causes, "expected PEM")
        raise ConfigError(
            f"{certificate} and {key} aren't a certificate and its key: {cause}"
        ) from None
    if client_ca:
        try:
            context.load_verify_locations(client_ca)
        except ssl.SSLError:
            raise ConfigError(f"{client_ca}: holds no certificate in PEM") from None
        context.verify_mode = ssl.CERT_REQUIRED
    return context
