"""The trainer's side of the weight-transfer back end `gpuferry`. Importing this registers it."""

from gpuferry.integrations.vllm import _registration  # noqa: F401

# isort: split
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from vllm.distributed.weight_transfer import base

import gpuferry
from gpuferry import InvalidRequest, Unavailable
from gpuferry.weights import Publisher, Shard


@dataclass
class TrainerInitInfo(base.TrainerInitInfo):
    """`dtype` and `device` are the `Publisher`'s. `timeout` bounds a worker's fetch."""

    backend: ClassVar[str] = "gpuferry"
    dtype: Any = None
    device: Any = "cpu"
    timeout: float = 240


class Trainer(base.TrainerWeightTransferEngine):
    """One rank of a trainer. It owns a publisher, until `shutdown`.

    Every rank makes every call, and all of them raise if one fails.
    """

    init_info_cls = TrainerInitInfo

    def __init__(
        self, info: TrainerInitInfo, client: base.VLLMWeightSyncClient, source: base.WeightSource
    ) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        self._info = info
        self._publisher: Publisher | None = None
        self._arrays: dict[str, torch.Tensor] = {}
        # A publisher's arrays must stay where they are. A module's parameters usually do, but
        # another source may make each tensor on the way, or put all of them in one buffer.
        self._uses_copies = type(source) is not base.ModuleSource
        self._is_connected = False
        #: How many versions have been published.
        self.version = 0

    @classmethod
    def trainer_init(
        cls,
        init_info: TrainerInitInfo,
        *,
        client: base.VLLMWeightSyncClient,
        source: base.WeightSource | None = None,
    ) -> Self:
        if source is None:
            raise InvalidRequest("source: gpuferry needs a WeightSource, such as ModuleSource")
        self = cls(init_info, client, source)
        try:
            self._connect()
        except BaseException:
            self.shutdown()
            raise
        return self

    def _connect(self) -> None:
        tokens = [token for token in _on_all_ranks(self._open) if token]
        _on_all_ranks(partial(self._introduce, tokens))
        self._is_connected = True

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        source = self.source
        pairs = source.iter_local() if source.implements_iter_local() else source.iter_full()
        return ((name, tensor.detach()) for name, tensor in pairs)

    def _open(self) -> str | None:
        self.shutdown()
        metadata, shards = {it.name: it for it in self.source.metadata}, {}
        for name, tensor in self._tensors():
            offset = _offset(metadata[name], self.rank, self.source.implements_iter_local())
            if offset is not None and tensor.numel():
                self._arrays[name] = tensor.to("cpu", copy=True) if self._uses_copies else tensor
                shards[name] = Shard(self._arrays[name], offset, metadata[name].shape)
        if not shards:
            return None
        with gpuferry.connect() as ferry:
            self._publisher = Publisher(ferry, shards, self._info.dtype, self._info.device)
        return self._publisher.token

    def _introduce(self, tokens: list[str]) -> None:
        if self.is_sender:
            self.client.init_weight_transfer_engine({"tokens": tokens})

    def send_weights(self) -> None:
        """Publish the weights as they are now, and return once the servers have loaded them."""
        if not all(_on_all_ranks(self._refresh)):
            # The old memory is the trainer's to reuse or free, so we may neither fill nor hold it.
            self._uses_copies, self._is_connected = True, False
        if not self._is_connected:
            self._connect()
        self.version += 1
        _on_all_ranks(self._publish)
        _on_all_ranks(self._update_servers)

    def _refresh(self) -> bool:
        """Bring the arrays up to date. Returns False if they are parameters, and one has moved."""
        is_in_place = True
        for name, tensor in self._tensors():
            if (array := self._arrays.get(name)) is None:
                continue
            if array.shape != tensor.shape:
                raise InvalidRequest(
                    f"{name}: its shape was {list(array.shape)} and is {list(tensor.shape)}; "
                    "if FSDP has gathered it for a forward pass, call reshard() first"
                )
            if self._uses_copies:
                array.copy_(tensor)
            elif array.data_ptr() != tensor.data_ptr():
                is_in_place = False
        return is_in_place

    def _publish(self) -> None:
        if self._publisher:
            self._publisher.publish(self.version)

    def _update_servers(self) -> None:
        if self.is_sender:
            self.client.start_weight_update()
            self.client.update_weights({"version": self.version, "timeout": self._info.timeout})
            self.client.finish_weight_update()

    def shutdown(self) -> None:
        if self._publisher:
            self._publisher.close()
        self._arrays.clear()


def _offset(meta: base.ParamMeta, rank: int, is_local: bool) -> list[int] | None:
    """Where a rank's piece lies in its tensor, or None if another rank publishes the same."""
    offset, shape, owners = [0] * len(meta.shape), list(meta.shape), meta.owners or (0,)
    if not (is_local and meta.placements):
        return offset if rank == owners[0] else None
    coordinate = np.unravel_index(owners.index(rank), meta.mesh_shape)
    for placement, at, ranks in zip(meta.placements, coordinate, meta.mesh_shape, strict=True):
        if isinstance(placement, base.Shard):  # It splits as `torch.chunk` does.
            step = math.ceil(shape[placement.dim] / ranks)
            offset[placement.dim] += int(at) * step
            shape[placement.dim] = max(0, min(step, shape[placement.dim] - int(at) * step))
        elif at:
            return None
    return offset


def _on_all_ranks(action: Callable[[], Any]) -> list[Any]:
    """Gather its results. A rank that failed alone would leave the others waiting for it."""
    if not torch.distributed.is_initialized():
        return [action()]
    outcomes: list[Any] = [None] * torch.distributed.get_world_size()
    try:
        result = action()
    except Exception as error:
        torch.distributed.all_gather_object(outcomes, (None, repr(error)))
        raise
    torch.distributed.all_gather_object(outcomes, (result, None))
    for rank, (_, failure) in enumerate(outcomes):
        if failure:
            raise Unavailable(f"rank {rank} of the trainer failed: {failure}")
    return [result for result, _ in outcomes]
