"""A prefill and a decode engine of vLLM itself, joined by its NIXL connectors over the adapter."""

import socket
from contextlib import ExitStack

import numpy as np
import pytest

from tests.adapter.driven import driven, needs
from tests.support.processes import eventually


@pytest.fixture
def start(tmp_path):
    needs("vllm", "test-vllm")

    def start(daemon, connector, role):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        env = {
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        kind = "tests.adapter.vllm_engine:Engine"
        engine = driven(kind, [connector, role], daemon, "vllm", tmp_path / role, **env)
        return stack.enter_context(engine)

    with ExitStack() as stack:
        yield start


def prefilled(prefill, prompts):
    for name, tokens in prompts.items():
        prefill("add", name, tokens, {"do_remote_decode": True})
    eventually(lambda: prompts.keys() <= prefill("step")["finished"].keys())
    state = prefill("step")
    assert set(state["held"]) == prompts.keys()
    return state["finished"]


def serve(prefill, decode, prompts, path):
    """Returns how many bytes had to move."""

    def cache(engine):
        engine("dump", str(path))
        return np.load(path)

    prefill("scramble")
    decode("scramble")
    source, expected, moved = cache(prefill), cache(decode), 0
    made = prefilled(prefill, prompts)
    for name, tokens in prompts.items():
        decode("add", name, tokens, made[name]["transfer"])
    # Prefill frees its blocks on a notification, or else after a lease of 30 s.
    eventually(lambda: [it("step")["held"] for it in (prefill, decode)] == [[], []], 20)
    for name, tokens in prompts.items():
        ended = decode("step")["finished"][name]
        (theirs, _), (ours, loaded) = made[name]["blocks"], ended["blocks"]
        assert (ended["reason"], loaded) == ("length", tokens - 1)
        assert not np.array_equal(expected[ours], source[theirs])
        expected[ours] = source[theirs]
        moved += source[theirs].nbytes
    assert np.array_equal(cache(decode), expected)
    assert np.array_equal(cache(prefill), source)
    return moved


@pytest.mark.parametrize(
    ("connector", "far_daemon"),
    [
        ("gpuferry.integrations.vllm.connector.NixlConnector", "one node"),
        ("NixlConnector", "two nodes"),
        ("NixlPushConnector", "two nodes"),
    ],
    indirect=["far_daemon"],
)
def test_prefill_then_decode(start, daemon, far_daemon, connector, tmp_path):
    prefill = start(far_daemon, connector, "kv_producer")
    decode = start(daemon, connector, "kv_consumer")
    pulling, path = "Push" not in connector, tmp_path / "cache.npy"
    moved = serve(prefill, decode, {"a": 1000, "b": 33, "c": 320}, path)
    moved += serve(prefill, decode, {"d": 7, "e": 1500}, path)

    stats = [it("step")["stats"] for it in ((decode, prefill) if pulling else (prefill, decode))]
    assert sum(stats[0]["bytes_transferred"]) == moved
    assert [0 < seconds < 20 for seconds in stats[0]["transfer_duration"]] == [True] * 5
    for side in stats:
        assert not any(side[name] for name in side if "failed" in name or "expir" in name)

    survivors = [prefill, decode]
    if pulling:
        transfer = prefilled(prefill, {"lost": 100})["lost"]["transfer"]
        survivors.pop(0).process.kill()
        prefill.process.wait()
        decode("add", "lost", 100, transfer)
        assert eventually(lambda: decode("step")["finished"].get("lost"))["reason"] == "error"
        assert decode("step")["stats"]["num_failed_transfers"] == [1]
        survivors.append(prefill := start(far_daemon, connector, "kv_producer"))
        serve(prefill, decode, {"f": 200}, path)

    for engine in survivors:
        engine("shutdown")
        engine.process.stdin.close()
    assert [engine.process.wait(30) for engine in survivors] == [0, 0]
