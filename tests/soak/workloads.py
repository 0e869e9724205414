"""What the soak's threads do. Each function sets one feature up, and yields after each round."""

import itertools
from contextlib import suppress

import numpy as np

import gpuferry
from gpuferry.weights import Publisher, Subscriber
from tests.support.hardware import memory
from tests.support.model import KINDS, failure_of
from tests.support.traffic import WIDTHS, Flow

ROWS = 96


class Rows:
    """A region over new memory of any kind, which the test reads and writes by itself."""

    def __init__(self, worker, client, width, kinds=KINDS):
        self.worker, self.shape = worker, (ROWS, width)
        self.memory = memory(worker.pick(kinds), ROWS * width)
        self.region = worker.hold(client.register({"rows": self.memory.view(self.shape)}))
        self.part = self.region["rows"]

    def fill(self):
        self.memory.write(data := self.worker.noise(self.shape[0] * self.shape[1]))
        return data.reshape(self.shape)

    def read(self):
        return self.memory.read().reshape(self.shape)


def overlapping_transfers(worker, client, owner):
    """Several at once, with a prepared one, `after` and notifications."""
    kinds = worker.pick(KINDS), worker.pick(KINDS)
    flow = Flow(worker, client, owner, kinds, worker.pick(WIDTHS), worker.random.integers(1 << 30))
    for it in flow.mine, flow.owned:
        worker.hold(it)
    worker.at_end(lambda: flow.prepared.close())
    for _ in range(50):
        yield flow.round()
    flow.check_notifications()


def lone_transfers(worker, client, owner):
    """One at a time and with no keywords, which is what templates and early launches take."""
    width = worker.pick([16, 2048, 20_000])
    ours, others = (Rows(worker, it, width, ["cuda:0", "cuda:0", "cpu"]) for it in (client, owner))
    mine, theirs = ours.part, client.open(others.region.share(write=True))["rows"]
    prepared = worker.hold(client.prepare_put(mine[[5, 3]], theirs[[0, 9]]))
    expected = others.read()
    for _ in range(30):
        data = ours.fill()
        for _ in range(8):
            count = worker.pick([1, 1, 4, 70])
            near, far = (worker.random.permutation(ROWS)[:count] for _ in range(2))
            near, far = (int(near[0]), int(far[0])) if count == 1 else (near, far)
            match worker.pick(["put", "get", "prepared"]):
                case "put":
                    client.put(mine[near], theirs[far]).wait()
                    expected[far] = data[near]
                case "get":
                    client.get(theirs[far], mine[near]).wait()
                    data[near] = expected[far]
                case "prepared":
                    prepared.start().wait()
                    expected[[0, 9]] = data[[5, 3]]
            assert np.array_equal(others.read(), expected)
            assert np.array_equal(ours.read(), data)
        yield


def leases(worker, client, owner):
    """However a lease ends, its rows are quiet from then on, and no other row has changed."""
    width = worker.pick([16, 2048, 20_000])
    ours, others = (Rows(worker, it, width) for it in (client, owner))
    expected = others.fill()
    for _ in range(30):
        data, count = ours.fill(), worker.pick([2, 9, 70])
        near, far = (worker.random.permutation(ROWS)[:count] for _ in range(2))
        writing, cancelling = worker.random.random() < 0.7, worker.random.random() < 0.2
        with others.part[far].lease(write=writing) as lease:
            if writing:
                transfer = client.put(ours.part[near], lease.token)
            else:
                transfer = client.get(lease.token, ours.part[near])
            with suppress(gpuferry.Error, TimeoutError):
                lease.wait(0 if cancelling else 1)
            # A transfer that a kill ends before its offer has not reached the lease.
            if cancelling or (not lease.done() and failure_of(transfer)):
                lease.cancel()
            ended = failure_of(lease)
        found, failure = others.read(), failure_of(transfer)
        landed, sent = (found[far], data[near]) if writing else (ours.read()[near], expected[far])
        before = expected[far] if writing else data[near]
        assert ((landed == sent) | (landed == before)).all()
        if not failure or (writing and not ended):
            assert np.array_equal(landed, sent)
        (expected if writing else data)[far if writing else near] = landed
        for rows in found, others.read():
            assert np.array_equal(rows, expected)
        assert np.array_equal(ours.read(), data)
        asked_for = (gpuferry.Cancelled, gpuferry.AccessDenied) if cancelling else ()
        worker.judge([it for it in (failure, ended) if not isinstance(it, asked_for)])
        yield


def kept_regions(worker, maker, taker, reader):
    """Memory passes from one holder to the next by its name, and is read from another node."""
    name, size = f"soak {worker.random.integers(1 << 62)}", worker.pick([700, 3 << 20])
    made = maker.allocate_like({"w": np.empty(size, "uint8")}, worker.pick(["cpu", "cuda:0"]))
    region, copy = (
        worker.hold(made),
        worker.hold(reader.register({"w": (found := np.empty(size, "uint8"))})),
    )
    region.write(data := worker.noise(size))
    region.keep(name, ttl=5)
    for holder in [taker, maker] * 5:
        successor = worker.hold(holder.kept(name))
        region.close()
        region = successor
        reader.get(region.share(), copy).wait()
        assert np.array_equal(found, data)
        region.write(data := worker.noise(size))
        yield
    maker.drop(name)
    assert region.read() == data.tobytes()


def checkpoints(worker, client, reader):
    """A file is always one whole save, and loads on any node."""
    width, path = worker.pick([16, 200_000]), worker.folder / "model.safetensors"
    saved, loaded = (Rows(worker, it, width) for it in (client, reader))
    path.unlink(missing_ok=True)
    whole = None
    for _ in range(5):
        data = saved.fill()
        failure = failure_of(client.save_checkpoint(saved.region, path))
        written = path.read_bytes()[-data.size :] if path.exists() else None
        assert written == data.tobytes() or (failure and written == whole)
        if failure:
            raise failure
        whole, rows = written, worker.random.permutation(ROWS)
        with client.open_checkpoint(path) as checkpoint:
            reader.get(reader.open(checkpoint.share())["rows"][rows], loaded.part).wait()
        assert np.array_equal(loaded.read(), data[rows])
        yield


def weights(worker, trainer, *replicas):
    """Each replica gets whole versions, mostly by deltas, while the trainer goes on."""
    size = 600_000

    def model():
        made = [memory(worker.pick(["plain", "cuda:0"]), size) for _ in "ab"]
        return made, {name: it.view((size,)) for name, it in zip("ab", made, strict=True)}

    (trained, tensors), values = model(), worker.noise(2 * size).reshape(2, -1)
    publisher = worker.hold(Publisher(trainer, tensors, device=worker.pick(["cpu", "cuda:0"])))
    models = [model() for _ in replicas]
    subscribers = [
        worker.hold(Subscriber(replica, publisher.token, tensors))
        for replica, (_, tensors) in zip(replicas, models, strict=True)
    ]
    versions, applied, numbers = {}, {}, itertools.count(1)

    def catch_up(timeout):
        for subscriber, (served, _) in zip(subscribers, models, strict=True):
            while applied.get(subscriber) != max(versions):
                version = subscriber.wait(timeout)
                assert subscriber.apply() == version > applied.get(subscriber, 0)
                assert np.array_equal([it.read() for it in served], versions[version])
                applied[subscriber] = version

    for _ in range(10):
        for version in itertools.islice(numbers, worker.pick([1, 3])):
            changed = worker.random.integers(size, size=worker.pick([500, 500, size]))
            values[:, changed] = worker.noise(len(changed))
            for it, row in zip(trained, values, strict=True):
                it.write(row)
            versions[version] = values.copy()
            publisher.publish(version)
            with suppress(TimeoutError):
                catch_up(0)
        catch_up(60)
        yield


#: Each with the nodes of its clients. Node 2 is of the last release.
WORKLOADS = [
    *(
        (it, nodes)
        for it in (overlapping_transfers, lone_transfers, leases)
        for nodes in ((0, 0), (1, 0))
    ),
    (kept_regions, (1, 1, 0)),
    (checkpoints, (0, 1)),
    (weights, (0, 0, 1, 1)),
    (overlapping_transfers, (0, 2)),
    (lone_transfers, (2, 1)),
    (leases, (2, 0)),
]
