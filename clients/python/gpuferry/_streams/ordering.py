"""Order transfers after the caller's GPU streams, and streams after transfers."""

import sys
from collections.abc import Iterable
from typing import Any, TypeAlias

from gpuferry._shared.gpu import driver as drivers
from gpuferry._shared.gpu.driver import DriverError
from gpuferry._streams import signals
from gpuferry._streams.signals import Signal
from gpuferry.errors import InvalidRequest

#: A GPU's ordinal, and the framework that works on an array there (or the array's own stream).
Origin: TypeAlias = tuple[int, str | int]
#: A GPU's ordinal and a stream's handle.
Stream: TypeAlias = tuple[int, int]

#: The legacy default stream, which DLPack orders unless it is told another.
DEFAULT = 0
_CAPTURING = "stream: it is capturing a graph, and a replay would not repeat this call"


def current_streams(origins: Iterable[Origin]) -> list[Stream]:
    streams = []
    for gpu, framework in origins:
        if framework == "torch":
            # Triton calls this too: the public form builds an object, which takes ten times longer.
            streams.append((gpu, sys.modules["torch"]._C._cuda_getCurrentRawStream(gpu)))
        elif framework == "cupy":
            streams.append((gpu, sys.modules["cupy"].cuda.get_current_stream(gpu).ptr))
        elif isinstance(framework, int):
            streams.append((gpu, framework))
        elif framework != "jax":
            # Any framework may have viewed this memory.
            torch, found = sys.modules.get("torch"), []
            if torch and torch.cuda.is_initialized():
                found += current_streams([(gpu, "torch")])
            if "cupy" in sys.modules:
                found += current_streams([(gpu, "cupy")])
            streams += set(found) if found else [(gpu, DEFAULT)]
    return streams


def resolve_stream(stream: Any, origins: Iterable[Origin]) -> Stream:
    """A stream that the caller gave: a framework's object, or a raw handle."""
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) and hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    if type(handle) is not int or handle < 0:
        raise InvalidRequest(f"stream: a {type(stream).__name__} is not a CUDA stream")
    gpu = getattr(stream, "device_index", getattr(stream, "device_id", -1))
    return (gpu if gpu >= 0 else next((gpu for gpu, _ in origins), 0)), handle


def signals_after(streams: Iterable[Stream], wait: bool = True) -> list[Signal]:
    """Signals that the busy ones give once the work queued on them so far is done."""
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
                page.give(signal)  # Or its slot would never be reused.
                raise
            pending.append(signal)
    return pending


def refuse_if_capturing(streams: Iterable[Stream]) -> None:
    """Raise `InvalidRequest` if any of these streams is capturing a graph."""
    signals_after(streams, wait=False)


def hold(stream: Stream, signal: Signal) -> None:
    """Keep later work on a stream from starting until a signal is given."""
    driver, (gpu, handle) = drivers.load(), stream
    with drivers.on_gpu(driver, gpu):
        driver.await_word(handle, signals.page().address_on(gpu) + 8 * signal.slot, signal.value)
