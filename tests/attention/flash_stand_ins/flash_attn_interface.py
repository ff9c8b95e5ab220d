"""FlashAttention 3.0.0 registers two operators, which torch calls by position. These take the same arguments."""

import dense_flash
import torch


def _optional_tensors(names):
    return ", ".join(f"Tensor? {name}" for name in names.split())


_LENGTHS = f"{_optional_tensors('seqused_q seqused_k')}, int? max_seqlen_q, int? max_seqlen_k"
_SCORES = "float? softmax_scale, bool is_causal, int window_size_left, int window_size_right"
_library = torch.library.Library("flash_attn_3", "DEF")
_library.define(
    "fwd(Tensor q, Tensor k, Tensor v, "
    f"{_optional_tensors('k_new v_new q_v out cu_seqlens_q cu_seqlens_k cu_seqlens_k_new')}, {_LENGTHS}, "
    f"{_optional_tensors('page_table kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary')}, "
    f"{_optional_tensors('q_descale k_descale v_descale')}, {_SCORES}, int attention_chunk, float softcap, "
    "bool is_rotary_interleaved, Tensor? scheduler_metadata, int num_splits, bool? pack_gqa, int sm_margin) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
_library.define(
    "bwd(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse, "
    "Tensor(a!)? dq, Tensor(b!)? dk, Tensor(c!)? dv, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    f"{_LENGTHS}, {_SCORES}, float softcap, bool deterministic, int sm_margin) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)


def _forward(*arguments):
    (q, k, v), cu_seqlens, settings = arguments[:3], arguments[7], arguments[23:27]
    return *dense_flash.forward("FA3", q, k, v, cu_seqlens, *settings), q.new_empty(0), q.new_empty(0)


def _backward(*arguments):
    tensors, outputs, cu_seqlens, settings = arguments[:6], arguments[6:9], arguments[9], arguments[15:19]
    for output, found in zip(
        outputs, dense_flash.backward("FA3", *tensors, cu_seqlens, *settings), strict=True
    ):
        output.copy_(found)
    return tuple(cu_seqlens.new_empty(0) for _ in range(5))


_library.impl("fwd", _forward, "CompositeExplicitAutograd")
_library.impl("bwd", _backward, "CompositeExplicitAutograd")
