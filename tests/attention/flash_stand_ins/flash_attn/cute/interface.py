"""The two functions of flash-attn-4 4.0.0b36 that torch calls, with those of their arguments that it passes."""

import dense_flash
import torch


def _flash_attn_fwd(
    q,
    k,
    v,
    *,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    seqused_k=None,
    max_seqlen_q=None,
    max_seqlen_k=None,
    page_table=None,
    softmax_scale=None,
    causal=False,
    window_size_left=None,
    window_size_right=None,
    num_splits=1,
    return_lse=False,
    out=None,
):
    settings = softmax_scale, causal, window_size_left, window_size_right
    found = dense_flash.forward("FA4", q, k, v, cu_seqlens_q, *settings)
    # torch 2.11 takes exactly two results, as the releases of its time gave. 2.14 takes any number.
    return found if torch.__version__ < "2.14" else (*found, None, None, None)


def _flash_attn_bwd(
    q,
    k,
    v,
    out,
    dout,
    lse,
    *,
    softmax_scale=None,
    causal=False,
    window_size_left=None,
    window_size_right=None,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    max_seqlen_q=None,
    max_seqlen_k=None,
    deterministic=False,
):
    settings = softmax_scale, causal, window_size_left, window_size_right
    return dense_flash.backward("FA4", dout, q, k, v, out, lse, cu_seqlens_q, *settings)
