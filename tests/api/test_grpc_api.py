"""The API as a plain gRPC client in any language sees it."""

import time

import grpc
import numpy as np
import pytest
from google.protobuf import message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import gpuferry
from gpuferry.v1 import ferry_pb2 as pb
from tests.conftest import checked_daemon, target
from tests.support.hardware import Memory, noise
from tests.support.processes import eventually
from tests.support.proxy import Proxy

SERVICE = pb.DESCRIPTOR.services_by_name["FerryService"]


class Plain:
    def __init__(self, channel):
        self.channel, self.header = channel, ()
        self.stream = self("Attach", name="plain")
        self.header = (("gpuferry-client", next(self.stream).welcome.client),)

    def __call__(self, method, chunks=(), /, **fields):
        method = SERVICE.methods_by_name[method]
        request, response = map(
            message_factory.GetMessageClass, (method.input_type, method.output_type)
        )
        kinds = ("unary", "stream")
        make = getattr(
            self.channel, f"{kinds[method.client_streaming]}_{kinds[method.server_streaming]}"
        )
        call = make(
            f"/{SERVICE.full_name}/{method.name}", request.SerializeToString, response.FromString
        )
        argument = (request(**chunk) for chunk in chunks) if chunks else request(**fields)
        return call(argument, metadata=self.header, timeout=30)

    def fails(self, method, /, **fields):
        with pytest.raises(grpc.RpcError) as caught:
            self(method, **fields)
        return caught.value.code().name


@pytest.fixture
def channel(daemon):
    with grpc.insecure_channel(f"unix:{daemon.run_dir}/grpc.sock") as opened:
        yield opened


def test_health_and_reflection(channel):
    for service in "", SERVICE.full_name:
        asked = health_pb2.HealthCheckRequest(service=service)
        answer = health_pb2_grpc.HealthStub(channel).Check(asked)
        assert answer.status == answer.SERVING
    database = ProtoReflectionDescriptorDatabase(channel)
    assert SERVICE.full_name in database.get_services()
    assert len(database.FindFileContainingSymbol(SERVICE.full_name).service[0].method) == 30


def test_allocate_write_put_wait_receive_read(channel, device):
    sender, receiver = Plain(channel), Plain(channel)
    size, data = 5 << 20, noise(5 << 20, seed=1).tobytes()
    mine = sender("Allocate", shape=[5, 1 << 20], device=device).region
    owned = receiver("Allocate", shape=[5, 1 << 20], device=device).region
    chunks = [
        {"region": mine, "offset": at, "data": data[at : at + (3 << 20)]} for at in (0, 3 << 20)
    ]
    assert sender("Write", chunks).nbytes == size
    token = receiver("Share", region=owned, write=True).token
    assert sender("Open", token=token).parts[0].strides == [1 << 20, 1]
    backwards = {"token": token, "index": [{"array": {"values": [4, 3, 2, 1, 0]}}]}
    transfer = {"id": 7, "sources": [{"region": mine}], "destinations": [backwards]}
    transfer.update(notify=b"once", held=True)
    for _ in range(2):
        sender("Put", transfer=transfer)
    assert not sender("Wait", id=7, timeout=0.01).HasField("outcome")
    sender("Start", id=7)
    assert sender("Wait", id=7).outcome.nbytes == size
    sender("Put", transfer=transfer)
    assert receiver("Receive", region=owned, timeout=0).payload == b"once"
    assert not receiver("Receive", region=owned, timeout=0.05).HasField("payload")
    found = b"".join(chunk.data for chunk in receiver("Read", region=owned))
    assert found == np.frombuffer(data, np.uint8).reshape(5, -1)[::-1].tobytes()


def test_each_error_has_its_status_code(channel):
    client = Plain(channel)
    region = client("Allocate", shape=[8]).region
    token = client("Share", region=region, read=True).token
    piece = {"length": 4, "region": region, "token": token, "other_offset": 4}
    assert client.fails("Put", transfer={"id": 1, "piece": piece}) == "PERMISSION_DENIED"
    assert client("Wait", id=1).outcome.error.code == gpuferry.AccessDenied.code
    assert client.fails("Get", transfer={"piece": piece}) == "INVALID_ARGUMENT"
    assert client.fails("Get", transfer={"id": 3, "piece": piece, "after": [99]}) == "NOT_FOUND"
    assert client.fails("Allocate", shape=[1 << 40]) == "RESOURCE_EXHAUSTED"
    client("Get", transfer={"id": 4, "piece": piece, "held": True})
    client("Cancel", id=4)
    assert client("Wait", id=4).outcome.error.code == grpc.StatusCode.CANCELLED.value[0]
    with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
        channel.unary_unary(f"/{SERVICE.full_name}/Open")(b"\xff\xff", metadata=client.header)
    client.stream.cancel()
    eventually(lambda: not client("Status").clients)
    assert client.fails("Share", region=region) == "UNAVAILABLE"
    client.header = ()
    assert client.fails("Share", region=region) == "INVALID_ARGUMENT"


def test_an_id_can_be_retried_but_not_reused(channel):
    client = Plain(channel)
    region = client("Allocate", shape=[8]).region
    client("Write", [{"region": region, "data": b"ab"}])
    piece = {"length": 1, "region": region, "other_region": region, "other_offset": 4}
    for state in "running", "ended":
        for timeout in 30, 29:
            client("Put", transfer={"id": 1, "piece": piece, "held": True, "timeout": timeout})
        for method, other in ("Put", {**piece, "offset": 1}), ("Get", piece):
            with pytest.raises(grpc.RpcError, match="id: 1 already names another transfer"):
                client(method, transfer={"id": 1, "piece": other, "held": True})
        client("Start", id=1)
        assert client("Wait", id=1).outcome.nbytes == 1, state
    assert next(client("Read", region=region)).data == b"ab\0\0a\0\0\0"


@pytest.mark.parametrize(
    ("offsets", "expected"),
    [
        ([0, 0], b"aa\0\0\0\0"),
        ([2, 0, 3], b"bbaa\0\0"),
        ([0, 4, 2, 1], b"aaccbb"),
        ([3, 2], b"\0\0\0aa\0"),
    ],
)
def test_a_chunk_that_overlaps_an_earlier_one_is_refused(channel, offsets, expected):
    client = Plain(channel)
    region = client("Allocate", shape=[6]).region
    chunks = [
        {"region": region, "offset": at, "data": bytes([letter, letter])}
        for at, letter in zip(offsets, b"abcd", strict=False)
    ]
    with pytest.raises(grpc.RpcError, match="overlaps an earlier one"):
        client("Write", chunks)
    assert next(client("Read", region=region)).data == expected
    assert client("Write", chunks[:-1]).nbytes == 2 * len(chunks) - 2  # A retry is a new call.


def test_both_ends_notice_within_20_seconds_when_the_others_machine_dies():
    with checked_daemon(api_listen="127.0.0.1:0") as daemon, daemon.connect() as local:
        proxy = Proxy()
        proxy.upstream = local.status().api_address
        with proxy, gpuferry.connect(f"grpc://{proxy.address}") as ferry:
            region = ferry.allocate(1)
            proxy.stalled, deadline = {"grpc"}, time.monotonic() + 22
            with pytest.raises(gpuferry.Unavailable):
                region.receive(22)
            eventually(lambda: len(local.status().clients) == 1, deadline - time.monotonic())


def test_a_call_past_the_limit_in_flight_waits():
    with (
        checked_daemon(max_in_flight=1) as daemon,
        grpc.insecure_channel(f"unix:{daemon.run_dir}/grpc.sock") as channel,
    ):
        client = Plain(channel)
        region = client("Allocate", shape=[8]).region
        piece = {"length": 4, "region": region, "other_region": region, "other_offset": 4}
        client("Put", transfer={"id": 1, "piece": piece, "held": True, "timeout": 0.2})
        client("Put", transfer={"id": 2, "piece": piece})
        assert client("Wait", id=1, timeout=0).outcome.error.code == gpuferry.DeadlineExceeded.code


def test_what_needs_descriptors_says_so(daemon):
    with gpuferry.connect(target(daemon, "grpc")) as ferry:
        with pytest.raises(gpuferry.Unsupported, match="run directory"):
            ferry.register(Memory.chunked(1).view())
        with pytest.raises(gpuferry.Unsupported, match="run directory"):
            ferry.register(bytearray(4))
        with pytest.raises(gpuferry.Unsupported, match=r"read\(\) and write\(\)"):
            np.asarray(ferry.allocate(1))


def test_clients_over_tcp_need_their_certificate_and_cannot_register(tmp_path):
    certificates = pytest.importorskip("tests.support.certificates")
    authority = certificates.Authority()

    def credentials(issuer):
        files = issuer.issue(tmp_path / "client", trusting=[authority])
        names = "tls_ca", "tls_key", "tls_cert"
        return grpc.ssl_channel_credentials(*(files[name].read_bytes() for name in names))

    settings = authority.issue(tmp_path / "daemon")
    with checked_daemon(api_listen="127.0.0.1:0", **settings) as daemon, daemon.connect() as local:
        where = f"grpc://{local.status().api_address}"
        for wrong in None, credentials(certificates.Authority("stranger")):
            with pytest.raises(gpuferry.Unavailable):
                gpuferry.connect(where, timeout=0.3, credentials=wrong)
        with gpuferry.connect(where, credentials=credentials(authority)) as ferry:
            region, owned = ferry.allocate(3, device="cuda:0"), local.allocate(3)
            region.write(b"tcp")
            ferry.put(region, ferry.open(owned.share(write=True))).wait()
            assert owned.read() == b"tcp"
            with pytest.raises(gpuferry.AccessDenied, match="TCP"):
                ferry.register(Memory(8, "cuda:0").view())
