"""Save a region as a safetensors file: a put into a new file, which a thread then names."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuferry._checkpoints.files import checked_path, register_files
from gpuferry._checkpoints.header import Tensor, checked_metadata, write_header
from gpuferry._checkpoints.new_file import new_file
from gpuferry._session.registration import RegionState
from gpuferry._session.session import Session
from gpuferry._shared.array_spec import checked_spec
from gpuferry._threads import start_thread
from gpuferry.errors import Cancelled, Error, InvalidRequest, Unavailable
from gpuferry.regions import OwnRegion
from gpuferry.transfers import TransferBase


class SaveBase(TransferBase):
    """A transfer that succeeds once its file is on the disk, under its name.

    Its thread ends it, and keeps the process from exiting until then.
    """

    is_a_save = True
    _put: TransferBase | None = None
    _cancelled = False

    def __init__(self, session: Session, source: Any, path: Any, metadata: Any) -> None:
        if isinstance(path, str) and path.endswith("/"):
            raise InvalidRequest(f"path: {path!r} is a folder; name a file")
        self._session, path = session, checked_path(session, path, "save_checkpoint")
        if not isinstance(source, OwnRegion) or source.session is not session:
            raise InvalidRequest("source: must be a whole region of this client's own")
        header, tensors = _header_for(source, {} if metadata is None else metadata)
        # The put starts on another thread, but must follow this thread's streams as they are now.
        self._note(source, "source")
        self._awaited = self._ready(None)
        connection = session.connection
        connection.protocol.check_alive()
        connection.run(connection.protocol.saves.add, self)
        try:
            self._thread = start_thread(
                "gpuferry-save", lambda: self._run(source, path, header, tensors), daemon=False
            )
        except Error as error:
            connection.run(self._finish, None, error)
            raise

    def _run(self, source: OwnRegion, path: Path, header: bytes, tensors: list[Tensor]) -> None:
        receipt = None
        failure: Error | None = Unavailable("the save was interrupted")
        try:
            size = len(header) + sum(it.spec.nbytes for it in tensors)
            with new_file(path, header, size) as file:
                written = self._write_to(source, register_files(self._session, {file: tensors}))
            receipt, failure = written, None
        except Error as error:
            # Whatever became of the put, the file has not appeared.
            failure = type(error)(str(error))
        except TimeoutError as error:
            failure = Unavailable(str(error))
        finally:
            self._session.connection.run(self._finish, receipt, failure)

    def _write_to(self, source: OwnRegion, file: RegionState) -> Any:
        """Returns the fields of the put's receipt."""
        session, put = self._session, object.__new__(TransferBase)
        try:
            put._awaited = self._awaited
            options: Any = {"timeout": None, "label": "save_checkpoint"}
            TransferBase.__init__(put, session, True, source, OwnRegion(session, file), options)
            self._put = put
            if self._cancelled:
                put.cancel()
            session.connection.wait_for(put, None)
            receipt, self.waited = put.unwrap(), put.waited
        finally:
            with suppress(Error, TimeoutError):
                session.wait_for_answer(session.close_region(file.inbox))
        if self._cancelled:
            raise Cancelled("the transfer was cancelled")
        return receipt

    def _finish(self, receipt: Any, error: Error | None) -> None:
        """Runs inside a step."""
        self.end(receipt, error)
        self._session.connection.protocol.saves.discard(self)

    def cancel(self) -> None:
        self._cancelled = True
        if put := self._put:
            put.cancel()


def _header_for(source: OwnRegion, metadata: Mapping[str, str]) -> tuple[bytes, list[Tensor]]:
    specs, notes = {}, {}
    for part, tied_to in zip(source.parts, source.ties, strict=True):
        if not part.name:
            raise InvalidRequest("source: its parts need names; make the region from a dict")
        if tied_to is None:
            specs[part.name] = checked_spec(part.dtype, part.shape)
        else:  # `safetensors.torch.save_model` notes a tie in the same way.
            notes[part.name] = str(source.parts[tied_to].name)
    return write_header(specs, notes | checked_metadata(metadata))
