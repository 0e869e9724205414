"""What a target does with an offer or grants that a peer has sent ahead of their checks."""

from unittest import mock

import pytest

from gpuferry.errors import AccessDenied, LimitExceeded
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.memory.device import Gpu, Host, Mapping
from gpuferryd.core.memory.regions import Access
from gpuferryd.core.planning.plan import Piece
from gpuferryd.core.transfers.request import NORMAL
from gpuferryd.core.transfers.transfer import UNREPORTED, Transfer
from gpuferryd.runtime.budgets import WAIT_BYTES, Budget
from gpuferryd.transports.link.held_grants import shortened
from gpuferryd.transports.link.one_window import OneWindowTarget
from gpuferryd.transports.link.standing_grant import StandingGrant
from gpuferryd.transports.link.target import WindowedTarget
from gpuferryd.transports.rdma.work import read_grant
from gpuferryd.transports.staging.eager import NO_PAYLOAD


def piece(device, size):
    return Piece(Mapping(device, 4096, size), 4096, size)


def test_a_buffer_on_a_gpu_suits_only_a_put_of_its_own_size_to_that_gpu():
    gpu, other, host = (mock.Mock(spec=kind) for kind in (Gpu, Gpu, Host))
    grant = StandingGrant(mock.Mock(), mock.Mock(), mock.MagicMock(), piece(gpu, 100), print)
    grant.buffer, grant.end = Mapping(gpu, 0, 50), 50
    sides = piece(gpu, 100), piece(gpu, 40), piece(other, 100), piece(host, 100)
    assert [grant.suits(grant.holder, side) for side in sides] == [True, False, False, False]


def test_an_offer_for_another_token_cannot_hold_up_the_revoking_of_a_grants():
    side, link = piece(mock.Mock(spec=Host), 100), mock.MagicMock()
    link.poller.defer, link.poller.spawn = (lambda call: call()), (lambda work: work.close())
    granted, other = (Transfer({NORMAL: None}, nbytes=100) for _ in range(2))
    for transfer in granted, other:
        transfer.use([Access(1, None, None, read=True, write=True)])
    grant = StandingGrant(link.poller, mock.Mock(), granted, side, lambda _: None)
    grant.end = 100
    granted.release(UNREPORTED)
    offer = pb.PeerMessage(offer=pb.Offer(put=True, held=True, standing=1))
    OneWindowTarget(link, mock.Mock(), mock.Mock(claim=lambda _: grant), other, offer).start(
        other, side
    )
    (revoked,) = granted.accesses
    revoked.stop(AccessDenied("revoked"))
    assert not revoked.transfers


def test_early_grants_count_against_the_budget_of_their_client():
    client = mock.MagicMock()
    client.budgets.queued_bytes = Budget("client_queued_bytes", 3 * WAIT_BYTES)
    transfer, offer = Transfer({}, client, 1), pb.PeerMessage(offer=pb.Offer(early_grants=True))
    target = WindowedTarget(mock.MagicMock(), mock.Mock(), transfer, offer)
    for _ in range(3):
        assert not transfer.failure
        target.hear("grant", pb.PeerMessage(grant=pb.Grant(end=1)), NO_PAYLOAD)
    assert isinstance(transfer.failure, LimitExceeded)


@pytest.mark.parametrize(
    ("end", "edges"), [(3, [0, 3]), (4, [0, 4]), (5, [0, 4, 5]), (99, [0, 4, 10])]
)
def test_a_shortened_grant_keeps_the_start_of_its_pieces(end, edges):
    grant = pb.Grant(end=10, addresses=bytes(16), sizes=b"\4\0\0\0\6\0\0\0", keys=bytes(8))
    assert read_grant(shortened(grant, end)).edges.tolist() == edges
    assert grant.end == 10
