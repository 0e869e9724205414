"""Notice that the daemon is going, and give its successor all that the client had."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from gpuferry._session import kept, registration
from gpuferry._session.carriers.absent import AbsentCarrier
from gpuferry._session.reconnect.protocol import ReconnectingProtocol
from gpuferry._session.reconnect.record import RecordedRegion
from gpuferry._session.serving import serve_successor
from gpuferry._session.session import Session
from gpuferry._threads import start_thread
from gpuferry.errors import Error, InvalidRequest, NotFound, Unavailable, Unsupported
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request

log = logging.getLogger("gpuferry.reconnect")

# While the daemon is away, the timeouts of queued transfers and leases are looked at this often.
_TICK_SECONDS = 0.02
# A look goes through all of them and holds the GIL, which the thread that restores regions needs.
# So with thousands the tick is this long for each, some fifteen times what the look takes.
_TICK_SECONDS_FOR_EACH = 1e-5


class Watcher:
    """A thread that sleeps for as long as a client's daemon serves. It exits with the client.

    The client may be idle, and yet its tokens must come back, so nobody else can be relied on.
    During a restart a second thread talks to the successor, while this one keeps the time.
    """

    def __init__(self, session: Session, protocol: ReconnectingProtocol, seconds: float) -> None:
        self._session, self._connection, self._protocol = session, session.connection, protocol
        #: That of the latest daemon, until it has been called.
        self._departures = [session.connection.carrier.departure()]
        start_thread("gpuferry-watcher", self._run)
        self._connection.run(self._begin, seconds)

    def _begin(self, seconds: float) -> None:
        self._protocol.seconds, self._protocol.on_away = seconds, self._note_absence

    def _note_absence(self) -> None:
        connection = self._connection
        self._session.retire(connection.replace_carrier(AbsentCarrier(connection.carrier)))

    def _run(self) -> None:
        connection, protocol = self._connection, self._protocol
        try:
            while self._departures:
                self._departures.pop()()
                connection.run(protocol.pause)
                self._keep_time_until(lambda: protocol.away)
                if not protocol.lost:
                    start_thread("gpuferry-reconnect", self._reconnect)
                    self._keep_time_until(lambda: bool(self._departures))
                    # Nobody else may be calling the client, and so sending what is left.
                    connection.wait_until(self._all_sent, None)
        except Error as error:
            self._end(error)

    def _all_sent(self) -> bool:
        protocol = self._protocol
        return protocol.paused or not (protocol.queued or self._connection.carrier.has_unsent())

    def _keep_time_until(self, ready: Callable[[], bool]) -> None:
        connection = self._connection
        while not (connection.wait_until(ready, self._tick()) or self._protocol.lost):
            connection.run(self._protocol.expire_overdue)

    def _tick(self) -> float:
        timed = len(self._protocol.queued) + len(self._protocol.leases)
        return max(_TICK_SECONDS, timed * _TICK_SECONDS_FOR_EACH)

    def _end(self, error: Error) -> None:
        log.error("the client has ended: %s", str(error))
        if self._protocol.away:
            self._connection.run(self._protocol.end_all, error)
        else:
            self._connection.run(self._connection.carrier.abort)

    # The second thread.

    def _reconnect(self) -> None:
        seconds = self._protocol.seconds
        log.warning("lost the daemon; waiting up to %g s for its successor", seconds)
        deadline, cause = time.monotonic() + seconds, ""
        while not self._protocol.lost and (left := deadline - time.monotonic()) > 0:
            try:
                self._try_once(left)
                return
            except Unsupported as error:
                self._end(Unavailable(f"lost the daemon, and its successor will not do: {error}"))
                return
            except (Error, OSError) as error:  # It may be the old daemon still, or die in turn.
                cause = str(error)
            except BaseException as error:
                self._end(Unavailable(f"lost the daemon, and could not reconnect: {error!r}"))
                raise
            time.sleep(_TICK_SECONDS)
        if not self._protocol.lost:
            self._end(Unavailable(f"lost the daemon, and found no other in {seconds:g} s: {cause}"))

    def _try_once(self, seconds: float) -> None:
        """The regions are registered through a session of their own, while calls queue in ours."""
        successor = self._session.successor(seconds)
        try:
            serve_successor(self._session, successor)
            regions = dict(self._protocol.record.regions)
            failures = {
                number: self._restore(successor, number, it) for number, it in regions.items()
            }
            self._restore_names(successor, {n: it for n, it in regions.items() if not failures[n]})
            if self._connection.run(self._take_over, successor, failures):
                log.warning("reconnected to a new daemon")
                return
            if not self._protocol.lost:
                raise Unavailable("its successor has gone too")
        finally:
            # The arrays of a client that has been closed meanwhile must not stay mapped.
            with suppress(Error, TimeoutError):
                successor.wait_for_answer(successor.detach())
            successor.disconnect()

    def _restore(self, successor: Session, number: int, region: RecordedRegion) -> Error | None:
        """Returns why the region cannot come back, if so. The client goes on without it."""
        held = self._connection.held_arrays.get(number)
        try:
            if not (region.export and held):
                raise NotFound("its memory was the daemon's")
            for position in region.export.mapped_parts():
                held.check(position)  # A handle must not be opened once its memory has gone.
            registration.send_export(successor, region.export, number)
        except Unavailable:
            raise
        except Error as error:
            log.error("a region cannot be brought back: %s", str(error))
            kind = NotFound if isinstance(error, InvalidRequest) else type(error)
            return kind(f"the region was lost when the daemon restarted: {error}")
        return None

    def _restore_names(self, successor: Session, regions: dict[int, RecordedRegion]) -> None:
        record = self._protocol.record
        for serial, it in list(record.names.items()):
            for number in regions.keys() & set(it.regions):
                request = pb.KeepRequest(region=number, name=it.name, ttl=it.ttl, serial=serial)
                try:
                    if not kept.send_name(successor, request, regions[number].export):
                        record.end_names([serial])
                except Unavailable:
                    raise
                except Error as error:
                    log.error("the name %r cannot be brought back: %s", it.name, str(error))

    def _take_over(self, successor: Session, failures: dict[int, Error | None]) -> bool:
        """Make the successor's carrier ours, unless either client has ended. Runs inside a step."""
        connection, protocol, theirs = self._connection, self._protocol, successor.connection
        connection.pump()
        if protocol.lost or theirs.protocol.lost:
            return False
        try:
            absent = AbsentCarrier(theirs.carrier)
            self._departures.append(theirs.carrier.departure())
        except (Error, OSError):  # An exception in a step would end the client.
            return False
        connection.replace_carrier(theirs.replace_carrier(absent)).close()
        theirs.protocol.end_all(Unavailable("it has handed its connection over"))
        self._session.continue_as(successor)
        for number, failure in failures.items():
            if failure:
                protocol.record.regions.pop(number, None)
                if inbox := protocol.inboxes.get(number):
                    protocol.close_inbox(inbox, failure)
            elif number not in protocol.record.regions:  # It has been closed meanwhile.
                protocol.tell(Request(close=pb.CloseRequest(region=number)))
        assert successor.reconnecting is not None
        protocol.resume(successor.reconnecting, self._session.timeout)
        return True
