"""A socket reads a link's send buffer after `sendfile` has returned, and that must do no harm."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from tests.conftest import checked_daemon
from tests.isolation.test_stalls import frozen
from tests.support.hardware import Memory, quick_gpu
from tests.support.nodes import nodes
from tests.support.processes import eventually


def send_buffers(daemon):
    links = []
    for descriptor in Path(f"/proc/{daemon.pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # It has just been closed.
            links.append(os.readlink(descriptor))
    return sum("gpuferry-send" in link for link in links)


def test_a_payload_that_the_peer_has_yet_to_read_is_not_overwritten_by_the_next():
    shape = 30, 2, 20_000
    source, destination = Memory(1_200_000, "cuda:0", seed=1), Memory(1_200_000, "cuda:0")
    # With no proxy, the unread bytes in the far daemon's socket are the buffer's own pages.
    with (
        checked_daemon(transports="local,tcp") as here,
        checked_daemon(transports="local,tcp") as there,
        here.connect() as ferry,
        there.connect() as owner,
    ):
        mine = ferry.register(source.view(shape))
        theirs = ferry.open(owner.register(destination.view(shape)).share(write=True))
        eventually(lambda: ferry.put(mine[0, 0], theirs[0, 0]).wait(10) and send_buffers(here))
        with quick_gpu(here):
            for row in range(shape[0]):
                with frozen(there.pid):
                    transfers = [ferry.put(mine[row, at], theirs[row, at]) for at in range(2)]
                    mine.read(length=1)  # This copy follows those two.
                for transfer in transfers:
                    transfer.wait(10)
    assert np.array_equal(destination.read(), source.read())


def test_it_goes_with_its_link_and_the_next_link_has_another():
    with nodes("cuda:0", 20_000) as world:

        def put():
            return world.ferry.put(world.mine, world.theirs).wait(10)

        for _ in range(2):
            eventually(lambda: put() and send_buffers(world.here) == 1)
            world.destination.write(np.zeros(20_000, np.uint8))
            put()
            assert np.array_equal(world.destination.read(), world.source.read())
            world.proxy.cut("messages")
            eventually(lambda: not send_buffers(world.here))
