"""Tensors of the sizes of Llama-3.1-8B's, for the benchmarks of checkpoints and weights."""

from typing import TypeAlias

import torch

from gpuferry.bench.workloads import WORKLOADS

Tensors: TypeAlias = dict[str, torch.Tensor]


def new_model(device: str, shrink: int) -> Tensors:
    return {
        f"tensor.{at}": torch.zeros(rows, 4096, dtype=torch.bfloat16, device=device)
        for at, rows in enumerate(WORKLOADS["weights"].shrunk(shrink).rows)
    }


def randomize(model: Tensors) -> None:
    for tensor in model.values():
        tensor.view(torch.int16).random_()


def checksum(model: Tensors) -> list[int]:
    """One number for each tensor, which changes if rows change places too."""
    sums = (it.view(torch.int64).sum(1) for it in model.values())
    return [int(rows.cumsum(0).sum()) for rows in sums]


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
