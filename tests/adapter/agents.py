"""Two of the adapter's agents, and the steps that tests take with them."""

import numpy as np
import pytest

from gpuferry import nixl

BLOCK, BLOCKS = 4096, 96


@pytest.fixture
def agents(daemon, far_daemon, monkeypatch):
    made = []
    for name, node in ("near", daemon), ("far", far_daemon):
        monkeypatch.setenv("GPUFERRY_RUN_DIR", node.run_dir)
        made.append(nixl.nixl_agent(name, nixl.nixl_agent_config(capture_telemetry=True)))
    yield made
    for agent in made:
        agent._client.close()


def register(agent, layers):
    kind = "DRAM" if layers[0].gpu is None else "VRAM"
    descs = agent.register_memory([(it.address, it.size, it.gpu or 0, "") for it in layers], kind)
    rows = [(it.address, BLOCK, it.gpu or 0, BLOCK, it.size // BLOCK) for it in layers]
    return descs, (np.array(rows, np.uint64), kind)


def finish(agent, handle):
    state = agent.transfer(handle)
    while state == "PROC":
        state = agent.check_xfer_state(handle)
    return state


def descs(agent, *layers, size=None):
    kind = "DRAM" if layers[0].gpu is None else "VRAM"
    return agent.get_xfer_descs([(it.address, size or it.size, it.gpu or 0) for it in layers], kind)


def read(agent, sink, source, peer="far", note=b""):
    """Read all of `source` into `sink`, and check the bytes."""
    sink.write(np.zeros(sink.size, np.uint8))
    sides = descs(agent, sink), descs(agent, source)
    assert finish(agent, agent.initialize_xfer("READ", *sides, peer, note)) == "DONE"
    assert np.array_equal(sink.read(), source.read())


def deregister(agent, *layers):
    kind = "DRAM" if layers[0].gpu is None else "VRAM"
    rows = [(it.address, it.size, it.gpu or 0, "") for it in layers]
    agent.deregister_memory(agent.get_reg_descs(rows, kind))
