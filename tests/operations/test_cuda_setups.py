"""NVIDIA's drivers, bindings and modes that differ from those of the usual machine."""

import os
import tomllib
from pathlib import Path

import psutil
import pytest
from cuda.bindings import driver as cu
from packaging.requirements import Requirement

import gpuferry
from gpuferry._shared.gpu.cuda import CudaDriver
from tests.conftest import checked_daemon
from tests.support.hardware import fault, standin_only
from tests.support.processes import await_log


def driver_problems(ferry):
    return [it for it in ferry.diagnose() if it.subject == "driver" and it.cost]


def test_bindings_that_hold_the_gil_are_not_installed():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    needs = {it.name: it.specifier for it in map(Requirement, project["dependencies"])}
    releases = "12.9.0", "12.9.1", "13.0.0"
    assert list(needs["cuda-bindings"].filter(releases)) == ["12.9.1", "13.0.0"]


@standin_only
def test_a_driver_older_than_the_bindings_is_told_what_to_install(daemon, ferry, caplog):
    assert not driver_problems(ferry)
    with fault(daemon, "cuda-11"), fault(psutil.Process(), "cuda-11"):
        (finding,) = driver_problems(ferry)
        CudaDriver()
    assert "driver is for CUDA 11" in finding.detail
    for text in finding.fix, caplog.text:
        assert "pip install 'cuda-bindings<13'" in text


@standin_only
def test_mig_instances_have_their_own_names_with_the_bindings_of_cuda_12(monkeypatch):
    per_instance = getattr(cu, "cuDeviceGetUuid_v2", cu.cuDeviceGetUuid)
    monkeypatch.setattr(cu, "cuDeviceGetUuid_v2", per_instance, raising=False)
    monkeypatch.setattr(cu, "cuDeviceGetUuid", lambda device: per_instance(0))
    assert len({gpu.uuid for gpu in CudaDriver().gpus}) == 3


@standin_only
def test_exclusive_compute_mode_is_named_by_doctor_and_by_the_error():
    with checked_daemon() as daemon, daemon.connect() as ferry, fault(daemon, "taken"):
        findings = driver_problems(ferry)
        assert len(findings) == 3
        assert all(it.broken and "exclusive-process compute mode" in it.detail for it in findings)
        with pytest.raises(gpuferry.DeviceError, match=r"exclusive-process.*compute-mode=DEFAULT"):
            ferry.allocate(8, device="cuda:0")
        with fault(daemon, "mps"):
            assert not driver_problems(ferry)
            assert ferry.allocate(8, device="cuda:0").read() == bytes(8)


@standin_only
def test_an_error_of_an_external_device_ends_the_daemon():
    with checked_daemon() as daemon, daemon.connect() as ferry:
        region = ferry.allocate((2, 1 << 20), device="cuda:0")
        with fault(daemon, "external"), pytest.raises(gpuferry.DeviceError, match="EXTERNAL"):
            ferry.put(region[0], region[1]).wait()
        await_log(daemon, "only a new process can use it again")
        assert daemon._process.wait(30) == os.EX_SOFTWARE
