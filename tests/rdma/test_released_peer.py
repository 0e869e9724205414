"""Conformance and fault tests again, with the last release's daemon at one end of the rails."""

import os
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from tests.conftest import checked_daemon
from tests.rdma import test_rails
from tests.rdma.conftest import FAR, NEAR, SETTINGS, guest_only
from tests.support.nodes import free_address
from tests.support.proxy import Proxy
from tests.transfers import test_conformance

pytestmark = [
    guest_only,
    pytest.mark.skipif("RELEASE_PATH" not in os.environ, reason="run `make test-rdma`"),
]


@pytest.fixture(scope="module", params=["released initiator", "released target"])
def pair(request):
    with ExitStack() as stack:
        proxy, daemons = stack.enter_context(Proxy()), []
        proxy.upstream = free_address()
        far = {"rdma_devices": FAR, "listen": proxy.upstream, "advertise": proxy.address}
        for role, own in ("initiator", {"rdma_devices": NEAR}), ("target", far):
            first = [os.environ["RELEASE_PATH"]] * request.param.endswith(role)
            with mock.patch.dict(
                os.environ, PYTHONPATH=os.pathsep.join([*first, os.environ["PYTHONPATH"]])
            ):
                settings = {**SETTINGS, "transports": "local,rdma", **own}
                daemons.append(stack.enter_context(checked_daemon(**settings)))
        yield SimpleNamespace(here=daemons[0], there=daemons[1], proxy=proxy)


class TestConformance:
    @pytest.fixture
    def world(self, pair, devices):
        yield from test_conformance.world.__wrapped__(
            pair.here, pair.there, "local", devices, "rdma"
        )

    @pytest.fixture
    def daemon(self, pair):
        return pair.here

    @pytest.fixture
    def far_daemon(self, pair):
        return pair.there

    @pytest.fixture
    def devices(self):
        return "cuda:0", "cpu"


for name, function in vars(test_conformance).items():
    if name.startswith("test_"):
        setattr(TestConformance, name, staticmethod(function))


class TestFaults:
    @pytest.fixture
    def world(self, pair, ends):
        return test_rails.world.__wrapped__(pair, ends)

    test_loss = staticmethod(test_rails.test_packet_loss_costs_no_byte)
    test_stopping = staticmethod(test_rails.test_stopping_during_a_partition_lets_no_byte_land_late)

    def test_windows_leave_a_dead_rail(self, pair, world):
        with test_rails.down("net3"):
            assert world.put().transport == "rdma"


def test_transfers_that_are_repeated_or_gathered(ends):
    """Today's end asks for standing grants or takes a fast path, and the other knows neither."""
    shape, order = (400, 1000), np.random.default_rng(1).permutation(400)
    world = ends(400_000, ("cuda:0", "cuda:0"), shape=shape)
    ferry, mine, theirs = world.ferry, world.mine, world.theirs
    sent = world.source.read().reshape(shape).copy()
    for first in range(0, 200, 50):
        ferry.put(mine[first : first + 50], theirs[first : first + 50]).wait(60)
        ferry.get(theirs[first : first + 50], mine[200 + first : 250 + first]).wait(60)
    assert np.array_equal(world.source.read().reshape(shape), sent[np.arange(400) % 200])
    ferry.put(mine[order], theirs[order]).wait(60)
    assert np.array_equal(world.destination.read(), world.source.read())
