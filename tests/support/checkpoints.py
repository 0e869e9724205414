"""Tensors and files for the tests of checkpoints and weights."""

import json

import torch

from tests.support.hardware import noise

DTYPES = """bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64
complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
float4_e2m1fn_x2"""


def every_kind():
    tensors = {"empty": torch.zeros(0, 4), "scalar": torch.tensor(2.5), "層.重み 🙂": torch.ones(3)}
    for seed, name in enumerate(DTYPES.split()):
        dtype = getattr(torch, name)
        data = torch.from_numpy(noise(15 * dtype.itemsize, seed).copy())
        tensors[name] = (data % 2 if name == "bool" else data).view(dtype).reshape(3, 5)
    return tensors


def raw(tensors):
    """The bytes of each, so that a NaN equals itself."""
    flat = {name: it.detach().cpu().contiguous().reshape(-1) for name, it in tensors.items()}
    return {name: it.view(torch.uint8).numpy().tobytes() for name, it in flat.items()}


def contents(region):
    return {part.name: region.read(part.name) for part in region.parts}


def file_bytes(entries, data=b"", padding=0):
    """`entries` is a header's text, or by name a dtype, a shape and two offsets."""
    if not isinstance(entries, str):
        entries = json.dumps(
            {
                name: {"dtype": dtype, "shape": shape, "data_offsets": offsets}
                for name, (dtype, shape, *offsets) in entries.items()
            }
        )
    text = entries.encode() + b" " * padding
    return len(text).to_bytes(8, "little") + text + data


def write_file(path, *arguments, **keywords):
    path.write_bytes(file_bytes(*arguments, **keywords))
