"""Read the tensors of safetensors files through the daemon."""

from collections.abc import Callable, Iterator, Sequence

import torch

from gpuferry import Client, Region, Transfer

#: Two batches are in memory at a time: the model takes one while the daemon reads the next.
BATCH_BYTES = 256 << 20

Tensors = Iterator[tuple[str, torch.Tensor]]


def read_tensors(
    ferry: Client, files: Sequence[str], device: str, is_wanted: Callable[[str], bool]
) -> Tensors:
    """No memory is used twice, since vLLM may hold a tensor until the rest of its layer comes."""
    for file in files:
        with ferry.open_checkpoint(file) as checkpoint:
            ready: Tensors = iter(())
            for batch in _batches(checkpoint, is_wanted):
                region = ferry.allocate_like(batch, device)
                sides = [[it[name] for name in batch] for it in (checkpoint, region)]
                reading = ferry.put(sides[0], sides[1], timeout=None, label="vllm load")
                yield from ready
                ready = _finished(region, reading)
            yield from ready


def _finished(region: Region, reading: Transfer) -> Tensors:
    with region:
        reading.wait()
        tensors: dict[str, torch.Tensor] = region.arrays(torch.from_dlpack)
    return iter(tensors.items())


def _batches(
    checkpoint: Region, is_wanted: Callable[[str], bool]
) -> Iterator[dict[str, torch.Tensor]]:
    """Yield tensors with no memory. They are in order of name, which keeps a layer's together."""
    batch: dict[str, torch.Tensor] = {}
    size = 0
    for name, part in sorted((str(it.name), it) for it in checkpoint.parts):
        if is_wanted(name):
            dtype = getattr(torch, part.dtype)
            batch[name] = torch.empty(part.shape, dtype=dtype, device="meta")
            size += batch[name].nbytes
            if size >= BATCH_BYTES:
                yield batch
                batch, size = {}, 0
    if batch:
        yield batch
