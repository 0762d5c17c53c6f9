"""All that is done to a plain model for training, in the one order that works."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from transept.core.checkpoint.format import load_weights
from transept.core.quantization.aware import is_range, make_quantization_aware
from transept.core.quantization.scheme import Scheme
from transept.core.runtime.ranks import Ranks
from transept.core.transformer.layers import Layer, Stack
from transept.profiling.modules import annotate


@dataclass(frozen=True)
class Preparation:
    scheme: Scheme | None = None  # for quantization-aware training
    quant_start_step: int = 0
    compile: bool = False
    recompute: bool = False
    profile_layers: bool = False


def prepare(model: nn.Module, how: Preparation, ranks: Ranks, weights: dict[str, Tensor] | None = None) -> None:
    """Changes `model` in place."""
    if weights:
        load_weights(model, {name: weight for name, weight in weights.items() if not is_range(name)})
    if how.scheme:
        make_quantization_aware(model, how.scheme, how.quant_start_step, ranks)
        model.load_state_dict({name: w for name, w in (weights or {}).items() if is_range(name)}, strict=False)
    model.to(ranks.device)
    for name, module in model.named_modules():
        if isinstance(module, Stack) and how.compile:
            module.run_layer = torch.compile(module.run_layer, dynamic=True)
        if isinstance(module, Stack) and how.recompute:
            module.run_layer = partial(checkpoint, module.run_layer, use_reentrant=False)
        if how.profile_layers and (isinstance(module, Layer) or name.endswith("attention")):
            annotate(module, name)
