"""Note what calls on NIXL or the adapter give, in a form that can be compared between them."""

import json
import os
import time

import nixl

seen = {}


def shown(value):
    if hasattr(value, "isEmpty"):
        return value.getType().name, [value[it] for it in range(value.descCount())]
    if hasattr(value, "name") and hasattr(value, "value"):
        return str(value)
    if isinstance(value, tuple | list):
        return [shown(it) for it in value]
    if isinstance(value, dict):
        return sorted((key, shown(it)) for key, it in value.items())
    return value if isinstance(value, int | str | bytes | None) else type(value).__name__


def see(label, call, *arguments):
    assert label not in seen, label
    try:
        result = call(*arguments)
    except Exception as error:
        seen[label] = type(error).__name__
        return None
    seen[label] = repr(shown(result))
    return result


def finish(agent, handle, note=b""):
    state = agent.transfer(handle, note)
    while state == "PROC":
        state = agent.check_xfer_state(handle)
    return state


def soon(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.001)
    return result


def report():
    print("RESULT", json.dumps([nixl.nixl_agent.__module__, seen]), flush=True)
    os._exit(0)  # NIXL may crash while the interpreter ends.
