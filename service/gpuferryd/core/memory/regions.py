"""Regions, their parts, and the ways of reaching them."""

import asyncio
from contextlib import ExitStack
from functools import cached_property

from gpuferry._shared.array_spec import ArraySpec
from gpuferry.errors import Error
from gpuferry.v1 import ferry_pb2
from gpuferry.v1 import memory_pb2 as pb
from gpuferryd.core.memory.device import Mapping
from gpuferryd.core.memory.notifications import Mailbox, Sender
from gpuferryd.core.transfers.transfer import Transfer, ended


class Part:
    """An array whose every byte is known to lie inside its mapping. An empty one has none."""

    __slots__ = ("address", "alias", "label", "mapping", "name", "position", "span", "spec")

    def __init__(
        self,
        position: int,
        described: pb.Part,
        spec: ArraySpec,
        mapping: Mapping | None = None,
        offset: int = 0,
        base: int = 0,
    ) -> None:
        self.position, self.spec, self.mapping = position, spec, mapping
        #: How far a span may reach: nowhere unless the part is contiguous.
        self.span = spec.nbytes if spec.contiguous else -1
        self.name, self.label = described.name, described.device
        self.address = mapping.address + offset if mapping else 0
        #: Like the address, but equal for the same byte even if it is mapped twice.
        self.alias = base + offset

    def __str__(self) -> str:
        return f"part {self.name!r}" if self.name else f"part {self.position}"

    def describe(self) -> pb.Part:
        spec, mapping = self.spec, self.mapping
        device = mapping.device.name if mapping and not mapping.served else "cpu"
        return pb.Part(
            name=self.name,
            dtype=spec.dtype,
            shape=spec.shape,
            strides=spec.strides,
            device=self.label or ("cpu" if device == "cpu" else "cuda"),
            gpu="" if device == "cpu" else device,
        )


class Access(Sender):
    """One way into a region: its owner's, or a token's. Ending it ends its transfers."""

    def __init__(self, region: "Region", read: bool, write: bool) -> None:
        self.region, self.read, self.write = region, read, write
        self.transfers: set[Transfer] = set()
        #: The loop's time at which a token expires; 0 for never.
        self.expires = 0.0
        self.expiry: asyncio.TimerHandle | None = None

    def describe(self) -> ferry_pb2.OpenResponse:
        answer = ferry_pb2.OpenResponse(read=self.read, write=self.write)
        answer.MergeFromString(self.region.description)
        return answer

    def notify(self, payload: bytes) -> None:
        self.region.mailbox.reserve(self, payload)
        self.region.mailbox.deliver(self, payload)

    def stop(self, error: Error) -> None:
        for transfer in self.transfers:
            transfer.stop(error)


class RegionShape:
    """What planning needs of a region, on this node or another."""

    def __init__(self, number: int, parts: list[Part]) -> None:
        self.number, self.parts = number, parts
        self.by_name = {part.name: part for part in parts if part.name}


class Region(RegionShape):
    def __init__(self, number: int, parts: list[Part], mailbox: Mailbox, held: ExitStack) -> None:
        super().__init__(number, parts)
        self.mailbox = mailbox
        #: Gives back the budgets and the mappings.
        self.held = held
        self.own = Access(self, read=True, write=True)
        self.tokens: dict[str, Access] = {}
        #: Tokens that have ended while transfers through them had not.
        self.draining: dict[str, Access] = {}

    @cached_property
    def description(self) -> bytes:
        parts = [part.describe() for part in self.parts]
        return ferry_pb2.OpenResponse(parts=parts).SerializeToString()


async def quiet(accesses: list[Access]) -> None:
    """Wait until no transfer uses these, which must admit no new ones."""
    for access in accesses:
        await ended(access.transfers)
