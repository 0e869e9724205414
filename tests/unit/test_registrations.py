"""Registrations that are still on a thread when their memory is unmapped or their NIC is lost."""

import asyncio
import errno
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from gpuferry.v1.ferry_pb2 import NicStatus
from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.device import Mapping
from gpuferryd.runtime.workers import Workers
from gpuferryd.transports.rdma import registrations
from gpuferryd.transports.rdma.nic import Nic
from gpuferryd.transports.rdma.registration_methods import RegistrationMethods

HOST, CHUNK = SimpleNamespace(name="cpu"), 1 << 16


class SlowNic(Nic):
    """It has room for four regions, and registers only while `may_go` is set."""

    def __init__(self):
        self.name, self.lost, self.settings, self.status = "slow:1", "", Settings(), NicStatus()
        self.chunk = self.largest_message = CHUNK
        self.c_domain, self._on_threads, self.open = self, set(), set()
        self.entered, self.may_go = threading.Event(), threading.Event()
        self.may_go.set()

    def register(self, address, size, locks_memory):
        self.entered.set()
        assert self.may_go.wait(5), "the loop has waited for it"
        if len(self.open) == 4:
            raise OSError(errno.ENOMEM, "full")
        self.open.add(address)
        return SimpleNamespace(
            iova=address, size=size, keys=(1, 1), close=lambda: self.open.remove(address)
        )


@pytest.fixture
def run(monkeypatch):
    """Runs a scenario, which is given a NIC, the registrations, and a way to add one."""

    async def main(scenario):
        workers, nic, cache = Workers("test", 2), SlowNic(), registrations.Registrations()
        monkeypatch.setattr(registrations, "_workers", lambda: workers)

        def acquire(number, held):
            mapping = Mapping(HOST, number << 30, 2 * CHUNK)
            return cache.acquire(nic, RegistrationMethods(nic), mapping, held)

        try:
            await asyncio.wait_for(scenario(nic, cache, acquire), 10)
        finally:
            workers.stop()

    return lambda scenario: asyncio.run(main(scenario))


async def release(mapping):
    while mapping.releases:
        await mapping.releases.popitem()[1]()


@pytest.mark.parametrize("endings", ["unmap", "reset", "unmap reset", "reset unmap"])
def test_an_ending_waits_for_the_thread_and_leaves_nothing_registered(run, endings):
    async def scenario(nic, cache, acquire):
        nic.may_go.clear()
        registration, waits = acquire(1, ExitStack()), []
        await asyncio.to_thread(nic.entered.wait, 5)
        for ending in endings.split():
            work = release(registration.mapping) if ending == "unmap" else cache.drop_all_of(nic)
            waits.append(asyncio.create_task(work))
            assert not (await asyncio.wait(waits, timeout=0.02))[0]
        nic.may_go.set()
        await asyncio.gather(*waits)
        assert registration.making.result().route.staged
        assert (nic.open, nic.status.registered_bytes) == (set(), 0)
        assert not registration.mapping.releases

    run(scenario)


def test_only_an_idle_registration_is_evicted(run):
    async def scenario(nic, cache, acquire):
        held = ExitStack()
        await acquire(1, held).making
        with ExitStack() as briefly:
            await acquire(2, briefly).making
        assert not (await acquire(3, held).making).route.staged
        assert (await acquire(4, held).making).route.staged
        assert {address >> 30 for address in nic.open} == {1, 3}

    run(scenario)
