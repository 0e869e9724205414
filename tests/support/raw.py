"""A client with no manners, which speaks the local socket's protocol directly."""

import fcntl
import itertools
import os
import socket
import struct

from gpuferry import errors
from gpuferry._shared.framing import framed
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request, Response


def memfd(size, seals=fcntl.F_SEAL_SHRINK):
    file = open(os.memfd_create("test", os.MFD_ALLOW_SEALING), "r+b", buffering=0)  # noqa: SIM115
    file.truncate(size)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
    return file


def result_of(response):
    if response.HasField("error"):
        raise errors.decode(response.error)
    return response.result


class Raw:
    def __init__(self, daemon, attach=True, push=False):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(60)
        self.sock.connect(f"{daemon.run_dir}/local.sock")
        self.file = self.sock.makefile("rb")
        self.numbers = itertools.count(1)
        if attach:
            self.call(attach={"push": push})

    def send(self, descriptors=(), **call):
        number = next(self.numbers)
        data = framed(Request(id=number, **call).SerializeToString())
        self.sock.sendall(data[socket.send_fds(self.sock, [data], descriptors) :])
        return number

    def frame(self):
        return self.file.read(struct.unpack("<I", self.file.read(4))[0])

    def farewell(self):
        """Why the daemon hung up, once it has."""
        while not (news := Response.FromString(self.frame()).news).HasField("farewell"):
            pass
        return errors.decode(news.farewell)

    def call(self, descriptors=(), **call):
        number = self.send(descriptors, **call)
        while (response := Response.FromString(self.frame())).id != number:
            pass
        return result_of(response)

    def repeat(self, count, **call):
        """Make one call many times, without waiting for each."""
        data = framed(Request(id=next(self.numbers), **call).SerializeToString())
        batch = max(1, min(1000, 100_000 // len(data)))
        for done in range(0, count, batch):
            self.sock.sendall(data * min(batch, count - done))
            for _ in range(min(batch, count - done)):
                result_of(Response.FromString(self.frame()))

    def register(self, memory, part, offset=0, descriptors=()):
        self.call(descriptors, deposit={"bundle": 1, "count": len(descriptors)})
        placement = {"part": {"dtype": "uint8", **part}, "memory": 0, "offset": offset}
        request = {"memories": [memory], "placements": [placement], "bundle": 1}
        return pb.RegisterResponse.FromString(self.call(register=request)).region

    def allocate(self, size):
        return pb.AllocateResponse.FromString(self.call(allocate={"shape": [size]})).region

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.sock.close()
