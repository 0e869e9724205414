"""A saved file is one that the `safetensors` library reads, and appears whole or not at all."""

import errno
import os
import resource
import signal
from contextlib import suppress

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, load_model

import gpuferry
from tests.conftest import checked_daemon
from tests.support.checkpoints import contents, every_kind, raw
from tests.support.faults import limited
from tests.support.hardware import noise, real_gpu_only
from tests.support.nodes import Restartable
from tests.support.processes import run_child


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_every_kind_of_tensor(ferry, device, path):
    tensors = every_kind() | {"large": torch.from_numpy(noise(40 << 20, 1).copy())}
    tensors["transposed"] = torch.randn(300, 500).T
    ferry.put(given := ferry.register(tensors), region := ferry.allocate_like(given, device)).wait()
    for source in given, region:
        receipt = ferry.save_checkpoint(source, path, {"étape": "7"}).wait()
        assert receipt.nbytes == sum(it.nbytes for it in tensors.values())
        found = load_file(path)
        assert raw(found) == raw(tensors)
        assert all(
            (it.dtype, it.shape) == (found[n].dtype, found[n].shape) for n, it in tensors.items()
        )
        assert safe_open(path, "pt").metadata() == {"étape": "7"}
        assert os.listdir(path.parent) == [path.name]


def test_tied_weights_are_saved_once(ferry, path):
    def tied():
        model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
        model[1].weight = model[0].weight
        return model

    saved, loaded = tied(), tied()
    ferry.save_checkpoint(ferry.register(saved.state_dict()), path).wait()
    assert load_file(path).keys() == {"0.weight", "1.bias"}
    load_model(loaded, path)
    assert raw(loaded.state_dict()) == raw(saved.state_dict())


def test_a_checkpoint_saved_over_itself(ferry, path):
    ferry.save_checkpoint(ferry.register(tensors := every_kind()), path).wait()
    ferry.save_checkpoint(old := ferry.open_checkpoint(path), path, {"new": "yes"})
    ferry.flush()
    assert ferry.open_checkpoint(path).metadata == {"new": "yes"}
    assert contents(old) == raw(load_file(path)) == raw(tensors)


@real_gpu_only
def test_it_follows_the_callers_stream(ferry, path):
    region = ferry.register({"w": (weight := torch.zeros(1 << 20, device="cuda"))})
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        weight.fill_(2)
        torch.cuda._sleep(500_000_000)
        weight.fill_(1)
        saving = ferry.save_checkpoint(region, path)
    saving.wait()
    assert (load_file(path)["w"] == 1).all()


def test_bad_requests(ferry, other, path):
    named = ferry.register({"w": np.ones(2)})
    for source, where, metadata, cause in (
        (ferry.allocate(2), path, None, "its parts need names"),
        (named[:1], path, None, "must be a whole region"),
        (other.register({"w": np.ones(2)}), path, None, "this client's own"),
        (ferry.register({"z": np.ones(2, "complex128")}), path, None, "'z': safetensors has no"),
        (ferry.register({"__metadata__": np.ones(2)}), path, None, "reserves that name"),
        (named, path, {"step": 7}, "'step' and its value must both be text"),
        (named, path.parent, None, "is a folder"),
        (named, path / "w.safetensors", None, "w.safetensors': No such file"),
    ):
        with pytest.raises(gpuferry.Error, match=cause):
            ferry.save_checkpoint(source, where, metadata).wait()
    assert not os.listdir(path.parent)


@pytest.fixture(params=["unnamed", "hidden"])
def temporary_file(request, monkeypatch):
    def as_on_nfs(path, flags, *arguments, real=os.open, **keywords):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return real(path, flags, *arguments, **keywords)

    if request.param == "hidden":
        monkeypatch.setattr(os, "open", as_on_nfs)


def is_as_before(path):
    return os.listdir(path.parent) == [path.name] and path.read_bytes() == b"before"


def test_a_full_disk_fails_only_that_save(path, temporary_file):
    path.write_bytes(b"before")
    with checked_daemon() as daemon, daemon.connect() as ferry:
        region = ferry.allocate_like({"w": np.zeros(40 << 20, "uint8")})
        full = pytest.raises(gpuferry.LimitExceeded, match=r"model\.safetensors': File too large")
        with limited(daemon, resource.RLIMIT_FSIZE, 20 << 20), full:
            ferry.save_checkpoint(region, path).wait()
        assert is_as_before(path)
        ferry.save_checkpoint(region, path).wait()
    assert load_file(path)["w"].shape == (40 << 20,)


@pytest.mark.parametrize("end", ["cancel", "kill the daemon"])
def test_a_save_that_is_stopped_leaves_what_was_there(path, temporary_file, end):
    path.write_bytes(b"before")
    with Restartable() as node, node.connect(reconnect=0) as ferry:
        region = ferry.register({"w": np.ones(1 << 20)})
        os.kill(node.pid, signal.SIGSTOP)
        saving = ferry.save_checkpoint(region, path)
        with pytest.raises(TimeoutError):
            saving.wait(0.1)
        if end == "cancel":
            saving.cancel()
            os.kill(node.pid, signal.SIGCONT)
        else:
            node.stop(signal.SIGKILL)
        with pytest.raises(gpuferry.Cancelled if end == "cancel" else gpuferry.Unavailable):
            saving.wait()
    assert is_as_before(path)


def save_and_leave(run_dir, path, how):
    import os

    ferry = gpuferry.connect(run_dir)
    if how == "killed":  # Once every byte has been written.
        os.fsync = lambda _: (print("written"), os._exit(0))
    ferry.save_checkpoint(ferry.register({"w": np.ones(4 << 20, "uint8")}), path)


def test_a_saver_that_is_killed_leaves_what_was_there(daemon, path):
    path.write_bytes(b"before")
    assert run_child(save_and_leave, str(daemon.run_dir), str(path), "killed") == "written"
    assert path.read_bytes() == b"before"
    with suppress(OSError):  # Only a file system with no unnamed files keeps a hidden one.
        os.close(os.open(path.parent, os.O_RDWR | os.O_TMPFILE))
        assert is_as_before(path)


def test_a_saver_that_just_exits_finishes_first(daemon, path):
    run_child(save_and_leave, str(daemon.run_dir), str(path), "exits")
    assert load_file(path)["w"].sum() == 4 << 20


def test_a_path_that_ends_in_a_slash_is_no_file(ferry, tmp_path):
    with pytest.raises(gpuferry.InvalidRequest, match="step-1/' is a folder; name a file"):
        ferry.save_checkpoint(ferry.register({"a": np.ones(3)}), f"{tmp_path}/step-1/")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("mode", [0o600, 0o444])
def test_a_file_that_is_replaced_keeps_its_permissions(ferry, tmp_path, mode):
    (path := tmp_path / "model.safetensors").touch(mode)
    ferry.save_checkpoint(ferry.register({"a": np.ones(3)}), path).wait()
    assert path.stat().st_mode & 0o777 == mode


def test_a_checkpoint_says_why_it_has_no_arrays(ferry, tmp_path):
    ferry.save_checkpoint(ferry.register({"a": np.ones(3)}), tmp_path / "a").wait()
    with pytest.raises(gpuferry.Unsupported, match="a checkpoint lies in files"):
        ferry.open_checkpoint(tmp_path / "a").arrays()
