"""Offer NIXL's low-level agent, which knows back ends, lists and transfers by number."""

import itertools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import InitVar, dataclass
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuferry.nixl import errors, files, listener, telemetry
from gpuferry.nixl.backends import PLUGINS, Backend, distinct, plugin_named
from gpuferry.nixl.constants import (
    DEFAULT_COMM_PORT,
    FILE_SEG,
    NIXL_IN_PROG,
    NIXL_INIT_AGENT,
    NIXL_SUCCESS,
    NIXL_WRITE,
    nixl_mem_t,
    nixl_status_t,
    nixl_thread_sync_t,
    nixl_xfer_op_t,
)
from gpuferry.nixl.descriptors import Table, as_bytes, nixlRegDList, nixlXferDList, table_of
from gpuferry.nixl.errors import nixlBackendError, nixlInvalidParamError, nixlNotFoundError
from gpuferry.nixl.memory import Memory
from gpuferry.nixl.network import Network
from gpuferry.nixl.peers import Peer
from gpuferry.nixl.prepped import Blocks, LocatedBlocks
from gpuferry.nixl.requests import Request, nixlXferTelemetry
from gpuferry.nixl.store import Store
from gpuferry.nixl.transfers import NetworkRequest, Sides

# No two agents share a number, so one's handle is never mistaken for another's.
_numbers = itertools.count(1)


@dataclass
class nixlAgentConfig:
    """The low-level agent's settings. Only the listener's and `captureTelemetry` have an effect."""

    useProgThread: bool = False
    useListenThread: bool = False
    listenPort: int = DEFAULT_COMM_PORT
    syncMode: nixl_thread_sync_t = nixl_thread_sync_t.NIXL_THREAD_SYNC_DEFAULT
    numWorkers: InitVar[int] = 1
    pthrDelay: int = 0
    lthrDelay: int = 100_000
    captureTelemetry: bool = False
    etcdWatchTimeout: timedelta = timedelta(seconds=5)


class _PreparedList(NamedTuple):
    """What `prepXferDlist` makes."""

    blocks: Blocks
    #: None for the initiator's own side.
    peer: Peer | None
    #: Those that hold all of it.
    backends: list[Backend]
    #: Set if one of those is for networks.
    located: LocatedBlocks | None


class nixlAgent:
    """NIXL's low-level agent.

    It owns a client of this node's daemon, and any listener. NIXL has no call that closes an agent,
    so they end when the agent is collected or the process exits.
    """

    def __init__(self, name: str | bytes, config: nixlAgentConfig) -> None:
        if not isinstance(name, str | bytes):
            raise errors.both(TypeError)(f"agent_name: must be a str, not {name!r}")
        if not (name := _text(name)) or "\0" in name:
            raise errors.both(ValueError)("agent_name: must not be empty, or hold a null")
        self._has_telemetry = telemetry.is_enabled(config.captureTelemetry)
        self._events = telemetry.exporter(name) if self._has_telemetry else None
        self._backends: dict[int, Backend] = {}
        self._has_network = False
        #: Prepared lists and requests.
        self._handles: dict[int, Any] = {}
        self._network = network = Network(name)
        self._caller = listener.Caller(network)
        closers = [self._caller.close, network.close]
        weakref.finalize(self, _call_all, closers)
        self._store = None
        if endpoint := os.environ.get("NIXL_TCPSTORE_ENDPOINT"):
            self._store = Store(network, endpoint)
            closers.insert(0, self._store.close)
        if config.useListenThread:
            closers.insert(0, listener.Listener(network, config.listenPort).close)

    # Back ends.

    def getAvailPlugins(self) -> list[str]:
        return list(PLUGINS)

    def getPluginParams(self, plugin: str) -> tuple[dict[str, str], list[str]]:
        kinds, parameters = plugin_named(plugin)
        return dict(parameters), [kind.name for kind in kinds]

    def getBackendParams(self, backend: int) -> tuple[dict[str, str], list[str]]:
        (it,) = self._chosen([backend])
        # NIXL's POSIX back end lists its kinds in another order than its plug-in does.
        kinds = it.kinds[::-1] if it.name == "POSIX" else it.kinds
        return dict(it.parameters), [kind.name for kind in kinds]

    def createBackend(self, plugin: str, parameters: Mapping[str, str]) -> int:
        if not all(isinstance(it, str | bytes) for pair in parameters.items() for it in pair):
            raise TypeError("a back end's parameters must all be strings")
        if any(it.name == plugin for it in self._backends.values()):
            raise nixlInvalidParamError(f"the back end {plugin} has already been created")
        made = Backend(next(_numbers), plugin, parameters, self._network)
        self._backends[made.number] = made
        self._has_network |= not made.is_storage
        return made.number

    def _chosen(self, numbers: Sequence[int]) -> list[Backend]:
        """The back ends with these numbers, or all if there are none."""
        if unknown := [it for it in numbers if it not in self._backends]:
            raise nixlInvalidParamError(f"this agent has no back end with the handle {unknown[0]}")
        return [self._backends[it] for it in numbers or self._backends]

    def _need_network(self, numbers: Sequence[int] = ()) -> None:
        if not self._has_network or (
            numbers and all(it.is_storage for it in self._chosen(numbers))
        ):
            raise nixlBackendError("this needs a back end for networks, such as UCX")

    # Memory.

    def registerMem(self, descs: nixlRegDList, backends: Sequence[int] = ()) -> nixl_status_t:
        return self._register(descs, backends, ())

    def _register(
        self, descs: nixlRegDList, backends: Sequence[int], tensors: Sequence[Any]
    ) -> nixl_status_t:
        _check_type(descs, nixlRegDList)
        if not (able := [it for it in self._chosen(backends) if descs.kind in it.kinds]):
            kind = nixlBackendError if backends else nixlNotFoundError
            how = "chosen" if backends else "created"
            raise errors.both(kind, errors.Missing)(
                f"{descs.kind.name} with the back ends that have been {how}"
            )
        if descs.isEmpty():
            raise errors.both(nixlBackendError)("the descriptor list is empty")
        done: list[Backend] = []
        try:
            for backend in distinct(able):
                backend.register(descs, tensors)
                done.append(backend)
        except errors.NixlError:
            for backend in done:
                backend.deregister(descs)
            raise
        self._network.note_registered(descs.kind)
        if self._events:
            self._events.record(agent_memory_registered=int(descs.table[:, 1].sum()))
        return NIXL_SUCCESS

    def deregisterMem(self, descs: nixlRegDList, backends: Sequence[int] = ()) -> nixl_status_t:
        """On return nobody reaches the memory, unless it is still registered another time."""
        _check_type(descs, nixlRegDList)
        holders = distinct([it for it in self._chosen(backends) if backends or it.has(descs.kind)])
        missing = "" if holders else f"this {descs.kind.name[:4]} is not registered"
        for backend in holders:
            try:
                backend.deregister(descs)
            except nixlNotFoundError as error:
                missing = str(error)
        if missing:
            raise nixlNotFoundError(missing)
        if self._events:
            self._events.record(agent_memory_deregistered=int(descs.table[:, 1].sum()))
        return NIXL_SUCCESS

    def queryMem(self, descs: nixlRegDList, backend: int) -> list[dict[str, str] | None]:
        _check_type(descs, nixlRegDList)
        if not self._chosen([backend])[0].is_storage:
            raise errors.nixlNotSupportedError("only a back end for files answers queries")
        return [files.query(path) for path in descs.texts]

    def prepMemView(self, dlist: Any, backends: Sequence[int] = ()) -> int:
        raise errors.both(nixlBackendError, errors.Missing)("the GPU device API")

    def releaseMemView(self, mvh: int) -> None:
        raise errors.Missing("the GPU device API")

    # Metadata.

    def getLocalMD(self) -> bytes:
        if not self._has_network:
            raise nixlInvalidParamError("an agent with no back end for networks has no metadata")
        return self._network.describe()

    def getLocalPartialMD(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Sequence[int] = ()
    ) -> bytes:
        _check_type(descs, nixlRegDList)
        registry, entries = self._network.registry, []
        if any(
            not it.is_storage and (backends or it.has(descs.kind)) for it in self._chosen(backends)
        ):
            entries = registry.entries_for(descs.kind, descs.table)
        return self._network.describe(entries, inc_conn_info or descs.isEmpty())

    def loadRemoteMD(self, metadata: bytes) -> bytes:
        try:
            data = as_bytes(metadata, "metadata")
        except TypeError as error:
            raise errors.both(TypeError, errors.nixlMismatchError)(str(error)) from None
        self._need_network()
        return self._network.peers.add(data).encode()

    def invalidateRemoteMD(self, remote_agent: str | bytes) -> nixl_status_t:
        if self._network.remove_peer(_text(remote_agent)):
            return NIXL_SUCCESS
        return nixl_status_t.NIXL_ERR_NOT_FOUND

    def checkRemoteMD(self, remote_agent: str | bytes, descs: nixlXferDList) -> nixl_status_t:
        _check_type(descs, nixlXferDList)
        with suppress(nixlNotFoundError):
            peer = self._network.peers.named(_text(remote_agent))
            if peer is self._network.peers.own:
                # NIXL knows itself once it has registered memory, but never finds descriptors so.
                known = bool(self._network.kinds_registered) and descs.isEmpty()
            else:
                known = descs.isEmpty() or bool(peer.memory.locate(descs.kind, descs.table))
            if known:
                return NIXL_SUCCESS
        return nixl_status_t.NIXL_ERR_NOT_FOUND

    def makeConnection(self, remote_agent: str | bytes, backends: Sequence[int]) -> nixl_status_t:
        if (peer := self._network.peers.named(_text(remote_agent))) is self._network.peers.own:
            raise nixlNotFoundError("an agent makes no connection to itself")
        self._need_network(backends)
        peer.open_soon({registration for registration, _ in peer.memory.places.copy().values()})
        return NIXL_SUCCESS

    def sendLocalMD(self, ip_addr: str = "", port: int = 0) -> None:
        if ip_addr:
            self._caller.send(ip_addr, port, listener.LOAD, self.getLocalMD())
        else:
            self._need_store().publish("", self.getLocalMD())

    def sendLocalPartialMD(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Sequence[int] = (),
        ip_addr: str = "",
        port: int = 0,
        label: str = "",
    ) -> None:
        metadata = self.getLocalPartialMD(descs, inc_conn_info, backends)
        if ip_addr:
            self._caller.send(ip_addr, port, listener.LOAD, metadata)
        elif label:
            self._need_store().publish(label, metadata)
        else:
            raise nixlInvalidParamError("partial metadata needs an ip_addr or a label")

    def fetchRemoteMD(
        self, remote_agent: str, ip_addr: str = "", port: int = 0, label: str = ""
    ) -> None:
        if ip_addr:
            self._caller.send(ip_addr, port, listener.FETCH)
        else:
            self._need_store().fetch(_text(remote_agent), label)

    def invalidateLocalMD(self, ip_addr: str = "", port: int = 0) -> None:
        if ip_addr:
            self._caller.send(ip_addr, port, listener.INVALIDATE, self._network.name.encode())
        else:
            self._need_store().invalidate()

    def _need_store(self) -> Store:
        if not self._store:
            raise errors.both(nixlInvalidParamError, errors.nixlNotSupportedError)(
                "need an ip_addr or NIXL_TCPSTORE_ENDPOINT, since the adapter cannot use etcd"
            )
        return self._store

    # Transfers.

    def prepXferDlist(self, *arguments: Any, **keywords: Any) -> int:
        """Takes ([agent_name,] descs, backend), or (agent_name, mem_type, descs, backend).

        The second form is for strided descriptors.
        """
        if "mem_type" in keywords or any(isinstance(it, nixl_mem_t) for it in arguments[1:2]):
            return self._prepare_strided(*arguments, **keywords)
        if "agent_name" in keywords or any(isinstance(it, str | bytes) for it in arguments[:1]):
            return self._prepare_list(*arguments, **keywords)
        return self._prepare_list(NIXL_INIT_AGENT, *arguments, **keywords)

    def _prepare_strided(
        self, agent_name: str, mem_type: nixl_mem_t, descs: Any, backend: Sequence[int] = ()
    ) -> int:
        _check_type(descs, np.ndarray)
        return self._prepare(_text(agent_name), Blocks(mem_type, table_of(descs, 5)), backend)

    def _prepare_list(
        self, agent_name: str, descs: nixlXferDList, backend: Sequence[int] = ()
    ) -> int:
        _check_type(descs, nixlXferDList)
        return self._prepare(_text(agent_name), Blocks(descs.kind, descs.table), backend)

    def _prepare(self, name: str, blocks: Blocks, numbers: Sequence[int]) -> int:
        peers = self._network.peers
        peer = None if name == NIXL_INIT_AGENT else peers.named(name)
        holders, located, missing = [], None, f"no back end holds {blocks.kind.name} of {name!r}"
        for backend in self._chosen(numbers):
            try:
                if not backend.is_storage:
                    located = located or LocatedBlocks(blocks, (peer or peers.own).memory)
                elif peer not in (None, peers.own):
                    continue
                elif blocks.kind == FILE_SEG:
                    backend.files.locate(blocks.table, blocks.extents)
                else:
                    backend.registry.memory.locate(blocks.kind, blocks.table, blocks.extents)
                holders.append(backend)
            except nixlNotFoundError as error:
                missing = str(error)
        if not holders:
            raise nixlNotFoundError(missing)
        if peer and located:
            peer.open_soon(located.used)
        self._handles[number := next(_numbers)] = _PreparedList(blocks, peer, holders, located)
        return number

    def makeXferReq(
        self,
        operation: nixl_xfer_op_t,
        local_side: int,
        local_indices: Any,
        remote_side: int,
        remote_indices: Any,
        notif_msg: bytes | str = "",
        backend: Sequence[int] = (),
        skip_desc_merg: bool = False,
    ) -> int:
        near, far = self._handles.get(local_side), self._handles.get(remote_side)
        if type(near) is not _PreparedList or type(far) is not _PreparedList:
            raise nixlInvalidParamError(
                "a descriptor list has been released, or is another agent's"
            )
        if near.peer or not far.peer:
            raise nixlInvalidParamError("the first list must be NIXL_INIT_AGENT's, and only that")
        if far.peer.removed:
            raise nixlNotFoundError(f"agent {far.peer.name!r} has been removed")
        for chosen in self._chosen(backend) if backend else near.backends:
            if chosen in near.backends and chosen in far.backends:
                break
        else:
            raise nixlInvalidParamError("no back end holds both lists")
        ours, theirs = near.blocks.checked(local_indices), far.blocks.checked(remote_indices)
        request: Request
        if near.located and far.located and not chosen.is_storage:
            locate = partial(_pick, near.located, ours, far.located, theirs)
            request = NetworkRequest(self._network, operation == NIXL_WRITE, far.peer, locate)
        else:
            here, there = near.blocks.descriptors(ours), far.blocks.descriptors(theirs)
            _check_alike(here, there)
            sides = near.blocks.kind, here, far.blocks.kind, there
            request = self._file_request(operation, chosen, *sides)
        request.merges = not skip_desc_merg
        return self._add(request, chosen, notif_msg)

    def createXferReq(
        self,
        operation: nixl_xfer_op_t,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: str | bytes,
        notif_msg: bytes | str = "",
        backend: Sequence[int] = (),
    ) -> int:
        _check_type(local_descs, nixlXferDList)
        _check_type(remote_descs, nixlXferDList)
        ours, theirs = (
            (local_descs.kind, local_descs.table),
            (remote_descs.kind, remote_descs.table),
        )
        _check_alike(ours[1], theirs[1])
        peers = self._network.peers
        peer, missing = peers.named(_text(remote_agent)), "no back end holds both lists"
        request: Request
        for chosen in sorted(self._chosen(backend), key=lambda it: it.is_storage):
            try:
                if not chosen.is_storage:
                    locate = partial(_locate, peers.own.memory, ours, peer.memory, theirs)
                    request = NetworkRequest(self._network, operation == NIXL_WRITE, peer, locate)
                elif peer is peers.own and chosen.has(ours[0]) and chosen.has(theirs[0]):
                    request = self._file_request(operation, chosen, *ours, *theirs)
                else:
                    continue
                return self._add(request, chosen, notif_msg)
            except nixlNotFoundError as error:
                missing = str(error)
        raise nixlNotFoundError(missing)

    def _file_request(
        self,
        operation: nixl_xfer_op_t,
        backend: Backend,
        kind: nixl_mem_t,
        ours: Table,
        far_kind: nixl_mem_t,
        theirs: Table,
    ) -> Request:
        memory = backend.registry.memory
        if kind == FILE_SEG or far_kind != FILE_SEG:
            for its_kind, table in (kind, ours), (far_kind, theirs):
                if its_kind != FILE_SEG:
                    memory.locate(its_kind, table)
            raise nixlInvalidParamError(f"{backend.name} needs local memory and remote files")
        near, far = (memory, kind, ours), (backend.files, theirs)
        return files.FileRequest(self._network.client, operation == NIXL_WRITE, near, far)

    def _add(self, request: Request, backend: Backend, note: bytes | str) -> int:
        request.backend = backend.number
        if self._events:
            request.on_end = self._events.record_end
        if note:
            request.set_note(note if type(note) is bytes else as_bytes(note, "notif_msg"))
        self._handles[number := next(_numbers)] = request
        return number

    def _request(self, number: int) -> Request:
        if not isinstance(request := self._handles.get(number), Request):
            raise nixlInvalidParamError("this transfer handle has been released, or is not ours")
        return request

    def _forget(self, number: int) -> Any:
        return self._handles.pop(number, None)

    def postXferReq(self, reqh: int, notif_msg: bytes | str = "") -> nixl_status_t:
        request = self._request(reqh)
        request.check_postable()
        if notif_msg:
            request.set_note(as_bytes(notif_msg, "notif_msg"))
        request.post()
        return NIXL_IN_PROG

    def getXferStatus(self, reqh: int) -> nixl_status_t:
        return NIXL_SUCCESS if self._request(reqh).succeeded() else NIXL_IN_PROG

    def getXferTelemetry(self, reqh: int) -> nixlXferTelemetry:
        if not self._has_telemetry:
            raise errors.nixlNoTelemetryError("the agent was made without capture_telemetry")
        if not (request := self._request(reqh)).succeeded():
            raise errors.nixlNoTelemetryError("this handle's transfer has not ended")
        return request.figures()

    def estimateXferCost(self, req_handle: int) -> tuple[int, int, int]:
        """Zeros, which is also how NIXL's UCX back end says that it does not know."""
        if not isinstance(request := self._request(req_handle), NetworkRequest):
            raise errors.nixlNotSupportedError("a back end for files gives no estimates")
        if request.peer.removed:
            raise nixlNotFoundError(f"agent {request.peer.name!r} has been removed")
        return 0, 0, 0

    def queryXferBackend(self, reqh: int) -> int:
        return self._request(reqh).backend

    def releaseXferReq(self, reqh: int) -> nixl_status_t:
        self._request(reqh).release()
        self._forget(reqh)
        return NIXL_SUCCESS

    def releasedDlistH(self, dlist: int) -> nixl_status_t:
        self._forget(dlist)
        return NIXL_SUCCESS

    # Notifications.

    def genNotif(
        self, remote_agent: str | bytes, msg: bytes | str, backends: Sequence[int] = ()
    ) -> nixl_status_t:
        note = as_bytes(msg, "notif_msg")
        self._need_network(backends)
        self._network.outbox.send(self._network.peers.named(_text(remote_agent)).mailbox, note)
        return NIXL_SUCCESS

    def getNotifs(
        self, notif_map: Mapping[str, Sequence[bytes]], backends: Sequence[int] = ()
    ) -> dict[str, list[bytes]]:
        """A new map, with the notifications in `notif_map` and then those that have arrived."""
        self._need_network(backends)
        news = self._network.inbox.take()
        for sender, notes in notif_map.items():
            news[sender] = [*notes, *news.get(sender, ())]
        return news


def _text(name: str | bytes) -> str:
    if type(name) is str:
        return name
    try:
        return as_bytes(name, "an agent's name").decode()
    except TypeError as error:
        raise errors.both(TypeError, nixlNotFoundError)(str(error)) from None


def _check_type(descs: object, kind: type) -> None:
    if not isinstance(descs, kind):
        raise errors.both(TypeError)(f"need a {kind.__name__}, not a {type(descs).__name__}")


def _check_alike(ours: Table, theirs: Table) -> None:
    if ours[:, 1].tobytes() != theirs[:, 1].tobytes():
        raise nixlInvalidParamError("the two sides' descriptors differ in number or length")


def _pick(near: LocatedBlocks, ours: Table, far: LocatedBlocks, theirs: Table) -> Sides:
    return near.pick(ours), far.pick(theirs)


def _locate(
    near: Memory, ours: tuple[nixl_mem_t, Table], far: Memory, theirs: tuple[nixl_mem_t, Table]
) -> Sides:
    if len(ours[1]) == 1:
        return near.locate_one(*ours), far.locate_one(*theirs)
    return near.locate(*ours), far.locate(*theirs)


def _call_all(closers: list[Callable[[], None]]) -> None:
    for close in closers:
        close()
