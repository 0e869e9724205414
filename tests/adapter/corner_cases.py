"""Each line of CALLS runs on whichever package `import nixl` gives, and its outcome is printed."""

import copy
import ctypes
import os
import pickle
from unittest import mock

import nixl
import numpy as np
import torch
from nixl import _utils
from nixl.logging import get_logger
from outcomes import finish, report, see, soon

CALLS = """
# Back ends.
[(a.get_plugin_mem_types(it), a.get_plugin_params(it)) for it in ("UCX", "POSIX", "NOPE")]
a.get_backend_params("UCX"), a.get_backend_mem_types("UCX"), a.get_backend_mem_types("POSIX")
a.agent.getPluginParams("NOPE")
a.create_backend("POSIX", {"x": 1})
a.nixl_mems, a.nixl_ops
agent("threads", num_threads=2).get_backend_params("UCX")
agent("")
agent(3)
agent("mode", sync_mode=1)
[getattr(nixl.nixl_agent_config(False, True, 5), it) for it in ("enable_pthread", "enable_listen", "port")]
settings(nixl.nixlAgentConfig())
settings(nixl.nixlAgentConfig(True, False, 1, nixl.NIXL_THREAD_SYNC_RW, 5, 6, 7, True))
bool(nixl.DRAM_SEG), nixl.DRAM_SEG == 0, nixl.nixl_mem_t(1), nixl.nixlXferTelemetry().totalBytes
(bare := agent("bare", backends=[])).register_memory(regs((X, 8)))
bare.get_agent_metadata()
bare.get_new_notifs()
bare.send_notif("bare", b"x")
bare.add_remote_agent(b.get_agent_metadata())
bare.deregister_memory(regs((X, 8)))
bare.check_remote_metadata("bare")
_utils.ba_buf(p := _utils.malloc_passthru(4), 4), ctypes.string_at(p, 4)
_utils.verify_transfer(p, p, 4), _utils.free_passthru(p)
get_logger("_mine").name, get_logger("x").getEffectiveLevel()
# Descriptor lists.
d := descs((5, 1), (3, 2))
d.index((3, 2, 0)), d == 3, d != descs(), d == descs((5, 1), (3, 2)), bool(descs())
len(d)
hash(d)
d.index((9, 9, 9))
d.remDesc(5)
d.remDesc(-1)
d.append((1, 2))
d.append([1, 2, 3])
d.append((-1, 2, 3))
d.append((1, 2, 3, 4)), d.addDesc((2**64 - 1, 2, 3)), d.remDesc(0), d.__setitem__(0, (7, 7, 7)), d
copy.copy(d), a.deserialize_descs(a.get_serialized_descs(d)), a.deserialize_descs(pickle.dumps([d, 1]))
d.clear(), d, d.isEmpty()
nixl.nixlXferDList(nixl.VRAM_SEG, init_size=2).descCount()
nixl.nixlXferDList(type=nixl.FILE_SEG, descs=[(1, 2, 3)])
nixl.nixlXferDList(nixl.DRAM_SEG, [[1, 2, 3]])
nixl.nixlXferDList(nixl.DRAM_SEG, [(1, 2)])
nixl.nixlXferDList(nixl.DRAM_SEG, [(1, 2, 3.0)])
nixl.nixlXferDList(nixl.DRAM_SEG, np.ones((2, 3), np.int32))
nixl.nixlXferDList(nixl.DRAM_SEG, np.ones((2, 4), np.int64))
r := regs((5, 1, 0, "m"), (3, 2, 0, b"\\xff"))
r.index((5, 1, 0, "other")), r == regs((5, 1), (3, 2)), r.trim() == r, r.trim()
r.append((1, 2, 3))
r.append((1, 2, 3, "n")), r.remDesc(1), r.__setitem__(0, (4, 4, 4, "o")), pickle.loads(pickle.dumps(r))
[a.deserialize_descs(a.get_serialized_descs(it)) for it in (r, regs((1, 2)), descs(), descs((1, 2), kind="FILE"))]
a.get_reg_descs(np.ones((2, 3), np.uint64), "BLOCK"), a.get_reg_descs([(1, 2, 3, "k")], "OBJ")
a.get_reg_descs([(1, 2, 3, 4)], "DRAM")
q := a.get_remote_descs([(1, 2, 3, "n")], "VRAM")
q.append((4, 5, 6, "m")), q, a.get_remote_descs(q) is q, a.get_remote_descs([(1, 2, 3)], "VRAM")
a.get_xfer_descs([], "DRAM")
a.get_xfer_descs(np.zeros((0, 3), np.uint64), "DRAM")
a.get_xfer_descs(None)
a.get_xfer_descs([(1, 2, 3)], "NOPE")
[a.get_xfer_descs(it, "DRAM") for it in ([[1, 2, 3]], [(1, 2)], r, np.ones((2, 2), np.uint64))]
a.get_xfer_descs([(1, 2, 3)]), a.get_reg_descs(descs()), a.get_reg_descs(torch.zeros(2, 2).T)
a.deserialize_descs(b"junk")
a.deserialize_descs(b"")
# Registering.
a.register_memory(regs())
a.deregister_memory(regs())
a.deregister_memory(regs(kind="VRAM"))
[a.deregister_memory(a.register_memory(regs(it))) for it in ((X, 0), (0, 0), (X, 8, 1000))]
a.register_memory(regs((0, 8, F), kind="FILE"))
a.register_memory(regs((0, 8, 1), kind="OBJ"))
a.register_memory(ours, backends=["POSIX"])
a.register_memory([(X, 8, 0, "")])
a.deregister_memory(ours.trim())
a.deregister_memory([(X, SIZE, 0, "")])
a.deregister_memory(regs((X + 1, 3), (X, SIZE)))
finish(a, write())
a.deregister_memory(regs((X, SIZE, 0, "other"))), write()
a.register_memory(regs((X, SIZE), (X, SIZE))).descCount(), a.deregister_memory(ours)
finish(a, write()), "registered once more than deregistered"
# Metadata.
a.add_remote_agent(b"")
a.add_remote_agent("text")
a.add_remote_agent(None)
a.check_remote_metadata("a"), a.check_remote_metadata("a", descs((X, 8)))
a.remove_remote_agent("a"), a.agent.invalidateRemoteMD("b"), a.agent.invalidateRemoteMD("b")
a.add_remote_agent(b.get_partial_agent_metadata(theirs))
a.check_remote_metadata("b")
a.add_remote_agent(b.get_partial_agent_metadata(regs()))
[a.check_remote_metadata("b", it) for it in (None, descs((Y, 8)), descs(kind="VRAM"))]
a.send_notif("b", bytearray(b"early")), soon(b.get_new_notifs)
a.send_notif("b", 3)
a.make_connection("b"), a.make_connection("b", ["UCX"])
a.make_connection("nobody")
a.make_connection("a")
b.get_partial_agent_metadata(regs((Y, 8)))
a.add_remote_agent(b.get_partial_agent_metadata(regs((Y, 8), kind="VRAM")))
a.add_remote_agent(b.get_partial_agent_metadata(theirs)), finish(a, write())
a.send_local_metadata()
a.fetch_remote_metadata("b")
a.invalidate_local_metadata()
a.send_partial_agent_metadata(ours)
a.send_notif("b", b"one"), soon(b.update_notifs), a.send_notif("b", b"two")
soon(lambda: b.check_remote_xfer_done("a", b"tw")), b.notifs, b.get_new_notifs()
# Transfers.
a.estimate_xfer_cost(h := write()), a.query_xfer_backend(h), repr(h).endswith("released=False)")
finish(a, h), told(h), a.remove_remote_agent("b"), a.check_xfer_state(h), told(h)
a.estimate_xfer_cost(h)
a.add_remote_agent(b.get_agent_metadata()), a.transfer(h)
here := a.prep_xfer_dlist("", descs((X, 8), (X + 8, 8), (X + 16, 8)))
there := a.prep_xfer_dlist("b", descs((Y, 8), (Y + 8, 8), (Y + 16, 8)))
finish(a, h := picked([0, 1, 2], [0, 1, 2])), told(h)
finish(a, h := picked([0, 1, 2], [1, 2, 0])), told(h)
finish(a, h := picked([0, 1, 2], [0, 1, 2], skip_desc_merge=True)), told(h)
finish(a, h := picked([0, 0], [1, 1])), told(h)
finish(a, picked([0, 1], [0, 0])), y[:8].tolist()
picked((0,), range(1)), picked(np.zeros(1), np.zeros(1, np.uint8))
picked([0.0], [0])
picked(None, [0])
picked(np.zeros((1, 1), np.int32), [0])
picked([0], [0], backends=["NOPE"])
a.make_prepped_xfer("COPY", here, [0], there, [0])
a.initialize_xfer("READ", descs(), descs(), "b")
a.initialize_xfer("READ", [(X, 8, 0)], descs((Y, 8)), "b")
a.initialize_xfer("READ", ours, descs((Y, 8)), "b")
a.initialize_xfer("READ", descs((X, 8)), descs((Y, 9)), "nobody")
a.prep_xfer_dlist("b", descs())
a.prep_xfer_dlist("", np.zeros((0, 5), np.uint64), "DRAM")
a.prep_xfer_dlist("", np.zeros((1, 5), np.uint64))
a.prep_xfer_dlist("", np.zeros((1, 5), np.int32), "DRAM")
a.prep_mem_view(descs((X, 8)))
a.query_memory(ours, "UCX")
a.query_memory(ours, "POSIX")
# The low-level agent.
(low := nixl.nixlAgent("low", nixl.nixlAgentConfig(True))).getBackendParams(u := low.createBackend("UCX", {}))
low.registerMem(ours, [u]), low.loadRemoteMD(b.agent.getLocalMD())
low.checkRemoteMD("b", descs((Y, 8))), low.checkRemoteMD("b", descs((X, 8))), low.makeConnection("b", [])
type(n := low.createXferReq(nixl.NIXL_READ, descs((X, 8)), descs((Y + 99, 8)), "b", "low", [u]))
low.queryXferBackend(n) == u, low.postXferReq(n) in (nixl.NIXL_SUCCESS, nixl.NIXL_IN_PROG)
soon(lambda: low.getXferStatus(n) == nixl.NIXL_SUCCESS), x[:8].tolist(), low.releaseXferReq(n)
soon(b.get_new_notifs), low.genNotif("b", "more", [u]), soon(b.get_new_notifs)
isinstance(l := low.prepXferDlist(descs((X, 8))), int)
isinstance(m := low.prepXferDlist("b", nixl.DRAM_SEG, np.array([[Y, 8, 0, 16, 4]]), [u]), int)
low.getXferStatus(n := low.makeXferReq(nixl.NIXL_WRITE, l, [0], m, [3], notif_msg="made"))
low.getXferTelemetry(n)
low.releaseXferReq(n), low.releasedDlistH(l), low.getNotifs({"old": [b"kept"]}), low.deregisterMem(ours)
setattr(swapped := agent("swapped", backends=[]), "agent", nixl.nixlAgent("swapped", nixl.nixlAgentConfig()))
swapped.create_backend("POSIX"), swapped.agent.getBackendParams(swapped.backends["POSIX"])
# Files.
a.create_backend("POSIX", {"x": "y"}), a.get_backend_params("POSIX"), a.get_backend_mem_types("POSIX")
a.register_memory(regs((0, 100, F, "file"), kind="FILE")).descCount()
filed("WRITE", (X, 8), (0, 8, F))
a.register_memory(ours).descCount()
finish(a, h := filed("WRITE", (X + 50, 8), (4, 8, F))), told(h), a.query_xfer_backend(h), contents("file")
a.estimate_xfer_cost(h)
finish(a, h, b"note")
filed("WRITE", (X, 8), (4, 8, F), "a", b"note")
filed("WRITE", (X, 8), (4, 8, F), "b")
filed("WRITE", (X, 8), (99, 8, F))
finish(a, filed("READ", (X, 6), (5, 6, F))), x[:8].tolist()
finish(a, filed("READ", (X, 50), (0, 50, F)))
a.initialize_xfer("READ", descs((0, 8, F), kind="FILE"), descs((X, 8)), "a")
a.initialize_xfer("READ", descs((X + 9, 8)), descs((X, 8)), "a", backends=["POSIX"])
a.query_xfer_backend(a.initialize_xfer("READ", descs((X + 9, 8)), descs((X, 8)), "a", backends=["UCX"]))
here := a.prep_xfer_dlist("", np.array([[X + 100, 4, 0, 4, 9]]), "DRAM")
there := a.prep_xfer_dlist("a", descs(*[(4 * it, 4, F) for it in range(5)], kind="FILE"))
finish(a, h := picked([8, 1, 2], [0, 3, 4])), told(h), contents("file")
picked([0, 1], [0])
os.utime("file", (5, 7)), a.query_memory([(0, 0, 0, it) for it in ("file", "none", "")], "POSIX", "FILE")
a.deregister_memory(regs((0, 99, F), kind="FILE"))
a.deregister_memory(regs((0, 100, F), kind="FILE")), a.register_memory(regs((0, 0, F), kind="FILE")).descCount()
finish(a, filed("WRITE", (X, 8), (990, 8, F))), len(contents("file")), a.deregister_memory(regs((0, 0, F), kind="FILE"))
a.register_memory(regs((0, 10, 999), kind="FILE")), finish(a, filed("WRITE", (X, 8), (0, 8, 999)))
a.register_memory(made := regs((0, 10, 777, "rw,create:made"), kind="FILE"))
finish(a, filed("WRITE", (X + 9, 8), (0, 8, 777))), contents("made"), os.stat("made").st_mode
a.register_memory(regs((0, 10, 777, "ro:made"), kind="FILE"))
a.register_memory(regs((0, 10, 778, "ro:none"), kind="FILE"))
a.deregister_memory(made), a.register_memory(regs((0, 10, 777, "ro,sync:made"), kind="FILE"))
finish(a, filed("READ", (X, 3), (1, 3, 777))), x[:3].tolist()
finish(a, filed("WRITE", (X, 3), (1, 3, 777)))
a.register_memory(regs((X, 8), kind="VRAM"), backends=["POSIX"])
a.get_new_notifs(["POSIX"])
a.deregister_memory(ours, ["POSIX"]), finish(a, write())
a.deregister_memory(ours, ["POSIX"])
# Telemetry.
[with_telemetry(it, False) for it in ("y", "Enable", "1", "TRUE", "on", "yes")]
with_telemetry("n", True)
with_telemetry("junk", True)
exported("all", 8)
exported("some", 2, ENABLED_METRICS="agent_rx_*,agent_nothing")
exported("few", 5, BUFFER_SIZE="8")
exported("odd", 1, BUFFER_SIZE="10")
exported("unknown", 1, EXPORTER="junk")
"""  # noqa: E501

SIZE = 4096
x, y = (np.random.default_rng(seed).integers(256, size=SIZE, dtype=np.uint8) for seed in (1, 2))
X, Y, F = x.ctypes.data, y.ctypes.data, os.open("file", os.O_RDWR | os.O_CREAT, 0o600)


def agent(name, **config):
    return nixl.nixl_agent(name, nixl.nixl_agent_config(**config))


def settings(config):
    names = "useProgThread useListenThread listenPort syncMode pthrDelay lthrDelay captureTelemetry"
    return [getattr(config, it) for it in names.split()], config.etcdWatchTimeout.seconds


def descs(*rows, kind="DRAM"):
    return nixl.nixlXferDList(a.nixl_mems[kind], [(*row, 0)[:3] for row in rows])


def regs(*rows, kind="DRAM"):
    return nixl.nixlRegDList(a.nixl_mems[kind], [row + (0, "")[len(row) - 2 :] for row in rows])


def write():
    return a.initialize_xfer("WRITE", descs((X, 8), (X + 8, 8)), descs((Y, 8), (Y + 8, 8)), "b")


def picked(ours, theirs, **keywords):
    return a.make_prepped_xfer("WRITE", here, ours, there, theirs, **keywords)


def filed(operation, memory, file, peer="a", note=b""):
    return a.initialize_xfer(operation, descs(memory), descs(file, kind="FILE"), peer, note)


def contents(name):
    with open(name, "rb") as file:
        return file.read().hex()


def told(handle):
    figures = a.get_xfer_telemetry(handle)
    return figures.totalBytes, figures.descCount


def with_telemetry(variable, configured):
    os.environ["NIXL_TELEMETRY_ENABLE"] = variable
    it = agent("measured", capture_telemetry=configured)
    it.register_memory(ours)
    finish(it, handle := it.initialize_xfer("READ", descs((X, 1)), descs((X + 1, 1)), "measured"))
    return it.get_xfer_telemetry(handle).totalBytes


def exported(name, count, **variables):
    """The ring's header, and its first events with no times."""
    variables = {"ENABLE": "y", "DIR": os.getcwd(), **variables}
    with mock.patch.dict(
        os.environ, {f"NIXL_TELEMETRY_{key}": it for key, it in variables.items()}
    ):
        it = agent(name)
    it.register_memory(ours)
    for operation in "READ", "WRITE":
        finish(it, it.initialize_xfer(operation, descs((X, 7)), descs((X + 9, 7)), name))
    soon(lambda: np.fromfile(name, np.uint64)[0] >= count)
    words = np.fromfile(name, np.uint64).tolist()
    events = [(words[5 + 2 * n] % 2**32, words[6 + 2 * n]) for n in range(count)]
    return len(words), words[1:5], [event[:1] if event[0] in (6, 7) else event for event in events]


a, b, here, there = agent("a", capture_telemetry=True), agent("b"), None, None
ours, theirs = a.register_memory(regs((X, SIZE))), b.register_memory(regs((Y, SIZE)))
a.add_remote_agent(b.get_agent_metadata())
globals().update(copy=copy, ctypes=ctypes, pickle=pickle, torch=torch, _utils=_utils, soon=soon)
globals().update(get_logger=get_logger)
for number, line in enumerate(CALLS.strip().splitlines()):
    if not line.startswith("#"):
        see(f"{number}: {line}", eval, f"({line})", globals())
report()
