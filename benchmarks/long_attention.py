"""Attention alone, forward and backward in fp32, against PyTorch's dense causal kernel: 8 heads of 64."""

from collections.abc import Callable
from functools import partial

import torch
from common import in_turns, parser, table
from torch import Tensor
from torch.nn.functional import normalize, scaled_dot_product_attention

from transept.core.attention import LayerState, build_attention
from transept.core.attention.config import AttentionConfig
from transept.core.runtime.machine import tune_process
from transept.core.settings.defaults import MODEL_TYPES, with_recipe
from transept.core.settings.loading import load_settings

SPARSE: dict[str, dict[str, object]] = {
    "local, window 128": {"attention": "blocksparse", "window": 128},
    "fixed, window 512, summary 32": {"attention": "blocksparse", "layout": "fixed", "window": 512, "summary": 32},
    "strided, 128": {"attention": "blocksparse", "layout": "strided", "window": 128},
    "LSH, 2 rounds, W=64": {"attention": "lsh", "hash_rounds": 2, "bucket_size": 64},
}


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--length", type=int, default=16384)
    flags.add_argument("--rounds", type=int, default=3)
    args = flags.parse_args()
    tune_process()
    q, k, v = inputs = [torch.randn(1, 8, args.length, 64, requires_grad=True) for _ in range(3)]
    direction = torch.randn_like(v)

    def sparse(options: dict[str, object]) -> Callable[[], Tensor]:
        s = with_recipe(load_settings(None, task="lm", context=args.length, dropout=0, **options), MODEL_TYPES["small"])
        backend = build_attention(AttentionConfig.of(s), causal=True)
        return lambda: backend.attend(q, normalize(q, dim=-1) if s.attention == "lsh" else k, v, LayerState())

    def both_ways(forward: Callable[[], Tensor]) -> None:
        torch.autograd.grad(forward(), inputs, direction, allow_unused=True)

    passes = {"dense": lambda: scaled_dot_product_attention(q, k, v, is_causal=True)} | {
        name: sparse(o) for name, o in SPARSE.items()
    }
    seconds = in_turns({name: partial(both_ways, forward) for name, forward in passes.items()}, args.rounds)
    table(
        [f"length {args.length:,}", "seconds", "times dense's speed"],
        ([n, f"{t:.2f}", f"{seconds['dense'] / t:.1f}"] for n, t in seconds.items()),
    )


if __name__ == "__main__":
    main()
