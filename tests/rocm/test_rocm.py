"""What differs on ROCm, through the real bindings: on the C stand-in, or on an AMD GPU."""

import gzip
import os
import re
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from rocm.bindings import hip

import gpuferry
from gpuferry._shared import dlpack
from gpuferry._shared.gpu import driver as drivers
from gpuferry._shared.gpu import rocm_dma_buf
from gpuferry._shared.gpu.driver import DriverError
from gpuferry._shared.gpu.hip import call
from gpuferry._shared.gpu.rocm import RocmDriver
from tests.support.hardware import CHUNK, Memory, View, noise, on_gpu
from tests.support.processes import child, metric, run_child
from tests.support.raw import Raw

c_standin_only = pytest.mark.skipif(
    drivers.load().gpus[0].name != "HIP stand-in", reason="relies on how the C stand-in is made"
)
BOTH_OPTIONS = "CONFIG_DMABUF_MOVE_NOTIFY=y\nCONFIG_PCI_P2PDMA=y\n"


def with_word(handle, at, value, size=8):
    return handle[:at] + value.to_bytes(size, "little") + handle[at + size :]


def claim(raw, handle, size, gpu=0):
    memory = {"gpu": drivers.load().gpus[gpu].uuid, "cuda_ipc": handle}
    return raw.register(memory, {"shape": [size]})


def test_devices_are_named_as_pytorch_on_rocm_names_them(ferry):
    gpus = drivers.load().gpus
    assert [gpu.uuid for gpu in ferry.status().gpus] == [gpu.uuid for gpu in gpus]
    assert len({gpu.uuid for gpu in gpus}) == len(gpus)
    for gpu in gpus:
        assert re.fullmatch(f"GPU-([0-9a-f]{{16}}|{gpu.pci})", gpu.uuid)
        with ferry.allocate(5000, device=gpu.uuid) as region:
            assert region.parts[0].device == f"cuda:{gpu.ordinal}"
            assert region.__dlpack_device__() == (dlpack.ROCM, gpu.ordinal)
            assert ferry.register(DlpackOnly(region)).parts == region.parts
            assert not any(region.read())


class DlpackOnly:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


def test_the_kernel_moves_pieces_at_every_alignment(ferry):
    source, rows = Memory(1 << 16, "cuda:0", seed=1), [5, 0, 7, 2, 6, 3]
    data = source.read().reshape(8, -1)
    mine = ferry.register(source.view(data.shape))
    for skew in range(17):
        for width in 1, 15, 33, 64, 4099:
            destination = Memory(source.size, "cuda:0")
            with ferry.register(destination.view(data.shape)) as theirs:
                ferry.put(mine[rows, 3 : 3 + width], theirs[:6, skew : skew + width]).wait()
            expected = np.zeros_like(data)
            expected[:6, skew : skew + width] = data[rows, 3 : 3 + width]
            assert np.array_equal(destination.read(), expected.ravel()), (skew, width)


def test_regions_of_one_allocation_share_a_mapping(daemon, ferry):
    memory = Memory(CHUNK, "cuda:0", seed=1)
    first = ferry.register(memory.view((100,)))
    hits = metric(daemon, "gpuferry_mapping_lookups_total", result="hit")
    second = ferry.register(memory.view((100,), offset=4096))
    assert metric(daemon, "gpuferry_mapping_lookups_total", result="hit") == hits + 1
    first.close()
    assert second.read() == memory.read(4096, 100).tobytes()


def test_no_two_allocations_have_one_handle():
    handles = set()
    for _ in range(4):
        address = on_gpu("allocate", CHUNK)
        handles.add(on_gpu("export_ipc", address))
        on_gpu("free", address)
    assert len(handles) == 4


def test_claims_are_checked_against_the_real_allocation(daemon):
    memory = Memory(CHUNK, "cuda:0")
    handle = on_gpu("export_ipc", memory.address)
    with Raw(daemon) as raw:
        for cause, lie, size in (
            (f"claims bytes 0 to {CHUNK + 1}", handle, CHUNK + 1),
            ("not all there", with_word(handle, 32, CHUNK + 1), CHUNK + 1),
            ("not all there", with_word(handle, 32, 64 * CHUNK), 1),
            ("not for the start", with_word(handle, 40, CHUNK), 1),
            ("has 64 bytes", handle[:63], 1),
            ("hipIpcOpenMemHandle", bytes(64), 1),
        ):
            with pytest.raises(gpuferry.InvalidRequest, match=cause):
                claim(raw, lie, size)
        if len(drivers.load().gpus) > 1:
            with pytest.raises(gpuferry.InvalidRequest, match="another GPU"):
                claim(raw, handle, 1, gpu=1)
        assert claim(raw, handle[:64], CHUNK)  # As a client in another language would send it.
        assert claim(raw, with_word(handle, 48, daemon.pid, 4), CHUNK)  # As from a container.


@pytest.mark.parametrize("allocator", ["managed", pytest.param("pool", marks=c_standin_only)])
def test_memory_with_no_handle_is_served_by_its_owner(ferry, allocator):
    make, last = {
        "managed": (hip.hipMallocManaged, hip.hipMemAttachGlobal),
        "pool": (hip.hipMallocAsync, None),
    }[allocator]
    address = int(call(make, 9000, last)[1])
    assert on_gpu("allocation", address + 1)[:3] == ("private", address, 9000)
    assert drivers.load().gpu_of(address) == 0
    assert hip.hipGetLastError()[0] == hip.hipError_t.hipSuccess
    source, copied = Memory(9000, "cuda:0", seed=1), np.empty(9000, np.uint8)
    with ferry.register(View(SimpleNamespace(address=address), 0, (9000,), "u1", None)) as region:
        assert ferry.put(ferry.register(source.view()), region).wait().staged
    on_gpu("copy", copied.ctypes.data, address, 9000, 0)
    on_gpu("synchronize", 0)
    assert np.array_equal(copied, source.read())
    assert drivers.load().gpu_of(copied.ctypes.data) is None


def test_a_capture_is_refused_and_not_spoiled(ferry):
    region, stream = ferry.allocate((2, 8), device="cuda:0"), on_gpu("create_stream", False)
    call(hip.hipStreamBeginCapture, stream, hip.hipStreamCaptureMode.hipStreamCaptureModeGlobal)
    with pytest.raises(gpuferry.InvalidRequest, match="capturing"):
        ferry.put(region[0], region[1], stream=stream)
    assert hip.hipStreamEndCapture(stream)[0] == hip.hipError_t.hipSuccess


def test_the_applications_device_and_last_error_are_left_alone(ferry):
    last = f"cuda:{len(drivers.load().gpus) - 1}"
    ferry.allocate(8, device=last).close()
    with pytest.raises(gpuferry.LimitExceeded, match="no room"):
        ferry.allocate(1 << 42, device=last)
    assert call(hip.hipGetDevice)[1] == 0
    assert hip.hipGetLastError()[0] == hip.hipError_t.hipSuccess


def test_a_kernel_that_does_not_compile_says_why():
    with pytest.raises(DriverError, match=r"(?s)cannot compile for gfx.*nonsense"):
        on_gpu("load_kernel", b"nonsense kernel;", b"", "kernel")


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Where the kernel's config is looked for."""
    path = tmp_path / "config.gz"
    monkeypatch.setattr(rocm_dma_buf, "KERNEL_CONFIGS", [tmp_path / "absent", path])
    return path


@c_standin_only
@pytest.mark.parametrize(
    ("setting", "runtime", "kernel", "obstacle"),
    [
        ("on", True, BOTH_OPTIONS, None),
        ("trust-kernel", True, None, None),
        ("", True, BOTH_OPTIONS, "GPUFERRY_ROCM_DMA_BUF is 'off'"),
        ("yes", True, BOTH_OPTIONS, "is 'yes', not 'on'"),
        ("trust-kernel", False, BOTH_OPTIONS, "HSA runtime does not support"),
        ("on", True, None, "unreadable.*trust-kernel"),
        ("on", True, "CONFIG_PCI_P2PDMA=y\n", "lacks CONFIG_DMABUF_MOVE_NOTIFY$"),
        ("trust-kernel", True, "# CONFIG_PCI_P2PDMA is not set\n", "lacks .* CONFIG_PCI_P2PDMA"),
    ],
)
def test_dma_buf_needs_the_setting_the_runtime_and_the_kernel(
    monkeypatch, config, setting, runtime, kernel, obstacle
):
    monkeypatch.setenv("GPUFERRY_ROCM_DMA_BUF", setting)
    if not runtime:
        monkeypatch.setenv("HSA_STANDIN_NO_DMA_BUF", "1")
    if kernel:
        config.write_bytes(gzip.compress(kernel.encode()))
    driver, memory = RocmDriver(), Memory(9000, "cuda:0", seed=1)
    for _ in range(2):
        if obstacle:
            with pytest.raises(DriverError, match=obstacle):
                driver.export_dma_buf(memory.address, 100)
        else:
            descriptor, offset = driver.export_dma_buf(memory.address + 77, 100)
            assert os.pread(descriptor, 100, offset) == noise(9000, 1)[77:177].tobytes()
            os.close(descriptor)
        # The first answer stands.
        monkeypatch.setenv("GPUFERRY_ROCM_DMA_BUF", "trust-kernel" if obstacle else "off")


@c_standin_only
def test_a_failed_export_is_an_error_that_says_why(monkeypatch, config):
    monkeypatch.setenv("GPUFERRY_ROCM_DMA_BUF", "trust-kernel")
    driver, memory = RocmDriver(), Memory(9000, "cuda:0")
    with pytest.raises(DriverError, match="INVALID_ALLOCATION"):
        driver.export_dma_buf(memory.address, 9001)
    imported, size = driver.open_ipc(driver.export_ipc(memory.address))
    with pytest.raises(DriverError, match="only the process that allocated"):
        driver.export_dma_buf(imported, size)
    driver.close_ipc(imported)


@c_standin_only
@pytest.mark.parametrize("setting", ["trust-kernel", "off"])
def test_the_daemon_gets_the_dma_buf_or_the_reason(monkeypatch, setting):
    def program():
        import sys

        from gpuferry import embedding
        from gpuferry._shared.gpu import rocm_dma_buf

        rocm_dma_buf.KERNEL_CONFIGS.clear()
        embedding.COMMAND = [sys.executable, "-m", "tests.rdma.witness"]
        with gpuferry.embedded() as daemon, daemon.connect() as ferry:
            ferry.register(Memory(9000, "cuda:0").view(offset=77))
            print(daemon.log())

    log = run_child(program, env={"GPUFERRY_ROCM_DMA_BUF": setting})
    (seen,) = re.findall("^dma-buf:.*", log, re.MULTILINE)
    assert ("is 'off'" if setting == "off" else f"{8192 + 77}, {8192 + 9000}") in seen


@c_standin_only
def test_the_runtime_that_a_framework_has_loaded_is_used(tmp_path):
    def program(bundled):
        import ctypes

        ctypes.CDLL(f"{bundled}/libamdhip64.so")
        from gpuferry._shared.gpu import driver, hip

        print(len(driver.load().gpus), *hip.loaded("libamdhip64"), os.environ["ROCM_PATH"])

    root = os.environ["ROCM_PATH"]
    bundled = shutil.copytree(Path(root, "lib"), tmp_path / "torch" / "lib")
    assert run_child(program, str(bundled)) == f"3 {bundled}/libamdhip64.so {root}"


@c_standin_only
@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"HIP_STANDIN_NO_DEVICE": "1"}, "no usable AMD GPU: hipInit: hipErrorNoDevice"),
        ({"GPUFERRY_GPU_DRIVER": "metal"}, "not 'cuda' or 'rocm'"),
        ({"GPUFERRY_GPU_DRIVER": "", "CUDA_VISIBLE_DEVICES": ""}, "HIP stand-in"),
    ],
)
def test_choosing_the_driver(variables, reason):
    def program():
        try:
            print(gpuferry._shared.gpu.driver.load().gpus[0].name)
        except gpuferry.Unsupported as error:
            print(error)

    assert reason in run_child(program, env=variables)


@c_standin_only
def test_the_stand_in_faults_on_a_kernels_first_stray_byte():
    def program():
        from gpuferry._shared.gpu import driver, scatter

        driver.load().enter(0)
        launch = scatter.Launch(scatter.Kernels(driver.load(), driver.load().gpus[0]))
        a, b = Memory(1000, "cuda:0"), Memory(1001, "cuda:0")
        for size in 1000, 1001:
            launch.describe(scatter.contiguous(b.address), scatter.contiguous(a.address), size, 1)
            launch.queue(0)
            on_gpu("synchronize", 0)
            print(size)

    with child(program, prefix=["prlimit", "--core=0"]) as process:
        assert process.stdout.read() == "1000\n"
        assert process.wait() == -signal.SIGABRT


@c_standin_only
def test_a_client_in_another_ipc_mode_is_told_of_the_variable(daemon, monkeypatch):
    memory = Memory(CHUNK, "cuda:0")
    monkeypatch.setenv("HSA_ENABLE_IPC_MODE_LEGACY", "0")
    cause = "agree on HSA_ENABLE_IPC_MODE_LEGACY, which is unset in the daemon"
    with daemon.connect() as ferry, pytest.raises(gpuferry.InvalidRequest, match=cause):
        ferry.register(memory.view())


def test_a_blocking_event_makes_its_device_block_and_a_client_leaves_that_alone(daemon):
    def program(run_dir):
        from rocm.bindings import hip

        def blocks():
            return hip.hipGetDeviceFlags()[1] == hip.hipDeviceScheduleBlockingSync

        with gpuferry.connect(run_dir) as ferry:
            region = ferry.allocate((2, 1 << 20), device="cuda:0")
            ferry.put(region[0], region[1]).wait()
        print(blocks())
        on_gpu("create_event", True)
        print(blocks())

    assert run_child(program, daemon.run_dir).split() == ["False", "True"]
