"""Offer NIXL's agent, as one client of this node's daemon."""

import enum
import logging
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

import gpuferry
from gpuferry.nixl import descriptors, errors, peers
from gpuferry.nixl.descriptors import DescriptorList, Table, nixl_mem_t, nixlRegDList, nixlXferDList
from gpuferry.nixl.errors import nixlInvalidParamError, nixlNotFoundError, translated
from gpuferry.nixl.memory import (
    Memory,
    OwnMemory,
    Registration,
    Span,
    Spans,
    arrays_at,
    nixl_prepped_dlist_handle,
)
from gpuferry.nixl.peers import Peer
from gpuferry.nixl.transfers import nixl_xfer_handle, nixlXferTelemetry

log = logging.getLogger(__name__)

# Long enough for Kubernetes to replace a pod whose image it has.
_RECONNECT_SECONDS = 60
_LAST_NOTES_SECONDS = 5
#: NIXL's back ends for networks. Whichever a caller asks for, the daemon moves the bytes.
_PLUGINS = "LIBFABRIC", "UCX"


class nixl_thread_sync_t(enum.Enum):
    """NIXL's locking modes. They are accepted and have no effect."""

    NIXL_THREAD_SYNC_NONE = NIXL_THREAD_SYNC_DEFAULT = 0
    NIXL_THREAD_SYNC_STRICT = 1
    NIXL_THREAD_SYNC_RW = 2


@dataclass
class nixl_agent_config:
    """NIXL's settings for an agent. Only `backends` and `capture_telemetry` have an effect.

    An agent is always thread-safe.
    """

    enable_prog_thread: bool = True
    enable_listen_thread: bool = False
    listen_port: int = 8888
    capture_telemetry: bool = False
    num_threads: int = 0
    backends: Sequence[str] = ("UCX",)
    sync_mode: nixl_thread_sync_t | None = None


class nixl_agent:
    """NIXL's agent, with NIXL's methods. Arguments that choose among back ends are ignored.

    It owns a gpuferry client, and through that a region for each call of `register_memory`. NIXL
    has no call that closes an agent, so the client is closed when the agent is collected or the
    process exits.
    """

    def __init__(
        self,
        agent_name: str,
        nixl_conf: nixl_agent_config | None = None,
        instantiate_all: bool = False,
    ) -> None:
        if not agent_name or "\0" in agent_name:
            raise nixlInvalidParamError("agent_name: must not be empty, or hold a null")
        self.name, self._config = agent_name, nixl_conf or nixl_agent_config()
        self.backends: dict[str, int] = {}
        #: By sender, the notifications that `check_remote_xfer_done` has taken and not yet matched.
        self.notifs: dict[str, list[bytes]] = {}
        for backend in self._config.backends:
            if backend in _PLUGINS:
                self.create_backend(backend)
            else:
                log.warning("gpuferry's NIXL adapter has no back end %r", backend)
        self._memory, self._lock = OwnMemory(agent_name), threading.RLock()
        #: By mailbox, the latest notification, which follows the others. It outlives its peer.
        self._last_notes: dict[str, gpuferry.Transfer] = {}
        with translated():
            self._client = _connect()
            weakref.finalize(self, _close, self._client, self._last_notes)
            # A notification is always addressed to a region, so peers send theirs to this empty
            # one.
            self._mailbox, self._inbox = self._client.allocate(0), peers.Inbox(self._client)
            self._token = self._mailbox.share(write=True)
            self._peers = {agent_name: self._new_peer(self._memory, self._token)}

    def __getattr__(self, name: str) -> Any:
        raise errors.Missing(f"nixl_agent.{name}")

    def get_plugin_list(self) -> list[str]:
        return list(_PLUGINS)

    def create_backend(self, backend: str, initParams: dict[str, str] | None = None) -> None:
        if backend not in _PLUGINS:
            raise nixlNotFoundError(f"gpuferry's NIXL adapter has no back end {backend!r}")
        if backend in self.backends:
            raise nixlInvalidParamError(f"the back end {backend} has already been created")
        self.backends[backend] = len(self.backends) + 1

    # Memory.

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> nixlRegDList:
        return nixlRegDList.of(descs, mem_type)

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> nixlXferDList:
        return nixlXferDList.of(descs, mem_type)

    def get_serialized_descs(self, descs: DescriptorList) -> bytes:
        return descriptors.serialize(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> DescriptorList:
        return descriptors.deserialize(serialized_descs)

    def register_memory(
        self, reg_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> nixlRegDList:
        descs = nixlRegDList.of(reg_list, mem_type)
        # Register the tensors themselves if we were given any. Unlike bare addresses, they let the
        # client notice when their memory has been freed or moved.
        self._register(descs.kind, descs.table, descriptors.tensors_in(reg_list))
        return descs

    def _register(self, kind: nixl_mem_t, table: Table, tensors: Sequence[Any] = ()) -> None:
        with translated():
            region = self._client.register(list(tensors) or arrays_at(kind, table))
            for number, part in enumerate(region.parts):
                if kind == nixl_mem_t.VRAM_SEG and part.device == "cpu" and part.shape[0]:
                    region.close()
                    raise nixlInvalidParamError(f"descriptor {number}: it is not a GPU's memory")
            made = Registration(region, region.share(write=True), kind, table)
        with self._lock:
            self._memory.add(made)

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Sequence[str] = ()) -> None:
        """Deregister descriptors. On return, nobody reaches their memory.

        A region can only be closed whole. So other descriptors from the same `register_memory` call
        are registered again, under a new token.
        """
        descs = nixlRegDList.of(dereg_list, None)
        with self._lock:
            for registration, kept in self._memory.without(descs.kind, descs.table).items():
                registration.closed = True
                self._memory.remove(registration)
                assert isinstance(registration.region, gpuferry.Region)
                with translated():
                    registration.region.close()
                if kept.any():
                    self._register(descs.kind, registration.table[kept])

    # Peers.

    def get_agent_metadata(self) -> bytes:
        """What a peer passes to `add_remote_agent`.

        It holds tokens, so whoever has it can read and write all that is registered.
        """
        return peers.describe(self._memory, self._token)

    def add_remote_agent(self, metadata: bytes) -> bytes:
        name, token, regions = peers.read_metadata(metadata)
        if name == self.name:
            raise nixlInvalidParamError("an agent cannot add itself")
        with translated(with_peer=True):
            peer = self._peers.get(name)
            if peer is None or peer.token != token:
                peer = self._new_peer(Memory(name), token)
            peer.load(regions)
        with self._lock:
            # While the peer was loading, another thread's failed transfer may have removed it.
            if peer.memory.removed:
                raise errors.nixlRemoteDisconnectError(f"agent {name!r} was removed meanwhile")
            if self._peers.get(name) is not peer:
                self.remove_remote_agent(name)
                self._peers[name] = peer
        return name.encode()

    def _new_peer(self, memory: Memory, token: str) -> Peer:
        return Peer(self._client, self.name, self._mailbox, memory, token, self._last_notes)

    def _peer(self, name: str | bytes) -> Peer:
        if (peer := self._peers.get(_text(name))) is None:
            raise nixlNotFoundError(f"no agent {_text(name)!r} has been added")
        return peer

    def remove_remote_agent(self, agent: str | bytes) -> None:
        if peer := self._peers.get(_text(agent)):
            self._forget(peer)

    def _forget(self, peer: Peer) -> None:
        with self._lock:
            if peer.memory is not self._memory and not peer.memory.removed:
                peer.memory.removed = True
                del self._peers[peer.memory.name]
                if (last := self._last_notes.get(peer.token)) and last.done():
                    del self._last_notes[peer.token]

    def check_remote_metadata(self, agent: str | bytes, descs: nixlXferDList | None = None) -> bool:
        with suppress(nixlNotFoundError):
            memory = self._peer(agent).memory
            return descs is None or descs.isEmpty() or bool(memory.locate(descs.kind, descs.table))
        return False

    # Transfers.

    def prep_xfer_dlist(
        self,
        agent_name: str | bytes,
        xfer_list: Any,
        mem_type: str | None = None,
        backends: Sequence[str] = (),
    ) -> nixl_prepped_dlist_handle:
        local = _text(agent_name) in ("NIXL_INIT_AGENT", "")
        memory = self._memory if local else self._peer(agent_name).memory
        if isinstance(xfer_list, np.ndarray) and xfer_list.shape[1:] == (5,):
            kind, table = descriptors.kind_named(mem_type), descriptors.table_of(xfer_list, 5)
        else:
            descs = nixlXferDList.of(xfer_list, mem_type)
            kind, table = descs.kind, descs.table
        return nixl_prepped_dlist_handle(memory, local, kind, table)

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: Any,
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: Any,
        notif_msg: bytes | str = b"",
        backends: Sequence[str] = (),
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        if not local_xfer_side.local or remote_xfer_side.local:
            raise nixlInvalidParamError("the first list must be NIXL_INIT_AGENT's, and only that")
        if (far := remote_xfer_side.memory).removed:
            raise nixlNotFoundError(f"agent {far.name!r} has been removed")
        sides = local_xfer_side.pick(local_indices), remote_xfer_side.pick(remote_indices)
        return self._handle(operation, *sides, self._peer(far.name), notif_msg)

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: str | bytes,
        notif_msg: bytes | str = b"",
        backends: Sequence[str] = (),
    ) -> nixl_xfer_handle:
        peer = self._peer(remote_agent)
        ours, theirs = (nixlXferDList.of(descs, None) for descs in (local_descs, remote_descs))
        near = self._memory.locate(ours.kind, ours.table)
        far = peer.memory.locate(theirs.kind, theirs.table)
        if ours.descCount() == theirs.descCount() == 1:
            return self._handle(operation, near.one(0), far.one(0), peer, notif_msg)
        return self._handle(operation, near, far, peer, notif_msg)

    def _handle(
        self,
        operation: str,
        ours: Spans | Span,
        theirs: Spans | Span,
        peer: Peer,
        note: bytes | str,
    ) -> nixl_xfer_handle:
        if operation not in ("READ", "WRITE"):
            raise nixlInvalidParamError(f"operation: {operation!r} is not 'READ' or 'WRITE'")
        writing = operation == "WRITE"
        return nixl_xfer_handle(
            self._client, writing, ours, theirs, peer, _bytes(note), self._forget
        )

    def transfer(self, handle: nixl_xfer_handle, notif_msg: bytes | str = b"") -> str:
        handle.note = _bytes(notif_msg) or handle.note
        return handle.post()

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        return handle.state()

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlXferTelemetry:
        if not self._config.capture_telemetry:
            raise errors.nixlNoTelemetryError("the agent was made without capture_telemetry")
        return handle.telemetry()

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        handle.release()

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        handle.release()

    # Notifications.

    def send_notif(
        self, remote_agent_name: str | bytes, notif_msg: bytes | str, backend: str | None = None
    ) -> None:
        with self._lock:
            self._peer(remote_agent_name).notify(_bytes(notif_msg))

    def get_new_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        return self._inbox.take()

    def check_remote_xfer_done(
        self,
        remote_agent_name: str | bytes,
        lookup_tag: bytes,
        backends: Sequence[str] = (),
        tag_is_prefix: bool = True,
    ) -> bool:
        with self._lock:
            for sender, notes in self.get_new_notifs().items():
                self.notifs.setdefault(sender, []).extend(notes)
            notes = self.notifs.get(_text(remote_agent_name), [])
            for position, note in enumerate(notes):
                if note.startswith(lookup_tag) if tag_is_prefix else lookup_tag in note:
                    del notes[position]
                    return True
        return False


def _text(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name


def _bytes(note: bytes | str) -> bytes:
    return note.encode() if isinstance(note, str) else bytes(note)


def _connect() -> gpuferry.Client:
    """NIXL has no daemon that could restart, so a program written for it must not notice ours."""
    try:
        return gpuferry.connect(reconnect=_RECONNECT_SECONDS)
    except gpuferry.Unsupported as error:
        log.warning("a restart of the daemon will end this agent: %s", str(error))
        return gpuferry.connect()


def _close(client: gpuferry.Client, last_notes: dict[str, gpuferry.Transfer]) -> None:
    """Closing cancels transfers, so the notifications get a moment to arrive first."""
    deadline = time.monotonic() + _LAST_NOTES_SECONDS
    for transfer in list(last_notes.values()):
        with suppress(gpuferry.Error, TimeoutError):
            transfer.wait(max(0, deadline - time.monotonic()))
    with suppress(gpuferry.Error, TimeoutError):
        client.close()
