"""Say what the low-level agent needs of a transfer request, whichever back end runs it."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from gpuferry.nixl import errors

# A caller that polls in a tight loop holds the GIL. It yields this long to a request's thread.
_YIELD_SECONDS = 50e-6


class nixlXferTelemetry(NamedTuple):
    """The figures of one finished transfer. Times are in microseconds."""

    startTime: int = 0
    postDuration: int = 0
    xferDuration: int = 0
    totalBytes: int = 0
    descCount: int = 0


class Request:
    """A transfer that can be posted again once it has ended. It owns the thread that may run it."""

    #: The back end's handle.
    backend = 0
    writing = False
    note = b""
    #: Whether NIXL would merge neighbouring descriptors, which shows in its telemetry.
    merges = False
    #: Called each time that it has ended, if telemetry is exported.
    on_end: "Callable[[Request], None] | None" = None

    _released = _posted = False
    #: Whether its latest post has ended, and if that failed, the exception's class and message.
    #: An exception itself would tie this to its traceback's frames in a cycle.
    ended = False
    failure: tuple[type[Exception], str] | None = None
    _thread: threading.Thread | None = None
    #: Of its latest post: when it began, the seconds that posting took, and the seconds after that.
    _began = _posting = _moving = 0.0
    _nbytes = 0

    def post(self) -> None:
        """Start the transfer. Call `check_postable` first."""
        raise NotImplementedError

    def set_note(self, note: bytes) -> None:
        raise NotImplementedError

    def _count_descriptors(self) -> int:
        raise NotImplementedError

    def release(self) -> None:
        """End the request, cancelling any running transfer. On return, its memory is quiet."""
        raise NotImplementedError

    def check_postable(self) -> None:
        if self._released:
            raise errors.nixlInvalidParamError("this transfer handle has been released")
        if self._posted and not self.poll():
            raise errors.nixlRepostActiveError("this handle's transfer has not ended")

    def poll(self) -> bool:
        """Whether its latest post has ended. This asks no daemon."""
        if not self.ended and (thread := self._thread):
            thread.join(_YIELD_SECONDS)
        return self.ended

    def succeeded(self) -> bool:
        """True once the transfer has succeeded and False while it runs. A failure is raised."""
        if not self._posted:
            raise errors.nixlNotPostedError("this handle has not been posted")
        if not (self.ended or self.poll()):
            return False
        if self.failure:
            raise self.failure[0](self.failure[1])
        return True

    def _in_thread(self, work: Callable[[], None]) -> None:
        """Have a thread do the rest of the transfer, and then end it."""

        def run() -> None:
            failure = None
            try:
                work()
            except errors.NixlError as error:
                failure = type(error), str(error)
            except Exception as error:
                failure = type(errors.translate(error)), str(error)
            self._end(failure)

        thread = threading.Thread(target=run, name="gpuferry-nixl-transfer", daemon=True)
        try:
            thread.start()
            self._thread = thread
        except RuntimeError:  # Python starts no thread once it has begun to exit.
            run()

    def _end(self, failure: tuple[type[Exception], str] | None = None) -> None:
        self.failure = failure
        if self.on_end:
            self.on_end(self)
        self.ended = True

    def figures(self) -> nixlXferTelemetry:
        """Those of its latest post, which has succeeded."""
        began, posting = round(1e6 * self._began), round(1e6 * self._posting)
        whole = max(posting, round(1e6 * (self._posting + self._moving)))
        return nixlXferTelemetry(began, posting, whole, self._nbytes, self._count_descriptors())
