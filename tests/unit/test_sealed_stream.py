"""A window as sealed records, between two threads."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from gpuferryd.core.planning.plan import ScatterList
from gpuferryd.transports.records import Ciphers
from gpuferryd.transports.tcp.sealed import SealedStream
from tests.support.hardware import noise
from tests.support.processes import eventually


@contextmanager
def receiving(destination):
    """A stream to send on, its cipher, and a thread that receives one window from it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sockets = socket.create_connection(listener.getsockname()), listener.accept()[0]
    ours, theirs = (Ciphers.derive(b"secret", b"", dialled) for dialled in (True, False))
    sender, receiver = SealedStream(sockets[0], 10, ours), SealedStream(sockets[1], 10, theirs)
    with ThreadPoolExecutor(1) as thread, sockets[1], sockets[0]:
        received = thread.submit(receiver.receive, 7, window(destination))
        yield sender, ours.outward
        received.result(10)


def window(array):
    return [ScatterList(array.ctypes.data, len(array))]


@pytest.mark.parametrize("size", [1, 768 << 10, (768 << 10) + 1, 3_355_443, (7 << 20) + 5])
def test_a_window_of_any_size_arrives(size):
    source, destination = noise(size, 1), np.zeros(size, np.uint8)
    with receiving(destination) as (sender, _):
        sender.send(7, window(source))
    assert np.array_equal(destination, source)


def test_a_record_is_opened_before_the_next_has_been_sealed():
    source, destination, sealed = np.ones(5 << 20, np.uint8), np.zeros(5 << 20, np.uint8), []
    with receiving(destination) as (sender, cipher):
        seal = cipher.seal

        def seal_once_the_last_has_landed(header, clear, out):
            eventually(lambda: np.count_nonzero(destination) == sum(sealed))
            sealed.append(len(clear))
            return seal(header, clear, out)

        cipher.seal = seal_once_the_last_has_landed
        sender.send(7, window(source))
    assert len(sealed) > 2
