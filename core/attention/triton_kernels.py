"""Attention over one packed row, in Triton. A program serves one head of one row.

A row's keys fit in one tile, so the softmax needs no running maximum, and the backward pass no atomic additions: its
result is the same in every run. Scores are in base 2, whose exponential is one instruction.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _addresses(x: tl.tensor, strides: tl.tuple, tokens: tl.tensor, D_HEAD: tl.constexpr) -> tl.tensor:
    """[tokens, d_head] of this program's part of x [rows, heads, length, d_head]."""
    start = x + tl.program_id(1).to(tl.int64) * strides[0] + tl.program_id(0) * strides[1]
    return start + tokens[:, None] * strides[2] + tl.arange(0, D_HEAD)[None, :] * strides[3]


@triton.jit
def _load(x: tl.tensor, strides: tl.tuple, tokens: tl.tensor, LENGTH: tl.constexpr, D_HEAD: tl.constexpr) -> tl.tensor:
    return tl.load(_addresses(x, strides, tokens, D_HEAD), tokens[:, None] < LENGTH, 0.0)


@triton.jit
def _store(x: tl.tensor, strides: tl.tuple, tokens: tl.tensor, LENGTH: tl.constexpr, tile: tl.tensor) -> None:
    tl.store(_addresses(x, strides, tokens, tile.shape[1]), tile.to(x.dtype.element_ty), tokens[:, None] < LENGTH)


@triton.jit
def _program() -> tl.tensor:
    return tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def _is_visible(mask: tl.tensor, i: tl.tensor, j: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """Whether query i sees key j, by the contiguous mask [rows, queries, keys]."""
    return tl.load(mask + (tl.program_id(1) * QUERIES + i) * KEYS + j, (i < QUERIES) & (j < KEYS), 0) != 0


@triton.jit
def _dropout(
    weights: tl.tensor,
    seed: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    P: tl.constexpr,
) -> tl.tensor:
    """Drops weights by a hash of the seed and their place, so that both passes agree with no mask stored.

    The hash is MurmurHash3's finalizer over a Weyl sequence. Philox would take longer than the rest of the kernel.
    """
    if P > 0:
        bits = ((_program() * QUERIES + i) * KEYS + j).to(tl.uint32) * 0x9E3779B9 + tl.load(seed).to(tl.uint32)
        bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
        bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
        weights = tl.where((bits >> 8) >= int(P * 2**24), weights * (1 / (1 - P)), 0.0)
    return weights


@triton.jit
def row_attention_forward(
    tensors: tl.tuple,
    strides: tl.tuple,
    mask: tl.tensor,
    seed: tl.tensor,
    log_sums: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    D_HEAD: tl.constexpr,
    P: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> None:
    """`tensors` are q, k, v and the output. It also writes each query's log-sum-exp [rows, heads, queries]."""
    j = tl.arange(0, KEY_TILE)
    k, v = _load(tensors[1], strides[1], j, KEYS, D_HEAD), _load(tensors[2], strides[2], j, KEYS, D_HEAD)
    for start in range(0, QUERIES, QUERY_TILE):
        i = start + tl.arange(0, QUERY_TILE)
        scores = tl.dot(_load(tensors[0], strides[0], i, QUERIES, D_HEAD), tl.trans(k)) * (_LOG2_E * D_HEAD**-0.5)
        scores = tl.where(_is_visible(mask, i[:, None], j[None, :], QUERIES, KEYS), scores, -1e30)
        largest = tl.max(scores, 1)
        weights = tl.exp2(scores - largest[:, None])
        total = tl.sum(weights, 1)
        dropped = _dropout(weights, seed, i[:, None], j[None, :], QUERIES, KEYS, P)
        _store(tensors[3], strides[3], i, QUERIES, tl.dot(dropped.to(v.dtype), v) * (1 / total)[:, None])
        tl.store(log_sums + _program() * QUERIES + i, largest + tl.log2(total), i < QUERIES)


@triton.jit
def row_attention_backward(
    tensors: tl.tuple,
    strides: tl.tuple,
    mask: tl.tensor,
    seed: tl.tensor,
    log_sums: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    D_HEAD: tl.constexpr,
    P: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> None:
    """`tensors` are q, k, v and the output, then their four gradients, of which it writes the first three.

    Scores are [keys, queries] here, as the products that give the keys' and the values' gradients want them.
    """
    j = tl.arange(0, KEY_TILE)
    k, v = _load(tensors[1], strides[1], j, KEYS, D_HEAD), _load(tensors[2], strides[2], j, KEYS, D_HEAD)
    grad_k, grad_v = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    for start in range(0, QUERIES, QUERY_TILE):
        i = start + tl.arange(0, QUERY_TILE)
        q, grad = _load(tensors[0], strides[0], i, QUERIES, D_HEAD), _load(tensors[7], strides[7], i, QUERIES, D_HEAD)
        log_sum = tl.load(log_sums + _program() * QUERIES + i, i < QUERIES, 0.0)
        scores = tl.dot(k, tl.trans(q)) * (_LOG2_E * D_HEAD**-0.5) - log_sum[None, :]
        weights = tl.exp2(tl.where(_is_visible(mask, i[None, :], j[:, None], QUERIES, KEYS), scores, -1e30))
        dropped = _dropout(weights, seed, i[None, :], j[:, None], QUERIES, KEYS, P)
        grad_v = tl.dot(dropped.to(grad.dtype), grad, grad_v)
        shift = tl.sum(grad.to(tl.float32) * _load(tensors[3], strides[3], i, QUERIES, D_HEAD), 1)
        grad_scores = ((dropped * tl.dot(v, tl.trans(grad)) - weights * shift[None, :]) * D_HEAD**-0.5).to(q.dtype)
        grad_k = tl.dot(grad_scores, q, grad_k)
        _store(tensors[4], strides[4], i, QUERIES, tl.dot(tl.trans(grad_scores), k))
    _store(tensors[5], strides[5], j, KEYS, grad_k)
    _store(tensors[6], strides[6], j, KEYS, grad_v)
