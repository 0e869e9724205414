"""Set a session up to serve memory that has no handle: share the area, and start the thread."""

from gpuferry._memory.allocations import ShareableBuffer
from gpuferry._memory.serving import ServingThread
from gpuferry._session.session import Session
from gpuferry._shared import serving_area
from gpuferry.errors import Error, Unsupported
from gpuferry.v1.local_pb2 import Request, ShareWindowRequest

# The successor has just answered, so it is either there or gone.
_DIAL_SECONDS = 0.2


def ensure_serving(session: Session, devices: set[int | None]) -> ServingThread:
    """Return the serving thread, started if need be and ready to copy on these devices.

    A device is a GPU's ordinal, or None for the host.
    """
    carrier = session.connection.carrier
    if not carrier.supports_serving:
        raise Unsupported(
            "memory with no handle cannot be served over gRPC; "
            "connect to the daemon's run directory, or use Client.allocate"
        )
    with session.serving_lock:
        try:
            serving = session.connection.protocol.serving_thread or _start(session)
        except Error:
            raise
        except BaseException:
            # After a timeout or an interruption we cannot tell whether the daemon has taken the
            # serving area or the second connection, so we could not safely try again.
            session.connection.carrier.abort()
            raise
        for gpu in devices:
            if gpu is not None:
                serving.prepare(gpu)
    return serving


def _start(session: Session) -> ServingThread:
    connection, timeout = session.connection, session.timeout
    # An earlier attempt may have shared the serving area, and then failed to connect.
    area = session.serving_area or _share_area(session, ShareableBuffer(serving_area.SIZE, None))
    sock, reconnects = connection.carrier.dial(timeout), session.reconnecting is not None
    serving = ServingThread(sock, session.secret, area, connection.held_arrays, timeout, reconnects)
    connection.protocol.serving_thread = serving
    return serving


def _share_area(session: Session, area: ShareableBuffer) -> ShareableBuffer:
    session.deposit(bundle := session.new_bundle(), [area.descriptor])
    session.ask(Request(share_window=ShareWindowRequest(bundle=bundle)))
    session.serving_area = area
    return area


def serve_successor(session: Session, successor: Session) -> None:
    """Have a session's serving thread, if it has one, take its orders from a new daemon."""
    with session.serving_lock:
        if area := session.serving_area:
            _share_area(successor, area)
        if serving := session.connection.protocol.serving_thread:
            sock = successor.connection.carrier.dial(_DIAL_SECONDS)
            serving.serve_anew(sock, successor.secret, session.timeout, successor.ask_to_map)
