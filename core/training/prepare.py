"""All that is done to a plain model for training, in the one order that works."""

import inspect
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from transept.core.checkpoint.format import load_weights
from transept.core.quantization.aware import is_range, make_quantization_aware
from transept.core.quantization.scheme import Scheme
from transept.core.runtime.ranks import Ranks
from transept.core.settings import Settings
from transept.core.training.precision import DTYPES
from transept.core.transformer.layers import Layer
from transept.profiling.modules import annotate
from transept.profiling.ranges import span


def prepare(model: nn.Module, settings: Settings, ranks: Ranks, weights: dict[str, Tensor] | None = None) -> nn.Module:
    """Changes `model` in place, and returns what the forward pass is to call."""
    if weights:
        load_weights(model, {name: weight for name, weight in weights.items() if not is_range(name)})
    if settings.train_mode == "manmp":
        make_quantization_aware(model, Scheme.of(settings), settings.quant_start_step, ranks)
        model.load_state_dict(
            {name: weight for name, weight in (weights or {}).items() if is_range(name)}, strict=False
        )
    model.to(ranks.device)
    for layer in (module for module in model.modules() if isinstance(module, Layer)):
        forward: Any = layer.forward
        if settings.compile:
            # Each layer is a graph of its own already, so Dynamo need not cut them up for the ranks' exchange.
            forward = torch.compile(forward, dynamic=True)
            forward = torch._dynamo.config.patch(optimize_ddp=False)(forward) if ranks.size > 1 else forward
        if settings.recompute:
            forward = partial(checkpoint, forward, use_reentrant=False)
        if settings.compile or settings.recompute:
            vars(layer)["forward"] = partial(_while_training, layer, forward)
    if settings.profile_layers:
        _annotate_layers(model)
    if ranks.size == 1:
        return model
    # The ranks keep their buffers equal themselves. PyTorch has renamed the argument that says so.
    known = inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {
        "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers": False
    }
    parallel = DistributedDataParallel(model, gradient_as_bucket_view=True, **options)
    parallel.register_comm_hook(DTYPES.get(settings.reduce_dtype, torch.float32), _all_reduce)
    return parallel


def _while_training(layer: Layer, forward: Any, *inputs: Any) -> Tensor:
    """Validation and decoding stay plain: their many shapes would each be compiled."""
    return forward(*inputs) if layer.training else Layer.forward(layer, *inputs)


def _annotate_layers(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, Layer):
            for method in ("forward", "first_half", "second_half"):
                annotate(layer, method, name)
            for part in ("attention", "cross_attention"):
                if getattr(layer, part):
                    annotate(getattr(layer, part), "forward", f"{name}.{part}")


def _all_reduce(dtype: torch.dtype, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Starts averaging a bucket of gradients, while the backward pass goes on."""
    grads = bucket.buffer()
    # Only the last bucket has nothing left to overlap with, so its range shows what the exchange really costs.
    with span("All-reduce") if bucket.is_last() else nullcontext():
        sent = grads.div_(dist.get_world_size()).to(dtype)
        work = dist.all_reduce(sent, async_op=True)
        if bucket.is_last():
            work.wait()
    return work.get_future().then(lambda done: grads.copy_(done.value()[0]))
