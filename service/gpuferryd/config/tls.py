"""The daemon's certificate and authorities, read anew for each connection so they can rotate."""

import logging
import ssl
from pathlib import Path
from typing import Any, NamedTuple

import grpc

log = logging.getLogger(__name__)


class _Loaded(NamedTuple):
    """One reading of the certificate files."""

    certificate: bytes
    key: bytes
    authorities: bytes
    server: ssl.SSLContext
    client: ssl.SSLContext


class Credentials:
    """Keeps the last good reading of the files, for the life of the daemon."""

    def __init__(self, certificate: Path, key: Path, authorities: Path) -> None:
        """Raises OSError if the files do not make an identity."""
        self._paths = certificate, key, authorities
        self._seen = self._read()
        self._loaded = self._load(self._seen)

    def _read(self) -> list[bytes]:
        return [path.read_bytes() for path in self._paths]

    def _load(self, contents: list[bytes]) -> _Loaded:
        contexts = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            for context in contexts:
                context.minimum_version = ssl.TLSVersion.TLSv1_3
                context.verify_mode = ssl.CERT_REQUIRED
                context.load_cert_chain(*self._paths[:2], password="")
                context.load_verify_locations(self._paths[2])
        except ssl.SSLError as error:
            raise OSError(
                f"tls_cert, tls_key and tls_ca do not make an identity: {error}"
            ) from None
        # The sender on a payload socket never reads. Closing with unread tickets would reset it.
        contexts[0].num_tickets = 0
        return _Loaded(contents[0], contents[1], contents[2], *contexts)

    def current(self) -> _Loaded:
        """Files caught halfway through a rotation leave the last good identity in use."""
        try:
            if (contents := self._read()) != self._seen:
                self._seen = contents
                self._loaded = self._load(contents)
                log.info("loaded new TLS files")
        except OSError as error:
            log.warning("keeping the old TLS files: %s", error)
        return self._loaded

    def for_grpc_server(self) -> grpc.ServerCredentials:
        given: _Loaded | None = None

        def fetch() -> Any:
            """None if unchanged: gRPC may crash if it swaps identities amid other handshakes."""
            nonlocal given
            before, given = given, (now := self.current())
            if now is before:
                return None
            identity = [(now.key, now.certificate)]
            return grpc.ssl_server_certificate_configuration(identity, now.authorities)

        return grpc.dynamic_ssl_server_credentials(fetch(), fetch, True)

    def for_grpc_client(self) -> grpc.ChannelCredentials:
        now = self.current()
        return grpc.ssl_channel_credentials(now.authorities, now.key, now.certificate)
