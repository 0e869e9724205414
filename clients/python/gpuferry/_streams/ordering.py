"""Order transfers after the caller's GPU streams, and streams after transfers."""

import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

from gpuferry._shared.gpu import driver as drivers
from gpuferry._shared.gpu.driver import DriverError
from gpuferry._streams import signals
from gpuferry._streams.signals import Signal
from gpuferry.errors import InvalidRequest

#: Says which stream may have work queued on an array: a GPU's ordinal, and either the name of the
#: framework whose current stream it is ("" if unknown), or a stream's handle.
Origin: TypeAlias = tuple[int, str | int]
#: A GPU's ordinal and a stream's handle.
Stream: TypeAlias = tuple[int, int]
#: Two calls for one origin. The first gives its current stream's handle, or None if there are
#: several. The second is `Driver.idle_test` for its GPU.
IdleTest: TypeAlias = tuple[Callable[[], int | None], Callable[[int, bool], bool]]

#: The legacy default stream, which DLPack orders unless it is told another.
DEFAULT = 0
_CAPTURING = "stream: it is capturing a graph, and a replay would not repeat this call"


def current_streams(origins: Iterable[Origin]) -> list[Stream]:
    """The streams on which the calling thread may have queued work for arrays of these origins."""
    return [(gpu, handle) for gpu, framework in origins for handle in _handles(gpu, framework)]


def _cuda_of(framework: str) -> Any:
    """Its `cuda` module, or None if that is not imported. Another thread may be importing it."""
    return getattr(sys.modules.get(framework), "cuda", None)


def _handles(gpu: int, framework: str | int) -> Collection[int]:
    if framework == "torch":
        return (_torch_stream(gpu)(),)
    if framework == "cupy":
        return (sys.modules["cupy"].cuda.get_current_stream(gpu).ptr,)
    if isinstance(framework, int):
        return (framework,)
    if framework == "jax":  # Its arrays were waited for when they were registered.
        return ()
    # We do not know who works on this memory, so ask each framework that is in use.
    found: list[int] = []
    if (cuda := _cuda_of("torch")) and cuda.is_initialized():
        found += _handles(gpu, "torch")
    if _cuda_of("cupy"):
        found += _handles(gpu, "cupy")
    return set(found) if found else (DEFAULT,)


def _torch_stream(gpu: int) -> Callable[[], int]:
    # This function is private, but Triton relies on it too. The public one builds an object, which
    # takes ten times longer.
    return partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, gpu)


def _only_handle(gpu: int, framework: str | int) -> int | None:
    handle, *others = _handles(gpu, framework)
    return None if others else handle


def _current_handle(gpu: int, framework: str | int) -> Callable[[], int | None]:
    if framework == "torch":
        return _torch_stream(gpu)
    if framework == "cupy" or isinstance(framework, int):
        return partial(_only_handle, gpu, framework)

    def of_any_framework() -> int | None:
        """`_only_handle`, in fewer calls unless CuPy is in use."""
        if "cupy" in sys.modules:
            return _only_handle(gpu, "")
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        return _torch_stream(gpu)() if cuda and cuda.is_initialized() else DEFAULT

    return of_any_framework


def idle_tests(origins: Iterable[Origin]) -> Sequence[IdleTest]:
    """The quickest way to learn that a transfer has no stream to wait for. It may miss that."""
    return [
        (_current_handle(gpu, framework), drivers.load().idle_test(gpu))
        for gpu, framework in origins
        if framework != "jax"
    ]


def resolve_stream(stream: Any, origins: Iterable[Origin]) -> Stream:
    """The GPU and handle of a stream that the caller gave as a framework's object or a raw handle.

    A raw handle does not say which GPU it belongs to, so the GPU of the first origin is assumed.
    """
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) and hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    if type(handle) is not int or handle < 0:
        raise InvalidRequest(f"stream: a {type(stream).__name__} is not a CUDA stream")
    gpu = getattr(stream, "device_index", getattr(stream, "device_id", -1))
    return (gpu if gpu >= 0 else next((gpu for gpu, _ in origins), 0)), handle


def signals_after(streams: Iterable[Stream], wait: bool = True) -> list[Signal]:
    """Have each busy stream give a signal once its queued work is done, and return those signals.

    Raises if a stream is capturing a graph. Without `wait`, that check is all that is done.
    """
    driver, pending = drivers.load(), []
    for gpu, stream in streams:
        state = driver.stream_state(gpu, stream)
        if state == "capturing":
            raise InvalidRequest(_CAPTURING)
        if wait and state == "busy":
            page = signals.page()
            base, signal = page.address_on(gpu), page.issue()
            try:
                with drivers.on_gpu(driver, gpu):
                    driver.write_word(stream, base + 8 * signal.slot, signal.value)
            except DriverError:
                # No stream will give this signal now, and until it is given its slot cannot be
                # reused.
                page.give(signal)
                raise
            pending.append(signal)
    return pending


def refuse_if_capturing(streams: Iterable[Stream]) -> None:
    """Raise `InvalidRequest` if any of these streams is capturing a graph."""
    signals_after(streams, wait=False)


def synchronize(streams: Sequence[Stream]) -> None:
    """Block until the work that is queued on these streams is done."""
    for gpu, handle in streams:
        refuse_if_capturing([(gpu, handle)])
        with drivers.on_gpu(driver := drivers.load(), gpu):
            driver.synchronize(handle)


def hold(stream: Stream, signal: Signal) -> None:
    """Keep later work on a stream from starting until a signal is given."""
    driver, (gpu, handle) = drivers.load(), stream
    with drivers.on_gpu(driver, gpu):
        driver.await_word(handle, signals.page().address_on(gpu) + 8 * signal.slot, signal.value)
