"""A framework is in `sys.modules` from the moment that any thread begins to import it."""

import asyncio
import sys
from types import ModuleType

import numpy as np
import pytest

from gpuferry.weights import aio
from tests.support.hardware import Memory


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_calls_work_while_another_thread_is_importing(ferry, monkeypatch, framework):
    monkeypatch.setitem(sys.modules, framework, ModuleType(framework))
    source, destination = Memory(8, "cuda:0", seed=1), Memory(8, "cuda:0")
    mine, theirs = (ferry.register(it.view()) for it in (source, destination))
    for at in range(8):  # The later ones take the shortcuts.
        ferry.put(mine[at], theirs[at]).wait()
    assert np.array_equal(destination.read(), source.read())
    assert ferry.allocate_like(np.zeros(3)).read() == bytes(24)

    async def publish():
        async with aio.Publisher(ferry, {"w": np.zeros(3)}) as publisher:
            await publisher.publish(1)

    asyncio.run(publish())
