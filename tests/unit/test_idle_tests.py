"""The quick look at a caller's streams, for frameworks that need a real GPU to have any."""

import sys
from types import SimpleNamespace as Fake

import pytest

from gpuferry._streams import ordering


@pytest.fixture
def streams(monkeypatch):
    """Each framework's current stream, and the GPU's streams that are busy."""
    state = Fake(torch=5, cupy=5, busy=set())
    torch = Fake(
        _C=Fake(_cuda_getCurrentRawStream=lambda gpu: state.torch + gpu),
        cuda=Fake(is_initialized=lambda: True),
    )
    cupy = Fake(cuda=Fake(get_current_stream=lambda gpu: Fake(ptr=state.cupy + gpu)))
    driver = Fake(idle_test=lambda gpu: lambda handle: (gpu, handle) not in state.busy)
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(ordering.drivers, "load", lambda: driver)
    return state


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_it_follows_the_stream_that_is_current_at_each_transfer(streams, framework):
    ((current, is_idle),) = ordering.idle_tests([(1, framework)])
    streams.busy.add((1, 8))
    assert is_idle(current())
    setattr(streams, framework, 7)
    assert not is_idle(current())


def test_memory_of_unknown_origin_has_one_stream_only_while_the_frameworks_agree(streams):
    ((current, _),) = ordering.idle_tests([(0, "")])
    assert current() == 5
    streams.cupy = 6
    assert current() is None


def test_memory_of_unknown_origin_follows_pytorch_once_that_uses_a_gpu(streams, monkeypatch):
    ((current, _),) = ordering.idle_tests([(1, "")])
    monkeypatch.delitem(sys.modules, "cupy")
    assert current() == 6
    sys.modules["torch"].cuda.is_initialized = lambda: False
    assert current() == ordering.DEFAULT
