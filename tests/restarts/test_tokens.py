"""Tokens last as long as their owner does, and no longer."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import gpuferry
from gpuferry._session.session import Session
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request
from tests.support.processes import child, eventually, metric


def an_owner(run_dir, seconds):
    array = np.zeros((4, 8), "uint8")
    region = gpuferry.connect(run_dir, reconnect=seconds).register(array)
    print(region.share(write=True))
    for _ in iter(input, "stop"):
        print(region.receive(10).decode(), array.sum())


@pytest.fixture(params=["one node", "two nodes"])
def holders_node(request, node):
    return node if request.param == "one node" else request.getfixturevalue("far_node")


@contextmanager
def late_owner(node, seconds=60):
    """A process that is frozen across a restart of its daemon."""
    with child(an_owner, node.run_dir, seconds) as process:
        process.token = process.hear()
        process.send_signal(signal.SIGSTOP)
        yield process


def test_a_holder_that_comes_first_waits_for_the_owner(node, holders_node):
    with late_owner(node) as owner, holders_node.connect() as ferry:
        theirs, mine = ferry.open(owner.token), ferry.register(np.ones((4, 8), "uint8"))
        prepared = ferry.prepare_put(mine[3], theirs[3])
        node.restart(signal.SIGKILL)
        ferry.status()
        with holders_node.connect(reconnect=0) as newcomer, ThreadPoolExecutor() as threads:
            transfers = [
                ferry.put(mine[0], theirs[0]),
                ferry.put(mine[[1, 2]], theirs[[1, 2]]),
                prepared.start(),
            ]
            calls = [
                threads.submit(newcomer.open, owner.token),
                threads.submit(ferry.prepare_get, theirs, mine),
            ]
            eventually(lambda: metric(holders_node, "gpuferry_awaiting_owners") >= 5)
            with pytest.raises(gpuferry.DeadlineExceeded, match="owner has not come back"):
                ferry.put(mine, theirs, timeout=0.5).wait()
            owner.send_signal(signal.SIGCONT)
            assert [transfer.wait().nbytes for transfer in transfers] == [8, 16, 8]
            assert calls[0].result().parts == theirs.parts
            assert calls[1].result().start().wait().nbytes == 32
        theirs.notify(b"sum")
        owner.say()
        assert owner.hear() == "sum 32"


def test_a_holder_learns_within_its_own_timeout_that_the_owner_is_not_back(node, holders_node):
    with late_owner(node) as owner:
        node.restart(signal.SIGKILL)
        with (
            holders_node.connect(timeout=3) as ferry,
            pytest.raises(gpuferry.Unavailable, match="owner has not come back"),
        ):
            ferry.open(owner.token)


def test_nobody_waits_longer_than_the_owner_would(node, holders_node):
    with late_owner(node, seconds=1) as owner:
        node.restart(signal.SIGKILL)
        with (
            holders_node.connect(timeout=3600) as ferry,
            pytest.raises((gpuferry.NotFound, gpuferry.Unavailable), match="owner"),
        ):
            ferry.open(owner.token)


def test_nobody_waits_for_an_owner_that_has_died(node, holders_node):
    with late_owner(node, seconds=3600) as owner, holders_node.connect() as ferry:
        owner.kill()
        with node.connect(reconnect=0) as watcher:
            eventually(lambda: not any(it.regions for it in watcher.status().clients))
        with pytest.raises(gpuferry.NotFound, match="owner has gone"):
            ferry.open(owner.token)


def test_waiting_for_an_owner_goes_on_across_the_holders_own_restart(node, holders_node):
    with late_owner(node) as owner, holders_node.connect() as ferry:
        theirs, mine = ferry.open(owner.token), ferry.register(np.ones((4, 8), "uint8"))
        node.restart(signal.SIGKILL)
        ferry.status()
        transfer = ferry.put(mine, theirs, notify=b"sum")
        eventually(lambda: metric(holders_node, "gpuferry_awaiting_owners"))
        holders_node.restart()
        owner.send_signal(signal.SIGCONT)
        transfer.wait()
        owner.say()
        assert owner.hear() == "sum 32"


def test_dead_tokens_stay_dead(node, how):
    with node.connect() as owner, ThreadPoolExecutor() as threads:
        region, closed, closed_meanwhile = (owner.allocate(1) for _ in range(3))
        live, revoked, revoked_meanwhile = (region.share() for _ in range(3))
        expiring, lasting = region.share(ttl=0.5), region.share(ttl=3600)
        orphans = closed.share(), closed_meanwhile.share()
        region.revoke(revoked)
        closed.close()
        node.stop(how)
        eventually(lambda: owner._session.reconnecting.away)
        calls = (
            threads.submit(region.revoke, revoked_meanwhile),
            threads.submit(closed_meanwhile.close),
        )
        time.sleep(0.5)
        node.start()
        for call in calls:
            call.result()
        for _ in range(2):
            with node.connect(reconnect=0) as ferry:
                assert ferry.open(live).parts == ferry.open(lasting).parts
                for token in revoked, revoked_meanwhile, expiring:
                    with pytest.raises(gpuferry.AccessDenied, match="revoked or has expired"):
                        ferry.open(token)
                for token in orphans:
                    with pytest.raises(gpuferry.NotFound, match="closed"):
                        ferry.open(token)
            node.restart(how)


def test_a_token_keeps_its_rights_and_its_end(node):
    with node.connect() as ferry:
        region, mine = ferry.allocate(1), ferry.allocate(1)
        to_read, expires = ferry.open(region.share(ttl=5)), time.monotonic() + 5
        node.restart()
        with pytest.raises(gpuferry.AccessDenied):
            ferry.put(mine, to_read).wait()
        time.sleep(max(0, expires + 0.5 - time.monotonic()))
        with pytest.raises(gpuferry.AccessDenied, match="expired"):
            ferry.get(to_read, mine).wait()


def test_tokens_work_on_their_node_though_its_address_has_changed(node):
    with node.connect() as ferry, node.connect() as owner:
        theirs = ferry.open(owner.register(np.ones(4, "uint8")).share())
        for _ in range(2):
            node.restart(listen="127.0.0.1:0")
            ferry.get(theirs, mine := ferry.allocate(4)).wait()
            assert mine.read() == b"\1" * 4


@contextmanager
def returning(node, key, number):
    """A client that claims to have had an empty region with this number."""
    session = Session(node.run_dir, 10, None, pb.Identity(key=key, seconds=60, returning=True))
    try:
        session.ask(Request(register=pb.RegisterRequest(region=number)))
        yield session
    finally:
        session.disconnect()


def restore(session, token, share):
    session.ask(Request(restore=pb.RestoreRequest(tokens=[{"token": token, "share": share}])))


@pytest.mark.parametrize("forged", ["key", "rights", "region", "nothing"])
def test_only_its_maker_brings_a_token_back_and_only_as_it_was(node, forged):
    with node.connect() as owner:
        token = (region := owner.allocate(1)).share()
        key = owner._session._identity.key
        share = owner._session.reconnecting.record.regions[region.number].tokens[token].request
    node.restart()
    share.write, share.region = forged == "rights", share.region ^ (forged == "region")
    with returning(node, os.urandom(32) if forged == "key" else key, share.region) as session:
        if forged == "nothing":
            restore(session, token, share)
            assert gpuferry.Client(session).open(token).parts == ()
        else:
            with pytest.raises(gpuferry.AccessDenied, match="did not make it"):
                restore(session, token, share)


def test_a_revoke_that_overtakes_the_restoring_holds(node):
    with node.connect() as owner:
        token = (region := owner.allocate(1)).share()
        key = owner._session._identity.key
        share = owner._session.reconnecting.record.regions[region.number].tokens[token].request
    node.restart()
    with returning(node, key, share.region) as session:
        session.ask(Request(revoke=pb.RevokeRequest(region=share.region, token=token)))
        restore(session, token, share)
        with pytest.raises(gpuferry.AccessDenied, match="revoked"):
            gpuferry.Client(session).open(token)


def test_only_a_returning_client_chooses_numbers(ferry):
    with pytest.raises(gpuferry.InvalidRequest, match="has returned"):
        ferry._session.ask(Request(register=pb.RegisterRequest(region=1 << 59)))
    with pytest.raises(gpuferry.InvalidRequest, match="has returned"):
        ferry._session.ask(Request(prepare=pb.PrepareRequest(prepared=1 << 59)))
