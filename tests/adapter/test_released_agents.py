"""The last release's adapter beside today's."""

import json
import os
import pickle
from contextlib import contextmanager

import numpy as np
import pytest

from gpuferry import nixl
from tests.adapter.agents import BLOCK, descs, finish, register
from tests.support.hardware import Memory, noise
from tests.support.processes import child, eventually

pytestmark = pytest.mark.skipif("RELEASE_PATH" not in os.environ, reason="run `make test-releases`")

MISTAKES = """
nixl.nixl_agent(None)
nixl.nixl_agent("")
nixl.nixlXferDList(nixl.DRAM_SEG, [(1, 2)])
nixl.nixlXferDList(nixl.DRAM_SEG, [(1, 2, "3")])
nixl.nixlRegDList(nixl.DRAM_SEG, np.ones((2, 3)))
agent.create_backend("UCX")
agent.create_backend("NOPE")
agent.get_xfer_descs(None)
agent.get_xfer_descs([(1, 2, 3)], "NOPE")
agent.register_memory([(1, 2, 3)], "DRAM")
agent.register_memory([(8, 8, 0, "")])
agent.register_memory([(-8, 8, 0, "")], "DRAM")
agent.register_memory([(0, 8, 0, "")], "OBJ")
agent.deregister_memory([(8, 8, 0, "")])
agent.deserialize_descs(b"")
agent.deserialize_descs(b"gfdescx")
agent.deserialize_descs(b"K\\1)R.")
agent.deserialize_descs(b"]K\\1K\\1s.")
agent.add_remote_agent(None)
agent.add_remote_agent(b"junk")
agent.send_notif("nobody", b"")
agent.send_notif(None, b"")
agent.prep_xfer_dlist("", [(8, 8, 0)], "DRAM")
agent.prep_xfer_dlist("", np.ones((1, 5)), "DRAM")
agent.initialize_xfer("COPY", ours, ours, agent.name)
agent.initialize_xfer("READ", ours, None, agent.name)
agent.make_prepped_xfer("READ", here, [0.0], there, [0])
agent.make_prepped_xfer("READ", here, [1], there, [0])
agent.make_prepped_xfer("READ", there, [0], here, [0])
agent.check_xfer_state(agent.initialize_xfer("READ", ours, ours, agent.name))
"""


def evaluate_lines():
    import json
    import pickle

    from gpuferry import nixl

    agent, data = nixl.nixl_agent("other"), Memory(8192, "cpu", 1)
    registered = agent.register_memory([(data.address, 4096, 0, "")], "DRAM")
    ours = registered.trim()
    names = {**globals(), **locals(), "pickle": pickle}
    names["here"], names["there"] = (agent.prep_xfer_dlist(it, ours) for it in ("", "other"))
    print(hasattr(nixl, "nixlAgent"))
    for line in sys.stdin:  # noqa: F821
        try:
            print(json.dumps({"value": repr(eval(line, names))}))
        except Exception as error:
            print(json.dumps({"classes": [it.__name__ for it in type(error).__mro__]}))


@contextmanager
def other_agent(daemon, released=True):
    """A function that evaluates a line in that agent's process."""
    paths = [os.environ["RELEASE_PATH"]] * released + [os.environ["PYTHONPATH"]]
    env = {"PYTHONPATH": os.pathsep.join(paths), "GPUFERRY_RUN_DIR": daemon.run_dir}
    with child(evaluate_lines, env=env) as process:
        assert process.hear() == str(not released)
        yield lambda line: process.say(line) or json.loads(process.hear())


@pytest.fixture
def old(far_daemon):
    with other_agent(far_daemon) as outcome:

        def value(line):
            it = outcome(line)
            assert "value" in it, (line, it)
            return eval(it["value"])

        yield value


@pytest.fixture
def new(daemon, monkeypatch):
    monkeypatch.setenv("GPUFERRY_RUN_DIR", daemon.run_dir)
    agent = nixl.nixl_agent("new")
    yield agent
    agent._client.close()


@pytest.mark.parametrize(
    ("dump", "load"),
    [("agent.get_serialized_descs", "agent.deserialize_descs"), ("pickle.dumps", "pickle.loads")],
)
def test_each_reads_from_the_other_by_the_descriptors_that_it_is_sent(old, new, device, dump, load):
    names, sink = {"agent": new, "pickle": pickle}, Memory(BLOCK, device)
    large = Memory(64 << 20, device)  # On a GPU, it has rows as further parts.
    large.write(noise(BLOCK, 2))
    register(new, [sink, large])
    new.add_remote_agent(old("agent.get_agent_metadata()"))
    theirs = eval(load, names)(old(f"{dump}(ours)"))
    handle = new.initialize_xfer("READ", descs(new, sink), theirs, "other", b"read")
    assert finish(new, handle) == "DONE"
    assert np.array_equal(sink.read(), noise(8192, 1)[:BLOCK])
    assert eventually(lambda: old("agent.get_new_notifs()")) == {"new": [b"read"]}

    sent = eval(dump, names)(descs(new, large, size=BLOCK))
    old(f"agent.add_remote_agent({new.get_agent_metadata()!r})")
    old(f"agent.transfer(h := agent.initialize_xfer('READ', ours, {load}({sent}), 'new', b'too'))")
    eventually(lambda: old("agent.check_xfer_state(h)") == "DONE")
    assert old("data.read(0, 4096).tobytes()") == noise(BLOCK, 2).tobytes()
    assert eventually(new.get_new_notifs) == {"other": [b"too"]}


def test_memory_that_a_released_agent_registers_again_with_another_size_is_found(old, new):
    register(new, [sink := Memory(BLOCK, "cpu")])
    new.add_remote_agent(old("agent.get_agent_metadata()"))
    old("agent.deregister_memory(registered)")
    row = old("agent.register_memory([(data.address, 2048, 0, '')], 'DRAM').trim()[0]")
    new.add_remote_agent(old("agent.get_agent_metadata()"))
    sides = descs(new, sink, size=2048), new.get_xfer_descs([row], "DRAM")
    handle = new.initialize_xfer("READ", *sides, "other")
    assert finish(new, handle) == "DONE"
    assert np.array_equal(sink.read(0, 2048), noise(8192, 1)[:2048])
    old(f"agent.deregister_memory(agent.get_reg_descs([{(*row, '')}], 'DRAM'))")
    with pytest.raises(nixl.nixlRemoteDisconnectError):
        finish(new, handle)


def test_an_exception_can_be_caught_by_its_released_class(daemon):
    with other_agent(daemon) as then, other_agent(daemon, released=False) as now:
        for line in MISTAKES.strip().splitlines():
            before, after = then(line), now(line)
            assert before.get("classes", [None])[0] in after.get("classes", []), (
                line,
                before,
                after,
            )
        line = "nixl.nixlXferDList(kind=nixl.VRAM_SEG, descs=[(1, 2, 3)])[0]"
        assert then(line) == now(line) == {"value": "(1, 2, 3)"}
