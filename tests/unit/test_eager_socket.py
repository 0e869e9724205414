"""The eager socket on uvloop: its framing, and its end."""

import asyncio
import errno
import select
import socket
import struct

import numpy as np
import pytest
import uvloop

from gpuferryd.runtime.poller import Poller, Spin
from gpuferryd.transports.link.eager_socket import HEADER, HEARTBEAT, EagerSocket, Listener
from gpuferryd.transports.records import Ciphers
from gpuferryd.transports.staging.eager import Payload


def test_sending_after_a_reset_that_followed_a_frame_ends_the_link():
    """uvloop stops watching a socket once that has an error."""

    async def main():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            theirs = socket.create_connection(listener.getsockname())
            ours = listener.accept()[0]
        ours.setblocking(False)
        theirs.sendall(HEADER.pack(4, 0) + b"last")
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        theirs.close()
        watcher = select.poll()
        watcher.register(ours, select.POLLERR)
        assert watcher.poll(5000)

        heard, reasons = asyncio.Queue(), asyncio.Queue()
        link = Listener(None, lambda message, _: heard.put_nowait(message), reasons.put_nowait)
        eager = EagerSocket(ours, Poller(0), Spin(0, 0), link, None, False)
        async with asyncio.timeout(2):
            assert await heard.get() == b"last"
            eager.send(b"answer", [], 0)
            eager.beat()
            assert "the connection has closed" in await reasons.get()
        eager.close()

    uvloop.run(main())


def test_a_frame_leaves_all_the_same_where_sendfile_is_forbidden(monkeypatch):
    def forbidden(*_):
        raise OSError(errno.EPERM, "not permitted")

    async def main():
        ours, theirs = socket.socketpair()
        for sock in ours, theirs:
            sock.setblocking(False)
        eager = EagerSocket(
            ours, Poller(0), Spin(0, 0), Listener(None, None, pytest.fail), None, False
        )
        eager.write_file(0, 0, memoryview(b"frame"))
        async with asyncio.timeout(2):
            assert await asyncio.get_running_loop().sock_recv(theirs, 99) == b"frame"
        assert not eager.takes_files
        eager.close()
        theirs.close()

    monkeypatch.setattr("os.sendfile", forbidden)
    uvloop.run(main())


@pytest.mark.parametrize("security", ["clear", "tls", "encrypted"])
def test_frames_arrive_whole_however_the_stream_is_cut(security):
    random = np.random.default_rng(0)
    sizes = [0, 1, 100, 32 << 10, (32 << 10) + 1, 256 << 10, 260 << 10, 300_000] * 4
    frames = [(random.bytes(random.integers(1, 99)), random.bytes(size)) for size in sizes]
    frames = [frames[at] for at in random.permutation(len(frames))]

    def end(sock, dialled, hear):
        ciphers = None if security == "clear" else Ciphers.derive(b"secret", b"", dialled)
        listener = Listener(lambda size: Payload(bytearray(size)), hear, pytest.fail)
        return EagerSocket(sock, Poller(0), Spin(0, 0), listener, ciphers, security == "encrypted")

    async def main():
        (sending, tap), (feed, receiving), heard = socket.socketpair(), socket.socketpair(), []
        for sock in sending, tap, feed, receiving:
            sock.setblocking(False)
        sender = end(sending, True, None)
        receiver = end(receiving, False, lambda message, it: heard.append((message, it.keep())))
        for message, payload in frames:
            sender.beat()
            sender.send(message, [payload[:7], payload[7:]], len(payload))
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(20):
            while len(heard) < len(frames):
                cut = await loop.sock_recv(tap, int(2 ** random.uniform(0, 18)))
                await loop.sock_sendall(feed, cut)
                for _ in range(3):
                    await asyncio.sleep(0)
        assert [(message, bytes(payload.data)) for message, payload in heard] == frames
        for closable in sender, receiver, tap, feed:
            closable.close()

    uvloop.run(main())


ANSWER, ANOTHER = HEADER.pack(6, 0) + b"answer", HEADER.pack(7, 0) + b"another"


@pytest.mark.parametrize(
    ("at_once", "later", "heard"),
    [
        (ANSWER, ANOTHER, [True, b"another"]),
        (b"", ANSWER, [False, b"answer"]),
        (ANSWER[:11], ANSWER[11:], [False, b"answer"]),
        (ANOTHER, b"", [False, b"another"]),
        (HEARTBEAT + ANSWER, b"", [False, b"answer"]),
        (ANSWER + ANOTHER, b"", [False, b"answer", b"another"]),
        (None, b"", [False, "the connection has closed (the peer has closed it)"]),
    ],
    ids=["expected", "nothing", "half", "another", "after a heartbeat", "with more", "hang-up"],
)
def test_what_comes_in_place_of_an_expected_frame_is_still_heard(at_once, later, heard):
    async def main():
        (ours, theirs), news = socket.socketpair(), asyncio.Queue()
        ours.setblocking(False)
        link = Listener(None, lambda message, _: news.put_nowait(message), news.put_nowait)
        eager = EagerSocket(ours, Poller(0), Spin(0, 0), link, None, False)
        if at_once is None:
            theirs.shutdown(socket.SHUT_WR)
        else:
            theirs.sendall(at_once)
        news.put_nowait(eager.next_frame_is(ANSWER, lambda: True))
        eager.expect_answer()
        if later:
            theirs.sendall(later)
        async with asyncio.timeout(2):
            assert [await news.get() for _ in heard] == heard
        eager.close()
        theirs.close()

    uvloop.run(main())
