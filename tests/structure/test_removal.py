"""A feature's folders can be deleted. Transfers and all other features then work as before."""

import os

import numpy as np
import pytest

import gpuferry
from gpuferry._shared import compact, ring
from gpuferry._shared.framing import framed
from gpuferry.errors import decode
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request, Response
from tests.conftest import checked_daemon
from tests.structure.removal import FEATURES, copy_without
from tests.support.hardware import noise
from tests.support.nodes import Restartable
from tests.support.raw import Raw, memfd

SHAPE = 64, 16 << 10
#: One small piece, a few rows, and enough for windows.
INDICES = 3, np.array([9, 2, 40]), slice(None)


def filled(client, seed, device="cpu"):
    region = client.allocate(SHAPE, device=device)
    region.write(noise(SHAPE, seed).tobytes())
    return region


def contents(region):
    return np.frombuffer(region.read(), "uint8").reshape(SHAPE)


def check_puts_and_gets(ferry, owner, device):
    with filled(ferry, 1, device) as mine, filled(owner, 2, device) as owned:
        theirs, expected = ferry.open(owned.share(write=True)), contents(owned).copy()
        for seed, index in enumerate(INDICES, start=3):
            mine.write((sent := noise(SHAPE, seed)).tobytes())
            ferry.put(mine[index], theirs[index]).wait()
            expected[index] = sent[index]
            assert np.array_equal(contents(owned), expected)
            mine.write(bytes(sent.nbytes))
            ferry.get(theirs[index], mine[index]).wait()
            assert np.array_equal(contents(mine)[index], sent[index])
        ferry.put(mine, theirs, notify=b"done").wait()
        assert owned.receive(10) == b"done"


# One use of each feature. Where the client library would hide its absence, `Raw` asks.


def leases(here, ferry, owner, folder):
    mine, owned = filled(ferry, 1), filled(owner, 2)
    lease = owned[np.array([5, 1])].lease(write=True)
    ferry.put(mine[np.array([0, 7])], lease.token).wait()
    lease.wait(10)
    assert np.array_equal(contents(owned)[[5, 1]], contents(mine)[[0, 7]])


def restarts(here, ferry, owner, folder):
    with gpuferry.connect(here.run_dir, reconnect=5) as lasting:
        mine, copy = filled(lasting, 1), filled(owner, 2)
        owner.get(mine.share(), copy).wait()
        assert np.array_equal(contents(copy), contents(mine))


def prepared(here, ferry, owner, folder):
    with Raw(here) as raw:
        sides = {
            "sources": [{"region": raw.allocate(8)}],
            "destinations": [{"region": raw.allocate(8)}],
        }
        raw.call(prepare={"put": True, "transfer": sides})
    mine, owned = filled(ferry, 1), filled(owner, 2)
    with ferry.prepare_put(mine[::2], ferry.open(owned.share(write=True))[::2]) as repeated:
        for _ in range(3):
            repeated.start().wait()
    assert np.array_equal(contents(owned)[::2], contents(mine)[::2])


def shared_ring(here, ferry, owner, folder):
    with Raw(here) as raw, memfd(ring.SIZE) as file:
        raw.call([file.fileno()], deposit={"bundle": 1, "count": 1})
        raw.call(share_ring={"bundle": 1})


def kept_regions(here, ferry, owner, folder):
    filled(ferry, 1).keep("model")
    assert np.array_equal(contents(ferry.kept("model")), noise(SHAPE, 1))


def files(here, ferry, owner, folder):
    region = ferry.allocate_like({"rows": noise(SHAPE, 1)})
    region.write(noise(SHAPE, 1).tobytes())
    ferry.save_checkpoint(region, path := folder / "model.safetensors").wait()
    assert np.array_equal(contents(ferry.open_checkpoint(path)), noise(SHAPE, 1))


USES = {use.__name__: use for use in (leases, restarts, prepared, kept_regions, files)}
USES |= {"ring": shared_ring} if ring.SUPPORTED else {}


@pytest.fixture
def remove(tmp_path, monkeypatch):
    def remove(features):
        copy_without(features, tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return remove


@pytest.mark.parametrize("removed", FEATURES)
def test_without_one_feature(removed, remove, tmp_path):
    remove([removed])
    settings = {"transports": "local,tcp", "eager_bytes": 64 << 10}
    with (
        checked_daemon(**settings) as here,
        checked_daemon(**settings) as there,
        here.connect() as ferry,
        here.connect() as neighbour,
        there.connect() as owner,
    ):
        for other in neighbour, owner:
            check_puts_and_gets(ferry, other, "cpu")
            check_puts_and_gets(ferry, other, "cuda:0")
        for feature, use in USES.items():
            if feature == removed:
                with pytest.raises(gpuferry.Unsupported):
                    use(here, ferry, owner, tmp_path)
            else:
                use(here, ferry, owner, tmp_path)


@pytest.mark.parametrize("removed", [it for it in FEATURES if it != "restarts"])
def test_the_other_features_outlast_a_restart(removed, remove):
    remove([removed])
    with Restartable() as node, node.connect() as ferry, node.connect() as owner:
        mine, owned, rows = filled(ferry, 1), filled(owner, 2), np.array([5, 1])
        theirs = ferry.open(owned.share(write=True))
        # Without that feature, the client library makes each start a plain put.
        repeated = ferry.prepare_put(mine[8::2], theirs[8::2])
        lease = None if removed == "leases" else owned[rows].lease(write=True)
        if removed != "kept_regions":
            owned.keep("model")

        node.restart()

        repeated.start().wait(10)
        assert np.array_equal(contents(owned)[8::2], contents(mine)[8::2])
        if lease:
            ferry.put(mine[rows], lease.token).wait(10)
            lease.wait(10)
            assert np.array_equal(contents(owned)[rows], contents(mine)[rows])
        if removed != "kept_regions":
            assert np.array_equal(contents(ferry.kept("model")), contents(owned))


def test_with_all_features_no_call_is_left_unserved(daemon):
    """A call that nothing has plugged in is refused, and so would not stop the daemon's start."""
    calls = {it.name for it in Request.DESCRIPTOR.oneofs_by_name["call"].fields}
    refusals = {}
    # These only ever come on a connection that has no client.
    for call in sorted(calls - {"attach", "serve", "served", "fetch"}):
        with Raw(daemon, push=True) as raw:
            try:
                raw.call(**{call: {}})
            except gpuferry.Error as error:
                refusals[call] = str(error)
    assert not [call for call, words in refusals.items() if "no such call" in words]


def test_without_any_the_daemon_offers_none_and_refuses_each_itself(remove):
    remove(list(FEATURES))
    with checked_daemon() as here, checked_daemon() as there, Raw(here, attach=False) as raw:
        with here.connect() as ferry, there.connect() as owner:
            check_puts_and_gets(ferry, ferry, "cuda:0")
            check_puts_and_gets(ferry, owner, "cuda:0")
        it = pb.AttachResponse.FromString(raw.call(attach={"push": True})).welcome
        assert not any([it.leases, it.restores, it.prepares, it.takes_ring, it.keeps, it.files])
        for call in "lease", "hold", "restore", "prepare", "release", "keep", "kept", "drop":
            with pytest.raises(gpuferry.Unsupported):
                raw.call(**{call: {}})
        with pytest.raises(gpuferry.Unsupported):
            raw.call(put={"transfer": {"id": 1, "prepared": 1}})
        raw.sock.sendall(
            framed(compact.HEAD.pack(compact.DESCRIBED, 2) + compact.prepared_description(1))
        )
        (outcome,) = Response.FromString(raw.frame()).news.outcomes
        assert isinstance(decode(outcome.error), gpuferry.Unsupported)
        with memfd(8) as file, pytest.raises(gpuferry.Unsupported):
            raw.register({"file": {"size": 8}}, {"shape": [8]}, descriptors=[file.fileno()])
