"""A window on a payload socket, however the kernel cuts it up."""

import ctypes
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpuferryd.core.planning.plan import Layout
from gpuferryd.transports.tcp.stream import Stream, Vectors, Views

PIECES, LENGTH = 3000, 37  # More pieces than one system call takes.


def scattered(seed):
    """Memory, two cuts of shuffled pieces in it, and the position there of each of their bytes."""
    random = np.random.default_rng(seed)
    memory, order = (
        random.integers(256, size=PIECES * 64, dtype=np.uint8),
        random.permutation(PIECES),
    )
    layout = Layout(*np.array([[memory.ctypes.data], [LENGTH], [PIECES], [0]]), order, 64)
    scatter_lists = [layout.scatter_list(0, 100_001), layout.scatter_list(100_001, layout.nbytes)]
    return memory, scatter_lists, np.add.outer(64 * order, np.arange(LENGTH)).ravel()


def test_a_sent_window_is_its_serial_and_then_its_pieces_in_order():
    memory, scatter_lists, positions = scattered(0)
    expected = (7).to_bytes(8, "little") + memory[positions].tobytes()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        theirs = socket.create_connection(listener.getsockname())
        ours = listener.accept()[0]
    with ours, theirs, ThreadPoolExecutor(1) as thread:
        sending = thread.submit(Stream(ours, 5).send, 7, scatter_lists)
        assert theirs.recv(len(expected), socket.MSG_WAITALL) == expected
        sending.result()


@pytest.mark.parametrize("step", [5, LENGTH, 1000, 50_000])
def test_a_window_resumes_wherever_a_call_ends(step):
    memory, scatter_lists, positions = scattered(step)
    data, expected = np.random.default_rng(9).bytes(8 + len(positions)), memory.copy()
    expected[positions] = np.frombuffer(data[8:], np.uint8)
    vectors = Vectors(header := ctypes.create_string_buffer(8), scatter_lists)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)  # So that each call takes only what has arrived.
        for at in range(0, len(data), step):
            theirs.sendall(data[at : at + step])
            while vectors.left > max(0, len(data) - at - step):
                vectors.advance(vectors.receive(ours))
    assert header.raw == data[:8]
    assert np.array_equal(memory, expected)


@pytest.mark.parametrize("step", [3, 8, 50])
def test_a_window_of_one_piece_resumes_wherever_a_call_ends(step):
    data, header, piece = np.random.default_rng(9).bytes(108), bytearray(8), bytearray(100)
    views = Views(memoryview(header), memoryview(piece))
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        for at in range(0, len(data), step):
            theirs.sendall(data[at : at + step])
            views.advance(views.receive(ours))
    assert (header + piece, views.left) == (data, 0)
