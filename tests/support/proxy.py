"""A TCP proxy on loopback that can stall, slow, cut and record what passes through it."""

import socket
import struct
import threading
import time
from contextlib import suppress

ROLES = "messages", "payload", "payload", "messages"


class Proxy:
    def __init__(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.upstream = None
        #: Kinds of connection ("grpc", "messages", "payload") on which nothing passes.
        self.stalled = set()
        #: By kind, a function. While it is true, that kind is stalled too.
        self.gates = {}
        #: Seconds between reads on payload connections.
        self.pause = 0
        self.recording = None
        #: Gives the bytes to pass on in place of those that were read.
        self.alter = bytes
        self.payload_bytes = 0
        self.pairs = []
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                sock = self.listener.accept()[0]
                threading.Thread(target=self.join, args=(sock,), daemon=True).start()

    def join(self, near):
        with suppress(OSError), near:
            first = near.recv(25, socket.MSG_PEEK | socket.MSG_WAITALL)
            # The eager socket counts as one for messages, since the link ends with it too.
            kind = ROLES[first[24]] if first[:8] == b"gpuferry" else "grpc"
            host, port = self.upstream.split(":")
            with socket.create_connection((host, int(port))) as far:
                self.pairs.append((kind, near, far))
                back = threading.Thread(target=self.pump, args=(kind, far, near), daemon=True)
                back.start()
                self.pump(kind, near, far)
                back.join()

    def pump(self, kind, source, sink):
        with suppress(OSError):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 18):
                self.wait_to_pass(kind)
                if self.recording is not None:
                    self.recording.append(data)
                sink.sendall(self.alter(data))
                if kind == "payload":
                    self.payload_bytes += len(data)
                    time.sleep(self.pause)
        self.wait_to_pass(kind)  # A partition hides a hang-up too.
        self.reset(source, sink)

    def wait_to_pass(self, kind):
        while kind in self.stalled or self.gates.get(kind, bool)():
            time.sleep(0.005)

    def cut(self, *kinds):
        for kind, near, far in list(self.pairs):
            if kind in kinds:
                self.reset(near, far)

    @staticmethod
    def reset(*socks):
        for sock in socks:
            with suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                sock.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stalled, self.gates = set(), {}
        self.reset(self.listener)
        self.listener.close()
        self.cut("grpc", "messages", "payload")
