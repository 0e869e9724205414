"""Who may use the peer port, and what a peer can make a daemon do."""

import hmac
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest

import gpuferry
from gpuferry.v1 import peer_pb2 as pb
from tests.conftest import checked_daemon
from tests.support.nodes import nodes, under_way
from tests.support.processes import await_log


def dial(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), timeout=10)


def hung_up(sock):
    try:
        while sock.recv(1 << 16):
            pass
    except ConnectionError:
        pass
    return True


def connect(daemon, versions=(1,), **terms):
    request = pb.ConnectRequest(versions=versions, terms={"sockets": 1, "timeout": 10, **terms})
    with grpc.insecure_channel(daemon.address) as channel:
        answer = channel.unary_unary("/gpuferry.v1.PeerService/Connect")(
            request.SerializeToString()
        )
    return pb.ConnectResponse.FromString(answer)


def prove(daemon, link, secret, role=0):
    sock = dial(daemon.address)
    said = struct.pack("<8s16sBI16s", b"gpuferry", link, role, 1, bytes(16))
    sock.sendall(said)
    sock.sendall(hmac.digest(secret, b"dialer" + said + sock.recv(16), "sha256"))
    return sock


def ask(sock, payload=b"", **message):
    data = pb.PeerMessage(**message).SerializeToString()
    sock.sendall(struct.pack("<II", len(data), len(payload)) + data + payload)
    while True:
        size, extra = struct.unpack("<II", sock.recv(8, socket.MSG_WAITALL))
        if size:
            return pb.PeerMessage.FromString(sock.recv(size + extra, socket.MSG_WAITALL)[:size])


def test_garbage_and_silence_on_every_port_disturb_no_transfer():
    with nodes(api_listen="127.0.0.1:0") as world, ExitStack() as stack:
        transfer = under_way(world, lambda: world.ferry.put(world.mine, world.theirs))
        there = world.there
        ports = (
            world.proxy.upstream,
            world.owner.status().api_address,
            there.metrics_url.split("/")[2],
        )
        noise = np.random.default_rng(0).bytes(5000)
        openings = b"", b"g", noise, b"gpuferry" + noise, b"\x16\x03" + noise, b"PRI * HTTP/2.0"
        socks = [stack.enter_context(dial(port)) for port in ports for _ in openings]
        for sock, opening in zip(socks, openings * len(ports), strict=True):
            sock.sendall(opening)
        world.proxy.pause = 0
        assert all(map(hung_up, socks))
        transfer.wait(20)
        assert np.array_equal(world.source.read(), world.destination.read())


def test_a_socket_must_know_its_links_secret_and_the_versions_must_meet(daemon):
    agreed = connect(daemon, versions=(1, 99))
    assert agreed.version == 1
    with prove(daemon, agreed.link, bytes(32)) as sock:
        assert sock.recv(32) == b""
    with pytest.raises(grpc.RpcError, match=r"UNIMPLEMENTED[\s\S]*versions"):
        connect(daemon, versions=(99,))


def test_the_owner_checks_a_lying_peers_offers_for_itself(daemon, ferry):
    pool = np.asarray(ferry.allocate((4, 8)))
    whole, gaps = ferry.register(pool[0]), ferry.register(pool[1:, :4])
    token, strided = whole.share(write=True), gaps.share(write=True)

    def step(orders=b"", part=0, **selection):
        return {
            "steps": [
                {"selection": {"token": strided, **selection}, "parts": [part], "orders": [orders]}
            ]
        }

    def rows(*indices, token=strided):
        packed = np.array(indices, "<i8").tobytes()
        return {"token": token, "indexed": {"form": bytes(4), "indices": packed, "width": 8}}

    agreed = connect(daemon)
    with prove(daemon, agreed.link, agreed.secret) as sock:
        sock.settimeout(None)
        sock.recv(32, socket.MSG_WAITALL)
        for number, (cause, size, offer) in enumerate(
            [
                ("without write=True", 8, {"token": whole.share()}),
                ("outside", 8, {"token": token, "offset": 1}),
                ("outside", 2, {"token": token, "offset": 2**64 - 1}),
                ("no part 1", 8, {"token": token, "part": 1}),
                ("not contiguous", 8, {"token": strided}),
                ("does not match its payload", 4, {"token": token, "nbytes": 8}),
                ("source selects 13 bytes, but destination selects 12", 13, step()),
                ("misorders", 12, step(orders=b"\0\0")),
                ("parts that the region lacks", 12, step(part=1)),
                ("out of range", 4, step(index=[{"at": 3}])),
                ("out of range", 8, rows(0, 3)),
                ("repeats", 8, rows(1, 1)),
                ("source selects 9 bytes, but destination selects 8", 9, rows(2, 0)),
                ("without write=True", 8, rows(2, 0, token=gaps.share())),
                ("does not keep", 8, {"plan": 1}),
                ("overlaps itself", 24, {"steps": step()["steps"] * 2}),
                ("not a gpuferry token", 12, step(token="")),
                ("not a gpuferry token", 12, step(token="", index=[{}])),  # Rights come first.
            ],
            start=1,
        ):
            offer = {"put": True, "eager": True, "nbytes": size, **offer}
            assert cause in ask(sock, b"x" * size, id=number, offer=offer).verdict.error.message
        assert not pool.any()
        assert ask(sock, id=20, offer={"token": token, "nbytes": 8}).cue == pb.CUE_ACCEPT
        answer = ask(sock, id=20, grant={"begin": 0, "end": 9, "berth": 1})
        assert "wrong window" in answer.verdict.error.message
        assert ask(sock, id=21, offer={"token": token, "nbytes": 8}).cue == pb.CUE_ACCEPT
        answer = ask(sock, id=21, grant={"end": 8, "berth": 1 << 40, "keys": bytes(4)})
        assert "wrong window" in answer.verdict.error.message
        sock.sendall(struct.pack("<II", 3, 0) + b"\xff\xff\xff")
        assert hung_up(sock)


def test_forged_and_truncated_tokens_from_another_node(ferry, second_daemon):
    with second_daemon.connect() as owner:
        token = owner.allocate(8).share()
        with pytest.raises(gpuferry.AccessDenied):
            ferry.open(token[:-24] + "A" * 24)
        for length in range(len(token)):
            with pytest.raises(gpuferry.InvalidRequest):
                ferry.open(token[:length])


@pytest.mark.parametrize(
    ("settings", "advertised"),
    [
        ({"peers": "127.0.0.2/32,127.0.1.0/24"}, "127.0.0.1"),
        ({"peers": "127.0.0.2/32"}, "localhost"),
        ({"peers": "127.0.0.2/32"}, "[::ffff:127.0.0.1]"),
        ({"listen": ""}, "127.0.0.1"),
    ],
)
def test_only_peers_are_dialled_and_names_are_checked_after_resolving(settings, advertised):
    with socket.create_server(("127.0.0.1", 0)) as trap, checked_daemon(**settings) as daemon:
        address = f"{advertised}:{trap.getsockname()[1]}"
        with daemon.connect() as ferry, pytest.raises(gpuferry.AccessDenied, match="--peers"):
            ferry.open(f"gf1.{'0' * 12}.{address.encode().hex()}.1.{'A' * 24}")
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()


@pytest.fixture
def certificates():
    return pytest.importorskip("tests.support.certificates")


@pytest.mark.parametrize("encrypted", [False, True])
def test_tls_hides_tokens_and_if_asked_payloads(certificates, tmp_path, device, encrypted):
    tls = certificates.Authority().issue(tmp_path)
    with nodes(device, 4 << 20, encrypt_payloads=encrypted, **tls) as world:
        world.proxy.recording = []
        world.ferry.open(world.token).notify(b"a secret word")
        world.ferry.put(world.mine[:100], world.theirs[:100]).wait()
        assert world.source.read(0, 20).tobytes() not in b"".join(world.proxy.recording)
        world.ferry.put(world.mine, world.theirs).wait()
        data = world.source.read()
        assert np.array_equal(world.destination.read(), data)
        world.source.write(np.zeros_like(data))
        world.ferry.get(world.theirs, world.mine).wait()
        assert np.array_equal(world.source.read(), data)
        seen = b"".join(world.proxy.recording)
        assert world.token[-24:].encode() not in seen
        assert b"a secret word" not in seen
        assert (data[5000:5020].tobytes() not in seen) == encrypted


def test_wrong_certificates_are_refused_and_rotation_needs_no_restart(certificates, tmp_path):
    old, new = certificates.Authority("old"), certificates.Authority("new")
    with ExitStack() as stack:

        def client(**settings):
            return stack.enter_context(stack.enter_context(checked_daemon(**settings)).connect())

        owner = client(**old.issue(tmp_path / "owner"))
        owned = owner.allocate(4)
        token = owned.share(write=True)
        veteran = client(**old.issue(tmp_path / "veteran"))
        theirs = veteran.open(token)
        distrusted = client(**new.issue(tmp_path / "distrusted", trusting=[old, new]))
        distrusting = client(**old.issue(tmp_path / "distrusting", trusting=[new]))
        for stranger in distrusted, distrusting, client():
            with pytest.raises(gpuferry.Unavailable):
                stranger.open(token)

        (tmp_path / "owner/tls_key").write_text("half a rotation")
        assert client(**old.issue(tmp_path / "another")).open(token).parts == owned.parts
        new.issue(tmp_path / "owner")
        new.issue(tmp_path / "distrusting")
        for welcome in distrusted, distrusting, veteran:
            mine = welcome.allocate(4)
            target = theirs if welcome is veteran else welcome.open(token)
            assert welcome.put(mine, target, direct=True).wait().nbytes == 4
        new.issue(tmp_path / "veteran")
        assert veteran.open(token).parts == owned.parts
        with pytest.raises(gpuferry.Unavailable):
            client(**old.issue(tmp_path / "late")).open(token)


def test_many_handshakes_at_once_leave_the_daemon_standing(certificates, tmp_path):
    files = certificates.Authority("ours").issue(tmp_path / "node")
    identity = [files[name].read_bytes() for name in ("tls_ca", "tls_key", "tls_cert")]
    with checked_daemon(**files) as daemon:

        def knock(_):
            credentials = grpc.ssl_channel_credentials(*identity)
            options = [("grpc.use_local_subchannel_pool", 1)]
            with (
                grpc.secure_channel(daemon.address, credentials, options) as channel,
                pytest.raises(grpc.RpcError) as caught,
            ):
                channel.unary_unary("/no/such")(b"", timeout=30)
            return caught.value.code()

        with ThreadPoolExecutor(6) as threads:
            assert set(threads.map(knock, range(1500))) == {grpc.StatusCode.UNIMPLEMENTED}


def test_a_link_that_is_never_used_expires():
    with checked_daemon(peer_timeout=1, max_links=1) as daemon:
        connect(daemon)
        with pytest.raises(grpc.RpcError, match="max_links"):
            connect(daemon)
        await_log(daemon, "silent for")
        connect(daemon)
