"""Find the files of a checkpoint, as Hugging Face lays them out."""

import os
import re
from pathlib import Path, PurePosixPath

from gpuferry._checkpoints.files import File, naming
from gpuferry._checkpoints.header import MAX_HEADER_BYTES, parse_object
from gpuferry.errors import InvalidRequest, LimitExceeded, NotFound

_SINGLE = "model.safetensors"
_INDEX = ".safetensors.index.json"
_NUMBERED = re.compile(r"(.*)-(\d{1,5})-of-(\d{1,5})\.safetensors")
_PICKLES = ".bin", ".pt", ".pth", ".ckpt"


def find_shards(path: Path) -> dict[Path, list[str]]:
    """The files at a path, each with the names that an index says it has."""
    with naming(path):
        listed = os.listdir(path) if path.is_dir() else None
    if listed is not None:
        return _in_folder(path, listed)
    return _in_index(path) if path.name.endswith(_INDEX) else {path: []}


def _in_folder(folder: Path, listed: list[str]) -> dict[Path, list[str]]:
    # macOS leaves a hidden twin beside each file that it copies.
    names = sorted(name for name in listed if not name.startswith("."))
    indexes = [name for name in names if name.endswith(_INDEX)]
    files = [name for name in names if name.endswith(".safetensors")]
    if _SINGLE in files:  # `transformers` prefers it too.
        return {folder / _SINGLE: []}
    if "model" + _INDEX in indexes:
        return _in_index(folder / ("model" + _INDEX))
    if len(indexes) == 1:
        return _in_index(folder / indexes[0])
    if not files:
        pickles = [name for name in names if name.endswith(_PICKLES)]
        note = f"; {pickles[0]!r} is a pickle, which is never read" if pickles else ""
        raise NotFound(f"folder {str(folder)!r}: has no .safetensors file{note}")
    if (numbered := _numbered_like(files[0])) and set(files) <= set(numbered):
        return {folder / name: [] for name in numbered}
    if len(files) > 1:
        shown = " and ".join(map(repr, (indexes or files)[:2]))
        raise InvalidRequest(f"folder {str(folder)!r}: has several checkpoints, {shown}; name one")
    return {folder / files[0]: []}


def _numbered_like(name: str) -> list[str]:
    """For a name such as "a-00002-of-00003.safetensors", the names of the whole set."""
    if not (match := _NUMBERED.fullmatch(name)):
        return []
    stem, number, count = match.groups()
    first = 0 if int(number) == 0 else 1
    numbers = (str(it).zfill(len(number)) for it in range(first, int(count) + 1))
    return [f"{stem}-{it}-of-{count}.safetensors" for it in numbers]


def _in_index(path: Path) -> dict[Path, list[str]]:
    file, shards = File.to_read(path), dict[Path, list[str]]()
    with naming(path):
        if file.size > MAX_HEADER_BYTES:
            raise LimitExceeded(f"has {file.size} bytes; an index may have {MAX_HEADER_BYTES}")
        weight_map = parse_object(file.read(file.size, 0), "the index").get("weight_map")
        if not weight_map or not isinstance(weight_map, dict):
            raise InvalidRequest("the index has no weight_map")
        for name, shard in weight_map.items():
            # An index comes from a stranger, and must not choose other files of this machine.
            where = PurePosixPath(shard if isinstance(shard, str) else "/")
            if where.is_absolute() or ".." in where.parts:
                raise InvalidRequest(f"tensor {name[:200]!r} is in no file of the index's folder")
            shards.setdefault(path.parent / where, []).append(name)
    return dict(sorted(shards.items()))
