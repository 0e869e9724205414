"""Say in plain words why a gRPC call got no answer. gRPC's own text is for its developers."""

import re

#: The statuses that gRPC itself reports. A daemon may answer with them too.
NO_ANSWER = frozenset({"UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED", "UNKNOWN", "INTERNAL"})
# A daemon of release 0.1 does not mark its own refusals, but they begin as none of gRPC's do.
_DAEMONS_OWN = re.compile(r"(a|the|this|peer|internal error) |[a-z_]+: ")
# The first cause whose mark is in gRPC's text is taken.
_CAUSES = (
    (("connection refused",), "nothing listens there"),
    (("no such file",), "there is no socket there"),
    (("permission denied",), "this user may not open its socket"),
    (("not a directory",), "that is no run directory"),
    (("too many open files",), "this process has too many open files"),
    (("dns resolution", "errors resolving", "name not found"), "its name cannot be resolved"),
    (("no route", "unreachable"), "the network does not reach it"),
    (("certificate", "peer name"), "TLS failed: a certificate is not trusted, or has another name"),
    (
        ("tls", "ssl", "handshake"),
        "the TLS handshake failed; both ends need TLS from one authority",
    ),
    (("deadline exceeded", "timed out", "timeout"), "it does not answer"),
    (("failed to connect",), "it hung up on connecting, as it does if only one end has TLS"),
)


def plain_cause(details: str | None) -> str:
    if details and _DAEMONS_OWN.match(details):
        return details
    text = (details or "").lower()
    found = (cause for marks, cause in _CAUSES if any(mark in text for mark in marks))
    return next(found, "the connection has closed")
