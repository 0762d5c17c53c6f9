"""Each backend as one softmax over an explicit mask, written from the formulas, pair by pair."""

import math

import torch


def table(length, rule):
    return torch.tensor([[rule(i, j) for j in range(length)] for i in range(length)])


def sinusoid(position, width):
    angles = [position / 10000 ** (2 * (column // 2) / width) for column in range(width)]
    return [math.cos(angle) if column % 2 else math.sin(angle) for column, angle in enumerate(angles)]


def turned(x):
    """x [length, heads, d_head], with each pair of columns as a complex number."""
    half = x.shape[-1] // 2
    angles = torch.arange(len(x))[:, None, None] / 10000 ** (torch.arange(half, dtype=x.dtype) / half)
    z = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles).cfloat()  # the table is fp32
    return torch.cat([z.real, z.imag], -1)


def sparse_rule(s, head):
    def fixed(i, j):
        end = (j // s.window + 1) * s.window - head % s.summary_groups * s.summary
        return i // s.window == j // s.window or end - s.summary <= j < end

    return {
        "dense": lambda i, j: True,
        "local": lambda i, j: abs(i - j) < s.window,
        "strided": lambda i, j: abs(i - j) < s.window or (i - j) % s.window == 0,
        "fixed": fixed,
    }[s.layout]


def lsh_visible(k, rotations, width, causal):
    """k [length, d_head]"""
    visible = torch.zeros(len(k), len(k), dtype=torch.bool)
    for rotation in rotations.cpu().double():
        buckets = torch.cat([k @ rotation, -k @ rotation], -1).argmax(-1).tolist()
        for i, bucket in enumerate(buckets):
            members = [j for j, other in enumerate(buckets) if other == bucket]
            rank = members.index(i)
            seen = members[:rank][-width:] if causal else members[max(0, rank - width // 2) : rank + width // 2 + 1]
            visible[i, [j for j in seen if j != i]] = True
    return visible | torch.diag(~visible.any(1))


def attention_oracle(module, s, x, earlier=0, user_mask=None):
    """x [length, d_model] of one sentence, whose first `earlier` rows are memory → the other rows' outputs."""
    length, causal = len(x), module.causal
    delta = table(length, lambda i, j: i - j)

    def heads(linear, inputs):
        return (
            torch.nn.functional.linear(inputs, linear.weight, linear.bias)
            .view(len(inputs), -1, s.heads, s.d_head)
            .unbind(1)
        )

    if s.attention == "relative" and s.attn_type == 3:
        first = (s.mem_len if s.task == "lm" else 0) - earlier
        x = x + module.positions[[min(max(first + i, 0), s.max_positions - 1) for i in range(length)]]
    if s.attention == "lsh":
        queries, values = heads(module.query_value, x)
        queries, keys = queries * math.sqrt(s.d_head), queries / queries.norm(dim=-1, keepdim=True)
    elif s.attention in ("relative", "adaptive"):
        queries, keys, values = *heads(module.query, x), *heads(module.key_value, x)
    else:
        queries, keys, values = heads(module.query_key_value, x)
    if s.positions in ("rotary", "hybrid"):
        queries, keys = turned(queries), turned(keys)
    outputs = []
    for h in range(s.heads):
        q, k, v = queries[:, h], keys[:, h], values[:, h]
        scores, weight = q @ k.T, ((delta >= 0) | (not causal)).double()
        if s.attention == "blocksparse":
            weight = weight * (
                table(length, sparse_rule(s, h)) if user_mask is None else user_mask[h, :length, :length]
            )
        elif s.attention == "lsh":
            weight = lsh_visible(k.detach(), module.rotations(), s.bucket_size, causal).double()
        elif s.attention == "adaptive":
            rows = delta - 1 if causal else delta + s.span_limit
            within = (rows >= 0) & (delta.abs() <= s.span_limit)
            scores = scores + (q[:, None] * module.distance_keys[rows * within]).sum(-1)
            weight = within * (1 + (module.span[h] * s.span_limit - delta.abs() + 1) / s.span_ramp).clamp(0, 1)
            if s.persistent_memory:
                scores = torch.cat([scores, q @ module.persistent_keys[h].T * math.sqrt(s.d_head)], 1)
                v = torch.cat([v, module.persistent_values[h] * math.sqrt(s.persistent_memory)])
                weight = torch.cat([weight, torch.ones(length, s.persistent_memory)], 1)
        elif s.attention == "relative":
            capped = delta.clamp(-s.clamp_len, s.clamp_len) if s.clamp_len else delta
            weight = weight * (delta < s.mem_len) if s.same_length else weight
            if s.attn_type == 0:
                waves = torch.tensor([sinusoid(d, s.d_model) for d in capped.flatten().tolist()], dtype=x.dtype)
                r = heads(module.position, waves)[0][:, h].view(length, length, -1)
                scores = (q + module.content_bias[h]) @ k.T + ((q + module.position_bias[h])[:, None] * r).sum(-1)
            elif s.attn_type == 1:
                last = s.max_positions - 1
                rows = capped.clamp(0, last) if causal else capped.clamp(-last, last) + last
                scores = (q + module.content_bias[h]) @ k.T + (q[:, None] * module.distance_keys[h][rows]).sum(-1)
                scores = scores + module.distance_bias[h][rows]
        weights = (scores / math.sqrt(s.d_head)).softmax(-1) * weight
        outputs.append(weights / weights.sum(-1, keepdim=True).clamp_min(1e-100) @ v)
    return torch.nn.functional.linear(torch.cat(outputs, -1), module.output.weight, module.output.bias)[earlier:]
