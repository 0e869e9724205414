"""Start transfers whose other side is on another node."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from gpuferry._shared.array_spec import checked_spec
from gpuferry.errors import InvalidRequest, LimitExceeded, Unavailable
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1 import memory_pb2, peer_pb2
from gpuferryd.config.settings import Settings
from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.device import Host, Mapping
from gpuferryd.core.memory.regions import Part, RegionShape
from gpuferryd.core.memory.tokens import region_key
from gpuferryd.core.planning.half import TransferSide
from gpuferryd.core.planning.pairing import Selected
from gpuferryd.core.planning.planner import plan_offer
from gpuferryd.core.transfers.job import NO_OPTIONS, Job
from gpuferryd.core.transfers.runner import Gate, Runner
from gpuferryd.core.transfers.transport import Network

_KNOWN_REGIONS = 1024


class Outbound:
    def __init__(self, settings: Settings, runner: Runner, host: Host, network: Network) -> None:
        self._settings, self._runner, self.network = settings, runner, network
        self._numbers = itertools.count(1)
        # Far parts need a mapping to count as not empty. Nothing is ever moved through it.
        self._nowhere = Mapping(host, 0, 0)

    async def open(self, client: Client, address: str, token: str) -> pb.OpenResponse:
        return (await self._describe(client, address, token))[1]

    async def _describe(
        self, client: Client, address: str, token: str
    ) -> tuple[RegionShape, pb.OpenResponse]:
        answer = await self.network.describe(address, token)
        known, key, described = client.far_regions, region_key(token), answer.region.parts
        if key not in known:
            if not len(described) == len(answer.aliases) <= self._settings.max_parts:
                raise LimitExceeded("the region has more parts than this node's max_parts")
            # Aliases tell tied parts from others, so no two regions may share one.
            number, pairs = next(self._numbers), zip(described, answer.aliases, strict=True)
            parts = [
                self._part(at, it, number << 32 | alias) for at, (it, alias) in enumerate(pairs)
            ]
            known[key] = RegionShape(number, parts)
            room = self._settings.client_parts
            while len(known) > _KNOWN_REGIONS or (
                len(known) > 1 and sum(len(region.parts) for region in known.values()) > room
            ):
                del known[next(iter(known))]
        return known[key], answer.region

    def _part(self, position: int, described: memory_pb2.Part, alias: int) -> Part:
        try:
            spec = checked_spec(described.dtype, described.shape, described.strides)
        except InvalidRequest as error:
            raise Unavailable(f"the peer describes a part that we cannot read: {error}") from None
        return Part(position, described, spec, self._nowhere if spec.nbytes else None, 0, alias)

    def piece(
        self,
        job: Job,
        message: pb.Transfer,
        putting: bool,
        address: str,
        mapping: Mapping,
        at: int,
        far: tuple[str, int, int],
    ) -> None:
        envelope = peer_pb2.PeerMessage()
        offer, side = envelope.offer, TransferSide.of_piece(mapping, at, job.nbytes)
        offer.token, offer.part, offer.offset = far
        offer.put, offer.nbytes, offer.client = putting, job.nbytes, job.client.number
        if tenant := job.client.tenant.far_name:
            offer.tenant = tenant
        waits = message is not NO_OPTIONS and self._read_options(job, message, offer)
        if waits or not self.network.start(job, address, envelope, side, job.end):
            self._runner.run(job, message, partial(self._move, job, address, envelope, side))

    def lists(
        self,
        job: Job,
        message: pb.Transfer,
        putting: bool,
        address: str,
        ours: Sequence[Selected],
        far: Sequence[memory_pb2.Selection],
    ) -> None:
        envelope = peer_pb2.PeerMessage()
        offer, client, size = envelope.offer, job.client, message.ByteSize()
        offer.put, offer.client, offer.tenant = putting, client.number, client.tenant.far_name
        self._read_options(job, message, offer)

        async def work(gate: Gate, held: ExitStack) -> None:
            held.enter_context(client.budgets.queued_bytes.held(size))
            regions: dict[str, RegionShape] = {}
            for selection in far:
                if (key := region_key(selection.token)) in regions:
                    continue
                if key in client.far_regions:
                    regions[key] = client.far_regions[key]
                else:
                    asking = self._describe(client, address, selection.token)
                    regions[key], _ = await job.follow(self._runner.poller.spawn(asking))
            theirs = [(regions[region_key(selection.token)], selection) for selection in far]
            planning = partial(plan_offer, ours, theirs, offer, self._settings)
            side = await self._runner.check(job, planning, 0)
            job.nbytes = offer.nbytes = side.nbytes
            held.enter_context(client.budgets.queued_bytes.held(side.footprint))
            await self._move(job, address, envelope, side, gate, held)

        self._runner.run(job, message, work)

    def _read_options(self, job: Job, message: pb.Transfer, offer: peer_pb2.Offer) -> bool:
        waits = job.read_options(message, ("rdma", "tcp"))
        offer.priority, offer.direct, offer.transport = job.priority, job.direct, job.transport
        if message.HasField("notify"):
            if len(message.notify) > self._settings.max_notification_bytes:
                raise LimitExceeded("notify: it is longer than max_notification_bytes")
            offer.notify = message.notify
        return waits

    async def _move(
        self,
        job: Job,
        address: str,
        envelope: peer_pb2.PeerMessage,
        side: TransferSide,
        gate: Gate,
        _: ExitStack,
    ) -> None:
        await self.network.run(job, address, envelope, side, gate.wait if gate.shut else None)
