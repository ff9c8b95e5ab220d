"""Causal attention over the slots of a KV cache. Each program reads only the keys that its own queries see.

A program takes consecutive tokens of one slot, with all query heads that share one key head, so it reads each key
once. In a decode step a long slot's keys are split among several programs, and `combine_kernel` joins their results.
"""

import triton
import triton.language as tl

_LOWEST = tl.constexpr(-1e30)  # finite, so that a block with no visible key gives no NaN


# Triton would compile again for each of these that is 1 or a multiple of 16, and so run a kernel that was not checked.
@triton.jit(do_not_specialize=["starts", "slots", "positions", "capacity", "window", "min_split"])
def attend_kernel(
    q: tl.tensor,  # [tokens, heads, HEAD_DIM]
    keys: tl.tensor,  # [slots, KV_HEADS, capacity, HEAD_DIM]
    values: tl.tensor,
    sinks: tl.tensor,  # [heads], or None
    out: tl.tensor,  # [tokens, heads, splits, HEAD_DIM]
    logsumexp: tl.tensor,  # [tokens, heads, splits], or None with one split
    starts: tl.tensor,  # [programs + 1]: each program's first token
    slots: tl.tensor,  # [tokens]
    positions: tl.tensor,  # [tokens]
    capacity: tl.tensor,
    window: tl.tensor,
    min_split: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,  # or None
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    kv_head, split, num_splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first = tl.load(starts + tl.program_id(0))
    count = (tl.load(starts + tl.program_id(0) + 1) - first).to(tl.int32)
    first_position = tl.load(positions + first).to(tl.int32)

    # Rows past the last token repeat it, and are not stored.
    rows, dims = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_DIM)
    is_real, is_dim = rows // GROUP < count, dims[None, :] < HEAD_DIM
    tokens, heads = tl.minimum(rows // GROUP, count - 1), kv_head * GROUP + rows % GROUP
    q_rows = (first + tokens) * (KV_HEADS * GROUP) + heads
    queries = tl.load(q + q_rows[:, None] * HEAD_DIM + dims[None, :], mask=is_dim, other=0.0)

    begin, end = tl.maximum(first_position - window + 1, 0), first_position + count
    share = tl.maximum(tl.cdiv(end - begin, num_splits), min_split)
    begin += split * share
    end = tl.minimum(end, begin + share)

    maximum = tl.full((BLOCK_QUERIES,), _LOWEST, tl.float32)
    total = tl.zeros((BLOCK_QUERIES,), tl.float32)
    if sinks is not None:  # A sink is one more key, whose value is zero.
        maximum = tl.where(split == 0, tl.maximum(tl.load(sinks + heads), _LOWEST), maximum)
        total = tl.where(split == 0, total + 1, total)
    result = tl.zeros((BLOCK_QUERIES, BLOCK_DIM), tl.float32)
    # In 64 bits, since a layer's cache may have over 2**31 values.
    slot_start = (tl.load(slots + first) * KV_HEADS + kv_head) * capacity * HEAD_DIM
    for start in range(begin, end, BLOCK_KEYS):
        columns = start + tl.arange(0, BLOCK_KEYS)
        offsets = columns[:, None] * HEAD_DIM + dims[None, :]
        is_cached = (columns[:, None] < end) & is_dim
        k = tl.load(keys + slot_start + offsets, mask=is_cached, other=0.0)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * scale
        if soft_cap is not None:
            scores = soft_cap * (2 * tl.sigmoid(2 * scores / soft_cap) - 1)  # tanh
        age = (first_position + tokens)[:, None] - columns[None, :]
        scores = tl.where((age >= 0) & (age < window) & (columns[None, :] < end), scores, -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
        v = tl.load(values + slot_start + offsets, mask=is_cached, other=0.0)
        result = result * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        total, maximum = total * decay + tl.sum(weights, 1), new_maximum

    out_rows, is_empty = q_rows * num_splits + split, total == 0
    total = tl.where(is_empty, 1.0, total)
    if logsumexp is not None:
        tl.store(logsumexp + out_rows, tl.where(is_empty, -float("inf"), maximum + tl.log(total)), is_real)
        is_real = is_real & (begin < end)
    result = (result / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + out_rows[:, None] * HEAD_DIM + dims[None, :], result, is_real[:, None] & is_dim)


@triton.jit(do_not_specialize=["num_splits"])
def combine_kernel(
    parts: tl.tensor,  # [rows, num_splits, HEAD_DIM]. That of a split with no key was never written.
    logsumexp: tl.tensor,  # [rows, num_splits]
    out: tl.tensor,  # [rows, HEAD_DIM]
    num_splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    row, splits, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_DIM)
    rows = row * num_splits + splits
    logs = tl.load(logsumexp + rows, mask=splits < num_splits, other=-float("inf"))
    is_written = (logs != -float("inf"))[:, None] & (dims[None, :] < HEAD_DIM)
    part = tl.load(parts + rows[:, None] * HEAD_DIM + dims[None, :], mask=is_written, other=0.0)
    weights = tl.exp(logs - tl.max(logs, 0))
    result = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + row * HEAD_DIM + dims, result.to(out.dtype.element_ty), dims < HEAD_DIM)
