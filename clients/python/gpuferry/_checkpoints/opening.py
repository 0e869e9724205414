"""Make a read-only region of a checkpoint. It blocks, as `registration` does."""

from typing import Any

from gpuferry._checkpoints.files import File, checked_path, naming, register_files
from gpuferry._checkpoints.finding import find_shards
from gpuferry._checkpoints.header import Tensor, read_header
from gpuferry._session.registration import RegionState
from gpuferry._session.session import Session
from gpuferry.errors import InvalidRequest


def open_checkpoint(session: Session, path: Any) -> RegionState:
    shards = find_shards(checked_path(session, path, "open_checkpoint"))
    #: By name, the shard that a tensor is taken from. The index has the last word on that.
    homes = {name: shard for shard, names in shards.items() for name in names}
    indexed, files, metadata = set(homes), dict[File, list[Tensor]](), dict[str, str]()
    for shard, promised in shards.items():
        file = File.to_read(shard)
        with naming(shard):
            header = read_header(file.read, file.size)
            if lacking := set(promised).difference(it.name for it in header.tensors):
                raise InvalidRequest(f"lacks {min(lacking)[:200]!r}, which the index says it has")
            for name, *_ in header.tensors:
                if homes.setdefault(name, shard) != shard and name not in indexed:
                    raise InvalidRequest(f"has {name[:200]!r}, and so does {homes[name].name!r}")
        files[file] = [it for it in header.tensors if homes[it.name] == shard]
        metadata = header.metadata | metadata
    return register_files(session, files)._replace(metadata=metadata)
