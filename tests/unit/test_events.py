"""What each of a NIC's asynchronous events leads to."""

import asyncio
import errno
import os
from unittest import mock

import pytest

from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.config.settings import Settings
from gpuferryd.transports.rdma.events import Events
from gpuferryd.transports.rdma.rails import Rails


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        ((8, 0), mock.call.reset()),
        (OSError(errno.EIO, "disassociated"), mock.call.reset()),
        ((0, 77), mock.call.fail("a completion queue of mlx5_0:2 has failed")),
        ((10, 2), mock.call.fail("mlx5_0:2 has gone down")),
        *(((kind, 2), mock.call.change()) for kind in (9, 11, 12, 18)),
        ((10, 1), None),  # Another port's.
        ((17, 2), None),
        (BlockingIOError(), None),
    ],
)
def test_an_event_is_read_and_passed_on(event, expected):
    descriptor, heard = os.eventfd(1), mock.Mock()
    nic = mock.Mock(port=2, **{"c_domain.events": descriptor, "context.cmd_fd": descriptor})
    nic.name = "mlx5_0:2"

    async def main():
        read = asyncio.Event()

        def next_event():
            os.eventfd_read(descriptor)
            read.set()
            if isinstance(event, OSError):
                raise event
            return event

        nic.c_domain.next_event = next_event
        Events(nic, heard.change, heard.fail, heard.reset)
        await asyncio.wait_for(read.wait(), 5)
        return asyncio.get_running_loop().remove_reader(descriptor)

    still_reading = asyncio.run(main())
    os.close(descriptor)
    assert heard.mock_calls == ([expected] if expected else [])
    assert still_reading == (expected != mock.call.reset())


def test_a_link_that_never_had_the_nic_still_names_its_loss():
    memory = mock.Mock(**{"nic.lost": "mlx5_0:1 has been reset or removed"})
    ports = [pb.Port(gid=bytes(15) + b"\1")]
    rails = Rails("peer", [memory], (ports, ports), True, Settings(), mock.Mock(), print)
    assert rails.why_none(()) == "no RDMA rail works (mlx5_0:1 has been reset or removed)"
