"""Today's code and the last release, in each mix of client, near daemon and far daemon."""

import itertools
import os
import time
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest

import gpuferry
from gpuferry import nixl
from tests.conftest import checked_daemon, target
from tests.support.certificates import Authority
from tests.support.hardware import busy_stream, memory, noise, on_gpu
from tests.support.nodes import Restartable, free_address
from tests.support.processes import run_child
from tests.support.proxy import Proxy

pytestmark = pytest.mark.skipif("RELEASE_PATH" not in os.environ, reason="run `make test-releases`")
AGES = "released", "today"


def environment(age):
    first = [os.environ["RELEASE_PATH"]] * (age == "released")
    return {"PYTHONPATH": os.pathsep.join([*first, os.environ["PYTHONPATH"]])}


@pytest.fixture(scope="module")
def daemons():
    """Two of each age."""
    with ExitStack() as stack:
        started = {}
        for age, end in itertools.product(AGES, ("near", "far")):
            with mock.patch.dict(os.environ, environment(age)):
                started[age, end] = stack.enter_context(checked_daemon(api_listen="127.0.0.1:0"))
            with open(f"/proc/{started[age, end].pid}/environ") as file:
                assert (f"PYTHONPATH={os.environ['RELEASE_PATH']}" in file.read()) == (
                    age != "today"
                )
        yield started


def a_bit_of_everything(near, far):
    from itertools import product

    print(gpuferry.__file__)
    shape, random = (600, 16_000), np.random.default_rng(0)
    size, kinds = shape[0] * shape[1], ["cuda:0"] if "://" in near else ["plain", "cpu", "cuda:0"]
    with gpuferry.connect(near) as ferry, gpuferry.connect(far) as owner:
        for seed, (here, there) in enumerate(product(kinds, ["plain", "cpu", "cuda:0"])):
            ours, others = memory(here, size), memory(there, size)
            ours.write(noise(size, seed))
            mine, owned = ferry.register(ours.view(shape)), owner.register(others.view(shape))
            theirs = ferry.open(token := owned.share(write=True))
            model, far_model = ours.read().reshape(shape), others.read().reshape(shape)
            shuffled = random.permutation(600), random.permutation(600)
            for reads, writes in (3, 5), (np.s_[:9, :7], np.s_[9:18, 1:8]), shuffled, (..., ...):
                sent = ferry.put(mine[reads], theirs[writes], notify=b"sent")
                ferry.get(theirs[reads], mine[writes], after=[sent]).wait()
                far_model[writes] = model[reads]
                model[writes] = far_model[reads]
                assert owned.receive(5) == b"sent"
                assert np.array_equal(ours.read(), model.ravel())
                assert np.array_equal(others.read(), far_model.ravel())
            if hasattr(ferry, "prepare_put"):
                for reads, writes in ([4, 2], [7, 599]), shuffled:
                    with ferry.prepare_put(mine[reads], theirs[writes]) as prepared:
                        assert prepared.start().wait().nbytes == model[reads].nbytes
                        prepared.start(notify=b"again").wait()
                    far_model[writes] = model[reads]
                    assert owned.receive(5) == b"again"
                    assert np.array_equal(others.read(), far_model.ravel())
            for rows in [9, 3], [1, 8], [5, 0]:
                ferry.put(mine[rows], theirs[rows]).wait()
                ferry.get(theirs[rows], mine[rows], notify=b"read").wait()
                far_model[rows] = model[rows]
                assert owned.receive(5) == b"read"
                assert np.array_equal(others.read(), far_model.ravel())
            with busy_stream() as (stream, finish):
                cancelled, held = (ferry.put(mine, theirs, stream=stream) for _ in range(2))
                held.wait_on(side := int(on_gpu("create_stream", False)))
                cancelled.cancel()
                with pytest.raises(gpuferry.Cancelled):
                    cancelled.wait(5)
                finish()
                on_gpu("synchronize", side)
            assert held.wait(5).nbytes == size
            with pytest.raises(gpuferry.InvalidRequest):
                ferry.put(mine[[0, 1]], theirs[[0, 600]]).wait()
            theirs.notify(b"alone")
            assert owned.receive(5) == b"alone"
            owned.revoke(token)
            with pytest.raises(gpuferry.AccessDenied):
                ferry.put(mine, theirs).wait()
            mine.close(), owned.close()
        # A request and an offer that are too large for a frame's own buffer.
        rows, mine = random.permutation(200_000), ferry.allocate(200_000)
        mine.write(data := noise(200_000, 1))
        owned = owner.allocate(200_000)
        ferry.put(mine[rows], ferry.open(owned.share(write=True))[rows]).wait()
        assert owned.read() == data.tobytes()


@pytest.mark.parametrize(
    ("client", "near", "far"),
    [mix for mix in itertools.product(AGES, AGES, (*AGES, "the same")) if "released" in mix],
)
def test_each_mix_works(daemons, carrier, client, near, far):
    here = daemons[near, "near"]
    there = daemons.get((far, "far"), here)
    where = target(here, carrier), there.run_dir
    used = run_child(a_bit_of_everything, *where, env=environment(client))
    assert used.startswith(os.environ["RELEASE_PATH"]) == (client == "released")


@pytest.mark.parametrize("ages", [AGES, AGES[::-1]], ids="-to-".join)
def test_payloads_are_encrypted_between_releases(tmp_path, ages):
    settings, data = Authority().issue(tmp_path), noise(12 << 20, 1).tobytes()
    with ExitStack() as stack:
        proxy = stack.enter_context(Proxy())
        proxy.upstream, proxy.recording, clients = free_address(), [], []
        far = {"listen": proxy.upstream, "advertise": proxy.address}
        for age, own in zip(ages, ({"encrypt_payloads": True}, far), strict=True):
            with mock.patch.dict(os.environ, environment(age)):
                daemon = stack.enter_context(checked_daemon(**settings, **own))
            clients.append(stack.enter_context(daemon.connect()))
        mine, owned = (client.allocate(len(data)) for client in clients)
        mine.write(data)
        theirs = clients[0].open(owned.share(write=True))
        for some in np.s_[:100_000], np.s_[100_000:]:
            clients[0].put(mine[some], theirs[some]).wait()
        assert owned.read() == data
        seen = b"".join(proxy.recording)
        assert len(seen) > len(data)
        assert data[:20] not in seen
        assert data[-20:] not in seen


def test_an_idle_clients_pings_offend_no_daemon(daemons):
    """gRPC's default is to hang up at the third ping that comes too soon."""
    with ExitStack() as stack:
        regions = []
        for age in AGES:
            with daemons[age, "near"].connect() as local:
                where = f"grpc://{local.status().api_address}"
            regions.append(stack.enter_context(gpuferry.connect(where)).allocate(1))
        time.sleep(55)
        assert [region.read() for region in regions] == [b"\0"] * 2


def test_what_the_released_daemon_lacks_is_named(daemons, monkeypatch):
    old = daemons["released", "near"]
    with pytest.raises(gpuferry.Unsupported, match="reconnect"):
        gpuferry.connect(old.run_dir, reconnect=1)
    with old.connect() as ferry:
        region = ferry.allocate_like([np.empty(2), np.empty(3)], "cuda:0")
        assert region.read(1) == bytes(24)
        for call in region.keep, ferry.kept, ferry.drop:
            with pytest.raises(gpuferry.Unsupported, match="no kept regions"):
                call("model")
        for call, lack in (region.lease, "has no leases"), (ferry.transfers, "lists no transfers"):
            with pytest.raises(gpuferry.Unsupported, match=lack):
                call()
    monkeypatch.setenv("GPUFERRY_RUN_DIR", old.run_dir)
    nixl.nixl_agent("with no reconnect")._client.close()


def test_a_released_daemon_uses_a_token_across_its_owners_restart(daemons):
    with (
        Restartable() as node,
        node.connect() as owner,
        daemons["released", "near"].connect() as ferry,
    ):
        (owned := owner.allocate(2)).write(b"ok")
        theirs = ferry.open(owned.share())
        for _ in range(2):
            ferry.get(theirs, mine := ferry.allocate(2)).wait()
            assert mine.read() == b"ok"
            node.restart()
            owner.status()


def puts_to_leases(run_dir, *tokens):
    with gpuferry.connect(run_dir) as ferry:
        mine = ferry.register([np.full((2, 4), 7, "uint8")])
        for token, whole in zip(tokens, (True, False), strict=True):
            theirs = ferry.open(token)
            ferry.put(*((mine, theirs) if whole else (mine.part(0), theirs.part(0)))).wait()


@pytest.mark.parametrize(("client", "near"), [AGES, AGES[::-1], AGES[:1] * 2])
def test_the_released_code_can_hold_a_lease(daemons, client, near):
    with daemons["today", "far"].connect() as owner:
        owned = owner.register(blocks := np.zeros((6, 4), "uint8"))
        leases = [owned[rows].lease(write=True) for rows in ([4, 1], np.s_[2:4])]
        tokens = [lease.token for lease in leases]
        run_child(puts_to_leases, daemons[near, "near"].run_dir, *tokens, env=environment(client))
        assert [lease.wait(5) for lease in leases] == [None] * 2
        assert blocks.sum(1).tolist() == [0, 28, 28, 28, 28, 0]


@pytest.mark.parametrize("ages", [AGES, AGES[::-1]], ids="-to-".join)
def test_a_token_needs_no_opening_between_releases(daemons, ages):
    with daemons[ages[0], "near"].connect() as ferry, daemons[ages[1], "far"].connect() as owner:
        (mine := ferry.allocate((3, 2))).write(b"abcdef")
        for _ in range(2):
            owned = owner.allocate((2, 2))
            ferry.put(mine[[2, 0]], owned.share(write=True), label="ignored").wait()
            assert owned.read() == b"efab"


def test_a_downgrade_ends_a_reconnecting_client_and_says_why():
    with Restartable() as node, node.connect() as ferry:
        with mock.patch.dict(os.environ, environment("released")):
            node.restart()
        with pytest.raises(gpuferry.Unavailable, match=r"release.*lacks it"):
            ferry.status()


def test_a_released_daemon_cannot_open_a_checkpoint_but_can_read_one(daemons, tmp_path):
    path = tmp_path / "model.safetensors"
    with daemons["today", "far"].connect() as owner, daemons["released", "near"].connect() as ferry:
        owner.save_checkpoint(owner.register({"w": (values := noise(20 << 20, 1))}), path).wait()
        mine, token = (
            ferry.register({"w": (found := values * 0)}),
            owner.open_checkpoint(path).share(),
        )
        ferry.get(ferry.open(token), mine).wait()
        assert np.array_equal(found, values)
        for call in (
            lambda: ferry.open_checkpoint(path),
            lambda: ferry.save_checkpoint(mine, path),
            lambda: ferry.get(token, mine, missing="skip"),
        ):
            with pytest.raises(gpuferry.Unsupported, match=r"release.*lacks it"):
                call()
