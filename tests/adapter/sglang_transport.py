"""SGLang's NixlTransport over two buffers of noise. Its methods are the test's commands."""

import importlib.util
import sys
from unittest import mock

import numpy as np
from sglang.srt.disaggregation.transport.base import Copy, Status

# The package's __init__ imports the whole server, which needs torchvision.
_package = importlib.util.find_spec("sglang.srt.disaggregation.nixl")
sys.modules[_package.name] = importlib.util.module_from_spec(_package)
sglang = importlib.import_module(f"{_package.name}.transport")

BLOCK, BLOCKS, KEYS, HOST = 512, 64, "kv", -1


class Side:
    def __init__(self):
        # A server would have published its device.
        with mock.patch.object(sglang, "get_device", return_value=mock.Mock(device="cpu")):
            self.transport = sglang.NixlTransport.create(
                backend="UCX", backend_params={}, num_threads=8, gpu_id=0, init_timeout_s=30
            )
        self.memory = np.random.default_rng().integers(256, size=(2, BLOCKS, BLOCK), dtype=np.uint8)
        self.bases = {key: it.ctypes.data for key, it in zip(KEYS, self.memory, strict=True)}
        self.transport.register_all(
            [sglang.Registration(key, at, BLOCK * BLOCKS, HOST) for key, at in self.bases.items()]
        )

    def contents(self):
        return self.memory.reshape(-1, BLOCK).tolist()

    def card(self):
        return self.transport.agent_name, self.transport.agent_metadata.hex(), self.bases

    def meet(self, name, metadata, bases):
        self.peer = self.transport.import_registration(
            agent_name=name,
            metadata=bytes.fromhex(metadata),
            bases=bases,
            devices=dict.fromkeys(KEYS, HOST),
        )
        runs = [sglang.StridedRun(key, 0, BLOCK, BLOCK, BLOCKS) for key in KEYS]
        for side in None, self.peer:
            self.transport.prepare(side, "blocks", runs, allow_expansion=False)

    def write(self, ours, theirs):
        copies = []
        for source, target in zip(ours, theirs, strict=True):
            ranges = np.array([[source % BLOCKS, target % BLOCKS, 1]], np.uint64) * BLOCK
            copies.append(Copy(KEYS[source // BLOCKS], KEYS[target // BLOCKS], ranges))
        return self._outcome(self.transport.write_all(self.peer, copies))

    def write_prepared(self, ours, theirs):
        handles = self.transport.write_prepared(
            src_layout="blocks",
            src_indices=np.array(ours, np.int32),
            remote=self.peer,
            dst_layout="blocks",
            dst_indices=np.array(theirs, np.int32),
        )
        return self._outcome(handles)

    def _outcome(self, handles):
        while (status := self.transport.status_all(handles).status) is Status.PENDING:
            pass
        errors = [type(it.error).__name__ for it in handles if it.error]
        return status.name, errors, self.transport.is_loaded(self.peer)

    def reload(self):
        self.transport.unload(self.peer)
        self.transport.reload(self.peer)

    def close(self):
        self.transport.close()
