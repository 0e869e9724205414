"""A null NIC is reset under every kind of transfer."""

import time
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import gpuferry
from gpuferry import embedding
from tests.conftest import checked_daemon
from tests.rdma.null_nodes import null_nic_only, null_nodes
from tests.rdma.test_windows import windows
from tests.support.hardware import noise
from tests.support.processes import eventually, metric

pytestmark = null_nic_only
MIB, DEVICE_FATAL = 1 << 20, 8
LONG = 8 * MIB


@contextmanager
def eventful_nodes(**settings):
    def eventful_daemon(**settings):
        embedding.COMMAND[-1] = "tests.rdma.eventful_daemon"
        return checked_daemon(**settings)

    with (
        mock.patch("tests.rdma.null_nodes.checked_daemon", eventful_daemon),
        null_nodes(rdma_retry_seconds=0.1, rdma_window_bytes=LONG, **settings) as made,
    ):
        yield made


@pytest.fixture(scope="module")
def pair():
    with eventful_nodes() as made:
        yield made


@contextmanager
def removed(pair, daemon):
    """The daemon's first NIC. It is open again when the block has ended."""
    events, seen = pair.folder / f"{daemon.pid}-null0.events", len(daemon.log())
    (gone := events.with_suffix(".gone")).touch()
    try:
        events.write_bytes(bytes([DEVICE_FATAL, 0]))
        yield
    finally:
        gone.unlink()
    eventually(lambda: "null0:1 is open again" in daemon.log()[seen:])


def await_deregistration(daemon):
    eventually(lambda: not metric(daemon, "gpuferry_rdma_registered_bytes", nic="null0:1"))


@pytest.mark.parametrize("end", ["here", "there"])
def test_no_transfer_uses_a_key_from_before_a_reset(pair, ends, end):
    lanes, width, daemon = 6, 2 * MIB, getattr(pair, end)
    world = ends(lanes * width, ("cuda:0", "cpu"), shape=(lanes, width))
    ferry, mine, theirs = world.ferry, world.mine, world.theirs
    sizes = 4096, 4096, MIB // 2, MIB // 2, width, width
    sides = [(mine[lane, :size], theirs[lane, :size]) for lane, size in enumerate(sizes)]
    prepared = [ferry.prepare_put(*it) for it in sides[::2]]

    @contextmanager
    def moving(seed):
        world.source.write(sent := noise(lanes * width, seed))
        running = [it.start() for it in prepared] + [ferry.put(*it) for it in sides[1::2]]
        yield
        for transfer in running:
            transfer.wait(30)
        wrong = (world.destination.read() != sent).reshape(lanes, width)
        assert not any(np.any(wrong[lane, :size]) for lane, size in enumerate(sizes))

    for seed in range(12):
        with moving(seed):
            if seed % 6 == 5:  # There are standing grants by now.
                with removed(pair, daemon):
                    await_deregistration(daemon)
    pair.posted()
    eventually(lambda: world.put() and "null0" in {it.nic for it in pair.posted() if it.size})


def test_a_nic_that_stays_away_does_not_shorten_the_windows_of_the_others(pair, ends):
    ends(LONG).put()
    with removed(pair, pair.here):
        await_deregistration(pair.here)
        world = ends(2 * LONG)
        world.put()
        pair.posted()
        world.put()
        assert windows(pair.posted()) == [LONG] * 2
    eventually(lambda: world.put() and "null0" in {it.nic for it in pair.posted() if it.size})


def test_a_prepared_get_works_again_once_its_sources_only_nic_is_back():
    with (
        eventful_nodes(nics=1) as pair,
        pair.here.connect() as ferry,
        pair.there.connect() as owner,
    ):
        source, destination = owner.allocate(LONG), ferry.allocate(LONG)
        source.arrays()[0][:] = sent = noise(LONG, 1)
        prepared = ferry.prepare_get(ferry.open(source.share()), destination, transport="rdma")

        def succeeds():
            try:
                return prepared.start().wait(30)
            except gpuferry.Unavailable:
                return None

        assert succeeds()
        with removed(pair, pair.there):
            await_deregistration(pair.there)
            time.sleep(0.3)  # A get then waits for a test of its rail, and hears its acceptance.
            assert not any(succeeds() for _ in range(3))
        destination.arrays()[0][:] = 0
        eventually(succeeds)
        assert np.array_equal(destination.arrays()[0], sent)
