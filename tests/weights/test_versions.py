"""A subscriber gets one version, whole, whatever the others do."""

import asyncio
import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gpuferry
from gpuferry.weights import Publisher, Subscriber, _subscription, _tracker, aio
from tests.conftest import checked_daemon
from tests.support.nodes import Restartable
from tests.support.processes import child, eventually, run_child


def model(names="ab", size=1 << 18):
    return {name: np.zeros(size, "int32") for name in names}


def step(publisher, tensors, version):
    for tensor in tensors.values():
        tensor[:] = version
    publisher.publish(version)
    for tensor in tensors.values():
        tensor[:] = -1


def values(tensors):
    return {int(value) for it in tensors.values() for value in np.unique(it)}


def kept_bytes(ferry):
    return sum(it.nbytes for it in ferry.regions().regions if it.name.startswith("weights/"))


def test_apply_gives_what_wait_returned_however_far_the_trainer_has_gone(publish_from, subscribe):
    publisher = publish_from(trained := model())
    models = [model() for _ in range(2)]
    slow, quick = (subscribe(publisher.token, it) for it in models)
    step(publisher, trained, 1)
    assert (slow.wait(30), values(models[0])) == (1, {0})
    for version in range(2, 7):
        step(publisher, trained, version)
        assert (quick.wait(30), quick.apply(), values(models[1])) == (version, version, {version})
    assert (slow.apply(), values(models[0])) == (1, {1})
    assert (slow.wait(30), slow.apply(), values(models[0])) == (6, 6, {6})


def test_a_version_exists_once_every_publisher_has_published_it(publish_from, subscribe):
    shares, served = [model(name) for name in "abc"], model("ab")
    publishers = [publish_from(it) for it in shares]
    subscriber = subscribe([it.token for it in publishers], served)
    for publisher, share in zip(publishers, shares, strict=True):
        with pytest.raises(TimeoutError, match="no newer version has been published yet"):
            subscriber.wait(0.1)
        step(publisher, share, 0)
        step(publisher, share, 5 + (share is shares[0]))
    assert (subscriber.wait(30), subscriber.apply(), values(served)) == (0, 0, {0})


def test_waiting_for_exactly_one(publish_from, subscribe):
    publisher = publish_from(trained := model())
    subscriber = subscribe(publisher.token, served := model())
    for version in 1, 2, 4:
        step(publisher, trained, version)
    for gone in 1, 3:
        with pytest.raises(gpuferry.NotFound, match=f"version {gone}: has been overwritten"):
            subscriber.wait(30, version=gone)
    with pytest.raises(TimeoutError, match="version 9 is not published yet"):
        subscriber.wait(0.1, version=9)
    assert (subscriber.wait(30), subscriber.wait(0, version=4)) == (4, 4)
    assert (subscriber.wait(30, version=2), subscriber.apply(), values(served)) == (2, 2, {2})
    assert (subscriber.wait(30), subscriber.apply()) == (4, 4)
    threading.Timer(0.2, step, (publisher, trained, 5)).start()
    assert (subscriber.wait(30, version=5), subscriber.apply(), values(served)) == (5, 5, {5})


def test_giving_up_on_a_version_before_any_has_been_published(publish_from, subscribe):
    publisher = publish_from(trained := model())
    subscriber = subscribe(publisher.token, model())
    with pytest.raises(TimeoutError):
        subscriber.wait(0, version=9)
    threading.Timer(0.3, step, (publisher, trained, 1)).start()
    assert subscriber.wait(10) == 1


def test_polling_makes_progress(publish_from, subscribe):
    def poll():
        try:
            return subscriber.wait(0)
        except TimeoutError:
            return None

    publisher = publish_from(trained := model())
    subscriber = subscribe(publisher.token, model())
    step(publisher, trained, 3)
    assert eventually(poll) == 3


def test_a_trainer_that_never_waits(publish_from, subscribe, stack):
    """A few words change at each step, so that deltas race with it too."""
    shares, done = [model(name) for name in "ab"], threading.Event()
    publishers = [publish_from(it) for it in shares]

    def train():
        for version in range(1, 1 << 30):
            for publisher, share in zip(publishers, shares, strict=True):
                next(iter(share.values()))[::997] = version
                publisher.publish(version)
            if done.wait(0.002 * (version % 20)):
                return

    (trainer := threading.Thread(target=train)).start()
    stack.callback(trainer.join)
    stack.callback(done.set)
    models, expected = [model(), model("b"), model()], np.zeros(1 << 18, "int32")
    subscribers = [subscribe([it.token for it in publishers], it) for it in models]
    for _ in range(8):
        for subscriber, served in zip(subscribers, models, strict=True):
            expected[::997] = subscriber.wait(60)
            subscriber.apply()
            assert all(np.array_equal(it, expected) for it in served.values())


def test_calls_out_of_turn(publish_from, subscribe):
    publisher = publish_from(model())
    placed, loading = subscribe(publisher.token, model()), subscribe(publisher.token)
    publisher.publish(2)
    for call, cause in (
        (lambda: publisher.publish(2), "version: 2 is not greater than 2"),
        (lambda: publisher.publish(2.5), "2.5 is not a 64-bit integer"),
        (lambda: placed.wait(-1), "timeout: -1 is not"),
        (placed.apply, "call wait first"),
        (loading.tensors, "call wait first"),
        (placed.tensors, "use apply"),
        (loading.apply, "use tensors"),
    ):
        with pytest.raises(gpuferry.Error, match=cause):
            call()
    loading.wait(30)
    next(pairs := loading.tensors())
    publisher.publish(3)
    loading.wait(30)
    with pytest.raises(gpuferry.InvalidRequest, match=r"wait was called before tensors\(\) had"):
        next(pairs)


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_arrays_whose_memory_has_gone_are_refused(publish_from, subscribe, dtype):
    trained = {name: torch.ones(1000) for name in "ab"}
    served = {name: torch.zeros(1000, dtype=dtype and torch.float16) for name in "ab"}
    subscriber = subscribe((publisher := publish_from(trained, dtype)).token, served)
    publisher.publish(1)
    subscriber.wait(30)
    for tensors, call in (trained, lambda: publisher.publish(2)), (served, subscriber.apply):
        tensors["b"].untyped_storage().resize_(0)
        with pytest.raises(gpuferry.InvalidRequest, match="'b': its memory has been freed"):
            call()
    assert not served["a"].any()


def test_a_node_holds_two_versions_of_what_is_named_and_then_nothing(ferry, second_daemon, stack):
    far = stack.enter_context(second_daemon.connect())
    with Publisher(ferry, trained := model("abcd")) as publisher:
        subscribers = [Subscriber(far, publisher.token, model(it)) for it in ("a", "ab", "b")]
        for version in range(1, 5):
            step(publisher, trained, version)
            assert [(it.wait(30), it.apply()) for it in subscribers] == [(version, version)] * 3
        assert 2 * (2 << 20) < kept_bytes(far) < 2.14 * (2 << 20)
        assert kept_bytes(ferry) < 2.14 * (4 << 20)
        for subscriber in subscribers:
            subscriber.close()
    eventually(lambda: kept_bytes(far) == kept_bytes(ferry) == 0)
    gc.collect()
    assert not [it for it in threading.enumerate() if "fetch" in it.name or "track" in it.name]


def trainer(run_dir):
    from gpuferry.weights import Publisher

    publisher = Publisher(gpuferry.connect(run_dir), {"a": np.ones(1 << 18, "int32")})
    publisher.publish(1)
    print(publisher.token)
    input()
    publisher.close()


@pytest.mark.parametrize("end", ["closed", "gone"])
def test_a_version_that_is_held_outlives_its_publisher(daemon, subscribe, end):
    with child(trainer, daemon.run_dir) as process:
        subscriber = subscribe(process.hear(), served := model("a"))
        subscriber.wait(30)
        process.say() if end == "closed" else process.kill()
        process.wait()
    assert (subscriber.apply(), values(served)) == (1, {1})
    with pytest.raises(gpuferry.Unavailable, match=rf"tokens\[0\]: its publisher has {end}"):
        subscriber.wait(30)


def replica(run_dir, token):
    from gpuferry.weights import Subscriber

    served = {"a": np.zeros(1 << 18, "int32")}
    subscriber = Subscriber(gpuferry.connect(run_dir), token, served)
    while True:
        print(subscriber.wait())
        input()
        print(subscriber.apply(), np.unique(served["a"]))
        input()


def test_a_replica_that_freezes_holds_up_nobody_and_wakes_to_its_version(
    far_daemon, publish_from, subscribe, monkeypatch
):
    monkeypatch.setattr(_tracker, "BUSY_SILENCE", 2)
    publisher = publish_from(trained := model("a"))
    step(publisher, trained, 1)
    with child(replica, far_daemon.run_dir, publisher.token) as frozen:
        assert frozen.hear() == "1"
        subscriber = subscribe(publisher.token, served := model("a"))
        os.kill(frozen.pid, signal.SIGSTOP)
        for version in range(2, 8):
            if version == 4:
                eventually(lambda: len(publisher._tracker.members) == 1)
            step(publisher, trained, version)
            assert (subscriber.wait(30), subscriber.apply()) == (version, version)
            assert values(served) == {version}
        os.kill(frozen.pid, signal.SIGCONT)
        for expected in "1 [1]", "7", "7 [7]":
            frozen.say()
            assert frozen.hear() == expected


def test_a_node_whose_replicas_have_all_been_killed(far_daemon, publish_from, subscribe):
    publisher = publish_from(trained := model("a"))
    step(publisher, trained, 1)
    with child(replica, far_daemon.run_dir, publisher.token) as killed:
        assert killed.hear() == "1"
    subscriber = subscribe(publisher.token, served := model("a"))
    assert (subscriber.wait(60), subscriber.apply(), values(served)) == (1, 1, {1})


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_both_daemons_restart(stack, how):
    here, there = (stack.enter_context(Restartable()) for _ in range(2))
    ferry, far = (stack.enter_context(it.connect()) for it in (here, there))
    publisher = stack.enter_context(Publisher(ferry, trained := model()))
    subscriber = stack.enter_context(Subscriber(far, publisher.token, served := model()))
    for version, node in enumerate([here, there, here], start=1):
        step(publisher, trained, version)
        assert subscriber.wait(60) == version
        node.restart(how)
        assert (subscriber.apply(), values(served)) == (version, {version})


def test_a_daemon_that_is_gone_for_good_cannot_leave_a_mix(monkeypatch, caplog, stack):
    monkeypatch.setattr(gpuferry.weights._mailbox, "RECONNECT_SECONDS", 0.5)
    node = stack.enter_context(Restartable())
    ferry = stack.enter_context(node.connect(reconnect=0))
    publisher = stack.enter_context(Publisher(ferry, trained := model()))
    subscriber = stack.enter_context(Subscriber(ferry, publisher.token, served := model()))
    step(publisher, trained, 1)
    subscriber.wait(30)
    node.stop(signal.SIGKILL)
    assert (subscriber.apply(), values(served)) == (1, {1})
    assert "applying weights without the daemon" in caplog.text
    with pytest.raises(gpuferry.Unavailable, match="lost the daemon"):
        subscriber.wait(30)


def test_a_publisher_that_was_asked_nothing_is_not_silent(publish_from, subscribe, monkeypatch):
    """So it is when a replica's process has been suspended for a while."""
    publisher = publish_from(model())
    subscriber = subscribe(publisher.token, model())
    publisher.publish(1)
    monkeypatch.setattr(_subscription, "RECONNECT_SECONDS", 2)
    time.sleep(2.5)
    assert subscriber.wait(30) == 1
    with publisher._lock, pytest.raises(gpuferry.Unavailable, match="has not answered for"):
        subscriber.wait(30, version=2)


def test_ctrl_c_during_apply_leaves_no_mix(publish_from, subscribe, monkeypatch):
    def interrupted(transfer, timeout=None):
        if threading.current_thread() is threading.main_thread() and presses:
            raise presses.pop()
        return wait(transfer, timeout)

    publisher = publish_from(trained := model(size=8 << 20))
    subscriber = subscribe(publisher.token, served := model(size=8 << 20))
    step(publisher, trained, 1)
    subscriber.wait(30)
    wait, presses = gpuferry.Transfer.wait, [KeyboardInterrupt]
    monkeypatch.setattr(gpuferry.Transfer, "wait", interrupted)
    with pytest.raises(KeyboardInterrupt):
        subscriber.apply()
    assert all((it == 1).all() for it in served.values())
    assert (subscriber.apply(), values(served)) == (1, {1})


def test_waiting_and_closing_do_not_wait_for_a_daemon_that_is_away(stack):
    node = stack.enter_context(Restartable())
    ferry, threads = stack.enter_context(node.connect(reconnect=0)), set(threading.enumerate())
    publisher = Publisher(ferry, model())
    subscriber = Subscriber(ferry, publisher.token, model())
    node.stop(signal.SIGKILL)

    def give_up():
        for version in range(10):
            with pytest.raises(TimeoutError):
                subscriber.wait(0.01, version)
        subscriber.close()
        publisher.close()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(give_up).result(30)  # Half of what they would wait for a successor.
    eventually(lambda: set(threading.enumerate()) <= threads)


def test_asyncio_waits_in_silence_and_loses_nothing_when_cancelled(daemon, publish_from):
    async def main():
        async with (
            gpuferry.aio.connect(daemon.run_dir) as ferry,
            aio.Subscriber(ferry, publisher.token, model()) as subscriber,
        ):
            (member,) = publisher._tracker.members.values()
            before = member.heard
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(2):
                    await subscriber.wait()
            assert member.heard - before <= 2
            with pytest.raises(gpuferry.InvalidRequest, match="timeout: -1 is not"):
                await subscriber.wait(-1)
            publisher.publish(1)
            waiting = asyncio.create_task(subscriber.wait())
            await asyncio.sleep(0)
            time.sleep(0.5)  # Its thread finds the version, but the task has yet to hear of that.
            waiting.cancel()
            await asyncio.wait([waiting])
            assert (await subscriber.wait(10), await subscriber.apply()) == (1, 1)
            waiting = asyncio.create_task(subscriber.wait())
            await asyncio.sleep(0.1)
        with pytest.raises(gpuferry.Unavailable, match="has been closed"):
            await waiting

    publisher = publish_from(model())
    asyncio.run(main())


def careless_replica(run_dir, token):
    import threading

    from gpuferry.weights import Subscriber

    def serve():
        threading.main_thread().join()
        print(subscriber.wait(10))

    subscriber = Subscriber(gpuferry.connect(run_dir), token)
    threading.Thread(target=serve).start()


def test_a_subscriber_works_after_the_main_thread_has_ended(far_daemon, publish_from):
    """Nor does it keep the process from exiting, although nobody closes it."""
    (publisher := publish_from(model())).publish(1)
    assert run_child(careless_replica, far_daemon.run_dir, publisher.token) == "1"


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_publisher_that_was_made_in_inference_mode(publish_from, subscribe, dtype, device):
    with torch.inference_mode():
        publisher = publish_from({"a": torch.ones(3)}, dtype, device)
    publisher.publish(1)
    (subscriber := subscribe(publisher.token)).wait(30)
    assert [it.tolist() for _, it in subscriber.tensors(device="cpu")] == [[1, 1, 1]]


def test_arguments_of_the_wrong_kind(ferry, daemon, publish_from):
    publisher = publish_from(model())
    for call, cause in (
        (lambda: Publisher(model(), ferry), "ferry: must be a Client, not dict"),
        (lambda: Subscriber(daemon.run_dir, publisher.token), "ferry: must be a Client, not str"),
        (lambda: Subscriber(ferry, None), "tokens: must be .* not NoneType"),
        (lambda: Subscriber(ferry, publisher), "tokens: must be .* not Publisher"),
        (lambda: Subscriber(ferry, publisher.token.encode()), "tokens: must be .* not bytes"),
        (lambda: Subscriber(ferry, model()), "tokens: must be .* not dict"),
    ):
        with pytest.raises(gpuferry.InvalidRequest, match=cause):
            call()


def test_a_node_that_does_not_listen(publish_from):
    token = publish_from(model()).token
    with checked_daemon(listen="") as node, node.connect() as ferry:
        with pytest.raises(gpuferry.Error, match="--listen"):
            Subscriber(ferry, token)
        with Publisher(ferry, model()) as local, Subscriber(ferry, local.token) as subscriber:
            local.publish(1)
            assert subscriber.wait(30) == 1


def test_asyncio(daemon, far_daemon):
    async def main():
        trained, served = model(), model()
        async with (
            gpuferry.aio.connect(daemon.run_dir) as ferry,
            gpuferry.aio.connect(far_daemon.run_dir) as far,
            aio.Publisher(ferry, trained) as publisher,
            aio.Subscriber(far, publisher.token, served) as subscriber,
        ):
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.05):
                    await subscriber.wait()
            trained["b"][:] = 4
            await publisher.publish(4)
            assert (await subscriber.wait(30), await subscriber.apply()) == (4, 4)
            assert values(served) == {0, 4}
            loading = await aio.Subscriber(far, publisher.token)
            await loading.wait(30)
            assert {name: it[0] async for name, it in loading.tensors()} == {"a": 0, "b": 4}
            await loading.close()

    asyncio.run(main())
