"""Offer the agent that most programs use, which gives names and objects to the low-level one's."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

import gpuferry
from gpuferry.nixl import descriptors, errors
from gpuferry.nixl.bindings import nixlAgent, nixlAgentConfig
from gpuferry.nixl.constants import (
    DEFAULT_COMM_PORT,
    DRAM_SEG,
    NIXL_INIT_AGENT,
    NIXL_READ,
    NIXL_SUCCESS,
    NIXL_WRITE,
    nixl_xfer_op_t,
)
from gpuferry.nixl.constants import nixl_thread_sync_t as nixl_thread_sync_t
from gpuferry.nixl.descriptors import DescriptorList, nixlRegDList, nixlRemoteDList, nixlXferDList
from gpuferry.nixl.handles import nixl_prepped_dlist_handle, nixl_xfer_handle
from gpuferry.nixl.requests import nixlXferTelemetry

log = logging.getLogger(__name__)

List = TypeVar("List", bound=DescriptorList)
#: What each back end calls the parameter that `num_threads` sets.
_THREADS = {"UCX": "num_threads", "LIBFABRIC": "num_threads", "GDS_MT": "thread_count"}


def _alias(name: str) -> Any:
    return property(lambda self: getattr(self, name), lambda self, to: setattr(self, name, to))


@dataclass
class nixl_agent_config:
    """NIXL's settings for an agent, which here always has a progress thread and is thread-safe."""

    enable_prog_thread: bool = True
    enable_listen_thread: bool = False
    listen_port: int = DEFAULT_COMM_PORT
    capture_telemetry: bool = False
    num_threads: int = 0
    backends: Sequence[str] = field(default_factory=lambda: ["UCX"])
    sync_mode: nixl_thread_sync_t | None = None

    # NIXL keeps three of the arguments under other names.
    enable_pthread = _alias("enable_prog_thread")
    enable_listen = _alias("enable_listen_thread")
    port = _alias("listen_port")

    def __post_init__(self) -> None:
        if not isinstance(self.sync_mode, nixl_thread_sync_t | None):
            raise TypeError(f"sync_mode: must be a nixl_thread_sync_t, not {self.sync_mode!r}")


class nixl_agent:
    """NIXL's agent. Its state is in `agent`, the low-level one, which SGLang replaces."""

    def __init__(
        self,
        agent_name: str,
        nixl_conf: nixl_agent_config | None = None,
        instantiate_all: bool = False,
    ) -> None:
        config = nixl_conf or nixl_agent_config()
        settings = nixlAgentConfig(config.enable_pthread, config.enable_listen, config.port)
        settings.captureTelemetry = config.capture_telemetry
        self.name, self.agent = agent_name, nixlAgent(agent_name, settings)
        #: By sender, the notifications that `update_notifs` has taken and nobody has matched.
        self.notifs: dict[str, list[bytes]] = {}
        self._notifs_lock = threading.RLock()
        self.nixl_mems = dict(descriptors.KINDS)
        self.nixl_ops = {"WRITE": NIXL_WRITE, "READ": NIXL_READ}
        self.plugin_list = self.agent.getAvailPlugins()
        #: These five are by a back end's name. Those of plug-ins fill as they are asked for.
        self.backends: dict[str, int] = {}
        self.backend_mems: dict[str, list[str]] = {}
        self.backend_options: dict[str, dict[str, str]] = {}
        self.plugin_mem_types: dict[str, list[str]] = {}
        self.plugin_b_options: dict[str, dict[str, str]] = {}
        for name in self.plugin_list if instantiate_all and not nixl_conf else config.backends:
            if name not in self.plugin_list:
                log.warning("gpuferry's NIXL adapter has no back end %r", name)
            elif config.num_threads > 0 and name in _THREADS:
                self.create_backend(name, {_THREADS[name]: str(config.num_threads)})
            else:
                self.create_backend(name)

    def __getattr__(self, name: str) -> Any:
        raise errors.Missing(f"nixl_agent.{name}")

    @property
    def _client(self) -> gpuferry.Client:
        return self.agent._network.client

    # Back ends.

    def _numbers(self, backends: Sequence[str]) -> Sequence[int]:
        return [self.backends[name] for name in backends] if backends else ()

    def _plugin(self, name: str) -> tuple[dict[str, str], list[str]]:
        if name not in self.plugin_list:
            return {}, []
        parameters, kinds = self.agent.getPluginParams(name)
        self.plugin_b_options[name], self.plugin_mem_types[name] = parameters, kinds
        return parameters, kinds

    def get_plugin_list(self) -> list[str]:
        return self.plugin_list

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        return self._plugin(backend)[1]

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        return self._plugin(backend)[0]

    def get_backend_mem_types(self, backend: str) -> list[str]:
        return self.backend_mems.get(backend, [])

    def get_backend_params(self, backend: str) -> dict[str, str]:
        return self.backend_options.get(backend, {})

    def create_backend(self, backend: str, initParams: dict[str, str] | None = None) -> None:
        number = self.backends[backend] = self.agent.createBackend(backend, initParams or {})
        parameters, kinds = self.agent.getBackendParams(number)
        self.backend_options[backend], self.backend_mems[backend] = parameters, kinds

    # Descriptors and memory.

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> Any:
        """A `nixlRegDList`. As in NIXL, most mistakes are logged and give None."""
        return _listed_or_none(nixlRegDList, descs, mem_type)

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> Any:
        """The same for a `nixlXferDList`."""
        return _listed_or_none(nixlXferDList, descs, mem_type)

    def get_remote_descs(self, descs: Any, mem_type: str | None = None) -> Any:
        """The same for a `nixlRemoteDList`."""
        return _listed_or_none(nixlRemoteDList, descs, mem_type)

    def get_serialized_descs(self, descs: Any) -> bytes:
        return descriptors.serialize(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> Any:
        return descriptors.deserialize(serialized_descs)

    def register_memory(
        self, reg_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> nixlRegDList:
        descs = _listed(nixlRegDList, reg_list, mem_type)
        # A detached tensor follows the storage, but does not keep the caller's own object alive,
        # whose finalizer may be what deregisters it.
        tensors = [it.detach() for it in descriptors.tensors_in(reg_list)]
        self.agent._register(descs, self._numbers(backends), tensors)
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Sequence[str] = ()) -> None:
        self.agent.deregisterMem(_listed(nixlRegDList, dereg_list), self._numbers(backends))

    def query_memory(
        self, reg_list: Any, backend: str, mem_type: str | None = None
    ) -> list[dict[str, str] | None]:
        if backend not in self.backends:
            raise ValueError(f"backend: {backend!r} is not among {list(self.backends)}")
        descs = _listed(nixlRegDList, reg_list, mem_type)
        return self.agent.queryMem(descs, self.backends[backend])

    def prep_mem_view(self, dlist: Any, *, backends: Sequence[str] | None = None) -> int:
        return self.agent.prepMemView(dlist, self._numbers(backends or ()))

    def release_mem_view(self, mvh: int) -> None:
        self.agent.releaseMemView(mvh)

    # Peers.

    def get_agent_metadata(self) -> bytes:
        """What a peer passes to `add_remote_agent`.

        It holds tokens, so whoever has it can read and write all that is registered.
        """
        return self.agent.getLocalMD()

    def get_partial_agent_metadata(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Sequence[str] = ()
    ) -> bytes:
        return self.agent.getLocalPartialMD(descs, inc_conn_info, self._numbers(backends))

    def add_remote_agent(self, metadata: bytes) -> bytes:
        return self.agent.loadRemoteMD(metadata)

    def remove_remote_agent(self, agent: str | bytes) -> None:
        self.agent.invalidateRemoteMD(agent)

    def check_remote_metadata(self, agent: str | bytes, descs: nixlXferDList | None = None) -> bool:
        return self.agent.checkRemoteMD(agent, descs or nixlXferDList(DRAM_SEG)) is NIXL_SUCCESS

    def make_connection(self, remote_agent: str | bytes, backends: Sequence[str] = ()) -> None:
        self.agent.makeConnection(remote_agent, self._numbers(backends))

    def send_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        self.agent.sendLocalMD(ip_addr, port)

    def send_partial_agent_metadata(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Sequence[str] = (),
        ip_addr: str = "",
        port: int = DEFAULT_COMM_PORT,
        label: str = "",
    ) -> None:
        numbers = self._numbers(backends)
        self.agent.sendLocalPartialMD(descs, inc_conn_info, numbers, ip_addr, port, label)

    def fetch_remote_metadata(
        self, remote_agent: str, ip_addr: str = "", port: int = DEFAULT_COMM_PORT, label: str = ""
    ) -> None:
        self.agent.fetchRemoteMD(remote_agent, ip_addr, port, label)

    def invalidate_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        self.agent.invalidateLocalMD(ip_addr, port)

    # Transfers.

    def _operation(self, name: str) -> nixl_xfer_op_t:
        if name not in self.nixl_ops:
            raise errors.both(KeyError)(f"operation: {name!r} is not 'READ' or 'WRITE'")
        return self.nixl_ops[name]

    def prep_xfer_dlist(
        self,
        agent_name: str | bytes,
        xfer_list: Any,
        mem_type: str | None = None,
        backends: Sequence[str] = (),
    ) -> nixl_prepped_dlist_handle:
        name = NIXL_INIT_AGENT if agent_name == "NIXL_INIT_AGENT" else agent_name
        descs: tuple[Any, ...]
        if isinstance(xfer_list, np.ndarray) and xfer_list.shape[1:] == (5,):
            descs = descriptors.kind_named(mem_type), xfer_list
        else:
            descs = (_listed(nixlXferDList, xfer_list, mem_type),)
        number = self.agent.prepXferDlist(name, *descs, self._numbers(backends))
        return nixl_prepped_dlist_handle(self.agent, number)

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
        number = self.agent.makeXferReq(
            self._operation(operation),
            local_xfer_side._handle,
            local_indices,
            remote_xfer_side._handle,
            remote_indices,
            notif_msg,
            self._numbers(backends),
            skip_desc_merge,
        )
        return nixl_xfer_handle(self.agent, number)

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: str | bytes,
        notif_msg: bytes | str = b"",
        backends: Sequence[str] = (),
    ) -> nixl_xfer_handle:
        direction = self._operation(operation)
        ours, theirs = _listed(nixlXferDList, local_descs), _listed(nixlXferDList, remote_descs)
        number = self.agent.createXferReq(
            direction, ours, theirs, remote_agent, notif_msg, self._numbers(backends)
        )
        return nixl_xfer_handle(self.agent, number)

    def transfer(self, handle: nixl_xfer_handle, notif_msg: bytes | str = b"") -> str:
        self.agent.postXferReq(handle._handle, notif_msg)
        return "PROC"

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        return "DONE" if self.agent.getXferStatus(handle._handle) is NIXL_SUCCESS else "PROC"

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlXferTelemetry:
        return self.agent.getXferTelemetry(handle._handle)

    def estimate_xfer_cost(self, req_handle: nixl_xfer_handle) -> tuple[int, int, str]:
        duration, margin, _ = self.agent.estimateXferCost(req_handle._handle)
        return duration, margin, "UNKNOWN"

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        names = {number: name for name, number in self.backends.items()}
        return names[self.agent.queryXferBackend(handle._handle)]

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        handle.release()

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        handle.release()

    # Notifications.

    def send_notif(
        self, remote_agent_name: str | bytes, notif_msg: bytes | str, backend: str | None = None
    ) -> None:
        self.agent.genNotif(
            remote_agent_name, notif_msg, [self.backends[backend]] if backend else ()
        )

    def get_new_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        return self.agent.getNotifs({}, self._numbers(backends))

    def update_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        with self._notifs_lock:
            self.notifs = self.agent.getNotifs(self.notifs, self._numbers(backends))
            return self.notifs

    def check_remote_xfer_done(
        self,
        remote_agent_name: str | bytes,
        lookup_tag: bytes,
        backends: Sequence[str] = (),
        tag_is_prefix: bool = True,
    ) -> bool:
        name = descriptors.as_bytes(remote_agent_name, "remote_agent_name").decode()
        with self._notifs_lock:
            notes = self.update_notifs(backends).get(name, [])
            for position, note in enumerate(notes):
                if note.startswith(lookup_tag) if tag_is_prefix else lookup_tag in note:
                    del notes[position]
                    return True
        return False


def _convert(kind: type[List], descs: Any, mem_type: str | None) -> List | str:
    """A list from tensors, tuples or an array, or else what is wrong with them."""
    if isinstance(descs, kind):
        return descs
    if isinstance(descs, DescriptorList):
        return f"need a {kind.__name__}, not a {type(descs).__name__}"
    if kind is not nixlRemoteDList and (tensors := descriptors.tensors_in(descs)):
        if len({it.device for it in tensors}) > 1 or not all(it.is_contiguous() for it in tensors):
            return "tensors: must be contiguous, and on one device"
        rows = [(it.data_ptr(), it.nbytes, it.device.index or 0) for it in tensors]
        memory = "DRAM" if tensors[0].device.type == "cpu" else "VRAM"
        return kind(descriptors.kind_named(memory), np.array(rows))
    try:
        first = descs[0]
    except (TypeError, IndexError) as error:
        wrong = errors.both(TypeError) if isinstance(error, TypeError) else errors.both(IndexError)
        raise wrong(f"descriptors: need at least one: {error}") from None
    if isinstance(descs, np.ndarray):
        fits = descs.shape[1:] == (3,) and kind is not nixlRemoteDList
    else:
        fits = isinstance(first, tuple) and len(first) == kind._WIDTH
    if not fits:
        return f"descriptors: need tensors, tuples of {kind._WIDTH} or an array of N x 3"
    if mem_type is None:
        return "mem_type: needed, unless the descriptors are tensors"
    return kind(descriptors.kind_named(mem_type), descs)


def _listed(kind: type[List], descs: Any, mem_type: str | None = None) -> List:
    if isinstance(made := _convert(kind, descs, mem_type), str):
        raise errors.both(TypeError)(made)
    return made


def _listed_or_none(kind: type[List], descs: Any, mem_type: str | None) -> List | None:
    if isinstance(made := _convert(kind, descs, mem_type), str):
        log.error("%s", made)
        return None
    return made
