"""The kernels that greedy decoding needs, in PyTorch. vLLM's wheel has them only for CUDA."""

from itertools import pairwise

import torch
from vllm import _cpu_ops
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    """Its sleep frees nothing, but tells the connector as the GPU's worker does."""

    def sleep(self, level=1):
        get_kv_transfer_group().unregister_kv_caches()

    def wake_up(self, tags=None):
        get_kv_transfer_group().restore_kv_caches()


def kernel(function):
    setattr(_cpu_ops, function.__name__, function)


torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.static_scaled_fp8_quant = lambda out, values, scale, *_: out.copy_(
    (values.float() / scale).clamp(-448, 448)
)
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None


def requests(indices, starts):
    """Each request's index, and the range of its tokens in the batch."""
    return zip(indices.tolist(), pairwise(starts.tolist()), strict=False)


@kernel
def gather_block_table_cpu(table, output, indices, counts, rows):
    for row, index in enumerate(indices.tolist()):
        output[row, : counts[index]] = table[index, : counts[index]]


@kernel
def compute_slot_mapping_cpu(table, slots, indices, starts, positions, size, enabled, padding):
    slots.fill_(padding)
    for index, (start, end) in requests(indices, starts):
        at = positions[start:end]
        slots[start:end] = table[index, at // size] * size + at % size


@kernel
def prepare_prefill_inputs_cpu(inputs, following, indices, starts, tokens, prompt, computed):
    for index, (start, end) in requests(indices, starts):
        if (done := computed[index]) < prompt[index]:
            inputs[start:end] = tokens[index, done : done + end - start]


@kernel
def prepare_pos_seq_lens_cpu(indices, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (index, (start, end)) in enumerate(requests(indices, starts)):
        positions[start:end] = computed[index] + torch.arange(end - start)
        lengths[row] = computed[index] + end - start


@kernel
def combine_sampled_and_draft_tokens_cpu(inputs, indices, last, starts, lengths, prompt, *_):
    for row, (index, (_start, end)) in enumerate(requests(indices, starts)):
        if lengths[row] > prompt[index]:
            inputs[end - 1] = last[index]
    return starts[1 : len(indices) + 1].long() - 1


@kernel
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@kernel
def post_update_cpu(
    indices, computed, last, bins, sampled, counts, rejected, starts, tokens, total
):
    for row, (index, (start, end)) in enumerate(requests(indices, starts)):
        computed[index] += end - start
        if counts[row]:
            last[index] = tokens[index, total[index]] = sampled[row, 0]
            total[index] += 1


@kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    size = key_cache.shape[2]
    key_cache[slots // size, :, slots % size] = key
    value_cache[slots // size, :, slots % size] = value


@kernel
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    size = key_cache.shape[2]
    for row, (length, (start, end)) in enumerate(requests(seq_lens, query_start_loc)):
        at = torch.arange(length)
        where = block_table[row, at // size], slice(None), at % size
        inputs = (
            it.transpose(0, 1) for it in (query[start:end], key_cache[where], value_cache[where])
        )
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            *inputs, at <= at[start - end :, None], scale=scale, enable_gqa=True
        ).transpose(0, 1)


def prepack_moe_weight(weight, packed, isa):
    """Any layout but the checkpoint's shows whether an update has repacked."""
    packed.copy_(weight.flip(1))


def cpu_fused_moe(out, values, w13, w2, _bias13, _bias2, weights, experts, *_):
    gate, up = torch.einsum("th,tkih->tki", values, w13.flip(1)[experts]).chunk(2, -1)
    outputs = torch.einsum(
        "tki,tkhi->tkh", torch.nn.functional.silu(gate) * up, w2.flip(1)[experts]
    )
    out.copy_((outputs * weights[..., None]).sum(1))


torch.ops._C.prepack_moe_weight, torch.ops._C.cpu_fused_moe = prepack_moe_weight, cpu_fused_moe
