"""Sealed records: AES-GCM over a link's sockets, which is many times faster than Python's TLS.

`peer.proto` gives the format. The keys come from the link's secret, which travelled over mutual
TLS, and from both nonces of one socket's handshake. So each socket and direction has its own.
"""

import hmac
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

TAG_BYTES = 16
# A key seals only so many records, which keeps it far within what AES-GCM allows for one.
_RECORDS_PER_KEY = 1 << 16


class Forged(ConnectionError):
    """A record is not the one that the peer sealed next."""

    def __init__(self) -> None:
        super().__init__("a record was changed, replayed or dropped on its way")


class Cipher:
    """One direction of one socket. Records are counted, so both ends must take them in order."""

    def __init__(self, secret: bytes, label: bytes) -> None:
        self._secret, self._label, self._count = secret, label, 0

    def _next_nonce(self) -> bytes:
        count, self._count = self._count, self._count + 1
        if not count % _RECORDS_PER_KEY:
            epoch = (count // _RECORDS_PER_KEY).to_bytes(8, "little")
            self._key = AESGCM(hmac.digest(self._secret, self._label + epoch, "sha256"))
        return count.to_bytes(12, "little")

    def seal(self, header: bytes, clear: bytes | memoryview, out: memoryview) -> memoryview:
        """Returns the record, which lies at the start of `out`. The header is not part of it."""
        nonce, record = self._next_nonce(), out[: len(clear) + TAG_BYTES]
        self._key.encrypt_into(nonce, clear, header, record)
        return record

    def open(self, header: bytes, record: bytes | memoryview, out: memoryview) -> None:
        """`out` has the size of the clear text. It is overwritten even if this raises `Forged`."""
        nonce = self._next_nonce()
        try:
            self._key.decrypt_into(nonce, record, header, out)
        except InvalidTag:
            raise Forged from None


class Ciphers(NamedTuple):
    """Both directions of one socket, as one end sees them."""

    outward: Cipher
    inward: Cipher

    @classmethod
    def derive(cls, secret: bytes, handshake: bytes, dialled: bool) -> "Ciphers":
        sides = (b"dialer", b"owner") if dialled else (b"owner", b"dialer")
        return cls(*(Cipher(secret, b"records" + side + handshake) for side in sides))
