"""Exchange metadata through listeners and a store. Run it in a network namespace of its own.

NIXL listens on every address, and there the only one is loopback.
"""

import fcntl
import os
import socket
import struct

import nixl
import numpy as np
import torch.distributed
from outcomes import finish, report, see, soon

SET_FLAGS, UP, HOST = 0x8914, 1, "127.0.0.1"

assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
with socket.socket() as any_socket:
    fcntl.ioctl(any_socket, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))


def listening(name, port):
    return nixl.nixl_agent(name, nixl.nixl_agent_config(True, True, port))


a, b, data = listening("a", 7001), listening("b", 7002), np.arange(30, dtype=np.uint8)
rows = [(data.ctypes.data + 10 * it, 10, 0, "") for it in range(3)]
ours, first, second = (a.get_reg_descs([row], "DRAM") for row in rows)
a.register_memory(ours), b.register_memory(rows[1:], "DRAM")


def knows(descs):
    return a.check_remote_metadata("b", descs.trim())


def read(descs):
    return finish(a, a.initialize_xfer("READ", ours.trim(), descs.trim(), "b")), data.tolist()


see("port in use", listening, "c", 7001)
see("fetch", a.fetch_remote_metadata, "b", HOST, 7002)
see("fetched", lambda: (soon(lambda: knows(first)), read(first), b.check_remote_metadata("a")))
see("send", a.send_local_metadata, HOST, 7002)
see("sent", soon, lambda: b.check_remote_metadata("a", ours.trim()))
see("notify", lambda: (b.send_notif("a", b"hello"), soon(a.get_new_notifs)))
see("invalidate", b.invalidate_local_metadata, HOST, 7001)
see("invalidated", soon, lambda: not a.check_remote_metadata("b"))
see("send a part", b.send_partial_agent_metadata, second, True, [], HOST, 7001)
see("a part", lambda: (soon(lambda: knows(second)), knows(first), read(second)))
see("send another", b.send_partial_agent_metadata, first, False, [], HOST, 7001)
see("both parts", lambda: (soon(lambda: knows(first)), knows(second), read(first)))

store = torch.distributed.TCPStore(HOST, 7003, is_master=True, wait_for_workers=False)
os.environ["NIXL_TCPSTORE_ENDPOINT"] = HOST
see("no port", nixl.nixl_agent, "c")
os.environ["NIXL_TCPSTORE_ENDPOINT"] = f"{HOST}:7003"
listened = a, b
a, b = nixl.nixl_agent("a"), nixl.nixl_agent("b")
a.register_memory(ours), b.register_memory(first)
see("fetch early", a.fetch_remote_metadata, "b")
see("publish", b.send_local_metadata)
see("published", lambda: (soon(lambda: knows(first)), read(first), store.list_keys()))
b.register_memory(second)
see("no label", b.send_partial_agent_metadata, second)
see("publish a part", lambda: b.send_partial_agent_metadata(second, label="more"))
see("fetch a part", lambda: a.fetch_remote_metadata("b", label="more"))
see("a stored part", lambda: (soon(lambda: knows(second)), read(second), sorted(store.list_keys())))
see("withdraw", b.invalidate_local_metadata)
see("withdrawn", lambda: (soon(lambda: not store.list_keys()), knows(first)))
report()
