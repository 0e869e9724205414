"""Two daemons with a proxy between them, and a daemon that restarts."""

import os
import signal
import socket
import tempfile
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import gpuferry
from tests.conftest import checked_daemon, target
from tests.support.hardware import Memory
from tests.support.processes import eventually
from tests.support.proxy import Proxy

SIZE = 48 << 20
EVERYTHING = {"grpc", "messages", "payload"}


def free_address():
    """Its port is left in TIME_WAIT, so the kernel gives it to no other test meanwhile."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        with socket.create_connection(probe.getsockname()):
            probe.accept()[0].close()
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def nodes(device="cpu", size=SIZE, **settings):
    """Two daemons with a proxy between them, a full region here and an empty one there."""
    with ExitStack() as stack:
        proxy = stack.enter_context(Proxy())
        proxy.upstream, settings = free_address(), {"transports": "local,tcp", **settings}
        settings.setdefault("eager_bytes", 32 << 10)  # So that windows need no large transfers.
        far_settings = {"listen": proxy.upstream, "advertise": proxy.address, **settings}
        here = stack.enter_context(checked_daemon(**settings))
        there = stack.enter_context(checked_daemon(**far_settings))
        ferry, owner = (stack.enter_context(daemon.connect()) for daemon in (here, there))
        source, destination = Memory(size, device, seed=1), Memory(size, device)
        mine, owned = ferry.register(source.view()), owner.register(destination.view())
        token = owned.share(write=True)
        theirs = ferry.open(token)
        yield SimpleNamespace(**locals())


def under_way(world, start):
    """Start a transfer over a slow network, and return once bytes are flowing.

    It gets no further than half way until `proxy.pause` is cleared, however slow the test is.
    """
    proxy = world.proxy
    proxy.pause, before = 0.05, proxy.payload_bytes
    proxy.gates["payload"] = lambda: proxy.pause and proxy.payload_bytes > before + world.size // 2
    transfer = start()
    eventually(lambda: proxy.payload_bytes > before + (1 << 19))
    return transfer


class Restartable:
    """A daemon that is stopped and started again with the same directory and the same port."""

    def __init__(self, **settings):
        self._folder = tempfile.TemporaryDirectory(prefix="gpuferry-")
        self.run_dir, self._stack = self._folder.name, ExitStack()
        self._settings = {"listen": free_address(), "drain_timeout": 10, **settings}
        self.start()

    def start(self, **changed):
        self._settings |= changed
        self._running = self._stack.enter_context(
            checked_daemon(run_dir=self.run_dir, **self._settings)
        )

    def stop(self, how=signal.SIGTERM):
        os.kill(self.pid, how)
        self._running._process.wait(30)
        self._stack.close()

    def restart(self, how=signal.SIGTERM, **changed):
        self.stop(how)
        self.start(**changed)

    def connect(self, timeout=10, reconnect=60, carrier="local"):
        return gpuferry.connect(target(self, carrier), timeout, reconnect=reconnect)

    def __getattr__(self, name):
        return getattr(self._running, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._folder:
            self._stack.close()
