"""A bad file gets an error that names it and the cause, and harms nothing else."""

import json
import os
import pickle
import re
from random import Random

import numpy as np
import psutil
import pytest
import safetensors
import torch
from safetensors.numpy import save_file

import gpuferry
from gpuferry._checkpoints.header import MAX_HEADER_BYTES, read_header
from tests.support.checkpoints import file_bytes, write_file
from tests.support.processes import eventually

FOUR = {"a": ("U8", [4], 0, 4)}
ENTRY = '{"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}'
BAD = {
    "has only 0 bytes": b"",
    "its header needs 73 bytes, but it has 20": file_bytes(FOUR, bytes(4), 5)[:20],
    "its tensors need 72 bytes, but it has 70": file_bytes(FOUR, bytes(2)),
    "last 2 bytes belong to no tensor": file_bytes(FOUR, bytes(6)),
    "'a' and 'b' overlap": file_bytes({**FOUR, "b": ("U8", [4], 2, 6)}, bytes(6)),
    "2 bytes before 'b' belong to no": file_bytes({**FOUR, "b": ("U8", [1], 6, 7)}, bytes(7)),
    "'a': F32 of shape [4] takes 16 bytes": file_bytes({"a": ("F32", [4], 0, 4)}, bytes(4)),
    "'a': its shape and data_offsets must be whole": file_bytes({"a": ("U8", [-1], 0, 1)}),
    "larger than any memory": file_bytes({"a": ("U8", [1 << 62, 1 << 62], 0, 0)}),
    "its dtype, 'F7', is not known": file_bytes({"a": ("F7", [0], 0, 0)}),
    "does not fill whole bytes": file_bytes({"a": ("F4", [3], 0, 2)}, bytes(2)),
    "'a': needs a dtype": file_bytes('{"a": 1}'),
    "names 'a' twice": file_bytes(f'{{"a": {ENTRY}, "a": {ENTRY}}}'),
    "is not text": file_bytes(f'{{"\\ud800": {ENTRY}}}'),
    "'k' and its value must both be text": file_bytes('{"__metadata__": {"k": 1}}'),
    "is not a JSON object": file_bytes("[]"),
    "is not valid JSON": file_bytes("[" * 100_000),
    f"the limit is {MAX_HEADER_BYTES}": (MAX_HEADER_BYTES + 1).to_bytes(8, "little") + b"{}",
    "a pickle": pickle.dumps({"w": list(range(100))}),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n",
    "a GGUF file": b"GGUF\3\0\0\0" + bytes(16),
    "a web page": b"<!DOCTYPE html><title>404</title>",
    "is not a safetensors file": b"Entry not found",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def refused(ferry, path, cause, named=None, kind=gpuferry.Error):
    with pytest.raises(kind, match=f"{re.escape(repr(str(named or path)))}: .*{re.escape(cause)}"):
        ferry.open_checkpoint(path)


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file(ferry, path, cause):
    path.write_bytes(BAD[cause])
    refused(ferry, path, cause)


def test_what_torch_saves(ferry, tmp_path):
    torch.save({"w": torch.ones(4)}, path := tmp_path / "pytorch_model.bin")
    refused(ferry, path, "the pickle that torch.save writes")
    refused(ferry, tmp_path, "'pytorch_model.bin' is a pickle")


def test_what_is_no_file(ferry, path):
    refused(ferry, path, "No such file", kind=gpuferry.NotFound)
    path.symlink_to("gone")
    refused(ferry, path, "a symbolic link to nothing")
    path.unlink()
    os.mkfifo(path)
    refused(ferry, path, "is not a regular file")
    refused(ferry, f"{path}\0", "null")
    with pytest.raises(gpuferry.InvalidRequest, match="path: 7 is not a path"):
        ferry.open_checkpoint(7)


def test_bad_folders(ferry, tmp_path):
    first, second = (tmp_path / f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    write_file(second, FOUR, bytes(4))
    refused(ferry, tmp_path, "No such file", first)
    write_file(first, FOUR, bytes(4))
    refused(ferry, tmp_path, f"has 'a', and so does '{first.name}'", second)
    write_file(tmp_path / "other.safetensors", {})
    refused(ferry, tmp_path, "has several checkpoints")
    index = tmp_path / "model.safetensors.index.json"
    for weight_map, cause, named in (
        ({"b": first.name}, "lacks 'b', which the index says it has", first),
        ({"a": "lost.safetensors"}, "No such file", tmp_path / "lost.safetensors"),
        ({"a": f"../{tmp_path.name}/{first.name}"}, "no file of the index's folder", index),
        ({"a": str(first)}, "no file of the index's folder", index),
        (None, "has no weight_map", index),
    ):
        index.write_text(json.dumps({"weight_map": weight_map}))
        refused(ferry, tmp_path, cause, named)


def test_garbled_headers_are_judged_as_the_library_judges_them():
    random, accepted = Random(1), 0
    good = file_bytes({"a": ("F16", [2, 3], 4, 16), "b": ("I8", [4], 0, 4)}, bytes(16))
    for _ in range(4000):
        data = bytearray(good)
        data[random.randrange(8, len(good) - 16)] = random.choice(b'0123468 ,:"[]{}-.eab')
        try:
            theirs = {name: it["shape"] for name, it in safetensors.deserialize(bytes(data))}
        except safetensors.SafetensorError:
            theirs = None
        try:
            found = read_header(lambda count, at: bytes(data[at : at + count]), len(data))
            ours = {it.name: list(it.spec.shape) for it in found.tensors}
        except gpuferry.Error:
            ours = None
        # The library lets the later of two equal names win.
        assert ours == theirs or (ours is None and len(theirs) < 2), data
        accepted += ours is not None
    assert 100 < accepted < 1000


def cut(path):
    os.truncate(path, 1000)


def rewrite(path):
    with path.open("r+b") as file:
        file.seek(500)
        file.write(b"x")
    os.utime(path, ns=(0, 0))  # The file system's clock may not have ticked yet.


@pytest.mark.parametrize(("change", "cause"), [(cut, "has shrunk"), (rewrite, "been modified")])
def test_a_file_that_changes_fails_only_its_own_transfers(ferry, owner, path, change, cause):
    for it in path, (sound := path.with_name("sound.safetensors")):
        save_file({"w": np.ones(1 << 20, "uint8")}, it)
    checkpoint, other = ferry.open_checkpoint(path), ferry.open_checkpoint(sound)
    mine = owner.allocate_like(checkpoint)
    change(path)
    with pytest.raises(gpuferry.NotFound, match=f"model.safetensors.*{cause}"):
        owner.get(checkpoint.share(), mine).wait()
    owner.get(other.share(), mine).wait()
    assert mine.arrays()["w"].all()


def test_closing_it_lets_go_of_the_file(daemon, ferry, path):
    def is_open(pid):
        return any(it.path == str(path) for it in psutil.Process(pid).open_files())

    write_file(path, FOUR, b"abcd")
    with ferry.open_checkpoint(path) as checkpoint:
        assert checkpoint.read("a") == b"abcd"
        assert is_open(daemon.pid)
    eventually(lambda: not is_open(daemon.pid) and not is_open(os.getpid()))


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json"])
def test_json_with_too_many_items_is_refused_before_it_is_parsed(ferry, tmp_path, name):
    """Parsed, 100 MB of it would take gigabytes."""
    text = '{"weight_map": [' + "[]," * (1 << 20) + "0]}"
    (tmp_path / name).write_bytes(text.encode() if "index" in name else file_bytes(text))
    with pytest.raises(gpuferry.LimitExceeded, match="more than 2097152 strings"):
        ferry.open_checkpoint(tmp_path)


def test_json_within_a_string_of_metadata_is_one_item():
    metadata = {"folder": "C:\\", "tokenizer": '"{[,' * (1 << 20)}
    data = file_bytes(json.dumps({"__metadata__": metadata}))
    assert read_header(lambda count, at: data[at : at + count], len(data)).metadata == metadata
