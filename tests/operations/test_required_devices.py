"""A daemon that must have GPUs or RDMA does not start without them."""

import subprocess
import sys

import pytest

from tests.conftest import checked_daemon
from tests.support.certificates import Authority
from tests.support.processes import metric


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--require-gpus", "cannot start: require_gpus is set: no usable NVIDIA GPU"),
        ("--require-rdma", "cannot start: require_rdma is set: "),
    ],
)
def test_it_fails_in_a_way_that_gets_it_restarted(flag, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    flags = flag, "--rdma-devices=absent", f"--run-dir={tmp_path}"
    command = [sys.executable, "-m", "gpuferryd", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 1  # The systemd unit does not restart it after status 2.
    assert cause in done.stderr
    assert not list(tmp_path.glob("*.sock"))


def test_without_the_order_a_missing_nic_only_shows_in_the_metrics():
    with checked_daemon(require_gpus=True, rdma_devices="absent") as daemon:
        assert metric(daemon, "gpuferry_gpus") > 0
        assert metric(daemon, "gpuferry_rdma_expected") == 1


@pytest.mark.parametrize("ruled_out_by", ["transports", "encrypt_payloads"])
def test_rdma_that_is_ruled_out_is_not_missed(ruled_out_by, tmp_path):
    settings = {"transports": "local,tcp"}
    if ruled_out_by == "encrypt_payloads":
        settings = {"encrypt_payloads": True, **Authority().issue(tmp_path)}
    with checked_daemon(require_rdma=True, rdma_devices="absent", **settings) as daemon:
        assert metric(daemon, "gpuferry_rdma_expected") == 0
