"""Tensors for Ray's actors to make, and a way to compare them."""

import torch

LARGE = 3 << 20


def noise(size, where="cpu", seed=0):
    random = torch.Generator().manual_seed(seed)
    return torch.randint(1, 256, (size,), dtype=torch.uint8, generator=random).to(where)


def assortment(where):
    random = torch.Generator().manual_seed(1)
    dense = torch.randn(37, 53, generator=random).to(where)
    return {
        "dense": dense,
        "tied": dense.view(37, 53),
        "transposed": dense.T,
        "strided": dense[3::2, 1::5],
        "expanded": dense[0].expand(4, 53),
        "bf16": dense.bfloat16(),
        "fp8": dense.to(torch.float8_e4m3fn),
        "bool": dense > 0,
        "conjugate": torch.complex(dense, dense + 1).conj(),
        "parameter": torch.nn.Parameter(dense + 2),
        "scalar": dense[1, 1],
        "empty": dense[:0],
        "odd": noise(LARGE + 2, where)[1:],
        "host": noise(100),
    }


def described(value):
    """All that must survive the journey, in a form that holds no tensor."""
    if isinstance(value, dict):
        return {name: described(it) for name, it in value.items()}
    if not isinstance(value, torch.Tensor):
        return value
    flat = value.detach().resolve_conj().cpu().contiguous().reshape(-1)
    data = flat.view(torch.uint8).numpy().tobytes()
    return value.device.type, value.dtype, tuple(value.shape), data
