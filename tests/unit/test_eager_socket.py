"""The eager socket on uvloop, which stops watching a socket once that has an error."""

import asyncio
import select
import socket
import struct

import uvloop

from gpuferryd.runtime.poller import Poller
from gpuferryd.transports.link.eager_socket import HEADER, EagerSocket, Listener


def test_sending_after_a_reset_that_followed_a_frame_ends_the_link():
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
        eager = EagerSocket(ours, Poller(0), link, None, False)
        async with asyncio.timeout(2):
            assert await heard.get() == b"last"
            eager.send(b"answer", [], 0)
            eager.beat()
            assert "the connection has closed" in await reasons.get()
        eager.close()

    uvloop.run(main())
