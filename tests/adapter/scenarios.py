"""Calls on whichever package `import nixl` gives. Prints what each gave, or how it failed."""

import hashlib
import json
import os
import time

import nixl
import numpy as np
import torch
from nixl._api import nixl_agent, nixl_agent_config, nixl_thread_sync_t

SIZE, seen = 1 << 16, {}
config = nixl_agent_config(
    capture_telemetry=True, backends=[], sync_mode=nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT
)
a, b = nixl_agent("a", config), nixl_agent("b")
random = np.random.default_rng(1)
ours, theirs = (random.integers(256, size=(3, SIZE), dtype=np.uint8) for _ in range(2))
X, Y = ours.ctypes.data, theirs.ctypes.data


def see(label, call, *arguments):
    """A handle or a list is only noted as having been made."""
    assert label not in seen
    try:
        result = call(*arguments)
    except Exception as error:
        kind = type(error).__name__
        seen[label] = kind if kind.startswith("nixl") and "misuse" not in label else "failed"
        return None
    plain = isinstance(result, bool | int | str | bytes | tuple | list | dict)
    seen[label] = repr(result) if plain else "done"
    return result


def descs(*rows):
    return a.get_xfer_descs(list(rows), "DRAM")


def await_notes(agent):
    """All that have been sent so far, which a last one marks."""
    a.send_notif(agent.name, b"end")
    notes = []
    while b"end" not in notes:
        news = agent.get_new_notifs()
        assert news.keys() <= {"a"}
        notes += news.get("a", [])
    return notes


def finish(handle, note=b""):
    state = a.transfer(handle, note)
    while state == "PROC":
        state = a.check_xfer_state(handle)
    return state, await_notes(b), hashlib.sha256(ours.tobytes() + theirs.tobytes()).hexdigest()


def move(operation, here, there, peer="b", note=b""):
    return finish(a.initialize_xfer(operation, descs(*here), descs(*there), peer, note))


def prepped(*arguments):
    return finish(a.make_prepped_xfer(*arguments))


def set_up():
    see("plugin", lambda: "UCX" in a.get_plugin_list())
    for label, backend in ("backend", "UCX"), ("backend again", "UCX"), ("no backend", "NOPE"):
        see(label, a.create_backend, backend, {"num_threads": "0"})
    first = a.register_memory([(X, SIZE, 0, ""), (X + SIZE, SIZE, 0, "")], "DRAM")
    a.register_memory(torch.from_numpy(ours[2]))
    b.register_memory(b.get_reg_descs(np.array([[Y, SIZE, 0]], np.uint64), "DRAM"))
    b.register_memory(list(torch.from_numpy(theirs[1:])), backends=["UCX"])
    see("list", lambda: (first.descCount(), first.isEmpty(), first[1][1:], first.trim()[1][1:]))
    see("unknown peer", a.check_remote_metadata, "b")
    for label, metadata in (
        ("add", b.get_agent_metadata()),
        ("add again", b.get_agent_metadata()),
        ("add self", a.get_agent_metadata()),
        ("add junk", b"junk"),
    ):
        see(label, a.add_remote_agent, metadata)
    for label, size in ("known", 10), ("partly known", 3 * SIZE + 1):
        see(label, a.check_remote_metadata, "b", descs((Y, size, 0)))
    sent = b.get_serialized_descs(b.get_xfer_descs([(Y + 5, 9, 0)], "DRAM"))
    see("serialized", lambda: a.deserialize_descs(sent) == descs((Y + 5, 9, 0)))
    see("misuse: no type", a.register_memory, [(X, 9, 0, "")])
    see("misuse: short tuple", a.register_memory, [(X, 9, 0)], "DRAM")
    see("misuse: strided tensor", a.register_memory, torch.zeros(4, 4).T)


def direct():
    one = [(X, 10, 0)]
    see("write", move, "WRITE", one, [(Y + 7, 10, 0)], "b", b"written")
    see("read", move, "READ", [(X + 99, 5000, 0)], [(Y + SIZE, 5000, 0)], b"b", b"read")
    across = [(n * SIZE + 300, 40 + n, 0) for n in range(3)]
    here, there = ([(base + at, *rest) for at, *rest in across] for base in (X, Y))
    see("across registrations", move, "WRITE", here, there[:], "b", b"across")
    see("nothing", move, "WRITE", [(X, 0, 0)], [(Y, 0, 0)], "b", b"nothing")
    see("a pair twice", move, "WRITE", one * 2, [(Y + 900, 10, 0)] * 2, "b", b"once")
    see("to itself", move, "WRITE", one, [(X + 500, 10, 0)], "a")
    see("lengths differ", move, "WRITE", one, [(Y, 11, 0)])
    see("counts differ", move, "WRITE", one * 2, [(Y, 10, 0)])
    see("past the remote end", move, "WRITE", one, [(Y + 3 * SIZE - 5, 10, 0)])
    see("over two descriptors", move, "WRITE", [(X + SIZE - 5, 10, 0)], [(Y, 10, 0)])
    see("another device", move, "WRITE", one, [(Y, 10, 1)])
    see("nobody", move, "WRITE", one, [(Y, 10, 0)], "c")
    see("misuse: operation", move, "COPY", one, [(Y, 10, 0)])
    handle = a.initialize_xfer(
        "WRITE", descs((X, 8, 0), (X + 50, 9, 0)), descs((Y, 8, 0), (Y + 30, 9, 0)), "b", b"1"
    )
    see("state before posting", a.check_xfer_state, handle)
    see("telemetry before posting", a.get_xfer_telemetry, handle)
    for number, note in enumerate((b"", b"2", b"")):
        ours[0] += 1
        see(f"post {number}", finish, handle, note)
    told = a.get_xfer_telemetry(handle)
    see(
        "telemetry",
        lambda: (told.totalBytes, told.descCount, 0 <= told.postDuration <= told.xferDuration),
    )
    for label in "release", "release again":
        see(label, a.release_xfer_handle, handle)
    own = b.initialize_xfer("WRITE", descs((Y, 1, 0)), descs((Y + 1, 1, 0)), "b")
    see("no telemetry", b.get_xfer_telemetry, own)


def prepared():
    blocks = [(Y + at, 64, 0) for at in range(0, 3 * SIZE, 64)]
    strided = np.array([[X, 64, 0, 100, 500], [X + SIZE + 1, 64, 0, 64, 700]], np.uint64)
    lists = {
        "tuples": ([(at - Y + X, size, 0) for at, size, _ in blocks], "DRAM"),
        "array": (
            np.array(blocks, np.uint64)
            - np.array([Y, 0, 0], np.uint64)
            + np.array([X, 0, 0], np.uint64),
            "DRAM",
        ),
        "tensors": (list(torch.from_numpy(ours).reshape(-1, 64)[:1200]), None),
        "strided": (strided, "DRAM"),
    }
    there = a.prep_xfer_dlist("b", blocks, "DRAM")
    for name, arguments in lists.items():
        here = a.prep_xfer_dlist("NIXL_INIT_AGENT", *arguments)
        for operation, count in ("WRITE", 300), ("READ", 300), ("WRITE", 1):
            near, far = (random.choice(n, count, replace=False) for n in (1200, len(blocks)))
            label = f"{operation} {count} {name}"
            see(label, prepped, operation, here, near, there, far.tolist(), label.encode())
    for label, near, far in (
        ("past", [1200], [0]),
        ("below", [-1], [0]),
        ("none", [], []),
        ("odd", [0, 1], [0]),
    ):
        see(f"indices {label}", prepped, "WRITE", here, near, there, far)
    see("sides swapped", prepped, "WRITE", there, [0], here, [0])
    see("both local", prepped, "WRITE", here, [0], here, [1])
    see("prepare for nobody", a.prep_xfer_dlist, "c", blocks, "DRAM")
    for label, row in ("too far", [SIZE, 2]), ("overlapping", [2, 5]), ("no blocks", [4, 0]):
        see(
            f"strided {label}",
            a.prep_xfer_dlist,
            "",
            np.array([[X, 4, 0, *row]], np.uint64),
            "DRAM",
        )
    return here, there


def notifications():
    for note in "text", b"", b"\0\xff":
        a.send_notif("b", note)
    see("lone notifications", await_notes, b)
    see("notify nobody", a.send_notif, "c", b"x")
    a.send_notif(b"b", b"req-17:done")
    while not b.check_remote_xfer_done("a", b"17", tag_is_prefix=False):
        assert not b.check_remote_xfer_done("a", b"17")
        time.sleep(0.001)
    see("a tag is used up", b.check_remote_xfer_done, "a", b"req-17")


def take_down(here, there):
    handle = a.make_prepped_xfer("WRITE", here, [1], there, [0])
    for label in "remove", "remove again":
        see(label, a.remove_remote_agent, "b")
    see("removed", a.check_remote_metadata, "b")
    see("post after removal", a.transfer, handle)
    see("make after removal", a.make_prepped_xfer, "WRITE", here, [1], there, [0])
    see("release a list", a.release_dlist_handle, there)
    a.add_remote_agent(b.get_agent_metadata())
    see("deregister unknown", a.deregister_memory, a.get_reg_descs([(X + 1, 9, 0, "")], "DRAM"))
    see("deregister one of two", a.deregister_memory, a.get_reg_descs([(X, SIZE, 0, "")], "DRAM"))
    see("use it", move, "WRITE", [(X, 10, 0)], [(Y, 10, 0)])
    see("use the other", move, "WRITE", [(X + SIZE, 10, 0)], [(Y, 10, 0)])


set_up()
direct()
handles = prepared()
notifications()
take_down(*handles)
print("RESULT", json.dumps([nixl.nixl_agent.__module__, seen]), flush=True)
os._exit(0)  # NIXL may crash while the interpreter ends.
