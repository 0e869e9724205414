"""Make the session that `connect` asks for."""

import os
import secrets
from typing import TYPE_CHECKING, TypeVar

from gpuferry._session.reconnect.watcher import Watcher
from gpuferry._session.session import Session, seconds
from gpuferry._shared.defaults import RECONNECT_SECONDS
from gpuferry.v1.ferry_pb2 import Identity

if TYPE_CHECKING:
    import grpc

S = TypeVar("S", bound=Session)


def new_session(
    kind: type[S],
    target: str | os.PathLike[str] | None,
    timeout: float,
    credentials: "grpc.ChannelCredentials | None",
    reconnect: float,
    name: str | None = None,
) -> S:
    """Block until attached."""
    patience = seconds(RECONNECT_SECONDS if reconnect is True else reconnect or 0, "reconnect")
    identity = Identity(key=secrets.token_bytes(32), seconds=patience) if patience else None
    session = kind(target, timeout, credentials, identity, name=name)
    if session.reconnecting:
        try:
            Watcher(session, session.reconnecting, patience)
        except BaseException:
            session.disconnect()
            raise
    return session
