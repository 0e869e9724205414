"""The ranks of one SGLang server, as far as its NixlKVManager. Its methods are the test's commands.

There is no scheduler and no model: the caches hold noise, and all ranks share this process.
"""

import importlib.util
import os
import sys
import threading
from unittest import mock

import numpy as np
import transformers  # noqa: F401  It must find that torchvision is absent before that is faked.

from tests.support import standin

standin.install()

from tests.support.hardware import memory, noise  # noqa: E402

# SGLang's settings import its image models, and torchvision does not load beside PyTorch for CPUs.
if not importlib.util.find_spec("torchvision"):
    for name in "torchvision", "torchvision.transforms", "torchvision.transforms.functional":
        sys.modules[name] = mock.MagicMock(__spec__=None)
# Sharding of the cache's pages is off here, and its module imports every quantization library.
sys.modules["sglang.srt.mem_cache.page_interleave"] = mock.Mock()

from sglang.srt import runtime_context  # noqa: E402
from sglang.srt.disaggregation import nixl  # noqa: E402
from sglang.srt.disaggregation.base.conn import KVArgs, KVPoll  # noqa: E402
from sglang.srt.disaggregation.common.conn import KVTransferError  # noqa: E402
from sglang.srt.disaggregation.mode import DisaggregationMode  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402

STATES = {value: name for name, value in vars(KVPoll).items() if name.istitle() or "For" in name}
# Each request also has a row in every one of these host buffers, for its first token and the like.
AUX_SHAPE = 2, 8, 64


class Rank:
    def __init__(self, role, port, ranks, rank, kind, shape):
        """`shape` is the whole model's: K and V of each layer, pages, tokens, heads and bytes."""
        buffers, pages, tokens, heads, head_bytes = shape
        self.shape = buffers, pages, tokens, max(1, heads // ranks), head_bytes
        size, seed = int(np.prod(self.shape)), [port, rank, role == "decode"]
        self.cache = memory({"VRAM": "cuda:0", "DRAM": "plain"}[kind], size)
        self.cache.write(noise(size, seed))
        self.aux = noise(np.prod(AUX_SHAPE), [*seed, 1]).reshape(AUX_SHAPE)
        base = self.cache.address if kind == "VRAM" else self.cache.bytes.ctypes.data

        settings = ServerArgs(
            model_path="dummy",
            device="cpu",
            host="127.0.0.1",
            tp_size=ranks,
            disaggregation_mode=role,
            disaggregation_transfer_backend="nixl",
            disaggregation_bootstrap_port=port,
        )
        placement = runtime_context.SpawnRanks(world_rank=rank, gpu_id=0)
        runtime_context.reset_context()
        runtime_context.publish(settings, role="scheduler", ranks=placement)
        runtime_context.get_parallel().override_permanently(pp_group=None)

        arguments = KVArgs()
        vars(arguments).update(
            engine_rank=rank,
            gpu_id=0,
            ib_device=None,
            pp_rank=0,
            system_dp_rank=0,
            prefill_start_layer=0,
            prefill_end_layer=buffers // 2,
            page_size=tokens,
            kv_head_num=self.shape[3],
            total_kv_head_num=heads,
            kv_cache_dtype_str="bfloat16",
            kv_data_ptrs=list(range(base, base + size, size // buffers)),
            kv_data_lens=[size // buffers] * buffers,
            kv_item_lens=[size // buffers // pages] * buffers,
            kv_data_mem_kinds=[kind] * buffers,
            kv_layer_ids=[],
            aux_data_ptrs=[it.ctypes.data for it in self.aux],
            aux_data_lens=[it.nbytes for it in self.aux],
            aux_item_lens=[it[0].nbytes for it in self.aux],
            state_types=[],
            state_data_ptrs=[],
            state_data_lens=[],
            state_item_lens=[],
            state_layer_ids=[],
            state_dim_per_tensor=[],
        )
        self.manager = nixl.NixlKVManager(arguments, DisaggregationMode(role), settings)
        #: The sender or receiver of each request, by its bootstrap room.
        self.requests = {}


class Server:
    def start(self, role, run_dir, port, ranks, kind, shape):
        """Make new ranks. `port` is that of the prefill's bootstrap server."""
        os.environ["GPUFERRY_RUN_DIR"], self.address = run_dir, f"127.0.0.1:{port}"
        if role == "prefill":
            self.bootstrap = nixl.NixlKVBootstrapServer("127.0.0.1", port)
        self.ranks = [Rank(role, port, ranks, rank, kind, shape) for rank in range(ranks)]

    def stop(self):
        for rank in self.ranks:
            rank.manager.transport.close()

    def delay_new_peers(self):
        """Until `admit_new_peers`, as a busy bootstrap thread would."""
        manager, self.admitting = self.ranks[0].manager, threading.Event()
        add = manager._add_remote_peer
        manager._add_remote_peer = lambda peer: self.admitting.wait() and add(peer)

    def admit_new_peers(self):
        self.admitting.set()

    def dump(self, path):
        caches = [rank.cache.read().reshape(rank.shape) for rank in self.ranks]
        np.savez(path, caches=caches, aux=[rank.aux for rank in self.ranks])

    def find_prefill(self, port):
        self.address = f"127.0.0.1:{port}"
        return all(rank.manager.try_ensure_parallel_info(self.address) for rank in self.ranks)

    def receive(self, room, pages, aux_row):
        for rank in self.ranks:
            receiver = rank.requests[room] = nixl.NixlKVReceiver(rank.manager, self.address, room)
            receiver.init(prefill_dp_rank=0)
            receiver.send_metadata(np.array(pages, np.int32), aux_row)

    def expect(self, room):
        for rank in self.ranks:
            rank.requests[room] = nixl.NixlKVSender(rank.manager, self.address, room)

    def send(self, room, chunks, aux_row):
        for rank in self.ranks:
            rank.requests[room].init(sum(map(len, chunks)), aux_row)
            for pages in chunks:
                rank.requests[room].send(np.array(pages, np.int32))

    def poll(self, room):
        return sorted({STATES[rank.requests[room].poll()] for rank in self.ranks})

    def failure(self, room):
        try:
            self.ranks[0].requests[room].failure_exception()
        except KVTransferError as error:
            return str(error)
