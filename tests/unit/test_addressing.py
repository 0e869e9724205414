"""What a queue pair asks of pyverbs on fabrics that Soft-RoCE cannot play."""

import asyncio
import os
from types import SimpleNamespace
from unittest import mock

import pytest

from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.device import DmaBuf, Mapping
from gpuferryd.transports.rdma import nic as nics
from gpuferryd.transports.rdma import verbs
from gpuferryd.transports.rdma.nic import Address
from gpuferryd.transports.rdma.queue_pair import QueuePair
from gpuferryd.transports.rdma.registration_methods import RegistrationMethods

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
    nic = mock.Mock(port=2, settings=Settings(rdma_service_level=5))
    nic.address.return_value = Address(3, GID, 7, 5, routed, traffic_class=106, pkey_index=4)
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
    assert (attributes.dest_qp_num, attributes.path_mtu, attributes.pkey_index) == (9, 3, 4)


@pytest.fixture
def open_port(monkeypatch, tmp_path):
    """Opens port 2 of a made-up device, with its sysfs in `tmp_path`."""

    def open_port(ethernet, partitions=(0xFFFF,), **settings):
        api = mock.MagicMock()
        api.pyverbs_error.PyverbsError = LookupError
        context = api.device.Context.return_value
        context.__enter__.return_value = context
        context.query_device.return_value = mock.Mock(
            max_qp_wr=99, max_cqe=99, max_mr_size=2**64 - 1, phys_port_cnt=2
        )
        state = {"state": verbs.PORT_ACTIVE, "flags": 0, "max_msg_sz": 1 << 30, "gid_tbl_len": 1}
        context.query_port.return_value = mock.Mock(link_layer=1 + ethernet, **state)
        entry = mock.Mock(port_num=2, gid_type=verbs.GID_ROCE_V2 * ethernet, gid_str=lambda: "::1")
        context.query_gid_table.return_value = [entry]
        table = {(2, key): index for index, key in enumerate(partitions)}
        domain = SimpleNamespace(pkey_index=lambda *key: table.get(key))
        monkeypatch.setattr(verbs, "load", lambda: api)
        monkeypatch.setattr(nics, "SYSFS", tmp_path)
        monkeypatch.setattr(nics, "Chain", mock.Mock())
        monkeypatch.setattr(nics, "Domain", lambda *_: domain)
        return nics.Nic("mlx5_0", 2, Settings(**settings))

    return open_port


def test_the_traffic_class_is_the_settings_or_the_ports_or_ucxs(open_port, tmp_path):
    assert open_port(True).address().traffic_class == 106
    (folder := tmp_path / "mlx5_0/tc/2").mkdir(parents=True)
    (folder / "traffic_class").write_text("")
    assert open_port(True).address().traffic_class == 106
    (folder / "traffic_class").write_text("Global tclass=160\nsrc_ip=1.1.1.1,tclass=8\n")
    assert open_port(True).address().traffic_class == 160
    assert open_port(True, rdma_traffic_class=0).address().traffic_class == 0
    assert open_port(False).address().traffic_class == 0


def test_the_partition_key_is_looked_up_with_full_membership_first(open_port):
    table = 0x7FFF, 0x0001, 0x8001, 0x0002
    for key, index in (None, 0), ("0x8001", 2), (1, 2), ("0x8002", 3), (32770.0, 3):
        assert open_port(False, table, rdma_partition_key=key).address().pkey_index == index
    assert open_port(True, rdma_partition_key=5).address().pkey_index == 0
    with pytest.raises(OSError, match="mlx5_0:2 is no member of rdma_partition_key 0x0005"):
        open_port(False, table, rdma_partition_key=5).address()
    for wrong in "0x8000", "ffff", "0x10000", 0:
        with pytest.raises(ValueError, match="no partition key"):
            Settings(rdma_partition_key=wrong)


def test_sixty_gibibytes_with_a_dma_buf_are_one_region(open_port):
    mapping = Mapping(SimpleNamespace(name="GPU-0"), 1 << 40, 60 << 30, [20 << 20] * 3072)
    mapping.dma_buf = DmaBuf(7, 0)
    dma_buf, peer_memory = RegistrationMethods(open_port(False)).in_order(mapping)
    assert dma_buf.spans == [(0, 60 << 30)]
    assert peer_memory.spans == [(at, 20 << 20) for at in range(0, 60 << 30, 20 << 20)]
