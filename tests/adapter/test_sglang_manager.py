"""SGLang's own NixlKVManager, bootstrap server, senders and receivers over the adapter."""

import itertools
from contextlib import ExitStack

import numpy as np
import pytest

from tests.adapter.driven import driven, needs
from tests.conftest import checked_daemon
from tests.support.nodes import free_address
from tests.support.processes import eventually

# K and V of three layers, pages, tokens in a page, heads, and a head's bytes.
SHAPE = 6, 40, 4, 4, 32
ENV = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": "2",
    "SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE": "1",
}
rooms = itertools.count(1)


@pytest.fixture(scope="module")
def spawn(shared_daemon, tmp_path_factory):
    needs("sglang", "test-sglang")

    def spawn():
        kind, home = "tests.adapter.sglang_server:Server", tmp_path_factory.mktemp("sglang")
        return stack.enter_context(driven(kind, [], shared_daemon, "sglang", home, **ENV))

    with ExitStack() as stack:
        yield spawn


@pytest.fixture(scope="module")
def servers(spawn):
    """Importing SGLang takes many seconds, so most tests make their ranks in these processes."""
    return spawn(), spawn()


class Pair:
    """A prefill and a decode server, and what the decode's memory must hold."""

    def __init__(self, servers, daemons, ranks, path, kind="VRAM", shape=SHAPE):
        (self.prefill, self.decode), self.path = servers, path / "memory.npz"
        self.daemons, self.ranks, self.kind, self.shape = daemons, ranks, kind, shape
        self.random = np.random.default_rng(1)
        self.start_prefill()
        self.start_decode()

    def start_prefill(self):
        self.port = int(free_address().rpartition(":")[2])
        self.source = self._start(self.prefill, "prefill", 0)

    def start_decode(self):
        self.expected = self._start(self.decode, "decode", 1)

    def _start(self, server, role, side):
        run_dir = self.daemons[side].run_dir
        server("start", role, run_dir, self.port, self.ranks[side], self.kind, self.shape)
        return self._memory_of(server)

    def _memory_of(self, server):
        """The ranks' caches joined along their heads, and each rank's auxiliary buffers."""
        server("dump", str(self.path))
        with np.load(self.path) as dumped:
            return np.concatenate(dumped["caches"], axis=3), dumped["aux"]

    def announce(self, pages, aux_row=0, meanwhile=lambda: None):
        """Returns a new request's room, once the prefill knows where its pages go."""
        eventually(lambda: self.decode("find_prefill", self.port))
        self.prefill("expect", room := next(rooms))
        self.decode("receive", room, pages, aux_row)
        meanwhile()
        await_state(self.prefill, room, "WaitingForInput")
        return room

    def hand_over(self, *lengths, chunks=2):
        """Requests of so many pages, all at once. Then every byte on both sides is compared."""
        ours, theirs = (self.random.permutation(self.shape[1]) for _ in "ab")
        requests = []
        for row, (start, end) in enumerate(itertools.pairwise([0, *np.cumsum(lengths)])):
            room = self.announce(theirs[start:end].tolist(), row)
            pieces = [it.tolist() for it in np.array_split(ours[start:end], chunks) if len(it)]
            requests.append((room, pieces, row + 1))
            self.expected[0][:, theirs[start:end]] = self.source[0][:, ours[start:end]]
            for rank, aux in enumerate(self.expected[1]):
                aux[:, row] = self.source[1][rank * self.ranks[0] // self.ranks[1], :, row + 1]
        for request in requests:
            self.prefill("send", *request)
        for (room, *_), server in itertools.product(requests, [self.decode, self.prefill]):
            await_state(server, room, "Success")
        self.check(self.prefill, self.source)
        self.check(self.decode, self.expected)

    def check(self, server, expected):
        for found, wanted in zip(self._memory_of(server), expected, strict=True):
            assert np.array_equal(found, wanted)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.prefill("stop")
        self.decode("stop")


def await_state(server, room, wanted):
    def reached():
        states = server("poll", room)
        assert wanted == "Failed" or "Failed" not in states, server("failure", room)
        return states == [wanted]

    eventually(reached, 60)


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [("DRAM", (1, 1)), *(("VRAM", it) for it in [(1, 1), (2, 2), (1, 2), (2, 1), (4, 2), (1, 4)])],
    ids=str,
)
def test_every_byte_of_several_requests(servers, daemon, far_daemon, kind, ranks, tmp_path):
    with Pair(servers, (daemon, far_daemon), ranks, tmp_path, kind) as pair:
        pair.hand_over(1, 7, 20)
        pair.hand_over(40)


@pytest.mark.parametrize("nodes", [1, 2])
def test_more_slices_of_heads_than_max_pieces(servers, nodes, tmp_path):
    """Each of the two ranks sends 960: one for each token of each buffer."""
    with ExitStack() as stack:
        daemons = [stack.enter_context(checked_daemon(max_pieces=100)) for _ in range(nodes)]
        with Pair(servers, (daemons[0], daemons[-1]), (2, 1), tmp_path) as pair:
            pair.hand_over(40, chunks=1)


def test_a_decode_whose_memory_is_gone_before_it_is_added(servers, daemon, far_daemon, tmp_path):
    """The prefill adds peers on its bootstrap thread, which one exception would end for good."""

    def vanish():
        pair.decode("stop")
        pair.prefill("admit_new_peers")

    with Pair(servers, (daemon, far_daemon), (1, 1), tmp_path) as pair:
        pair.prefill("delay_new_peers")
        room = pair.announce([1], meanwhile=vanish)
        pair.prefill("send", room, [[2]], 0)
        await_state(pair.prefill, room, "Failed")
        pair.start_decode()
        pair.hand_over(5)


def kill(server):
    server.process.kill()
    server.process.wait()


def test_a_dead_decode_fails_its_request_and_the_prefill_serves_another(
    spawn, servers, daemon, far_daemon, tmp_path
):
    with Pair((servers[0], spawn()), (daemon, far_daemon), (2, 1), tmp_path) as pair:
        pair.hand_over(5)
        room = pair.announce([1, 2, 3])
        with far_daemon.connect() as client:
            attached = len(client.status().clients)
            kill(pair.decode)
            eventually(lambda: len(client.status().clients) < attached)
        pair.prefill("send", room, [[4, 5, 6]], 0)
        await_state(pair.prefill, room, "Failed")
        pair.decode = servers[1]
        pair.start_decode()
        pair.hand_over(3, 30)


def test_a_dead_prefill_fails_its_request_and_the_decode_takes_another(
    spawn, servers, daemon, second_daemon, tmp_path
):
    with Pair((spawn(), servers[1]), (daemon, second_daemon), (1, 2), tmp_path) as pair:
        pair.hand_over(5)
        room = pair.announce([1, 2, 3])
        kill(pair.prefill)
        await_state(pair.decode, room, "Failed")
        pair.check(pair.decode, pair.expected)
        pair.prefill = servers[0]
        pair.start_prefill()
        pair.hand_over(3, 30)
