"""Transfers that travel with their request, and payloads that travel as sealed records."""

import itertools
import time

import numpy as np
import pytest

import gpuferry
from gpuferry._shared import ring
from gpuferryd.transports.records import TAG_BYTES, Ciphers, Forged
from tests.support.certificates import Authority
from tests.support.hardware import fault, noise, standin_only
from tests.support.nodes import nodes
from tests.support.processes import eventually

LARGEST = 8 << 20


@pytest.fixture(params=["clear", "tls", "encrypted"])
def security(request, tmp_path):
    if request.param == "clear":
        return {}
    return {"encrypt_payloads": request.param == "encrypted", **Authority().issue(tmp_path)}


def test_up_to_eight_mib_need_no_payload_socket(device, security):
    with nodes(device, LARGEST + 1, eager_bytes=LARGEST, **security) as world:
        ferry, mine, theirs = world.ferry, world.mine, world.theirs
        ferry.put(mine, theirs).wait()
        world.proxy.stalled = {"payload"}
        offsets = np.arange(40)[::-1] * 100_000
        selections = [
            *(lambda it, size=size: it[1 : 1 + size] for size in (1, 32 << 10, 32769, LARGEST)),
            lambda it: it.spans(offsets[:9], 30_000),
            lambda it: it.spans(offsets, 3000),
        ]
        for seed, select in enumerate(selections):
            world.source.write(noise(world.size, seed))
            world.destination.write(np.zeros(world.size, np.uint8))
            sent = ferry.put(select(mine), select(theirs)).wait(20)
            arrived = world.destination.read()
            assert (sent.path, np.count_nonzero(arrived)) == ("eager", sent.nbytes)
            assert np.array_equal(arrived, world.source.read() * (arrived > 0))
            for notify in None, b"read":
                world.source.write(np.zeros(world.size, np.uint8))
                assert (
                    ferry.get(select(theirs), select(mine), notify=notify).wait(20).path == "eager"
                )
                assert np.array_equal(world.source.read(), arrived)
            assert world.owner.notifications() == [b"read"]
        assert "no RDMA" in sent.reason


def test_a_put_that_the_flag_reports_still_says_why_it_was_not_faster(monkeypatch):
    monkeypatch.setattr("gpuferry._session.connection._SPIN_SECONDS", 5)
    with nodes("cuda:0", 64 << 10, eager_bytes=LARGEST) as world:
        words, seeds = world.ferry._session.connection.carrier.ring.words, itertools.count()

        def flagged():
            world.source.write(data := noise(world.size, next(seeds)))
            transfer = world.ferry.put(world.mine, world.theirs)
            receipt = transfer.wait(20)
            assert np.array_equal(world.destination.read(), data)
            assert receipt.nbytes == world.size
            assert "no RDMA" in receipt.reason
            return words[ring.FINISHED] == words[ring.LAUNCHED] == transfer.number

        for _ in range(20):  # The ring is pinned in the background, and only then has a flag.
            eventually(flagged)


def test_many_at_once_all_arrive(device):
    with nodes(device, 64 << 20, eager_bytes=LARGEST) as world:
        edges = np.unique([0, world.size, *np.random.default_rng(0).integers(world.size, size=150)])
        slices = map(slice, edges[:-1], edges[1:])
        transfers = [world.ferry.put(world.mine[it], world.theirs[it]) for it in slices]
        assert "eager" in {transfer.wait(30).path for transfer in transfers}
        assert np.array_equal(world.source.read(), world.destination.read())
        assert not any(pool.used_bytes for pool in world.owner.status().staging)


@standin_only
@pytest.mark.parametrize("ending", [None, "cancel", "revoke", "cut"])
def test_a_get_notifies_only_once_its_bytes_have_landed(ending):
    with nodes("cuda:0", 100_000, eager_bytes=LARGEST) as world:
        for _ in range(2):
            world.ferry.get(world.theirs, world.mine).wait()
        with fault(world.here, "stall"):
            transfer = world.ferry.get(world.theirs, world.mine, notify=b"free")
            with pytest.raises(TimeoutError):
                world.owned.receive(0.3)
            if ending == "revoke":
                world.owned.revoke(world.token)
            transfer.cancel() if ending == "cancel" else None
            world.proxy.cut("messages") if ending == "cut" else None
            time.sleep(0.2)
            assert not transfer.done()
        errors = {"cancel": gpuferry.Cancelled, "revoke": gpuferry.AccessDenied}
        if ending:
            with pytest.raises(errors.get(ending, gpuferry.Unavailable)):
                transfer.wait(5)
        else:
            transfer.wait(5)
        time.sleep(0.1)
        assert world.owner.notifications() == ([] if ending else [b"free"])


def test_a_payload_that_is_half_way_when_its_token_is_revoked_never_lands(device):
    with nodes(device, 4 << 20, eager_bytes=LARGEST) as world:
        proxy = world.proxy
        world.ferry.put(world.mine[:1], world.theirs[:1]).wait()
        proxy.recording = []
        proxy.gates["messages"] = lambda: sum(map(len, proxy.recording)) > 1 << 20
        transfer = world.ferry.put(world.mine, world.theirs)
        eventually(proxy.gates["messages"])
        world.owned.revoke(world.token)
        proxy.gates.clear()
        with pytest.raises(gpuferry.AccessDenied):
            transfer.wait(5)
        assert not world.destination.read()[1:].any()


@pytest.mark.parametrize("size", [200_000, 12 << 20], ids=["eager", "windows"])
@pytest.mark.parametrize("attack", ["change", "replay"])
def test_a_forged_record_fails_its_transfer_before_it_lands(tmp_path, device, size, attack):
    settings = {"encrypt_payloads": True, "tcp_sockets": 1, **Authority().issue(tmp_path)}
    with nodes(device, size, eager_bytes=LARGEST, **settings) as world:
        earlier = bytearray()

        def record(data):
            earlier.extend(data)
            return data

        def forge(data):
            if len(data) < 1000:
                return data
            world.proxy.alter = bytes
            if attack == "change":
                return data[:-1] + bytes([data[-1] ^ 1])
            # Its header stays, and the rest is what the same socket carried for the last transfer.
            return data[:12] + earlier[12 : len(data)]

        world.proxy.alter = lambda data: record(data) if len(data) >= 1000 else data
        world.ferry.put(world.mine, world.theirs).wait()
        # Not zeros, which are what the cipher leaves where it has failed to open a record.
        world.destination.write(before := noise(size, 2))
        world.proxy.alter = forge
        with pytest.raises(gpuferry.Unavailable):
            world.ferry.put(world.mine, world.theirs).wait(10)
        assert np.array_equal(world.destination.read(), before)
        world.ferry.put(world.mine, world.theirs).wait(10)
        assert np.array_equal(world.source.read(), world.destination.read())


def test_a_record_opens_only_in_its_place(monkeypatch):
    monkeypatch.setattr("gpuferryd.transports.records._RECORDS_PER_KEY", 2)

    def ends(handshake=b"one socket"):
        return [Ciphers.derive(b"secret", handshake, dialled) for dialled in (True, False)]

    (dialer, owner), clear = ends(), memoryview(bytearray(4))
    room = [memoryview(bytearray(4 + TAG_BYTES)) for _ in range(5)]
    records = [dialer.outward.seal(b"head", b"same", it).tobytes() for it in room]
    assert len(set(records)) == 5
    for record in records:
        owner.inward.open(b"head", record, clear)
        assert clear == b"same"
    for cipher, header, record in (
        (ends()[1].inward, b"head", records[1]),
        (ends()[1].inward, b"HEAD", records[0]),
        (ends()[0].inward, b"head", records[0]),
        (ends(b"another socket")[1].inward, b"head", records[0]),
    ):
        with pytest.raises(Forged):
            cipher.open(header, record, clear)


@standin_only
def test_a_refusal_that_follows_a_payload_leaves_the_link_whole(security):
    with nodes("cuda:0", 100_000, eager_bytes=LARGEST, **security) as world:
        world.ferry.get(world.theirs, world.mine).wait()
        with fault(world.here, "stall"):
            transfer = world.ferry.get(world.theirs, world.mine, notify=b"free")
            time.sleep(0.3)
            world.owned.revoke(world.token)
        with pytest.raises(gpuferry.AccessDenied):
            transfer.wait(5)
        assert world.ferry.get(world.ferry.open(world.owned.share()), world.mine).wait(5).nbytes
        assert "link ended" not in world.here.log()


@pytest.mark.parametrize("kind", ["put", "get", "get that notifies"])
def test_payloads_that_were_given_up_do_not_pile_up_on_a_slow_link(kind):
    with nodes(size=LARGEST, eager_bytes=LARGEST) as world:
        ferry, mine, theirs = world.ferry, world.mine, world.theirs
        ferry.put(mine[:1], theirs[:1]).wait()
        start, sides = (ferry.put, (mine, theirs)) if kind == "put" else (ferry.get, (theirs, mine))
        notify = b"free" if "notifies" in kind else None
        world.proxy.alter = lambda data: time.sleep(len(data) / 2e6) or data
        for _ in range(6):
            for transfer in [start(*sides, notify=notify, timeout=0.05) for _ in range(2)]:
                with pytest.raises(gpuferry.DeadlineExceeded):
                    transfer.wait(10)
        world.proxy.alter = bytes
        eventually(lambda: ferry.put(mine, theirs).wait(20).path == "eager")
        assert "link ended" not in world.here.log()
