"""A client may lie or talk nonsense. It is refused, and the daemon serves on."""

import fcntl
import itertools
import os
import struct

import numpy as np
import psutil
import pytest

import gpuferry
from gpuferry._shared import compact
from gpuferry._shared.framing import framed
from gpuferry._shared.gpu import driver as drivers
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Response
from tests.conftest import checked_daemon
from tests.support.hardware import CHUNK, Memory, on_gpu, real_gpu_only
from tests.support.processes import eventually
from tests.support.raw import Raw, memfd


@pytest.fixture
def raw(daemon, ferry):
    with Raw(daemon) as client:
        yield client
    source, destination = Memory(64, "cuda:0", seed=1), Memory(64, "cuda:0")
    ferry.put(*(ferry.register(m.view((8, 8)))[:, :7] for m in (source, destination))).wait()
    assert np.array_equal(destination.read(0, 7), source.read(0, 7))


@pytest.mark.parametrize(
    ("part", "offset", "cause"),
    [
        ({"shape": [4097]}, 0, "claims bytes 0 to 4097 of memory that has 4096"),
        ({"shape": [1]}, 4096, "claims"),
        ({"shape": [1]}, 2**64 - 1, "claims"),
        ({"shape": [2], "strides": [-1]}, 0, "claims bytes -1"),
        ({"shape": [3], "strides": [2**63 - 1]}, 0, "larger than any memory"),
        ({"shape": [2**32, 2**32], "strides": [0, 0]}, 0, "larger than any memory"),
        ({"shape": [-1]}, 0, "negative"),
        ({"shape": [1] * 33}, 0, "dimensions"),
        ({"shape": [2, 2], "strides": [1]}, 0, "strides"),
        ({"shape": [1], "dtype": "object"}, 0, "dtype"),
    ],
)
def test_claims_beyond_a_memfd(raw, part, offset, cause):
    with memfd(4096) as file, pytest.raises(gpuferry.InvalidRequest, match=cause):
        raw.register({"memfd": 0}, part, offset, [file.fileno()])


def test_files_that_could_raise_sigbus_or_lend_rights(raw, tmp_path):
    (tmp_path / "plain").write_bytes(bytes(64))
    with memfd(64) as sealed:
        raw.register({"memfd": 0}, {"shape": [1]}, 0, [sealed.fileno()])
        with pytest.raises(PermissionError):
            sealed.truncate(0)
        for cause, file in {
            "F_SEAL_SHRINK": memfd(64, seals=0),
            "not a memfd|F_SEAL_SHRINK": (tmp_path / "plain").open("r+b"),
            "reading and writing": open(f"/proc/self/fd/{sealed.fileno()}", "rb"),  # noqa: SIM115
            "cannot map a memfd of 0": memfd(0),
            "cannot map a memfd of 64": memfd(64, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_WRITE),
        }.items():
            with file, pytest.raises(gpuferry.InvalidRequest, match=cause):
                raw.register({"memfd": 0}, {"shape": [1]}, 0, [file.fileno()])
    with pytest.raises(gpuferry.InvalidRequest, match="not deposited"):
        raw.register({"memfd": 0}, {"shape": [1]})


def test_claims_beyond_gpu_memory(raw):
    gpu, whole, chunked = drivers.load().gpus[0].uuid, Memory(CHUNK, "cuda:0"), Memory.chunked(1)
    handle, chunk = on_gpu("export_ipc", whole.address), on_gpu("export_chunk", chunked.address)

    def chunks(size):
        return {"cuda_vmm": {"chunks": [{"size": size}]}}

    with memfd(CHUNK) as other_file:
        for memory, size, descriptor, cause in (
            ({"cuda_ipc": handle}, CHUNK + 1, chunk, "claims"),
            ({"cuda_ipc": bytes(64)}, 1, chunk, "cannot be mapped"),
            ({"cuda_ipc": handle[:60]}, 1, chunk, "cannot be mapped"),
            (chunks(CHUNK), CHUNK + 1, chunk, "claims"),
            (chunks(2 * CHUNK), 2 * CHUNK, chunk, "cannot be mapped"),
            (chunks(0), 1, chunk, "sizes"),
            (chunks(CHUNK), 1, other_file.fileno(), "cannot be mapped"),
        ):
            with pytest.raises(gpuferry.InvalidRequest, match=cause):
                raw.register({"gpu": gpu, **memory}, {"shape": [size]}, 0, [descriptor])
    os.close(chunk)


def test_another_clients_region_is_out_of_reach_by_number(raw, ferry):
    victim, own = ferry.allocate(8), raw.allocate(8)
    put = {"id": 1, "piece": {"length": 8, "region": own, "other_region": victim.number}}
    for call in {"put": {"transfer": put}}, {"share": {"region": victim.number}}:
        with pytest.raises(gpuferry.NotFound):
            raw.call(**call)
    raw.call(close={"region": victim.number})
    assert victim.read() == bytes(8)


def test_forged_and_truncated_tokens(ferry):
    token = ferry.allocate(8).share()
    flipped = token[:-1] + ("A" if token[-1] != "A" else "B")
    with pytest.raises(gpuferry.AccessDenied):
        ferry.open(flipped)
    for broken in token[:-1], token[1:], "", "é", token.encode():
        with pytest.raises(gpuferry.InvalidRequest, match="token"):
            ferry.open(broken)
    assert ferry.open(f"{token}\r\n").parts[0].shape == (8,)
    assert token.rpartition(".")[2] not in str(ferry.status())


def test_short_frames_are_checked_like_any_other(daemon):
    with Raw(daemon, push=True) as raw:
        region = raw.allocate(16)

        def put(number, *piece):
            raw.sock.sendall(compact.REQUEST.pack(compact.REQUEST_BODY.size, 1, number, *piece))
            return raw.frame()

        for number, (length, offset, part, other, cause) in enumerate(
            [
                (8, 9, 0, 0, "outside"),
                (2, 2**64 - 1, 0, 0, "outside"),
                (2**64 - 1, 1, 0, 0, "outside"),
                (8, 0, 1, 8, "no part 1"),
                (8, 0, 0, 7, "overlaps"),
                (0, 0, 0, 8, "length"),
            ],
            start=1,
        ):
            answer = put(number, length, region, part, offset, region, 0, other)
            assert cause in Response.FromString(answer).news.outcomes[0].error.message
        assert compact.SUCCESS_BODY.unpack(put(9, 8, region, 0, 0, region, 0, 8))[:3] == (1, 9, 8)


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (framed(b"\xff" * 9), gpuferry.InvalidRequest),
        (framed(b"\0too short"), gpuferry.InvalidRequest),
        (struct.pack("<I", 2**31), gpuferry.LimitExceeded),
    ],
)
@pytest.mark.parametrize("attached", [False, True])
def test_garbage_ends_that_connection_only(daemon, ferry, data, error, attached):
    with Raw(daemon, attached) as raw:
        raw.sock.sendall(data)
        assert type(raw.farewell()) is error
        assert raw.file.read() == b""
    assert ferry.allocate(1).read() == b"\0"


def test_bad_signals_and_unknown_calls(raw):
    region = raw.allocate(16)
    piece = {"length": 1, "region": region, "other_region": region, "other_offset": 8}
    with pytest.raises(gpuferry.InvalidRequest, match="no signal page"):
        raw.call(put={"transfer": {"id": 1, "piece": piece, "ready": [{}]}})
    with memfd(16) as page:
        raw.call([page.fileno()], deposit={"bundle": 5, "count": 1})
    raw.call(share_signals={"bundle": 5})
    with pytest.raises(gpuferry.InvalidRequest, match="slot 2"):
        raw.call(put={"transfer": {"id": 2, "piece": piece, "ready": [{"slot": 2}]}})
    with pytest.raises(gpuferry.InvalidRequest, match="slot 2"):
        raw.call(signal_end={"id": 2, "signal": {"slot": 2}})
    with pytest.raises(gpuferry.Unsupported):
        raw.call()
    assert pb.StatusResponse.FromString(raw.call(status={})).version


def test_descriptors_do_not_pile_up(daemon, ferry):
    process = psutil.Process(daemon.pid)
    before = process.num_fds()
    with Raw(daemon) as raw, memfd(1) as file:
        raw.call([file.fileno()] * 200, deposit={"bundle": 1, "count": 200})
        for _ in range(3):
            raw.send([file.fileno()] * 200, status={})
        assert "without a deposit" in str(raw.farewell())
    eventually(lambda: process.num_fds() <= before)


def test_a_client_that_never_reads_is_not_listened_to(daemon, ferry):
    with Raw(daemon) as raw:
        raw.sock.settimeout(1)
        with pytest.raises(TimeoutError):  # noqa: PT012
            for _ in range(2_000_000):
                raw.send(open={"token": ""})
        assert ferry.allocate(1).read() == b"\0"
    eventually(lambda: len(ferry.status().clients) == 1)


@real_gpu_only
def test_a_doctored_ipc_handle_gives_no_reach_beyond_its_memory():
    gpu, memory = drivers.load().gpus[0].uuid, Memory(CHUNK, "cuda:0")
    handle = on_gpu("export_ipc", memory.address)
    with checked_daemon() as daemon, Raw(daemon) as raw:
        for word, value in itertools.product(range(2, 6), (CHUNK // 2, 64 * CHUNK)):
            doctored = handle[: 8 * word] + struct.pack("<Q", value) + handle[8 * word + 8 :]
            for size in CHUNK, 64 * CHUNK:
                try:
                    region = raw.register({"gpu": gpu, "cuda_ipc": doctored}, {"shape": [size]})
                except gpuferry.InvalidRequest:
                    continue
                assert size == CHUNK, f"word {word} made the memory larger"
                raw.call(write={"region": region, "offset": size - 1, "data": b"x"})
                raw.call(close={"region": region})


def test_a_client_cannot_outlive_itself_by_depositing_its_socket(daemon):
    with Raw(daemon) as raw:
        raw.send([raw.sock.fileno()], deposit={"bundle": 1, "count": 1})
        assert "socket is not memory" in str(raw.farewell())
