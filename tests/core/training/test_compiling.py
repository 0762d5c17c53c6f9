from functools import partial

import pytest
import torch
from helpers import BACKENDS, config_for, gradient, stepper_for

from transept.core.attention import LayerState
from transept.core.transformer.layers import Layer, run_layer


@pytest.mark.parametrize(
    "options",
    [
        *(BACKENDS[name] for name in ("local", "lsh", "adaptive", "relative0")),
        {"train_mode": "manmp", "positions": "rotary", "recompute": True},
    ],
    ids=str,
)
def test_traced_layers_give_the_plain_gradients(options, monkeypatch):
    """Dynamo traces each backend as it does for -compile. The next test covers the code generation."""
    graphs = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    torch.compiler.reset()
    plain, compiled = (stepper_for(dropout=0, compile=on, **options) for on in (False, True))
    for stepper in (plain, compiled):
        stepper.step(0, 1.0)
    assert graphs and (gradient(compiled) - gradient(plain)).norm() < 1e-4 * gradient(plain).norm()


def test_generated_code_gives_the_plain_gradients():
    """With Inductor, on one layer, as it is slow."""
    torch.compiler.reset()
    layer, x = Layer(config_for(positions="rotary"), True, False), torch.randn(2, 5, 16, requires_grad=True)
    outputs = [run(layer, x, LayerState()).square().sum() for run in (torch.compile(run_layer), run_layer)]
    torch.testing.assert_close(
        *(torch.autograd.grad(y, [x, *layer.parameters()]) for y in outputs), rtol=1e-4, atol=1e-4
    )
