"""PyTorch's tensors as descriptors."""

import weakref

import pytest

from gpuferry import nixl
from tests.adapter.agents import finish
from tests.support.hardware import Memory

torch = pytest.importorskip("torch")


@pytest.fixture
def agent(daemon, monkeypatch):
    monkeypatch.setenv("GPUFERRY_RUN_DIR", daemon.run_dir)
    made = nixl.nixl_agent("a", nixl.nixl_agent_config(backends=["UCX", "POSIX"]))
    yield made
    made._client.close()


def bytes_at(agent, registered):
    sink = torch.zeros(registered[0][1], dtype=torch.uint8)
    ours = agent.register_memory(sink).trim()
    assert finish(agent, agent.initialize_xfer("READ", ours, registered.trim(), "a")) == "DONE"
    return sink.tolist()


def test_a_tensors_own_finalizer_may_deregister_it(agent):
    tensor = torch.ones(8)
    registered = agent.register_memory(tensor)
    weakref.finalize(tensor, agent.deregister_memory, registered)
    del tensor
    with pytest.raises(nixl.nixlNotFoundError):
        agent.prep_xfer_dlist("", registered.trim())


def test_the_memory_stays_registered_when_a_tensor_is_pointed_elsewhere(agent):
    whole = torch.arange(8, dtype=torch.uint8)
    registered = agent.register_memory(window := whole[:4])
    window.data = whole[4:]
    assert bytes_at(agent, registered) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "viewed", [lambda it: it.view(torch.uint4), lambda it: it.view(torch.complex64).conj()]
)
def test_any_tensor_is_just_its_bytes(agent, viewed):
    registered = agent.register_memory(viewed(torch.arange(8, dtype=torch.uint8)))
    assert bytes_at(agent, registered) == list(range(8))


@pytest.mark.parametrize("kind", ["DRAM", "FILE"])
def test_nothing_is_read_into_the_place_that_a_tensor_has_left(agent, tmp_path, kind):
    tensor, source, path = torch.zeros(8, dtype=torch.uint8), torch.ones(2), tmp_path / "file"
    path.write_bytes(bytes(8))
    ours = agent.register_memory(tensor).trim()
    theirs = agent.register_memory(source if kind == "DRAM" else [(0, 8, 1, f"ro:{path}")], kind)
    handle = agent.initialize_xfer("READ", ours, theirs.trim(), "a")
    assert finish(agent, handle) == "DONE"
    tensor.resize_(1 << 20)
    with pytest.raises(nixl.nixlInvalidParamError, match="freed or moved"):
        finish(agent, handle)


def test_a_large_tensor_has_no_rows_since_they_would_not_notice_it_moving(agent):
    memory = Memory(64 << 20, "cuda:0")
    tensor = memory.view()
    tensor.data_ptr = lambda: memory.address
    agent.agent._register(
        agent.get_reg_descs([(memory.address, 64 << 20, 0, "")], "VRAM"), (), [tensor]
    )
    ((registration, _),) = agent.agent._network.registry.memory.places.values()
    assert len(registration.region.parts) == 1
