"""Many clients, and many daemons."""

from contextlib import ExitStack

import numpy as np
import pytest

from tests.conftest import checked_daemon
from tests.support.hardware import noise


def test_256_clients_at_once(daemon):
    with ExitStack() as stack:
        clients = [stack.enter_context(daemon.connect()) for _ in range(256)]
        regions = [client.allocate((2, 8, 1000)) for client in clients]
        for seed, region in enumerate(regions):
            np.asarray(region)[0] = noise((8, 1000), seed)
        order, transfers = [3, 1, 7, 0, 2, 6, 5, 4], []
        for number, client in enumerate(clients):
            theirs = client.open(regions[number - 1].share(write=True))
            transfers.append(
                client.put(regions[number][0], theirs[1, order], notify=b"%d" % number)
            )
        for number, transfer in enumerate(transfers):
            transfer.wait(60)
            assert regions[number - 1].receive(60) == b"%d" % number
            assert np.array_equal(
                np.asarray(regions[number - 1])[1, order], noise((8, 1000), number)
            )


@pytest.mark.slow
def test_16_daemons_all_to_all():
    count, size = 16, 100_000
    with ExitStack() as stack:
        settings = {"tcp_sockets": 1, "peer_timeout": 60, "spin_seconds": 0}
        daemons = [stack.enter_context(checked_daemon(**settings)) for _ in range(count)]
        clients = [stack.enter_context(daemon.connect(timeout=60)) for daemon in daemons]
        data = noise((count, count, size), 1)
        outboxes, inboxes = ([client.allocate((count, size)) for client in clients] for _ in "oi")
        for outbox, rows in zip(outboxes, data, strict=True):
            np.asarray(outbox)[:] = rows
        tokens = [inbox.share(write=True) for inbox in inboxes]
        opened = [[client.open(token) for token in tokens] for client in clients]
        transfers = [
            clients[sender].put(outboxes[sender][receiver], opened[sender][receiver][sender])
            for sender, receiver in np.ndindex(count, count)
        ]
        for transfer in transfers:
            transfer.wait(120)
        assert np.array_equal([np.asarray(inbox) for inbox in inboxes], data.swapaxes(0, 1))
