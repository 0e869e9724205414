"""What a queue pair asks of pyverbs on fabrics that Soft-RoCE cannot play."""

import asyncio
import os
from unittest import mock

import pytest

from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.config.settings import Settings
from gpuferryd.transports.rdma import verbs
from gpuferryd.transports.rdma.nic import Address
from gpuferryd.transports.rdma.queue_pair import QueuePair

GID = b"\xfe\x80" + bytes(14)


@pytest.mark.parametrize(
    ("routed", "peer_gid", "is_global"),
    [(False, GID, 0), (False, b"\xfe\xc0" + bytes(14), 1), (True, GID, 1)],
    ids=["one InfiniBand subnet", "two", "RoCE"],
)
def test_the_lid_service_level_and_traffic_class_reach_the_address(
    routed, peer_gid, is_global, monkeypatch
):
    api, descriptor = mock.MagicMock(), os.eventfd(0)
    monkeypatch.setattr(verbs, "load", lambda: api)
    nic = mock.Mock(port=2, settings=Settings(rdma_traffic_class=106, rdma_service_level=5))
    nic.address.return_value = Address(gid_index=3, gid=GID, lid=7, mtu=5, routed=routed)
    nic.new_channel.return_value = mock.Mock(), descriptor, 0

    async def connect():
        QueuePair(nic, True, print).connect(pb.Pairing(number=9, gid=peer_gid, lid=41, mtu=3))

    asyncio.run(connect())
    os.close(descriptor)
    route = api.addr.GlobalRoute
    assert (route.call_args.kwargs["traffic_class"], route.call_args.kwargs["sgid_index"]) == (
        106,
        3,
    )
    api.addr.AHAttr.assert_called_once_with(
        dlid=41, sl=5, is_global=is_global, port_num=2, gr=route.return_value
    )
    (attributes,) = api.qp.QP.return_value.to_rts.call_args.args
    assert (attributes.dest_qp_num, attributes.path_mtu) == (9, 3)
