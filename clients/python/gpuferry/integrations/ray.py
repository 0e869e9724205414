"""A tensor transport for Ray Direct Transport, in which the receiver gets from the source's region.

Call `register()` before making actors, and name it with `tensor_transport="gpuferry"`.
"""

import inspect
import os
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import ray
import torch

import gpuferry

_MISFIT = f"gpuferry's tensor transport is written for Ray 2.61, and does not fit {ray.__version__}"

try:
    from ray.exceptions import RayDirectTransportError
    from ray.experimental.rdt.tensor_transport_manager import (
        CommunicatorMetadata,
        FetchRequest,
        TensorTransportManager,
        TensorTransportMetadata,
    )
    from ray.experimental.rdt.util import register_tensor_transport
except ImportError as error:
    raise ImportError(f"{_MISFIT}: {error}") from error

__all__ = ["GpuferryTransport", "register"]

_NAME = "GPUFERRY"
# A node that has died is reported only after this wait, so it is less than the 60 s after which Ray
# gives up without naming a cause.
_RECONNECT_SECONDS = 30
_REMEMBERED_ABORTS = 4096


def register() -> None:
    """Offer the transport to this process and to the actors that it makes from now on.

    It needs no daemon, and calling it again does nothing.
    """
    if inspect.isabstract(GpuferryTransport):
        missing = ", ".join(sorted(GpuferryTransport.__abstractmethods__))
        raise gpuferry.Unsupported(f"{_MISFIT}, which also needs {missing}")
    with suppress(ValueError):  # It is registered already, perhaps by this actor's maker.
        register_tensor_transport(_NAME, ["cuda", "cpu"], GpuferryTransport, torch.Tensor)


@dataclass
class _ObjectMetadata(TensorTransportMetadata):
    """What a receiver needs to fetch one object. Ray carries it with the object's reference."""

    #: "cpu" or "cuda" for each tensor. Ray's own field has room for only one.
    devices: list[str] = field(default_factory=list)
    #: Lets its holder read the tensors, so it is kept out of logs. Empty if there are none.
    token: str = field(default="", repr=False)


@dataclass
class _FetchMetadata(CommunicatorMetadata):
    """Names one fetch for an abort, since an actor may fetch the same object many times."""

    fetch_id: str = field(default_factory=lambda: uuid.uuid4().hex)


class _Fetch(FetchRequest):
    """A get, and the region over the tensors that it fills. Closing or dropping it ends both."""

    def __init__(
        self,
        obj_id: str,
        tensors: list[torch.Tensor],
        token: str,
        client: gpuferry.Client,
        region: gpuferry.Region,
    ) -> None:
        super().__init__(obj_id, tensors)
        # When one of the objects in a `ray.get` fails, Ray just drops the fetches of the others.
        self.close = weakref.finalize(self, region.close)
        self.close.atexit = False
        try:
            # Ray has its own deadline, which users can set, and it aborts the fetch then.
            self.transfer = client.get(token, region, timeout=None, label=f"ray {obj_id}")
        except BaseException:
            self.close()
            raise


class GpuferryTransport(TensorTransportManager):
    """Ray makes one in each process, and calls it from several threads.

    It connects to the node's daemon when it first has tensors to offer or to fetch.
    """

    def __init__(self) -> None:
        self._client: gpuferry.Client | None = None
        self._connecting = threading.Lock()
        #: The objects that this process has made, until Ray frees them.
        self._objects: dict[str, tuple[gpuferry.Region, _ObjectMetadata]] = {}
        self._fetches: weakref.WeakValueDictionary[str, _Fetch] = weakref.WeakValueDictionary()
        # An abort may overtake its fetch, so it is remembered. It may also come after the fetch has
        # ended, and then nothing would ever remove it, so only the latest are kept.
        self._aborted: deque[str] = deque(maxlen=_REMEMBERED_ABORTS)

    def tensor_transport_backend(self) -> str:
        return _NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        # Ray asks before every call, so asking the actor would add a round trip to each. An actor
        # with no daemon fails its task instead, with an error that says so.
        return True

    def get_communicator_metadata(
        self, src_actor: Any, dst_actor: Any, backend: str | None = None
    ) -> _FetchMetadata:
        return _FetchMetadata()

    def extract_tensor_transport_metadata(
        self, obj_id: str, rdt_object: list[torch.Tensor]
    ) -> _ObjectMetadata:
        """Make a region over an object's tensors, and a token to read it."""
        if obj_id in self._objects:  # Ray has retried the task, and kept its first result.
            return self._objects[obj_id][1]
        if not rdt_object:
            return _ObjectMetadata(tensor_meta=[])
        with _failing_as_ray_does(f"offer object {obj_id}"):
            # These copy only a tensor whose bytes are not its values, such as a conjugate view.
            tensors = [tensor.resolve_conj().resolve_neg() for tensor in rdt_object]
            # A receiver cannot wait for our streams, and the task may have used any of them.
            for gpu in {tensor.device for tensor in tensors if tensor.is_cuda}:
                torch.cuda.synchronize(gpu)
            _, region = self._register(tensors)
            try:
                token = region.share()
            except BaseException:
                region.close()
                raise
        devices = [tensor.device.type for tensor in tensors]
        shapes = [(tensor.shape, tensor.dtype) for tensor in tensors]
        metadata = _ObjectMetadata(shapes, devices[0], devices, token)
        self._objects[obj_id] = region, metadata
        return metadata

    def garbage_collect(
        self, obj_id: str, tensor_transport_meta: _ObjectMetadata, tensors: list[torch.Tensor]
    ) -> None:
        """Close an object's region. On return nobody reads its tensors."""
        if offered := self._objects.pop(obj_id, None):
            offered[0].close()

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _ObjectMetadata,
        communicator_metadata: _FetchMetadata,
        target_buffers: list[torch.Tensor] | None = None,
    ) -> FetchRequest:
        """Start one get for all of an object's tensors, into `target_buffers` or new ones."""
        source, fetch_id = tensor_transport_metadata, communicator_metadata.fetch_id
        if not source.token:
            return FetchRequest(obj_id, [])
        with _failing_as_ray_does(f"fetch object {obj_id}"):
            if fetch_id in self._aborted:
                raise gpuferry.Cancelled("Ray aborted the fetch before it began")
            tensors = target_buffers or [
                torch.empty(shape, dtype=dtype, device=device)
                for (shape, dtype), device in zip(source.tensor_meta, source.devices, strict=True)
            ]
            fetch = _Fetch(obj_id, tensors, source.token, *self._register(tensors))
        self._fetches[fetch_id] = fetch
        if fetch_id in self._aborted:  # The abort came just now, and did not find the fetch.
            fetch.transfer.cancel()
        return fetch

    def wait_fetch_complete(
        self, fetch_request: FetchRequest, timeout: float = -1
    ) -> list[torch.Tensor]:
        """Return the tensors, or raise. Either way nothing writes to them afterwards.

        That goes for `TimeoutError` too: Ray never waits a second time, and the caller may reuse
        its target buffers at once.
        """
        if isinstance(fetch_request, _Fetch):
            try:
                with _failing_as_ray_does(f"fetch object {fetch_request.obj_id}"):
                    fetch_request.transfer.wait(None if timeout < 0 else timeout)
            finally:
                fetch_request.close()
        return list(fetch_request.tensors)

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _ObjectMetadata,
        communicator_metadata: _FetchMetadata,
        target_buffers: list[torch.Tensor] | None = None,
    ) -> list[torch.Tensor]:
        fetch = self.fetch_multiple_tensors(
            obj_id, tensor_transport_metadata, communicator_metadata, target_buffers
        )
        return self.wait_fetch_complete(fetch)

    def send_multiple_tensors(self, *_: object) -> None:
        raise NotImplementedError("the transport is one-sided, so only the receiver acts")

    def abort_transport(self, obj_id: str, communicator_metadata: _FetchMetadata) -> None:
        """Fail one fetch, unless it has ended. On return it writes nothing more."""
        self._aborted.append(communicator_metadata.fetch_id)
        if fetch := self._fetches.get(communicator_metadata.fetch_id):
            fetch.transfer.cancel()
            with suppress(gpuferry.Error):  # Whoever waits for the fetch reports it.
                fetch.transfer.wait()

    def _register(self, tensors: list[torch.Tensor]) -> tuple[gpuferry.Client, gpuferry.Region]:
        client = self._connected(ended=None)
        try:
            return client, client.register(tensors)
        except gpuferry.Unavailable:
            # The daemon stayed away for too long. The objects of that time are lost, but an actor
            # should not have to be restarted before it can make new ones.
            client = self._connected(ended=client)
            return client, client.register(tensors)

    def _connected(self, ended: gpuferry.Client | None) -> gpuferry.Client:
        with self._connecting:
            if self._client is None or self._client is ended:
                name = f"ray (pid {os.getpid()})"
                self._client = gpuferry.connect(reconnect=_RECONNECT_SECONDS, name=name)
            return self._client


@contextmanager
def _failing_as_ray_does(action: str) -> Iterator[None]:
    """Raise gpuferry's errors as the class that Ray's own transports raise."""
    try:
        yield
    except gpuferry.Error as error:
        cause = f"{type(error).__name__}: {error}"
        raise RayDirectTransportError(f"gpuferry could not {action}: {cause}") from error
